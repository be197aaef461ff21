"""Which rows a rank takes, where its batches start, and permutations that take no memory."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_tap.errors import ConfigError
from lightning_tap.read.selection import Ints

_ROUNDS = 6
_LEAST_SIDE = 16


class Permutation:
    """A random order of `range(size)`, of which any range is computed on demand.

    A number is a cell of a square grid. Each round shifts every line of the grid by a random
    amount and then swaps the axes, which makes a Feistel network. A number that lands past `size`
    goes through again until it is inside, and that keeps the map one to one.
    """

    def __init__(self, size: int, *seeds: int) -> None:
        self._size = size
        self._side = max(_LEAST_SIDE, math.isqrt(size) + 1)
        # NumPy promises the raw bits of a seed for all its versions, but not what methods draw.
        bits = np.random.PCG64([len(seeds), *seeds]).random_raw((_ROUNDS, self._side))
        self._shifts = (bits % np.uint64(self._side)).astype(np.int64)
        self._wrapped = np.tile(np.arange(self._side), 2)  # a look-up is faster than a remainder

    def take(self, start: int, stop: int) -> Ints:
        """Return the numbers at these positions in the order."""
        if self._size < _LEAST_SIDE**2:  # most would land outside, many times over
            grid = self._mix(np.arange(self._side**2))
            return grid[grid < self._size][start:stop]
        numbers = self._mix(np.arange(start, stop))
        outside = np.flatnonzero(numbers >= self._size)
        while len(outside):
            numbers[outside] = self._mix(numbers[outside])
            outside = outside[numbers[outside] >= self._size]
        return numbers

    def _mix(self, numbers: Ints) -> Ints:
        line = numbers // self._side
        column = numbers - line * self._side
        for shifts in self._shifts:
            line, column = self._wrapped[column + shifts[line]], line
        return line * self._side + column


@dataclass(frozen=True)
class RankSlice:
    """One rank's slice of an epoch's order: `rows` rows from `first` on, in `batches` batches."""

    rank: int
    first: int
    rows: int
    batches: int
    batch_size: int

    @classmethod
    def of(cls, total: int, batch_size: int, drop_last: bool, rank: int, ranks: int) -> "RankSlice":
        """Split `total` rows so that all ranks get equally many batches, and rows within one."""
        least, extra = divmod(total, ranks)
        batches = least // batch_size if drop_last else -(-(least + bool(extra)) // batch_size)
        if batches > least:
            raise ConfigError(
                f"{total} rows can't give {ranks} ranks the same number of batches with "
                f"batch_size={batch_size}: write drop_last=True, or use fewer ranks"
            )
        first = rank * least + min(rank, extra)
        return cls(rank, first, least + (rank < extra), batches, batch_size)

    def span(self, batch: int) -> tuple[int, int]:
        """Return a batch's rows, counted from `first`."""
        return self._start(batch), self._start(batch + 1)

    def _start(self, batch: int) -> int:
        # A rank that would run out a batch before the others saves a row for that batch.
        return min(batch * self.batch_size, self.rows - (self.batches - batch))
