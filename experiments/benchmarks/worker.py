"""Time one contender on one case in a fresh process, and print the result as JSON."""

import importlib
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from experiments.benchmarks.cases import CASES

IN_OUR_ENVIRONMENT = ("ours", "plain")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _median_seconds(call: Callable[[], Any]) -> float:
    """Of two seconds of calls: at least three, or a single one if it takes over three seconds."""
    times: list[float] = []
    while sum(times) < 2 or (len(times) < 3 and times[0] < 3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(case: str, name: str, scale: int) -> dict[str, Any]:
    side = importlib.import_module(f"experiments.benchmarks.{'ours' if name in IN_OUR_ENVIRONMENT else 'peers'}")
    arrays = CASES[case].inputs(scale)
    run, answer = getattr(side, f"{CASES[case].work}_{name}")(*arrays)
    placed = side.wait([side.to_device(x) for x in arrays])
    memory, start = peak_megabytes(), time.perf_counter()
    result = side.wait(run(*placed))
    first = time.perf_counter() - start
    measured = {"first": first, "warm": _median_seconds(lambda: side.wait(run(*placed)))}
    measured["megabytes"] = peak_megabytes() - memory
    if scale > 1:
        return measured
    if name == "ours":
        measured["from_numpy"] = _median_seconds(lambda: side.wait(run(*arrays)))
    return measured | {"answer": np.asarray(answer(result), float).ravel().tolist()}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
