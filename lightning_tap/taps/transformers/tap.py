"""`TapCallback`: recording from the Trainer of transformers."""

import copy
import math
import os
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning_tap._compat.patching import patch_method
from lightning_tap._compat.signals import signals_held
from lightning_tap._compat.transformers_api import PREPARE_INPUTS, calling_trainer
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.optimizers import Loop, Optimization
from lightning_tap.capture.progress import Progress
from lightning_tap.errors import ConfigError
from lightning_tap.format.index import Position
from lightning_tap.taps.callback import TrainerTap
from lightning_tap.taps.recording import Recording
from lightning_tap.taps.transformers.collated import CollatedBatch
from lightning_tap.taps.transformers.hub import refuse_upload
from lightning_tap.write.ranks import Ranks

try:
    import transformers
except ModuleNotFoundError as error:
    error.add_note("TapCallback needs it: pip install transformers accelerate")
    raise

_PRINTERS = ("PrinterCallback", "ProgressCallback", "NotebookProgressCallback")
_DROPS_COLUMNS = (
    "The Trainer drops each column that the model's forward doesn't name: to keep the ids, set "
    "remove_unused_columns=False in its arguments"
)


@dataclass
class _LoopPosition:
    """Where a loop is in its data."""

    stage: str
    batch: int = 0
    loader: int = 0


