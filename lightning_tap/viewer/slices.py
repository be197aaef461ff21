"""Reading parts of tensors: a plane as a picture, and a unit at every step."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.records import Records
from lightning_tap.read.selection import Ints, as_slice
from lightning_tap.read.step_array import StepArray
from lightning_tap.viewer.following import ByRecord

MOST_PIXELS = (160, 280)  # each gets at least two of the screen's, so none is dropped
_AT_ONCE = 1 << 22  # elements
_UNIT = np.dtype([(name, float) for name in ("value", "min", "max", "nonfinite", "neginf")])


class Plane(NamedTuple):
    """Two axes of a tensor, at a position on the others. An axis that it lacks is None."""

    rows: int | None
    columns: int | None
    position: tuple[int, ...]

    def at(self, row: int, column: int) -> "Plane":
        """Return the plane with its position moved to one of its elements."""
        moved = {self.rows: row, self.columns: column}
        return self._replace(position=tuple(moved.get(a, at) for a, at in enumerate(self.position)))

    def key(self, rows: slice, columns: slice) -> list[slice]:
        """Return the slices that choose a part of the plane."""
        free = {self.rows: rows, self.columns: columns}
        return [free.get(axis, slice(at, at + 1)) for axis, at in enumerate(self.position)]

    def lengths(self, shape: Sequence[int]) -> tuple[int, int]:
        """Return the plane's numbers of rows and columns, in a tensor of some shape."""
        rows, columns = (1 if axis is None else shape[axis] for axis in (self.rows, self.columns))
        return rows, columns


class Picture(NamedTuple):
    """A window of a plane. Each pixel is the element of its block that stands out most."""

    window: tuple[range, range]
    block: tuple[int, int]
    values: NDArray[np.float64]
    real: NDArray[np.bool_]
    """False where a block is all padding."""
    rows: Ints
    columns: Ints
    """With `rows`, where in the plane each pixel's value is."""
    nonfinite: int
    nonfinite_in_padding: int


def picture_of(
    array: StepArray, plane: Plane, window: tuple[range, range], advance: Advance
) -> Picture:
    """Read a window of an array of one record, a few blocks at a time."""
    high, wide = (-(-len(span) // most) for span, most in zip(window, MOST_PIXELS, strict=True))
    shape = -(-len(window[0]) // high), -(-len(window[1]) // wide)
    values, real, places = np.empty(shape), np.empty(shape, bool), np.empty(shape, np.int64)
    across = max(1, _AT_ONCE // (high * wide))
    down = max(1, across // shape[1])
    in_real = in_padding = 0
    for top, left in product(range(0, shape[0], down), range(0, shape[1], across)):
        rows = window[0][top * high : (top + down) * high]
        columns = window[1][left * wide : (left + across) * wide]
        ((tile, is_real),) = _read(array, range(1), plane.key(as_slice(rows), as_slice(columns)))
        if plane.rows is not None and plane.columns is not None and plane.rows > plane.columns:
            tile, is_real = (each.swapaxes(plane.rows, plane.columns) for each in (tile, is_real))
        tile, is_real = (each.reshape(len(rows), len(columns)) for each in (tile, is_real))
        # argmax puts a NaN first. Then come +inf, -inf, the largest magnitude, and padding.
        scores = np.abs(tile)
        if not (finite := np.isfinite(tile)).all():
            scores[np.isneginf(tile)] = np.finfo(scores.dtype).max
            in_real += int(np.count_nonzero(~finite & is_real))
            in_padding += int(np.count_nonzero(~finite & ~is_real))
        scores[~is_real] = -1
        ends = (0, -len(rows) % high), (0, -len(columns) % wide)
        scores = np.pad(scores, ends, constant_values=-2)
        blocks = scores.reshape(-1, high, scores.shape[1] // wide, wide).swapaxes(1, 2)
        best = blocks.reshape(*blocks.shape[:2], -1).argmax(2)
        pixels, chosen = np.s_[top : top + down, left : left + across], _places(best, high, wide)
        values[pixels], real[pixels], places[pixels] = tile[chosen], is_real[chosen], best
        advance(tile.size)
    at_rows, at_columns = _places(places, high, wide)
    where = at_rows + window[0].start, at_columns + window[1].start
    return Picture(window, (high, wide), values, real, *where, in_real, in_padding)


def _places(within: Ints, high: int, wide: int) -> tuple[Ints, Ints]:
    """Turn a position within each block into a row and a column."""
    rows, columns = np.indices(within.shape)
    return rows * high + within // wide, columns * wide + within % wide


def unit_of(records: Records, plane: Plane, pooled: Sequence[int], advance: Advance) -> ByRecord:
    """For each step, read the element at the plane's position, and the extremes along some axes."""
    array = StepArray(records)
    key = [slice(None) if a in pooled else slice(at, at + 1) for a, at in enumerate(plane.position)]
    element = tuple(at if axis in pooled else 0 for axis, at in enumerate(plane.position))
    found = np.full(len(array.records), np.nan, _UNIT)
    at_once = max(1, 4 * _AT_ONCE // max(1, math.prod(array.shape[1:])))
    for first in range(0, len(found), at_once):
        steps = range(len(found))[first : first + at_once]
        for index, (values, real) in zip(steps, _read(array, steps, key), strict=True):
            is_there = all(map(int.__lt__, element, values.shape)) and real[element]
            own = values[real]
            finite = own[np.isfinite(own)]
            extremes = (finite.min(), finite.max()) if len(finite) else (np.nan, np.nan)
            counts = len(own) - len(finite), np.isneginf(own).sum()
            found[index] = values[element] if is_there else np.nan, *extremes, *counts
        advance(len(steps))
    return array.labels["step"], found


def as_floats(values: NDArray[Any]) -> NDArray[Any]:
    """Convert values to float32 or float64. Complex ones count by their magnitude."""
    real = np.abs(values) if values.dtype.kind == "c" else values
    return real.astype(np.result_type(real, np.float32), copy=False)


def _read(
    array: StepArray, steps: range, key: list[slice]
) -> Iterator[tuple[NDArray[Any], NDArray[np.bool_]]]:
    """Yield a slice of each step's record as floats, and which of its elements are not padding."""
    stack: Any = as_floats(array[(as_slice(steps), *key)])
    for number, index in enumerate(steps):
        shape, mask = tuple(array.shapes[index].tolist()), array.records.mask(index)
        if mask is None or mask.shape != shape[: mask.ndim]:  # the latter is a shard's
            mask = np.ones((), bool)
        mask = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
        everywhere: Any = np.broadcast_to(mask, shape)
        real = everywhere[(*key, ...)]
        yield stack[(number, *map(slice, real.shape), ...)], real
