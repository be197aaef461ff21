"""Shuffling rows that arrive block by block, in a pool of fixed size.

A batch takes rows from all over the pool, and the next rows to arrive take their slots. So decoding
never pauses, and no memory goes to a second pool that fills while the first drains.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from threading import Event

import numpy as np

from lightning_tap.read.selection import Ints
from lightning_tap.replay.order import Permutation
from lightning_tap.replay.paired_rows import RowBlock

_NUMBER_BYTES = 56  # five arrays at once in a Permutation, its flags, and the numbers before


class RowQueue:
    """Rows as they are decoded, to be taken in any amounts."""

    def __init__(self, blocks: Iterator[RowBlock], cancelled: Event) -> None:
        self._blocks, self._cancelled = blocks, cancelled
        self._block: RowBlock = {}
        self._used = self._size = 0

    def next(self, most: int) -> tuple[RowBlock, int]:
        """Return some of the next rows, and how many."""
        if self._used == self._size:
            self._block = {}
            block = None if self._cancelled.is_set() else next(self._blocks, None)
            if block is None:  # the loop was left, or an earlier batch failed
                raise CancelledError
            self._block, self._used, self._size = block, 0, len(next(iter(block.values())))
        start, self._used = self._used, min(self._size, self._used + most)
        return {k: rows[start : self._used] for k, rows in self._block.items()}, self._used - start

    def take(self, start: int, stop: int, out: RowBlock) -> None:
        """Fill a batch with the next rows, as they come."""
        done = 0
        while done < stop - start:
            piece, count = self.next(stop - start - done)
            for name, rows in piece.items():
                out[name][done : done + count] = rows
            done += count


class SlotSchedule:
    """Computes, from the seeds alone, the slots that rows enter and that batches read.

    Rows leave in rounds, each of which goes through the slots in a new random order. Arrival n goes
    to the slot that departure n - size has freed. The round before the last stops when the arrivals
    run out, so that the last starts with a full pool too.
    """

    def __init__(self, rows: int, size: int, seeds: tuple[int, ...]) -> None:
        self.rows, self.size = rows, min(rows, size)
        self._seeds = seeds
        self._orders: dict[int, Permutation] = {}

    def leaving(self, start: int, stop: int) -> Ints:
        """Return the slots of the departures from `start`, up to `stop` or the end of the round."""
        last = self.rows - self.size
        first = last if start >= last else start - start % self.size
        end = self.rows if start >= last else min(last, first + self.size)
        if first not in self._orders:
            self._orders = {first: Permutation(self.size, *self._seeds, first)}
        return self._orders[first].take(start - first, min(stop, end) - first)

    def arriving(self, start: int, stop: int) -> Ints:
        """Return the slots of the arrivals from `start`, up to `stop` or the end of the round."""
        if start < self.size:
            return np.arange(start, min(stop, self.size))
        return self.leaving(start - self.size, stop - self.size)

    def first_needed(self, departure: int) -> int:
        """Return the first arrival that is needed to rebuild the pool for a given departure."""
        return (min(self.rows, departure + self.size) // self.size - 1) * self.size


class ShuffleBuffer:
    """The rows in their slots. `arrived` is the number of the first row that `arrivals` gives.

    The numbers of the slots are worked out a few at a time, in at most `scratch` bytes.
    """

    def __init__(
        self,
        slots: SlotSchedule,
        widths: Mapping[str, int],
        arrivals: RowQueue,
        arrived: int,
        scratch: int,
    ) -> None:
        self._slots, self._arrivals, self._arrived = slots, arrivals, arrived
        self._at_once = max(1, scratch // _NUMBER_BYTES)
        self._rows = {k: np.empty((slots.size, width), np.uint8) for k, width in widths.items()}

    def take(self, start: int, stop: int, out: RowBlock) -> None:
        """Fill a batch with these departures. Each call goes on where the last one ended."""
        done = 0
        while start + done < stop:
            self._refill(min(self._slots.rows, start + done + self._slots.size))
            slots = self._slots.leaving(start + done, min(stop, start + done + self._at_once))
            for name, rows in self._rows.items():
                # In its default mode, NumPy would gather into a buffer first.
                rows.take(slots, 0, out[name][done : done + len(slots)], "clip")
            done += len(slots)

    def _refill(self, until: int) -> None:
        while self._arrived < until:
            slots = self._slots.arriving(self._arrived, min(until, self._arrived + self._at_once))
            while len(slots):
                piece, count = self._arrivals.next(len(slots))
                for name, rows in piece.items():
                    self._rows[name][slots[:count]] = rows
                slots, self._arrived = slots[count:], self._arrived + count
