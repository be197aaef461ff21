"""How the memory caps are shared out, and the pools that reuse buffers within each share."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.store import aligned_buffer
from lightning_tap.write.threads import Condition, ThreadGroup

WINDOW_SHARE = 0.75
"""How much of `host_memory` a flight recorder's window may take."""
SMALLEST_CHUNK = 256

_LARGEST_CHUNK = 2 << 20
_SMALL_RECORD_CHUNK = 1280 << 10  # for small records: it stays open long, and each commit writes it
_LARGEST_SLAB = 32 << 20
_SMALLEST_MAPPED = 64 << 10


def host_memory(size: int) -> NDArray[np.uint8]:
    """Allocate memory that, unless it is small, goes back to the system when it is freed."""
    if size < _SMALLEST_MAPPED:
        return np.empty(size, np.uint8)
    return np.frombuffer(aligned_buffer(size), np.uint8, size)


class Buffer:
    """Memory that goes back to its pool when its last user releases it."""

    __slots__ = ("device", "memory", "pool", "size", "users")

    def __init__(self, memory: Any, size: int, device: Hashable, pool: "Pool") -> None:
        self.memory, self.size, self.device, self.pool = memory, size, device, pool
        self.users = 1

    def borrow(self) -> "Buffer":
        """Add a user."""
        with self.pool.lock:
            self.users += 1
        return self

    def release(self) -> None:
        """End one use."""
        with self.pool.lock:
            self.users -= 1
            if not self.users:
                self.pool.give(self)


class Pool:
    """Buffers that are made when first needed and then reused, up to a limit in bytes.

    At the limit, a buffer of one size can be made only by freeing those of another, and its pages
    cost more than the copy into them. So that is put off until `slack` bytes lie idle.
    """

    def __init__(
        self, limit: int, threads: ThreadGroup, wait: Callable[[Condition], None], slack: int = 0
    ) -> None:
        self.limit, self.lock = limit, threads.lock
        self.allocated = self.peak = 0
        self.buffers: set[Buffer] = set()
        """All its buffers. This keeps the thread that last used one from freeing it."""
        self.grow: Callable[[int], None] = lambda size: None
        """May raise the limit by a size that doesn't fit. It is called under the lock."""
        self._threads, self._wait, self._slack = threads, wait, slack
        self._in_use = 0
        self._free: dict[tuple[int, Hashable], list[Buffer]] = defaultdict(list)

    def has_room(self, size: int) -> bool:
        """Say whether so many more bytes may be in use. Without slack, `take` would not wait."""
        return self._in_use + size <= self.limit

    def _can_take(self, size: int, device: Hashable) -> bool:
        frees_none = self._free[size, device] or self.allocated + size <= self.limit
        return self.has_room(size if frees_none else size + self._slack)

    def take(
        self, size: int, allocate: Callable[[int], Any] = host_memory, device: Hashable = None
    ) -> Buffer:
        """Return a buffer. This is where a thread waits when those behind it can't keep up."""
        while True:
            with self.lock:
                if not self.has_room(size):
                    self.grow(size)
                if self._can_take(size, device):
                    self._in_use += size
                    # The latest comes first: it is the likeliest to be in a cache.
                    if free := self._free[size, device]:
                        free[-1].users = 1
                        return free.pop()
                    self.allocated += size
                    self.trim()
                    break
            self._wait(lambda: self._can_take(size, device))
        try:
            buffer = Buffer(allocate(size), size, device, self)
        except BaseException:
            with self.lock:
                self._in_use -= size
                self.allocated -= size
            raise
        self.buffers.add(buffer)
        self.peak = max(self.peak, self.allocated)
        return buffer

    def give(self, buffer: Buffer) -> None:
        """Take back a buffer that has no user. Call it under the lock."""
        self._in_use -= buffer.size
        self._free[buffer.size, buffer.device].append(buffer)
        self._threads.notify()

    def trim(self) -> None:
        """Let go of unused buffers until the rest fit the limit. Call it under the lock."""
        for (size, _), free in self._free.items():
            while free and self.allocated > self.limit:
                self.buffers.discard(free.pop())
                self.allocated -= size

    def cede(self, size: int, other: "Pool") -> bool:
        """Move some of the limit to another pool, unless it is in use. Call it under the lock."""
        if not self.has_room(size):
            return False
        self.limit, other.limit = self.limit - size, other.limit + size
        self.trim()
        self.peak = min(self.peak, self.limit)  # or this room would count twice
        return True

    def clear(self) -> None:
        """Let go of all memory, whoever still refers to its buffer."""
        for buffer in self.buffers.copy():
            buffer.memory = None


class Budget:
    """Splits `host_memory` in sixteenths, so that every wait for memory ends.

    Seven are for slabs, pinned or not. Six are for chunks, of which the open ones may have five: a
    chunk that is not open is on its way to disk. Two are for the workers' encoding, and one is for
    the log and for the index rows that wait for a commit. A flight recorder's window comes on top.
    A backlog waits in slabs, so those take over what few streams leave of the chunks' share.
    """

    def __init__(self, memory: int, device_memory: int, workers: int, threads: ThreadGroup) -> None:
        self.index_bytes = sixteenth = memory // 16
        # Powers of two, since torch rounds pinned memory up to one.
        self.slab_size = power_of_two(min(_LARGEST_SLAB, sixteenth))
        self.gpu_slab_size = staging = power_of_two(min(self.slab_size, device_memory // 8))
        # A pinned slab takes several of a GPU's, so that the packer gets many steps at a time.
        self.pinned_size = min(self.slab_size, 4 * staging)
        self.device = Pool(device_memory, threads, threads.wait_for_device, slack=staging)
        self.slabs = Pool(7 * sixteenth - self.pinned_size, threads, threads.wait_for_device)
        self.pinned = Pool(self.pinned_size, threads, threads.wait)
        self.chunks = Pool(6 * sixteenth, threads, threads.wait, slack=sixteenth)
        # A worker holds a chunk widened to twice its size, and as much again compressed.
        self.largest_chunk = power_of_two(
            max(SMALLEST_CHUNK, min(_LARGEST_CHUNK, 2 * sixteenth // (4 * workers)))
        )
        self._lock = threads.lock
        self.slabs.grow, self.pinned.grow = self._grow_slabs, self._grow_pinned
        self._unclaimed, self._least_unclaimed = 5 * sixteenth, 3 * sixteenth // 2
        self._claims = self._expected = 0
        self._spare_shares = 0.0
        self.is_exceeded = False
        """Whether there are so many streams that even the smallest chunks don't fit."""

    def _grow_slabs(self, size: int) -> None:
        coming = (self._expected - self._claims) * self.largest_chunk
        can_spare = self._unclaimed - size >= max(self._least_unclaimed, coming)
        if can_spare and self.chunks.cede(size, self.slabs):
            self._unclaimed -= size

    def _grow_pinned(self, size: int) -> None:
        if self.slabs.limit - size < 2 * self.slab_size:
            self._grow_slabs(size)
        if self.slabs.limit - size >= 2 * self.slab_size:
            self.slabs.cede(size, self.pinned)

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
            shares = max(8, coming + self._spare_shares if coming > 0 else 2 * self._claims)
            size = min(self.largest_chunk, useful_size, int(self._unclaimed / shares))
            size = max(SMALLEST_CHUNK, size - size % _size_step(size))
            if (missing := size - self._unclaimed) > 0:  # no record is dropped for so few bytes
                self.chunks.limit += missing
                self._unclaimed, self.is_exceeded = size, True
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
