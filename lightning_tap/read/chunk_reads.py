"""Filling arrays from chunks, so that each chunk is decoded once and no other is touched."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format.chunks import Grid
from lightning_tap.read.cache import SHARED_CACHE, ChunkCache
from lightning_tap.read.selection import Indices, Ints, as_array, as_slice, between, shifted
from lightning_tap.read.threads import parallel_map
from lightning_tap.store import Store

_SMALL_REQUEST_CHUNKS = 8


class ChunkSource(Protocol):
    """The chunks of one part."""

    store: Store

    @property
    def grid(self) -> Grid: ...
    def chunk_length(self, number: int) -> int: ...
    def decode(self, number: int, out: NDArray[Any] | None = None) -> NDArray[Any]: ...
    def can_decode_into(self, out: NDArray[Any]) -> bool: ...


class _Copy(NamedTuple):
    """Stands for `out[targets] = chunk[start:stop].reshape(-1, *shape)[key]`."""

    start: int
    stop: int
    shape: tuple[int, ...]
    key: tuple[Any, ...]
    out: NDArray[Any]
    targets: slice | Ints
    size: int
    """How many elements that copies."""


class _Request(NamedTuple):
    """All that is wanted from one chunk."""

    source: ChunkSource
    number: int
    copies: list[_Copy]
    start: int
    stop: int
    size: int

    def fill(self, values: NDArray[Any]) -> None:
        """Make the copies from the chunk's elements `start` to `stop`."""
        for copy in self.copies:
            rows = values[copy.start - self.start : copy.stop - self.start]
            copy.out[copy.targets] = rows.reshape(-1, *copy.shape)[copy.key]


class ReadPlan:
    """Collects what to copy from which chunks, and then does it, on threads where that pays."""

    def __init__(self, cache: ChunkCache = SHARED_CACHE) -> None:
        self._cache = cache
        self._copies: dict[ChunkSource, dict[int, list[_Copy]]] = {}

    def add_range(self, source: ChunkSource, start: int, out: NDArray[Any]) -> None:
        """Plan to fill a flat array with a part's elements from `start` on."""
        chunks, done = self._chunks_of(source), 0
        for number, low, high in source.grid.cover(start, start + len(out)):
            targets = slice(done, done + high - low)
            chunks[number].append(_Copy(low, high, (), (), out, targets, high - low))
            done = targets.stop

    def add_rows(
        self,
        source: ChunkSource,
        offsets: Indices,
        shape: tuple[int, ...],
        key: Sequence[Indices],
        out: NDArray[Any],
        targets: Indices,
    ) -> None:
        """Plan to copy what `key` chooses of some rows to `out[targets]`.

        Args:
            source: The part.
            offsets: For each row, the element of the part at which it starts.
            shape: The shape of a row, which is some trailing axes of the part.
            key: For each axis of a row, a rising range, or an array with an index for each row.
            out: It has an axis for the rows, and one for each range of `key`.
            targets: For each row, where it goes.
        """
        chunk_shape = source.grid.chunk_shape[len(source.grid.chunk_shape) - len(shape) :]
        chunks = self._chunks_of(source)
        for piece in _Rows(offsets, shape, tuple(key), out).split(chunk_shape):
            for number, copy in piece.copies(source.grid, targets):
                chunks[number].append(copy)

    def run(self) -> None:
        """Read the chunks, and fill the arrays."""
        missing: list[tuple[_Request, bool]] = []
        for source, chunks in self._copies.items():
            # Of a long read only the two ends are kept: the next read is likely to go on there.
            kept = chunks if len(chunks) <= _SMALL_REQUEST_CHUNKS else (min(chunks), max(chunks))
            for number, copies in chunks.items():
                start, stop = min(c.start for c in copies), max(c.stop for c in copies)
                request = _Request(source, number, copies, start, stop, sum(c.size for c in copies))
                values = self._cache.get(source, number, start, stop, request.size)
                if values is None:
                    missing.append((request, number in kept))
                else:
                    request.fill(values)
        if missing:
            store = missing[0][0].source.store
            spread = store.map if store.requests > 1 else parallel_map
            spread(lambda item: self._decode(*item), missing)

    def _chunks_of(self, source: ChunkSource) -> dict[int, list[_Copy]]:
        return self._copies.setdefault(source, defaultdict(list))

    def _decode(self, request: _Request, keep: bool) -> None:
        source, number, copies, start, stop, size = request
        first = copies[0]
        is_one_piece = len(copies) == 1 and all(isinstance(each, slice) for each in first.key)
        if is_one_piece and isinstance(first.targets, slice):
            target = first.out[first.targets]
            if source.can_decode_into(target):
                source.decode(number, target.reshape(-1))
                return
        values, length = source.decode(number), source.chunk_length(number)
        request.fill(values[start:stop])
        if keep and size < length:
            values = values[:length].copy() if length < len(values) else values  # frees the padding
            self._cache.put(source, number, values, start, stop, size)


