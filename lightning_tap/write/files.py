"""The files that one rank writes in one attempt: chunks on the workers, the rest at a commit."""

import math
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.format import frames, index, nodes
from lightning_tap.format.chunks import Grid
from lightning_tap.format.dtypes import DTYPES
from lightning_tap.format.markers import Marker, PartEntry
from lightning_tap.format.names import OWN, StreamName
from lightning_tap.format.parts import PartInfo
from lightning_tap.store import Bytes, Store
from lightning_tap.write.encoder import ChunkEncoder

_TABLE_ROWS = 2048
_RANGES = {
    "float16": "which ends at 65504: write dtype: bfloat16 to keep the range",
    "bfloat16": "which ends at 3.39e38: if the tensor had none, leave dtype out",
}


class RunFiles:
    """Opens parts, and commits them."""

    def __init__(
        self,
        store: Store,
        compression: str,
        *,
        storing: Callable[[], AbstractContextManager[object]],
        encoding: Callable[[], AbstractContextManager[object]],
        is_behind: Callable[[], bool],
        notify: Callable[[str], object],
    ) -> None:
        self.bytes_encoded = self.bytes_written = 0
        self.store, self.compression = store, compression
        self.storing, self.encoding = storing, encoding
        self.is_behind, self.notify = is_behind, notify
        self.lock = threading.Lock()
        self._entries: dict[str, PartEntry] = {}
        self._making: dict[str, threading.Lock] = {}
        self._made = {OWN}

    def open_part(
        self,
        stream: StreamName,
        name: str,
        info: PartInfo,
        shape: tuple[int, ...],
        max_chunk_bytes: int,
        is_cast: bool,
    ) -> "PartFiles":
        """Lay out a part for records like its first, which has this shape. This does no I/O."""
        return PartFiles(self, stream, name, info, shape, max_chunk_bytes, is_cast)

    def commit(
        self, marker: Marker, rows: Mapping["PartFiles", Callable[[], NDArray[np.int64]]]
    ) -> None:
        """Write each part's new index rows, and then the marker that shows them."""
        entries = self.store.map(lambda part: (part.path, part.commit(rows[part]())), list(rows))
        self._entries.update(entries)
        with self.storing():
            replace(marker, parts=self._entries).write(self.store)

    def close(self) -> None:
        """Forget the parts."""
        self._entries = {}

    def put(self, key: str, *pieces: Bytes) -> None:
        """Replace one file."""
        with self.storing():
            self.store.put(key, *pieces)

    def make_folder(self, path: str) -> None:
        """Make one folder."""
        with self.storing():
            self.store.make_folder(path)

    def make_part(self, part: "PartFiles") -> None:
        """Make a part's folders and groups, and those above it, unless that is done."""
        if part.path in self._made:
            return
        segments = part.path.split("/")
        for depth in range(1, len(segments)):
            self._make_group("/".join(segments[:depth]), nodes.group())
        self._make_group(part.path, nodes.group(part.info.attributes()), "data")

    def _make_group(self, path: str, document: bytes, *folders: str) -> None:
        with self._making.setdefault(path, threading.Lock()):
            if path not in self._made:
                self.make_folder(path)
                self.put(f"{path}/{nodes.METADATA}", document)
                for name in folders:
                    self.make_folder(f"{path}/{name}")
                self._made.add(path)


class _Written(NamedTuple):
    raw_bytes: int = 0
    file_bytes: int = 0
    checksum: int = 0
    digest: int = 0
    is_final: bool = False


