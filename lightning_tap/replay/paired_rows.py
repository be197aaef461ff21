"""Paired streams as one table of rows, which is read in blocks."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.config import values
from lightning_tap.config.arguments import checked
from lightning_tap.errors import ConfigError, TapError, nearest
from lightning_tap.format.dtypes import DTYPES, DType
from lightning_tap.read.selection import Ints
from lightning_tap.read.stream import Stream, records_of
from lightning_tap.replay.columns import Column, ReadRows, column_of
from lightning_tap.replay.pairing import check_shapes, paired

COORDINATES = ("step", "rank", "call", "sample", "position")

RowBlock = dict[str, NDArray[np.uint8]]
"""Some rows of each column, as (rows, bytes in a row), in the original dtype."""

_BLOCK_BYTES = 2 << 20


class Table:
    """The rows of some streams, less those that `where` drops, as of the moment that it is made.

    A block is about one chunk of the widest stream. Rows come by (step, rank, call), or with
    `as_stored` in the order of that stream's files, so that no chunk belongs to two blocks. Small
    chunks share a block, of at most about `block_bytes`.
    """

    def __init__(
        self,
        streams: Mapping[str, Stream],
        where: Stream | None = None,
        row_axes: int = 1,
        per_sample: str | Collection[str] = (),
        coordinates: bool = False,
        as_stored: bool = False,
        block_bytes: int = _BLOCK_BYTES,
    ) -> None:
        row_axes = checked("row_axes", row_axes, values.Count)
        per_sample = [per_sample] if isinstance(per_sample, str) else list(per_sample)
        _check_names(list(streams), per_sample, coordinates)
        axes = [min(1, row_axes) if name in per_sample else row_axes for name in streams]
        sources = list(streams.values())
        if where is not None:
            sources.append(where)
        records = paired([records_of(stream) for stream in sources])
        columns = list(map(column_of, records, [*axes, row_axes]))
        lead = _lead(columns, row_axes)
        for column in columns:
            check_shapes(lead, column)
        if as_stored:
            order = np.lexsort([lead.records.table["start"], lead.records.owners])
            if (np.diff(order) < 0).any():
                columns = [column_of(column.records[order], column.axes) for column in columns]
                lead = _lead(columns, row_axes)

        self._lead, self._as_stored, self._coordinates = lead, as_stored, coordinates
        self._columns = dict(zip(streams, columns, strict=False))
        self._mask = None if where is None else columns[-1]
        if self._mask and self._mask.row_shape:
            raise ConfigError(
                f"where={self._mask.name!r} has the shape {tuple(self._mask.shapes[0].tolist())}, "
                f"which is more than one value a row: write row_axes={self._mask.shapes.shape[1]}"
            )
        self.row_specs: dict[str, tuple[DType, tuple[int, ...]]] = {
            name: (column.dtype, column.row_shape) for name, column in self._columns.items()
        }
        """Each column's dtype, and the shape of one row."""
        if coordinates:
            self.row_specs |= dict.fromkeys(COORDINATES, (DTYPES["int64"], ()))

        # Reading also computes some int64 indexes for each row.
        indexes_per_row = 3 + len(COORDINATES) if coordinates else 3
        row_bytes = sum(column.stored_row_bytes for column in columns) + 8 * indexes_per_row
        self._cuts = self._cut(max(1, min(block_bytes, _BLOCK_BYTES) // row_bytes))
        self.block_bytes = max(
            lead.chunk_bytes, int(np.diff(self._cuts).max(initial=0)) * row_bytes
        )
        """The size of the largest block, decoded."""
        self.counts = self._count()
        """The rows in each block."""

    def __len__(self) -> int:
        return int(self.counts.sum())

    def cache_wanted(self) -> int:
        """Return the cache size at which no chunk is decoded twice, in any order of blocks."""
        return sum(self._cache_needs().values())

    def reader(self, cache_bytes: int) -> Callable[[int], RowBlock]:
        """Return a thread-safe function that reads a block by its number."""
        needs, readers = self._cache_needs(), {}
        for index, column in enumerate(sorted(needs, key=needs.__getitem__)):
            share = min(needs[column], cache_bytes // (len(needs) - index))
            readers[column] = column.reader(share)
            cache_bytes -= share

        def read(block: int) -> RowBlock:
            start, stop = self._cuts[block : block + 2].tolist()
            kept = self._kept(readers[self._mask], start, stop) if self._mask else None
            kept = None if kept is None or kept.all() else kept
            found = {}
            for name, column in self._columns.items():
                rows = self._rows(column, readers[column], start, stop)
                rows = rows if kept is None else rows[kept]  # frees the chunk before narrowing
                found[name] = _as_bytes(rows, column.dtype)
            if self._coordinates:
                for name, numbers in self._coordinates_of(start, stop).items():
                    numbers = numbers if kept is None else numbers[kept]
                    found[name] = _as_bytes(numbers, DTYPES["int64"])
            return found

        return read

    def _cache_needs(self) -> dict[Column, int]:
        needs = {}
        for column in [self._lead, *self._columns.values(), *filter(None, [self._mask])]:
            parts = len(np.unique(column.records.owners))
            chunks = len(column.cuts()) if self._as_stored else 3 * parts
            needs[column] = chunks * column.chunk_bytes
        return {**needs, self._lead: 0} if self._as_stored else needs

    def _cut(self, enough: int) -> Ints:
        """Return the rows at which blocks of about `enough` start and end, dropped ones too."""
        total, cuts = int(self._lead.bounds[-1]), self._lead.cuts()
        if not len(cuts):
            cuts = np.arange(0, total, enough)
        elif not self._as_stored:  # where ranks take turns, each small record would be a block
            cuts = cuts[np.unique(cuts // max(1, enough // 2), return_index=True)[1]]
        return np.unique([0, *cuts.tolist(), total])

    def _count(self) -> Ints:
        if not self._mask:
            return np.diff(self._cuts)
        read = self._mask.reader(3 * len(self._mask.records.parts) * self._mask.chunk_bytes)
        spans = zip(self._cuts[:-1].tolist(), self._cuts[1:].tolist(), strict=True)
        return np.array([self._kept(read, *span).sum() for span in spans], np.int64)

    def _kept(self, read: ReadRows, start: int, stop: int) -> NDArray[np.bool_]:
        assert self._mask
        mask = self._rows(self._mask, read, start, stop)
        if not (valid := mask >= 0).all():  # an additive mask marks the rows to drop
            row = int(valid.argmin())
            index = self._locate(start, stop)[0][row]
            raise TapError(
                f"where={self._mask.name!r} holds {mask[row]} at {self._mask.records.where(index)}"
                ": give a mask that is 0 for the rows to drop, and positive for the rows to keep"
            )
        return mask > 0

    def _locate(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Return each row's record, and its number in that record."""
        rows = np.arange(start, stop)
        indexes = np.searchsorted(self._lead.bounds, rows, "right") - 1
        return indexes, rows - self._lead.bounds[indexes]

    def _rows(self, column: Column, read: ReadRows, start: int, stop: int) -> NDArray[Any]:
        if column.axes == self._lead.axes:
            return read(start, stop)
        indexes, within = self._locate(start, stop)
        repeats = self._lead.shapes[indexes, column.axes : self._lead.axes].prod(axis=1)
        own = column.bounds[indexes] + within // repeats
        return read(int(own[0]), int(own[-1]) + 1)[own - own[0]]

    def _coordinates_of(self, start: int, stop: int) -> dict[str, Ints]:
        lead, (indexes, within) = self._lead, self._locate(start, stop)
        sample, position = np.divmod(within, lead.shapes[indexes, 1 : lead.axes].prod(axis=1))
        of_record = {name: lead.records.table[name][indexes] for name in COORDINATES[:3]}
        return {**of_record, "sample": sample, "position": position}


def _check_names(names: list[str], per_sample: list[str], coordinates: bool) -> None:
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ConfigError("give each column a name as text, as in {'x': 'train/output/blocks.3'}")
    for name in per_sample:
        if name not in names:
            raise ConfigError(
                f"per_sample={name!r} is not a column: write one of {nearest(name, names)}"
            )
    if coordinates and (taken := [name for name in names if name in COORDINATES]):
        raise ConfigError(f"coordinates=True adds a column {taken[0]!r}: rename yours")


def _lead(columns: list[Column], row_axes: int) -> Column:
    """Return the widest of the columns that have a row of their own for each row of the table."""
    lead = max(columns, key=lambda column: (column.axes, column.stored_row_bytes))
    if lead.axes < row_axes:
        raise ConfigError(
            f"row_axes={row_axes}, but no column has that many axes: write row_axes={lead.axes}"
        )
    return lead


def _as_bytes(rows: NDArray[Any], dtype: DType) -> NDArray[np.uint8]:
    flat = np.ascontiguousarray(rows).reshape(-1)
    width = int(np.prod(rows.shape[1:])) * dtype.itemsize
    if flat.size and dtype.itemsize != dtype.stored.itemsize:
        import torch

        flat = dtype.to_tensor(flat).view(torch.uint8).numpy()
    return flat.view(np.uint8).reshape(len(rows), width)
