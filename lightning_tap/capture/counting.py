"""Counting updates, for the schedules of a loop that keeps no count of its own."""

from collections import deque
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tap._compat import torch_api
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.optimizers import OptimizerWatcher, parameters_of
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.trigger_values import local_values
from lightning_tap.errors import warn
from lightning_tap.write.sink import Download, RecordSink

_SAMPLED_PARAMETERS, _SAMPLED_ELEMENTS = 7, 32


class UpdateCounter(Kind):
    """Counts the steps in which an optimizer steps, or all training steps if none ever does."""

    def __init__(self, first: int, watcher: OptimizerWatcher, router: StreamRouter) -> None:
        self._watcher, self._router = watcher, router
        self._weights = WeightSamples(router.sink, watcher)
        self._current = self._next = first
        self._is_by_hand = False
        watcher.listen(self)

    @property
    def counts_steps(self) -> bool:
        """Whether there is no optimizer to wait for, so that each training step counts."""
        return self._is_by_hand or not self._watcher.optimizers

    def count(self, step_is_done: bool = False) -> int:
        """Return the number of the next training step's update."""
        is_counted = step_is_done and self.counts_steps and self._router.stage == "train"
        return self._current + 1 if is_counted else self._next

    def begin_step(self, step: Step) -> None:
        self._current = self._next

    def before_forward(self, batch: Any) -> None:
        if self._needs_samples():
            with self._router.device_errors():
                self._weights.begin_step()

    def after_update(self, optimizer: Optimizer, is_given: bool) -> None:
        self._next, self._is_by_hand = self._current + 1, False
        self._weights.note_update()

    def finish_step(self) -> None:
        self._next = self.count(step_is_done=True)
        if not self._needs_samples():
            return
        with self._router.device_errors():
            self._weights.end_step()
        if self._weights.has_changed():
            self._next += self._weights.steps_since_update
            self._current, self._is_by_hand = self._next - 1, True
            warn(
                "The weights change without a step() of the optimizers, so schedules count steps "
                "instead of updates. If another optimizer makes the updates, add it to the list "
                "that the Recorder was given, or to trainer.optimizers"
            )

    def _needs_samples(self) -> bool:
        return self._router.stage == "train" and not self.counts_steps and self._router.sink.is_open


class WeightSamples:
    """Notices weights that change while no optimizer steps, without waiting for their device.

    A change through `.data` leaves no trace but the values, so a few of those are compared. That
    happens only once a run of steps without an update is longer than any before it.
    """

    def __init__(self, sink: RecordSink, watcher: OptimizerWatcher) -> None:
        self._sink, self._watcher = sink, watcher
        self._idle_steps = self._usual_idle_steps = 0
        self._has_seen_update = False
        self._samples: deque[list[Download]] = deque()

    @property
    def steps_since_update(self) -> int:
        """How many training steps have ended after the one with the latest update."""
        return self._idle_steps - int(self._has_seen_update)

    def note_update(self) -> None:
        """Note that an optimizer steps."""
        self._usual_idle_steps = max(self._usual_idle_steps, self._idle_steps, 1)
        self._idle_steps, self._has_seen_update = 0, True
        self._samples.clear()

    def begin_step(self) -> None:
        """Take the first sample, before the first training step's forward pass."""
        if not (self._samples or self._has_seen_update):
            self._sample()

    def end_step(self) -> None:
        """Count a training step."""
        self._idle_steps += 1
        if self._idle_steps > self._usual_idle_steps:
            self._sample()

    def has_changed(self) -> bool:
        """Say whether most of the sampled parameters differ between two samples that have arrived.

        Some change without any update, as an embedding with `max_norm` does.
        """
        while len(self._samples) > 1:
            first, later = ([each.result() for each in self._samples[i]] for i in (0, 1))
            pairs = [(a, b) for a, b in zip(first, later, strict=False) if a is not None]
            if any(b is None for _, b in pairs):
                return False
            del self._samples[1]
            if 2 * sum(b is not None and a.tobytes() != b.tobytes() for a, b in pairs) > len(pairs):
                return True
        return False

    def _sample(self) -> None:
        parameters = [
            parameter
            for optimizer in self._watcher.optimizers
            for parameter in parameters_of(optimizer)
            if parameter.requires_grad
            and not (nn.parameter.is_lazy(parameter) or parameter.is_meta)
        ]
        smallest = sorted(parameters, key=Tensor.numel)[:_SAMPLED_PARAMETERS]
        with torch_api.disable_dispatch_modes():
            pieces = [local_values(p).reshape(-1)[:_SAMPLED_ELEMENTS].float() for p in smallest]
        sample = [self._sink.download(piece) for piece in pieces if piece.numel()]
        if self._samples and len(self._samples[0]) != len(sample):  # as when lazy ones are made
            self._samples.clear()
        self._samples.append(sample)
