"""Which steps of a run can be rerun, and which others must be trained to get there."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import ConfigError, NotRecordedError
from lightning_tap.format.index import Position
from lightning_tap.format.snapshots import CONDITIONS, GRAD_NORM, SNAPSHOT
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import is_among
from lightning_tap.read.stream import Stream, records_of

LOSS = "train/loss/loss"

_ADVICE = "Record with snapshot_every=200, which keeps all that a rerun needs"


@dataclass(frozen=True)
class Step:
    """A training step of the source."""

    number: int
    position: Position
    attempt: int
    has_snapshot: bool
    is_wanted: bool
    """Whether to record it. The others only lead up to one that is."""
    has_update: bool | None
    """Whether an optimizer stepped in it; None if the run doesn't say."""


class RecordedSteps:
    """The training steps whose batches all ranks have recorded."""

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        if not (batches := reader.structures("batch", "train")):
            raise NotRecordedError(f"{reader.path} has no training batches to rerun. {_ADVICE}")
        if LOSS not in reader:
            raise NotRecordedError(
                f"{reader.path} has no losses, so a rerun could not be checked. Record the kind "
                "'loss', as snapshot_every does, and have each training step return its loss, or "
                "give it to recorder.loss()"
            )
        self._rows = self._on_all_ranks(batches)
        self._snapshots = _steps_of(reader.structures(SNAPSHOT, "train")) or self._with_states()
        if not self._snapshots:
            raise NotRecordedError(
                f"{reader.path} has no step with the state of the whole model and its optimizers, "
                f"in their own dtypes. {_ADVICE}"
            )
        self._with_conditions = _steps_of(reader.structures(CONDITIONS, "train"))
        self._with_updates = _steps_of(reader.structures(GRAD_NORM, "train"))

    def _on_all_ranks(self, streams: Sequence[Stream]) -> dict[int, tuple[int, Position]]:
        """Map each step that every rank has a record of to its attempt and its position."""
        table = np.concatenate([records_of(stream).table[_COLUMNS] for stream in streams])
        table = np.unique(table)  # a flight recorder may hold a step a second time
        _, firsts, counts = np.unique(table["step"], return_index=True, return_counts=True)
        attempts = self._reader.view.root.attempts
        return {
            step: (attempt, Position(*position))
            for (step, _, attempt, *position), count in zip(
                table[firsts].tolist(), counts.tolist(), strict=True
            )
            if count == attempts[attempt].world_size
        }

    def _with_states(self) -> set[int]:
        """Find the starting points of a run from a release that marked none."""
        if any("snapshot_every" in each.settings for each in self._reader.view.root.attempts):
            return set()
        weights, optimizers = (
            _steps_of(self._reader.structures(kind, "train"))
            for kind in ("state_dict", "optimizer")
        )
        return weights & optimizers

    def choose(self, wanted: int | Iterable[int] | None, whole_windows: bool) -> list[Step]:
        """List the steps to train, in order, from the snapshot before each wanted step.

        `whole_windows` is for a trainer that looks at all batches of an update before the first.

        Raises:
            NotRecordedError: A step can't be rerun.
        """
        possible = self._possible(whole_windows)
        chosen = _chosen(wanted, possible)
        needed: set[int] = set()
        for number in chosen:
            needed.add(number)
            while number not in self._snapshots and number - 1 not in needed:
                needed.add(number := number - 1)
        is_wanted = set(chosen).__contains__
        return [self._step(number, is_wanted(number)) for number in sorted(needed)]

    def _possible(self, whole_windows: bool) -> list[int]:
        # A step may return no loss. Its conditions then say whether it made an update.
        can_be_checked = set(self._reader[LOSS].steps) | self._with_conditions
        usable = (self._rows.keys() & can_be_checked) - set(
            self._reader.partial_steps.get("train", ())
        )
        possible: list[int] = []
        for number in sorted(usable):
            if number in self._snapshots or possible[-1:] == [number - 1]:
                possible.append(number)
        if whole_windows:
            return [number for number in possible if self._has_whole_window(number)]
        return possible

    def _has_whole_window(self, number: int) -> bool:
        return self.window(number)[-1] in self._with_updates or not self._with_conditions

    def window(self, number: int) -> list[int]:
        """List the steps from one to the last that is recorded of the same update."""
        first, numbers = self._step(number), [number]
        while (step := self.after(numbers[-1])) and (step.attempt, step.position.global_step) == (
            first.attempt,
            first.position.global_step,
        ):
            numbers.append(step.number)
        return numbers

    def after(self, number: int) -> Step | None:
        """Return the step that follows one, if it is recorded."""
        return self._step(number + 1) if number + 1 in self._rows else None

    def _step(self, number: int, is_wanted: bool = False) -> Step:
        attempt, position = self._rows[number]
        has_update = number in self._with_updates if number in self._with_conditions else None
        return Step(number, position, attempt, number in self._snapshots, is_wanted, has_update)


_COLUMNS = ["step", "rank", "attempt", *Position._fields]


def _steps_of(streams: Iterable[Stream]) -> set[int]:
    return {step for stream in streams for step in stream.steps}


def _chosen(wanted: int | Iterable[int] | None, possible: list[int]) -> list[int]:
    """Return the wanted steps in order, or raise if one of them is not possible."""
    numbers = np.array(possible, np.int64)
    if wanted is None:
        wanted = possible or [0]
    elif not isinstance(wanted, range):  # a range may be too long to list
        try:
            many = wanted if isinstance(wanted, Iterable) else [wanted]
            wanted = sorted(set(map(operator.index, many)))
        except TypeError:
            raise ConfigError(
                f"steps={wanted!r:.40}: write step numbers, such as range(120, 125)"
            ) from None
    if not wanted:
        raise ConfigError("steps is empty: write step numbers, such as range(120, 125)")
    found: list[int] = numbers[is_among(numbers, wanted)].tolist()
    is_found = set(found).__contains__
    if (missing := next((step for step in wanted if not is_found(step)), None)) is None:
        return found
    raise NotRecordedError(
        f"step {missing} can't be rerun: that needs a snapshot at or before it, and the batch and "
        f"loss of every step from there. {_nearest(missing, numbers)}"
    )


def _nearest(step: int, possible: NDArray[Any]) -> str:
    if not len(possible):
        return f"No step of this run has them. {_ADVICE}"
    spans = np.split(possible, np.flatnonzero(np.diff(possible) > 1) + 1)
    near = [s for s in spans if s[0] < step][-1:] + [s for s in spans if s[0] > step][:1]
    listed = " and ".join(f"{s[0]} to {s[-1]}" if len(s) > 1 else str(s[0]) for s in near)
    return f"The nearest steps that can be rerun are {listed}"
