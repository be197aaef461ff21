"""Rerunning under the user's Trainer of transformers, with all that it would keep turned off."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from lightning_tap._compat.patching import patch_method
from lightning_tap._compat.undo import UndoStack
from lightning_tap.errors import ConfigError
from lightning_tap.rerun.guide import Rerun
from lightning_tap.taps.transformers.tap import TapCallback

_TURNED_OFF = ("push_to_hub", "load_best_model_at_end", "eval_on_start", "auto_find_batch_size")
_METHODS_THAT_KEEP = ("log", "save_model", "save_state", "push_to_hub")


def rerun_trainer(rerun: Rerun, trainer: Any, settings: Mapping[str, Any]) -> None:
    """Train the steps, and leave the Trainer as it was."""
    noted = rerun.originals.setup(rerun.step.number).get("trainer", {})
    for key, value in noted.items():
        if key in vars(trainer.args) and getattr(trainer.args, key) != value:
            raise ConfigError(
                f"the Trainer has {key}={getattr(trainer.args, key)!r}, but had {value!r}: give it "
                "the TrainingArguments that were recorded"
            )
    tap, undo = TapCallback(**settings), UndoStack()
    tap._guide = rerun
    handler, loop = trainer.callback_handler, _Loop(rerun, trainer, tap)
    with TemporaryDirectory() as folder:
        try:
            for owner, name in [(handler, "callbacks"), *((trainer, n) for n in _REPLACED)]:
                undo.push(partial(setattr, owner, name, getattr(owner, name)))
            trainer.args = copy.copy(trainer.args)
            vars(trainer.args).update(dict.fromkeys(_TURNED_OFF, False), output_dir=folder)
            trainer.control = transformers.TrainerControl()
            handler.callbacks = [tap, *filter(_may_train, handler.callbacks), loop]
            for name in _METHODS_THAT_KEEP:
                patch_method(undo, trainer, name, lambda *args, **kwargs: None)
            tap._bind(trainer)
            undo.push(tap._unbind)
            loop.steer(undo)
            trainer.train()
        finally:
            undo.close()


_REPLACED = ("args", "state", "control")


def _may_train(callback: Any) -> bool:
    """Tell the user's callbacks from those of transformers and ours, which log, save or stop."""
    bases = ("TrainerCallback", "ExportableState")
    modules = {cls.__module__ for cls in type(callback).__mro__ if cls.__name__ not in bases}
    return not any(name.startswith(("transformers.", "lightning_tap.")) for name in modules)


class _Loop(transformers.TrainerCallback):
    """Feeds the Trainer the recorded accumulation windows. It is the last of the callbacks."""

    def __init__(self, rerun: Rerun, trainer: Any, tap: TapCallback) -> None:
        self._rerun, self._trainer, self._tap = rerun, trainer, tap
        self._steps = deque(rerun.steps)
        self._batches_per_epoch = 1

    def steer(self, undo: UndoStack) -> None:
        """Patch the Trainer until `undo` closes."""
        patch_method(undo, self._trainer, "set_initial_training_values", self._with_enough_epochs)
        patch_method(undo, self._trainer, "get_batch_samples", self._next_window)
        patch_method(undo, self._trainer, "training_step", self._next_step)

    def _with_enough_epochs(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Each jump to another snapshot uses up one of the Trainer's epochs."""
        epochs, *rest = compute(*args, **kwargs)
        self._batches_per_epoch = rest[-2]
        return epochs + len(self._steps), *rest

    def _next_window(self, count: Callable[..., Any], _: Any, size: int, *args: Any) -> Any:
        """Give a whole window, even if the rerun stops within it: its tokens scale the loss."""
        step = self._steps[0]
        self._trainer.state.global_step = step.position.global_step
        self._set_epoch(step.position.epoch, step.position.batch_idx)
        batches = list(map(self._rerun.originals.batch, self._rerun.recorded.window(step.number)))
        return count(iter(batches), len(batches), *args)

    def _next_step(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._rerun.go_to(self._steps.popleft())
        return train(*args, **kwargs)

    def _set_epoch(self, epoch: int, batches: int) -> None:
        self._trainer.state.epoch = epoch + batches / self._batches_per_epoch

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._rerun.check()
        done = self._rerun.step
        self._set_epoch(done.position.epoch, done.position.batch_idx + 1)
        following = (done.number + 1, done.position.epoch, done.position.batch_idx + 1)
        is_next = self._steps and (self._steps[0].number, *self._steps[0].position[:2]) == following
        control.should_epoch_stop = not is_next
        if not self._steps:  # the user's callbacks might save a model at the end
            self._trainer.callback_handler.callbacks = [self._tap, self]
        self.on_epoch_end(args, state, control)

    on_substep_end = on_step_end

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_log = control.should_evaluate = control.should_save = False
        control.should_training_stop = not self._steps
