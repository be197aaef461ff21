"""Checking every file of a run against its markers."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from crc32c import crc32c

from lightning_tap.errors import TapError
from lightning_tap.format import index, nodes
from lightning_tap.format.arrays import ArrayFiles, BadFileError, read_document
from lightning_tap.format.names import OWN
from lightning_tap.format.tables import FILLS, Block
from lightning_tap.read.part import StoredPart, damage, read_list
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader
from lightning_tap.read.table import StoredTable, TableColumn, by_table
from lightning_tap.read.threads import parallel_map

_CHUNKS_AT_ONCE = 32
_MOST_NAMED = 3


def chunk_count(reader: RunReader) -> int:
    """Count a run's committed chunks of data."""
    parts, tables = by_table(reader.view.all_parts())
    blocks = (table.entry.final_chunks + len(table.contents.tail) for table in tables)
    return sum(map(_chunks_in, parts)) + sum(blocks)


def problems(reader: RunReader, advance: Advance) -> Iterator[str]:
    """Yield a message for each bad file. `advance` gets the progress, in stored bytes."""
    markers = [marker for ranks in reader.view.markers for marker in ranks]
    open_paths = {path for marker in markers if marker.state == "open" for path in marker.parts}
    all_parts, checked = reader.view.all_parts(), set[str]()
    for part in all_parts:
        segments = part.path.split("/")
        groups = {OWN, *("/".join(segments[:depth]) for depth in range(1, len(segments)))}
        for path in sorted(groups - checked):
            yield from _failure(part, read_document, part.store, path, "group")
        checked |= groups
    parts, tables = by_table(all_parts)
    for part in map(copy.copy, parts):  # the copy's index is freed after it
        if failures := _failure(part, _check_metadata, part):
            advance(part.entry.stored_bytes)
            yield from failures
        else:
            yield from _check_chunks(part, advance)
            yield from _failure(part, part.data.check_shards, part.path in open_paths)
    for table, columns in tables.items():
        yield from _check_table(copy.copy(table), columns, table.path in open_paths, advance)


def _chunks_in(part: StoredPart) -> int:
    return part.entry.final_chunks + bool(part.entry.tail_bytes)


def _failure(part: StoredPart, check: Callable[..., object], *args: Any) -> list[str]:
    try:
        with part.naming_damage():
            check(*args)
    except TapError as error:
        return [str(error)]
    return []


def _check_metadata(part: StoredPart) -> None:
    """Check also what `open_run` never looks at, since other readers of Zarr do."""
    data = part.data
    _ = part.checked_data  # reads and checks the table of chunks
    if data.shape[0] < part.committed[-1, index.COLUMNS.index("stop")]:
        raise BadFileError(f"{data.path}/{nodes.METADATA}", "gives too few rows")
    data.check_metadata("data")
    tables = ["index"]
    if part.entry.final_chunks:
        tables.append(data.table_name)
    for name in tables:
        ArrayFiles(part.store, f"{part.path}/{name}").check_metadata(name)


def _check_chunks(part: StoredPart, advance: Advance) -> Iterator[str]:
    count, size = _chunks_in(part), part.entry.stored_bytes
    spread = part.store.map if part.store.requests > 1 else parallel_map
    for start in range(0, count, _CHUNKS_AT_ONCE):
        numbers = range(start, min(count, start + _CHUNKS_AT_ONCE))
        for failures in spread(partial(_failure, part, part.decode), numbers):
            yield from failures
        advance(size * numbers.stop // count - size * start // count)


def _check_table(
    table: StoredTable, columns: Sequence[TableColumn], is_open: bool, advance: Advance
) -> Iterator[str]:
    store, entry = table.store, table.entry
    size = sum(column.entry.stored_bytes for column in columns)
    try:
        blocks = [block for own in table.blocks.values() for block in own.values()]
        layout, steps = table.layout, table.index[:, 0].copy()
        read_list(store, f"{table.path}/step", entry.records, crc32c(steps.data), table.strict)
        if not is_open:  # or a commit may be under way, or have been cut short
            _check_descriptions(table)
    except BadFileError as error:
        advance(size)
        yield str(damage(_listed(columns), entry.first_step, entry.last_step, store, error))
        return

    def check(block: Block) -> list[str]:
        try:
            for array in FILLS:
                table.read_block(array, block)
        except BadFileError as error:
            own = [c for c in columns if c.column // layout.block_names == block.name_block]
            # A stream's records can't be found without all blocks of its `order`.
            held = steps[block.row_block * layout.block_rows :][: block.rows]
            first, last = (held if array == "data" else steps)[[0, -1]]
            return [str(damage(_listed(own) if own else table.path, first, last, store, error))]
        return []

    spread = store.map if store.requests > 1 else parallel_map
    for start in range(0, len(blocks), _CHUNKS_AT_ONCE):
        stop = min(len(blocks), start + _CHUNKS_AT_ONCE)
        for failures in spread(check, blocks[start:stop]):
            yield from failures
        advance(size * stop // len(blocks) - size * start // len(blocks))


def _check_descriptions(table: StoredTable) -> None:
    """Check the shapes and the labels, which only other readers of Zarr look at."""
    for key, expected in table.layout.descriptions(table.entry, table.contents).items():
        if (found := table.store.get(key)) is None:
            raise BadFileError(key, "is missing")
        if found != expected and not _has_entries_of(found, expected):
            raise BadFileError(key, "is not what was committed")


def _has_entries_of(found: bytes, expected: bytes) -> bool:
    """Say whether two documents are equal, but for attributes, which a user may add."""
    with suppress(ValueError, TypeError):
        return bool(
            json.loads(found) | {"attributes": 0} == json.loads(expected) | {"attributes": 0}
        )
    return False


def _listed(columns: Sequence[TableColumn]) -> str:
    names = ", ".join(str(column.stream) for column in columns[:_MOST_NAMED])
    more = len(columns) - _MOST_NAMED
    return f"The table of {names}" + f" and {more} more streams" * (more > 0)
