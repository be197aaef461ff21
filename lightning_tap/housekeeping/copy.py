"""Copying some streams and steps of a run as a run of their own.

Every record is read through its checksums and written again, so a copy is in the current layout of
its target's storage. The root is written last, and until then the copy doesn't open.
"""

import secrets
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from operator import index as as_int
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from lightning_tap.config.values import CompressionName
from lightning_tap.errors import ConfigError, NotRecordedError, TapError, warn
from lightning_tap.format import index, nodes
from lightning_tap.format.attempts import Root, lock_run, whole_steps
from lightning_tap.format.markers import Marker, marker_path
from lightning_tap.format.names import OWN, natural_order, part_name
from lightning_tap.housekeeping.companions import (
    Companions,
    needed_structures,
    stored_streams,
    tied_names,
)
from lightning_tap.housekeeping.table_rows import chosen_cells
from lightning_tap.read.cache import ChunkCache
from lightning_tap.read.part import StoredPart
from lightning_tap.read.progress_bar import Advance, progress_bar
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records, is_among
from lightning_tap.read.rows import RowMap, bounds_of
from lightning_tap.read.table import by_table
from lightning_tap.read.threads import parallel_map, prefetch_map
from lightning_tap.read.view import REMOVED, UNFINISHED_COPY
from lightning_tap.store import LocalStore, Store
from lightning_tap.write.deletion import delete_run_files
from lightning_tap.write.files import RunFiles

Steps = Sequence[int] | None

_SMALLEST_CHUNK_BYTES, _CHUNK_BYTES = 64 << 10, 1 << 20
_CHUNKS_PER_TASK = 4
_LOCAL_THREADS, _REMOTE_THREADS = 4, 16
_CACHE_BYTES = 32 << 20
_PARTS_PER_COMMIT, _RECORDS_PER_COMMIT = 256, 100_000


def copy_run(
    reader: RunReader,
    target: Store,
    streams: str | Collection[str] | None,
    steps: int | Iterable[int] | None,
    progress: bool,
) -> None:
    """Copy to a store that is new or empty. See `Run.copy`."""
    chosen_steps, names = _checked_steps(steps), _chosen_streams(reader, streams)
    _check_target(reader, target)
    markers = _markers(reader, chosen_steps)
    parts = defaultdict[str, list[StoredPart]](list)  # a table has one for each name
    for part in reader.view.all_parts():
        if str(part.stream) in names:
            parts[part.path].append(part)
    sources = [
        _sources([part for path in marker.parts for part in parts[path]], marker, chosen_steps)
        for marker in markers
    ]
    copied = {str(source.part.stream) for own in sources for source in own}
    if steps is not None and copied.isdisjoint(reader.streams):
        raise NotRecordedError(
            f"the streams have no records at steps={steps!r:.60}: lightning-tap info lists their "
            "steps"
        )
    if markers:
        markers[0] = _noting_left_out(reader, markers[0], names)

    root = Root(secrets.token_hex(16), reader.view.root.attempts)
    total = sum(source.bytes for own in sources for source in own)
    with _unfinished(reader, target), progress_bar("Copying", total, progress) as advance:
        for marker, own in zip(markers, sources, strict=True):
            compression = root.attempts[marker.attempt].settings.get("compression", "auto")
            compression = compression if compression in get_args(CompressionName) else "auto"
            _write_rank(target, replace(marker, run_id=root.run_id), own, compression, advance)
        root.write(target)


class _Source(NamedTuple):
    """What to copy of one part: its records at `steps`, up to the last step of its stage."""

    part: StoredPart
    last_step: int
    steps: Steps
    records: int
    bytes: int

    def load(self) -> Records:
        """Read those records' index, in the order of recording."""
        records = Records.of(str(self.part.stream), [self.part.up_to(self.last_step)])
        records = records if self.steps is None else records.select(step=self.steps)
        return records[np.lexsort([records.table[k] for k in ("order", "stop", "start", "step")])]


