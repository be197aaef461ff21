"""How an array is cut into chunks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Grid:
    """The chunks of an array that grows along its first axis.

    A chunk has length 1 along some leading axes and is whole along the trailing ones, so it is one
    run of the array's elements in C order. Chunks are numbered in that order.
    """

    row_shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]

    @classmethod
    def fit(cls, row_shape: tuple[int, ...], elements: int, record_rows: int = 0) -> "Grid":
        """Choose large chunks of at most so many elements, that end with a record if they can."""
        shape = (0, *(max(1, length) for length in row_shape))
        axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= elements)
        slab = math.prod(shape[axis + 1 :])
        length = elements // slab
        # Bit shuffle silently does nothing unless the element count is a multiple of 8.
        unit = 8 // math.gcd(slab, 8)
        aligned = 0
        if axis == 0:
            counts = range(min(length, record_rows), (length - 1) // 2, -1)
            aligned = next((n for n in counts if n % unit == 0 and record_rows % n == 0), 0)
        if aligned:
            length = aligned
        elif length >= unit:
            length -= length % unit
            if axis:  # even pieces, so that the last of a row is not mostly padding
                pieces = -(-shape[axis] // length)
                length = -(-shape[axis] // (pieces * unit)) * unit
        return cls(row_shape, (*[1] * axis, length, *shape[axis + 1 :]))

    @cached_property
    def row_size(self) -> int:
        """Elements in a row."""
        return math.prod(self.row_shape)

    @cached_property
    def chunk_size(self) -> int:
        """Elements in a chunk's file, with any padding."""
        return math.prod(self.chunk_shape)

    @cached_property
    def _period(self) -> tuple[int, int]:
        """The elements and the chunks after which the cuts repeat."""
        axis = len(self.row_shape)
        while axis and self.chunk_shape[axis] == self.row_shape[axis - 1]:
            axis -= 1
        elements = math.prod(self.row_shape[axis - 1 :]) if axis else self.chunk_size
        return elements, -(-elements // self.chunk_size)

    def span(self, number: int) -> tuple[int, int]:
        """Return the first element of a chunk, and how many it holds when full."""
        elements, chunks = self._period
        period, within = divmod(number, chunks)
        start = within * self.chunk_size
        return period * elements + start, min(self.chunk_size, elements - start)

    def number_at(self, element: int) -> int:
        """Return the chunk that holds an element."""
        elements, chunks = self._period
        period, within = divmod(element, elements)
        return period * chunks + within // self.chunk_size

    def cover(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield (chunk, start, stop within it) for a range of elements."""
        while start < stop:
            number = self.number_at(start)
            first, size = self.span(number)
            yield number, start - first, min(size, stop - first)
            start = first + size

    @cached_property
    def chunks_in_row(self) -> tuple[int, ...]:
        """How many chunks lie along each axis but the first."""
        pairs = zip(self.row_shape, self.chunk_shape[1:], strict=True)
        return tuple(-(-length // step) for length, step in pairs)

    def coordinates(self, number: int) -> list[int]:
        """Return a chunk's position along each axis, counted in chunks."""
        inner = []
        for count in reversed(self.chunks_in_row):
            number, coordinate = divmod(number, count)
            inner.append(coordinate)
        return [number, *reversed(inner)]

    def key(self, number: int) -> str:
        """Name a chunk's file, in an array without shards."""
        return ".".join(map(str, ("c", *self.coordinates(number))))
