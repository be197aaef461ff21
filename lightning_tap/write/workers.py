"""The workers, which compress chunks and write them."""

import threading
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.format import frames, nodes
from lightning_tap.format.names import OWN
from lightning_tap.store import Bytes, Store
from lightning_tap.write.budget import Budget
from lightning_tap.write.chunker import Chunk, Part
from lightning_tap.write.crew import Crew

_POOR_RATIO = 1.3
_RETRY_EVERY = 32
_SPARSE = 0.2  # with fewer values than this that are not zero, no shuffle is smaller and faster
_SAMPLE_EVERY, _LEAST_SAMPLE = 1021, 32  # a prime, so that the sample is of all units
_RANGES = {
    "float16": "which ends at 65504: write dtype: bfloat16 to keep the range",
    "bfloat16": "which ends at 3.39e38: if the tensor had none, leave dtype out",
}
_MEMORY_PER_UPLOAD = 32 << 20  # with less, the budget would make chunks smaller than 1 MiB


class Staff(NamedTuple):
    """How many chunks are compressed at once, and on how many threads they are worked on."""

    cores: int
    threads: int
    has_stand_in: bool
    """Whether there is one more thread, for training's core while training waits."""

    @classmethod
    def choose(cls, store: Store, workers: int | None, cores: float, host_memory: int) -> "Staff":
        """Leave training one of a rank's cores, and add threads where most wait for the network."""
        count = workers or max(1, min(8, int(cores) - 1))
        threads = max(count, min(store.requests, max(4, host_memory // _MEMORY_PER_UPLOAD)))
        return cls(count, threads, not workers and threads == count < int(cores))


class Workers:
    """A pool of threads, and all their access to the store."""

    def __init__(
        self, store: Store, compression: str, staff: Staff, budget: Budget, crew: Crew
    ) -> None:
        self.run = crew.hire("worker", staff.threads, staff.has_stand_in)
        self.compression = compression
        self.backlog = 0
        """Bytes in full chunks that are not written yet."""
        self.bytes_encoded = 0
        self.bytes_written = 0
        self.notices: dict[str, None] = {}
        """Warnings for the training thread to issue, in order."""
        self._store = store
        self._crew = crew
        self._far_behind = min(32 << 20, budget.chunks.limit // 8)
        self._cores = (
            threading.Semaphore(staff.cores) if staff.threads > staff.cores else nullcontext()
        )
        self._making: dict[str, threading.Lock] = {}
        self._made = {OWN}

    def submit(self, chunk: Chunk) -> None:
        """Queue a closed chunk."""
        with self._crew.lock:
            self.backlog += chunk.filled
        self.run(partial(self._write_queued, chunk))

    def _write_queued(self, chunk: Chunk) -> None:
        self.write(chunk)
        with self._crew.lock:
            self.backlog -= chunk.filled

    def write(self, chunk: Chunk) -> None:
        """Bring a chunk's file up to date. Any thread may, at any time, any number of times."""
        with chunk.lock:
            closed = chunk.closed  # read first: only then is `filled` known to be final
            filled = chunk.filled
            if chunk.block is None:
                return
            if filled > chunk.written:
                self._write(chunk, chunk.block.bytes[:filled], closed)
            if closed:
                chunk.part.release(chunk)

    def _write(self, chunk: Chunk, raw: NDArray[np.uint8], closed: bool) -> None:
        part = chunk.part
        with self._cores:
            pieces, digest = self._encode(chunk, raw, closed)
        file_bytes = sum(map(len, pieces))
        self.make_part(part)
        self.put(f"{part.path}/data/{part.grid.key(chunk.number)}", *pieces)
        with self._crew.lock:
            self.bytes_encoded += len(raw) - chunk.written
            self.bytes_written += file_bytes - chunk.file_bytes
        chunk.written, chunk.file_bytes = len(raw), file_bytes
        chunk.checksum = frames.checksum_of(pieces[-1])
        chunk.content_digest = digest

    def _encode(
        self, chunk: Chunk, raw: NDArray[np.uint8], closed: bool
    ) -> tuple[list[Bytes], int]:
        part = chunk.part
        if part.is_cast and part.dtype.has_infinity(raw):
            part.is_cast = False  # it is said once
            self.notices.setdefault(
                f"{part.stream} holds infinities after its cast to {part.dtype.name}, "
                + _RANGES[part.dtype.name]
            )
        codec, size = self._codec(chunk, raw), part.grid.chunk_size * part.dtype.stored.itemsize
        pieces, digest = None, 0
        if closed and codec == "fast" and part.dtype.name == "bfloat16" and 2 * len(raw) == size:
            pieces = frames.encode_bfloat16(raw)
        if not pieces:
            content = part.dtype.widen(raw)
            # A commit vouches for an open chunk by its content, since its file will be replaced.
            digest = 0 if closed else crc32c(content.data)
            if len(raw) < chunk.size and codec == "none":
                codec = "fast"  # or a stream of a few bytes would take a whole chunk on disk
            pieces = frames.encode(_padded(content, size), part.dtype.stored.itemsize, codec)
            del content
        if codec != "none" and len(raw) == chunk.size:
            part.ratio = size / sum(map(len, pieces))
        # An upload needs one piece. Joined here, no second copy waits out the request.
        return [b"".join(pieces)] if self._store.requests > 1 else pieces, digest

    def _codec(self, chunk: Chunk, raw: NDArray[np.uint8]) -> str:
        if self.compression != "auto":
            return self.compression
        if chunk.part.dtype.stored.kind == "f" and _is_mostly_zeros(raw, chunk.part.dtype.itemsize):
            return "sparse"  # a shuffle would scatter each value among the zeros
        poor = 0 < chunk.part.ratio < _POOR_RATIO and chunk.number % _RETRY_EVERY
        return "none" if poor and self.backlog > self._far_behind else "fast"

    def put(self, key: str, *pieces: Bytes) -> None:
        """Replace one file."""
        with self._crew.storing():
            self._store.put(key, *pieces)

    def make_folder(self, path: str) -> None:
        """Make one folder."""
        with self._crew.storing():
            self._store.make_folder(path)

    def make_part(self, part: Part) -> None:
        """Make a part's folders and groups, and those above it, unless that is done."""
        if part.path in self._made:
            return
        segments = part.path.split("/")
        for depth in range(1, len(segments)):
            self._make_group("/".join(segments[:depth]), nodes.group())
        self._make_group(part.path, nodes.group(part.info.attributes()), "data")

    def _make_group(self, path: str, document: bytes, *folders: str) -> None:
        # A lock for each, or the first chunks of all streams would wait out the latency in turn.
        with self._making.setdefault(path, threading.Lock()):
            if path not in self._made:
                self.make_folder(path)
                self.put(f"{path}/{nodes.METADATA}", document)
                for name in folders:
                    self.make_folder(f"{path}/{name}")
                self._made.add(path)


def _is_mostly_zeros(raw: NDArray[np.uint8], itemsize: int) -> bool:
    sample = raw.view(f"u{itemsize}")[::_SAMPLE_EVERY]
    return len(sample) >= _LEAST_SAMPLE and bool(np.count_nonzero(sample) < _SPARSE * len(sample))


def _padded(content: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    if len(content) == size:
        return content
    padded = np.zeros(size, np.uint8)
    padded[: len(content)] = content
    return padded
