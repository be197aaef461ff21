"""Blosc frames for dense floats, in which only the sign and the exponent are compressed.

Byte plane k holds byte k of every value. The low planes of a float are noise, and searching them
for matches is what makes general compressors slow. Here they are stored as they are, and the top
plane is Huffman-coded. The result is an ordinary frame: one block, byte shuffle, a stream for each
plane, and zstd. Blosc takes a stream that is as long as its plane to be stored.
"""

import struct
import sys
import threading
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format import frames
from lightning_tap.format.dtypes import DType, float8_bits

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_FLAGS = 0x81  # zstd's number, and byte shuffle
_LENGTH = struct.Struct("<I")
_SHORTEST_PLANE = 128  # Blosc doesn't split a shorter block into planes
_NAN_TOP_BYTE = 0x7F
# zstd has no switch for its match search, but a stride of a whole block turns it off. A stride also
# turns off Huffman coding, unless ZSTD_c_literalCompressionMode, which has no name here, is set.
_LITERAL_COMPRESSION_MODE = 1002
_HUFFMAN_ONLY: dict[int, int] = {
    zstd.CompressionParameter.strategy: zstd.Strategy.fast,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.target_length: 128 << 10,
    _LITERAL_COMPRESSION_MODE: 1,
}
_WAYS: dict[str, dict[int, int]] = {
    "huffman": _HUFFMAN_ONLY,
    # Huffman codes take at least a bit for each byte, so long runs need the match search.
    "matches": {zstd.CompressionParameter.compression_level: 1},
    "as it is": {**_HUFFMAN_ONLY, _LITERAL_COMPRESSION_MODE: 2},
}
_per_thread = threading.local()


def can_encode(dtype: DType, elements: int) -> bool:
    """Say whether a chunk of so many elements can be stored plane by plane."""
    return dtype.stored.kind == "f" and elements >= _SHORTEST_PLANE


class Planes:
    """A chunk's byte planes, laid out in a buffer where its frame will have them.

    The planes that widening would fill with zeros are never made: their streams are a constant.
    """

    def __init__(
        self, raw: NDArray[np.uint8], dtype: DType, elements: int, buffer: NDArray[np.uint8]
    ) -> None:
        self._buffer, self._elements = buffer, elements
        self._typesize = dtype.stored.itemsize
        count = len(raw) // dtype.itemsize
        if dtype.itemsize == 1:
            planes = self._lay_out(2)
            _split_float8(raw, dtype.name, planes[:, :count], first=2)
            if (planes[1, :count] == _NAN_TOP_BYTE).any():  # a NaN has its code in its lowest byte
                planes = self._lay_out(4)
                _split_float8(raw, dtype.name, planes[:, :count], first=0)
        else:
            planes = self._lay_out(dtype.itemsize)
            _split(raw, planes[:, :count])
        self._planes = planes
        self.own_planes = raw[None] if dtype.itemsize == 1 else planes[:, :count]
        """The planes of the tensor's own bytes, from the lowest. `finish` overwrites them."""

    def finish(self, coded: int) -> int:
        """Compress so many of the top planes, and return the length of the chunk in the buffer."""
        view, elements, count = self._buffer.data, self._elements, len(self._planes)
        used = self.own_planes.shape[1]
        has_much_padding = 256 * (elements - used) > elements
        end = self._start
        for number, plane in enumerate(self._planes):
            stream = None
            if (is_coded := number >= count - coded) or has_much_padding:
                way = "as it is" if not is_coded else "matches" if number < count - 2 else "huffman"
                # A zstd stream may have several frames, so the padding need not be looked at.
                stream = _compress(plane[:used], way) + _zeros(elements - used)
            if stream is None or len(stream) >= elements:
                plane[used:], length = 0, elements
                if end != self._start + number * (elements + _LENGTH.size):
                    view[end + _LENGTH.size : end + _LENGTH.size + length] = plane.data
            else:
                length = len(stream)
                view[end + _LENGTH.size : end + _LENGTH.size + length] = stream
            _LENGTH.pack_into(view, end, length)
            end += _LENGTH.size + length
        size = elements * self._typesize
        frames.HEADER.pack_into(view, 0, 2, 1, _FLAGS, self._typesize, size, size, end)
        return frames.append_checksum(view, end)

    def _lay_out(self, count: int) -> NDArray[np.uint8]:
        """Start the frame's one block, and return the memory for its top `count` planes."""
        first = frames.HEADER.size
        prefix = _LENGTH.pack(first + _LENGTH.size)
        if count < self._typesize:
            stream = _zeros(self._elements)
            prefix += (_LENGTH.pack(len(stream)) + stream) * (self._typesize - count)
        self._start = first + len(prefix)
        self._buffer.data[first : self._start] = prefix
        stride = self._elements + _LENGTH.size
        area = self._buffer[self._start : self._start + count * stride]
        return area.reshape(count, stride)[:, _LENGTH.size :]


def _split(raw: NDArray[np.uint8], planes: NDArray[np.uint8]) -> None:
    # NumPy vectorizes a cast that keeps the lowest byte, but not a strided copy. So plane k is the
    # cast of the values read k bytes late. The last value is left out, or that would overrun.
    size, count = planes.shape
    shifted = np.ndarray((size, count - 1), f"<u{size}", raw, strides=(1, size))
    np.copyto(planes[:, :-1], shifted, casting="unsafe")
    planes[:, -1] = raw[-size:]


def _split_float8(raw: NDArray[np.uint8], name: str, planes: NDArray[np.uint8], first: int) -> None:
    even = len(raw) & ~1
    pairs = raw[:even].view("<u2").astype(np.intp)  # two values for each look-up
    for byte, plane in enumerate(planes, first):
        table = _float8_pairs(name, byte)
        table.take(pairs, out=plane[:even].view("<u2"), mode="wrap")
        plane[-1] = table[raw[-1]] & 0xFF


@cache
def _float8_pairs(name: str, byte: int) -> NDArray[np.uint16]:
    """For each pair of float8 codes, one byte of each of the two values as float32."""
    single = float8_bits(name).view(np.uint8)[byte::4].astype("<u2")
    return (single[:, None] << 8 | single).reshape(-1)


@lru_cache(maxsize=256)
def _zeros(length: int) -> bytes:
    return _compress(np.zeros(length, np.uint8), "matches") if length else b""


def _compress(plane: NDArray[np.uint8], way: str) -> bytes:
    if not hasattr(_per_thread, "compressors"):
        _per_thread.compressors = {
            name: zstd.ZstdCompressor(options=o) for name, o in _WAYS.items()
        }
    stream: bytes = _per_thread.compressors[way].compress(
        plane.data, zstd.ZstdCompressor.FLUSH_FRAME
    )
    return stream