class _PartCopy:
    """One part of the copy."""

    def __init__(self, files: RunFiles, name: str, source: _Source) -> None:
        self._records = records = source.load()
        self._elements = RowMap(records, ())
        chunk_bytes = min(max(source.bytes, _SMALLEST_CHUNK_BYTES), _CHUNK_BYTES)
        part = records.part(0)
        self.files = files.open_part(
            part.stream, name, part.info, records.shape(0), chunk_bytes, False
        )

    def tasks(self) -> Iterator[range]:
        """Yield the numbers of the chunks to write, a few at a time."""
        size = len(self._elements)
        count = self.files.grid.number_at(size - 1) + 1 if size else 0
        for first in range(0, count, _CHUNKS_PER_TASK):
            yield range(first, min(first + _CHUNKS_PER_TASK, count))

    def write(self, numbers: range, cache: ChunkCache) -> int:
        """Write these chunks, and return how many bytes of tensors they hold."""
        grid, dtype = self.files.grid, self.files.dtype
        start, stop = grid.span(numbers[0])[0], sum(grid.span(numbers[-1]))
        values = self._elements.read(start, min(stop, len(self._elements)), dtype.stored, cache)
        for number in numbers:
            first, size = grid.span(number)
            self.files.write_chunk(number, dtype.narrow(values[first - start :][:size]), True)
        return len(values) * dtype.itemsize

    def index_rows(self) -> NDArray[np.int64]:
        """Return the index, with the rows at which the records lie in the copy."""
        table = self._records.table
        bounds = bounds_of(table["stop"] - table["start"])
        moved = {"start": bounds[:-1], "stop": bounds[1:]}
        names = index.columns(self._records.part(0).info.folded)
        return np.stack([moved.get(name, table[name]) for name in names], axis=1)


def _write_rank(
    target: Store, marker: Marker, sources: list[_Source], compression: str, advance: Advance
) -> None:
    """Write one rank's parts of one attempt, and its marker."""
    files = RunFiles(
        target,
        compression,
        storing=nullcontext,
        for_each=target.map if target.requests > 1 else parallel_map,
        encoding=nullcontext,
        is_behind=lambda: False,
        notify=warn,
    )
    # Parts are numbered afresh, so that readers of rank0/data find the first one that is there.
    counts, names = Counter[str](), {}
    by_path = {source.part.path: source for source in sources}
    for path in sorted(by_path, key=natural_order):
        group = path.rpartition("/")[0]
        names[path] = part_name(marker.rank, marker.attempt, counts[group])
        counts[group] += 1
    own, tables = by_table(source.part for source in sources)
    named = [(names[part.path], by_path[part.path]) for part in own]
    store, cache = sources[0].part.store if sources else target, ChunkCache(_CACHE_BYTES)
    threads = _REMOTE_THREADS if max(store.requests, target.requests) > 1 else _LOCAL_THREADS

    target.make_folder(marker_path(marker.attempt, marker.rank))
    with closing(files):
        for table, columns in tables.items():
            source, info = by_path[table.path], columns[0].info
            written = files.open_table(
                columns[0].stream, names[table.path], info, len(columns), 2 * _CHUNK_BYTES
            )
            for cells in chosen_cells(table, columns, source.last_step, source.steps):
                written.append(cells)
                advance(cells.values.nbytes)
            files.commit(marker, {written: lambda: None})
        for batch in _batches(named):
            copies = store.map(lambda each: _PartCopy(files, *each), batch)
            tasks = ((copy, numbers) for copy in copies for numbers in copy.tasks())
            sizes = prefetch_map(
                lambda task: task[0].write(task[1], cache), tasks, threads, threads
            )
            with closing(sizes):
                for size in sizes:
                    advance(size)
            files.commit(marker, {copy.files: copy.index_rows for copy in copies})


def _batches(named: list[tuple[str, _Source]]) -> Iterator[list[tuple[str, _Source]]]:
    """Group parts so that few indexes are in memory at once. There is at least one group."""
    batch: list[tuple[str, _Source]] = []
    records = 0
    for each in named:
        if len(batch) == _PARTS_PER_COMMIT or records >= _RECORDS_PER_COMMIT:
            yield batch
            batch, records = [], 0
        batch.append(each)
        records += each[1].records
    yield batch


def _checked_steps(steps: Any) -> Steps:
    if steps is None or isinstance(steps, range):
        return steps
    try:
        return sorted({*map(as_int, steps if np.iterable(steps) else [steps])})
    except TypeError:
        raise ConfigError(
            f"steps={steps!r:.60}: give a range, as in range(20, 30), or a list of whole numbers"
        ) from None


def _chosen_streams(reader: RunReader, patterns: str | Collection[str] | None) -> set[str]:
    """Name the streams that match, and all others that it takes to read those."""
    ordinary, structures = stored_streams(reader)
    if patterns is None:
        return {str(stream) for stream in (*ordinary, *structures)}
    tied = tied_names(reader)
    matches = [tied.get(name, name) for name in reader.match(patterns, also=tied)]
    names = Companions(reader).including(matches)
    return names | needed_structures(structures, map(reader.stream_name, names))


