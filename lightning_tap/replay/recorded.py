"""Rows straight from Zarr.

The blocks of the table are laid end to end, in random order for a shuffle, and each rank takes a
contiguous slice. So each chunk is decoded once, by one rank, unless a slice ends inside it.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap.errors import ConfigError
from lightning_tap.read.rows import bounds_of
from lightning_tap.read.selection import Ints
from lightning_tap.read.threads import prefetch_map
from lightning_tap.replay.order import Permutation
from lightning_tap.replay.paired_rows import RowBlock, Table
from lightning_tap.replay.shuffle import RowQueue, ShuffleBuffer, SlotSchedule
from lightning_tap.replay.sources import Epoch, Fill, RowSource

_COPIES = 3  # of a block being decoded: the file, its content, and the rows that are kept
_MOST_PREFETCHED = 8
_BATCHES = 4  # two ahead, one in use, and the one before, which the loop drops only afterwards
_MAX_OVERHEAD = 1 << 20  # a quarter for slot numbers, the rest for tables, threads and futures


class StreamSource(RowSource):
    """Reads rows from streams, and divides `memory` between decoding, the cache and the pool.

    The order depends on the pool's size, so that size must not depend on the number of threads.
    """

    is_sequential = True

    def __init__(self, table: Table, memory: int, batch_size: int, shuffle: bool) -> None:
        self._table = table
        self.rows = len(table)
        self.row_specs = {
            k: (getattr(torch, d.name), shape) for k, (d, shape) in table.row_specs.items()
        }
        self._widths = {
            k: d.itemsize * math.prod(shape) for k, (d, shape) in table.row_specs.items()
        }
        row_bytes, block = max(1, sum(self._widths.values())), max(1, table.block_bytes)
        self._prefetch_blocks = min(_MOST_PREFETCHED, max(1, memory // (8 * _COPIES * block)))
        decoding = (self._prefetch_blocks * _COPIES + 1) * block
        self._overhead = min(_MAX_OVERHEAD, memory // 8)
        free = (
            memory - decoding - self._overhead - min(_BATCHES * batch_size * row_bytes, memory // 4)
        )
        spare = min(memory // 8, free // 2) if shuffle else free
        self._cache = max(0, min(table.cache_wanted(), spare))
        if shuffle:
            self.pool_rows = min(self.rows, (free - self._cache) // row_bytes)
            if self.pool_rows < min(1, self.rows):
                raise ConfigError(
                    f"memory={memory} bytes leaves no room to shuffle chunks of {block} bytes: "
                    f"write at least '{-(-8 * block >> 20)}MiB'"
                )

    @contextmanager
    def open(self, epoch: Epoch) -> Iterator[Fill]:
        share = epoch.share
        blocks = np.arange(len(self._table.counts))
        if epoch.seeds:
            blocks = Permutation(len(blocks), *epoch.seeds).take(0, len(blocks))
        slots = epoch.seeds and SlotSchedule(share.rows, self.pool_rows, (*epoch.seeds, share.rank))
        start = slots.first_needed(epoch.start) if slots else epoch.start
        pieces = self._pieces(blocks, share.first + start, share.first + share.rows, epoch.threads)
        with closing(pieces):
            arrivals = RowQueue(pieces, epoch.cancelled)
            take = arrivals.take
            if slots:
                take = ShuffleBuffer(slots, self._widths, arrivals, start, self._overhead // 4).take

            def fill(start: int, stop: int, out: dict[Any, Tensor]) -> None:
                take(start, stop, {name: _as_bytes(tensor) for name, tensor in out.items()})

            yield fill

    def _pieces(
        self, blocks: Ints, start: int, stop: int, threads: int
    ) -> Generator[RowBlock, None, None]:
        """Yield a range of the rows of these blocks, laid end to end."""
        bounds = bounds_of(self._table.counts[blocks])
        lows, highs = np.clip(bounds[:-1], start, stop), np.clip(bounds[1:], start, stop)
        read = self._table.reader(self._cache)

        def piece(index: int) -> RowBlock:
            rows = slice(lows[index] - bounds[index], highs[index] - bounds[index])
            return {name: column[rows] for name, column in read(blocks[index]).items()}

        return prefetch_map(
            piece, map(int, np.flatnonzero(lows < highs)), self._prefetch_blocks, threads
        )


def _as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.view(-1).view(torch.uint8).numpy().reshape(len(tensor), -1)
