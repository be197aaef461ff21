"""A stream as one array with an axis for the steps, in which each axis keeps its meaning."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import TapError
from lightning_tap.read.chunk_reads import groups
from lightning_tap.read.records import Records
from lightning_tap.read.rows import Rows
from lightning_tap.read.selection import Ints

_EXACT_IN_FLOAT64 = 2**53


class StepArray:
    """Places each record in one array, and pads what is shorter or missing with NaN.

    The outer axes choose a record. They are the step, and the call, the repeat and the rank where
    these differ. The inner axes are the record's own. The ranks' batches lie end to end along
    `sample`, a replicated tensor comes once, and a sharded one is assembled.

    Attributes:
        dims: The names of all axes.
        labels: For each outer axis, the steps, calls, repeats or ranks along it.
        records: The records that have a place of their own.
        places: For each of those, its position along the outer axes.
        shapes: For each of those, its lengths along the inner axes.
        first_samples: For each of those, where it starts along `sample`.
    """

    def __init__(self, records: Records) -> None:
        if not len(records):
            raise TapError(f"no records of {records.name} are selected, so there is no array")
        self._rows = Rows(records)
        self.records = records = self._rows.map.records
        self.shapes = _shapes(records)
        part, inner = records.part(0), self.shapes.shape[1]
        is_batch = part.info.layout == "batch"
        has_samples = is_batch and not records.is_stacked

        self.labels: dict[str, Ints] = {}
        places = []
        for column in ("step", "call", "repeat", *["rank"] * (is_batch and not has_samples)):
            labels, place = np.unique(records.table[column], return_inverse=True)
            if column == "step" or len(labels) > 1:
                self.labels[column] = labels
                places.append(place)
        self.places = np.column_stack(places)
        self.first_samples = np.zeros(len(records), np.int64)
        ends = self.shapes.copy()
        if has_samples:
            self.first_samples = _end_to_end(self.places, self.shapes[:, 0])
            ends[:, 0] += self.first_samples

        names = [f"axis{axis}" for axis in range(inner)]
        if has_samples or part.info.fields:
            names[0] = "field" if part.info.fields else "sample"
        self.dims = (*self.labels, *names)
        self.shape = (*map(len, self.labels.values()), *ends.max(0).tolist())
        self._is_padded = int(self.shapes.prod(1).sum()) < math.prod(self.shape)
        self.dtype = self._rows.dtype
        if self._is_padded and self.dtype.kind not in "fc":
            self.dtype = np.dtype(np.float64)

    def __getitem__(self, key: Sequence[int | slice | Ints]) -> NDArray[Any]:
        """Read what a number, a slice or an array chooses on each axis, independently."""
        chosen = [_positions(each, length) for each, length in zip(key, self.shape, strict=True)]
        rising = [each if (np.diff(each) > 0).all() else np.unique(each) for each in chosen]
        result = self._read(rising)
        for axis, (wanted, read) in enumerate(zip(chosen, rising, strict=True)):
            if not np.array_equal(wanted, read):
                result = result.take(read.searchsorted(wanted), axis)
        return result[(*(0 if isinstance(k, int | np.integer) else slice(None) for k in key), ...)]

    def _read(self, key: list[Ints]) -> NDArray[Any]:
        out = np.empty([len(positions) for positions in key], self.dtype)
        if self._is_padded:
            out[...] = np.nan
        outer, inner = key[: len(self.labels)], key[len(self.labels) :]
        is_wanted = [np.isin(own, wanted) for own, wanted in zip(self.places.T, outer, strict=True)]
        indexes = np.flatnonzero(np.all(is_wanted, 0))
        if not (len(indexes) and out.size):
            return out
        # Records of one shape that start at the same sample are all read at once.
        boxes = np.column_stack([self.first_samples, self.shapes])[indexes]
        for group in groups(np.unique(boxes, axis=0, return_inverse=True)[1].reshape(-1)):
            own, (first, *shape) = indexes[group], boxes[group[0]].tolist()
            inside, local = [], []
            for axis, (positions, length) in enumerate(zip(inner, shape, strict=True)):
                start = 0 if axis else first
                inside.append(slice(*positions.searchsorted([start, start + length])))
                local.append(positions[inside[-1]] - start)
            if all(map(len, local)):
                places = map(np.searchsorted, outer, self.places[own].T)
                target: Any = (*places, *inside)
                out[target] = self._gather(own, shape, local)
        return out

    def _gather(self, indexes: Ints, shape: list[int], key: list[Ints]) -> NDArray[Any]:
        """Read the same positions of some records of one shape."""
        folded = len(shape) - len(self._rows.row_shape)
        rows = self._rows.map.bounds[indexes]
        for axis in range(folded):
            rows = np.add.outer(rows, key[axis] * math.prod(shape[axis + 1 : folded]))
        # Slices are several times faster than arrays, which have to be crossed with each other.
        axes = [rows.reshape(-1), *key[folded:]]
        slices: list[slice] = []
        while axes and (found := _as_slice(axes[-1])):
            slices.insert(0, found)
            axes.pop()
        values = self._rows[(*np.ix_(*axes), *slices)]
        is_converted = values.dtype.kind in "iu" and self.dtype.kind == "f"
        if is_converted and max(int(values.max()), -int(values.min())) > _EXACT_IN_FLOAT64:
            raise TapError(
                f"{self.records.name} needs NaN as padding, but floats can't hold its integers "
                "exactly: use read(step)"
            )
        return values.reshape(len(indexes), *map(len, key))


def whole_shapes(records: Records) -> list[tuple[int, ...]]:
    """Return each record's shape. That of a shard is its whole tensor's."""
    shards = [part.info.shard for part in records.parts]
    return [
        shard.global_shape if (shard := shards[owner]) else shape
        for owner, shape in zip(records.owners.tolist(), records.shapes(), strict=True)
    ]


def _shapes(records: Records) -> Ints:
    shapes = whole_shapes(records)
    for index, shape in enumerate(shapes):
        if len(shape) != len(shapes[0]):
            raise TapError(
                f"{records.name} has the shape {shapes[0]} at {records.where(0)}, but {shape} at "
                f"{records.where(index)}: choose records with equally many axes, with select"
            )
    return np.array(shapes, np.int64)


def _end_to_end(places: Ints, counts: Ints) -> Ints:
    """Return where each record starts if those in one place follow each other, by rank."""
    numbers = np.ravel_multi_index(tuple(places.T), places.max(0) + 1)
    order = np.argsort(numbers, kind="stable")
    before = np.cumsum(counts[order]) - counts[order]
    starts = np.empty_like(before)
    starts[order] = before - before[numbers[order].searchsorted(numbers[order])]
    return starts


def _positions(chosen: int | slice | Ints, length: int) -> Ints:
    if isinstance(chosen, slice):
        return np.arange(*chosen.indices(length))
    positions = np.atleast_1d(chosen).astype(np.int64)
    if ((positions < -length) | (positions >= length)).any():
        raise IndexError(f"index {chosen} is out of bounds for an axis with size {length}")
    return positions % max(1, length)


def _as_slice(positions: Ints) -> slice | None:
    steps = np.diff(positions)
    step = int(steps[0]) if len(steps) else 1
    is_even = step > 0 and (steps == step).all()
    return slice(int(positions[0]), int(positions[-1]) + 1, step) if is_even else None
