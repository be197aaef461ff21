"""Shards: files that hold many chunks, behind an index. This is Zarr's `sharding_indexed` codec."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.format.chunks import Grid

REQUIREMENT = "sharding_indexed"
"""The word in a part's `requires` if its data is in shards."""

MAX_CHUNKS = 255
"""With so many chunks the index takes 4,084 bytes, so that one page of the file holds it."""

_ABSENT = 2**64 - 1


class Extent(NamedTuple):
    """Where a chunk lies in its shard, in bytes."""

    offset: int
    length: int


@dataclass(frozen=True)
class ShardGrid:
    """Which chunks share a file. `counts` is the size of a shard along each axis, in chunks."""

    grid: Grid
    counts: tuple[int, ...]

    @classmethod
    def in_order(cls, grid: Grid) -> "ShardGrid":
        """Fill one shard after another, which makes the fewest files."""
        counts, slots_left = [], MAX_CHUNKS
        for count in reversed(grid.chunks_in_row):
            pieces = -(-count // slots_left)
            counts.append(-(-count // pieces))
            slots_left = slots_left // count if pieces == 1 else 1
        return cls(grid, (slots_left, *reversed(counts)))

    @classmethod
    def by_slab(cls, grid: Grid) -> "ShardGrid":
        """Keep the same chunk of successive rows in one shard, where equal ones can share bytes."""
        return cls(grid, (MAX_CHUNKS, *[1] * len(grid.row_shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of a shard along each axis, in elements."""
        return tuple(a * b for a, b in zip(self.counts, self.grid.chunk_shape, strict=True))

    @cached_property
    def slots(self) -> int:
        """How many chunks a shard can hold."""
        return math.prod(self.counts)

    @property
    def index_bytes(self) -> int:
        """The size of the index, with which a shard starts."""
        return 16 * self.slots + 4

    def locate(self, number: int) -> tuple[str, int]:
        """Return the name of a chunk's shard, and the chunk's slot in that shard's index."""
        key, slot = "c", 0
        for coordinate, count in zip(self.grid.coordinates(number), self.counts, strict=True):
            key += f".{coordinate // count}"
            slot = slot * count + coordinate % count
        return key, slot

    def empty_index(self) -> NDArray[np.uint64]:
        """Return the offset and the length for each slot of a shard that has no chunk yet."""
        return np.full((self.slots, 2), _ABSENT, "<u8")

    def pack_index(self, index: NDArray[np.uint64]) -> bytes:
        """Return the bytes with which a shard starts."""
        content = index.tobytes()
        return content + crc32c(content).to_bytes(4, "little")

    def unpack_index(self, raw: bytes) -> dict[int, Extent]:
        """Return the chunks of a shard by slot. Raises ValueError if its index is torn."""
        if len(raw) != self.index_bytes or crc32c(raw[:-4]).to_bytes(4, "little") != raw[-4:]:
            raise ValueError("has a damaged index")
        rows = np.frombuffer(raw[:-4], "<u8").reshape(-1, 2).tolist()
        return {slot: Extent(*row) for slot, row in enumerate(rows) if row[0] != _ABSENT}
