"""A run that may still grow, and what has been computed from it so far."""

import copy
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.measures import Source, Wanted
from lightning_tap.analysis.report.catalog import ALL_STEPS
from lightning_tap.analysis.report.survey import Group, groups_of, layers_of, measure_layer
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader
from lightning_tap.read.selection import Ints

_CACHE_BYTES = 200 << 20

ByRecord = tuple[Ints, NDArray[Any]]
"""The step of each record, and what was computed from it."""


class _Entry(NamedTuple):
    """A result, and how many records its streams had before their last step, and in all."""

    result: ByRecord
    last_step: int
    records_before: int
    records: int


class _Cache:
    """Keeps results up to a total size, and drops those that were used longest ago."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Entry | None:
        return self._entries.get(key)

    def put(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = entry
            total = 0
            for old in reversed(list(self._entries)):
                total += sum(array.nbytes for array in self._entries[old].result)
                if total > _CACHE_BYTES and old != key:
                    del self._entries[old]


class RunState:
    """The run as it was at one moment. Any thread may use it."""

    def __init__(self, reader: RunReader, cache: _Cache) -> None:
        self.reader, self.cache = reader, cache
        self._layers: dict[Hashable, tuple[dict[str, list[str]], list[str]]] = {}

    @cached_property
    def groups(self) -> dict[Group, list[Source]]:
        """The streams of each stage, kind and reduction."""
        return groups_of(self.reader)

    def steps(self, stage: str) -> range:
        """Return the range from a stage's first step to its last."""
        view = self.reader.view
        parts = [p for parts in view.parts.values() for p in parts if p.stream.stage == stage]
        first = min((part.entry.first_step for part in parts), default=0)
        last = max((min(part.entry.last_step, part.last_step) for part in parts), default=0)
        return range(first, last + 1)

    def layers(
        self, sources: Sequence[Source], wanted: Wanted
    ) -> tuple[dict[str, list[str]], list[str]]:
        """Return each layer's streams in the order of the forward pass, and any damage."""
        if (key := (*sources, wanted)) not in self._layers:
            layers, _, errors = layers_of(self.reader, sources, ALL_STEPS, wanted)
            self._layers[key] = layers, errors
        return self._layers[key]

    def sums(self, names: list[str], wanted: Wanted, advance: Advance) -> ByRecord:
        """Return the sums of a layer's records, from which the report's plots are drawn too."""
        return self.computed(
            wanted, names, lambda steps: measure_layer(self.reader, names, steps, wanted, advance)
        )

    def computed(
        self, what: Hashable, names: list[str], compute: Callable[[range], ByRecord]
    ) -> ByRecord:
        """Compute something from the records of some streams, but only for steps that are new.

        The last known step is computed again, since an update is measured up to the next record.
        """
        steps = np.concatenate([self.reader.scan(name).step_column for name in names])
        known = self.cache.get(key := (what, *names))
        # A flight recorder's dump can add records to earlier steps.
        if not known or (steps < known.last_step).sum() != known.records_before:
            at, values = compute(ALL_STEPS)
        elif len(steps) == known.records:
            at, values = known.result
        else:
            new = compute(ALL_STEPS[known.last_step :])
            kept = known.result[0] < known.last_step
            at, values = (
                np.concatenate([old[kept], own]) for old, own in zip(known.result, new, strict=True)
            )
        last = int(steps.max())
        self.cache.put(key, _Entry((at, values), last, int((steps < last).sum()), len(steps)))
        return at, values


class Follower:
    """Holds the latest state of a run, for all the pages that show it."""

    def __init__(self, reader: RunReader) -> None:
        self.latest = RunState(copy.copy(reader), _Cache())
        self.closed = threading.Event()

    def refresh(self) -> RunState:
        """Look for new commits. The result is the same object as before if there are none."""
        old, reader = self.latest, copy.copy(self.latest.reader)
        reader.refresh()
        if reader.view.root != old.reader.view.root:  # a resume or an overwrite replaces steps
            self.latest = RunState(reader, _Cache())
        elif reader.view.markers != old.reader.view.markers:
            self.latest = RunState(reader, old.cache)
        return self.latest
