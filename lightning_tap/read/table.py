"""Reading a table of statistics. Each of its names looks like a part of its own."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format import index
from lightning_tap.format.arrays import BadFileError
from lightning_tap.format.chunks import Grid
from lightning_tap.format.markers import PartEntry, TableEntry
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import PartInfo
from lightning_tap.format.tables import FILLS, INDEX_COLUMNS, Block, TableLayout
from lightning_tap.read.cache import SHARED_CACHE
from lightning_tap.read.part import LoadedOnce, StoredPart, read_list
from lightning_tap.read.rewritten import read_box
from lightning_tap.read.selection import Ints
from lightning_tap.store import Store


class _CachedChunk:
    """What the cache knows a chunk by. It frees the chunk with this."""


class StoredTable:
    """A table, as far as its marker has committed it. A bad file raises a `BadFileError`.

    Decoded chunks are cached name by name. So a pass over the names reads each file once, and if
    the chunks of one block of names don't fit, the cache keeps the names that come next.
    """

    def __init__(
        self, store: Store, path: str, entry: PartEntry, contents: TableEntry, strict: bool
    ) -> None:
        self.store, self.path, self.entry, self.contents = store, path, entry, contents
        self.strict = strict
        self._cached: dict[tuple[str, Block], _CachedChunk] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTable, (self.store, self.path, self.entry, self.contents, self.strict)

    @LoadedOnce
    def layout(self) -> TableLayout:
        """The table's attributes."""
        return TableLayout.read(self.store, self.path, self.entry)

    @LoadedOnce
    def index(self) -> NDArray[np.int64]:
        """The step, call, repeat and position of each row."""
        path, entry = f"{self.path}/index", self.entry
        return read_list(
            self.store, path, entry.records, entry.index_digest, self.strict, INDEX_COLUMNS
        )

    @LoadedOnce
    def blocks(self) -> dict[int, dict[int, Block]]:
        """The blocks that have any record, by their block of names and then of rows."""
        path, entry, final = f"{self.path}/checksums", self.entry, []
        if entry.final_chunks:
            facts = entry.final_chunks, entry.checksums_digest, self.strict, Block._fields
            final = read_list(self.store, path, *facts).tolist()
        found: dict[int, dict[int, Block]] = {}
        for block in map(Block._make, [*final, *self.contents.tail]):
            found.setdefault(block.name_block, {})[block.row_block] = block
        return found

    def read_block(self, array: str, block: Block) -> NDArray[Any]:
        """Return a block of `order` or `data`, without the rows and names that are padding."""
        layout = self.layout
        first_row, first = (
            block.row_block * layout.block_rows,
            block.name_block * layout.block_names,
        )
        count = min(layout.block_names, len(self.contents.names) - first)
        if self.strict:
            file = self.store.get(layout.chunk_key(array, block.row_block, block.name_block))
            return layout.decode(array, block, file)[: block.rows, :count]
        shape = (block.rows, count, *layout.chunk_shape(array)[2:])
        return read_box(self.store, f"{self.path}/{array}", (first_row, first), shape)

    def cells(self, array: str, column: int, rows: Ints) -> NDArray[Any]:
        """Return one name's cells of `order` or `data`, in some rising rows.

        The `elements` of an error in `data` are the rows that its file holds.
        """
        layout = self.layout
        name_block, place = divmod(column, layout.block_names)
        out = np.full((len(rows), *layout.chunk_shape(array)[2:]), FILLS[array])
        row_blocks, starts = np.unique(rows // layout.block_rows, return_index=True)
        blocks = self.blocks.get(name_block, {})

        def fill(block: Block, targets: slice, values: NDArray[Any]) -> None:
            own = rows[targets] - block.row_block * layout.block_rows
            own = own[own < block.rows]
            out[targets][: len(own)] = values.reshape(block.rows, *out.shape[1:])[own]

        def load(block: Block, targets: slice, key: object, start: int, stop: int) -> None:
            try:
                values = self.read_block(array, block).swapaxes(0, 1).flatten()
            except BadFileError as error:
                first = block.row_block * layout.block_rows
                error.elements = (first, first + block.rows) if array == "data" else None
                raise
            fill(block, targets, values[start:stop])
            SHARED_CACHE.put(key, 0, values, start, stop, stop - start)

        missing, ends = [], [*starts.tolist(), len(rows)]
        for number, targets in zip(row_blocks.tolist(), map(slice, ends, ends[1:]), strict=True):
            if block := blocks.get(number):
                key = self._cached.setdefault((array, block), _CachedChunk())
                size = block.rows * math.prod(out.shape[1:])
                span = place * size, (place + 1) * size
                if (values := SHARED_CACHE.get(key, 0, *span, size)) is None:
                    missing.append((block, targets, key, *span))
                else:
                    fill(block, targets, values)
        self.store.map(lambda each: load(*each), missing)
        return out

    def columns(self, streams: dict[int, StreamName], last_step: int) -> "list[TableColumn]":
        """Return the parts for some of its names, which share out the size of its files."""
        names = self.contents.names
        bytes_each = self.entry.recorded_bytes // sum(each.records for each in names)
        stored_each = self.entry.stored_bytes / max(1, sum(names[n].records for n in streams))
        parts = []
        for column, stream in streams.items():
            _, _, records, first_step, own_last_step = names[column]
            entry = self.entry._replace(
                records=records,
                first_step=first_step,
                last_step=own_last_step,
                recorded_bytes=records * bytes_each,
                stored_bytes=int(records * stored_each),
            )
            parts.append(TableColumn(self, column, stream, entry, last_step))
        return parts


@dataclass(frozen=True)
class _ColumnData:
    """The records of one name, as an array that has no rows for the steps that the name skips."""

    table: StoredTable
    column: int
    rows: Ints
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), len(self.table.layout.fields)

    @property
    def grid(self) -> Grid:
        return Grid(self.shape[1:], (self.table.layout.block_rows, *self.shape[1:]))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        width = self.shape[1]
        first, skipped = divmod(start, width)
        try:
            cells = self.table.cells("data", self.column, self.rows[first : -(-stop // width)])
        except BadFileError as error:
            if error.elements:
                low, high = self.rows.searchsorted(error.elements).tolist()
                error.elements = low * width, high * width
            raise
        return cells.reshape(-1)[skipped : skipped + stop - start]

    def read_chunk(self, number: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        grid = self.grid
        values = self.read(number * grid.chunk_size, (number + 1) * grid.chunk_size)
        out = np.zeros(grid.chunk_size, self.dtype) if out is None else out
        out[: len(values)] = values
        return out


class TableColumn(StoredPart):
    """The records of one name in a table. Its `path` is the table's."""

    def __init__(
        self, table: StoredTable, column: int, stream: StreamName, entry: PartEntry, last_step: int
    ) -> None:
        super().__init__(table.store, stream, table.path, entry, last_step, table.strict)
        self.table, self.column = table, column

    def __reduce__(self) -> tuple[Any, ...]:
        return TableColumn, (self.table, self.column, self.stream, self.entry, self.last_step)

    @LoadedOnce
    def info(self) -> PartInfo:
        """What the attributes of a part of its own would be."""
        with self.naming_damage():
            return self.table.layout.part_info(self.table.contents.names[self.column].layout)

    @LoadedOnce
    def _orders(self) -> tuple[Ints, NDArray[np.int32]]:
        """The table's rows in which this name has a record, and those records' orders."""
        with self.naming_damage():
            orders = self.table.cells("order", self.column, np.arange(self.table.entry.records))
            rows = np.flatnonzero(orders != index.UNKNOWN)
            if len(rows) != self.entry.records:
                raise BadFileError(f"{self.path}/order", "is not what was committed")
        return rows, orders[rows]

    @LoadedOnce
    def data(self) -> Any:
        """The name's rows."""
        return _ColumnData(self.table, self.column, self._orders[0])

    @LoadedOnce
    def checked_data(self) -> Any:
        """The same, since every block is checked as it is read."""
        return self.data

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return a range of the data's elements, with no threads: most are in the cache."""
        data: _ColumnData = self.data
        with self.naming_damage():
            return data.read(start, stop)

    @LoadedOnce
    def committed(self) -> NDArray[np.int64]:
        """The index that a part of its own would have."""
        rows, orders = self._orders
        with self.naming_damage():
            shared = self.table.index[rows]
        starts = np.arange(len(rows))
        return np.column_stack([shared[:, :3], starts, starts + 1, orders, shared[:, 3:]])


def by_table(
    parts: Iterable[StoredPart],
) -> tuple[list[StoredPart], dict[StoredTable, list[TableColumn]]]:
    """Split parts into those that have files of their own, and the columns of each table."""
    own, tables = [], dict[StoredTable, list[TableColumn]]()
    for part in parts:
        if isinstance(part, TableColumn):
            tables.setdefault(part.table, []).append(part)
        else:
            own.append(part)
    return own, tables
