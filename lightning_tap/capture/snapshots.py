"""Recording what `rerun` needs beyond the ordinary kinds, as hidden streams."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_tap.capture import conditions, generators
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.optimizers import Loop, OptimizerWatcher
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.rules import ActiveRules, ResolvedRule, RuleSet
from lightning_tap.config.settings import Rule
from lightning_tap.format.index import Position
from lightning_tap.format.names import IN_WINDOW, STRUCTURE
from lightning_tap.format.snapshots import CONDITIONS, GRAD_NORM, SNAPSHOT
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.sink import RecordSink


class Guide(Kind):
    """Leads a session through the steps of another run, for a rerun."""

    def take_over(self, loop: Loop, layers: Layers, ranks: Ranks) -> Loop:
        """Check the model before the run is opened, and return the loop that the session sees."""
        raise NotImplementedError

    def connect(self, watcher: OptimizerWatcher, sink: RecordSink) -> None:
        """Meet the session's parts."""
        raise NotImplementedError

    def next_step(self) -> tuple[int, Position, bool]:
        """Return the number and position of the step that begins, and whether to record it."""
        raise NotImplementedError


def may_be_rerun(rules: ActiveRules) -> bool:
    """Say whether rules record the kinds that a rerun needs, whether or not that is their aim."""
    kinds = ("state_dict", "optimizer", "batch")
    has_all = "loss" in rules.by_kind and all(_first_whole(rules, kind) for kind in kinds)
    return has_all or any(rule.is_for_snapshots for rule in rules.rules)


class Snapshots(Kind):
    """Marks the steps whose whole state is recorded, and adds its conditions to each batch."""

    def __init__(self, rule_set: RuleSet, watcher: OptimizerWatcher, router: StreamRouter) -> None:
        self._layers, self._world_size = rule_set.layers, rule_set.world_size
        self._watcher, self._router = watcher, router
        self._accelerators = generators.accelerators_of(self._layers.root)
        self._step: Step | None = None
        self._rule: ResolvedRule | None = None
        """The rule that records this step's batch, whose window the conditions share."""
        self._conditions: dict[str, Any] = {}
        self._lasting: dict[str, Any] = {}
        self._marked_update: int | None = None
        watcher.listen(self)

    def begin_step(self, step: Step) -> None:
        self._step, self._conditions = step, {}
        self._rule = _first_whole(step.rules, "batch") if step.stage == "train" else None
        if self._rule:
            self._generators_at_start = generators.get_states(self._accelerators)

    def before_forward(self, batch: Any) -> None:
        if not (self._rule and self._step):
            return
        states = generators.get_states(self._accelerators)
        known = {} if self._mark_snapshot(self._step) else self._lasting
        self._lasting = states | conditions.flags_of(self._layers)
        self._conditions = {
            "update": self._step.due_count,
            **{key: value for key, value in self._lasting.items() if known.get(key) != value},
            "memory_orders": conditions.memory_orders(batch),
            "scheduler_steps": conditions.scheduler_steps(self._watcher.given),
            "hyperparameters": list(map(conditions.hyperparameters_of, self._watcher.optimizers)),
            "updates": [],
        }
        if states != self._generators_at_start:  # a callback has drawn from them
            self._conditions["generators_at_start"] = self._generators_at_start

    def _mark_snapshot(self, step: Step) -> bool:
        """Note how the step is trained, if its whole state is recorded. Say whether it is."""
        rules = [_first_whole(step.rules, kind) for kind in ("state_dict", "optimizer")]
        if not all(rules) or self._marked_update == step.due_count:
            return False
        self._marked_update = step.due_count
        setup = {
            "layers": conditions.classes_of(self._layers),
            "is_lazy": any(is_lazy(parameter) for _, parameter in self._layers.parameters()),
            "optimizers": conditions.class_names(self._watcher.optimizers),
            "environment": conditions.environment(self._accelerators, self._world_size),
            "trainer": self._watcher.loop.describe(),
        }
        self._record(SNAPSHOT, rules, setup)
        return True

    def before_update(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        if self._conditions:
            updates = self._conditions["updates"]
            with self._router.device_errors():
                norm = conditions.gradient_norm(optimizer)
                self._record(GRAD_NORM, [self._rule], norm, repeat=len(updates))
                updates.append(conditions.hyperparameters_of(optimizer))

    def finish_step(self) -> None:
        recorded, self._conditions = self._conditions, {}
        if recorded:
            self._record(CONDITIONS, [self._rule], recorded)

    def _record(
        self, name: str, rules: Sequence[ResolvedRule | None], value: Any, repeat: int = 0
    ) -> None:
        """Record a value that is written only if the records of all these rules are."""
        windowed = next((rule for rule in rules if rule and rule.settings.window), None)
        if windowed:
            settings = Rule(record=("custom",), window=windowed.settings.window)
            name, windowed = name + IN_WINDOW, replace(windowed, settings=settings)
        self._router.route(STRUCTURE, name, windowed).record(value, 0, repeat)


def _first_whole(rules: ActiveRules, kind: str) -> ResolvedRule | None:
    """Return a rule that keeps all of a kind unchanged, and if possible one without a window."""
    for rule in rules.by_kind.get(kind, ()):
        selection, settings = rule.selection, rule.settings
        has_all = kind == "batch" or ("" in selection.included and not selection.excluded)
        if has_all and not (settings.reduce or settings.dtype):
            return rule
    return None
