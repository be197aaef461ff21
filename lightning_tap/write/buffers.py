"""Buffers, the pools that reuse them, and how the memory caps are shared out."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from lightning_tap.errors import ConfigError
from lightning_tap.store import aligned_buffer
from lightning_tap.write.threads import Condition, ThreadGroup

T = TypeVar("T")

WINDOW_SHARE = 0.75
"""How much of `host_memory` a flight recorder's window may take."""

_LARGEST_CHUNK = 2 << 20
_SMALL_RECORD_CHUNK = 1280 << 10  # for small records: it stays open long, and each commit writes it
_SMALLEST_CHUNK = 256
_LARGEST_STAGING = 32 << 20
_SMALLEST_MAPPED = 64 << 10


class HostBuffer:
    """Host memory for one chunk, or for a piece of a step that the flight recorder holds."""

    def __init__(self, size: int) -> None:
        if size >= _SMALLEST_MAPPED:
            self.bytes = np.frombuffer(aligned_buffer(size), np.uint8, size)
        else:
            self.bytes = np.empty(size, np.uint8)
        self.address: int = self.bytes.ctypes.data


class BufferPool:
    """Buffers that are made when first needed and then reused, up to a limit in bytes.

    At the limit, a buffer of one size can be made only by freeing those of another, and its pages
    cost more than the copy into them. So that is put off until `slack` bytes lie idle.
    """

    def __init__(
        self, limit: int, threads: ThreadGroup, wait: Callable[[Condition], None], slack: int = 0
    ) -> None:
        self.limit, self._slack = limit, slack
        self.allocated = 0
        self.allocations: dict[int, object] = {}
        """All its buffers by id. This keeps the thread that last used one from freeing it."""
        self._threads = threads
        self._wait = wait
        self._in_use = 0
        self._free: dict[tuple[int, Hashable], list[Any]] = defaultdict(list)
        self.on_growth: Callable[[], None] = lambda: None

    def has_room(self, size: int) -> bool:
        """Say whether so many more bytes may be in use. Without slack, `take` would not wait."""
        return self._in_use + size <= self.limit

    def _can_take(self, size: int, device: Hashable) -> bool:
        frees_none = self._free[size, device] or self.allocated + size <= self.limit
        return self.has_room(size if frees_none else size + self._slack)

    def take(self, size: int, make: Callable[[int], T], device: Hashable = None) -> T:
        """Return a buffer. This is where training waits when the threads have fallen behind."""
        while True:
            with self._threads.lock:
                if self._can_take(size, device):
                    self._in_use += size
                    # The latest comes first: it is the likeliest to be in a cache.
                    if free := self._free[size, device]:
                        return free.pop()
                    self.allocated += size
                    self.trim()
                    break
            self._wait(lambda: self._can_take(size, device))
        try:
            buffer = make(size)
        except BaseException:
            with self._threads.lock:
                self._in_use -= size
                self.allocated -= size
            raise
        self.allocations[id(buffer)] = buffer
        self.on_growth()
        return buffer

    def give(self, size: int, buffer: object, device: Hashable = None) -> None:
        """Take a buffer back."""
        with self._threads.lock:
            self._in_use -= size
            self._free[size, device].append(buffer)
            self._threads.notify()

    def trim(self) -> None:
        """Let go of unused buffers until the rest fit the limit. Call it under the lock."""
        for (size, _), free in self._free.items():
            while free and self.allocated > self.limit:
                self.allocations.pop(id(free.pop()), None)
                self.allocated -= size

    def clear(self) -> None:
        """Let go of all buffers."""
        with self._threads.lock:
            self._free.clear()
            self.allocations = {}


