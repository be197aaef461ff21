"""The files of one table of statistics that is being written.

No block stays in memory between commits, or thousands of streams would hold hundreds of MB. A
commit reads an unfinished block back, adds rows to it, and replaces it atomically. The rows that
were committed before never change, so a reader with an older marker finds what it expects.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.errors import TapError
from lightning_tap.format import frames
from lightning_tap.format.arrays import BadFileError
from lightning_tap.format.markers import NameEntry, PartEntry, TableEntry
from lightning_tap.format.names import natural_order
from lightning_tap.format.tables import INDEX_COLUMNS, Block, TableLayout
from lightning_tap.read.chunk_reads import groups
from lightning_tap.write.part_files import GrowingList, WriteContext

_FEWEST_NAMES, _MOST_NAMES = 32, 256  # in a block
_FEWEST_ROWS, _MOST_ROWS = 8, 1024


def block_shape(names: int, fields: int, max_chunk_bytes: int) -> tuple[int, int]:
    """Choose the rows and the names of a block, for a table that starts with so many names."""
    blocks = -(-names // _MOST_NAMES)
    width = max(_FEWEST_NAMES, -(-names // blocks))
    return min(_MOST_ROWS, max(_FEWEST_ROWS, max_chunk_bytes // (width * fields * 4))), width


class Cells(NamedTuple):
    """New rows of a table, and their records in any order."""

    positions: NDArray[np.int64]
    """The `INDEX_COLUMNS` of each new row."""
    streams: Sequence[tuple[str, str]]
    """The names and the layouts that `columns` refers to."""
    rows: NDArray[np.integer]
    columns: NDArray[np.integer]
    orders: NDArray[np.integer]
    values: NDArray[np.float32]


class TableFiles:
    """One thread at a time appends rows to a table, and commits them."""

    def __init__(self, context: WriteContext, layout: TableLayout) -> None:
        self.path, self._layout = layout.path, layout
        self._context, self._storage = context, context.storage
        self._names: list[NameEntry] = []
        self._columns: dict[tuple[str, str], int] = {}
        self._steps = GrowingList(self._storage, f"{self.path}/step", 0)
        self._index = GrowingList(self._storage, f"{self.path}/index", len(INDEX_COLUMNS))
        self._final = GrowingList(self._storage, f"{self.path}/checksums", len(Block._fields))
        self._tail: dict[tuple[int, int], Block] = {}
        """The blocks in the last block of rows, unless that is full."""
        self._file_bytes = 0
        self._described: dict[str, int] = {}
        """The hash of each file of metadata or labels, as it was last written."""

    @property
    def contents(self) -> TableEntry:
        """What a marker says about the table beside its entry."""
        return TableEntry(self._names.copy(), list(self._tail.values()))

    def append(self, cells: Cells) -> None:
        """Write rows behind the last."""
        layout = self._layout
        columns = self._place_names(cells)[cells.columns]
        row_blocks, rows = np.divmod(cells.rows + self._index.rows, layout.block_rows)
        name_blocks, places = np.divmod(columns, layout.block_names)
        for own in groups(row_blocks * len(self._names) + name_blocks):
            contents = {"order": cells.orders[own], "data": cells.values[own]}
            place = int(row_blocks[own[0]]), int(name_blocks[own[0]])
            self._tail[place] = self._write_block(place, rows[own], places[own], contents)
        self._steps.append(cells.positions[:, 0])
        self._index.append(cells.positions)
        full = self._index.rows // layout.block_rows
        if final := [self._tail.pop(place) for place in sorted(self._tail) if place[0] < full]:
            self._final.append(np.array(final, np.int64))
        with self._context.lock:
            self._context.bytes_encoded += cells.values.nbytes

    def commit(self, cells: Cells | None) -> PartEntry:
        """Append any further rows, and bring the metadata up to date."""
        if cells:
            self.append(cells)
        names = self._names
        entry = PartEntry(
            records=self._index.rows,
            first_step=min(each.first_step for each in names),
            last_step=max(each.last_step for each in names),
            recorded_bytes=sum(each.records for each in names) * len(self._layout.fields) * 4,
            stored_bytes=self._file_bytes,
            metadata_digest=self._layout.digest(),
            index_digest=self._index.digest,
            final_chunks=self._final.rows,
            checksums_digest=self._final.digest,
            tail_bytes=0,
            tail_digest=0,
        )
        for key, content in self._layout.descriptions(entry, self.contents).items():
            if self._described.get(key) != (digest := hash(content)):
                self._storage.put(key, content)
                self._described[key] = digest
        return entry

    def after_commit(self) -> None:
        """Do nothing, since a table keeps no older version of a chunk."""

    def _place_names(self, cells: Cells) -> NDArray[np.intp]:
        """Count the cells under their names, and return the table's column for each stream."""
        steps, count = cells.positions[cells.rows, 0], len(cells.streams)
        firsts, lasts = np.full(count, steps.max()), np.full(count, steps.min())
        np.minimum.at(firsts, cells.columns, steps)
        np.maximum.at(lasts, cells.columns, steps)
        records = np.bincount(cells.columns, minlength=count)
        found = {cells.streams[number]: number for number in np.flatnonzero(records).tolist()}
        # In the order of `run.streams`, so that a pass over those goes through the blocks in turn.
        for stream in sorted(found.keys() - self._columns.keys(), key=_natural_order):
            self._columns[stream] = len(self._names)
            self._names.append(NameEntry(*stream, 0, int(firsts[found[stream]]), 0))
        columns = np.zeros(count, np.intp)
        for stream, number in found.items():
            columns[number] = column = self._columns[stream]
            old = self._names[column]
            total = old.records + int(records[number])
            self._names[column] = NameEntry(*stream, total, old.first_step, int(lasts[number]))
        return columns

    def _write_block(
        self,
        place: tuple[int, int],
        rows: NDArray[np.integer],
        columns: NDArray[np.integer],
        contents: dict[str, NDArray[Any]],
    ) -> Block:
        storage, layout, older = self._storage, self._layout, self._tail.get(place)
        row_count, digests = int(rows.max()) + 1, {}
        for array, values in contents.items():
            key = layout.chunk_key(array, *place)
            old_file = storage.get(key) if older else None
            try:
                chunk = (
                    layout.decode(array, older, old_file) if older else layout.empty_chunk(array)
                )
            except BadFileError as error:
                raise TapError(f"{error}, though it was written a moment ago") from None
            chunk[rows, columns] = values
            digests[array] = crc32c(chunk[:row_count].data)
            file = b"".join(frames.encode(chunk.reshape(-1).view(np.uint8), 4, "small"))
            storage.put(key, file)
            self._file_bytes += (growth := len(file) - len(old_file or b""))
            with self._context.lock:
                self._context.bytes_written += growth
        return Block(*place, row_count, **digests)


def _natural_order(stream: tuple[str, str]) -> tuple[list[str | int], str]:
    return natural_order(stream[0]), stream[1]
