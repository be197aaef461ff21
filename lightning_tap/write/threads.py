"""The background threads of one writer, their first failure, and every wait for them."""

import logging
import math
import os
import sys
import threading
import time
import traceback
from _thread import LockType
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import torch

from lightning_tap.errors import TapError

T = TypeVar("T")
R = TypeVar("R")
Job = Callable[[], None]
Submit = Callable[[Job], None]
Condition = Callable[[], object]

_TICK_SECONDS = 0.1
_SHORT_TIMEOUT_SECONDS = 15.0
_JOIN_SECONDS = 2.0

_log = logging.getLogger(__name__)


class WriteError(TapError):
    """The writer has failed for good."""


class DeviceError(WriteError):
    """A device has failed or is out of memory. What has reached the host can still be written."""


FAILURES = (WriteError, torch.OutOfMemoryError, torch.AcceleratorError, MemoryError, OSError)
"""The errors of a copy that are not about one tensor, and so end the recording."""


def device_error(cause: BaseException) -> DeviceError:
    """Turn the failure of a device, or a lack of memory, into a `DeviceError`."""
    hint = ""
    if isinstance(cause, torch.OutOfMemoryError):
        hint = ". Lower device_memory, or the size of a batch"
    first_line = str(cause).partition("\n")[0].rstrip(".")
    error = DeviceError(f"copying a tensor raised {type(cause).__name__}: {first_line}{hint}")
    error.__cause__ = cause
    return error


