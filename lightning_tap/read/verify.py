"""Checking every file of a run against its markers."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning_tap.errors import TapError
from lightning_tap.format import index, nodes
from lightning_tap.format.arrays import ArrayFiles, BadFileError, read_document
from lightning_tap.format.names import OWN
from lightning_tap.read.part import StoredPart
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader
from lightning_tap.read.threads import parallel_map

_CHUNKS_AT_ONCE = 32


def chunk_count(part: StoredPart) -> int:
    """Count a part's committed chunks."""
    return part.entry.final_chunks + bool(part.entry.tail_bytes)


def problems(reader: RunReader, advance: Advance) -> Iterator[str]:
    """Yield a message for each bad file. `advance` gets the progress, in stored bytes."""
    markers = [marker for ranks in reader.view.markers for marker in ranks]
    open_paths = {path for marker in markers if marker.state == "open" for path in marker.parts}
    checked = set[str]()
    for part in map(copy.copy, reader.view.all_parts()):  # the copy's index is freed after it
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
            yield from _failure(part, part.data.check_shards, part.path in open_paths)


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
    count, size = chunk_count(part), part.entry.stored_bytes
    spread = part.store.map if part.store.requests > 1 else parallel_map
    for start in range(0, count, _CHUNKS_AT_ONCE):
        numbers = range(start, min(count, start + _CHUNKS_AT_ONCE))
        for failures in spread(partial(_failure, part, part.decode), numbers):
            yield from failures
        advance(size * numbers.stop // count - size * start // count)
