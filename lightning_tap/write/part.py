"""A part that is being written: its records' bytes go in, and full chunks go to the workers."""

import threading
from _thread import LockType
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from lightning_tap.write.buffers import BufferPool, HostBuffer, buffer_size
from lightning_tap.write.copying import BufferSlice, Destination, SharedBuffer
from lightning_tap.write.files import PartFiles
from lightning_tap.write.threads import ThreadGroup
from lightning_tap.write.workers import Workers

_NO_BYTES = np.empty(0, np.uint8)


@dataclass(slots=True, eq=False)
class Chunk(BufferSlice):
    """A chunk in memory: in a buffer of its own, or where it arrived from a GPU."""

    number: int
    release: Callable[[], None] | None
    """Gives the memory back. It is None once the chunk is written for good."""
    lock: LockType
    """A commit and a worker may both come to write one chunk."""
    is_closed: bool = False
    written: int = 0


class PartWriter(Destination):
    """Cuts records with the same dtype and row shape into chunks."""

    def __init__(
        self,
        files: PartFiles,
        folded: int,
        claimed_bytes: int,
        pool: BufferPool,
        workers: Workers,
        threads: ThreadGroup,
    ) -> None:
        super().__init__(files.dtype)
        self.files = files
        self.folded = folded
        self.claimed_bytes = claimed_bytes
        """What the budget has set aside for the open chunk."""
        self.log = bytearray()
        """An entry for each record that no commit has taken yet: see `StepLog`."""
        self.committed_rows = 0
        self._buffer_bytes = min(
            claimed_bytes, buffer_size(files.grid.chunk_size * self.dtype.itemsize)
        )
        self._pool, self._workers, self._threads = pool, workers, threads
        self._open: Chunk | None
        self._unwritten: dict[int, Chunk] = {}
        self._next_number = 0

    def _next_size(self) -> int:
        return self.files.grid.span(self._next_number)[1] * self.dtype.itemsize

    def _open_slice(self) -> Chunk:
        buffer = self._pool.take(self._buffer_bytes, HostBuffer)
        release = partial(self._pool.give, self._buffer_bytes, buffer)
        memory = buffer.bytes, buffer.address, self._next_size(), 0
        return self._add(Chunk(*memory, self._next_number, release, threading.Lock()))

    def _add(self, chunk: Chunk) -> Chunk:
        self._open = self._unwritten[chunk.number] = chunk
        self._next_number += 1
        return chunk

    def write_shared(self, source: SharedBuffer, offset: int, size: int) -> None:
        """Leave whole chunks where they are, and copy only what fills or begins an open one."""
        while size:
            chunk = self._open
            count = chunk.size - chunk.filled if chunk else self._next_size()
            if size < count:
                return self.write(source.address + offset, size)
            if chunk:
                self.write(source.address + offset, count)
            else:
                memory = source.bytes[offset : offset + count], 0, count, count
                self._add(Chunk(*memory, self._next_number, source.borrow(), threading.Lock()))
                self.close_slice()
            offset += count
            size -= count

    def close_slice(self) -> None:
        """Hand the open chunk to the workers."""
        if chunk := self._open:
            chunk.is_closed = True
            with self._threads.lock:
                self._workers.backlog_bytes += chunk.filled
            self._workers.submit(partial(self._write_closed, chunk))
            self._open = None

    def _write_closed(self, chunk: Chunk) -> None:
        self.flush(chunk)
        with self._threads.lock:
            self._workers.backlog_bytes -= chunk.filled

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
                is_final = is_closed or filled == chunk.size
                self.files.write_chunk(chunk.number, chunk.bytes[:filled], is_final)
                chunk.written = filled
            if is_closed and (release := chunk.release):
                chunk.bytes, chunk.release = _NO_BYTES, None
                self._unwritten.pop(chunk.number, None)
                release()

    def clear(self) -> None:
        """Let go of the memory."""
        self._open, self._unwritten, self.log = None, {}, bytearray()
