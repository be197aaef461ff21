"""The arrays of one part that is being written: its layout, its chunks and its commits."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
import xxhash
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.format import frames, index, nodes
from lightning_tap.format.chunks import Grid
from lightning_tap.format.dtypes import DTYPES, DType
from lightning_tap.format.markers import PartEntry
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import PartInfo
from lightning_tap.format.shards import ShardGrid
from lightning_tap.store import LocalStore, aligned_buffer
from lightning_tap.write.encoder import ChunkEncoder
from lightning_tap.write.placement import (
    ChunkFiles,
    ChunkObjects,
    Placement,
    ShardFiles,
    StoredChunk,
)
from lightning_tap.write.storage import RunStorage

_STATE_KINDS = ("state_dict", "optimizer", "")  # a DataSaver's streams have no kind
_LEAST_SHARDED_BYTES, _LEAST_SHARDED_STATE_BYTES = 64 << 10, 4 << 10
_USUAL_CHUNK_BYTES = 1 << 20
_HUGE_PAGE_BYTES = 2 << 20
_RECENT_CHUNKS = 4
_STOP = index.COLUMNS.index("stop")
_SMOOTHING = 0.1
_RANGES = {
    "float16": "which ends at 65504: write dtype: bfloat16 to keep the range",
    "bfloat16": "which ends at 3.39e38: if the tensor had none, leave dtype out",
}


@dataclass
class WriteContext:
    """What all the parts of one writer share."""

    storage: RunStorage
    compression: str
    encoding: Callable[[], AbstractContextManager[object]]
    is_behind: Callable[[], bool]
    notify: Callable[[str], object]
    lock: threading.Lock = field(default_factory=threading.Lock)
    bytes_encoded: int = 0
    bytes_written: int = 0
    cpu_excess_seconds: float = 0.0
    """How much longer recent chunks took to encode than to write."""
    per_thread: threading.local = field(default_factory=threading.local)

    def buffer(self, size: int) -> NDArray[np.uint8]:
        """Return this thread's buffer for an encoded chunk."""
        buffer = getattr(self.per_thread, "buffer", None)
        if buffer is None or len(buffer) < size:
            if size >= _HUGE_PAGE_BYTES // 2:  # the disk takes one huge page faster than many small
                size += -size % _HUGE_PAGE_BYTES
            buffer = self.per_thread.buffer = np.frombuffer(aligned_buffer(size), np.uint8)
        return buffer

    def should_save_cpu(self) -> bool:
        """Say whether compressing less would help. It would not, if storage is the limit."""
        return self.cpu_excess_seconds > 0 and self.is_behind()


