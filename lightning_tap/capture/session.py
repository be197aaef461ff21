"""`Session`: recording from a model. All taps and the dry run are built on it."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap._compat.signals import signals_held
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture import compiled, graphs, hooks, probe
from lightning_tap.capture.activations import SAVED, SAVED_WITH_GRADIENT, Activations
from lightning_tap.capture.autocast import PrecisionWatcher
from lightning_tap.capture.batches import Batches, Losses, MaskRecorder
from lightning_tap.capture.counting import UpdateCounter
from lightning_tap.capture.coverage import Coverage
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.logs import LogFunction, LogQueue
from lightning_tap.capture.optimizers import Loop, OptimizerWatcher
from lightning_tap.capture.parallelism import Parallelism
from lightning_tap.capture.parameter_gradients import ParameterGradients
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.rules import NO_RULES, RuleSet, index_rules, with_probe
from lightning_tap.capture.sample_ids import SampleIdRecorder
from lightning_tap.capture.sample_norms.tracker import SampleNorms
from lightning_tap.capture.scaling import LossScale
from lightning_tap.capture.snapshots import Guide, Snapshots, may_be_rerun
from lightning_tap.capture.states import States
from lightning_tap.capture.trigger_values import TriggerValues
from lightning_tap.capture.units import unit_candidates
from lightning_tap.capture.updates import Updates
from lightning_tap.config.settings import ACTIVATION_KINDS, PARAMETER_KINDS, TapSettings
from lightning_tap.config.values import PROBE
from lightning_tap.errors import ConfigError, warn
from lightning_tap.format.index import UNKNOWN, Position
from lightning_tap.format.snapshots import FIRST_PROBE
from lightning_tap.format.units import UNITS
from lightning_tap.tensors import nesting
from lightning_tap.write.sink import RecordSink


class Session:
    """Hooks a model, tells the kinds of each step, and advances `progress`.

    Making one changes nothing; `attach` does, and `close` undoes it. A signal handler may ask for
    `progress` or end the step between any two lines, so each change to the progress is one
    assignment of an absolute number, and `end_step` can be entered again while it runs.
    """

    def __init__(
        self,
        rule_set: RuleSet,
        sink: RecordSink,
        progress: Progress,
        loop: Loop,
        settings: TapSettings,
        log: LogFunction | None = None,
        guide: Guide | None = None,
    ) -> None:
        self.in_step = False
        self.save_handle: Tensor | None = None
        """The handle by which a compiled graph finds this session, to save a user's tensors."""
        self.coverage = Coverage(rule_set)
        self.watcher = OptimizerWatcher(loop)
        self.stages = with_probe(loop.stages)
        self.used = index_rules(
            [r for r in rule_set.rules if r.on_this_rank and set(r.stages) & set(self.stages)]
        )
        """The rules that can be due on this rank, in this loop."""
        self._rule_set, self._sink, self._progress, self._loop = rule_set, sink, progress, loop
        self._logs = LogQueue(sink, settings.name, log)
        self._router = router = StreamRouter(sink, self.coverage, self._logs)
        self._scale = LossScale(router)
        self.activations = Activations(
            router, self.coverage, self._scale, "custom" in rule_set.kinds, self._watch_backward
        )
        self._counter = None
        if not loop.update_count:
            first = progress.counts.get("train", 0)
            self._counter = UpdateCounter(first, self.watcher, router)
        self._window_stages = {s for r in self.used.rules if r.settings.window for s in r.stages}
        self._guide, self._probe = guide, settings.probe
        self._latest_training: Step | None = None
        self._kinds = self._make_kinds(settings)
        self._undo = UndoStack()
        self._begun_stages: set[str] = set()
        self._step = Step("", 0, Position(), 0, NO_RULES)
        self._watches_backward = self._is_ending = self._is_partial = False

    def _make_kinds(self, settings: TapSettings) -> list[Kind]:
        """Make those that the rules use. Their order is that of their records in a step."""
        router, sink, watcher, scale = self._router, self._sink, self.watcher, self._scale
        layers, used = self._rule_set.layers, self.used.by_kind
        kinds: list[Kind] = [PrecisionWatcher(layers.root, sink), scale, self.activations]
        if self._guide:  # first, since it sets what the others record
            self._guide.connect(watcher, sink)
            kinds.insert(0, self._guide)
        ids = None
        if settings.sample_id is not None:
            stages = {stage for rule in self._rule_set.rules for stage in rule.stages} - {PROBE}
            kinds.append(ids := SampleIdRecorder(settings.sample_id, stages or {"train"}, router))
        if rules := used.get("sample_grad_norm"):
            kinds.append(SampleNorms(layers, rules, ids, router, scale))
        if "batch" in used:
            kinds.append(Batches(router))
        of_layers = [r for r in self.used.rules if set(r.settings.record) & set(ACTIVATION_KINDS)]
        if any(rule.settings.mask or rule.settings.reduce for rule in of_layers):
            kinds.append(MaskRecorder(of_layers, router))
        if "loss" in used:
            kinds.append(Losses(router))
        if used.keys() & {*PARAMETER_KINDS, "rng"}:
            kinds.append(states := States(layers, watcher, router))
            if "param_grad" in used:
                kinds.append(ParameterGradients(states, watcher, scale, router, self._counts_steps))
            if "update" in used:
                kinds.append(Updates(states, watcher, router))
        if may_be_rerun(self.used):
            kinds.append(Snapshots(self._rule_set, watcher, router))
        if self._window_stages:
            kinds.append(TriggerValues(self._window_stages, watcher, router))
        return [*kinds, self._counter] if self._counter else kinds

    def attach(self) -> None:
        """Hook the model and the optimizers, and patch only as much of torch as the rules need."""
        undo, used, given = self._undo, self.used, self.watcher.given
        # A loop that the user wrote may have a scaler that it doesn't tell of. That can't wait
        # for a save(grad=True), since `scaler.scale(model(x))` looks the method up before it.
        may_be_scaled = (
            self._counter
            or (given.scaler and given.scaler.is_enabled())
            or used.by_kind.keys() - {"input", "output", "batch", "loss"}
        )
        outputs = (rule for rule in used.by_kind.get("output", ()) if not rule.settings.reduce)
        if layers := dict.fromkeys(layer for rule in outputs for layer in rule.hooked):
            self._sink.note(UNITS, unit_candidates(self._rule_set.layers, layers))
        with signals_held():
            self.save_handle = compiled.register(undo, self.activations)
            for layer, kinds in used.by_layer.items():
                hooks.hook_layer(undo, self.activations, layer, self._rule_set.module(layer), kinds)
            for kind in self._kinds:
                undo.push(kind.end_step)
                kind.attach(undo)
            self.watcher.attach(undo, sees_skipped_steps=bool(may_be_scaled))
            if may_be_scaled:
                self._scale.watch(undo, given.scaler_class)
            if used.by_kind.keys() & {"input_grad", "output_grad"}:
                self._watch_backward()

    def _watch_backward(self) -> None:
        """Prepare for the gradients of activations. `save(grad=True)` can ask at any time."""
        if not self._watches_backward:
            torch_api.require("next_node_number", "current_node", "view_base", "version")
            with signals_held():
                graphs.watch_backward(self._undo, self.activations.gradients.on_backward)
                self._scale.watch(self._undo, self.watcher.given.scaler_class)
                self._watches_backward = True

    @property
    def stage(self) -> str:
        """The stage of the latest step; empty before the first."""
        return self._router.stage

    def count(self, stage: str, step_is_done: bool = False) -> int:
        """Return the number of the next step's update, or of its pass."""
        if stage != "train":
            return self._progress.counts.get(stage, 0)
        if self._counter:
            return self._counter.count(step_is_done)
        assert self._loop.update_count
        return self._loop.update_count()

    def _counts_steps(self) -> bool:
        return self._counter.counts_steps if self._counter else not self.watcher.optimizers

    def end_pass(self, stage: str) -> None:
        """Count a pass over the data of a stage other than train."""
        self._progress.counts[stage] = self.count(stage) + 1

    def progress(self, step_is_done: bool = False) -> Progress:
        """Return what a resume goes on from: the step under way if it is not done, or the next."""
        steps, counts = dict(self._progress.steps), dict(self._progress.counts)
        if step_is_done or not self.in_step:
            counts["train"] = self.count("train", step_is_done=self.in_step)
        if step_is_done and self.in_step:
            steps[self.stage] = self._step.number + 1
        return replace(self._progress, steps=steps, counts=counts)

    def begin_step(self, stage: str, position: Position, batch_idx: int) -> None:
        """Begin the stage's next step. If it begins an update, the probe may come first."""
        self.end_step()
        self.watcher.begin_step()
        number, count, is_recorded = self._sink.next_step(stage), self.count(stage), True
        if self._guide:
            number, position, is_recorded = self._guide.next_step()
            batch_idx = batch_idx if position.batch_idx == UNKNOWN else position.batch_idx
        self._progress.counts["train"] = self.count("train")
        is_first = stage not in self._begun_stages
        rules = self._rule_set.active(stage, count, batch_idx, is_first)
        step = Step(stage, number, position, count, rules if is_recorded else NO_RULES)
        if stage == "train":
            before, self._latest_training = self._latest_training, step
            begins_update = not before or before.due_count != count
            if self._probe and begins_update and is_recorded and self._rule_set.is_probed(count):
                self._run_probe(number, position, count)
        self._begin(step)

    def _begin(self, step: Step) -> None:
        sink, stage = self._sink, step.stage
        if stage not in self._begun_stages:
            if not self._begun_stages:  # only now does the model have all its wrappers
                self._router.parallelism = Parallelism.of(self._rule_set)
            self._begun_stages.add(stage)
            sink.expect_streams(self._rule_set.stream_count(self.stages, self._begun_stages))
        sink.begin_step(stage, step.number, step.position, stage in self._window_stages)
        self._step = step if sink.is_open else step._replace(rules=NO_RULES)
        self._router.stage, self._router.rules = stage, self._step.rules
        self.coverage.note_step(stage, self._step.rules)
        logging_step = self._loop.logging_step
        self._logs.begin_step(logging_step(stage) if logging_step else step.position.global_step)
        self.in_step = True
        for kind in self._kinds:
            kind.begin_step(self._step)

    def probe_after_training(self) -> None:
        """Run the probe once more, at the number that the next training step would have."""
        last, self._latest_training = self._latest_training, None
        if self._probe and last:
            self.end_step()
            # A loop whose global_step is not its count of updates doesn't tell it here.
            is_count = last.position.global_step == last.due_count
            global_step = self.count("train") if is_count else UNKNOWN
            position = Position(last.position.epoch, global_step=global_step)
            self._run_probe(last.number + 1, position, count=None)

    def _run_probe(self, number: int, position: Position, count: int | None) -> None:
        assert self._probe
        model = self._rule_set.layers.root
        if not probe.can_run(model):
            return
        if PROBE not in self._begun_stages:
            self._sink.note(FIRST_PROBE, number)
        try:
            self._begin(
                Step(PROBE, number, position, number, self._rule_set.active(PROBE, count, 0))
            )
            self.before_forward(None)
            if (loss := probe.run(self._probe, model, self._loop.precision())) is not None:
                self.record_loss(loss)
            self.end_step()
        except BaseException:
            self.end_step(partial=True)
            raise

    def watch_layers(self, is_on: bool) -> None:
        """Within a step, stop or go on recording the calls of layers."""
        self.activations.layers = self._step.rules.by_layer if is_on and self.in_step else {}

    def before_forward(self, batch: Any, inputs_follow: bool = False) -> None:
        """Record what the step starts from, such as its batch and the weights.

        `inputs_follow` says that the trainer has yet to prepare the batch, and calls `on_inputs`.
        """
        self.watcher.follow()
        for kind in self._kinds:
            kind.before_forward(batch)
        if not inputs_follow:
            self.on_inputs(batch, has_same_rows=True)

    def on_inputs(self, inputs: Any, has_same_rows: bool) -> None:
        """Take the batch as the model gets it, and whether its rows are still the batch's."""
        for kind in self._kinds:
            kind.on_inputs(inputs, has_same_rows)

    def record_loss(self, loss: Any) -> None:
        """Record a loss."""
        for kind in self._kinds:
            kind.on_loss(loss)

    def save(self, name: str, value: Any, grad: bool = False) -> None:
        """Record a value of the user's, and with `grad` the gradients of its tensors."""
        if not isinstance(name, str):
            raise ConfigError(f"save takes a name first, not {name!r:.40}: write save('x', x)")
        if torch_api.is_jit_tracing():  # our copies would become part of the traced program
            return
        if "custom" in self._step.rules.by_kind or "custom" not in self._rule_set.kinds:
            for path, leaf in nesting.leaves(value, name):
                self.activations.on_save(path, SAVED_WITH_GRADIENT if grad else SAVED, leaf)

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

    def end_step(self, partial: bool = False) -> None:
        """End the step, if one is under way. `partial` says that an exception ended it."""
        if self.in_step:
            if not partial:  # An error in these leaves the step open, to be ended as partial.
                self.watcher.finish_step()
                for kind in self._kinds:
                    kind.finish_step()
                self._progress.steps[self.stage] = self._step.number + 1
            self._is_partial, self._is_ending, self.in_step = partial, True, False
        if not self._is_ending:
            return
        if self._scale.scaler:
            self._sink.note_loss_scale()
        try:
            if self._is_partial:
                self._sink.trigger("exception")
            for kind in self._kinds:
                kind.end_step()
        finally:
            self._sink.end_step(self._is_partial)
        self._is_ending = False
        if not self._is_partial:
            self.report()

    def report(self, is_last: bool = False) -> None:
        """Log the numbers that have reached the host, and warn of what they show."""
        self._logs.send(is_last)
        for kind in self._kinds:
            kind.report()

    def close(self, failed: bool = False) -> None:
        """End the step and unhook the model. It is safe to repeat, and calls into no device."""
        try:
            self.end_step(partial=failed)
        finally:
            self._undo.close()
        self._progress.counts["train"] = self.count("train")
