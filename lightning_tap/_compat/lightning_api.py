"""The private state of a Lightning Trainer's loops."""

from importlib import import_module
from typing import Any

from lightning_tap._compat import needed_for
from lightning_tap._compat.patching import Around, patch_method
from lightning_tap._compat.undo import UndoStack


@needed_for("Recording from a Trainer", "lightning")
def batches_done(trainer: Any) -> int:
    """Count the training batches that a resume would not run again."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


@needed_for("Recording from a Trainer", "lightning")
def patch_callback_hooks(undo: UndoStack, around: Around) -> None:
    """Wrap the call that runs one hook of all callbacks. It is given the trainer and the name."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patch_method(undo, import_module(f"{package}.trainer.call"), "_call_callback_hooks", around)


def real_optimizers(trainer: Any) -> tuple[Any, ...]:
    """Return the optimizers, without the stand-in for a module that configures none."""
    return tuple(each for each in trainer.optimizers if type(each).__name__ != "_MockOptimizer")


@needed_for("Recording a step that takes dataloader_iter", "lightning")
def steps_in_pass(trainer: Any) -> int:
    """Count the steps that the running loop has finished in this pass over the data."""
    loop = trainer.fit_loop.epoch_loop if trainer.training else trainer._active_loop
    return int(loop.batch_progress.current.completed)


@needed_for("Sending metrics to a Trainer's loggers", "lightning")
def logging_step(trainer: Any) -> int | None:
    """Return the step under which the Trainer logs this training batch, or None if it does not."""
    if not trainer._logger_connector.should_update_logs:
        return None
    if trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization:
        return None
    return logger_step(trainer)


@needed_for("Sending metrics to a Trainer's loggers", "lightning")
def logger_step(trainer: Any) -> int:
    """Return the loggers' step. Unlike `global_step`, it counts once for several optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
