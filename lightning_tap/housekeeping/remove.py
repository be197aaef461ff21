"""Removing streams from a run in place.

A stream is listed in the marker of each rank and attempt, and those can't be replaced together. So
one write to the first marker hides it everywhere, and the rest is tidying up that can be repeated.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from lightning_tap.errors import ConfigError, NotRecordedError, TapError
from lightning_tap.format.attempts import lock_run
from lightning_tap.format.markers import Marker
from lightning_tap.format.names import StreamName, natural_order
from lightning_tap.housekeeping.companions import (
    Companions,
    needed_structures,
    stored_streams,
    tied_names,
)
from lightning_tap.read.reader import RunReader
from lightning_tap.read.view import REMOVED
from lightning_tap.write.deletion import delete_parts, write_making_room

_UNDELETED = "undeleted"
"""The key in the first marker's `extra` for the paths of streams whose files may still exist."""


@dataclass(frozen=True)
class Removal:
    """What `remove_streams` would drop."""

    streams: list[str]
    """The streams that match, and their companions."""
    tied: dict[str, str]
    """The other names of tied weights that go with them, each with its stream."""
    structures: list[str]
    stored_bytes: int
    linked_bytes: int
    """The size of the parts that lie behind a link. They are kept, and only hidden."""


@contextmanager
def locked(reader: RunReader) -> Iterator[None]:
    """Keep writers away from a run, and bring the reader up to date."""
    try:
        if not lock_run(reader.store):
            raise TapError(
                f"{reader.path} is being written, so nothing was removed: wait for the job's end, "
                "or copy the streams that you want to keep"
            )
        reader.refresh()
        yield
    finally:
        reader.store.unlock()


def plan_removal(reader: RunReader, patterns: str | Collection[str]) -> Removal:
    """Work out what goes with the streams that match.

    Raises:
        NotRecordedError: A pattern matches nothing.
        ConfigError: A stream that would stay needs one that would go.
    """
    companions, tied = Companions(reader), tied_names(reader)
    try:
        names = companions.including(reader.match(patterns))
    except NotRecordedError:
        alias = next(name for name in reader.match(patterns, also=tied) if name in tied)
        raise ConfigError(
            f"{alias} is tied to {tied[alias]}, and takes no space: name that one to remove both"
        ) from None
    for companion, owner in companions.owners(names).items():
        raise ConfigError(
            f"{companion} holds a piece of each value of {owner}: remove {owner}, or keep both"
        )
    ordinary, structures = stored_streams(reader)
    kept = [stream for stream in ordinary if str(stream) not in names]
    unused = set(map(str, structures)) - needed_structures(structures, kept)
    gone, all_parts = names | unused, reader.view.all_parts()
    in_use = {part.path for part in all_parts if str(part.stream) not in gone}
    parts = [part for part in all_parts if part.path not in in_use]  # a table goes only as a whole
    linked = sum(part.entry.stored_bytes for part in parts if reader.store.is_linked(part.path))
    return Removal(
        streams=sorted(names, key=natural_order),
        tied={alias: name for alias, name in tied.items() if name in names},
        structures=sorted(unused),
        stored_bytes=sum(part.entry.stored_bytes for part in parts) - linked,
        linked_bytes=linked,
    )


def remove_streams(reader: RunReader, removal: Removal) -> None:
    """Drop the streams. The run must be `locked`."""
    view, names = reader.view, {*removal.streams, *removal.structures}
    paths = {part.path.rpartition("/")[0] for part in view.all_parts() if str(part.stream) in names}
    first = view.markers[0][0]
    notes = {
        REMOVED: {**view.removed, **dict.fromkeys(names, len(view.markers))},
        _UNDELETED: sorted(paths.union(first.extra.get(_UNDELETED, ()))),
    }
    in_use = {part.path for part in view.all_parts() if str(part.stream) not in names}
    write_making_room(
        partial(replace(first, extra={**first.extra, **notes}).write, reader.store),
        partial(delete_parts, reader.store, paths, in_use),
    )
    reader.refresh()
    finish_removal(reader)


def finish_removal(reader: RunReader) -> list[str]:
    """Delete the files of streams that are removed, and name those. The run must be `locked`."""
    store, view = reader.store, reader.view
    if not view.markers or not (paths := view.markers[0][0].extra.get(_UNDELETED)):
        return []
    names = {p: name for ranks in view.markers for m in ranks for p, name in m.names.items()}
    streams = [StreamName.from_path(path, names) for path in paths]  # refuses to leave the run
    # A job that came after an interrupted removal may have recorded the same stream again.
    in_use = {part.path for part in view.all_parts()}
    delete_parts(store, paths, in_use)

    def without_removed(marker: Marker) -> Marker:
        parts = {path: entry for path, entry in marker.parts.items() if path in in_use}
        if len(parts) < len(marker.parts):
            tables = {path: table for path in parts if (table := marker.table(path))}
            (marker := marker.with_parts(parts, tables)).write(store)
        return marker

    markers = store.map(without_removed, [marker for ranks in view.markers for marker in ranks])
    extra = {key: value for key, value in markers[0].extra.items() if key != _UNDELETED}
    replace(markers[0], extra=extra).write(store)
    reader.refresh()
    return list(map(str, streams))
