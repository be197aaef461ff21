"""The files of one array: its metadata, and each chunk, checked against what was committed."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.format import frames, nodes
from lightning_tap.format.markers import PartEntry
from lightning_tap.format.parts import PartInfo
from lightning_tap.format.shards import Extent
from lightning_tap.store import Store

_TRIES_FOR_A_MOVED_CHUNK = 5


class BadFileError(Exception):
    """A file is missing or wrong. `elements` is the range of the array that it holds, if known."""

    def __init__(self, key: str, problem: str, elements: tuple[int, int] | None = None) -> None:
        super().__init__(f"{key} {problem}")
        self.elements = elements


def read_document(store: Store, path: str, node_type: str) -> dict[str, Any]:
    """Read the metadata of a group or an array."""
    key = f"{path}/{nodes.METADATA}"
    raw = store.get(key)
    if raw is None:
        raise BadFileError(key, "is missing")
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(raw)
        if (document["zarr_format"], document["node_type"]) == (3, node_type):
            return dict(document)
    raise BadFileError(key, "is damaged")


class ArrayFiles:
    """An array that is read chunk by chunk, since stock zarr would take a missing one for zeros.

    One that another tool has rewritten has no `grid`, and only stock zarr can read it.
    """

    def __init__(self, store: Store, path: str, strict: bool = True) -> None:
        self.path = path
        self.document = read_document(store, path, "array")
        self._store = store
        self._entry: PartEntry | None = None
        self._table: NDArray[np.int64] = np.empty((0, 1), np.int64)
        try:
            self.shape: tuple[int, ...] = tuple(map(int, self.document["shape"]))
            self.dtype: np.dtype[Any] = np.dtype(str(self.document["data_type"]))
            self.grid, self.shards = nodes.native_layout(self.document) if strict else (None, None)
            if self.dtype.kind not in "biufc" or min(self.shape) < 0:
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError, IndexError):
            raise BadFileError(f"{path}/{nodes.METADATA}", "is damaged") from None

    @property
    def table_name(self) -> str:
        """Name the array beside a part's `data` that lists its final chunks."""
        return "chunks" if self.shards else "checksums"

    def digest(self, info: PartInfo, part_path: str) -> int | None:
        """Return what the marker's `metadata_digest` must be, if this is that part's `data`."""
        if self.grid is None:
            return None
        return info.digest(part_path, self.dtype.name, self.grid, self.shards)

    def read_table(self, entry: PartEntry) -> NDArray[np.int64]:
        """Return the committed rows of the array that `table_name` names."""
        if not entry.final_chunks:
            return np.empty(0, np.int64)
        array = ArrayFiles(self._store, f"{self.path.rpartition('/')[0]}/{self.table_name}")
        if array.grid:
            size = entry.final_chunks * array.grid.row_size
            chunks = [array.read_chunk(number) for number, _, _ in array.grid.cover(0, size)]
            table = np.concatenate(chunks)[:size]
            if crc32c(table.data) == entry.checksums_digest:
                return table
        raise BadFileError(array.path, "is not what was committed")

    def expect(self, table: NDArray[np.int64], entry: PartEntry) -> None:
        """From now on, refuse any chunk that is not the version that was committed.

        `table` holds the committed rows of the array that `table_name` names.
        """
        self._table = table.reshape(-1, len(nodes.CHUNK_COLUMNS) if self.shards else 1)
        self._entry = entry

    def read_chunk(self, number: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return a chunk's elements, with its padding."""
        assert self.grid
        name, slot = self.shards.locate(number) if self.shards else (self.grid.key(number), 0)
        key = f"{self.path}/{name}"
        try:
            if not self.shards:
                return self._decode(number, self._store.get(key), out)
            if number < len(self._table):
                extent = self._table[number, 1:].tolist()
                return self._decode(number, self._store.get_range(key, *extent), out)
            return self._read_unfinished(number, key, slot, out)
        except ValueError as error:
            first, size = self.grid.span(number)
            raise BadFileError(key, str(error), (first, first + size)) from None

    def check_metadata(self, role: str) -> None:
        """Raise unless the metadata is what a writer makes for the part's array of this name."""
        rows, grid = self.shape[0], self.grid
        if grid is None:
            return
        if role == "data":
            candidates = [
                nodes.data_array(rows, grid, self.dtype, small, self.shards)
                for small in (False, True)
            ]
        elif role == "index":
            candidates = [nodes.index_array(rows, grid, [])]
        else:
            candidates = [nodes.checksums_array(rows, grid)]
        for expected in map(json.loads, candidates):
            if all(
                self.document.get(key) == expected[key] for key in expected.keys() - {"attributes"}
            ):
                return
        raise BadFileError(f"{self.path}/{nodes.METADATA}", "is not what was committed")

    def check_shards(self, may_be_torn: bool) -> None:
        """Raise if a shard's index, which only other Zarr readers need, is not what was committed.

        While a part is open, a writer or a loss of power may leave an index half written.
        """
        for key, _, is_torn in self._bad_indexes():
            if not (is_torn and may_be_torn):
                raise BadFileError(key, "has a damaged index")

    def rebuilt_indexes(self) -> Iterator[tuple[str, bytes]]:
        """Yield the key and the committed index of each shard whose index is torn."""
        for key, extents, is_torn in self._bad_indexes():
            if is_torn and self.shards:
                index = self.shards.empty_index()
                index[list(extents)] = list(extents.values())
                yield key, self.shards.pack_index(index)

    def _bad_indexes(self) -> Iterator[tuple[str, dict[int, Extent], bool]]:
        if not (self.shards and self._entry):
            return
        extents = [Extent(*row) for row in self._table[:, 1:].tolist()]
        if tail := self._entry.tail_extent:
            extents.append(tail)
        committed: dict[str, dict[int, Extent]] = defaultdict(dict)
        for number, extent in enumerate(extents):
            name, slot = self.shards.locate(number)
            committed[f"{self.path}/{name}"][slot] = extent
        for key, slots in committed.items():
            if (raw := self._store.get_range(key, 0, self.shards.index_bytes)) is None:
                continue  # reading its chunks reports it, with their steps
            try:
                found = self.shards.unpack_index(raw)
            except ValueError:
                yield key, slots, True
                continue
            # The unfinished chunk may have moved on since this marker was read.
            if not all(s in found and e in (found[s], tail) for s, e in slots.items()):
                yield key, slots, False

    def _read_unfinished(
        self, number: int, key: str, slot: int, out: NDArray[Any] | None
    ) -> NDArray[Any]:
        """Read the chunk that can still grow. A live writer reuses the space of its old copies."""
        assert self.shards
        problem = ValueError("is missing")
        extent = self._entry.tail_extent if self._entry else None
        for _ in range(_TRIES_FOR_A_MOVED_CHUNK):
            if extent:
                try:
                    return self._decode(number, self._store.get_range(key, *extent), out)
                except ValueError as error:
                    problem = error
            with suppress(ValueError):
                raw = self._store.get_range(key, 0, self.shards.index_bytes)
                extent = self.shards.unpack_index(raw or b"").get(slot)
        raise problem

    def _decode(self, number: int, file: bytes | None, out: NDArray[Any] | None) -> NDArray[Any]:
        assert self.grid
        if file is None:
            raise ValueError("is missing")
        size = self.grid.chunk_size * self.dtype.itemsize
        content = frames.decode(file, size, None if out is None else out.view(np.uint8))
        if number < len(self._table):
            is_committed = self._table[number, 0] == frames.checksum_of(file)
        elif entry := self._entry:
            is_committed = crc32c(content[: entry.tail_bytes].data) == entry.tail_digest
        else:
            is_committed = True
        if not is_committed:
            raise ValueError("is not the version that was committed")
        return content.view(self.dtype) if out is None else out
