"""The way from a tensor to host memory: a direct copy, or one through buffers on its GPU.

Training copies a GPU's tensors into a staging buffer. When that is full, and at the end of each
step, it marks the device with events and hands the buffer to the thread `tap-download`. That thread
takes its jobs in order, so a job behind a buffer runs once the buffer has reached the host.

Ctrl-C can stop the training thread between any two lines. So space is reserved before a write,
and `seal` can be called again after an interrupt at any point.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.write import transfer
from lightning_tap.write.buffers import BufferPool, MemoryBudget
from lightning_tap.write.copying import CopySpec, Destination, copy_piece, pieces
from lightning_tap.write.threads import Condition, DeviceError, Job, Submit, ThreadGroup, WriteError

Contents = list[tuple[Destination, int, int]]
"""For each range of bytes: its destination, its offset and its size."""
Copy = Callable[[Destination, Tensor, Tensor | None, CopySpec], None]

FAILURES = (WriteError, torch.OutOfMemoryError, torch.AcceleratorError, MemoryError, OSError)
"""The errors of a copy that are not about one tensor, and so end the recording."""

DEVICE_FAILURE, STALLED = "device failure", "device stalled"

_ALIGNMENT = 64
_SMALL_PER_FULL = 32  # a step with few bytes takes a small staging buffer
_MOST_LARGE_RECORDS = 512  # in a buffer; a smaller one is too small to be a chunk
_SHORTEST_POLL, _LONGEST_POLL = 0.0002, 0.005  # seconds
_STALL_SECONDS_ON_EXIT = 2.0  # a launcher kills the other ranks five seconds after one has died

_log = logging.getLogger(__name__)


def device_error(cause: BaseException) -> DeviceError:
    """Turn the failure of a device, or a lack of memory, into a `DeviceError`."""
    if isinstance(cause, DeviceError):
        return cause
    hint = ""
    if isinstance(cause, torch.OutOfMemoryError):
        hint = ". Lower device_memory, or the size of a batch"
    first_line = str(cause).partition("\n")[0].rstrip(".")
    error = DeviceError(f"copying a tensor raised {type(cause).__name__}: {first_line}{hint}")
    error.__cause__ = cause
    return error


@dataclass(slots=True, eq=False)
class StagedBatch:
    """A staging buffer in use."""

    buffer: transfer.DeviceBuffer
    size: int
    pool: BufferPool
    used: int = 0
    contents: Contents = field(default_factory=list)
    written: list[Any] = field(default_factory=list)
    is_downloaded: bool = False


class GroupLayout:
    """Where the tensors of a group lie in a staging buffer, one after the other."""

    def __init__(self, members: list[tuple[Destination, CopySpec]]) -> None:
        self.dtype = members[0][0].torch_dtype
        self.shapes = [spec.shape for _, spec in members]
        self.contents: Contents = []
        self.size = 0
        for destination, spec in members:
            self.contents.append((destination, self.size, spec.size))
            self.size += self.padded(spec.size)

    @staticmethod
    def padded(size: int) -> int:
        """Return the size of a tensor after padding for alignment."""
        return size + -size % _ALIGNMENT


class DeviceStager:
    """Training's side of one GPU. Its methods are called under the lock of the step log."""

    def __init__(
        self, cuda: transfer.Cuda, budget: MemoryBudget, downloader: "Downloader", seal_all: Job
    ) -> None:
        self.largest_group = budget.staging_size // 4
        """In bytes. A group that doesn't fit leaves the rest of a buffer empty."""
        self._cuda, self._budget, self._size = cuda, budget, budget.staging_size
        self._downloader, self._seal_all = downloader, seal_all
        self._small_size, self._last_used = self._size // _SMALL_PER_FULL, 0
        self._batch: StagedBatch | None = None
        self._unsent: StagedBatch | None = None

    def copy(
        self, destination: Destination, tensor: Tensor, scale: Tensor | None, spec: CopySpec
    ) -> None:
        """Queue the copy of a tensor into a staging buffer, on the current CUDA stream."""
        if torch_api.dispatch_mode_count():
            with torch_api.disable_dispatch_modes():
                return self.copy(destination, tensor, scale, spec)
        if self._cuda.is_capturing():
            raise RuntimeError("a CUDA graph is being captured, and its replays can't be seen")
        dtype, size = destination.torch_dtype, spec.size
        if not size:
            return None
        batch = self._batch or self._start_batch(size)
        if (offset := batch.used) + size >= batch.size:
            return self._copy_in_pieces(destination, tensor.detach(), scale)
        batch.used = offset + size + -size % _ALIGNMENT
        # Each step starts a buffer afresh, so the same views serve again and again.
        if (target := batch.buffer.views.get((offset, dtype, spec.shape))) is None:
            target = batch.buffer.view(offset, dtype, spec.shape)
        batch.buffer.write(copy_piece, target, tensor.detach(), scale)
        return batch.contents.append((destination, offset, size))

    def can_copy(self) -> bool:
        """Say whether `copy_group` may be called now."""
        return not (torch_api.dispatch_mode_count() or self._cuda.is_capturing())

    def copy_group(self, layout: GroupLayout, tensors: list[Tensor]) -> None:
        """Queue the copies of tensors that need no cast, in one launch."""
        if self._batch and self._batch.used + layout.size > self._batch.size:
            self.seal()
        batch = self._batch or self._start_batch(layout.size)
        buffer, start = batch.buffer, batch.used
        batch.used += layout.size
        if not (placed := buffer.groups.get(layout)) or placed[0] != start:
            contents = [(where, start + offset, size) for where, offset, size in layout.contents]
            places = zip(contents, layout.shapes, strict=True)
            targets = [buffer.view(offset, layout.dtype, shape) for (_, offset, _), shape in places]
            placed = buffer.groups[layout] = start, targets, contents
        with torch.inference_mode():  # in place of detaching each
            buffer.write_many(placed[1], tensors)
        batch.contents += placed[2]

    def _copy_in_pieces(
        self, destination: Destination, source: Tensor, scale: Tensor | None
    ) -> None:
        dtype, done, total = destination.torch_dtype, 0, source.numel()
        while done < total:
            batch = self._batch or self._start_batch(self._size)
            offset = batch.used
            if count := min(total - done, (batch.size - offset) // dtype.itemsize):
                size = count * dtype.itemsize
                batch.used = offset + size + -size % _ALIGNMENT
                for target, piece in pieces(
                    batch.buffer.view(offset, dtype, (count,)), source, done
                ):
                    batch.buffer.write(copy_piece, target, piece, scale)
                batch.contents.append((destination, offset, size))
                done += count
            if batch.used == batch.size:
                self.seal()

    def _start_batch(self, needed: int) -> StagedBatch:
        self.seal()
        pool, size = self._budget.small_device, self._small_size
        if max(needed, self._last_used, _ALIGNMENT) > size // 2 or not pool.has_room(size):
            pool, size = self._budget.device, self._size
        if not pool.has_room(size):
            self._seal_all()  # half-full buffers of other GPUs would never come back
        self._batch = StagedBatch(pool.take(size, self._allocate, self._cuda), size, pool)
        return self._batch

    def _allocate(self, size: int) -> transfer.DeviceBuffer:
        try:
            return transfer.DeviceBuffer(self._cuda, size)
        except Exception as error:
            raise device_error(error) from error

    def seal(self) -> None:
        """Send off the buffer that is in use, if there is one."""
        if self._batch:
            self._last_used = self._batch.used
            self._unsent, self._batch = self._batch, None
        if (batch := self._unsent) and not batch.written:
            try:
                batch.written = batch.buffer.seal()
            except Exception as error:
                raise device_error(error) from error
        if batch:
            self._downloader.submit(partial(self._downloader.download, self._cuda, batch))
            self._unsent = None

    def close(self) -> None:
        """Let go of the buffer."""
        self._batch = self._unsent = None


class PinnedBuffer:
    """Pinned memory that goes back to its pool when the last chunk in it is written."""

    def __init__(self, memory: Tensor, pool: BufferPool, threads: ThreadGroup) -> None:
        self.memory = memory
        self.bytes, self.address = memory.numpy(), memory.data_ptr()
        self.used = 0
        self._pool, self._lock = pool, threads.lock
        self._borrowers = 1

    def borrow(self) -> Job:
        """Return the function that gives it back."""
        with self._lock:
            self._borrowers += 1
        return self.release

    def release(self) -> None:
        """End one use."""
        with self._lock:
            self._borrowers -= 1
            if not self._borrowers:  # hazard 4
                self._pool.give(len(self.bytes), self.memory)


class Downloader:
    """The thread that brings batches to pinned memory, and hands their bytes on.

    It polls events and never blocks in a call to the device, so it ends even if that hangs.
    """

    def __init__(
        self, budget: MemoryBudget, threads: ThreadGroup, on_device_problem: Callable[[str], None]
    ) -> None:
        self.submit_always: Submit = threads.start("download")
        self._budget, self._threads, self._on_device_problem = budget, threads, on_device_problem
        self._pinned: PinnedBuffer | None = None
        self._cuda: transfer.Cuda | None = None

    def submit(self, job: Job) -> None:
        """Queue a job, which is left out if a device fails before its turn."""
        self.submit_always(partial(self._run, job))

    def _run(self, job: Job) -> None:
        threads = self._threads
        try:
            if not threads.device_failure:
                job()
        except DeviceError as error:
            _log.debug("Nothing more can be downloaded", exc_info=True)
            self._on_device_problem(DEVICE_FAILURE)
            with threads.lock:
                threads.device_failure = error
                threads.notify()

    def download(self, cuda: transfer.Cuda, batch: StagedBatch) -> None:
        """Copy a batch to pinned memory, and give each destination its bytes."""
        if batch.is_downloaded:  # an interrupt can queue it twice
            return
        batch.is_downloaded, size, start = True, batch.used, time.monotonic()
        try:
            if cuda is not self._cuda:
                cuda.enter_thread()
                self._cuda = cuda
            self._await(batch.written)  # hazard 2
            pinned = self._pinned_with_room(cuda, size)
            target = pinned.memory[pinned.used : pinned.used + size]
            self._await([batch.buffer.download(target)])  # hazard 3
        except WriteError:
            raise
        except Exception as error:
            raise device_error(error) from error
        batch.pool.give(batch.size, batch.buffer, cuda)
        first, pinned.used = pinned.used, pinned.used + size
        address, large = pinned.address + first, self._budget.staging_size // _MOST_LARGE_RECORDS
        for destination, offset, count in batch.contents:
            if count < large:
                destination.write(address + offset, count)
            else:
                destination.write_shared(pinned, first + offset, count)
        seconds, count = time.monotonic() - start, len(batch.contents)
        _log.debug("Downloaded %d bytes of %d records in %.4f s", size, count, seconds)

    def _pinned_with_room(self, cuda: transfer.Cuda, size: int) -> PinnedBuffer:
        pool, capacity = self._budget.pinned, self._budget.staging_size
        if self._pinned and self._pinned.used + size > capacity:
            self._pinned.release()
            self._pinned = None
        if not self._pinned:
            if not pool.has_room(capacity):
                self._budget.grow_pinned()
            memory = pool.take(capacity, cuda.allocate_pinned)
            self._pinned = PinnedBuffer(memory, pool, self._threads)
        return self._pinned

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
            report_after = _STALL_SECONDS_ON_EXIT if was_exiting else threads.stall_seconds
            if stalled > report_after and not has_reported:
                has_reported = True
                _log.debug("The device has been busy for %.0f seconds", waited)
                self._on_device_problem(STALLED)

    def close(self) -> None:
        """Let go of the pinned buffer."""
        self._pinned = None


class Staging:
    """Chooses the copy for each device, and knows when the copies have reached the host.

    `on_device_problem` is called on the download thread when a device stalls or fails.
    """

    def __init__(
        self, budget: MemoryBudget, threads: ThreadGroup, on_device_problem: Callable[[str], None]
    ) -> None:
        self._budget, self._threads, self._on_device_problem = budget, threads, on_device_problem
        self._by_device: dict[torch.device, DeviceStager | None] = {}
        self._stagers: dict[transfer.Cuda, DeviceStager] = {}
        self._downloader: Downloader | None = None

    def copy_from(self, device: torch.device) -> Copy:
        """Return the function that copies the tensors of a device."""
        stager = self.stager_of(device)
        return stager.copy if stager else Destination.write_tensor

    def stager_of(self, device: torch.device) -> DeviceStager | None:
        """Return a GPU's stager, or None for a device whose tensors are copied directly."""
        if device not in self._by_device:
            if (cuda := transfer.runtime_for(device)) and cuda not in self._stagers:
                budget = self._budget
                self._downloader = self._downloader or Downloader(
                    budget, self._threads, self._on_device_problem
                )
                self._stagers[cuda] = DeviceStager(cuda, budget, self._downloader, self._seal)
            self._by_device[device] = self._stagers[cuda] if cuda else None
        return self._by_device[device]

    def _seal(self) -> None:
        for stager in self._stagers.values():
            stager.seal()

    def after_arrival(self, job: Job) -> None:
        """Run a job once all that was copied so far is on the host: now, if there is no GPU."""
        if not self._downloader:
            return job()
        self._seal()
        self._downloader.submit(job)

    def arrival(self) -> Condition:
        """Return a condition that holds once all sealed buffers have arrived, or never will."""
        return self._threads.fence(self._downloader.submit_always) if self._downloader else _always

    def close(self, failed: bool) -> None:
        """Give the memory back. The thread has ended."""
        budget = self._budget
        on_device = budget.device, budget.small_device, budget.pinned
        if not all(map(transfer.is_alive, self._stagers)):
            failed = True
            transfer.never_free([pool.allocations for pool in on_device])
        for stager in self._stagers.values():
            stager.close()
        if self._downloader:
            self._downloader.close()
        for pool in budget.pools:
            pool.clear()
        if self._stagers and not failed:  # it waits for the device, which may hang
            next(iter(self._stagers)).release_pinned()


def _always() -> bool:
    return True
