"""Where a part's chunks go: to objects, to files of their own, or into shards.

Workers `write`, and never wait for a sync. Nothing that they write replaces committed bytes. The
commit then calls `publish`, and readers find the chunks only once they have been synced.
"""

import threading
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format.chunks import Grid
from lightning_tap.format.shards import Extent, ShardGrid
from lightning_tap.store import PAGE_BYTES, TEMPORARY, LocalStore, round_up_to_page
from lightning_tap.write.storage import RunStorage

_LEAST_DIRECT_BYTES = 128 << 10  # below this, waiting for the disk costs more than the page cache
_LEAST_EVICTED_BYTES = 32 << 10


@dataclass(slots=True, eq=False)
class StoredChunk:
    """One version of a chunk. Only a part's unfinished chunk has more than one."""

    number: int
    raw_bytes: int
    is_final: bool
    content_digest: int = 0
    checksum: int = 0
    offset: int = 0
    length: int = 0
    reserved_bytes: int = 0
    """In a shard, the room at `offset` that is free again once this version is obsolete."""
    temporary_key: str | None = None
    """Without shards, the file in which this version waits for a commit."""


class Placement(Protocol):
    """A way to store chunks."""

    def write(
        self, chunk: StoredChunk, buffer: NDArray[np.uint8], older: StoredChunk | None
    ) -> int:
        """Store the first `chunk.length` bytes of a buffer, and return how much the part grew."""

    def publish(self, chunks: list[StoredChunk]) -> None:
        """Make chunks durable and then visible, by the end of the commit. They come in order."""

    def discard(self, chunk: StoredChunk) -> None:
        """Free the room of a version that a newer one has replaced and that no marker shows."""


class ChunkObjects:
    """An object for each chunk. An upload is atomic, and durable when it returns."""

    def __init__(self, storage: RunStorage, path: str, grid: Grid) -> None:
        self._storage, self._path, self._grid = storage, path, grid

    def write(
        self, chunk: StoredChunk, buffer: NDArray[np.uint8], older: StoredChunk | None
    ) -> int:
        key = f"{self._path}/{self._grid.key(chunk.number)}"
        with self._storage.calling():
            self._storage.store.put(key, buffer.data[: chunk.length])
        return chunk.length - (older.length if older else 0)

    def publish(self, chunks: list[StoredChunk]) -> None:
        pass

    def discard(self, chunk: StoredChunk) -> None:
        pass


class ChunkFiles:
    """A file for each chunk. A later version waits in a temporary file until it is synced."""

    def __init__(self, storage: RunStorage, store: LocalStore, path: str, grid: Grid) -> None:
        self._calling, self._store, self._path, self._grid = storage.calling, store, path, grid
        self._temporary_keys, self._sync_later = storage.temporary_keys, storage.sync_later

    def write(
        self, chunk: StoredChunk, buffer: NDArray[np.uint8], older: StoredChunk | None
    ) -> int:
        key = self._key(chunk)
        if older:
            key = chunk.temporary_key = f"{key}.{chunk.raw_bytes}{TEMPORARY}"
            self._temporary_keys.add(key)
        is_large = chunk.length >= _LEAST_DIRECT_BYTES
        with self._calling():
            self._store.write_new(key, buffer.data[: chunk.length], direct=is_large)
        return chunk.length - (older.length if older else 0)

    def publish(self, chunks: list[StoredChunk]) -> None:
        for chunk in chunks:
            self._sync_later(self._key(chunk), chunk.temporary_key)
            chunk.temporary_key = None

    def discard(self, chunk: StoredChunk) -> None:
        if chunk.temporary_key:
            with self._calling():
                self._store.remove(chunk.temporary_key)
            self._temporary_keys.discard(chunk.temporary_key)

    def _key(self, chunk: StoredChunk) -> str:
        return f"{self._path}/{self._grid.key(chunk.number)}"


