"""One stream as a column: its records in some order, with their leading axes folded into rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import ConfigError, TapError
from lightning_tap.format import tagged
from lightning_tap.format.dtypes import DTYPES, DType
from lightning_tap.read.records import Records

Ints = NDArray[np.int64]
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
        for place, shape in enumerate(shapes):
            if len(shape) != len(shapes[0]) or shape[self.axes :] != self.row_shape:
                raise TapError(
                    f"the rows of {self.name} differ: it has the shape {shapes[0]} at "
                    f"{records.where(0)}, and {shape} at {records.where(place)}. Raise row_axes "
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
        """Return a function, for any thread, from (start, stop) to rows that are read-only."""

    def cuts(self) -> Ints:
        """Return the rows at which reading moves on to another chunk."""
        return np.empty(0, np.int64)


def column_of(records: Records, row_axes: int) -> Column:
    """Make a column of records, of which there is at least one."""
    owners, places = np.unique(records.owners, return_index=True)
    infos = [records.parts[owner].info for owner in owners]
    if any(info.shard for info in infos):
        raise ConfigError(
            f"{records.name} is sharded, so it has no rows of samples: use read(step)"
        )
    for info, place in zip(infos, places, strict=True):
        if info.torch_dtype != infos[0].torch_dtype:
            raise TapError(
                f"{records.name} is {infos[0].torch_dtype or 'no tensor'} at "
                f"{records.where(places[0])}, and {info.torch_dtype or 'no tensor'} at "
                f"{records.where(place)}: select() the steps that have one dtype"
            )
    return (_Tensors if infos[0].torch_dtype else _Numbers)(records, row_axes)


def bounds_of(counts: NDArray[Any]) -> Ints:
    """Return where things of these lengths start when laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


class _Tensors(Column):
    def __init__(self, records: Records, row_axes: int) -> None:
        super().__init__(records, records.shapes(), row_axes)
        self.dtype = DTYPES[str(records.part(0).info.torch_dtype)]
        # A run is records that follow each other in their part too, and are read as one.
        table, owners = records.table, records.owners
        follows = (owners[1:] == owners[:-1]) & (table["start"][1:] == table["stop"][:-1])
        places = np.flatnonzero(np.concatenate([[True], ~follows])).tolist()
        self._run_bounds = np.append(self.bounds[places], self.bounds[-1])
        self._run_parts = [records.part(place) for place in places]
        sizes = [math.prod(part.row_shape) for part in self._run_parts]
        self._run_elements = table["start"][places] * sizes
        grids = [part.data.grid for part in set(self._run_parts)]
        largest = max((grid.chunk_size for grid in grids if grid), default=0)
        self.chunk_bytes = largest * self.dtype.stored.itemsize

    def cuts(self) -> Ints:
        cuts, before, size = [], None, self.row_size
        for run, part in enumerate(self._run_parts):
            row, end = self._run_bounds[run : run + 2].tolist()
            first, grid, done = int(self._run_elements[run]), part.data.grid, 0
            for number, low, high in grid.cover(first, first + (end - row) * size) if grid else ():
                # A cut inside a row has a chunk decoded twice, so few of those are made.
                rare = number % _UNALIGNED_CHUNKS == 0
                if (part, number) != before and (done % size == 0 or rare):
                    cuts.append(row + -(-done // size))
                before, done = (part, number), done + high - low
        return np.array(cuts, np.int64)

    def reader(self, cache_bytes: int) -> ReadRows:
        @lru_cache(cache_bytes // max(1, self.chunk_bytes))
        def cached(data: Any, number: int) -> NDArray[Any]:
            return data.decode(number)

        def pieces(run: int, start: int, stop: int) -> list[NDArray[Any]]:
            part, first = self._run_parts[run], int(self._run_elements[run])
            start, stop = first + start * self.row_size, first + stop * self.row_size
            data = part.checked_data
            if not (grid := data.grid):
                return [part.read(start, stop).astype(self.dtype.stored, copy=False)]
            found = []
            with part.naming_damage():
                for number, low, high in grid.cover(start, stop):
                    whole = high - low == grid.span(number)[1]
                    found.append((data.decode(number) if whole else cached(data, number))[low:high])
            return found

        def read(start: int, stop: int) -> NDArray[Any]:
            shape, found = (stop - start, *self.row_shape), []
            run = int(np.searchsorted(self._run_bounds, start, "right")) - 1
            while start < stop:
                first, end = self._run_bounds[run : run + 2].tolist()
                found += pieces(run, start - first, min(end, stop) - first)
                start, run = min(end, stop), run + 1
            if len(found) != 1:
                found = [np.concatenate([np.empty(0, self.dtype.stored), *found])]
            return found[0].reshape(shape)

        return read


class _Numbers(Column):
    """Python numbers and lists of them, such as sample ids. They are few, and held in memory."""

    def __init__(self, records: Records, row_axes: int) -> None:
        values = [_numbers_at(records, place) for place in range(len(records))]
        super().__init__(records, [value.shape for value in values], row_axes)
        numbers = [number for value in values for number in value.flat]
        array = np.array(numbers)
        changed = any(a != b for a, b in zip(numbers, array.tolist(), strict=True) if a == a)
        if array.dtype.name not in DTYPES or changed:
            raise TapError(f"no one dtype holds the numbers of {self.name}: use read(step)")
        self.dtype = DTYPES[array.dtype.name]
        self._rows = array.reshape(self.bounds[-1], *self.row_shape)

    def reader(self, cache_bytes: int) -> ReadRows:
        return lambda start, stop: self._rows[start:stop]


def _numbers_at(records: Records, place: int) -> NDArray[Any]:
    value = np.array(tagged.loads(records.array(place).tobytes()), object)
    for item in value.flat:
        if not isinstance(item, int | float):
            raise ConfigError(
                f"{records.name} holds a {type(item).__name__} at {records.where(place)}, but a "
                "column holds numbers: leave it out, and look it up by each row's step and sample, "
                "which coordinates=True adds"
            )
    return value
