"""Steering a Lightning Trainer's fit to any epoch, batch and global step, for a rerun."""

from collections.abc import Callable
from typing import Any

from lightning_tap._compat import needed_for
from lightning_tap._compat.patching import patch_method
from lightning_tap._compat.undo import UndoStack

_FEATURE = "Rerunning a LightningModule"


class _OneBatch:
    """Stands in for Lightning's data fetcher."""

    def __init__(self, batch: Any, is_last: bool) -> None:
        self._batch, self.done = batch, is_last

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


RunBatch = Callable[[Any, bool], None]
"""Trains on a batch, given whether it is the last of its epoch."""


@needed_for(_FEATURE, "lightning")
def take_over_batches(
    undo: UndoStack, trainer: Any, next_batch: Callable[[RunBatch], None]
) -> None:
    """Call `next_batch` in place of each fetch. It ends the epoch by raising StopIteration."""

    def around(advance: Callable[[Any], None], fetcher: Any) -> None:
        next_batch(lambda batch, is_last: advance(_OneBatch(batch, is_last)))

    patch_method(undo, trainer.fit_loop.epoch_loop, "advance", around)


@needed_for(_FEATURE, "lightning")
def replace_batch(undo: UndoStack, trainer: Any, model: Any, batch: Callable[[], Any]) -> None:
    """Give `training_step` this batch, whatever the hooks before it do to the one they get."""
    loop = trainer.fit_loop.epoch_loop
    patch_method(undo, loop, "_build_kwargs", lambda build, kw, _, idx: build(kw, batch(), idx))
    patch_method(undo, model, "_call_batch_hook", lambda _, hook, given, *rest: given)


@needed_for(_FEATURE, "lightning")
def set_epoch(trainer: Any, epoch: int) -> None:
    """Set `trainer.current_epoch`."""
    progress = trainer.fit_loop.epoch_progress
    for tracker in (progress.current, progress.total):
        tracker.processed = tracker.completed = epoch


@needed_for(_FEATURE, "lightning")
def set_batch(trainer: Any, batch_idx: int, global_step: int, batches_done: int) -> None:
    """Set the numbers that the next batch gets."""
    loop = trainer.fit_loop.epoch_loop
    progress = loop.batch_progress
    for tracker, done in ((progress.current, batch_idx), (progress.total, batches_done)):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = done
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = global_step
    loop.manual_optimization.optim_step_progress.total.completed = global_step


@needed_for(_FEATURE, "lightning")
def has_finished_epoch(trainer: Any) -> bool:
    """Say whether the latest batch was the last of its epoch."""
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


@needed_for(_FEATURE, "lightning")
def keep_trainer_of(undo: UndoStack, model: Any) -> None:
    """Have a module get its present Trainer back, or none, when `undo` closes."""
    trainer = model._trainer
    undo.push(lambda: setattr(model, "trainer", trainer))


@needed_for("Noting how a Trainer is set up", "lightning")
def strategy_arguments(strategy: Any) -> dict[str, Any]:
    """Return those arguments of a DDP or model-parallel strategy that are plain values."""
    if hasattr(strategy, "_data_parallel_size"):
        names = ("data_parallel_size", "tensor_parallel_size")
        return {name: getattr(strategy, f"_{name}") for name in names}
    given = getattr(strategy, "_ddp_kwargs", {})
    return {key: value for key, value in given.items() if isinstance(value, int | float | str)}


def syncs_batchnorm(strategy: Any) -> bool:
    """Say whether the Trainer was made with `sync_batchnorm`."""
    return getattr(strategy, "_layer_sync", None) is not None
