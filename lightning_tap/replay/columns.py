"""One stream as a column: its records in some order, with their leading axes folded into rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import ConfigError, TapError
from lightning_tap.format import tagged
from lightning_tap.format.dtypes import DTYPES, DType
from lightning_tap.read.cache import ChunkCache
from lightning_tap.read.records import Records
from lightning_tap.read.rows import RowMap, bounds_of
from lightning_tap.read.selection import Ints

ReadRows = Callable[[int, int], NDArray[Any]]

_UNALIGNED_CHUNKS = 8


class Column(ABC):
    """`shapes` has a line for each record, and `bounds` the rows at which they start and end."""

    dtype: DType
    chunk_bytes = 0
    """The size of the largest chunk, decoded."""

    def __init__(self, records: Records, shapes: list[tuple[int, ...]], row_axes: int) -> None:
        self.name = records.name
        self.records = records
        self.axes = min(row_axes, len(shapes[0]))
        self.row_shape = shapes[0][self.axes :]
        for index, shape in enumerate(shapes):
            if len(shape) != len(shapes[0]) or shape[self.axes :] != self.row_shape:
                raise TapError(
                    f"the rows of {self.name} differ: it has the shape {shapes[0]} at "
                    f"{records.where(0)}, and {shape} at {records.where(index)}. Raise row_axes "
                    "to take in the axes that vary, or select() records that are alike"
                )
        self.shapes = np.array(shapes, np.int64)
        self.bounds = bounds_of(self.shapes[:, : self.axes].prod(axis=1))
        self.row_size = math.prod(self.row_shape)

    @property
    def stored_row_bytes(self) -> int:
        """The size of a row as it is decoded, before bfloat16 and float8 are narrowed."""
        return self.row_size * self.dtype.stored.itemsize

    @abstractmethod
    def reader(self, cache_bytes: int) -> ReadRows:
        """Return a thread-safe function that reads the rows from start to stop, read-only."""

    def cuts(self) -> Ints:
        """Return the rows at which reading moves on to another chunk."""
        return np.empty(0, np.int64)


def column_of(records: Records, row_axes: int) -> Column:
    """Make a column of records, of which there is at least one."""
    owners, indexes = np.unique(records.owners, return_index=True)
    infos = [records.parts[owner].info for owner in owners]
    if any(info.shard for info in infos):
        raise ConfigError(
            f"{records.name} is sharded, so it has no rows of samples: use read(step)"
        )
    records.refuse_rows_of_groups()
    for info, index in zip(infos, indexes, strict=True):
        if info.torch_dtype != infos[0].torch_dtype:
            raise TapError(
                f"{records.name} is {infos[0].torch_dtype or 'no tensor'} at "
                f"{records.where(indexes[0])}, and {info.torch_dtype or 'no tensor'} at "
                f"{records.where(index)}: select() the steps that have one dtype"
            )
    return (_Tensors if infos[0].torch_dtype else _Numbers)(records, row_axes)


class _Tensors(Column):
    def __init__(self, records: Records, row_axes: int) -> None:
        super().__init__(records, records.shapes(), row_axes)
        self.dtype = DTYPES[str(records.part(0).info.torch_dtype)]
        # By single elements, since a row of the column may span several rows of a part.
        self._elements = RowMap(records, ())
        grids = [records.parts[owner].grid for owner in np.unique(records.owners)]
        self.chunk_bytes = max(grid.chunk_size for grid in grids) * self.dtype.stored.itemsize

    def cuts(self) -> Ints:
        cuts, previous, size = [], None, self.row_size
        for part, offset, start, stop in self._elements.extents(0, len(self._elements)):
            for number, low, high in part.grid.cover(offset, offset + stop - start):
                # A cut inside a row has a chunk decoded twice, so few of those are made.
                rare = number % _UNALIGNED_CHUNKS == 0
                if (part, number) != previous and (start % size == 0 or rare):
                    cuts.append(-(-start // size))
                previous, start = (part, number), start + high - low
        return np.array(cuts, np.int64)

    def reader(self, cache_bytes: int) -> ReadRows:
        cache, size = ChunkCache(cache_bytes), self.row_size

        def read(start: int, stop: int) -> NDArray[Any]:
            values = self._elements.read(start * size, stop * size, self.dtype.stored, cache)
            return values.reshape(stop - start, *self.row_shape)

        return read


class _Numbers(Column):
    """Python numbers and lists of them, such as sample ids. They are few, and held in memory."""

    def __init__(self, records: Records, row_axes: int) -> None:
        values = [_numbers_at(records, index) for index in range(len(records))]
        super().__init__(records, [value.shape for value in values], row_axes)
        numbers = [number for value in values for number in value.flat]
        array = np.array(numbers)
        changed = any(a != b for a, b in zip(numbers, array.tolist(), strict=True) if a == a)
        if array.dtype.name not in DTYPES or changed:
            raise TapError(f"no single dtype holds the numbers of {self.name}: use read(step)")
        self.dtype = DTYPES[array.dtype.name]
        self._rows = array.reshape(self.bounds[-1], *self.row_shape)

    def reader(self, cache_bytes: int) -> ReadRows:
        return lambda start, stop: self._rows[start:stop]


def _numbers_at(records: Records, index: int) -> NDArray[Any]:
    value = np.array(tagged.loads(records.array(index).tobytes()), object)
    for item in value.flat:
        if not isinstance(item, int | float):
            raise ConfigError(
                f"{records.name} holds a {type(item).__name__} at {records.where(index)}, but a "
                "column holds numbers: leave it out, and look it up by each row's step and sample, "
                "which coordinates=True adds"
            )
    return value
