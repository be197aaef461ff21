"""The thread that copies a GPU's slabs to pinned slabs. `transfer` lists the hazards.

It takes its jobs in order, so a job behind a segment runs once the segment has reached the host. It
polls events and never blocks in a call to the device, so it ends even if that hangs.
"""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_tap.write import transfer
from lightning_tap.write.budget import Budget, Buffer
from lightning_tap.write.packer import Packer
from lightning_tap.write.segments import Place, Segment
from lightning_tap.write.threads import (
    Condition,
    DeviceError,
    Job,
    ThreadGroup,
    WriteError,
    device_error,
)
from lightning_tap.write.window import DEVICE_FAILURE, STALLED

STALL_SECONDS_ON_EXIT = 2.0  # a launcher kills the other ranks five seconds after one has died
_SHORTEST_POLL, _LONGEST_POLL = 0.0002, 0.005  # seconds

_log = logging.getLogger(__name__)


class Downloader:
    """Passes segments on to the packer. `on_problem` is called when a device stalls or fails."""

    def __init__(
        self,
        budget: Budget,
        packer: Packer,
        threads: ThreadGroup,
        on_problem: Callable[[str], None],
    ) -> None:
        self._submit = threads.start("download")
        self._budget, self._packer, self._threads = budget, packer, threads
        self._on_problem = on_problem
        self._pinned: Buffer | None = None
        self._used = 0
        self._cuda: transfer.Cuda | None = None

    def submit(self, job: Job) -> None:
        """Queue a job, which is left out if a device fails before its turn."""
        self._submit(partial(self._run, job))

    def arrival(self) -> Condition:
        """Return a condition that holds once all segments so far have arrived, or never will."""
        return self._threads.fence(self._submit)

    def download(self, segment: Segment) -> None:
        """Bring a segment's bytes to the host. Its slabs on all GPUs fit in one pinned slab."""
        started = time.monotonic()
        places = {slabs: place for slabs, place in segment.places.items() if place.gpu}
        size = sum(place.size for place in places.values())
        if self._pinned and self._used + size > self._pinned.size:
            self._packer.retire(self._pinned)  # hazard 4
            self._pinned = None
        for slabs, place in places.items():
            try:
                segment.places[slabs] = self._copy(place)
            except WriteError:
                raise
            except Exception as error:
                raise device_error(error) from error
            place.slab.release()
        _log.debug("Downloaded %d bytes in %.4f s", size, time.monotonic() - started)
        self._packer.put(segment)

    def _copy(self, place: Place) -> Place:
        cuda, filled = place.gpu
        if cuda is not self._cuda:
            cuda.enter_thread()
            self._cuda = cuda
        self._await(filled)  # hazard 2
        if not self._pinned:
            pool, size = self._budget.pinned, self._budget.pinned_size
            self._pinned = pool.take(size, lambda size: cuda.allocate_pinned(size).numpy())
            self._used = 0
        arrived = Place(self._pinned, self._used, place.size)
        self._used += place.size
        # torch's own tensor, so that its allocator knows of a copy that is still under way.
        target = self._pinned.memory.base[arrived.start : self._used]
        self._await([place.slab.memory.download(target)])  # hazard 3
        return arrived

    def _run(self, job: Job) -> None:
        threads = self._threads
        try:
            if not threads.device_failure:
                job()
        except DeviceError as error:
            _log.debug("Nothing more can be downloaded", exc_info=True)
            self._on_problem(DEVICE_FAILURE)
            with threads.lock:
                threads.device_failure = error
                threads.notify()

    def _await(self, events: list[Any]) -> None:
        """Sleep until the events have passed. A hung device is given up only on the way out."""
        threads, waited = self._threads, 0.0
        since, was_exiting, has_reported = threads.clock, threads.is_exiting, False
        while not all(event.query() for event in events):
            threads.check()
            start = time.monotonic()
            time.sleep(min(_LONGEST_POLL, max(_SHORTEST_POLL, waited / 2)))
            slept = time.monotonic() - start
            waited += slept
            threads.device_busy_seconds += slept
            if threads.is_exiting and not was_exiting:
                since, was_exiting = threads.clock, True
            # A rank may wait in a collective for as long as the others like, so this is no error.
            stalled = threads.clock - since
            if was_exiting and stalled > threads.stall_seconds:
                raise DeviceError(f"the GPU has not answered for {threads.stall_seconds:g} seconds")
            report_after = STALL_SECONDS_ON_EXIT if was_exiting else threads.stall_seconds
            if stalled > report_after and not has_reported:
                has_reported = True
                _log.debug("The device has been busy for %.0f seconds", waited)
                self._on_problem(STALLED)