@dataclass(slots=True, eq=False)
class OpenShard:
    """A shard that can still get chunks."""

    key: str
    index: NDArray[np.uint64]
    last_row: int
    """The last position along the first axis that it covers, counted in chunks."""
    next_offset: int = PAGE_BYTES
    file_bytes: int = 0
    free: list[Extent] = field(default_factory=list)
    needs_sync: bool = False
    # For state that may not have changed: the latest chunks, by their content's hash.
    sharing: threading.Lock = field(default_factory=threading.Lock)
    recent: dict[int, StoredChunk] = field(default_factory=dict)


class ShardFiles:
    """Many chunks in each file, in the order of their arrival, behind an index."""

    def __init__(
        self, storage: RunStorage, store: LocalStore, path: str, grid: ShardGrid, itemsize: int
    ) -> None:
        self._calling, self._store, self._path, self._grid = storage.calling, store, path, grid
        self._sync_later = storage.sync_later
        self._largest_chunk_bytes = grid.grid.chunk_size * itemsize + PAGE_BYTES
        self._lock = threading.Lock()
        self._open: dict[str, OpenShard] = {}

    def shard_of(self, number: int) -> tuple[OpenShard, int]:
        """Return the shard that a chunk belongs in, and the chunk's slot there."""
        name, slot = self._grid.locate(number)
        if name not in self._open:
            rows, row = self._grid.counts[0], self._grid.grid.coordinates(number)[0]
            last_row = row - row % rows + rows - 1
            with self._lock:
                shard = OpenShard(f"{self._path}/{name}", self._grid.empty_index(), last_row)
                self._open.setdefault(name, shard)
        return self._open[name], slot

    def write(
        self, chunk: StoredChunk, buffer: NDArray[np.uint8], older: StoredChunk | None
    ) -> int:
        shard, _ = self.shard_of(chunk.number)
        # A direct write is padded to whole pages, which a chunk that compressed well would feel.
        is_direct = chunk.length >= max(_LEAST_DIRECT_BYTES, chunk.raw_bytes // 2)
        size = round_up_to_page(chunk.length) if is_direct else chunk.length
        buffer[chunk.length : size] = 0
        with self._lock:
            if chunk.is_final:
                offset = shard.next_offset
                chunk.offset = round_up_to_page(offset) if is_direct else offset
                shard.next_offset = chunk.offset + size
            else:
                chunk.offset, chunk.reserved_bytes = self._reserve(shard, size)
        evict = size >= _LEAST_EVICTED_BYTES
        with self._calling():
            self._store.write_at(shard.key, chunk.offset, buffer.data[:size], is_direct, evict)
        with self._lock:
            growth = max(0, chunk.offset + size - shard.file_bytes)
            shard.file_bytes += growth
            shard.needs_sync = True
        return growth

    def publish(self, chunks: list[StoredChunk]) -> None:
        changed: dict[OpenShard, None] = {}
        for chunk in chunks:
            shard, slot = self.shard_of(chunk.number)
            shard.index[slot] = chunk.offset, chunk.length
            changed[shard] = None
        for shard in changed:
            with self._lock:
                needs_sync, shard.needs_sync = shard.needs_sync, False
            if needs_sync:
                with self._calling():
                    self._store.sync_file(shard.key)
            with self._calling():
                self._store.write_at(shard.key, 0, self._grid.pack_index(shard.index))
            self._sync_later(shard.key)
        if chunks:
            row = self._grid.grid.coordinates(chunks[-1].number)[0]
            with self._lock:
                for name in [name for name, shard in self._open.items() if shard.last_row < row]:
                    del self._open[name]

    def discard(self, chunk: StoredChunk) -> None:
        with self._lock:
            if shard := self._open.get(self._grid.locate(chunk.number)[0]):
                shard.free.append(Extent(chunk.offset, chunk.reserved_bytes))

    def _reserve(self, shard: OpenShard, size: int) -> Extent:
        """Find room for an unfinished chunk. Each commit writes it again, so room is reused."""
        for extent in shard.free:
            if extent.length >= size:
                shard.free.remove(extent)
                return extent
        length = round_up_to_page(max(size, min(2 * size, self._largest_chunk_bytes)))
        extent = Extent(round_up_to_page(shard.next_offset), length)
        shard.next_offset = extent.offset + length
        return extent