class ThreadGroup:
    """Threads that fail together: after one error no job runs and every wait raises."""

    def __init__(self, path: str, stall_seconds: float) -> None:
        # No Condition: its methods are Python code, in which a Ctrl-C can leave the lock held.
        self.lock = threading.RLock()
        """Guards the counters that threads wait on."""
        self.failure: BaseException | None = None
        self.device_failure: DeviceError | None = None
        self.stall_seconds = stall_seconds
        self.is_exiting = False
        self.clock = 0.0
        """Seconds since the start, without those for which the process was suspended."""
        self.device_busy_seconds = 0.0
        """How long the thread that downloads has waited for a device."""
        self.storage_wait_seconds = self.device_wait_seconds = 0.0
        """How long the user's threads have spent in `wait`, by cause."""
        self.on_training_idle: Callable[[bool], None] = lambda is_idle: None
        self._path = path
        self._store_calls: dict[object, float] = {}
        self._sleepers: dict[LockType, Condition] = {}
        self._threads: list[tuple[threading.Thread, SimpleQueue[Job | None]]] = []

    def start(self, name: str, count: int = 1) -> Submit:
        """Start threads that share a queue, and return the function that adds a job to it."""
        jobs: SimpleQueue[Job | None] = SimpleQueue()
        for _ in range(count):
            # Daemons, so that storage which hangs can't keep the process from ending.
            thread = _Thread(target=self._work, args=(jobs,), name=f"tap-{name}", daemon=True)
            self._threads.append((thread, jobs))
            thread.start()
        return jobs.put

    def _work(self, jobs: SimpleQueue[Job | None]) -> None:
        if sys.platform == "linux":
            # A batch thread gets its full share of a core, but never pushes training off one.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        while job := jobs.get():
            try:
                if self.failure is None:
                    job()
            except BaseException as error:
                if self.failure is None:
                    _log.debug("Writing %s has failed", self._path, exc_info=True)
                traceback.clear_frames(error.__traceback__)  # their variables hold buffers
                self.fail(error)
            del job  # it holds a buffer

    def start_watchdog(self) -> None:
        """Start the thread that fails the writer when any one call to the store hangs."""
        self.start("watchdog")(self._watch)

    def _watch(self) -> None:
        while True:
            start = time.monotonic()
            self.wait(lambda: False, until=start + _TICK_SECONDS)
            # If the sleep took far too long, the process was suspended. That is not a stall.
            self.clock += min(time.monotonic() - start, 1.0)
            oldest = min(self._store_calls.copy().values(), default=math.inf)
            if self.clock - oldest > self.stall_seconds + _TICK_SECONDS:
                raise TapError(
                    f"a request hangs, in which nothing was written for {self.stall_seconds:g} "
                    "seconds. Check the storage, or raise stall_seconds"
                )

    @contextmanager
    def storing(self) -> Iterator[None]:
        """Wrap a call to the store, so that the watchdog sees it."""
        self.check()
        self._store_calls[call := object()] = self.clock
        try:
            yield
        finally:
            del self._store_calls[call]

    def shorten_timeout(self) -> None:
        """Give up sooner from now on, and on a device that hangs too: the process wants to end."""
        self.stall_seconds = min(self.stall_seconds, _SHORT_TIMEOUT_SECONDS)
        self.is_exiting = True

    def shutdown(self) -> None:
        """End the threads. One that hangs in a write is left behind, and writes no more."""
        self.fail(TapError("it is closed"))
        for _, jobs in self._threads:
            jobs.put(None)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread, _ in self._threads:
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))

    def fail(self, error: BaseException) -> None:
        """Keep the first failure, and wake all who wait."""
        with self.lock:
            if self.failure is None:
                self.failure = error
            self.notify()

    def error(self, otherwise: BaseException | None = None) -> WriteError:
        """Return the failure as a `WriteError` that names the run."""
        cause = self.failure or otherwise
        named = cause if isinstance(cause, TapError) else f"{type(cause).__name__}: {cause}"
        return WriteError(f"Can't write {self._path}: {named}")

    def check(self) -> None:
        """Raise if the writer has failed."""
        if self.failure is not None:
            raise self.error() from self.failure

    def notify(self) -> None:
        """Wake those whose condition now holds. Call it under `lock`."""
        for wakeup, is_ready in list(self._sleepers.items()):
            if (self.failure is not None or is_ready()) and self._sleepers.pop(wakeup, None):
                wakeup.release()

    def fence(self, submit: Submit) -> Condition:
        """Return a condition that holds once a thread has done all jobs submitted so far."""
        passed: list[bool] = []

        def mark() -> None:
            with self.lock:
                passed.append(True)
                self.notify()

        submit(mark)
        return lambda: passed

    def map(self, submit: Submit, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Have some of the threads call a function on each item. Results come in any order."""
        results: list[R] = []

        def call(item: T) -> None:
            result = function(item)
            with self.lock:
                results.append(result)
                self.notify()

        for item in items:
            submit(partial(call, item))
        self.wait(lambda: len(results) == len(items))
        return results

    def wait(self, is_ready: Condition, tick: Job | None = None, until: float = math.inf) -> None:
        """Sleep until `is_ready()`, which is called under `lock`, or until a monotonic time.

        Raises if the writer fails, as it does when storage hangs.
        """
        while (now := time.monotonic()) < until:
            with self.lock:
                self.check()
                if is_ready():
                    return
                # No SimpleQueue: in Python 3.11, its get can overlook a timeout for good.
                (wakeup := threading.Lock()).acquire()
                self._sleepers[wakeup] = is_ready
            try:
                self._sleep(wakeup, min(_TICK_SECONDS, until - now))
            finally:
                self._sleepers.pop(wakeup, None)
            if tick:
                tick()

    def wait_for_device(self, is_ready: Condition, tick: Job | None = None) -> None:
        """As `wait`, for a condition that depends on a download. Raises if the device fails."""
        if isinstance(sys.exception(), KeyboardInterrupt | SystemExit):  # it may hang for good
            self.shorten_timeout()
        busy, waited = self.device_busy_seconds, self.storage_wait_seconds
        self.wait(lambda: self.device_failure or is_ready(), tick)
        # For the rest of the time, the download was itself waiting for host memory.
        share = min(self.device_busy_seconds - busy, self.storage_wait_seconds - waited)
        self.storage_wait_seconds -= share
        self.device_wait_seconds += share
        if self.device_failure:
            raise self.device_failure

    def _sleep(self, wakeup: LockType, seconds: float) -> None:
        if isinstance(threading.current_thread(), _Thread):
            wakeup.acquire(timeout=seconds)
            return
        start = time.monotonic()
        try:
            self.on_training_idle(True)
            wakeup.acquire(timeout=seconds)
        finally:
            self.on_training_idle(False)
            self.storage_wait_seconds += time.monotonic() - start


class _Thread(threading.Thread):
    """Marks the group's own threads, whose waiting is no cost to training."""
