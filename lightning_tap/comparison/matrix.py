"""A recorded tensor as a matrix of samples by elements, which is read a block at a time.

No tensor is ever in memory as a whole. Putting the samples in another order, and leaving out their
padding, only changes the table that says where each position starts.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.config.reductions import FINGERPRINT
from lightning_tap.errors import DamageError, TapError
from lightning_tap.format.precision import rounding_of
from lightning_tap.read.records import Records

BLOCK = 1 << 20
"""The most elements that are read at a time."""

# Of a summary, these are compared. Counts and histograms jump when a value crosses an edge.
_SMOOTH_FIELDS = ("mean", "std", "min", "max")
_NOWHERE = -1

Read = Callable[[int, int], NDArray[Any]]
"""Returns a range of a tensor's elements, in C order."""


@dataclass(frozen=True)
class Matrix:
    """`block(rows, columns)` returns a part of it. A complex number gives two columns."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    block: Callable[[slice, slice], NDArray[Any]]

    def strips(self) -> Iterator[tuple[list[slice], slice]]:
        """Yield each range of columns, with the ranges of rows that cut it into blocks."""
        count, length = self.shape
        for start in range(0, length if count else 0, BLOCK):
            columns = slice(start, min(start + BLOCK, length))
            height = BLOCK // (columns.stop - start)
            yield [slice(row, row + height) for row in range(0, count, height)], columns

    def blocks(self, other: "Matrix") -> Iterator[tuple[slice, NDArray[Any], NDArray[Any]]]:
        """Yield each block's rows, its values, and those of another matrix of this shape."""
        for groups, columns in self.strips():
            for rows in groups:
                yield rows, self.block(rows, columns), other.block(rows, columns)

    def __sub__(self, other: "Matrix") -> "Matrix":
        return replace(self, block=lambda *key: self.block(*key) - other.block(*key))

    def __truediv__(self, factor: float) -> "Matrix":
        return replace(self, block=lambda *key: self.block(*key) / factor)


@dataclass(frozen=True)
class JoinedTensor:
    """The ranks' records of one tensor, one after the other."""

    shape: tuple[Any, ...]
    """If the records can't be joined along a batch axis, this is the shape of each."""
    dtype: np.dtype[Any]
    read: Read
    starts: NDArray[np.int64]
    """For each sample, the element at which each of its positions starts, or `_NOWHERE`."""
    width: int
    """The number of elements in a position."""
    is_as_stored: bool = True
    """Whether the positions follow each other, with none moved or left out."""

    @classmethod
    def of(cls, records: Records, is_pooled: bool) -> "JoinedTensor":
        """Join the records. If `is_pooled`, the result is what one process would have recorded."""
        info, dtype = records.part(0).info, records.part(0).data.dtype
        if info.layout == "replica" and not (info.shard or info.group):
            records = records[:1]
        shapes, read = records.shapes(), _reader(records)
        has_batch_axis = info.layout == "batch" and (info.folded or not info.reduce)
        if info.shard and (read_shards := _reader_of_shards(records)):
            shapes, read = [info.shard.global_shape], read_shards
        elif (numbers := _derived_numbers(records, is_pooled)) is not None:
            shapes, read = [numbers.shape], lambda start, stop: numbers.reshape(-1)[start:stop]
        size = sum(map(math.prod, shapes))
        if has_batch_axis and all(shapes) and len({shape[1:] for shape in shapes}) == 1:
            count, width = sum(shape[0] for shape in shapes), math.prod(shapes[0][1:])
            starts = np.arange(count) * width
            starts = starts[:, None] if info.folded else starts[None]
            return cls((count, *shapes[0][1:]), dtype, read, starts, width)
        shape = shapes[0] if len(shapes) == 1 else tuple(shapes)
        return cls(shape, dtype, read, np.zeros((1, 1), np.int64), size)

    def where(self, records: Records, masks: Sequence[NDArray[np.bool_]]) -> "JoinedTensor":
        """Keep the positions at which each record's mask is set, at the front of their samples."""
        trailing = records.shape(0)[masks[0].ndim :]
        width, samples, done = math.prod(trailing), [], 0
        for row in (row for mask in masks for row in mask):
            samples.append((done + np.flatnonzero(row)) * width)
            done += row.size
        starts = np.full((len(samples), max(map(len, samples), default=0)), _NOWHERE)
        for row, sample in zip(starts, samples, strict=True):
            row[: len(sample)] = sample
        shape = *starts.shape, *trailing
        return replace(self, shape=shape, starts=starts, width=width, is_as_stored=False)

    def shaped_as(self, other: "JoinedTensor") -> "JoinedTensor":
        """Cut the tensor into samples as another of its shape is, whatever its `row_axes`."""
        if self.starts.shape == other.starts.shape:
            return self
        return replace(self, starts=other.starts, width=other.width)

    def reordered(self, order: list[int]) -> "JoinedTensor":
        """Put the samples in another order. A sample may span several rows."""
        if not self.starts.size or self.starts.size % len(order):
            return self
        starts = self.starts.reshape(len(order), -1)[order]
        return replace(self, starts=starts.reshape(self.starts.shape), is_as_stored=False)

    def matrix(self) -> Matrix:
        """Return the values. Those that fit one block are read now, and only once."""
        shape = len(self.starts), self.starts.shape[1] * self.width
        if not 0 < math.prod(shape) <= BLOCK:
            return Matrix(shape, self.dtype, self._block)
        if self.is_as_stored and self.dtype.kind != "c":
            whole = self.read(0, math.prod(shape)).reshape(shape)
        else:
            whole = self._block(slice(None), slice(0, shape[1]))
        return Matrix(shape, self.dtype, lambda rows, columns: whole[rows])

    def _block(self, rows: slice, columns: slice) -> NDArray[Any]:
        first, last = columns.start // self.width, -(-columns.stop // self.width)
        corners, starts = np.arange(first, last) * self.width, self.starts[rows, first:last]
        low = np.maximum(columns.start - corners, 0)
        high = np.minimum(columns.stop - corners, self.width)
        block = np.zeros((len(starts), columns.stop - columns.start), self.dtype)
        if (is_there := starts != _NOWHERE).any():
            begins, ends = (starts + low)[is_there].tolist(), (starts + high)[is_there].tolist()
            gaps = [n for n in range(1, len(begins)) if begins[n] != ends[n - 1]]
            runs = pairwise([0, *gaps, len(begins)])
            values = np.concatenate([self.read(begins[n], ends[after - 1]) for n, after in runs])
            if values.size == block.size:
                block = values.reshape(block.shape)
            else:
                block[np.repeat(is_there, high - low, axis=1)] = values
        return block.view(block.real.dtype)


