"""Checking every file of a run against its markers."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning_tap.bars import Advance
from lightning_tap.errors import TapError
from lightning_tap.format import index, nodes
from lightning_tap.format.names import OWN
from lightning_tap.read.arrays import Array, BadFileError, each, read_document
from lightning_tap.read.part import StoredPart
from lightning_tap.read.reader import RunReader

_CHUNKS_AT_ONCE = 32


def chunk_count(part: StoredPart) -> int:
    """Count a part's committed chunks."""
    return part.entry.final_chunks + bool(part.entry.tail_bytes)


def problems(reader: RunReader, advance: Advance) -> Iterator[str]:
    """Yield a message for each bad file. `advance` is told of the stored bytes that are done."""
    checked = set[str]()
    for part in reader.view.all_parts():
        segments = part.path.split("/")
        groups = {OWN, *("/".join(segments[:depth]) for depth in range(1, len(segments)))}
        for path in sorted(groups - checked):
            yield from _failure(part, read_document, part.store, path, "group")
        checked |= groups
        if failures := _failure(part, _check_metadata, part):
            advance(part.entry.stored_bytes)
            yield from failures
        else:
            yield from _check_chunks(part, advance)


def _failure(part: StoredPart, check: Callable[..., object], *args: Any) -> list[str]:
    try:
        with part.naming_damage():
            check(*args)
    except TapError as error:
        return [str(error)]
    return []


def _check_metadata(part: StoredPart) -> None:
    """Check also what `open_run` never looks at, since other readers of Zarr do."""
    data, table = part.checked_data, Array(part.store, f"{part.path}/index")
    rows = int(part.committed[-1, index.COLUMNS.index("stop")])
    assert data.grid
    if data.shape[0] < rows:
        raise BadFileError(f"{data.path}/{nodes.METADATA}", "gives too few rows")
    forms = [nodes.data_array(data.shape[0], data.grid, data.dtype, s) for s in (False, True)]
    _compare(data, forms)
    if table.grid:
        _compare(table, [nodes.index_array(table.shape[0], table.grid, [])])
    if part.entry.final_chunks and (table := Array(part.store, f"{part.path}/checksums")).grid:
        _compare(table, [nodes.checksums_array(table.shape[0], table.grid)])


def _compare(array: Array, forms: list[bytes]) -> None:
    for form in map(json.loads, forms):
        if all(array.document.get(key) == form[key] for key in form.keys() - {"attributes"}):
            return
    raise BadFileError(f"{array.path}/{nodes.METADATA}", "is not what was committed")


def _check_chunks(part: StoredPart, advance: Advance) -> Iterator[str]:
    count, size = chunk_count(part), part.entry.stored_bytes
    for start in range(0, count, _CHUNKS_AT_ONCE):
        numbers = list(range(start, min(count, start + _CHUNKS_AT_ONCE)))
        for failures in each(partial(_failure, part, part.checked_data.decode), numbers):
            yield from failures
        advance(size * (numbers[-1] + 1) // count - size * start // count)
