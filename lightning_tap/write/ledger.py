"""Committing one part: its chunks, then the shape of its data, then its index."""

from collections.abc import Callable
from functools import partial

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.format import chunks, frames, index, nodes
from lightning_tap.format.markers import PartEntry
from lightning_tap.write.chunker import Part
from lightning_tap.write.workers import Workers

_TABLE_ROWS = 2048


class _Table:
    """An int64 array that grows by a few rows at each commit."""

    def __init__(
        self,
        path: str,
        row_shape: tuple[int, ...],
        describe: Callable[[int, chunks.Grid], bytes],
        workers: Workers,
    ) -> None:
        self.rows = 0
        self.digest = 0
        self._path = path
        self._grid = chunks.Grid(row_shape, (_TABLE_ROWS, *row_shape))
        self._describe = describe
        self._workers = workers
        self._last_chunk = b""  # kept encoded: it is a hundred times smaller so

    def append(self, rows: NDArray[np.int64]) -> None:
        grid, flat = self._grid, rows.reshape(-1)
        if not self.rows:
            self._workers.make_folder(self._path)
        first = self.rows * grid.row_size
        for number, start, stop in grid.cover(first, first + len(flat)):
            chunk = np.full(grid.chunk_size, index.UNKNOWN, np.int64)
            if start:
                frames.decode(self._last_chunk, chunk.nbytes, chunk.view(np.uint8))
            chunk[start:stop], flat = flat[: stop - start], flat[stop - start :]
            self._last_chunk = b"".join(frames.encode(chunk.view(np.uint8), 8, "small"))
            self._workers.put(f"{self._path}/{grid.key(number)}", self._last_chunk)
        self.rows += len(rows)
        self.digest = crc32c(rows.data, self.digest)
        self._workers.put(f"{self._path}/{nodes.METADATA}", self._describe(self.rows, grid))


class Ledger:
    """What has been committed of a part. One thread at a time uses it."""

    entry: PartEntry
    """The marker's account of the part, from the first commit on."""

    def __init__(self, part: Part, workers: Workers) -> None:
        self._part = part
        self._workers = workers
        self._width = len(columns := index.columns(part.info.folded))
        describe = partial(nodes.index_array, columns=columns)
        self._index = _Table(f"{part.path}/index", (self._width,), describe, workers)
        self._checksums = _Table(f"{part.path}/checksums", (), nodes.checksums_array, workers)
        self._metadata_digest = part.info.digest(part.path, part.dtype.stored.name, part.grid)
        self._final_file_bytes = 0

    def commit(self, index_rows: bytes) -> None:
        """Write all that the new rows of the index speak of, and then the rows."""
        part, workers = self._part, self._workers
        records = np.frombuffer(index_rows, np.int64).reshape(-1, self._width)
        first_step = self.entry.first_step if self._index.rows else int(records[0, 0])
        rows = int(records[-1, index.COLUMNS.index("stop")])
        elements = rows * part.grid.row_size
        workers.make_part(part)
        tail_file_bytes, tail_bytes, tail_digest = self._write_chunks(elements)
        small = workers.compression == "small"
        document = nodes.data_array(rows, part.grid, part.dtype.stored, small)
        workers.put(f"{part.path}/data/{nodes.METADATA}", document)
        self._index.append(records)
        self.entry = PartEntry(
            records=self._index.rows,
            first_step=first_step,
            last_step=int(records[-1, 0]),
            recorded_bytes=elements * part.dtype.itemsize,
            stored_bytes=self._final_file_bytes + tail_file_bytes,
            metadata_digest=self._metadata_digest,
            index_digest=self._index.digest,
            final_chunks=self._checksums.rows,
            checksums_digest=self._checksums.digest,
            tail_bytes=tail_bytes,
            tail_digest=tail_digest,
        )

    def _write_chunks(self, elements: int) -> tuple[int, int, int]:
        """Write the chunks up to an element. Of one still open, return sizes and digest."""
        part, final, tail = self._part, [], (0, 0, 0)
        stop = part.grid.number_at(elements - 1) + 1 if elements else 0
        for number in range(self._checksums.rows, stop):
            chunk = part.chunks[number]
            self._workers.write(chunk)
            with chunk.lock:
                if chunk.block is None or chunk.written == chunk.size:
                    final.append(chunk.checksum)
                    self._final_file_bytes += chunk.file_bytes
                    del part.chunks[number]
                else:
                    size = chunk.written // part.dtype.itemsize * part.dtype.stored.itemsize
                    tail = chunk.file_bytes, size, chunk.content_digest
        if final:
            self._checksums.append(np.array(final, np.int64))
        return tail
