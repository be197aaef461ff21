"""`RunReader`: the streams of an open run. Everything that reads a run starts here."""

import copy
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from lightning_tap.errors import ConfigError, NotRecordedError, nearest
from lightning_tap.format import tagged
from lightning_tap.format.masks import MASKS
from lightning_tap.format.names import IN_WINDOW, STRUCTURE, StreamName, natural_order
from lightning_tap.read.part import StoredPart
from lightning_tap.read.records import MaskStream, Records
from lightning_tap.read.stream import INCOMPLETE, Stream
from lightning_tap.read.view import take_view
from lightning_tap.store import Store, open_store

_MOST_LISTED_STEPS = 100_000


def open_reader(
    path: str | os.PathLike[str],
    *,
    attempt: int | None = None,
    incomplete: bool = False,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> "RunReader":
    """Open a run. The arguments are those of `open_run`."""
    return RunReader(open_store(path, storage_options), attempt, strict, incomplete)


class RunReader:
    """A run as of the moment that it was opened or refreshed. `reader[name]` is a stream."""

    def __init__(
        self, store: Store, attempt: int | None, strict: bool, incomplete: bool = False
    ) -> None:
        self.store = store
        self.path = store.path
        self._attempt, self._strict, self.shows_incomplete = attempt, strict, incomplete
        self.refresh()

    def refresh(self) -> None:
        """Read the root and the markers again."""
        self.view = take_view(self.store, self._attempt, self._strict, self.shows_incomplete)
        self._records: dict[str, Records] = {}
        self._tied: dict[str, dict[str, str]] = {}
        self._sorted_names: list[str] | None = None
        self._masks = self._find_masks()

    @property
    def streams(self) -> list[str]:
        """The names of the streams, in natural order. Structures are not among them."""
        if self._sorted_names is None:
            names = [name for name in self.view.parts if self.stream_name(name).kind != STRUCTURE]
            self._sorted_names = sorted(names, key=natural_order)
        return list(self._sorted_names)

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """One entry for each time that the run was opened for writing, with each rank's state."""
        return [
            {**asdict(attempt), "states": [marker.state for marker in markers]}
            for attempt, markers in zip(self.view.root.attempts, self.view.markers, strict=True)
        ]

    @property
    def partial_steps(self) -> dict[str, list[int]]:
        """By stage, the steps that an exception ended."""
        return {stage: list(steps) for stage, steps in self.view.partial_steps.items()}

    @property
    def incomplete_steps(self) -> dict[str, list[int]]:
        """By stage, the steps that only some ranks have committed."""
        # Step numbers that the user chose can lie too far apart to list every number in between.
        return {
            stage: list(span) if len(span) <= _MOST_LISTED_STEPS else self._recorded_in(stage, span)
            for stage, span in self.view.incomplete_steps.items()
        }

    @property
    def triggers(self) -> list[dict[str, Any]]:
        """The flight recorder's triggers, those of training first."""
        found = map(dict, self.view.triggers)
        return sorted(found, key=lambda trigger: (trigger["stage"] != "train", trigger["step"]))

    @property
    def loss_is_scaled(self) -> bool:
        """Whether a loss scaler was in use, so that gradients may overflow harmlessly."""
        return any(marker.loss_is_scaled for ranks in self.view.markers for marker in ranks)

    @property
    def has_masks(self) -> bool:
        """Whether a rule had a `mask`, so that its statistics say nothing about the padding."""
        return any(MASKS in marker.extra for ranks in self.view.markers for marker in ranks)

    def __getitem__(self, name: str) -> Stream:
        if name not in self:
            stage, is_state, _ = str(name).partition("/state_dict/")
            if not (stored_as := is_state and self.tied_streams(stage).get(name)):
                raise self._no_such_stream(name)
            name = stored_as
        return Stream(name, self.records)

    def __contains__(self, name: object) -> bool:
        return name in self.view.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.streams)

    def match(
        self, patterns: str | Collection[str] | None, also: Collection[str] = ()
    ) -> list[str]:
        """Return the streams that have these names or match these globs, or all for None.

        A `*` stands for any text, dots and slashes included. `also` has more names to match.

        Raises:
            NotRecordedError: A pattern matches nothing.
        """
        streams = [*self.streams, *also]
        if patterns is None:
            return streams
        if isinstance(patterns, str) or not isinstance(patterns, Collection):
            patterns = [patterns]
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigError("give streams as a name or a glob, such as 'train/output/*'")
        names, chosen = set(streams), set[str]()
        for pattern in patterns:
            if pattern in names:  # a name may itself hold * or [
                chosen.add(pattern)
            elif found := [name for name in streams if fnmatchcase(name, pattern)]:
                chosen.update(found)
            else:
                raise NotRecordedError(
                    f"no stream of {self.path} matches {pattern!r}: {self._nearest(pattern)}"
                )
        return [name for name in streams if name in chosen]

    def parts(self, name: str) -> Sequence[StoredPart]:
        """Return the parts of a stream that have steps to show."""
        if name not in self:
            raise self._no_such_stream(name)
        return self.view.parts[name]

    def stream_name(self, name: str) -> StreamName:
        """Split a stream's name into its stage, its kind and the rest."""
        return self.parts(name)[0].stream

    def recorded_bytes(self, name: str) -> int:
        """Return a stream's size in its original dtype, without reading any of its files."""
        return sum(part.entry.recorded_bytes for part in self.parts(name))

    def records(self, name: str) -> Records:
        """Return a stream's records. They stay in memory until the next `refresh`."""
        if name not in self._records:
            self._records[name] = self._load(name, self.parts(name))
        return self._records[name]

    def scan(self, name: str) -> Records:
        """Return a stream's records without keeping them, for a pass over many streams."""
        return self._load(name, [copy.copy(part) for part in self.parts(name)])

    def withheld_steps(self, stage: str) -> Sequence[int]:
        """Return the steps that are hidden because some ranks lack them."""
        return () if self.shows_incomplete else self.view.incomplete_steps.get(stage, ())

    def structures(self, kind: str, stage: str) -> list[Stream]:
        """Return the hidden streams that say how a kind's records nest, the preferred one first."""
        names = (f"{stage}/{STRUCTURE}/{kind}{suffix}" for suffix in (IN_WINDOW, ""))
        return [self[name] for name in names if name in self]

    def tied_streams(self, stage: str) -> dict[str, str]:
        """Map each further name of a tied tensor to its stream, which is that of its first key."""
        if stage not in self._tied:
            found = {}
            for structure in reversed(self.structures("state_dict", stage)):
                records = self.scan(structure.name)
                for key, reference in tagged.loads(
                    records.array(len(records) - 1).tobytes()
                ).items():
                    name = f"{stage}/state_dict/{key}"
                    if name not in self and reference.stream in self:
                        found[name] = reference.stream
            self._tied[stage] = found
        return self._tied[stage]

    def _load(self, name: str, parts: Sequence[StoredPart]) -> Records:
        stage = parts[0].stream.stage
        partial_steps = self.view.partial_steps.get(stage, ())
        withheld_steps = self.withheld_steps(stage)
        records = Records.of(name, parts, partial_steps, withheld_steps, self.view.removed)
        return replace(records, masks=self._masks[name]) if name in self._masks else records

    def _find_masks(self) -> dict[str, dict[int, MaskStream]]:
        """Return, for each stream that a mask applies to, the mask of each attempt."""
        found: dict[str, dict[int, MaskStream]] = {}
        masks: dict[str, MaskStream] = {}
        for attempt, markers in enumerate(self.view.markers):
            for mask, names in (item for m in markers for item in m.extra.get(MASKS, {}).items()):
                if mask in self:
                    stream = masks.setdefault(mask, MaskStream(self.parts(mask)))
                    for name in names:
                        found.setdefault(name, {})[attempt] = stream
        return found

    def _recorded_in(self, stage: str, span: range) -> list[int]:
        """List the steps in a range at which the last attempt has committed any record."""
        steps = np.empty(0, np.int64)
        paths = {path for marker in self.view.markers[-1] for path in marker.parts}
        for part in self.view.all_parts():
            if part.path in paths and part.stream.stage == stage:
                own = copy.copy(part).committed[:, 0]
                steps = np.union1d(steps, own[(own >= span[0]) & (own <= span[-1])])
        return list(steps.tolist())

    def _nearest(self, name: str) -> str:
        streams = self.streams
        return f"the nearest are {nearest(str(name), streams)}" if streams else "it has none yet"

    def _no_such_stream(self, name: str) -> NotRecordedError:
        if name in self.view.removed:
            return NotRecordedError(f"{name} was removed from {self.path}, or not copied to it")
        hidden = {part.stream for part in self.view.hidden_parts}
        if any(str(stream) == name and self.withheld_steps(stream.stage) for stream in hidden):
            hint = INCOMPLETE
        else:
            hint = self._nearest(name)
        return NotRecordedError(f"{self.path} has no stream {name!r}: {hint}")
