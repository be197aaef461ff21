"""`Session`: recording from a model. Both taps, the recorder and the dry run are built on it."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat import CompatibilityError, torch_api
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture import batches, compiled, graphs, hooks, trigger_values
from lightning_tap.capture.activations import SAVED, SAVED_WITH_GRADIENT, Activations
from lightning_tap.capture.autocast import PrecisionWatcher
from lightning_tap.capture.coverage import Coverage
from lightning_tap.capture.logs import LogFunction, LogQueue
from lightning_tap.capture.manual_updates import UnsteppedGradients, WeightProbe
from lightning_tap.capture.optimizers import (
    Optimization,
    Unclipped,
    UpdateWatcher,
    parameters_of,
    without_forwarders,
)
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.rules import NO_RULES, RuleSet, index_rules
from lightning_tap.capture.sample_ids import SampleIdRecorder
from lightning_tap.capture.sample_norms.tracker import SampleNorms
from lightning_tap.capture.scaling import LossScale, left_in_gradients
from lightning_tap.capture.states import States
from lightning_tap.capture.updates import WeightChanges
from lightning_tap.errors import ConfigError, warn
from lightning_tap.format.index import Position
from lightning_tap.tensors import nesting
from lightning_tap.write.sink import RecordSink

_STATE_KINDS = {"state_dict", "optimizer", "rng"}
_ACTIVATION_GRADIENTS = {"input_grad", "output_grad"}


class Session:
    """Hooks a model, records each step that it is told of, and advances `progress`.

    Making one changes nothing; `attach` does, and `close` undoes it. A signal handler may ask for
    `progress` or end the step between any two lines, so each change to the progress is one
    assignment of an absolute number, and `end_step` can be entered again while it runs.
    """

    def __init__(
        self,
        rule_set: RuleSet,
        sink: RecordSink,
        progress: Progress,
        stages: Sequence[str],
        sample_id: str | None = None,
        name: str = "tap",
        log: LogFunction | None = None,
    ) -> None:
        self.in_step = False
        self.save_handle: Tensor | None = None
        """The handle by which a compiled graph finds this session, to save a user's tensors."""
        self.coverage = Coverage(rule_set)
        self._rule_set, self._sink, self._progress, self._stages = rule_set, sink, progress, stages
        self._logs = LogQueue(sink, name, log)
        self._router = router = StreamRouter(sink, self.coverage, self._logs)
        self._scale = LossScale(router)
        self.activations = Activations(
            router, self.coverage, self._scale, "custom" in rule_set.kinds
        )
        self._states = States(rule_set.layers, router, self.coverage)
        self._changes = WeightChanges(self._states, router)
        self._norms = SampleNorms(rule_set.layers, router, sink, self._scale)
        self._ids = None if sample_id is None else SampleIdRecorder(sample_id, router)
        self._id_stages = {stage for rule in rule_set.rules for stage in rule.stages} or {"train"}
        self._updates: UpdateWatcher | None = None
        self._unstepped = UnsteppedGradients(self._scale, self._wanted, self._record_gradients)
        self._probe: WeightProbe | None = None
        self._precision = PrecisionWatcher(sink)
        self._undo = UndoStack()
        windowed = [rule for rule in rule_set.rules if rule.settings.window and rule.on_this_rank]
        self._window_stages = {stage for rule in windowed for stage in rule.stages}
        self._begun_stages: set[str] = set()
        self._counts_steps = self._watches_backward = False
        self._next_update = progress.counts.get("train", 0)
        """The count of the next training step, which is one more once an optimizer has stepped."""
        self._state_counts: dict[str, int] = {}
        """For each stage, the update or pass whose state was recorded last."""

        self._step = 0
        self._active = NO_RULES
        self._losses: Counter[str] = Counter()
        self._is_ending = self._is_partial = False

    @property
    def stage(self) -> str:
        """The stage of the latest step; empty before the first."""
        return self._router.stage

    def attach(self) -> None:
        """Hook the model."""
        rule_set, undo = self._rule_set, self._undo
        here = [r for r in rule_set.rules if r.on_this_rank and set(r.stages) & set(self._stages)]
        by_layer = index_rules(here).by_layer
        undo.push(self.activations.end_step)
        undo.push(self._precision.end_step)
        self.save_handle = compiled.register(undo, self.activations)
        for layer, kinds in by_layer.items():
            hooks.hook_layer(undo, self.activations, layer, rule_set.module(layer), kinds)
        if norm_rules := index_rules(here).by_kind.get("sample_grad_norm"):
            self._norms.attach(undo, norm_rules)
        if by_layer:
            compiled.forget_graphs()
        if rule_set.kinds & _ACTIVATION_GRADIENTS:
            self._watch_backward()
        else:  # for save(grad=True), which in compiled code can't ask for it
            with suppress(CompatibilityError):
                self._watch_backward()

    def _watch_backward(self) -> None:
        if not self._watches_backward:
            torch_api.require("next_node_number", "current_node", "view_base", "version")
            graphs.watch_backward(self._undo, self.activations.gradients.on_backward)
            self._watches_backward = True

    def watch_training(
        self, given: Optimization, own_loop: bool, counts_updates: bool = True
    ) -> None:
        """Follow the loss scale and the gradients.

        Args:
            own_loop: Nothing will call `before_update`, so the optimizers must be watched.
            counts_updates: In such a loop, nothing will call `set_count` either.
        """
        undo, kinds = self._undo, self._rule_set.kinds
        optimizers = [without_forwarders(optimizer) for optimizer in given.optimizers]
        scaler_class = type(given.scaler) if given.scaler else GradScaler
        self._scale.watch(undo, scaler_class)  # whatever the kinds, since `save` may want gradients
        if "update" in kinds:
            self._changes.attach(undo, optimizers)
        if "param_grad" in kinds:
            self._unstepped.attach(undo, optimizers)
        self._counts_steps = not optimizers
        if own_loop and optimizers:
            self._updates = UpdateWatcher(
                optimizers, self._router, self._scale, self._wanted, self.before_update
            )
            self._updates.attach(undo, scaler_class, "param_grad" in kinds)
            self._probe = WeightProbe(self._sink, optimizers) if counts_updates else None

    def watch_layers(self, is_on: bool) -> None:
        """Within a step, stop or go on recording the calls of layers."""
        self.activations.layers = self._active.by_layer if is_on and self.in_step else {}

    def _wanted(self) -> Collection[Tensor]:
        rules = self._active.by_kind.get("param_grad")
        return self._states.selected(rules) if rules and self._sink.is_open else ()

    def count(self, stage: str) -> int:
        """Return the number of the next step's update, or of its pass."""
        return self._next_update if stage == "train" else self._progress.counts.get(stage, 0)

    def set_count(self, stage: str, count: int) -> None:
        """Say which update or pass the stage's next step belongs to."""
        self._progress.counts[stage] = count
        if stage == "train":
            self._next_update = count

    def progress(self, step_is_done: bool = False) -> Progress:
        """Return what a resume goes on from: the step under way if it is not done, or the next."""
        steps, counts = dict(self._progress.steps), dict(self._progress.counts)
        if step_is_done or not self.in_step:
            counts["train"] = self._next_update
        if step_is_done and self.in_step:
            steps[self.stage] = self._step + 1
            if self._counts_steps:
                counts["train"] = self._progress.counts["train"] + 1
        return replace(self._progress, steps=steps, counts=counts)

    def begin_step(self, stage: str, position: Position, batch_idx: int) -> None:
        """Begin the stage's next step."""
        self.end_step()
        sink, count = self._sink, self.count(stage)
        if stage not in self._begun_stages:
            self._begun_stages.add(stage)
            sink.expect_streams(self._rule_set.stream_count(self._stages, self._begun_stages))
            self._precision.begin_step(self._rule_set.layers.root)
        self.set_count("train", self._next_update)
        self._step = sink.next_step(stage)
        sink.begin_step(stage, self._step, position, stage in self._window_stages)
        self._router.stage = stage
        self._active = self._rule_set.active(stage, count, batch_idx) if sink.is_open else NO_RULES
        self.coverage.note_step(stage, self._active)
        self._losses.clear()
        self._states.begin_step()
        if self._updates:
            self._updates.forget()
        self._unstepped.expects_update = stage == "train" and not self._counts_steps
        self._unstepped.has_recorded = False
        self._logs.begin_step(position.global_step)
        self.in_step = True
        self._router.summaries.begin_step()
        self.activations.begin_step(self._active)
        self._norms.begin_step(self._active.by_kind.get("sample_grad_norm", ()))

    def before_forward(self, batch: Any, given: Optimization) -> None:
        """Record what the step starts from: its batch and, once in an update or pass, the state."""
        active, count = self._active, self._progress.counts.get(self.stage, 0)
        if probe := self._running_probe():
            with self._router.device_errors():
                probe.begin_step()
        id_count = self._ids.record(batch) if self._ids and self.stage in self._id_stages else None
        self._norms.note_batch(batch, id_count)
        batches.record_batch(self._router, self.coverage, active, batch)
        if self._state_counts.get(self.stage) == count or _STATE_KINDS.isdisjoint(active.by_kind):
            return
        self._state_counts[self.stage] = count
        with self._router.device_errors():
            for rules in active.structures("state_dict"):
                self._states.record_state_dict(rules)
            if given.optimizers:
                for rules in active.structures("optimizer"):
                    self._states.record_optimization(rules, given)
            batches.record_generators(self._router, active, self._rule_set.layers)

    def record_loss(self, loss: Any) -> None:
        """Record a loss. LBFGS gives several in a step."""
        for rule, *_ in self._active.variants("loss"):
            name = "loss" + rule.suffix
            self._losses[name] += 1
            self._router.route("loss", name, rule).record(loss, self._losses[name] - 1)
        if self.stage in self._window_stages and self._sink.is_open:
            with self._router.device_errors():
                if (number := trigger_values.loss_number(loss)) is not None:
                    self._sink.watch(number, is_loss=True)

    def trigger(self, reason: str) -> None:
        """Have the flight recorder write the steps around the latest."""
        if not any(rule.settings.window for rule in self._rule_set.rules):
            raise ConfigError(
                "trigger() needs a flight recorder: add window: {before: 8} to a rule"
            )
        if not isinstance(reason, str):
            raise ConfigError(f"reason={reason!r:.40}: write text, as in trigger('accuracy fell')")
        if not self._sink.trigger(reason[:200]) and self._window_stages and self._sink.is_open:
            warn("trigger() writes nothing: it came before the flight recorder's first step")

    def save(self, name: str, value: Any, grad: bool = False) -> None:
        """Record a value of the user's, and with `grad` the gradients of its tensors."""
        if not isinstance(name, str):
            raise ConfigError(f"save takes a name first, not {name!r:.40}: write save('x', x)")
        if "custom" in self._active.by_kind or "custom" not in self._rule_set.kinds:
            if grad:
                self._watch_backward()
            for path, leaf in nesting.leaves(value, name):
                self.activations.on_save(path, SAVED_WITH_GRADIENT if grad else SAVED, leaf)

    def before_update(
        self,
        optimizer: Optimizer,
        scaler: GradScaler | None,
        unclipped: Mapping[Tensor, Unclipped],
    ) -> None:
        """Record the gradients that an optimizer is about to use, and count the update."""
        self._count_update()
        self._counts_steps = False
        if self._probe:
            self._probe.note_update()
        if not self._sink.is_open:
            return
        if "param_grad" in self._active.by_kind and not self._unstepped.has_recorded:
            scale = left_in_gradients(scaler, optimizer)
            self._record_gradients(parameters_of(optimizer), scale, unclipped)
        with self._router.device_errors():
            self._changes.before_update(self._active.variants("update"), optimizer)
            if scaler and scaler.is_enabled():
                self._sink.note_loss_scale()
            elif self.stage in self._window_stages:
                for number in trigger_values.gradient_numbers(parameters_of(optimizer)):
                    self._sink.watch(number, is_loss=False)

    def _record_gradients(
        self,
        parameters: Sequence[Tensor],
        scale: Tensor | None,
        unclipped: Mapping[Tensor, Unclipped] | None = None,
    ) -> None:
        with self._router.device_errors():
            for rules in self._active.variants("param_grad"):
                self._states.record_gradients(rules, parameters, scale, unclipped or {})

    def _running_probe(self) -> WeightProbe | None:
        is_needed = self.stage == "train" and not self._counts_steps and self._sink.is_open
        return self._probe if is_needed else None

    def _notice_updates_by_hand(self) -> None:
        """Have schedules count steps if the weights change while no optimizer steps."""
        if not (probe := self._running_probe()):
            return
        with self._router.device_errors():
            probe.end_step()
        if probe.has_changed():
            self._counts_steps = True
            self._next_update += probe.steps_since_update
            warn(
                "The weights change without a step() of the optimizers, so schedules count steps "
                "instead of updates. If another optimizer makes the updates, give that one too"
            )

    def _count_update(self) -> None:
        self._next_update = self._progress.counts.get("train", 0) + 1

    def end_step(self, partial: bool = False) -> None:
        """End the step, if one is under way. `partial` says that an exception ended it."""
        if self.in_step:
            if not partial:  # An error in these leaves the step open, to be ended as partial.
                self._changes.end_step()
                self._router.summaries.end_step()
                self._progress.steps[self.stage] = self._step + 1
                if self.stage == "train" and self._counts_steps:
                    self._count_update()
            self._is_partial, self._is_ending, self.in_step = partial, True, False
        if not self._is_ending:
            return
        self.activations.end_step()
        self._norms.end_step()
        self._changes.forget()
        self._scale.end_step()
        self._precision.end_step()
        if self._scale.scaler:
            self._sink.note_loss_scale()
        try:
            if self._is_partial:
                self._sink.trigger("exception")
            self._router.summaries.end_step(is_partial=True)
            self._states.end_step()
        finally:
            self._sink.end_step(self._is_partial)
        self._is_ending = False
        self._unstepped.expects_update = True
        if not self._is_partial:
            self._notice_updates_by_hand()
            self.report_arrivals()

    def report_arrivals(self, is_last: bool = False) -> None:
        """Log the numbers that have reached the host, and warn of what they show."""
        self._logs.send(is_last)
        self._norms.warn_of_problems()

    def close(self, failed: bool = False) -> None:
        """End the step and unhook the model. It is safe to repeat, and calls into no device."""
        try:
            self.end_step(partial=failed)
        finally:
            self._undo.close()
        self.set_count("train", self._next_update)
        self._active = NO_RULES

    def warn_of_missing(self, resumed: bool) -> None:
        """Warn of what the rules select and has got no record."""
        self.coverage.warn_of_missing(self._stages, resumed)
