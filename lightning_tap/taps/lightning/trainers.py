"""Reading from a Lightning Trainer what a recording needs to know."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_tap._compat.lightning_api import batches_done, logger_step, real_optimizers
from lightning_tap._compat.lightning_loop import strategy_arguments, syncs_batchnorm
from lightning_tap.capture.conditions import determinism
from lightning_tap.capture.optimizers import Loop, Optimization
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.errors import warn
from lightning_tap.write.ranks import Ranks

STAGES_OF_CALL = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}
STEP_METHODS = {
    "train": "training_step",
    "val": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def ranks(trainer: Any) -> Ranks:
    """Return this process's rank among the trainer's processes, and their collectives."""
    collectives = trainer.strategy.broadcast, trainer.strategy.barrier
    return Ranks(trainer.global_rank, trainer.world_size, *collectives)


def loop(trainer: Any) -> Loop:
    """Describe the call of `fit`, `validate`, `test` or `predict` that is under way."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return Loop(
        STAGES_OF_CALL[trainer.state.fn.value],
        partial(optimization, trainer),
        # Under manual optimization, global_step counts the step of each optimizer.
        update_count=(lambda: trainer.global_step) if is_automatic else None,
        announces_updates=is_automatic,
        log=partial(_log, trainer),
        logging_step=lambda stage: logger_step(trainer),
        describe=partial(_settings, trainer),
        precision=trainer.precision_plugin.forward_context,
    )


def _log(trainer: Any, metrics: dict[str, float], step: int) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=step)


def _settings(trainer: Any) -> dict[str, Any]:
    """Return what it takes to build a Trainer that trains in the same way."""
    strategy, batches = trainer.strategy, trainer.num_training_batches
    algorithm = trainer.gradient_clip_algorithm
    return {
        "accelerator": strategy.root_device.type,
        "num_nodes": trainer.num_nodes,
        "strategy": type(strategy).__name__,
        "strategy_arguments": strategy_arguments(strategy),
        "sync_batchnorm": syncs_batchnorm(strategy),
        "precision": trainer.precision,
        "has_scaler": optimization(trainer).scaler is not None,
        "deterministic": determinism(),
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val,
        "gradient_clip_algorithm": algorithm and algorithm.value,
        "max_epochs": trainer.max_epochs,
        "max_steps": trainer.max_steps,
        "batches": batches if math.isfinite(batches) else None,
    }


def optimization(trainer: Any) -> Optimization:
    """Return the trainer's optimizers, schedulers and scaler as they are now."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return Optimization(real_optimizers(trainer), schedulers, scaler)


def loss_of(outputs: Any) -> Any:
    """Return the loss in what a step returned, or None."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss if hasattr(loss, "ndim") or isinstance(loss, float) else None


def total_updates(trainer: Any) -> int:
    """Estimate the updates of the whole fit; 0 if it has no set end."""
    total = trainer.estimated_stepping_batches
    return max(0, int(total)) if math.isfinite(total) else 0


def fetching_stages(trainer: Any, stages: Sequence[str]) -> list[str]:
    """List the stages whose step takes `dataloader_iter`, and so fetches its own batches."""
    steps = {stage: getattr(trainer.lightning_module, STEP_METHODS[stage]) for stage in stages}
    return [s for s in stages if is_param_in_hook_signature(steps[s], "dataloader_iter", True)]


def starting_point(trainer: Any, own: Progress, loaded: Progress | None) -> tuple[Progress, bool]:
    """Return the progress to go on from, and whether that is to resume a fit.

    `own` is the tap's from its last call, and `loaded` is from the checkpoint.
    """
    fitting = trainer.state.fn.value == "fit"
    # The Tuner loads a checkpoint too, from before the first batch.
    if fitting and trainer.ckpt_path is not None and batches_done(trainer):
        return loaded or replace(_progress_without_tap(trainer), run_id=own.run_id), True
    progress = own if own.run_id or not loaded else loaded
    if fitting and not trainer.global_step:
        progress.counts["train"] = 0
    return progress, False


def _progress_without_tap(trainer: Any) -> Progress:
    """Work out how far a fit had come whose checkpoint was made without this tap."""
    updates = trainer.global_step // max(1, len(trainer.optimizers))
    batches = batches_done(trainer)
    passes = _validation_passes(trainer, batches)
    val_steps = passes * sum(trainer.num_val_batches) if passes else 0
    steps = {"train": batches, "val": int(val_steps) if math.isfinite(val_steps) else 0}
    return Progress(steps=steps, counts={"train": updates, "val": passes})


def _validation_passes(trainer: Any, batches: int) -> int:
    every, interval = trainer.check_val_every_n_epoch, trainer.val_check_batch
    if not trainer.enable_validation or not interval:
        return 0
    if every is None:
        return int(batches // interval)
    per_epoch = trainer.num_training_batches
    if not math.isfinite(per_epoch):
        return int(trainer.current_epoch // every)
    epochs, rest = divmod(batches, per_epoch)
    this_epoch = rest // interval if (epochs + 1) % every == 0 else 0
    return int(epochs // every * (per_epoch // interval) + this_epoch)


def warn_of_shuffling(trainer: Any, rule_set: RuleSet, stage: str) -> None:
    """Warn if a rule wants the same first batches each time, from a loader that shuffles."""
    if not any(stage in rule.stages and rule.settings.first_batches for rule in rule_set.rules):
        return
    given = (
        trainer.train_dataloader if stage == "train" else getattr(trainer, f"{stage}_dataloaders")
    )
    loaders: Sequence[Any] = list(given.values()) if isinstance(given, Mapping) else given
    if not isinstance(loaders, list | tuple):
        loaders = [loaders]
    for loader in loaders:
        batcher = getattr(loader, "batch_sampler", None)
        sampler = getattr(batcher or loader, "sampler", None)
        if isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", False):
            return warn(
                f"first_batches is meant for a fixed probe set, but the {stage} loader shuffles, "
                "so its first batches differ each time: pass shuffle=False, or probe in val"
            )
