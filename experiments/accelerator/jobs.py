"""One row of the report as a job, and how jobs are run and timed."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from experiments.common.results import Row

_ENOUGH_SECONDS = 0.3


class Job(NamedTuple):
    about: Row  # the columns that say what it is
    measure: Callable[[], Row]


def rows_of(jobs: Sequence[Job], deadline: float = float("inf"), threads: int = 1) -> Iterator[Row]:
    """Each job's row, as soon as it is known. No job starts once `time.monotonic()` has passed the deadline."""

    def attempt(job: Job) -> Row:
        if time.monotonic() > deadline:
            return job.about | {"skipped": True}
        try:
            return job.about | job.measure()
        except Exception as error:  # one job that cannot run, or runs out of memory, should not cost the others
            return job.about | {"passed": False, "error": f"{type(error).__name__}: {error}".splitlines()[0]}

    with ThreadPoolExecutor(threads) as workers:
        yield from workers.map(attempt, jobs) if threads > 1 else map(attempt, jobs)


def warm_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    """The median time of the calls after the first, which compiles, and their result. Quick work is called often."""
    result = jax.block_until_ready(work())
    times: list[float] = []
    while sum(times) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times), result
