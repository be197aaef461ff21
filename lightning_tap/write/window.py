"""The flight recorder: the last steps stay in memory, and are written only around a trigger.

It runs on the packer's thread, which gives it the records of the streams that have a window. A dump
goes to its parts as its steps come, but they are finished together, so a commit has all or none.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.config.settings import Window
from lightning_tap.write.alarm import SPIKE, Alarm
from lightning_tap.write.budget import WINDOW_SHARE
from lightning_tap.write.segments import Piece, Row, Step
from lightning_tap.write.streams import Streams

DEVICE_FAILURE, STALLED = "device failure", "device stalled"

_MOST_UNDUMPED = 100  # triggers that are listed after the last dump

_log = logging.getLogger(__name__)


def memory_for(step_bytes: Mapping[Window, int]) -> int:
    """Return the `host_memory`, in whole MiB, for windows with these step sizes."""
    # The steps before a trigger, the trigger's own, and the one that is arriving.
    held = sum((window.before + 2) * size for window, size in step_bytes.items())
    return (int(held / WINDOW_SHARE) // 2**20 + 1) * 2**20


@dataclass(eq=False)
class _HeldStep:
    """One step's records for one window."""

    step: Step
    window: Window
    size: int = 0
    """The bytes of its records, also of those for which there was no room."""
    records: list[tuple[Any, NDArray[np.uint8]]] = field(default_factory=list)

    def is_before_window_of(self, count: int) -> bool:
        return self.step.count < count - self.window.before


