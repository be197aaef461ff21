"""A stream as one array of rows, across its records and parts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import TapError
from lightning_tap.read.cache import SHARED_CACHE, ChunkCache
from lightning_tap.read.chunk_reads import ReadPlan, groups
from lightning_tap.read.part import StoredPart, load_each
from lightning_tap.read.records import Records
from lightning_tap.read.selection import Indices, Ints, Selection, as_array, between

# A long read goes in batches, so that its plan and its index arrays stay small.
_BATCH_BYTES = 1 << 30
_BATCH_ROWS = 1 << 17


class RowExtent(NamedTuple):
    """The rows `start` to `stop`, which follow each other in a part from its element `offset`."""

    part: StoredPart
    offset: int
    start: int
    stop: int


class RowMap:
    """Says where each row lies when some records are laid end to end.

    `row_shape` is any number of trailing axes that the parts have in common. With `whole_tensors`,
    the record of a shard stands for the whole tensor, and else for itself.
    """

    def __init__(
        self, records: Records, row_shape: tuple[int, ...], whole_tensors: bool = False
    ) -> None:
        self.records, self.row_shape, self.row_size = records, row_shape, math.prod(row_shape)
        table, owners = records.table, records.owners
        # For each part: rows per stored row, elements per stored row, and rows of a whole tensor.
        facts = np.zeros((len(records.parts), 3), np.int64)
        for owner in np.unique(owners).tolist():
            part = records.parts[owner]
            shard = part.info.shard if whole_tensors else None
            shape = _whole_row_shape(part) if shard else part.row_shape
            whole = math.prod(shard.global_shape[: part.info.folded]) if shard else -1
            split = math.prod(shape[: len(shape) - len(row_shape)])
            facts[owner] = split, math.prod(part.row_shape), whole
        split, stored_size, whole = facts[owners].T
        self.is_shard = whole >= 0
        counts = np.where(self.is_shard, whole, table["stop"] - table["start"]) * split
        self.bounds = bounds_of(counts)
        """The row at which each record starts, and last the number of rows."""
        self.offsets = table["start"] * stored_size
        """The element of its part at which each record starts."""
        follows = (owners[1:] == owners[:-1]) & (table["start"][1:] == table["stop"][:-1])
        self._extent_records = np.flatnonzero(np.concatenate([[True], ~follows])[: len(table)])
        self._extent_bounds = np.append(self.bounds[self._extent_records], self.bounds[-1])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def locate(self, rows: Any) -> tuple[Any, Any]:
        """Return the record that holds each row, and the row's number in that record."""
        indexes = self.bounds.searchsorted(rows, "right") - 1
        return indexes, rows - self.bounds[indexes]

    def extent_numbers(self, start: int, stop: int) -> range:
        """Number the extents that a range of rows falls into."""
        first = int(self._extent_bounds.searchsorted(start, "right")) - 1
        return range(first, int(self._extent_bounds.searchsorted(stop, "left")))

    def extents(self, start: int, stop: int) -> Iterator[RowExtent]:
        """Split a range of rows into the fewest extents. It must not need assembling of shards."""
        for number in self.extent_numbers(start, stop):
            index = self._extent_records[number]
            first, end = self._extent_bounds[number : number + 2].tolist()
            if (low := max(first, start)) < (high := min(end, stop)):
                offset = int(self.offsets[index]) + (low - first) * self.row_size
                yield RowExtent(self.records.part(index), offset, low, high)

    def read(
        self, start: int, stop: int, dtype: np.dtype[Any], cache: ChunkCache = SHARED_CACHE
    ) -> NDArray[Any]:
        """Return a range of whole rows. It must not need assembling of shards."""
        out, plan = np.empty((stop - start, *self.row_shape), dtype), ReadPlan(cache)
        for part, offset, low, high in self.extents(start, stop):
            plan.add_range(part, offset, out[low - start : high - start].reshape(-1))
        plan.run()
        return out

    def cut_before(self, row: int) -> int:
        """Return the last row up to `row` before which a cut splits no chunk, or else `row`."""
        records, size, bounds = self.records, self.row_size, self.bounds
        index, within = map(int, self.locate(row))
        part = records.part(index)
        if part.info.shard:
            return int(bounds[index])
        if not size:
            return row
        grid = part.grid
        chunk_start = grid.span(grid.number_at(int(self.offsets[index]) + within * size))[0]
        chunk_start -= chunk_start % size
        while self.offsets[index] > chunk_start:  # the chunk began in an earlier record of the part
            index -= 1
            while index >= 0 and records.part(index) is not part:
                index -= 1
            if index < 0:
                return row
        if rows_before := (chunk_start - int(self.offsets[index])) // size:
            return int(min(bounds[index] + rows_before, bounds[index + 1]))
        # A chunk of several records begins with the same step on the other ranks.
        if grid.chunk_size > (bounds[index + 1] - bounds[index]) * size:
            index = int(np.searchsorted(records.step_column, records.step_column[index]))
        return int(bounds[index])


