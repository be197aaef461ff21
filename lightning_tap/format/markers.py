"""Markers: what one rank has committed in one attempt. Readers trust nothing beyond them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lightning_tap.errors import DamageError
from lightning_tap.format import nodes
from lightning_tap.format.names import OWN, StreamName, split_part_path
from lightning_tap.format.parts import checksum
from lightning_tap.format.shards import Extent
from lightning_tap.store import Store

NAMES = "names"
"""The key in `extra` for the names of the streams whose paths don't spell them out."""

TABLES = "tables"
"""The key in `extra` for the `TableEntry` of each part that is a table, by its path."""

# Fixed by format 1. Anything new goes into `extra`, which has a checksum of its own.
_CHECKSUMMED = (
    *("run_id", "attempt", "rank", "state", "steps", "partial", "parts"),
    *("triggers", "loss_is_scaled"),
)


class PartEntry(NamedTuple):
    """What a marker records about one part."""

    records: int
    first_step: int
    last_step: int
    recorded_bytes: int
    stored_bytes: int
    metadata_digest: int
    index_digest: int
    final_chunks: int
    checksums_digest: int
    tail_bytes: int
    tail_digest: int
    tail_offset: int | None = None
    tail_length: int | None = None

    @property
    def is_sharded(self) -> bool:
        """Whether the part's data is in shards. Only then are the last two numbers stored."""
        return self.tail_offset is not None

    @property
    def tail_extent(self) -> Extent | None:
        """Where the unfinished chunk lies in its shard, if there is one."""
        return Extent(self.tail_offset or 0, self.tail_length) if self.tail_length else None


class NameEntry(NamedTuple):
    """What a marker records about one stream in a table."""

    name: str
    layout: str
    records: int
    first_step: int
    last_step: int


class TableEntry(NamedTuple):
    """What a marker records about a table, beside its `PartEntry`."""

    names: Sequence[NameEntry]
    tail: Sequence[Sequence[int]]
    """The rows that the table's `checksums` would have for the blocks that can still grow."""


@dataclass(frozen=True)
class Marker:
    """One rank's progress. `state` is "open", "closed" or, after an exception, "failed"."""

    run_id: str
    attempt: int
    rank: int
    state: str = "open"
    steps: Mapping[str, int] = field(default_factory=dict)
    partial: Mapping[str, Sequence[int]] = field(default_factory=dict)
    parts: Mapping[str, PartEntry] = field(default_factory=dict)
    triggers: Sequence[Mapping[str, Any]] = ()
    """Of the flight recorder: stage, step, reason, and the first and last step of its dump."""
    loss_is_scaled: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Optional facts of any kind, as strict JSON with text for keys. Readers may ignore them."""

    @property
    def names(self) -> Mapping[str, str]:
        """By path, the names of the streams whose folders end in a hash."""
        names = self.extra.get(NAMES)
        return names if isinstance(names, Mapping) else {}

    def stream_of(self, part_path: str) -> StreamName:
        """Return the stream of one of its parts; ValueError if the path is not a part's."""
        return split_part_path(part_path, self.names)

    def table(self, part_path: str) -> TableEntry | None:
        """Return what one of its parts holds, if that is a table."""
        if not (given := self.extra.get(TABLES, {}).get(part_path)):
            return None
        size = len(NameEntry._fields)
        return TableEntry([NameEntry(*row[:size]) for row in given["names"]], given["tail"])

    def streams_in(self, part_path: str) -> list[StreamName]:
        """Return the streams in one of its parts: one, or a table's in the order of its names."""
        own, table = self.stream_of(part_path), self.table(part_path)
        return [StreamName(own.stage, own.kind, n.name) for n in table.names] if table else [own]

    def with_parts(
        self, parts: Mapping[str, PartEntry], tables: Mapping[str, TableEntry]
    ) -> "Marker":
        """Return the same marker with other parts. `tables` describes those that are tables."""
        extra = {key: value for key, value in self.extra.items() if key != TABLES}
        if tables:
            extra[TABLES] = {path: table._asdict() for path, table in tables.items()}
        return replace(self, parts=parts, extra=extra)

    def attributes(self) -> dict[str, Any]:
        """Return the attributes of the marker's group."""
        content = {
            "run_id": self.run_id,
            "attempt": self.attempt,
            "rank": self.rank,
            "state": self.state,
            "steps": self.steps,
            "partial": self.partial,
            "parts": {path: e if e.is_sharded else e[:-2] for path, e in self.parts.items()},
            "triggers": self.triggers,
            "loss_is_scaled": self.loss_is_scaled,
        }
        attributes = {**content, "checksum": checksum(content)}
        if self.extra:
            attributes |= {"extra": self.extra, "extra_checksum": checksum(self.extra)}
        return attributes

    @classmethod
    def from_attributes(cls, given: Mapping[str, Any]) -> "Marker":
        """Undo `attributes`. Raises ValueError if a checksum fails."""
        extra = given.get("extra", {})
        if given["checksum"] != checksum({key: given[key] for key in _CHECKSUMMED}):
            raise ValueError("the marker fails its checksum")
        if given.get("extra_checksum", checksum({})) != checksum(extra):
            raise ValueError("the marker's extra facts fail their checksum")
        size = len(PartEntry._fields)
        return cls(
            run_id=given["run_id"],
            attempt=given["attempt"],
            rank=given["rank"],
            state=given["state"],
            steps=given["steps"],
            partial=given["partial"],
            parts={path: PartEntry(*row[:size]) for path, row in given["parts"].items()},
            triggers=given["triggers"],
            loss_is_scaled=given["loss_is_scaled"],
            extra=extra,
        )

    def write(self, store: Store) -> None:
        """Replace the rank's marker by this one, durably."""
        folder = marker_path(self.attempt, self.rank)
        store.put(f"{folder}/{nodes.METADATA}", nodes.group(self.attributes()))
        store.sync_folder(folder)


def marker_path(attempt: int, rank: int) -> str:
    """Return the group of a marker."""
    return f"{OWN}/attempt{attempt}-rank{rank}"


def read_marker(store: Store, run_id: str, attempt: int, rank: int) -> Marker:
    """Read a marker. Each is written before the root lists its attempt, so none may be missing."""
    key = f"{marker_path(attempt, rank)}/{nodes.METADATA}"
    raw = store.get(key)
    try:
        marker = Marker.from_attributes(json.loads(raw or b"")["attributes"])
        if (marker.run_id, marker.attempt, marker.rank) == (run_id, attempt, rank):
            return marker
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise DamageError(
        f"{store.path}/{key} is {'missing' if raw is None else 'damaged'}, so it is unknown which "
        f"steps rank {rank} committed in attempt {attempt}, in any stream. Restore the file, or "
        "read the arrays with plain zarr"
    )
