"""The threads that encode and write chunks: how many there are, and how many may use a core."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from lightning_tap.write.threads import Job, ThreadGroup

_MEMORY_PER_THREAD = 32 << 20  # with less, the budget would make chunks smaller than 1 MiB
_LINGER_SECONDS = 0.01  # training that has just waited for memory will soon wait again


class WorkerConfig(NamedTuple):
    """How many chunks are encoded at once, and how many threads work on chunks."""

    cores: int
    threads: int
    has_spare_core: bool
    """Whether one more chunk is encoded while training waits and leaves its core idle."""

    @classmethod
    def choose(
        cls, workers: int | None, cores: float, requests: int, host_memory: int
    ) -> "WorkerConfig":
        """Leave training one of a rank's cores, and add threads to wait for the storage."""
        affordable = max(4, host_memory // _MEMORY_PER_THREAD)
        count = workers or max(1, min(int(cores) - 1, affordable))
        has_spare_core = not workers and count < int(cores)
        encoders = count + 1 if has_spare_core else count
        wanted = max(2 * encoders, requests)
        return cls(count, max(count, min(wanted, affordable)), has_spare_core)


class Workers:
    """A pool of threads, of which only some may encode at a time."""

    def __init__(self, config: WorkerConfig, threads: ThreadGroup) -> None:
        self.backlog_bytes = 0
        """The size of the full chunks that are not written yet."""
        self._cores: SimpleQueue[bool] = SimpleQueue()  # True stands for training's core
        for _ in range(config.cores):
            self._cores.put(False)
        self._spare_until = 0.0
        self._has_lent = False
        if config.has_spare_core:
            threads.on_training_idle = self._lend_core
        self._lock, self._submit = threads.lock, threads.start("worker", config.threads)

    def submit(self, job: Job, size: int = 0) -> None:
        """Queue a job. Until it is done, `size` bytes count as backlog."""
        with self._lock:
            self.backlog_bytes += size
        self._submit(partial(self._run, job, size))

    def _run(self, job: Job, size: int) -> None:
        job()
        with self._lock:
            self.backlog_bytes -= size

    @contextmanager
    def encoding(self) -> Iterator[None]:
        """Hold one of the cores."""
        while (is_spare := self._cores.get()) and time.monotonic() > self._spare_until:
            self._has_lent = False
        try:
            yield
        finally:
            self._cores.put(is_spare)

    def _lend_core(self, is_idle: bool) -> None:
        self._spare_until = math.inf if is_idle else time.monotonic() + _LINGER_SECONDS
        if is_idle and not self._has_lent:
            self._has_lent = True
            self._cores.put(True)