class PartFiles:
    """Workers write a part's chunks, and one thread at a time commits them."""

    def __init__(
        self,
        context: WriteContext,
        stream: StreamName,
        name: str,
        info: PartInfo,
        shape: tuple[int, ...],
        max_chunk_bytes: int,
        is_cast: bool,
    ) -> None:
        self.path = f"{stream.path}/{name}"
        self.dtype = dtype = DTYPES[info.torch_dtype or "uint8"]
        self._context, self._stream, self._info = context, stream, info
        self._may_overflow = is_cast
        storage, store = context.storage, context.storage.store
        self._is_state = info.folded == 0 and stream.kind in _STATE_KINDS
        self.grid, self._shards = _choose_layout(
            self.path,
            dtype,
            shape,
            info.folded,
            max_chunk_bytes,
            is_state=self._is_state,
            can_shard=isinstance(store, LocalStore),
        )
        self._data_path = data = f"{self.path}/data"
        self._placement: Placement
        if not isinstance(store, LocalStore):
            self._placement = ChunkObjects(storage, data, self.grid)
        elif self._shards:
            self._placement = ShardFiles(storage, store, data, self._shards, dtype.itemsize)
        else:
            self._placement = ChunkFiles(storage, store, data, self.grid)
        may_repeat = self._is_state and self.grid.chunk_shape[0] > 1
        self._encoder = ChunkEncoder(dtype, self.grid.chunk_size, context.compression, may_repeat)

        # Under the context's lock.
        self._chunks: dict[int, StoredChunk] = {}
        """The latest version of each chunk that no commit has taken as final."""
        self._shown: list[StoredChunk] = []
        """The versions of the unfinished chunk that a marker shows, or is about to show."""
        self._final_chunks = self._file_bytes = 0

        # The commit's own.
        self._columns = index.columns(info.folded)
        self._index = GrowingList(storage, f"{self.path}/index", len(self._columns))
        name, width = ("chunks", len(nodes.CHUNK_COLUMNS)) if self._shards else ("checksums", 0)
        self._final = GrowingList(storage, f"{self.path}/{name}", width)
        self._tail: StoredChunk | None = None
        self._first_step = self._metadata_digest = 0

    def write_chunk(self, number: int, raw: NDArray[np.uint8], final: bool) -> None:
        """Store a chunk, or a longer version of one that was not final.

        Chunks may come at once and in any order, but calls for one number must not overlap.
        """
        context = self._context
        with context.lock:
            older = self._chunks.get(number)
            if number < self._final_chunks or not len(raw):
                return
            if older and older.raw_bytes == len(raw):
                older.is_final |= final
                return
        is_full = len(raw) == self.grid.span(number)[1] * self.dtype.itemsize
        chunk = StoredChunk(number, len(raw), final or is_full)
        if self._is_state and is_full and isinstance(self._placement, ShardFiles):
            growth = self._share_or_store(self._placement, chunk, raw)
        else:
            growth = self._store(chunk, raw, is_full, older)
        with context.lock:
            self._chunks[number] = chunk
            self._file_bytes += growth
            context.bytes_written += growth
            context.bytes_encoded += len(raw) - (older.raw_bytes if older else 0)
            is_needed = older in self._shown
        if older and not is_needed:
            self._placement.discard(older)

    def commit(self, records: NDArray[np.int64]) -> PartEntry:
        """Publish the chunks that new index rows need, then the data's shape, then the rows."""
        storage, dtype, grid = self._context.storage, self.dtype, self.grid
        if not self._index.rows:
            self._first_step = int(records[0, 0])
            self._metadata_digest = self._info.digest(
                self.path, dtype.stored.name, grid, self._shards
            )
            attributes = self._info.attributes(self._shards)
            storage.put(f"{self.path}/{nodes.METADATA}", nodes.group(attributes))
        rows = int(records[-1, _STOP])
        final, tail = self._take_chunks(rows * grid.row_size)
        self._placement.publish([*final, tail] if tail else final)
        self._tail = tail
        if final:
            self._list_as_final(final)
        is_small = self._context.compression == "small"
        document = nodes.data_array(rows, grid, dtype.stored, is_small, self._shards)
        storage.put(f"{self._data_path}/{nodes.METADATA}", document)
        self._index.append(records)
        document = nodes.index_array(self._index.rows, self._index.grid, self._columns)
        storage.put(f"{self._index.path}/{nodes.METADATA}", document)
        tail = tail or StoredChunk(0, 0, is_final=False)
        return PartEntry(
            records=self._index.rows,
            first_step=self._first_step,
            last_step=int(records[-1, 0]),
            recorded_bytes=rows * grid.row_size * dtype.itemsize,
            stored_bytes=self._file_bytes,
            metadata_digest=self._metadata_digest,
            index_digest=self._index.digest,
            final_chunks=self._final.rows,
            checksums_digest=self._final.digest,
            tail_bytes=tail.raw_bytes // dtype.itemsize * dtype.stored.itemsize,
            tail_digest=tail.content_digest,
            tail_offset=tail.offset if self._shards else None,
            tail_length=tail.length if self._shards else None,
        )

    def after_commit(self) -> None:
        """Free the versions of the unfinished chunk that only older markers showed."""
        with self._context.lock:
            earlier = [chunk for chunk in self._shown if chunk is not self._tail]
            self._shown = [self._tail] if self._tail else []
        for chunk in earlier:
            if not chunk.is_final:  # or it was declared final as it was, and stays where it is
                self._placement.discard(chunk)

    def _list_as_final(self, chunks: list[StoredChunk]) -> None:
        final = self._final
        facts = np.array([(chunk.checksum, chunk.offset, chunk.length) for chunk in chunks], "i8")
        final.append(facts if self._shards else facts[:, 0])
        document = nodes.checksums_array(final.rows, final.grid)
        self._context.storage.put(f"{final.path}/{nodes.METADATA}", document)

    def _take_chunks(self, elements: int) -> tuple[list[StoredChunk], StoredChunk | None]:
        """Return the chunks up to an element that have become final, and the unfinished one."""
        stop = self.grid.number_at(elements - 1) + 1 if elements else 0
        with self._context.lock:
            final = [self._chunks[number] for number in range(self._final_chunks, stop)]
            tail = final.pop() if final and not final[-1].is_final else None
            if tail and tail not in self._shown:
                self._shown.append(tail)
            for chunk in final:
                del self._chunks[chunk.number]
            self._final_chunks += len(final)
        return final, tail

    def _share_or_store(
        self, shards: ShardFiles, chunk: StoredChunk, raw: NDArray[np.uint8]
    ) -> int:
        """Point at the bytes of a recent chunk of the same slab that has the same content."""
        with self._context.encoding():
            content_hash = xxhash.xxh3_128_intdigest(raw.data)
        shard, _ = shards.shard_of(chunk.number)
        with shard.sharing:  # or workers with the same slab of several steps would all store it
            if same := shard.recent.get(content_hash):
                chunk.checksum, chunk.offset, chunk.length = same.checksum, same.offset, same.length
                return 0
            growth = self._store(chunk, raw, is_full=True, older=None)
            # Workers finish out of order, so an old value can still come after a new one.
            shard.recent = dict([*shard.recent.items(), (content_hash, chunk)][-_RECENT_CHUNKS:])
        return growth

    def _store(
        self, chunk: StoredChunk, raw: NDArray[np.uint8], is_full: bool, older: StoredChunk | None
    ) -> int:
        context, dtype = self._context, self.dtype
        buffer = context.buffer(self._encoder.buffer_bytes)
        started = time.perf_counter()
        with context.encoding():
            if self._may_overflow and dtype.has_infinity(raw):
                self._may_overflow = False  # it is said once
                context.notify(
                    f"{self._stream} holds infinities after its cast to {dtype.name}, "
                    + _RANGES[dtype.name]
                )
            if not chunk.is_final:  # a marker vouches for it by its content, since it will grow
                chunk.content_digest = crc32c(dtype.widen(raw).data)
            chunk.length = self._encoder.encode(raw, buffer, is_full, context.should_save_cpu())
        chunk.checksum = frames.checksum_of(buffer.data[: chunk.length])
        encoded = time.perf_counter()
        context.storage.make_folders(self._data_path)
        growth = self._placement.write(chunk, buffer, older)
        excess = (encoded - started) - (time.perf_counter() - encoded)
        context.cpu_excess_seconds += _SMOOTHING * (excess - context.cpu_excess_seconds)
        return growth


