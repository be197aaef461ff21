"""Calling a function on threads, for work that releases the GIL: reading and decoding."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = min(4, os.cpu_count() or 1)
_MOST_THREADS = min(8, os.cpu_count() or 1)
_NAME = "tap-read"


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return the function's result for each item, using threads if there is enough to do."""
    if len(items) < 4 or _is_reader_thread():
        return [function(item) for item in items]
    with ThreadPoolExecutor(_MOST_THREADS, _NAME) as pool:
        return list(pool.map(function, items))


def prefetch_map(
    function: Callable[[T], R], items: Iterable[T], depth: int, threads: int, eager: bool = False
) -> Generator[R, None, None]:
    """Yield the results in order, with `depth` more under way. Closing it ends the threads.

    With `eager`, the result that is waited for doesn't count, so a thread that finishes finds its
    next item queued. That takes the memory of one more call.
    """
    pool, items = ThreadPoolExecutor(threads, _NAME), iter(items)
    try:
        pending = deque(pool.submit(function, item) for item in islice(items, depth))
        while pending:
            if not eager:
                pending[0].result()
            pending.extend(pool.submit(function, item) for item in islice(items, 1))
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this on one of the threads, which can't wait for itself.
        pool.shutdown(wait=not _is_reader_thread(), cancel_futures=True)


def _is_reader_thread() -> bool:
    return threading.current_thread().name.startswith(_NAME)