class FlightRecorder:
    """Holds steps, and examines each when it ends.

    Args:
        commit: Asks for a commit.
        notify: Takes a warning for the user, and for an error also what happens if it is ignored.
    """

    def __init__(
        self,
        windows: Sequence[Window],
        host_memory: int,
        streams: Streams,
        commit: Callable[[], object],
        notify: Callable[..., object],
    ) -> None:
        self.triggers: list[dict[str, Any]] = []
        """Those that a commit may show."""
        self.dumped_bytes = self.peak_bytes = 0
        self._host_memory, self._limit = host_memory, int(host_memory * WINDOW_SHARE)
        self._streams, self._commit, self._notify = streams, commit, notify
        self._alarm, self._most_dumps = Alarm(windows[0].spike), windows[0].max_dumps
        self._longest_after = max(window.after for window in windows)

        self._held: list[_HeldStep] = []
        self._arriving: dict[Window, _HeldStep] = {}
        self._unfinished: NDArray[np.uint8] | None = None
        """The record that has only some of its pieces."""
        self._spare: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        """The memory of the step that left last, by size. New pages cost more than the copy."""
        self._used = 0
        self._sizes: dict[Window, list[int]] = {window: [0, 0, 0] for window in windows}
        """The bytes of the first step, of the second, and of the largest."""
        self._step_is_too_large = self._is_too_small = self._has_reported_size = False

        self._latest: Step | None = None
        self._latest_trigger = (-1, "")
        self._trigger_count: int | None = None
        self._dump_triggers: list[dict[str, Any]] = []
        self._dump_steps: list[Step] = []
        self._dumps = self._undumped = 0

    def hold(self, step: Step, row: Row, content: NDArray[np.uint8]) -> None:
        """Copy a record of the step under way, or a piece of one."""
        record = row[0]
        piece = record if isinstance(record, Piece) else Piece(record, 0, record.size)
        signature, window = piece.signature, piece.signature.stream.spec.window
        assert window
        if not (held := self._arriving.get(window)):
            held = self._arriving[window] = _HeldStep(step, window)
        if not piece.start:
            self._drop_unfinished()
            held.size += signature.size
            self._unfinished = self._allocate(signature.size, step.count)
        if (memory := self._unfinished) is not None:
            memory[piece.start : piece.start + piece.size] = content
            if piece.is_last:
                held.records.append(((signature, *row[1:]), memory))
                self._unfinished = None

    def examine(self, step: Step) -> None:
        """Take the end of a step. Its triggers apply to the latest step that has a window."""
        if not (step.in_window or step.reasons or self._arriving):
            return
        self._latest = step if step.in_window else self._latest
        arrived, self._arriving = list(self._arriving.values()), {}
        self._drop_unfinished()
        self._free_spare()
        records = [(row[0], memory) for held in arrived for row, memory in held.records]
        noticed = self._alarm.reason(step, records)
        self._held += arrived
        if self._step_is_too_large:
            self._release(lambda held: held in arrived)
        self._step_is_too_large = False
        self._note_sizes(step.count, arrived)
        is_news = noticed and not (noticed == SPIKE and self._dump_triggers)
        self._advance([noticed, *step.reasons] if noticed and is_news else step.reasons)

    def dump_now(self, reason: str) -> None:
        """Make the latest finished step a trigger, and end the dump without the steps after it."""
        self._advance([reason])
        self._finish_dump()

    def finish(self) -> None:
        """End the dump that is under way, since there will be no more steps."""
        self._finish_dump()
        self._report_size()

    def clear(self) -> None:
        """Let go of the memory."""
        self._held, self._arriving, self._unfinished = [], {}, None
        self._spare.clear()

    def _advance(self, reasons: Sequence[str]) -> None:
        """Add triggers to the latest step, write what is in a dump, and drop what is too old."""
        if not (step := self._latest):
            return
        for reason in reasons:
            self._add_trigger(step, reason)
        if self._trigger_count is not None:
            self._release(self._write_if_in_dump)
            if step.count >= self._trigger_count + self._longest_after:
                self._finish_dump()
        self._release(lambda held: held.is_before_window_of(step.count))

    def _add_trigger(self, step: Step, reason: str) -> None:
        if (step.count, reason) == self._latest_trigger:
            return
        self._latest_trigger = step.count, reason
        trigger = {"stage": step.stage, "step": step.number, "reason": reason}
        trigger |= {"first_step": None, "last_step": None}
        # The last dump is reserved for a trigger that is likely to end the run.
        allowed = self._most_dumps
        if reason in (SPIKE, STALLED) and allowed > 1:
            allowed -= 1
        if self._dumps < allowed:
            self._dumps += 1
            self._trigger_count = step.count
            self._dump_triggers.append(trigger)
        elif self._undumped < _MOST_UNDUMPED:
            self._undumped += 1
            self.triggers.append(trigger)
            self._notify(
                f"The flight recorder has used up its {self._most_dumps} dumps, so a trigger "
                f"({reason}) is listed, but its steps are not written: raise max_dumps in window"
            )

    def _write_if_in_dump(self, held: _HeldStep) -> bool:
        assert self._trigger_count is not None
        if not -held.window.before <= held.step.count - self._trigger_count <= held.window.after:
            return False
        serials = [self._streams.dumps.serial_of(held.step)]
        for row, memory in held.records:
            self._streams.append(row, memory[None], serials, None)
            self.dumped_bytes += len(memory)
        self._dump_steps.append(held.step)
        return True

    def _finish_dump(self) -> None:
        steps, triggers = self._dump_steps, self._dump_triggers
        self._dump_steps, self._dump_triggers = [], []
        for trigger in triggers:
            if numbers := [step.number for step in steps if step.stage == trigger["stage"]]:
                trigger.update(first_step=min(numbers), last_step=max(numbers))
        if steps or triggers:
            _log.debug("Dumped %d steps for %s", len(steps), triggers)
            self._streams.dumps.finish()
            self.triggers += triggers
            self._commit()

    def _allocate(self, size: int, count: int) -> NDArray[np.uint8] | None:
        """Find memory for a record, by dropping the oldest steps if need be."""
        while not self._step_is_too_large:
            if spare := self._spare.get(size):
                return spare.pop()
            if self._used + size > self._limit:
                self._free_spare()
            if self._used + size <= self._limit:
                self._used += size
                self.peak_bytes = max(self.peak_bytes, self._used)
                return np.empty(size, np.uint8)
            unneeded = [held for held in self._held if held.is_before_window_of(count)]
            self._is_too_small |= not unneeded
            self._step_is_too_large = not self._held
            self._release((unneeded or self._held)[:1].__contains__)
        return None

    def _release(self, is_done: Callable[[_HeldStep], bool]) -> None:
        all_held, self._held = self._held, []
        for held in all_held:
            if is_done(held):
                for _, memory in held.records:
                    self._spare[len(memory)].append(memory)
                held.records = []
            else:
                self._held.append(held)

    def _free_spare(self) -> None:
        self._used -= sum(size * len(spare) for size, spare in self._spare.items())
        self._spare.clear()

    def _drop_unfinished(self) -> None:
        if self._unfinished is not None:
            self._used -= len(self._unfinished)
            self._unfinished = None

    def _note_sizes(self, count: int, arrived: Sequence[_HeldStep]) -> None:
        for held in arrived:
            sizes = self._sizes[held.window]
            if count < 2:
                sizes[count] += held.size
            sizes[2] = max(sizes[2], held.size)
        if count == 1:  # say it early, rather than when the window has filled up
            least = sum((w.before + 1) * min(sizes[:2]) for w, sizes in self._sizes.items())
            self._is_too_small |= least > self._limit
        if count > 0:  # the first step has no optimizer state yet
            self._report_size()

    def _report_size(self) -> None:
        if self._is_too_small and not self._has_reported_size:
            self._has_reported_size = True
            largest = {window: sizes[2] for window, sizes in self._sizes.items()}
            self._notify(
                f"The flight recorder's window doesn't fit host_memory={self._host_memory}: a step "
                f"takes up to {sum(largest.values())} bytes. Write "
                f"host_memory='{memory_for(largest) // 2**20}MiB', or lower before, or "
                "hold less (fewer layers, dtype, reduce)",
                "Until then it holds as many steps as fit",
            )