class MemoryBudget:
    """Splits `host_memory` in sixteenths, so that no use of it can starve another.

    Nine are for chunks, of which the open ones may have seven: a chunk that is not open is on its
    way to disk, so a wait for one always ends. Four are pinned, two are for the workers' encoding,
    and one is for index rows that wait for a commit. A flight recorder's window comes on top.
    """

    def __init__(
        self, host_memory: int, window: int, device_memory: int, workers: int, threads: ThreadGroup
    ) -> None:
        self._sixteenth = sixteenth = host_memory // 16
        self.chunks = BufferPool(9 * sixteenth, threads, threads.wait, slack=sixteenth)
        self.pinned = BufferPool(4 * sixteenth, threads, threads.wait)
        self.window = BufferPool(window, threads, threads.wait_for_device)
        # A power of two, since torch rounds pinned memory up to one.
        self.staging_size = power_of_two(min(_LARGEST_STAGING, device_memory // 8, sixteenth))
        # Small staging buffers have a pool of their own, so that neither size evicts the other.
        self.small_device = BufferPool(self.staging_size, threads, threads.wait_for_device)
        self.device = BufferPool(
            device_memory - self.staging_size, threads, threads.wait_for_device
        )
        self.pools = (self.chunks, self.pinned, self.window, self.device, self.small_device)
        for pool in self.pools:
            pool.on_growth = self._note_peaks
        self.peak_host_bytes = self.peak_device_bytes = 0
        self.index_bytes = sixteenth
        # A worker holds a chunk widened to twice its size, and as much again compressed.
        self._largest_chunk = power_of_two(
            max(_SMALLEST_CHUNK, min(_LARGEST_CHUNK, 2 * sixteenth // (4 * workers)))
        )
        self._lock = threads.lock
        self._host_memory = host_memory + window
        self._unclaimed = 7 * sixteenth
        self._claims = self._expected = 0
        self._spare_shares = 0.0

    def _note_peaks(self) -> None:
        with self._lock:
            on_host = self.chunks.allocated + self.pinned.allocated + self.window.allocated
            self.peak_host_bytes = max(self.peak_host_bytes, on_host)
            on_device = self.device.allocated + self.small_device.allocated
            self.peak_device_bytes = max(self.peak_device_bytes, on_device)

    def grow_pinned(self) -> None:
        """Turn memory that the chunks can spare into one more pinned buffer.

        The backlog of a GPU waits in pinned memory, and then the chunks need little of their share.
        """
        size = self.staging_size
        with self._lock:
            if self._unclaimed - size >= 3 * self._sixteenth and self.chunks.has_room(size):
                self._unclaimed -= size
                self.chunks.limit -= size
                self.chunks.trim()
                self.pinned.limit += size

    def expect_parts(self, count: int) -> None:
        """Say how many parts there will be in all."""
        if count > max(self._expected, self._claims):
            self._expected = count
            self._spare_shares = max((count - self._claims) / 2, 2 * self._claims)

    def claim_chunk(self, record_bytes: int) -> int:
        """Set aside the room for one more part's open chunk, and return its size.

        The parts that were expected at first share two thirds evenly. Any more get shrinking shares
        of what is left, so that there is room for a number that nobody foresaw.
        """
        useful_size = max(64 << 10, power_of_two(4096 * max(1, record_bytes)))
        if record_bytes <= _SMALL_RECORD_CHUNK // 16:
            useful_size = min(useful_size, _SMALL_RECORD_CHUNK)
        with self._lock:
            coming = self._expected - self._claims
            shares = max(12, coming + self._spare_shares if coming > 0 else 2 * self._claims)
            size = min(self._largest_chunk, useful_size, int(self._unclaimed / shares))
            size = max(_SMALLEST_CHUNK, size - size % _size_step(size))
            if size > self._unclaimed:
                raise ConfigError(
                    f"host_memory={self._host_memory} is too little for {self._claims + 1} "
                    "streams: give 1MiB a stream if you can, or record fewer"
                )
            self._unclaimed -= size
            self._claims += 1
        return size

    def return_chunk(self, size: int) -> None:
        """Undo `claim_chunk`."""
        with self._lock:
            self._unclaimed += size
            self._claims -= 1


def buffer_size(size: int) -> int:
    """Round up to one of few sizes, so that parts can use each other's buffers."""
    return size + -size % _size_step(size)


def _size_step(size: int) -> int:
    return max(1, power_of_two(size) // 4)


def power_of_two(size: int) -> int:
    """Round down to a power of two."""
    return 1 << max(0, size.bit_length() - 1)