def _reader(records: Records) -> Read:
    if len(records) == 1:
        return partial(records.elements, 0)
    edges = list(pairwise(accumulate(map(math.prod, records.shapes()), initial=0)))

    def read(start: int, stop: int) -> NDArray[Any]:
        pieces = [
            records.elements(index, max(start, low) - low, min(stop, high) - low)
            for index, (low, high) in enumerate(edges)
            if max(start, low) < min(stop, high)
        ]
        return np.concatenate(pieces)

    return read


def _reader_of_shards(records: Records) -> Read | None:
    """Read the tensor that the records are shards of, or return None if they don't make one."""
    info, dtype = records.part(0).info, records.part(0).data.dtype
    assert info.shard
    row_shape = info.shard.global_shape[max(1, info.folded) :]
    width, key = math.prod(row_shape), [range(length) for length in row_shape]

    def read(start: int, stop: int) -> NDArray[Any]:
        rows = np.arange(start // width, -(-stop // width))
        out = np.empty((len(rows), *row_shape), dtype)
        records.gather_shards(rows, key, out, rows - rows[0])
        return out.reshape(-1)[start % width :][: stop - start]

    size = min(math.prod(info.shard.global_shape), BLOCK)
    return read if not size or _unless_apart(partial(read, 0, size)) is not None else None


def _unless_apart(read: Callable[[], NDArray[Any]]) -> NDArray[Any] | None:
    """Read what several ranks hold, or return None if their records don't make one tensor."""
    try:
        return read()
    except DamageError:
        raise
    except TapError:
        return None


def _derived_numbers(records: Records, is_pooled: bool) -> NDArray[Any] | None:
    """Return what is compared in place of the records: a summary's smooth fields, or a mean.

    Against a run with other ranks, it is also the one tensor that a group of ranks holds.
    """
    info = records.part(0).info
    if info.fields:
        return records.joined()[..., [info.fields.index(field) for field in _SMOOTH_FIELDS]]
    if is_pooled and len(records) > 1 and info.layout == "batch":
        is_linear = info.reduce == FINGERPRINT or (info.reduce or "").startswith("mean")
        is_number = not records.shape(0) and not info.reduce
        is_mean = is_number or (is_linear and not info.folded and len({*records.shapes()}) == 1)
        if is_mean and rounding_of(info.torch_dtype or ""):
            return np.asarray(records.joined().mean(axis=0))
    if is_pooled and info.group:
        return _unless_apart(records.joined)
    return None
