"""A part that is being written: its records' bytes go in, and full chunks go to the workers."""

import threading
from _thread import LockType
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lightning_tap.write.budget import Buffer, Pool, buffer_size
from lightning_tap.write.files import PartFiles
from lightning_tap.write.workers import Workers

_NO_BYTES = np.empty(0, np.uint8)


@dataclass(slots=True, eq=False)
class Chunk:
    """A chunk in memory, of which the first `filled` bytes are there and never change again."""

    number: int
    bytes: NDArray[np.uint8]
    filled: int
    buffer: Buffer | None
    """Its own, or the slab that it lies in. It is None once the chunk is written for good."""
    is_closed: bool = False
    written: int = 0
    lock: LockType = field(default_factory=threading.Lock)
    """A commit and a worker may both come to write one chunk."""


class PartWriter:
    """Cuts records with the same dtype and row shape into chunks, on the packer's thread."""

    def __init__(
        self, files: PartFiles, folded: int, claimed_bytes: int, pool: Pool, workers: Workers
    ) -> None:
        self.files, self.folded = files, folded
        self.claimed_bytes = claimed_bytes
        """What the budget has set aside for the open chunk."""
        self.entries = bytearray()
        """An entry for each record that no commit has taken yet: see `StepIndex`."""
        self.committed_rows = 0
        self.is_committed = False
        self.takes_records = True
        """False once it has ended, and while it has only some pieces of a record."""
        self._itemsize = files.dtype.itemsize
        self._buffer_bytes = min(claimed_bytes, buffer_size(files.grid.chunk_size * self._itemsize))
        self._pool, self._workers = pool, workers
        self._open: Chunk | None = None
        self._unwritten: dict[int, Chunk] = {}
        self._next_number = 0

    @property
    def has_bytes(self) -> bool:
        """Whether any of its records was not empty."""
        return self._next_number > 0

    def write(self, records: NDArray[np.uint8], slab: Buffer | None) -> None:
        """Append the rows of a matrix. If they lie in a slab, whole chunks are left there."""
        done, (count, size) = 0, records.shape
        while size and done < count:
            chunk = self._open
            if chunk and (fitting := min(count - done, (len(chunk.bytes) - chunk.filled) // size)):
                target = chunk.bytes[chunk.filled : chunk.filled + fitting * size]
                target.reshape(fitting, size)[:] = records[done : done + fitting]
                self._fill(chunk, fitting * size)
                done += fitting
            else:
                self._write_across_chunks(records[done], slab)
                done += 1

    def close_chunk(self) -> None:
        """Hand the open chunk to the workers, because it is full or is the last."""
        if chunk := self._open:
            chunk.is_closed, self._open = True, None
            self._workers.submit(partial(self.flush, chunk), chunk.filled)

    def unwritten_chunks(self) -> list[Chunk]:
        """List the chunks that hold committed rows, and whose files may not be up to date."""
        grid = self.files.grid
        if not (elements := self.committed_rows * grid.row_size):
            return []
        last = grid.number_at(elements - 1)
        return [chunk for chunk in self._unwritten.copy().values() if chunk.number <= last]

    def flush(self, chunk: Chunk) -> None:
        """Bring a chunk's file up to date. It is thread-safe, and safe to repeat."""
        with chunk.lock:
            is_closed = chunk.is_closed  # read first: only then is `filled` known to be final
            filled = chunk.filled
            if filled > chunk.written:
                is_final = is_closed or filled == len(chunk.bytes)
                self.files.write_chunk(chunk.number, chunk.bytes[:filled], is_final)
                chunk.written = filled
            if is_closed and (buffer := chunk.buffer):
                chunk.bytes, chunk.buffer = _NO_BYTES, None
                self._unwritten.pop(chunk.number, None)
                buffer.release()

    def clear(self) -> None:
        """Let go of the memory."""
        for chunk in self._unwritten.copy().values():  # a job that never ran may still refer to it
            chunk.bytes = _NO_BYTES
        self._open, self._unwritten, self.entries = None, {}, bytearray()

    def _write_across_chunks(self, record: NDArray[np.uint8], slab: Buffer | None) -> None:
        while len(record):
            if not (chunk := self._open):
                size = self.files.grid.span(self._next_number)[1] * self._itemsize
                if slab and size <= len(record):
                    self._fill(self._add_chunk(record[:size], slab.borrow()), size)
                    record = record[size:]
                    continue
                buffer = self._pool.take(self._buffer_bytes)
                chunk = self._add_chunk(buffer.memory[:size], buffer)
            count = min(len(record), len(chunk.bytes) - chunk.filled)
            chunk.bytes[chunk.filled : chunk.filled + count] = record[:count]
            self._fill(chunk, count)
            record = record[count:]

    def _add_chunk(self, memory: NDArray[np.uint8], buffer: Buffer) -> Chunk:
        chunk = self._open = Chunk(self._next_number, memory, 0, buffer)
        self._unwritten[chunk.number] = chunk
        self._next_number += 1
        return chunk

    def _fill(self, chunk: Chunk, count: int) -> None:
        chunk.filled += count
        if chunk.filled == len(chunk.bytes):
            self.close_chunk()