def _choose_layout(
    path: str,
    dtype: DType,
    shape: tuple[int, ...],
    folded: int,
    max_chunk_bytes: int,
    *,
    is_state: bool,
    can_shard: bool,
) -> tuple[Grid, ShardGrid | None]:
    """Choose a part's chunks and shards by the shape of its first record.

    Small records get no shards: their last chunk is nearly always unfinished, and a file of its own
    is the cheapest way to replace it at each commit.
    """
    elements = min(max_chunk_bytes // dtype.itemsize, 2 * max_chunk_bytes // dtype.stored.itemsize)
    record, record_rows = math.prod(shape), math.prod(shape[:folded])
    if can_shard:
        # A chunk that ends with its record is written at once, and no commit finds it unfinished.
        usual = min(elements, _USUAL_CHUNK_BYTES // dtype.itemsize)
        record_bytes = record * dtype.itemsize
        if is_state and record_bytes >= _LEAST_SHARDED_STATE_BYTES and 64 * record >= usual:
            grid = Grid.fit(shape, min(elements, record))
            return grid, ShardGrid.by_slab(grid)
        if record_bytes >= _LEAST_SHARDED_BYTES and 2 * record >= usual:
            grid = Grid.fit(shape[folded:], elements, record_rows)
            if record <= elements:
                grid = Grid(grid.row_shape, (record_rows, *grid.row_shape))
            return grid, ShardGrid.in_order(grid)
    if 16 * record <= elements:
        # Streams of one shape would else all fill up in one step, and need twice the memory.
        elements -= elements // 100 * (crc32c(path.encode()) % 16)
    return Grid.fit(shape[folded:], elements, record_rows), None


class GrowingList:
    """The chunks of an int64 array that grows by a few rows at each commit."""

    def __init__(self, storage: RunStorage, path: str, columns: int) -> None:
        self.path, self.grid = path, nodes.list_grid(columns)
        self.rows = self.digest = 0
        self._storage = storage
        self._last_chunk = b""  # kept encoded: it is many times smaller so

    def append(self, rows: NDArray[np.int64]) -> None:
        """Write the chunks that further rows lie in."""
        grid, flat = self.grid, rows.reshape(-1)
        first = self.rows * grid.row_size
        for number, start, stop in grid.cover(first, first + len(flat)):
            if start:
                chunk = frames.decode(self._last_chunk, 8 * grid.chunk_size).view(np.int64)
            else:
                chunk = np.full(grid.chunk_size, index.UNKNOWN, np.int64)
            chunk[start:stop], flat = flat[: stop - start], flat[stop - start :]
            codec = "small" if stop == grid.chunk_size else "unfinished"
            self._last_chunk = b"".join(frames.encode(chunk.view(np.uint8), 8, codec))
            key = f"{self.path}/{grid.key(number)}"
            self._storage.put(key, self._last_chunk)
        self.rows += len(rows)
        self.digest = crc32c(rows.tobytes(), self.digest)
