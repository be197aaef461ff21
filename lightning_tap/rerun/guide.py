"""`Rerun`: leads a tap through the source's steps, sets each one up, and checks its numbers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture import conditions, generators, kind
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.optimizers import Loop, Optimization, OptimizerWatcher
from lightning_tap.capture.snapshots import Guide
from lightning_tap.capture.trigger_values import local_values
from lightning_tap.errors import ConfigError, NotRecordedError, TapError
from lightning_tap.format.index import Position
from lightning_tap.format.snapshots import LASTING, RERUN
from lightning_tap.read.reader import RunReader
from lightning_tap.rerun import checks
from lightning_tap.rerun.originals import Originals
from lightning_tap.rerun.reach import RecordedSteps, Step
from lightning_tap.rerun.restore import StateLoad, state_of_step
from lightning_tap.tensors import nesting
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.sink import RecordSink


class Rerun(Guide):
    """One rank's rerun. For each of `steps`, a loop calls `go_to`, trains it, and calls `check`.

    The session calls it at the very points at which `Snapshots` recorded the source.
    """

    def __init__(
        self,
        reader: RunReader,
        wanted: int | Iterable[int] | None,
        whole_windows: bool,
        collate: Callable[[Any], Any] | None,
        tolerance: float | None,
    ) -> None:
        self.recorded, self.originals = RecordedSteps(reader), Originals(reader, collate)
        self.steps = self.recorded.choose(wanted, whole_windows)
        self.step = self.steps[0]
        """The one under way."""
        self.ranks = Ranks()
        self.on_step_done: Callable[[int], None] = lambda count: None
        self.undo = UndoStack()
        """Gives the user's objects their state back."""
        self.has_opened = self.has_begun = self.has_records = False
        self.has_diverged = self.is_finished = False
        self.largest: checks.Difference | None = None
        self.why_not_exact: str | None = None
        self._reader, self._tolerance = reader, tolerance
        attempts = reader.view.root.attempts
        sizes = {attempts[step.attempt].world_size for step in self.steps}
        if len(sizes) > 1:
            raise ConfigError(
                f"these steps were trained by {' and by '.join(map(str, sorted(sizes)))} ranks: "
                "rerun those of each attempt by themselves"
            )
        (self.world_size,) = sizes
        self._comparer = checks.Comparer()
        self._conditions: Mapping[str, Any] = {}
        self._load: StateLoad | None = None
        self._has_backup = False
        self._schedulers_follow = True
        self._snapshot_step = self._update = 0
        self._losses: list[float] = []
        self._norms: list[float] = []

    # The start

    def require_ranks(self, count: int) -> None:
        """Refuse a job that has another number of ranks than the source had."""
        if count != self.world_size:
            raise ConfigError(
                f"these steps were trained by {self.world_size} ranks, but this job has {count}: "
                f"call rerun on each, as under torchrun --nproc-per-node {self.world_size}"
            )

    def take_over(self, loop: Loop, layers: Layers, ranks: Ranks) -> Loop:
        """Refuse what can't give the source's values, before the new run is opened."""
        self.require_ranks(ranks.world_size)
        self.ranks, self._layers, self._optimization = ranks, layers, loop.optimization
        self.originals.rank = ranks.rank
        self._accelerators = generators.accelerators_of(layers.root)
        if setup := self.originals.setup(self.step.number):
            checks.check_classes(setup["layers"], conditions.classes_of(layers))
            ours = conditions.class_names(loop.optimization().unwrapped())
            if ours != setup["optimizers"]:
                raise ConfigError(
                    f"the optimizers are {ours}, but were {setup['optimizers']}: give those that "
                    "were recorded, in the same order"
                )
        flags, states = conditions.flags_of(layers), generators.get_states(self._accelerators)
        self.undo.push(lambda: conditions.set_flags(layers, flags))
        self.undo.push(lambda: generators.set_states(states, self._accelerators))
        self._read(self.step)
        return replace(loop, optimization=self._recordable, update_count=lambda: self._update)

    def connect(self, watcher: OptimizerWatcher, sink: RecordSink) -> None:
        self._watcher, self._sink = watcher, sink
        watcher.listen(self)

    def attach(self, undo: UndoStack) -> None:
        self.has_opened = True

    def _recordable(self) -> Optimization:
        """Leave out schedulers that lag behind, as one that waits for validation does."""
        given = self._optimization()
        return given if self._schedulers_follow else replace(given, schedulers=())

    # Each step

    def go_to(self, step: Step) -> None:
        """Get ready for a step. Call this before any callback sees it."""
        if self.has_begun:
            self._read(step)
        self.has_begun = True
        if self._load and not self._has_backup:
            self._has_backup = True
            self.undo.push(self._load.backup().apply)
        self.load_snapshot()
        if recorded := self._conditions:
            states = recorded.get("generators_at_start", recorded)
            generators.set_states(states, self._accelerators)

    def _read(self, step: Step) -> None:
        self.step, self._losses, self._norms, self._load = step, [], [], None
        lasting = {key: self._conditions[key] for key in LASTING if key in self._conditions}
        own = self.originals.conditions(step.number)
        self._conditions = {**lasting, **own} if own else {}
        self._update = self._conditions.get("update", step.position.global_step)
        if not step.has_snapshot:
            return
        if self._conditions:  # a snapshot may leave out the parameters that were frozen
            conditions.set_flags(self._layers, self._conditions)
        given = self._optimization()
        self._load = state_of_step(
            self._reader,
            step.number,
            self._layers.root,
            given.optimizers,
            given.schedulers,
            given.scaler,
            self.ranks.rank,
        )
        if self._load.cast:
            raise NotRecordedError(self._load.cast)
        self._snapshot_step, setup = step.number, self.originals.setup(step.number)
        if setup.get("is_lazy"):
            self._load.leave_lazy_layers()
        here = conditions.environment(self._accelerators, self.world_size)
        self.why_not_exact = checks.why_not_exact(setup.get("environment"), here)

    def load_snapshot(self) -> None:
        """Load this step's snapshot, if it has one."""
        if self._load:
            self._load.apply()

    def next_step(self) -> tuple[int, Position, bool]:
        return self.step.number, self.step.position, self.step.is_wanted

    def begin_step(self, step: kind.Step) -> None:
        self._is_training = step.stage == "train"
        if self._is_training and self._conditions:
            ours = conditions.scheduler_steps(self._optimization())
            self._schedulers_follow = ours == self._conditions["scheduler_steps"]

    def before_forward(self, batch: Any) -> None:
        if not (self._is_training and (recorded := self._conditions)):
            return
        conditions.set_flags(self._layers, recorded)
        pairs = zip(self._watcher.optimizers, recorded["hyperparameters"], strict=False)
        for optimizer, groups in pairs:
            conditions.set_hyperparameters(optimizer, groups)
        generators.set_states(recorded, self._accelerators)

    def on_loss(self, loss: Any) -> None:
        if self._is_training:
            self._losses.append(_number(loss))

    def before_update(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        done = len(self._norms)
        for groups in self._conditions.get("updates", [])[done : done + 1]:
            conditions.set_hyperparameters(optimizer, groups)
        self._update += not done
        self._norms.append(_number(conditions.gradient_norm(optimizer)))

    def check(self) -> None:
        """Compare the step that has just ended with the source's. All ranks raise, or none.

        Raises:
            TapError: A number differs by more than is allowed.
        """
        ours = [(self.ranks.rank, each, self._is_allowed(each)) for each in self._differences()]
        for rank, difference, is_allowed in chain.from_iterable(self.ranks.gather(ours)):
            if not is_allowed:
                self.has_diverged = True
                on_rank = f" on rank {rank}" if self.world_size > 1 else ""
                hint = f" Rounding does not explain that, although {self.why_not_exact}."
                raise TapError(
                    f"The rerun differs from {self._reader.path} at step {self.step.number}"
                    f"{on_rank}: {difference.text}.{hint if self.why_not_exact else ''} "
                    f"{checks.CAUSES}"
                )
            self.largest = max(self.largest or difference, difference)
        origin = {
            "path": self._reader.path,
            "run_id": self._reader.view.root.run_id,
            "approximate": self.largest is not None,
            "difference": self.largest.size if self.largest else 0.0,
        }
        self._sink.note(RERUN, origin)
        self.has_records |= self.step.is_wanted
        self.is_finished = self.step is self.steps[-1]
        self.on_step_done(1)

    def _differences(self) -> list[checks.Difference]:
        number, found = self.step.number, []
        if losses := list(map(_number, self.originals.losses(number))):
            found += self._comparer.differences(checks.LOSS, self._losses, losses)
        if self._conditions:
            norms = list(map(_number, self.originals.gradient_norms(number)))
            found += self._comparer.differences(checks.GRADIENT_NORM, self._norms, norms)
        return found

    def _is_allowed(self, difference: checks.Difference) -> bool:
        if self._tolerance is not None:
            return difference.size <= self._tolerance and self._tolerance > 0
        if not self.why_not_exact:
            return False
        rounding = self.originals.rounding(self.step.attempt)
        since = self.step.number - self._snapshot_step
        return difference.size <= checks.allowed_by_rounding(difference.what, rounding, since)


def _number(value: Any) -> float:
    """Make one number of a loss or a norm, the same from its tensor as from its record."""
    leaves = [leaf for _, leaf in nesting.leaves(value)]
    tensors = [local_values(x).cpu() if isinstance(x, torch.Tensor) else x for x in leaves]
    return sum(
        torch.as_tensor(each, dtype=torch.float64, device="cpu").sum().item()
        for each in tensors
        if not isinstance(each, str | None)
    )
