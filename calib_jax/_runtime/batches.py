"""Reading the next batches while a device works."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def read_ahead(read: Callable[[Any], Any], requests: Iterable[Any], depth: int = 2) -> Iterator[Any]:
    """Yield `read(request)` in order, while a thread works on the next `depth` requests."""
    with ThreadPoolExecutor(1) as worker:
        pending: deque[Future] = deque()
        for request in requests:
            pending.append(worker.submit(read, request))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