class PartFiles:
    """The arrays of one part."""

    def __init__(
        self,
        run: RunFiles,
        stream: StreamName,
        name: str,
        info: PartInfo,
        shape: tuple[int, ...],
        max_chunk_bytes: int,
        is_cast: bool,
    ) -> None:
        self.path, self.info = f"{stream.path}/{name}", info
        self.dtype = dtype = DTYPES[info.torch_dtype or "uint8"]
        elements = min(
            max_chunk_bytes // dtype.itemsize, 2 * max_chunk_bytes // dtype.stored.itemsize
        )
        if 16 * math.prod(shape) <= elements:
            # Streams of one shape would else all fill up in one step, and need twice the memory.
            elements -= elements // 100 * (crc32c(self.path.encode()) % 16)
        self.grid = Grid.fit(shape[info.folded :], elements, math.prod(shape[: info.folded]))
        self._run, self._stream, self._is_cast = run, stream, is_cast
        self._encoder = ChunkEncoder(dtype, self.grid.chunk_size, run.compression, run.is_behind)
        self._written: dict[int, _Written] = {}
        columns = index.columns(info.folded)
        describe = partial(nodes.index_array, columns=columns)
        self._index = _Table(f"{self.path}/index", (len(columns),), describe, run)
        self._checksums = _Table(f"{self.path}/checksums", (), nodes.checksums_array, run)
        self._final_chunks = self._final_file_bytes = self._first_step = 0

    def write_chunk(self, number: int, raw: NDArray[np.uint8], final: bool) -> None:
        """Store a chunk, or a longer version of one that was not final."""
        run, dtype = self._run, self.dtype
        with run.lock:
            old = self._written.get(number, _Written())
            if number < self._final_chunks or not len(raw):
                return
            if len(raw) == old.raw_bytes:
                self._written[number] = old._replace(is_final=final or old.is_final)
                return
        is_full = len(raw) == self.grid.span(number)[1] * dtype.itemsize
        final = final or is_full
        with run.encoding():
            if self._is_cast and dtype.has_infinity(raw):
                self._is_cast = False
                run.notify(
                    f"{self._stream} holds infinities after its cast to {dtype.name}, "
                    + _RANGES[dtype.name]
                )
            digest = 0 if final else crc32c(dtype.widen(raw).data)
            pieces = self._encoder.encode(number, raw, is_full)
        run.make_part(self)
        run.put(f"{self.path}/data/{self.grid.key(number)}", *pieces)
        size, checksum = sum(map(len, pieces)), frames.checksum_of(pieces[-1])
        with run.lock:
            self._written[number] = _Written(len(raw), size, checksum, digest, final)
            run.bytes_encoded += len(raw) - old.raw_bytes
            run.bytes_written += size - old.file_bytes

    def commit(self, records: NDArray[np.int64]) -> PartEntry:
        """Write the shape of the data and the new rows of the index."""
        run, dtype = self._run, self.dtype
        if not self._index.rows:
            self._first_step = int(records[0, 0])
        rows = int(records[-1, index.COLUMNS.index("stop")])
        elements = rows * self.grid.row_size
        run.make_part(self)
        stop = self.grid.number_at(elements - 1) + 1 if elements else 0
        final, tail = [], _Written()
        with run.lock:
            for number in range(self._final_chunks, stop):
                if self._written[number].is_final:
                    final.append(self._written.pop(number))
                else:
                    tail = self._written[number]
            self._final_chunks += len(final)
        if final:
            self._final_file_bytes += sum(chunk.file_bytes for chunk in final)
            self._checksums.append(np.array([chunk.checksum for chunk in final], np.int64))
        document = nodes.data_array(rows, self.grid, dtype.stored, run.compression == "small")
        run.put(f"{self.path}/data/{nodes.METADATA}", document)
        self._index.append(records)
        return PartEntry(
            records=self._index.rows,
            first_step=self._first_step,
            last_step=int(records[-1, 0]),
            recorded_bytes=elements * dtype.itemsize,
            stored_bytes=self._final_file_bytes + tail.file_bytes,
            metadata_digest=self.info.digest(self.path, dtype.stored.name, self.grid),
            index_digest=self._index.digest,
            final_chunks=self._checksums.rows,
            checksums_digest=self._checksums.digest,
            tail_bytes=tail.raw_bytes // dtype.itemsize * dtype.stored.itemsize,
            tail_digest=tail.digest,
        )


class _Table:
    """An int64 array that grows by a few rows at each commit."""

    def __init__(
        self,
        path: str,
        row_shape: tuple[int, ...],
        describe: Callable[[int, Grid], bytes],
        run: RunFiles,
    ) -> None:
        self.rows = 0
        self.digest = 0
        self._path = path
        self._grid = Grid(row_shape, (_TABLE_ROWS, *row_shape))
        self._describe = describe
        self._run = run
        self._last_chunk = b""  # kept encoded: it is a hundred times smaller so

    def append(self, rows: NDArray[np.int64]) -> None:
        grid, flat = self._grid, rows.reshape(-1)
        if not self.rows:
            self._run.make_folder(self._path)
        first = self.rows * grid.row_size
        for number, start, stop in grid.cover(first, first + len(flat)):
            chunk = np.full(grid.chunk_size, index.UNKNOWN, np.int64)
            if start:
                frames.decode(self._last_chunk, chunk.nbytes, chunk.view(np.uint8))
            chunk[start:stop], flat = flat[: stop - start], flat[stop - start :]
            self._last_chunk = b"".join(frames.encode(chunk.view(np.uint8), 8, "small"))
            self._run.put(f"{self._path}/{grid.key(number)}", self._last_chunk)
        self.rows += len(rows)
        self.digest = crc32c(rows.data, self.digest)
        self._run.put(f"{self._path}/{nodes.METADATA}", self._describe(self.rows, grid))
