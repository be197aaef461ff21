"""Recording one call of `fit`, `validate`, `test` or `predict`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_tap.callback import trainers
from lightning_tap.callback.metrics import Metrics
from lightning_tap.capture.observe import observe
from lightning_tap.capture.plan import Plan
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.session import Session
from lightning_tap.config.settings import TapSettings
from lightning_tap.errors import warn
from lightning_tap.format.index import UNKNOWN, Position
from lightning_tap.write.opening import ResumeInfo
from lightning_tap.write.writer import Writer


class TrainerCall:
    """Tells a session of a trainer's steps."""

    def __init__(
        self,
        trainer: Any,
        plan: Plan,
        settings: TapSettings,
        progress: Progress,
        origin: ResumeInfo,
    ) -> None:
        self._trainer = trainer
        self._plan = plan
        self._stages = trainers.STAGES_OF_CALL[trainer.state.fn.value]
        path = trainers.run_path(trainer, settings, progress)
        ranks = trainers.ranks(trainer)
        writer = Writer(path, settings, ranks, origin, plan.windows())
        writer.open()
        self.session = Session(plan, writer, progress, self._stages)
        self._metrics = Metrics(trainer, settings.name, writer)
        self._automatic = trainer.lightning_module.automatic_optimization
        self.session.watch_training(trainers.optimization(trainer), own_loop=not self._automatic)
        self._fetching = trainers.fetching_stages(trainer, self._stages)
        self._started: set[str] = set()
        self._batch: list[Any] = []
        self._batches_done = 0
        self._total_updates = 0
        # Around the step itself: other callbacks may still change weights or batch after this
        # one's on_train_batch_start, and the loss that callbacks get is already divided.
        self._undo = ExitStack()
        for stage in self._stages:
            method = trainers.STEP_METHODS[stage]
            self._undo.callback(observe(trainer.strategy, method, self._around_step))

    def begin_step(self, stage: str, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        """Begin a step, unless it belongs to the sanity check."""
        trainer, session = self._trainer, self.session
        if trainer.sanity_checking:
            return
        if stage not in self._started:
            self._started.add(stage)
            trainers.warn_of_shuffling(trainer, self._plan, stage)
            if stage == "train":
                self._total_updates = trainers.total_updates(trainer)
        session.end_step()  # a module can skip the rest of an epoch, and on_train_batch_end with it
        if stage == "train":
            self._batches_done = trainers.batches_done(trainer)
            if self._automatic:
                session.count("train")
                session.move_count("train", trainer.global_step)
        position = Position(trainer.current_epoch, batch_idx, dataloader_idx, trainer.global_step)
        if stage in self._fetching:  # what the callbacks get is then the step's before
            position = position._replace(batch_idx=UNKNOWN, dataloader_idx=UNKNOWN)
            batch, batch_idx = None, trainers.steps_in_pass(trainer)
        session.begin_step(stage, position, batch_idx)
        self._batch = [batch]

    def _around_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.session.in_step:
            return step(*args, **kwargs)
        if self._batch:  # only the first time, since LBFGS runs the step again and again
            self.session.before_forward(self._batch.pop(), trainers.optimization(self._trainer))
        outputs = step(*args, **kwargs)
        if self.session.stage != "predict" and (loss := trainers.loss_of(outputs)) is not None:
            self.session.record_loss(loss)
        return outputs

    def before_update(self, optimizer: Any) -> None:
        """Record gradients. Under manual optimization the session watches the optimizers."""
        if self._automatic:
            self.session.before_update(optimizer, trainers.optimization(self._trainer).scaler, {})

    def save(self, name: str, value: Any) -> None:
        """Record a value of the user's, in the step that is under way or else in the last."""
        if self._trainer.sanity_checking:
            return
        if not self.session.stage:
            return warn(f"save({name!r}) is not recorded: it came before the first step")
        self.session.save(name, value)

    def trigger(self, reason: str) -> None:
        """Pass a trigger on, unless it belongs to the sanity check."""
        if not self._trainer.sanity_checking:
            self.session.trigger(reason)

    def end_step(self) -> None:
        """End the step."""
        self._batch = []
        if self.session.in_step:
            self.session.end_step()
            if self.session.stage == "train":
                self.session.expect_updates(self._total_updates)
                self._metrics.log()

    def end_pass(self, stage: str) -> None:
        """Count a pass over the data."""
        if not self._trainer.sanity_checking:
            self.session.move_count(stage)

    def checkpoint(self) -> Progress:
        """Commit all that a resume from here would not run again."""
        self._end_step_if_done()
        self.session.writer.flush()
        return self.session.progress if self.session.in_step else self.session.settled_progress()

    def close(self, failed: bool) -> None:
        """Unhook the trainer and the model, and commit."""
        with self._undo:
            self._end_step_if_done()
            self.session.close(failed, self._stages)
        if not failed:  # so that the run is whole when the call returns, on whichever rank
            self._trainer.strategy.barrier()

    def _end_step_if_done(self) -> None:
        # A callback before this one may save or raise after the batch, in its on_train_batch_end.
        done = trainers.batches_done(self._trainer) > self._batches_done
        if done and self.session.stage == "train":
            self.session.end_step()
