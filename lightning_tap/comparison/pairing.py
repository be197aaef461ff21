"""Pairing the records of two runs by stream, step and call, and listing those without a partner.

The streams are read one after the other, so only one stream's index is in memory at a time.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.measures import Source
from lightning_tap.comparison.alignment import RankScale, SampleOrder, scaled_family
from lightning_tap.comparison.difference import Difference
from lightning_tap.comparison.measurement import Measurement
from lightning_tap.comparison.names import match_streams
from lightning_tap.comparison.record_pair import LayoutError, RecordPair, ShapeError
from lightning_tap.comparison.rounding import RunPrecision
from lightning_tap.format.masks import is_attention_mask
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import MaskStream, Records

Reason = Literal["stream", "steps", "calls", "shape", "layout"]

# The effect of these shows in @param_groups and the gradients, and the rest is bookkeeping.
_IGNORED = ("optimizer/@schedulers", "optimizer/@scaler")


@dataclass
class Unpaired:
    """Records that could not be compared.

    Attributes:
        stream: The stream's name in the run that has the records, or in A if both have.
        reason: "stream" if the other run lacks the stream, "steps" or "calls" if it lacks some of
            its records, "shape" if the shapes differ, and "layout" if the records can't be
            compared as they were stored, such as the statistics of one rank and of two.
        run: "A" or "B" for the run that has the records, or "both".
        count: The number of steps concerned, or of calls or records.
        first_step: The first step concerned.
        last_step: The last one.
        detail: For "shape" and "layout", how the first two records differ.
    """

    stream: str
    reason: Reason
    run: str
    count: int
    first_step: int
    last_step: int
    detail: str = ""


@dataclass(frozen=True)
class Scope:
    """What to compare: the streams with these names, in either run, at these steps."""

    streams: Collection[str]
    ignored: Collection[str]
    steps: range

    def has(self, *names: str) -> bool:
        """Say whether a stream is compared. It has two names if it was renamed."""
        return any(n in self.streams for n in names) and not any(n in self.ignored for n in names)


class RunPair:
    """Two runs, whose records `measure` goes through."""

    def __init__(
        self, a: RunReader, b: RunReader, rename: Mapping[str, str] | None, scope: Scope
    ) -> None:
        self.a, self.b, self._scope = a, b, scope
        self._readers = {"A": a, "B": b}
        self._names = match_streams(a, b, rename)
        self._common = [
            name
            for name, other in self._names.items()
            if other in b and scope.has(name, other) and not name.endswith(_IGNORED)
        ]
        self.precisions = RunPrecision(a), RunPrecision(b)
        self.order = SampleOrder(a, b)
        self.scale = RankScale()
        self.attention_masks = _attention_masks(a), _attention_masks(b)
        self._world_sizes = [[each["world_size"] for each in run.attempts] for run in (a, b)]
        self._is_one_run = a.view.root.run_id == b.view.root.run_id
        self._unpaired: dict[tuple[str, Reason, str], Unpaired] = {}
        self._last_steps: dict[tuple[str, str], int] = defaultdict(lambda: -1)
        """By run and stage, the last step that no exception cut short."""
        self.crosses_attempts = False
        """Whether any pair was written by two different attempts."""

    @property
    def total_bytes(self) -> int:
        """The total that `measure` reports to its progress bar."""
        return sum(map(self.a.recorded_bytes, self._common))

    @property
    def unpaired(self) -> list[Unpaired]:
        """What `measure` could not pair."""
        return list(self._unpaired.values())

    @property
    def are_attempts(self) -> bool:
        """Whether the two are one run, as two different attempts left it."""
        return self._is_one_run and len(self.a.attempts) != len(self.b.attempts)

    def gaps(self) -> list[Unpaired]:
        """List the unpaired records that leave the comparison incomplete.

        A kind that only one run records does not. Neither does a tensor that was compared in
        another form, such as its fingerprint, or a step that only one of two attempts reached.
        """
        ours, theirs = ({run.stream_name(n).kind for n in run.streams} for run in (self.a, self.b))
        kinds = ours & theirs - {"rng"}  # a random state matters only if it changes a value
        compared = {("A", _tensor_name(self.a, name)) for name in self._common}
        compared |= {("B", _tensor_name(self.b, self._names[name])) for name in self._common}
        gaps = []
        for each in self.unpaired:
            reader = self._readers.get(each.run, self.a)
            stream = reader.stream_name(each.stream)
            is_compared = (each.run, _tensor_name(reader, each.stream)) in compared
            last_step = min(self._last_steps[run, stream.stage] for run in self._readers)
            if (
                stream.kind in kinds
                and not (each.reason == "stream" and is_compared)
                and not (self.are_attempts and each.first_step > last_step)
            ):
                gaps.append(each)
        return gaps

    def measure(self, advance: Advance) -> Iterator[Measurement]:
        """Measure every pair of records, stream by stream."""
        wanted = set(self._names.values())
        for run, names in (
            ("A", [name for name, other in self._names.items() if other not in self.b]),
            ("B", [name for name in self.b.streams if name not in wanted]),
        ):
            for name in names:
                if self._scope.has(name) and not name.endswith(_IGNORED):
                    self._note_steps(name, "stream", run, self._scan(run, name).step_column)
        if len({size for sizes in self._world_sizes for size in sizes}) > 1:
            self._common.sort(key=self._first_gradient)
        for each in self.order.measure():
            if self._scope.has(str(each.stream)) and each.step in self._scope.steps:
                yield each
        for name in self._common:
            yield from self._measure_stream(name, advance)

    def _scan(self, run: str, name: str) -> Records:
        records = self._readers[run].scan(name).select(step=self._scope.steps)
        key = run, records.parts[0].stream.stage
        whole_steps = np.setdiff1d(records.step_column, records.partial_steps)
        self._last_steps[key] = int(whole_steps.max(initial=self._last_steps[key]))
        return records

    def _first_gradient(self, name: str) -> tuple[int, int]:
        """A sort key that lets the first gradient of the backward pass set the ranks' factor."""
        if not scaled_family(self.a.stream_name(name).kind):
            return 0, 0
        return min(self._scan("A", name).table[["step", "order"]].tolist(), default=(0, 0))

    def _measure_stream(self, name: str, advance: Advance) -> Iterator[Measurement]:
        stream, other = self.a.stream_name(name), self._names[name]
        ours, theirs = self._scan("A", name), self._scan("B", other)
        self._note_steps(name, "steps", "A", np.setdiff1d(ours.step_column, theirs.step_column))
        self._note_steps(other, "steps", "B", np.setdiff1d(theirs.step_column, ours.step_column))
        # Where no rule named a mask, padding is only a guess, so a difference in it is noted.
        if checks_padding := not (ours.masks or theirs.masks):
            ours, theirs = map(_with_attention_mask, (ours, theirs), self.attention_masks)
        steps, previous = np.intersect1d(ours.step_column, theirs.step_column), None
        for step in map(int, steps):
            calls_a, calls_b = _by_call(ours.at(step)), _by_call(theirs.at(step))
            order = self.order.at(stream.stage, step)
            for key in (key for key in calls_a if key in calls_b):
                try:
                    pair = self._pair(calls_a[key], calls_b[key], order)
                    yield pair.measure(self.precisions, self.scale, checks_padding, previous)
                    previous = pair if stream.kind == "state_dict" else None
                except LayoutError as error:
                    self._note(name, "layout", "both", step, str(error))
                except ShapeError as error:
                    self._note(name, "shape", "both", step, str(error))
                    yield _mismatch(calls_a[key], f"its shape is {error}")
            if extra := sorted(calls_a.keys() ^ calls_b.keys()):
                for key in extra:
                    run, own_name = ("A", name) if key in calls_a else ("B", other)
                    self._note(own_name, "calls", run, step)
                if step not in (*ours.partial_steps, *theirs.partial_steps):
                    counts = f"{len(calls_a)} in A and {len(calls_b)} in B"
                    beside = calls_a.get(extra[0]) or calls_a[max(calls_a)]
                    found = _mismatch(beside, f"the number of its calls in this step is {counts}")
                    yield found._replace(call=extra[0][0], repeat=extra[0][1])
            advance(self.a.recorded_bytes(name) // len(steps))

    def _pair(self, ours: Records, theirs: Records, order: list[int] | None) -> RecordPair:
        attempts = [int(records.table["attempt"][0]) for records in (ours, theirs)]
        self.crosses_attempts |= attempts[0] != attempts[1]
        ranks = [sizes[n] for sizes, n in zip(self._world_sizes, attempts, strict=True)]
        return RecordPair(ours, theirs, ranks, order)

    def _note_steps(self, name: str, reason: Reason, run: str, steps: NDArray[np.int64]) -> None:
        if len(steps := np.unique(steps)):
            found = Unpaired(name, reason, run, len(steps), int(steps[0]), int(steps[-1]))
            self._unpaired[name, reason, run] = found

    def _note(self, name: str, reason: Reason, run: str, step: int, detail: str = "") -> None:
        first = Unpaired(name, reason, run, 0, step, step, detail)
        found = self._unpaired.setdefault((name, reason, run), first)
        found.count, found.last_step = found.count + 1, step


def _mismatch(records: Records, detail: str) -> Measurement:
    found = Difference(math.inf, detail=detail, is_mismatch=True)
    return Measurement.of(records.part(0).stream, records.table[0], found)


def _by_call(records: Records) -> dict[tuple[int, int], Records]:
    """Group one step's records by call and repeat. A group has a record for each rank."""
    keys = records.table[["call", "repeat"]].tolist()
    if len(set(keys)) == 1:
        return {keys[0]: records}
    indexes = sorted(range(len(keys)), key=keys.__getitem__)
    return {key: records[list(group)] for key, group in groupby(indexes, keys.__getitem__)}


def _tensor_name(reader: RunReader, name: str) -> str:
    """Return a stream's name without that of its reduction."""
    source = Source.of(reader, name)
    return name.removesuffix(f"@{source.summary or source.reduction}")


def _attention_masks(reader: RunReader) -> dict[str, MaskStream]:
    """Return the recorded `attention_mask` of each stage whose batches have exactly one."""
    found = defaultdict(list)
    for stream in map(reader.stream_name, reader.streams):
        if stream.kind == "batch" and is_attention_mask(stream.name):
            found[stream.stage].append(MaskStream(reader.parts(str(stream))))
    return {stage: masks[0] for stage, masks in found.items() if len(masks) == 1}


def _with_attention_mask(records: Records, masks: Mapping[str, MaskStream]) -> Records:
    part = records.parts[0]
    is_whole = part.info.layout == "batch" and not part.info.reduce
    if not is_whole or part.stream.stage not in masks or is_attention_mask(part.stream.name):
        return records
    attempts = np.unique(records.table["attempt"]).tolist()
    return replace(records, masks=dict.fromkeys(attempts, masks[part.stream.stage]))
