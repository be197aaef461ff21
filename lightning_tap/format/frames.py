"""How a chunk is encoded: a Blosc frame, and last its crc32c."""

import struct
from functools import lru_cache
from itertools import pairwise

import numpy as np
from crc32c import crc32c
from numcodecs import blosc
from numpy.typing import NDArray

from lightning_tap.store import Bytes

_CODECS = {
    "fast": (b"lz4", 5, blosc.BITSHUFFLE, 0),
    "sparse": (b"lz4", 9, blosc.NOSHUFFLE, 0),
    "unfinished": (b"lz4", 1, blosc.SHUFFLE, 0),  # for integers that each commit writes again
    "small": (b"zstd", 1, blosc.SHUFFLE, 1 << 20),
}
HEADER = struct.Struct("<BBBBIII")
_STORED_FLAGS = 0x22  # lz4's number, and the bit for "the data follows as it is"
_SPLIT_FLAGS = 0x24  # lz4's number, and bit shuffle; each block has a stream for each byte
_LENGTH = struct.Struct("<I")
_SHORTEST_BLOCK, _LONGEST_BLOCK = 32 << 10, 128 << 10  # in elements


def bound(size: int) -> int:
    """Return the most bytes that any encoding of a chunk of this size can take."""
    return size + size // 64 + 256


def encode(content: NDArray[np.uint8], itemsize: int, codec: str) -> list[Bytes]:
    """Return the pieces of a chunk's file."""
    if codec != "none":
        return _with_checksum([blosc.compress(content, *_CODECS[codec], typesize=itemsize)])
    size = len(content)  # a frame that only stores needs no copy of the content
    header = HEADER.pack(2, 1, _STORED_FLAGS, itemsize, size, size, size + HEADER.size)
    return _with_checksum([header, content.data])


def encode_bfloat16(raw: NDArray[np.uint8]) -> list[Bytes] | None:
    """As `encode` with "fast" of the widened values, at half the cost; None if that can't be done.

    A block of shuffled float32 is four streams, one for each byte of a value. Here the first two
    are zeros, and the others are just the two that the same block of bfloat16 has.
    """
    count = len(raw) // 2
    # A last block that is shorter than the others would be a single stream.
    numbers = range(-(-count // _LONGEST_BLOCK), count // _SHORTEST_BLOCK + 1)
    length = next((count // n for n in numbers if count % (8 * n) == 0), 0)
    if not (length and (blocks := _blocks(raw, length)) and (zeros := _zeros(length))):
        return None
    starts = [HEADER.size + _LENGTH.size * len(blocks)]
    for block in blocks:
        starts.append(starts[-1] + len(zeros) + len(block))
    header = HEADER.pack(2, 1, _SPLIT_FLAGS, 4, 4 * count, 4 * length, starts.pop())
    table = b"".join(map(_LENGTH.pack, starts))
    return _with_checksum([header + table, *(piece for b in blocks for piece in (zeros, b))])


def _blocks(raw: NDArray[np.uint8], length: int) -> list[memoryview]:
    """Compress values of two bytes in blocks of so many; none if Blosc has chosen another way."""
    frame = memoryview(blosc.compress(raw, *_CODECS["fast"][:3], length, typesize=2))
    _, _, flags, _, _, block_size, _ = HEADER.unpack_from(frame)
    if (flags, block_size) != (_SPLIT_FLAGS, 2 * length):
        return []
    starts = struct.unpack_from(f"<{len(raw) // block_size}I", frame, HEADER.size)
    # Blosc's own threads lay blocks down in any order.
    stops = dict(pairwise([*sorted(starts), len(frame)]))
    return [frame[start : stops[start]] for start in starts]


@lru_cache(maxsize=256)
def _zeros(length: int) -> bytes:
    return b"".join(_blocks(np.zeros(2 * length, np.uint8), length))


def append_checksum(buffer: memoryview, length: int) -> int:
    """Put the checksum after the frame with which a buffer starts, and return the new length."""
    _LENGTH.pack_into(buffer, length, crc32c(buffer[:length]))
    return length + _LENGTH.size


def _with_checksum(pieces: list[Bytes]) -> list[Bytes]:
    checksum = 0
    for piece in pieces:
        checksum = crc32c(piece, checksum)
    return [*pieces, checksum.to_bytes(4, "little")]


def decode(file: Bytes, size: int, out: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
    """Return the `size` bytes that a chunk holds. A ValueError says what is wrong with it."""
    frame = memoryview(file)[:-4]
    if len(frame) < HEADER.size or crc32c(frame) != checksum_of(file):
        raise ValueError("fails its checksum")
    *_, content_size, _, frame_size = HEADER.unpack_from(frame)
    if (content_size, frame_size) != (size, len(frame)):
        raise ValueError("has another size than its array's metadata says")
    content = np.empty(size, np.uint8) if out is None else out
    try:
        blosc.decompress(frame, content)
    except RuntimeError:
        raise ValueError("is not a Blosc frame") from None
    return content


def checksum_of(file_end: Bytes) -> int:
    """Return the checksum with which a chunk's file ends."""
    return int.from_bytes(file_end[-4:], "little")