class Rows:
    """A stream's rows, which have the trailing axes that all of its parts have in common."""

    def __init__(self, records: Records) -> None:
        parts = records.parts
        if any(part.info.torch_dtype is None for part in parts):
            raise TapError(f"{records.name} holds values that are not arrays: use read(step)")
        load_each(parts, "data")
        records.refuse_rows_of_groups()
        self.source = records
        # A replicated tensor comes once, and a sharded one assembled.
        shown = np.array([part.info.layout == "batch" for part in parts], bool)[records.owners]
        if not shown.all():
            shown[np.unique(records.table[["step", "call", "repeat"]], return_index=True)[1]] = True
            records = records[shown]
        self.row_shape = _common_end([_whole_row_shape(part) for part in parts])
        self.dtype = np.result_type(*(part.data.dtype for part in parts))
        self.map = RowMap(records, self.row_shape, whole_tensors=True)
        self._has_shards = bool(self.map.is_shard.any())

    def __len__(self) -> int:
        return len(self.map)

    def __getitem__(self, key: Any) -> NDArray[Any]:
        selection = Selection(key, (len(self), *self.row_shape))
        gathered = np.empty(selection.gathered_shape, self.dtype)
        if gathered.size:
            self._gather(selection, gathered)
        result: NDArray[Any] = selection.result(gathered)
        return result

    def around(self, start: int, stop: int) -> tuple[Records, int]:
        """Return the records of the steps that hold some rows, and their first row."""
        steps, all_steps = self.map.records.step_column, self.source.step_column
        first, last = steps[self.map.locate(np.array([start, stop - 1]))[0]]
        records = self.source[all_steps.searchsorted(first) : all_steps.searchsorted(last, "right")]
        return records, int(self.map.bounds[steps.searchsorted(first)])

    def _gather(self, selection: Selection, out: NDArray[Any]) -> None:
        rows, *key = selection.axes
        # A falling range is read rising, into a mirrored view of the result.
        ranges = [(axis, each) for axis, each in enumerate(key) if isinstance(each, range)]
        for out_axis, (axis, indices) in enumerate(ranges, 1):
            if indices.step < 0:
                key[axis], out = indices[::-1], np.flip(out, out_axis)

        if not isinstance(rows, range):
            self._gather_rows(rows, key, out)
            return
        span_bytes = abs(rows.step) * self.map.row_size * self.dtype.itemsize
        batch_size = max(1, _BATCH_BYTES // span_bytes)
        if points := selection.points_per_row:
            batch_size = max(1, min(batch_size, _BATCH_ROWS // points))
            for first in range(0, len(rows), batch_size):
                batch = as_array(rows[first : first + batch_size])
                tiled = [k if isinstance(k, range) else np.tile(k, len(batch)) for k in key]
                self._gather_rows(batch.repeat(points), tiled, out[first * points :])
            return
        if rows.step < 0:
            rows, out = rows[::-1], out[::-1]
        for first in range(0, len(rows), batch_size):
            self._gather_range(rows[first : first + batch_size], key, out[first:])

    def _gather_range(self, rows: range, key: Sequence[Indices], out: NDArray[Any]) -> None:
        """Read by extents, unless there are so many that locating each row is faster."""
        start, stop, size = rows[0], rows[-1] + 1, self.map.row_size
        if self._has_shards or len(self.map.extent_numbers(start, stop)) > 4 + len(rows) // 256:
            for first in range(0, len(rows), _BATCH_ROWS):
                self._gather_rows(as_array(rows[first : first + _BATCH_ROWS]), key, out[first:])
            return
        plan = ReadPlan()
        for extent in self.map.extents(start, stop):
            inside = between(rows, extent.start, extent.stop)
            if own := rows[inside]:
                first, step = extent.offset + (own[0] - extent.start) * size, own.step * size
                offsets = range(first, first + len(own) * step, step)
                targets = range(len(rows))[inside]
                plan.add_rows(extent.part, offsets, self.row_shape, key, out, targets)
        plan.run()

    def _gather_rows(self, rows: Ints, key: Sequence[Indices], out: NDArray[Any]) -> None:
        records, plan = self.map.records, ReadPlan()
        indexes, within = self.map.locate(rows)
        labels = records.owners[indexes]
        if self._has_shards:  # each sharded tensor is a group of its own
            labels = np.where(self.map.is_shard[indexes], -1 - indexes, labels)
        for targets in groups(labels):
            index = indexes[targets[0]]
            own_key = [each if isinstance(each, range) else each[targets] for each in key]
            if self.map.is_shard[index]:
                self._shards_of(index).gather_shards(within[targets], own_key, out, targets)
            else:
                offsets = self.map.offsets[indexes[targets]] + within[targets] * self.map.row_size
                plan.add_rows(records.part(index), offsets, self.row_shape, own_key, out, targets)
        plan.run()

    def _shards_of(self, index: int) -> Records:
        row = self.map.records.table[index]
        return self.source.select(step=row["step"], call=row["call"], repeat=row["repeat"])


_ROWS: WeakKeyDictionary[Records, Rows] = WeakKeyDictionary()


def rows_of(records: Records) -> Rows:
    """Return the rows of some records, which are worked out once for as long as those exist."""
    if records not in _ROWS:
        _ROWS[records] = Rows(records[:])  # of a copy, or the value would keep its key alive
    return _ROWS[records]


def bounds_of(counts: NDArray[Any]) -> Ints:
    """Return where things of these lengths start when laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _whole_row_shape(part: StoredPart) -> tuple[int, ...]:
    shard = part.info.shard
    return shard.global_shape[part.info.folded :] if shard else part.row_shape


def _common_end(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    common: list[int] = []
    for lengths in zip(*(reversed(shape) for shape in shapes), strict=False):
        if len(set(lengths)) > 1:
            break
        common.insert(0, lengths[0])
    return tuple(common)