def _sources(parts: list[StoredPart], marker: Marker, steps: Steps) -> list[_Source]:
    """Measure what is to be copied of a rank's parts, and leave out those with nothing."""

    def measure(part: StoredPart) -> _Source:
        entry, last_step = part.entry, marker.steps.get(part.stream.stage, -1)
        source = _Source(part, last_step, steps, entry.records, entry.recorded_bytes)
        if steps is None and entry.last_step <= last_step:
            return source
        records = source.load()
        rows = int((records.table["stop"] - records.table["start"]).sum())
        all_rows = int(records.parts[0].committed[-1, index.COLUMNS.index("stop")])
        return source._replace(records=len(records), bytes=source.bytes // max(1, all_rows) * rows)

    measured = parts[0].store.map(measure, parts) if parts else []
    return [source for source in measured if source.records]


def _markers(reader: RunReader, steps: Steps) -> list[Marker]:
    """Return the copy's markers. They still list the source's parts."""

    def kept(numbers: Iterable[int]) -> list[int]:
        array = np.array(numbers, np.int64)
        return list((array if steps is None else array[is_among(array, steps)]).tolist())

    markers = []
    for ranks in reader.view.markers:
        for marker in ranks:
            if not (reader.shows_incomplete and ranks is reader.view.markers[-1]):
                # Nobody writes to the copy, and it ends with the last step that all ranks have.
                state = "closed" if marker.state == "open" else marker.state
                marker = replace(marker, state=state, steps=whole_steps(ranks))
            partial = {stage: kept(numbers) for stage, numbers in marker.partial.items()}
            triggers = [dict(each) for each in marker.triggers if kept([each["step"]])]
            for each in triggers:
                if each["first_step"] is not None:
                    dump = kept(range(each["first_step"], each["last_step"] + 1))
                    each["first_step"], each["last_step"] = (
                        (dump[0], dump[-1]) if dump else (None, None)
                    )
            markers.append(replace(marker, partial=partial, triggers=triggers))
    return markers


def _noting_left_out(reader: RunReader, first: Marker, names: set[str]) -> Marker:
    """List the streams that a copied structure may name, but that the copy lacks."""
    ordinary, _ = stored_streams(reader)
    kinds = {(stream.stage, stream.kind) for stream in ordinary if str(stream) in names}
    left_out = [
        str(stream)
        for stream in ordinary
        if str(stream) not in names
        and (stream.stage, stream.kind) in kinds
        and reader.structures(stream.kind, stream.stage)
    ]
    removed = {**reader.view.removed, **dict.fromkeys(left_out, len(reader.view.markers))}
    return replace(first, extra={**first.extra, REMOVED: removed}) if removed else first


def _check_target(reader: RunReader, target: Store) -> None:
    if target.lies_in(reader.store):
        raise ConfigError(f"{target.path} is in the run that is copied: choose a path beside it")
    try:
        inside = target.children()
    except NotADirectoryError:
        raise ConfigError(f"{target.path} is a file, or lies in one: choose a new path") from None
    was_interrupted = UNFINISHED_COPY in inside and nodes.METADATA not in inside
    if inside and not was_interrupted:
        raise ConfigError(f"{target.path} is not empty: delete it, or copy to a new path")


@contextmanager
def _unfinished(reader: RunReader, target: Store) -> Iterator[None]:
    """Lock the target and mark it as unfinished. What a failed or killed copy wrote is deleted."""
    is_new_folder = isinstance(target, LocalStore) and not Path(target.path).exists()
    target.make_folder("")
    target.put(UNFINISHED_COPY, f"An unfinished copy of {reader.path}\n".encode(errors="replace"))
    target.make_folder(OWN)
    try:
        if not lock_run(target):
            raise TapError(f"another process is writing to {target.path}: copy to a new path")
        if target.get(nodes.METADATA) is not None:
            target.remove_all([UNFINISHED_COPY])
            raise TapError(f"another process has written to {target.path}: copy to a new path")
        try:
            delete_run_files(target)
            yield
        except BaseException:
            with suppress(TapError, OSError):  # the next copy to this path does it then
                target.remove_all([nodes.METADATA])
                delete_run_files(target)
                target.unlock()
                target.delete(OWN)
                target.remove_all([UNFINISHED_COPY])
                if is_new_folder:
                    target.delete("")
            raise
        target.remove_all([UNFINISHED_COPY])
    finally:
        target.unlock()
