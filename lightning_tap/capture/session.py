"""One stretch of recording from a model: the engine under `Recorder` and `ActivationTap`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap.capture import batches, compiled, graphs, health, hooks, reports
from lightning_tap.capture.activations import Activations
from lightning_tap.capture.calls import in_backward
from lightning_tap.capture.outlet import Outlet
from lightning_tap.capture.plan import NOTHING, Plan, Target, group
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.scaling import LossScale
from lightning_tap.capture.states import Optimization, States
from lightning_tap.capture.updates import Unclipped, UpdateWatch, parameters_of
from lightning_tap.errors import ConfigError, warn
from lightning_tap.format.index import Position
from lightning_tap.tensors import nesting
from lightning_tap.write.writer import Writer

_STATE_KINDS = {"state_dict", "optimizer", "rng"}
_GRADIENT_KINDS = {"input_grad", "output_grad", "param_grad"}


class Session:
    """Hooks a model, is told of each step, moves `progress` on, and in the end closes `writer`."""

    def __init__(
        self, plan: Plan, writer: Writer, progress: Progress, stages: Sequence[str]
    ) -> None:
        self.writer = writer
        progress.run_id, progress.attempt = writer.opening.run_id, writer.opening.attempt
        progress.path, progress.steps = writer.path, dict(writer.next_steps)
        self.progress = progress
        self.in_step = False
        self.stage = ""
        """The stage of the latest step; empty before the first."""
        self._plan = plan
        self.outlet = Outlet(writer)
        self._scale = LossScale()
        self._activations = Activations(self.outlet, self._scale)
        self._states = States(plan.layers, self.outlet)
        self._coverage = reports.Coverage(plan, progress.counts.get("train", 0))
        self._updates: UpdateWatch | None = None
        self._undo = ExitStack()
        self._due = NOTHING
        self._calls: Counter[tuple[str, str]] = Counter()
        self._state_taken: set[str] = set()
        self._updated = self._closed = self._counts_steps = False
        self._kinds = {kind for target in plan.targets for kind in target.rule.record}
        held = [t for t in plan.targets if t.rule.window and t.on_this_rank]
        self._window_stages = {stage for target in held for stage in target.stages}
        self._stages, self._begun = stages, set[str]()
        try:
            self._attach(stages)
        except BaseException:
            self.close(failed=True)
            raise
        if self.writer.verbose:
            reports.print_start(plan, stages, writer)

    def _attach(self, stages: Sequence[str]) -> None:
        here = [t for t in self._plan.targets if t.on_this_rank and set(t.stages) & set(stages)]
        by_layer = group(here).by_layer
        self._undo.callback(compiled.unregister, self._activations)
        for layer, kinds in by_layer.items():
            hooks.attach(self._undo, self._activations, layer, self._plan.module(layer), kinds)
        if by_layer:
            compiled.forget_graphs()
        if self._kinds & {"input_grad", "output_grad"}:
            self._undo.callback(graphs.watch_backward())

    def watch_training(self, given: Optimization, own_loop: bool) -> None:
        """Follow the loss scale and, in a loop that the user wrote, the optimizers' updates."""
        scaler_class = type(given.scaler) if given.scaler else GradScaler
        if self._kinds & _GRADIENT_KINDS:
            self._undo.callback(self._scale.watch(scaler_class))
        self._counts_steps = not given.optimizers
        if own_loop and given.optimizers:
            self._updates = UpdateWatch(
                given.optimizers, self._scale, scaler_class, self._wanted, self.before_update
            )
            self._undo.callback(self._updates.close)

    def _wanted(self) -> list[Tensor]:
        return list(self._states.selected(self._due.by_kind.get("param_grad", ())))

    def count(self, stage: str) -> int:
        """Return the number of the next step's update, or of its pass."""
        if stage == "train" and self._updated:
            self._updated = False
            self.move_count("train")
        return self.progress.counts.get(stage, 0)

    def settled_progress(self) -> Progress:
        """Return the progress, with the latest step's update counted."""
        self.count("train")
        return self.progress

    def move_count(self, stage: str, to: int | None = None) -> None:
        """Go on to the next update or pass, or to a given one."""
        current = self.progress.counts.get(stage, 0)
        if to != current:
            self.progress.counts[stage] = current + 1 if to is None else to
            self._state_taken.discard(stage)

    def begin_step(self, stage: str, position: Position, batch_idx: int) -> None:
        """Begin the stage's next step."""
        self.end_step()
        writer = self.writer
        if stage not in self._begun:
            self._begun.add(stage)
            writer.expect_streams(self._plan.stream_count(self._stages, self._begun))
        count = self.count(stage)
        writer.begin_step(
            stage, writer.next_steps.get(stage, 0), position, stage in self._window_stages
        )
        self.stage = stage
        self.outlet.begin_step(stage)
        self._due = self._plan.due(stage, count, batch_idx) if writer.is_open else NOTHING
        self._coverage.note(stage, self._due)
        self._calls.clear()
        self._states.begin_step()
        if self._updates:
            self._updates.forget()
        self._activations.begin_step(self._due)
        self.in_step = True

    def before_forward(self, batch: Any, given: Optimization) -> None:
        """Record what the step starts from: its batch and, once in an update or pass, the state."""
        due = self._due
        for targets in due.structures("batch"):
            batches.record_batch(self.outlet, targets, batch)
        if self.stage in self._state_taken or _STATE_KINDS.isdisjoint(due.by_kind):
            return
        self._state_taken.add(self.stage)
        for targets in due.structures("state_dict"):
            self._states.record_state_dict(targets)
        for targets in due.structures("optimizer") if given.optimizers else ():
            self._states.record_optimization(targets, given)
        for targets in due.variants("rng"):
            batches.record_generators(self.outlet, targets[0], self._plan.layers.root)

    def record_loss(self, loss: Any) -> None:
        """Record a loss. LBFGS gives several in a step."""
        for targets in self._due.variants("loss"):
            self._record_call("loss", "loss", targets[0], loss)
        if self.stage in self._window_stages and (number := health.loss_number(loss)) is not None:
            self.writer.watch(number, is_loss=True)

    def trigger(self, reason: str) -> None:
        """Have the flight recorder write the steps around the latest."""
        if not any(target.rule.window for target in self._plan.targets):
            raise ConfigError(
                "trigger() needs a flight recorder: add window: {before: 8} to a rule"
            )
        if not isinstance(reason, str):
            raise ConfigError(f"reason={reason!r:.40}: write text, as in trigger('accuracy fell')")
        if not self.writer.trigger(reason[:200]) and self._window_stages and self.writer.is_open:
            warn("trigger() writes nothing: it came before the flight recorder's first step")

    def save(self, name: str, value: Any) -> None:
        """Record a value of the user's. With no rule for `custom`, every one is recorded."""
        if not isinstance(name, str):
            raise ConfigError(f"save takes a name first, not {name!r:.40}: write save('x', x)")
        targets: list[Target | None] = [group[0] for group in self._due.variants("custom")]
        targets += [None] * ("custom" not in self._kinds)
        recomputed = in_backward() and torch.is_grad_enabled()
        for path, leaf in nesting.leaves(value, name) if targets else ():
            if not (recomputed and self._calls["forward", path]):
                self._calls["forward", path] += not in_backward()
                for target in targets:
                    self._record_call("custom", path, target, leaf)

    def _record_call(self, kind: str, name: str, target: Target | None, value: Any) -> None:
        name += target.ending if target else ""
        self._calls[kind, name] += 1
        self.outlet.emit(kind, name, target, value, self._calls[kind, name] - 1)

    def before_update(
        self,
        optimizer: Optimizer,
        scaler: GradScaler | None,
        unclipped: Mapping[Tensor, Unclipped],
    ) -> None:
        """Record the gradients that an optimizer is about to use, and end the update's window."""
        self._updated = True
        for targets in self._due.variants("param_grad"):
            self._states.record_gradients(targets, optimizer, scaler, unclipped)
        if scaler and scaler.is_enabled():
            self.writer.note_loss_scale()
        elif self.stage in self._window_stages:
            for number in health.gradient_numbers(parameters_of(optimizer)):
                self.writer.watch(number, is_loss=False)

    def end_step(self, partial: bool = False) -> None:
        """End the step, if one is under way. `partial` says that an exception ended it."""
        if not self.in_step:
            return
        self.in_step = False
        self._activations.end_step()
        self._scale.end_step()
        if self._scale.scaler:
            self.writer.note_loss_scale()
        if partial:
            self.writer.trigger("exception")
        try:
            self._states.end_step()
        finally:
            self.writer.end_step(partial)
        if not partial:
            self.progress.steps[self.stage] = self.writer.next_steps[self.stage]
            if self.stage == "train" and self._counts_steps:
                self._updated = True

    def expect_updates(self, total: int) -> None:
        """Say after a step how many updates the run will have, to warn if the disk is too small."""
        if size := self._coverage.project(self.outlet, self.count("train"), total):
            self.writer.expect_bytes(size)

    def close(self, failed: bool = False, stages: Sequence[str] = ()) -> None:
        """Unhook the model and commit. `stages` are those that should have had steps."""
        if self._closed:
            return
        self._closed = True
        try:
            with self._undo:
                self.end_step(partial=failed)
        finally:
            self.count("train")
            self._due = NOTHING
            self.writer.close(failed)
        if self.writer.has_failed:
            return
        if self.writer.verbose:
            reports.print_end(self.writer, self._coverage.seconds())
        if not failed:
            resumed = self.writer.opening.attempt > 0
            reports.warn_of_replaced(self._plan)
            self.outlet.warn_of_missing(self._coverage.expected(stages, resumed))
