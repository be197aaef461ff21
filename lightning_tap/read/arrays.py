"""Reading runs of elements from one Zarr array."""

import json
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.format import frames, nodes
from lightning_tap.store import Store

_CACHED_CHUNKS = 16
_THREADS = min(8, os.cpu_count() or 1)


class BadFileError(Exception):
    """A file is missing or wrong. `elements` is the range of the array that it holds, if known."""

    def __init__(self, key: str, problem: str, elements: tuple[int, int] | None = None) -> None:
        super().__init__(f"{key} {problem}")
        self.elements = elements


class Committed(NamedTuple):
    """Which version of each chunk was committed: a file that checks out may still be stale."""

    checksums: NDArray[np.int64]
    tail_bytes: int
    tail_digest: int

    def holds(self, number: int, file: bytes, content: NDArray[np.uint8]) -> bool:
        """Say whether a chunk is the committed one. The open one may have grown since."""
        if number < len(self.checksums):
            return bool(self.checksums[number] == frames.checksum_of(file))
        return crc32c(content[: self.tail_bytes].data) == self.tail_digest


def read_document(store: Store, path: str, node_type: str) -> dict[str, Any]:
    """Read the metadata of a group or an array."""
    key = f"{path}/{nodes.METADATA}"
    raw = store.get(key)
    if raw is None:
        raise BadFileError(key, "is missing")
    try:
        document = json.loads(raw)
        if (document["zarr_format"], document["node_type"]) == (3, node_type):
            return dict(document)
    except (ValueError, KeyError, TypeError):
        pass
    raise BadFileError(key, "is damaged")


class Array:
    """An array, read chunk by chunk: stock zarr would take a missing chunk for zeros.

    One that another tool has rewritten has no `grid`, and is read through stock zarr.
    """

    def __init__(self, store: Store, path: str, strict: bool = True) -> None:
        self.path = path
        self.document = read_document(store, path, "array")
        self.committed: Committed | None = None
        self._store = store
        try:
            self.shape: tuple[int, ...] = tuple(map(int, self.document["shape"]))
            self.dtype: np.dtype[Any] = np.dtype(str(self.document["data_type"]))
            self.grid = nodes.native_layout(self.document)[0] if strict else None
            if self.dtype.kind not in "biufc" or min(self.shape) < 0:
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BadFileError(f"{path}/{nodes.METADATA}", "is damaged") from None

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return a range of the elements, in C order."""
        if stop > math.prod(self.shape):
            raise BadFileError(f"{self.path}/{nodes.METADATA}", "gives too few rows")
        if self.grid is None and start < stop:
            return self._read_with_zarr(start, stop)
        out = np.empty(stop - start, self.dtype)
        jobs, done = [], 0
        for number, first, last in self.grid.cover(start, stop) if self.grid else ():
            jobs.append((number, first, out[done : done + last - first]))
            done += last - first
        spread = self._store.map if self._store.requests > 1 else each
        spread(lambda job: self._read_into(*job), jobs)
        return out

    def decode(self, number: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return a chunk's elements, with its padding."""
        assert self.grid
        key = f"{self.path}/{self.grid.key(number)}"
        first, size = self.grid.span(number)
        out = np.empty(self.grid.chunk_size, self.dtype) if out is None else out
        content = out.view(np.uint8)
        try:
            if (file := self._store.get(key)) is None:
                raise ValueError("is missing")
            frames.decode(file, len(content), content)
            if self.committed and not self.committed.holds(number, file, content):
                raise ValueError("is not the version that was committed")
        except ValueError as error:
            raise BadFileError(key, str(error), (first, first + size)) from None
        return out

    def _read_into(self, number: int, first: int, out: NDArray[Any]) -> None:
        assert self.grid
        if len(out) == self.grid.chunk_size:
            self.decode(number, out)
        else:
            out[:] = _shared_chunk(self, number)[first : first + len(out)]

    def _read_with_zarr(self, start: int, stop: int) -> NDArray[Any]:
        import zarr

        row = math.prod(self.shape[1:])
        first = start // row
        try:
            array = zarr.open_array(self._store.for_zarr(), path=self.path, mode="r")
            rows = np.asarray(array[first : -(-stop // row)])
        except Exception as error:
            raise BadFileError(self.path, f"can't be read: {error}", (start, stop)) from None
        return rows.reshape(-1)[start - first * row : stop - first * row]


@lru_cache(maxsize=_CACHED_CHUNKS)
def _shared_chunk(array: Array, number: int) -> NDArray[Any]:
    """Keep the latest chunks that were read in part: the next record is likely to be in one."""
    return array.decode(number)


def each(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    """Map a function that lets go of the GIL, on threads if there is enough to do."""
    if len(items) < 4:
        return [function(item) for item in items]
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))
