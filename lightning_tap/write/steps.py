"""The steps that records belong to, from their beginning until a commit takes them.

Training notes only a few numbers for each record, in its part's `log`. The commit thread expands
them into rows of the index, all at once. It takes published steps alone, so it needs no lock that
training may hold, and never sees half a step.
"""

import struct
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_tap.config.values import STAGES
from lightning_tap.format.index import Position
from lightning_tap.write.part import PartWriter

pack_entry = struct.Struct("4I").pack
"""Packs a record's step serial, call, repeat and order. The lengths of its folded axes follow."""

_ENTRY_BYTES = 24  # with one folded axis
_STEP = struct.Struct("IHH5q")
_STEP_FIELDS = np.dtype(
    [
        ("serial", "u4"),
        ("stage", "u2"),
        ("is_partial", "u2"),
        ("number", "i8"),
        ("position", "i8", 4),
    ]
)
_STAGES = ("", *STAGES)

T = TypeVar("T")
Trigger = Mapping[str, Any]
ExpandRows = Callable[[], NDArray[np.int64]]


class Step(NamedTuple):
    """A step. Records that come after its end make another, with the next serial."""

    serial: int
    stage: str
    number: int
    position: Position
    is_partial: bool = False
    logged_bytes: int = 0
    """The size of all entries up to its end."""


class Published(NamedTuple):
    """What a commit takes from a log."""

    last_steps: dict[str, int]
    partial_steps: list[tuple[str, int]]
    triggers: list[Trigger]
    rows: dict[PartWriter, ExpandRows]


class StepLog:
    """Numbers steps and their records. `on_end` is to publish each step once its bytes are in."""

    def __init__(self, on_end: Callable[[Step], None]) -> None:
        self.lock = threading.RLock()
        """Held while a record is copied, and while a step begins or ends."""
        self.is_open = True
        self.serial = 0
        """That of the step under way; 0 between steps, and once the log is closed."""
        self.order = 0
        """How many records the latest step has."""
        self.parts: list[PartWriter] = []
        self.published_count = 0
        self._on_end = on_end
        self._step = Step(0, "", -1, Position())
        self._published = bytearray()
        self._triggers: deque[Trigger] = deque()
        self._logged_bytes = self._published_bytes = self._taken_bytes = self._first_order = 0

    @property
    def pending_bytes(self) -> int:
        """About how much memory the entries take that no commit has taken."""
        return self._logged_bytes - self._taken_bytes

    def begin(self, stage: str, number: int, position: Position, order: int = 0) -> None:
        """Begin a step. Call this and `end` under `lock`."""
        if self.is_open:
            self._step = Step(self._step.serial + 1, stage, number, position)
            self.order = self._first_order = order
            self.serial = self._step.serial

    def end(self, is_partial: bool = False) -> None:
        """End the step, if one is under way. After an interrupt, this can be called again."""
        if self.serial:
            self._logged_bytes += _STEP.size + _ENTRY_BYTES * (self.order - self._first_order)
            self._on_end(Step(*self._step[:4], is_partial, self._logged_bytes))
            self.serial = 0

    def in_a_step(self, action: Callable[[], T]) -> T | None:
        """Do something under `lock`, in the step under way or else in the last; not if closed."""
        with self.lock:
            if self.serial:
                return action()
            try:
                self.begin(*self._step[1:4], order=self.order)
                return action() if self.is_open else None
            finally:
                self.end()

    def close(self) -> None:
        """Take no more records, and drop the step that is under way."""
        self.is_open, self.serial = False, 0

    def publish(self, steps: Sequence[Step], triggers: Sequence[Trigger] = ()) -> None:
        """Let the next commit take these steps, all or none. Any thread may call this."""
        self._published += b"".join(
            _STEP.pack(s.serial, _STAGES.index(s.stage), s.is_partial, s.number, *s.position)
            for s in steps
        )
        self._triggers.extend(triggers)
        if steps:
            self._published_bytes = steps[-1].logged_bytes
        self.published_count += 1

    def take(self) -> Published:
        """Take all that is published. For the commit thread."""
        # In the opposite order to `publish`, so that a trigger never comes before its steps.
        self._taken_bytes = self._published_bytes
        triggers = [self._triggers.popleft() for _ in range(len(self._triggers))]
        table = np.frombuffer(bytes(self._published), _STEP_FIELDS)
        del self._published[: table.nbytes]
        last = {_STAGES[stage]: step for stage, step in table[["stage", "number"]].tolist()}
        partial_steps = table[table["is_partial"] > 0][["stage", "number"]].tolist()
        taken = Published(last, [(_STAGES[s], step) for s, step in partial_steps], triggers, {})
        if not len(table):
            return taken
        for part in self.parts.copy():
            # A copy of the log, since training can't append to memory that an array looks at.
            entries = np.frombuffer(bytes(part.log), np.int64).reshape(-1, 2 + part.folded)
            count = np.searchsorted(entries.view(np.uint32)[:, 0], table["serial"][-1], "right")
            if len(entries := entries[:count]):
                del part.log[: entries.nbytes]
                taken.rows[part] = partial(_index_rows, entries, part.committed_rows, table)
                part.committed_rows += int(entries[:, 2:].prod(axis=1).sum())
        return taken


def _index_rows(
    entries: NDArray[np.int64], first_row: int, steps: NDArray[Any]
) -> NDArray[np.int64]:
    """Expand a part's entries into the columns of `format.index`."""
    serial, call, repeat, order = entries.view(np.uint32)[:, :4].T
    dims = entries[:, 2:]
    counts = dims.prod(axis=1)
    stop = first_row + counts.cumsum()
    step = steps[np.searchsorted(steps["serial"], serial)]
    return np.column_stack(
        [step["number"], call, repeat, stop - counts, stop, order, step["position"], dims]
    )
