"""NumPy's indexing, for an array that is not in memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Indices = range | Ints
"""The positions that are chosen along one axis."""


class Selection:
    """What a key such as `[2:9, ..., [5, 7]]` chooses along each axis of an array.

    The index arrays of a key are broadcast against each other, and pick single points. In `axes`
    they are flat and equally long. Values are gathered into an array of `gathered_shape`, whose
    first axis counts the rows or the points, and whose other axes are the ranges of `axes[1:]`.
    """

    def __init__(self, key: Any, shape: tuple[int, ...]) -> None:
        self.axes: list[Indices] = []
        self._lengths: list[int] = []  # of the result's axes that don't come from index arrays
        advanced: list[tuple[int, int]] = []  # position in the key, and result axes before it
        items = [_checked(item) for item in (key if isinstance(key, tuple) else (key,))]
        self._has_ellipsis = any(item is Ellipsis for item in items)
        for position, item in _without_ellipsis(items, len(shape)):
            axis = len(self.axes)
            if item is None:
                self._lengths.append(1)
            elif isinstance(item, slice):
                self.axes.append(range(shape[axis])[item])
                self._lengths.append(len(self.axes[-1]))
            else:
                advanced.append((position, len(self._lengths)))
                self.axes += _advanced(item, shape, axis)

        arrays = {axis: each for axis, each in enumerate(self.axes) if not isinstance(each, range)}
        self._point_shape: tuple[int, ...] = ()
        self._point_axis = 0
        if arrays:
            try:
                self._point_shape = np.broadcast_shapes(*(each.shape for each in arrays.values()))
            except ValueError:
                shapes = [each.shape for each in arrays.values()]
                raise IndexError(f"index arrays of the shapes {shapes} don't broadcast") from None
            for axis, each in arrays.items():
                self.axes[axis] = np.broadcast_to(each, self._point_shape).reshape(-1)
            # NumPy puts the points where their indices stood, or first if those stood apart.
            if advanced[-1][0] - advanced[0][0] == len(advanced) - 1:
                self._point_axis = advanced[0][1]

        self.points_per_row: int | None = None
        """Where the rows are a range and a later axis has an index array, that array's length."""
        first = len(self.axes[0])
        if arrays and 0 not in arrays:
            self.points_per_row = math.prod(self._point_shape)
            first *= self.points_per_row
        self.gathered_shape = (first, *(len(r) for r in self.axes[1:] if isinstance(r, range)))

    def result(self, gathered: NDArray[Any]) -> Any:
        """Arrange the gathered values as NumPy would, without copying them."""
        if not self._point_shape:
            result = gathered.reshape(self._lengths)
            return result if self._lengths or self._has_ellipsis else result[()]
        if self.points_per_row is not None:
            shape = (len(self.axes[0]), self.points_per_row, *gathered.shape[1:])
            gathered = gathered.reshape(shape).swapaxes(0, 1)
        count, first = len(self._point_shape), self._point_axis
        result = gathered.reshape((*self._point_shape, *self._lengths))
        return np.moveaxis(result, range(count), range(first, first + count))


def as_slice(indices: range) -> slice:
    """Turn a rising range into the slice that chooses the same positions."""
    return slice(indices.start, indices.stop, indices.step)


def as_array(indices: Indices) -> Ints:
    """Turn a range into an array, and return an array as it is."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return indices


def shifted(indices: range, amount: int) -> range:
    """Add a number to every element of a range."""
    return range(indices.start + amount, indices.stop + amount, indices.step)


def between(indices: range, start: int, stop: int) -> slice:
    """Return the slice of a rising range whose elements are at least `start` and below `stop`."""
    first, last = (-((indices.start - edge) // indices.step) for edge in (start, stop))
    return slice(max(0, first), max(0, last))


def _checked(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    if isinstance(item, str):
        raise TypeError("a stream is indexed by rows: for a column, write stream.index[name]")
    array = np.asarray(item)
    if array.dtype.kind == "b" and array.ndim:
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise IndexError(
            f"a stream can't be indexed by {array.dtype} values: give whole numbers, slices, or "
            "arrays of whole numbers or of booleans"
        )
    return array.astype(np.int64, copy=False) if array.ndim else int(array)


def _without_ellipsis(items: list[Any], axes: int) -> list[tuple[int, Any]]:
    """Return the items with their positions in the key, and full slices for the axes left out."""
    ellipses = sum(item is Ellipsis for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    given = sum(
        item.ndim if isinstance(item, np.ndarray) and item.dtype.kind == "b" else 1
        for item in items
        if item is not None and item is not Ellipsis
    )
    if given > axes:
        raise IndexError(f"too many indices: the stream has {axes} axes, but {given} were indexed")
    expanded = []
    if not ellipses:
        items = [*items, Ellipsis]
    for position, item in enumerate(items):
        if item is Ellipsis:
            expanded += [(position, slice(None))] * (axes - given)
        else:
            expanded.append((position, item))
    return expanded


def _advanced(item: int | NDArray[Any], shape: tuple[int, ...], axis: int) -> list[Indices]:
    """Return what a number, an index array or a mask chooses on each axis that it stands for."""
    length = shape[axis]
    if isinstance(item, int):
        _check_bounds(item, axis, length)
        return [range(item % length, item % length + 1)]
    if item.dtype.kind == "b":
        if item.shape != (expected := shape[axis : axis + item.ndim]):
            raise IndexError(f"the mask has the shape {item.shape}, but its axes have {expected}")
        return list(item.nonzero())
    if not item.size:
        return [item]
    for extreme in (item.min(), item.max()):
        _check_bounds(int(extreme), axis, length)
    return [item % length]


def _check_bounds(index: int, axis: int, length: int) -> None:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
