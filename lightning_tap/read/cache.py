"""The cache of decoded chunks, for records that are smaller than a chunk.

A sweep over steps comes back to one chunk of every part that it reads, again and again. A cache
that drops the least recently used chunk fails completely as soon as those don't all fit. This one
then keeps a share of each: the elements that come next in the direction of the sweep.
"""

import os
import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

_IDLE_ROUNDS = 16


@dataclass(slots=True)
class _Entry:
    """A chunk's elements from `first` on, and the last request for them."""

    values: NDArray[Any]
    first: int
    unread: int
    """How many more elements will be asked for if a sweep reads each of them once."""
    start: int
    stop: int
    is_backward: bool
    last_use: int

    def trim(self, max_bytes: int) -> None:
        """Keep only the elements that a sweep would ask for next."""
        count = max_bytes // self.values.itemsize
        if self.is_backward:
            start, stop = max(self.first, self.start - count), self.start
        else:
            start, stop = self.stop, self.stop + count
        self.values, self.first = self.values[start - self.first : stop - self.first].copy(), start


class ChunkCache:
    """Holds at most `max_bytes`, and `max_part_bytes` for one part. Any thread may use it.

    A part's chunks are freed with the part.
    """

    def __init__(self, max_bytes: int, max_part_bytes: int | None = None) -> None:
        self.max_bytes = max_bytes
        self.max_part_bytes = max_bytes if max_part_bytes is None else max_part_bytes
        self.clear()

    def clear(self) -> None:
        """Forget everything."""
        self._lock = threading.Lock()
        # Each part's entries are in the order of their last use.
        self._parts: WeakKeyDictionary[object, dict[int, _Entry]] = WeakKeyDictionary()
        self._bytes = 0  # this still counts the parts that were freed since `_evict`
        self._clock = 0

    def get(
        self, part: object, number: int, start: int, stop: int, used: int
    ) -> NDArray[Any] | None:
        """Return a range of a chunk's elements, if it is here. The caller takes `used` of them."""
        with self._lock:
            entries = self._parts.get(part)
            entry = entries.get(number) if entries else None
            if not (entries and entry):
                return None
            if start < entry.first or stop > entry.first + len(entry.values):
                return None
            self._clock += 1
            if start != entry.start:
                entry.is_backward = start < entry.start
            entry.start, entry.stop, entry.last_use = start, stop, self._clock
            entry.unread -= used
            entries[number] = entries.pop(number)
            return entry.values[start - entry.first : stop - entry.first]

    def put(
        self, part: object, number: int, values: NDArray[Any], start: int, stop: int, used: int
    ) -> None:
        """Keep a chunk that was decoded for a request that `get` could not serve."""
        with self._lock:
            self._clock += 1
            is_backward = stop == len(values)
            entry = _Entry(values, 0, len(values) - used, start, stop, is_backward, self._clock)
            entries = self._parts.setdefault(part, {})
            if trimmed := entries.get(number):
                entry.is_backward = start < trimmed.start
                entry.unread = trimmed.unread - used if trimmed.unread > 0 else entry.unread
            free_bytes = self.max_part_bytes - values.nbytes
            for other, old in reversed(list(entries.items())):
                if other == number or old.unread <= 0 or old.values.nbytes > free_bytes:
                    self._bytes -= entries.pop(other).values.nbytes
                else:
                    free_bytes -= old.values.nbytes
            entries[number] = entry
            self._bytes += values.nbytes
            if self._bytes > self.max_bytes:
                self._evict()

    def _evict(self) -> None:
        """Free a quarter of the cache, so that this runs rarely."""
        target = self.max_bytes * 3 // 4
        parts = [entries for entries in self._parts.values() if entries]
        self._bytes = sum(entry.values.nbytes for entries in parts for entry in entries.values())

        # Evict first the chunks that no sweep is still reading, from the oldest.
        idle_before = self._clock - _IDLE_ROUNDS * len(parts)
        spare = []
        for entries in parts:
            latest = next(reversed(entries))
            for number, entry in entries.items():
                if number != latest or entry.unread <= 0 or entry.last_use < idle_before:
                    spare.append((entry.last_use, number, entries))
        for _, number, entries in sorted(spare, key=lambda item: item[0]):
            if self._bytes <= target:
                return
            self._bytes -= entries.pop(number).values.nbytes

        # The others get equal shares. What a small one doesn't need goes to the larger ones.
        active = [entry for entries in parts for entry in entries.values()]
        active.sort(key=lambda entry: entry.values.nbytes)
        self._bytes = 0
        for done, entry in enumerate(active):
            share = (target - self._bytes) // (len(active) - done)
            if entry.values.nbytes > share:
                entry.trim(share)
            self._bytes += entry.values.nbytes


SHARED_CACHE = ChunkCache(512 << 20, max_part_bytes=64 << 20)
"""The cache of all the runs that this process has open."""

if hasattr(os, "register_at_fork"):
    # Another thread may hold the lock when a DataLoader forks its workers.
    os.register_at_fork(after_in_child=SHARED_CACHE.clear)
