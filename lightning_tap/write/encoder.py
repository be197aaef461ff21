"""Choosing how each chunk of a part is compressed."""

import numpy as np
from numcodecs import lz4
from numpy.typing import NDArray

from lightning_tap.format import frames, planes
from lightning_tap.format.dtypes import DType
from lightning_tap.store import Bytes

_SPARSE = 0.2  # with fewer values than this that are not zero, no shuffle is smaller and faster
_SAMPLE_EVERY, _LEAST_SAMPLE = 1021, 32  # a prime, so that the sample is of all units
_NOISE, _CONSTANT = 0.97, 0.05  # what LZ4 leaves of a byte plane
_COMPARE_EVERY, _DRIFT = 128, 0.03
_UNBEATABLE = 0.1  # no entropy coding makes less of a chunk than this, without finding matches


class ChunkEncoder:
    """Encodes the chunks of one part. Several threads may use it at once.

    Floats have two codecs. Coding only the exponents is best for dense values, and LZ is best for
    zeros and repeats. The two are compared on a part's first chunk, now and then after that, and
    whenever a quick probe finds that the data has changed. In between, the winner is used.
    """

    def __init__(self, dtype: DType, elements: int, compression: str, may_repeat: bool) -> None:
        """`may_repeat` says that a chunk holds many records, which may well be equal."""
        self.buffer_bytes = frames.bound(elements * dtype.stored.itemsize)
        self._dtype, self._elements, self._compression = dtype, elements, compression
        self._lz_codec = "small" if may_repeat or compression == "small" else "fast"
        self._has_planes = planes.can_encode(dtype, elements)
        # float64 has exponent bits in two planes, and float8 has no noise at all.
        self._exponent_planes = {1: 4, 8: 2}.get(dtype.itemsize, 1)
        self._lz_wins, self._last_probe, self._until_comparison = False, 0.0, 0

    def encode(
        self, raw: NDArray[np.uint8], buffer: NDArray[np.uint8], is_full: bool, save_cpu: bool
    ) -> int:
        """Put a chunk at the start of a buffer of `buffer_bytes`, and return its length.

        With `save_cpu`, `auto` leaves dense values uncompressed.
        """
        dtype, compression = self._dtype, self._compression
        # A chunk that is not full is compressed, or a few bytes would take a whole chunk on disk.
        if compression == "none" and is_full:
            if self._has_planes and dtype.itemsize < dtype.stored.itemsize:
                return planes.Planes(raw, dtype, self._elements, buffer).finish(coded=0)
            return _fill(buffer, self._lz(raw, "none"))
        if not self._has_planes:
            return _fill(buffer, self._lz(raw, self._lz_codec))
        if compression == "auto" and _is_mostly_zeros(raw, dtype.itemsize):
            return _fill(buffer, self._lz(raw, "sparse"))

        split = planes.Planes(raw, dtype, self._elements, buffer)
        constant_planes, ratio = _probe(split.own_planes)
        probe = 2 * constant_planes + ratio  # one number that tells all cases apart
        coded = dtype.stored.itemsize if constant_planes else self._exponent_planes
        is_dense = not constant_planes and ratio > _NOISE
        if is_dense and not is_full and self._lz_codec == "fast":  # LZ would go through the padding
            return split.finish(coded)
        self._until_comparison -= 1
        has_changed = abs(probe - self._last_probe) > _DRIFT
        if self._until_comparison < 0 or has_changed or compression == "small":
            pieces = self._lz(raw, self._lz_codec)
            lz_length = sum(map(len, pieces))
            is_unbeatable = is_full and lz_length < _UNBEATABLE * len(raw) / dtype.itemsize
            length = lz_length if is_unbeatable else split.finish(coded)
            self._lz_wins, self._last_probe = lz_length <= length, probe
            self._until_comparison = _COMPARE_EVERY
            return _fill(buffer, pieces) if lz_length <= length else length
        if self._lz_wins:
            return _fill(buffer, self._lz(raw, self._lz_codec))
        if save_cpu and compression == "auto" and is_dense and dtype.itemsize > 1:
            coded = 0
        return split.finish(coded)

    def _lz(self, raw: NDArray[np.uint8], codec: str) -> list[Bytes]:
        dtype = self._dtype
        size = self._elements * dtype.stored.itemsize
        can_stay_narrow = codec == "fast" and dtype.name == "bfloat16" and 2 * len(raw) == size
        if can_stay_narrow and (pieces := frames.encode_bfloat16(raw)):
            return pieces
        content = dtype.widen(raw)
        if len(content) < size:
            padded = np.zeros(size, np.uint8)
            padded[: len(content)] = content
            content = padded
        return frames.encode(content, dtype.stored.itemsize, codec)


def _probe(byte_planes: NDArray[np.uint8]) -> tuple[int, float]:
    """Count the low planes that are all but constant, and return what LZ4 leaves of the next.

    That one is noise, which LZ4 skips through quickly, unless values repeat or are zero.
    """
    for number, plane in enumerate(byte_planes):
        if (ratio := len(lz4.compress(plane, 5)) / len(plane)) > _CONSTANT:
            return number, ratio
    return len(byte_planes), 0.0


def _fill(buffer: NDArray[np.uint8], pieces: list[Bytes]) -> int:
    end = 0
    for piece in pieces:
        buffer[end : end + len(piece)] = np.frombuffer(piece, np.uint8)  # without the GIL
        end += len(piece)
    return end


def _is_mostly_zeros(raw: NDArray[np.uint8], itemsize: int) -> bool:
    sample = raw.view(f"u{itemsize}")[::_SAMPLE_EVERY]
    return len(sample) >= _LEAST_SAMPLE and bool(np.count_nonzero(sample) < _SPARSE * len(sample))
