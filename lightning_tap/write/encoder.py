"""Choosing how each chunk of a part is compressed."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format import frames
from lightning_tap.format.dtypes import DType
from lightning_tap.store import Bytes

_POOR_RATIO = 1.3
_RETRY_EVERY = 32
_SPARSE = 0.2  # with fewer values than this that are not zero, no shuffle is smaller and faster
_SAMPLE_EVERY, _LEAST_SAMPLE = 1021, 32  # a prime, so that the sample is of all units


class ChunkEncoder:
    """Encodes the chunks of one part. Any thread may call it."""

    def __init__(
        self, dtype: DType, elements: int, compression: str, is_behind: Callable[[], bool]
    ) -> None:
        self._dtype = dtype
        self._size = elements * dtype.stored.itemsize
        self._compression = compression
        self._is_behind = is_behind
        self._ratio = 0.0

    def encode(self, number: int, raw: NDArray[np.uint8], is_full: bool) -> list[Bytes]:
        """Return the pieces of a chunk's file."""
        codec, dtype = self._codec(number, raw), self._dtype
        pieces = None
        if codec == "fast" and dtype.name == "bfloat16" and 2 * len(raw) == self._size:
            pieces = frames.encode_bfloat16(raw)
        if not pieces:
            if not is_full and codec == "none":
                codec = "fast"  # or a stream of a few bytes would take a whole chunk on disk
            content = dtype.widen(raw)
            if len(content) < self._size:
                content = np.pad(content, (0, self._size - len(content)))
            pieces = frames.encode(content, dtype.stored.itemsize, codec)
        if codec != "none" and is_full:
            self._ratio = self._size / sum(map(len, pieces))
        return pieces

    def _codec(self, number: int, raw: NDArray[np.uint8]) -> str:
        if self._compression != "auto":
            return self._compression
        if self._dtype.stored.kind == "f" and _is_mostly_zeros(raw, self._dtype.itemsize):
            return "sparse"  # a shuffle would scatter each value among the zeros
        poor = 0 < self._ratio < _POOR_RATIO and number % _RETRY_EVERY
        return "none" if poor and self._is_behind() else "fast"


def _is_mostly_zeros(raw: NDArray[np.uint8], itemsize: int) -> bool:
    sample = raw.view(f"u{itemsize}")[::_SAMPLE_EVERY]
    return len(sample) >= _LEAST_SAMPLE and bool(np.count_nonzero(sample) < _SPARSE * len(sample))
