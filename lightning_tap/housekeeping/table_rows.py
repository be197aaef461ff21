"""Some names and steps of a stored table, as rows for another."""

from collections.abc import Iterator, Sequence

import numpy as np

from lightning_tap.format.arrays import BadFileError
from lightning_tap.format.index import UNKNOWN
from lightning_tap.read.part import damage
from lightning_tap.read.records import is_among
from lightning_tap.read.table import StoredTable, TableColumn
from lightning_tap.write.table import Cells


def chosen_cells(
    table: StoredTable, columns: Sequence[TableColumn], last_step: int, steps: Sequence[int] | None
) -> Iterator[Cells]:
    """Yield the records at some steps, a block of rows at a time. Each file is read once."""
    try:
        yield from _cells(table, [column.column for column in columns], last_step, steps)
    except BadFileError as error:
        entry = table.entry
        raise damage(table.path, entry.first_step, entry.last_step, table.store, error) from None


def _cells(
    table: StoredTable, columns: list[int], last_step: int, steps: Sequence[int] | None
) -> Iterator[Cells]:
    layout, index = table.layout, table.index
    streams = [(each.name, each.layout) for each in table.contents.names]
    is_name = np.isin(np.arange(len(streams)), columns)
    is_row = index[:, 0] <= last_step
    if steps is not None:
        is_row &= is_among(index[:, 0], steps)
    name_blocks = sorted({column // layout.block_names for column in columns})
    for row_block in np.unique(np.flatnonzero(is_row) // layout.block_rows).tolist():
        found = []
        for name_block in name_blocks:
            if not (block := table.blocks.get(name_block, {}).get(row_block)):
                continue
            orders = table.read_block("order", block)
            rows, places = np.nonzero(orders != UNKNOWN)
            own_rows = rows + row_block * layout.block_rows
            own_columns = places + name_block * layout.block_names
            if (kept := is_row[own_rows] & is_name[own_columns]).any():
                at = rows[kept], places[kept]
                values = table.read_block("data", block)[at]
                found.append((own_rows[kept], own_columns[kept], orders[at], values))
        if found:
            old_rows, *rest = map(np.concatenate, zip(*found, strict=True))
            used, new_rows = np.unique(old_rows, return_inverse=True)
            yield Cells(index[used], streams, new_rows, *rest)
