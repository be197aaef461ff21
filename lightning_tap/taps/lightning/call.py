"""Recording one call of `fit`, `validate`, `test` or `predict`."""

from collections.abc import Callable
from typing import Any

from lightning_tap._compat import lightning_api
from lightning_tap._compat.patching import patch_method
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.config.settings import TapSettings
from lightning_tap.errors import warn
from lightning_tap.format.index import UNKNOWN, Position
from lightning_tap.taps.lightning import trainers
from lightning_tap.taps.lightning.metrics import Metrics
from lightning_tap.taps.recording import Recording
from lightning_tap.write.opening import ResumeInfo

_HOOKS_TO_GET_FIRST = ("_batch_start", "_batch_end", "on_before_optimizer_step")
_OWN_MODULES = ("lightning.", "pytorch_lightning.", "lightning_tap.")
_CLOSING_HOOKS = {
    "train": "on_train_end",
    "val": "on_validation_end",
    "test": "on_test_end",
    "predict": "on_predict_end",
}


class TrainerCall:
    """Tells a session of a trainer's steps. Making it acquires nothing: `open` does."""

    def __init__(
        self,
        trainer: Any,
        tap: object,
        rule_set: RuleSet,
        settings: TapSettings,
        progress: Progress,
        resume: ResumeInfo,
    ) -> None:
        self._trainer, self._tap = trainer, tap
        self._rule_set = rule_set
        self._stages = trainers.STAGES_OF_CALL[trainer.state.fn.value]
        path = trainers.run_path(trainer, settings, progress)
        ranks = trainers.ranks(trainer)
        self.recording = Recording(
            path, settings, rule_set, ranks, progress, resume, self._stages, self._log
        )
        self.session = self.recording.session
        self._metrics = Metrics(trainer, settings.name, self.recording.writer)
        self._automatic = trainer.lightning_module.automatic_optimization
        self._fetching = trainers.fetching_stages(trainer, self._stages)
        self._closing_hook = _CLOSING_HOOKS[self._stages[0]]
        self._started: set[str] = set()
        self._batch: list[Any] = []
        self._batches_done = 0
        self._total_updates = 0
        self._undo = UndoStack()

    @property
    def is_sanity_check(self) -> bool:
        """Whether the trainer is running its sanity check, of which nothing is recorded."""
        return bool(self._trainer.sanity_checking)

    def open(self) -> None:
        """Open the run, and hook the model and the trainer. After an error, `close` undoes it."""
        trainer = self._trainer
        self.recording.open(trainers.optimization(trainer), own_loop=not self._automatic)
        # Around the step itself: other callbacks may still change weights or batch after this
        # one's on_train_batch_start, and the loss that callbacks get is already divided.
        for stage in self._stages:
            method = trainers.STEP_METHODS[stage]
            patch_method(self._undo, trainer.strategy, method, self._around_step)
        lightning_api.patch_callback_hooks(self._undo, self._around_callbacks)
        if not trainer.loggers and any(rule.settings.log for rule in self._rule_set.rules):
            warn("log: true has no effect, since the Trainer has no logger: give it one")

    def _around_callbacks(
        self, run: Callable[..., None], trainer: Any, hook: str, *args: Any, **kwargs: Any
    ) -> None:
        """Call the tap first or last, whatever its position among the callbacks."""
        is_last = hook == self._closing_hook
        if trainer is not self._trainer or not (is_last or hook.endswith(_HOOKS_TO_GET_FIRST)):
            return run(trainer, hook, *args, **kwargs)
        callbacks, tap = trainer.callbacks, self._tap
        index = next((i for i, each in enumerate(callbacks) if each is tap), None)
        if index is None:  # another callback passes the hooks on to it
            run(trainer, hook, *args, **kwargs)
        else:
            if is_last:
                self._let_others_read(hook, callbacks[index + 1 :])
            try:
                _move(callbacks, tap, len(callbacks) if is_last else 0)
                run(trainer, hook, *args, **kwargs)
            finally:
                _move(callbacks, tap, index)
        return self.session.watch_layers(True)

    def _let_others_read(self, hook: str, later: list[Any]) -> None:
        """Commit, if a callback of the user's comes after the tap and may want to read the run."""
        methods = (getattr(callback, hook) for callback in later)
        if not all(getattr(each, "__module__", "").startswith(_OWN_MODULES) for each in methods):
            self.recording.writer.flush()
            self._trainer.strategy.barrier()

    def _log(self, metrics: dict[str, float], global_step: int) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=global_step)

    def begin_step(self, stage: str, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        """Begin a step, unless it belongs to the sanity check."""
        trainer, session = self._trainer, self.session
        if trainer.sanity_checking:
            return
        if stage not in self._started:
            self._started.add(stage)
            trainers.warn_of_shuffling(trainer, self._rule_set, stage)
            if stage == "train":
                self._total_updates = trainers.total_updates(trainer)
        session.end_step()  # a module can skip the rest of an epoch, and on_train_batch_end with it
        if stage == "train":
            self._batches_done = lightning_api.batches_done(trainer)
            if self._automatic:
                session.set_count("train", trainer.global_step)
        position = Position(trainer.current_epoch, batch_idx, dataloader_idx, trainer.global_step)
        if stage in self._fetching:  # the callbacks then get the previous step's batch
            position = position._replace(batch_idx=UNKNOWN, dataloader_idx=UNKNOWN)
            batch, batch_idx = None, lightning_api.steps_in_pass(trainer)
        session.begin_step(stage, position, batch_idx)
        session.watch_layers(False)  # until the other callbacks have had their turn
        self._batch = [batch]

    def _around_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.session.in_step:
            return step(*args, **kwargs)
        if self._batch:  # only the first time, since LBFGS runs the step again and again
            self.session.watch_layers(True)
            self.session.before_forward(self._batch.pop(), trainers.optimization(self._trainer))
        outputs = step(*args, **kwargs)
        if self.session.stage != "predict" and (loss := trainers.loss_of(outputs)) is not None:
            self.session.record_loss(loss)
        return outputs

    def before_update(self, optimizer: Any) -> None:
        """Record gradients. Under manual optimization the session watches the optimizers."""
        if self._automatic:
            self.session.before_update(optimizer, trainers.optimization(self._trainer).scaler, {})

    def end_step(self) -> None:
        """End the step."""
        self._batch = []
        if self.session.in_step:
            self.session.end_step()
            if self.session.stage == "train":
                self.recording.expect_updates(self._total_updates)
                self._metrics.log()

    def end_pass(self, stage: str) -> None:
        """Count a pass over the data."""
        if not self._trainer.sanity_checking:
            self.session.set_count(stage, self.session.count(stage) + 1)

    def checkpoint(self) -> Progress:
        """Commit all that a resume from here would not run again."""
        return self.recording.checkpoint(self._step_is_done())

    def close(self, failed: bool) -> None:
        """Unhook the trainer and the model, and commit. It is safe to repeat."""
        try:
            self._undo.close()
            if self._step_is_done():
                self.session.end_step()
        finally:
            self.recording.close(failed)
        if not failed:  # so that the run is whole when the call returns, on whichever rank
            self._trainer.strategy.barrier()

    def _step_is_done(self) -> bool:
        # A callback before this one may save or raise after the batch, in its on_train_batch_end.
        is_done = lightning_api.batches_done(self._trainer) > self._batches_done
        return is_done and self.session.stage == "train"


def _move(callbacks: list[Any], tap: object, index: int) -> None:
    others = [each for each in callbacks if each is not tap]
    callbacks[:] = [*others[:index], tap, *others[index:]]
