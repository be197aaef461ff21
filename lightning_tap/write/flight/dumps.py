"""The flight recorder's thread, which examines each step and writes those around a trigger.

It never takes the lock of training's step log: training may hold that while it waits for the memory
that only this thread gives back. A dump has a log and parts of its own. Its bytes go to the parts
as its steps come, but the steps are published together, so a commit has all of it or none.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_tap.config.settings import Window
from lightning_tap.format.names import StreamName
from lightning_tap.write.buffers import MemoryBudget
from lightning_tap.write.flight.alarm import SPIKE, Alarm
from lightning_tap.write.flight.buffers import BufferedStep, StepBuffer
from lightning_tap.write.sink import StreamSpec
from lightning_tap.write.staging import STALLED, Staging
from lightning_tap.write.steps import Step, StepLog
from lightning_tap.write.stream import PartFactory, StreamWriter
from lightning_tap.write.threads import ThreadGroup

_MOST_UNDUMPED = 100  # triggers that are listed after the last dump
_NO_DEVICE = torch.device("meta")

_log = logging.getLogger(__name__)


class Dumps:
    """All methods but `stream` run on the one thread."""

    def __init__(
        self,
        windows: Sequence[Window],
        budget: MemoryBudget,
        parts: PartFactory,
        threads: ThreadGroup,
        commit: Callable[[], object],
        notify: Callable[[str], object],
    ) -> None:
        self._steps: list[Step] = []
        self._triggers: list[dict[str, Any]] = []
        self.log = StepLog(self._steps.append)
        self.pool = budget.window
        self.examined_count = -1
        self._parts, self._threads, self._commit, self._notify = parts, threads, commit, notify
        self._staging = Staging(budget, threads, lambda reason: None)
        self._alarm = Alarm(windows[0].spike)
        self._most = windows[0].max_dumps
        self._longest_after = max(window.after for window in windows)
        self._held: list[StepBuffer] = []
        self._latest_step: BufferedStep | None = None
        self._trigger_count: int | None = None
        self._latest_trigger = (-1, "")
        self._dumped = self._undumped = 0

    @property
    def is_under_way(self) -> bool:
        """Whether a dump has begun and is not published yet."""
        return bool(self._triggers)

    def stream(self, name: StreamName, spec: StreamSpec) -> StreamWriter:
        """Make the stream that takes a buffered stream's dumps."""
        return StreamWriter(name, spec, self.log, self._staging, self._parts, self._threads.fail)

    def examine(self, step: BufferedStep) -> None:
        """Take the next step."""
        if step is self._latest_step:  # an interrupt can hand it over twice
            return
        self._latest_step = step
        noticed = self._alarm.reason(step)
        if noticed and not (noticed == SPIKE and self._triggers):
            self._add_trigger(step, noticed)
        for reason in step.reasons:
            self._add_trigger(step, reason)
        self._held += step.buffers.values()
        if step.is_too_large:
            self._release(lambda held: held in step.buffers.values())
        if self._trigger_count is not None:
            self._release(self._write_if_in_dump)
            if step.count >= self._trigger_count + self._longest_after:
                self.finish()
        self.release_before(step.count)
        with self._threads.lock:
            self.examined_count = step.count
            self._threads.notify()

    def dump_now(self, reason: str) -> None:
        """Make the latest step a trigger, and publish the dump without the steps after it."""
        if latest := self._latest_step:
            self.examine(BufferedStep(latest.count, latest.stage, latest.step, reasons=[reason]))
            self.finish()

    def release_before(self, count: int, up_to: int = -1) -> None:
        """Release the steps that lie before the window of a step, and all up to a count."""
        self._release(lambda held: held.count < max(count - held.window.before, up_to + 1))

    def finish(self) -> None:
        """Publish the dump that is under way, if there is one."""
        steps, triggers = self._steps.copy(), self._triggers
        self._steps.clear()
        self._triggers = []
        for trigger in triggers:
            if numbers := [step.number for step in steps if step.stage == trigger["stage"]]:
                trigger.update(first_step=min(numbers), last_step=max(numbers))
        if steps or triggers:
            _log.debug("Dumped %d steps for %s", len(steps), triggers)
            self.log.publish(steps, triggers)
            self._commit()

    def _add_trigger(self, step: BufferedStep, reason: str) -> None:
        if (step.count, reason) == self._latest_trigger:
            return
        self._latest_trigger = step.count, reason
        trigger = {"stage": step.stage, "step": step.step, "reason": reason}
        trigger |= {"first_step": None, "last_step": None}
        # The last dump is reserved for a trigger that is likely to end the run.
        allowed = self._most
        if reason in (SPIKE, STALLED) and allowed > 1:
            allowed -= 1
        if self._dumped < allowed:
            self._dumped += 1
            self._trigger_count = step.count
            self._triggers.append(trigger)
        elif self._undumped < _MOST_UNDUMPED:
            self._undumped += 1
            self.log.publish([], [trigger])
            self._notify(
                f"The flight recorder has used up its {self._most} dumps, so a trigger ({reason}) "
                "is listed, but its steps are not written: raise max_dumps in window"
            )

    def _write_if_in_dump(self, held: StepBuffer) -> bool:
        assert self._trigger_count is not None
        if not -held.window.before <= held.count - self._trigger_count <= held.window.after:
            return False
        self.log.begin(held.stage, held.step, held.position)
        for record in held.records:
            signature = record.signature._replace(device=_NO_DEVICE)  # one part for all devices
            numbers = record.call, record.repeat, record.order
            record.stream.append_bytes(signature, record.content.slices, *numbers)
        self.log.end()
        return True

    def _release(self, is_done: Callable[[StepBuffer], bool]) -> None:
        all_held, self._held = self._held, []
        for held in all_held:
            if not is_done(held):
                self._held.append(held)
                continue
            buffers, held.buffers, held.records, held.capacity = held.buffers, [], [], 0
            for buffer in buffers:
                self.pool.give(len(buffer.bytes), buffer)

    def clear(self) -> None:
        """Let go of the memory. The thread has ended."""
        self._held, self._latest_step = [], None
        for part in self.log.parts:
            part.clear()