class TapCallback(TrainerTap, transformers.TrainerCallback):
    """Records activations, gradients and states from transformers' Trainer to a Zarr run.

    A step is one batch on one rank, and schedules count the Trainer's `global_step`. The Trainer's
    `train` is the stage "train", `evaluate` is "val", and `predict` is "predict". A rule without
    `stages` applies to the one that was called.

    The keywords are the settings of `ActivationTap`, where each is explained.

    Args:
        path: A folder or an fsspec URL. By default `_<name>.zarr` in the Trainer's `output_dir`,
            which `push_to_hub` leaves out.
        **unknown: Any other key is an error that names the nearest setting.

    Raises:
        ConfigError: A setting is wrong. The Trainer raises it if a push would upload the run.

    Examples:
        >>> tap = TapCallback("new.zarr", layers="**.mlp", record=["output", "output_grad"])
        >>> transformers.Trainer(model, args, train_dataset=data, callbacks=[tap]).train()
    """

    _NOT_COPIED = (*TrainerTap._NOT_COPIED, "_trainer", "_patches", "_evaluation", "_collated")

    _trainer: Any = None
    _checkpoint: str | None = None
    _patches: UndoStack | None = None
    _evaluation: _LoopPosition | None = None
    _collated: CollatedBatch | None = None
    """The step's batch, until the Trainer has prepared it for the model."""
    _epoch = 0
    _window_start = (-1, 0)
    """The `global_step` of the latest accumulation window, and the number of its first step."""
    _has_loss = False

    def _bind(self, trainer: Any = None) -> None:
        """Wrap the Trainer's methods, since no event brings the batch, the loss or an exception."""
        if (trainer := trainer or calling_trainer(transformers.Trainer)) is self._trainer:
            return
        wrappers: dict[str, Callable[..., Any]] = {
            "train": self._around_train,
            "training_step": self._around_training_step,
            PREPARE_INPUTS: self._around_prepare_inputs,
            "compute_loss": self._around_compute_loss,
            "evaluate": partial(self._around_pass, "val"),
            "predict": partial(self._around_pass, "predict"),
            "evaluation_loop": self._around_evaluation_loop,
            "prediction_step": self._around_prediction_step,
            "save_model": self._around_save_model,
            "push_to_hub": self._around_push,
            "_load_best_model": self._before_best_model,
        }
        with signals_held():
            self._unbind()
            self._trainer, self._patches = trainer, UndoStack()
            for name, around in wrappers.items():
                patch_method(self._patches, trainer, name, around)

    def _unbind(self) -> None:
        if self._patches:
            self._patches.close()

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._bind()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._bind()
        self._close(failed=True)  # auto_find_batch_size starts over within one call of train
        per_epoch = self._batches_per_epoch()
        accumulation = args.gradient_accumulation_steps
        epoch, updates = divmod(state.global_step, math.ceil(per_epoch / accumulation))
        self._epoch, self._window_start = epoch, (-1, 0)
        self._training = _LoopPosition(
            "train", 0 if args.ignore_data_skip else updates * accumulation
        )
        resumed = None
        if saved := state.stateful_callbacks.get(self._state_key):
            resumed = Progress.from_dict(saved)
        elif state.global_step:  # from a checkpoint that was made without this tap
            steps = {"train": epoch * per_epoch + updates * accumulation}
            resumed = Progress(self._progress.run_id, steps=steps)
        self._begin(("train", "val"), resumed)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._recording:
            self._recording.session.end_step()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._recording:
            self._recording.session.watcher.follow()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._recording:
            self._recording.session.end_step()
            self._recording.expect_updates(state.max_steps)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training.batch = -1  # an evaluation that follows still belongs to this epoch

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training.batch < 0:
            self._epoch, self._training.batch = self._epoch + 1, 0

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close(failed=False)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if calling_trainer(transformers.Trainer) is not self._trainer:
            if not self._in_loop:  # or a copy would take the tap from the Trainer that it records
                self._bind()
            self._warn_once(
                "This evaluation is not recorded, since a tap from add_callback, or in a copy of "
                "a Trainer, meets its Trainer only once that runs: write "
                "Trainer(..., callbacks=[tap])"
            )

    @property
    def _state_key(self) -> str:
        return f"lightning-tap/{self._settings.name}"

    def _batches_per_epoch(self) -> int:
        loader, args = self._trainer.callback_handler.train_dataloader, self._trainer.args
        with suppress(TypeError):  # a loader over an iterable dataset has no length
            if isinstance(loader, Sized):
                return max(1, len(loader))
        return int(args.max_steps * args.gradient_accumulation_steps)

    def _default_path(self) -> str:
        return f"{str(self._trainer.args.output_dir).rstrip('/')}/_{self._settings.name}.zarr"

    def _checkpoint_path(self) -> str | None:
        return self._checkpoint

    def _run_path(self, progress: Progress, ranks: Ranks) -> str:
        path, args = super()._run_path(progress, ranks), self._trainer.args
        if args.push_to_hub:
            refuse_upload(path, args.output_dir)
        return path

    def _begin(self, stages: tuple[str, ...], resumed: Progress | None = None) -> None:
        trainer, ranks = self._trainer, Ranks.detect()
        if not (rule_set := self._begin_loop(trainer.model, stages, ranks)):
            return
        rule_set.refuse_hidden_kinds(trainer.model_wrapped)
        given = partial(_optimization, trainer) if "train" in stages else Optimization
        loop = Loop(
            stages,
            given,
            lambda: trainer.state.global_step,
            describe=partial(_settings, trainer),
            log=self._log,
            logging_step=self._logging_step,
        )
        self._open(rule_set, loop, ranks, resumed or self._progress, bool(resumed))

    def _is_listed(self) -> bool:
        return any(each is self for each in self._trainer.callback_handler.callbacks)

    def _around_train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("resume_from_checkpoint")
        self._checkpoint = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        try:
            return train(*args, **kwargs)
        finally:  # on_train_end has closed it, unless an exception is on its way
            self._close(failed=True)

    def _around_training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = partial(step, model, inputs, *args, **kwargs)
        if not (recording := self._recording):
            return run()
        recording.session.end_step()
        global_step = self._trainer.state.global_step
        if self._window_start[0] != global_step:
            self._window_start = global_step, recording.writer.next_step("train")
        try:
            return self._record_step(recording, self._training, inputs, run)
        except BaseException:  # after add_callback, the call of train is not wrapped
            self._close(failed=True)
            raise

    def _around_pass(self, stage: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._evaluation or not self._is_listed():  # evaluate calls itself for each dataset
            return run(*args, **kwargs)
        is_alone, failed = not self._in_loop, True
        try:
            self._evaluation = _LoopPosition(stage, loader=-1)
            result = run(*args, **kwargs)
            if self._recording and stage in self._recording.stages:
                self._recording.session.end_pass(stage)
            failed = False
            return result
        finally:
            self._evaluation = None
            if is_alone:
                self._close(failed)

    def _around_evaluation_loop(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if where := self._evaluation:
            where.batch, where.loader = 0, where.loader + 1
        return loop(*args, **kwargs)

    def _around_prediction_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = partial(step, model, inputs, *args, **kwargs)
        if (where := self._evaluation) and not self._in_loop:  # only now is the model wrapped
            self._begin((where.stage,))
        if not (where and (recording := self._recording) and where.stage in recording.stages):
            return run()
        result = self._record_step(recording, where, inputs, run)
        recording.session.end_step()
        return result

    def _record_step(
        self, recording: Recording, where: _LoopPosition, batch: Any, run: Callable[[], Any]
    ) -> Any:
        session, global_step = recording.session, self._trainer.state.global_step
        position = Position(self._epoch, where.batch, max(0, where.loader), global_step)
        session.begin_step(where.stage, position, where.batch)
        where.batch += 1
        self._has_loss = False
        try:
            session.before_forward(batch, inputs_follow=True)
        except ConfigError as error:
            if "no such path" in str(error) and self._trainer.args.remove_unused_columns:
                raise ConfigError(f"{error}. {_DROPS_COLUMNS}") from None
            raise
        self._collated = CollatedBatch(batch, self._settings.sample_id)
        try:
            result = run()
        finally:
            unprepared, self._collated = self._collated, None
        if unprepared:  # a subclass may do without preparing
            session.on_inputs(batch, has_same_rows=True)
        loss = result[0] if isinstance(result, tuple) else result
        if not self._has_loss and loss is not None:  # a subclass may do without compute_loss
            session.record_loss(loss)
        self._has_loss = True
        session.watch_layers(False)  # other callbacks may run the model before the step ends
        return result

    def _around_prepare_inputs(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        collated, self._collated = self._collated, None
        inputs = prepare(*args, **kwargs)
        if collated and self._recording:
            self._recording.session.on_inputs(inputs, collated.has_same_rows(inputs))
        return inputs

    def _around_compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = compute(*args, **kwargs)
        if self._recording and self._recording.session.in_step and not self._has_loss:
            self._has_loss = True
            self._recording.session.record_loss(result[0] if isinstance(result, tuple) else result)
        return result

    def _around_save_model(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Each checkpoint starts with this call, and goes on to write the Trainer's state."""
        if self._recording and "train" in self._recording.stages:
            state, (global_step, first_step) = self._trainer.state, self._window_start
            is_updated = state.global_step != global_step
            progress = self._recording.checkpoint(step_is_done=is_updated)
            if not is_updated:  # a resume runs the whole accumulation window again
                progress.steps["train"] = first_step
            state.stateful_callbacks[self._state_key] = progress.as_dict()
        return save(*args, **kwargs)

    def _around_push(self, push: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.path and Path(self.path).exists():
            refuse_upload(self.path, self._trainer.args.output_dir)
        return push(*args, **kwargs)

    def _before_best_model(self, load: Callable[[], None]) -> None:
        """Probe the last weights, which the Trainer replaces before `on_train_end`."""
        if self._recording:
            self._recording.session.probe_after_training()
        load()

    def _logging_step(self, stage: str) -> int:
        """The Trainer logs a training loss after the update, which has advanced `global_step`."""
        return int(self._trainer.state.global_step) + (stage == "train")

    def _log(self, metrics: dict[str, float], global_step: int) -> None:
        # Not through Trainer.log, which would cancel the Trainer's own logging of this step.
        trainer, state = self._trainer, copy.copy(self._trainer.state)
        state.global_step = global_step
        handler = copy.copy(trainer.callback_handler)
        handler.callbacks = [c for c in handler.callbacks if type(c).__name__ not in _PRINTERS]
        handler.on_log(trainer.args, state, copy.copy(trainer.control), dict(metrics))


def _settings(trainer: Any) -> dict[str, Any]:
    """Return the arguments that a rerun's Trainer must share with this one."""
    names = ("gradient_accumulation_steps", "max_grad_norm", "bf16", "fp16")
    return {name: getattr(trainer.args, name) for name in names}


def _optimization(trainer: Any) -> Optimization:
    schedulers = [trainer.lr_scheduler] if trainer.lr_scheduler else []
    return Optimization([trainer.optimizer], schedulers, trainer.accelerator.scaler)