class _Rows(NamedTuple):
    """Rows of one part, or the same contiguous piece of each, and what is wanted of them."""

    offsets: Indices
    shape: tuple[int, ...]
    key: tuple[Indices | int, ...]
    out: NDArray[Any]

    def split(self, chunk_shape: tuple[int, ...], axis: int = 0) -> Iterator["_Rows"]:
        """Split rows that are larger than a chunk into pieces that lie in one chunk each."""
        offsets, shape, key, out = self
        if all(map(int.__ge__, chunk_shape[axis:], shape[axis:])):
            yield self
            return
        stride, indices = math.prod(shape[axis + 1 :]), key[axis]
        if not isinstance(indices, range):
            offsets = as_array(offsets) + indices * stride
            piece = _Rows(offsets, _with(shape, axis, 1), _with(key, axis, 0), out)
            yield from piece.split(chunk_shape, axis + 1)
            return
        before = [slice(None)] * (1 + sum(isinstance(each, range) for each in key[:axis]))
        done = 0
        while done < len(indices):
            low = indices[done] - indices[done] % chunk_shape[axis]
            high = min(low + chunk_shape[axis], shape[axis])
            inside = between(indices, low, high)
            piece = _Rows(
                shifted(offsets, low * stride)
                if isinstance(offsets, range)
                else offsets + low * stride,
                _with(shape, axis, high - low),
                _with(key, axis, shifted(indices[inside], -low)),
                out[(*before, inside)],
            )
            yield from piece.split(chunk_shape, axis + 1)
            done = inside.stop

    def copies(self, grid: Grid, targets: Indices) -> Iterator[tuple[int, _Copy]]:
        """Sort the rows by chunk. Yield each chunk's number, and what to copy from it."""
        size, copied = math.prod(self.shape), math.prod(self.out.shape[1:])
        has_points = any(isinstance(each, np.ndarray) for each in self.key)
        for number, which in _by_chunk(self.offsets, grid):
            offsets, own_targets = _take(self.offsets, which), _take(targets, which)
            first, last = int(offsets[0]), int(offsets[-1])
            rows: Any
            if isinstance(offsets, range):
                rows = range(0, (last - first) // size + 1, max(1, offsets.step // size))
            else:
                rows = (offsets - first) // size
            key: list[Any] = [as_array(rows) if has_points else _as_index(rows)]
            for each in self.key:
                if isinstance(each, np.ndarray):
                    key.append(each[which])
                else:
                    key.append(as_slice(each) if isinstance(each, range) else each)
            start = first - grid.span(number)[0]
            stop, count = start + last - first + size, len(offsets) * copied
            index = _as_index(own_targets)
            yield number, _Copy(start, stop, self.shape, tuple(key), self.out, index, count)


def groups(labels: NDArray[Any]) -> list[Ints]:
    """Return, for each distinct label in rising order, the positions that have it."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def _by_chunk(offsets: Indices, grid: Grid) -> Iterator[tuple[int, slice | Ints]]:
    """Yield each chunk's number with the positions of its offsets, in rising order of those."""
    if isinstance(offsets, range):
        done = 0
        while done < len(offsets):
            number = grid.number_at(offsets[done])
            first, length = grid.span(number)
            inside = between(offsets, first, first + length)
            yield number, inside
            done = inside.stop
        return
    order = np.argsort(offsets, kind="stable")
    rising, done = offsets[order], 0
    while done < len(order):
        number = grid.number_at(int(rising[done]))
        stop = int(rising.searchsorted(sum(grid.span(number))))
        yield number, order[done:stop]
        done = stop


def _take(indices: Indices, which: slice | Ints) -> Indices:
    if isinstance(which, slice):
        return indices[which]
    return indices.start + which * indices.step if isinstance(indices, range) else indices[which]


def _as_index(indices: Indices) -> slice | Ints:
    """Use a slice where one will do: that copies several times faster than an index array."""
    if isinstance(indices, range):
        return as_slice(indices)
    first, last = int(indices[0]), int(indices[-1])
    if last - first == len(indices) - 1 and (np.diff(indices) == 1).all():
        return slice(first, last + 1)
    return indices


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])
