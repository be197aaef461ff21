"""Calling a function on threads, some items ahead of whoever takes the results."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = min(4, os.cpu_count() or 1)
_NAME = "tap-read"


def prefetch_map(
    function: Callable[[T], R], items: Iterable[T], depth: int, threads: int, eager: bool = False
) -> Generator[R, None, None]:
    """Yield the results in order, with `depth` more under way. Closing it ends the threads.

    With `eager`, the result that is waited for doesn't count, so a thread that finishes finds its
    next item queued. That takes the memory of one more call.
    """
    pool, items = ThreadPoolExecutor(threads, _NAME), iter(items)
    try:
        coming = deque(pool.submit(function, item) for item in islice(items, depth))
        while coming:
            if not eager:
                coming[0].result()
            coming.extend(pool.submit(function, item) for item in islice(items, 1))
            yield coming.popleft().result()
    finally:
        # The garbage collector may close this on one of the threads, which can't wait for itself.
        pool.shutdown(not threading.current_thread().name.startswith(_NAME), cancel_futures=True)
