"""Rerunning a LightningModule, under a Trainer like the recorded one that keeps nothing."""

import copy
import itertools
import logging
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device

from lightning_tap._compat import lightning_loop
from lightning_tap._compat.patching import patch_method
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.conditions import determinism
from lightning_tap.capture.layers import Layers
from lightning_tap.config.arguments import several
from lightning_tap.errors import ConfigError
from lightning_tap.rerun.guide import Rerun
from lightning_tap.rerun.reach import Step
from lightning_tap.taps.lightning.tap import ActivationTap

_LIMITS = ("max_epochs", "max_steps")
"""The settings that a resume may change without changing its steps."""
_TURNED_OFF = {
    **dict.fromkeys(("log_every_n_steps", "limit_val_batches"), 0),
    **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    "use_distributed_sampler": False,
}
_HOOKS_THAT_SAVE = ("on_train_end", "on_fit_end")
_BYSTANDERS = frozenset(
    {"BaseTap", "Checkpoint", "EarlyStopping", "Timer", "ProgressBar", "ModelSummary"}
    | {"LearningRateMonitor", "DeviceStatsMonitor", "BatchSizeFinder", "LearningRateFinder"}
)
"""The callbacks that record, save, log, stop or tune. A rerun leaves them out."""


def rerun_module(
    rerun: Rerun,
    model: Any,
    package: Any,
    settings: Mapping[str, Any],
    callbacks: Sequence[Any],
    datamodule: Any,
    options: Mapping[str, Any] | None,
) -> None:
    """Train the steps. `package` is the one of Lightning's two that the model is from."""
    tap, noted, undo = ActivationTap(**settings), _noted_settings(rerun), UndoStack()
    tap._guide = rerun
    # A wrong guess at the Trainer need not show in the losses.
    if min(rerun.step.position[:2]) < 0 or ("precision" not in noted and options is None):
        raise ConfigError(
            "the run does not say how a Lightning Trainer was set up. If one trained it, give its "
            "precision, accumulate_grad_batches and clipping in trainer_options={...}. For a loop "
            "of your own, write rerun(model, train_step=f, optimizers=optimizer, ...)"
        )
    with TemporaryDirectory() as folder, _quietly():
        try:
            was = determinism()  # a Trainer sets it for the whole process
            undo.push(
                lambda: torch.use_deterministic_algorithms(bool(was), warn_only=was == "warn")
            )
            fit = _Fit(rerun, Layers(model).root, tap)
            own = package.callbacks.LambdaCallback(
                on_fit_start=fit.on_fit_start, on_train_epoch_start=fit.on_train_epoch_start
            )
            arguments = _arguments(rerun, noted, package) | dict(options or {})
            if taken := sorted(
                arguments.keys() & {*_TURNED_OFF, "callbacks", "logger", "default_root_dir"}
            ):
                raise ConfigError(f"a rerun sets {taken[0]} itself: take it out of trainer_options")
            trainer = package.Trainer(
                **arguments,
                callbacks=[own, *_that_train(callbacks), tap],
                default_root_dir=folder,
                logger=package.loggers.logger.DummyLogger(),  # it takes any call of the module's
                **_TURNED_OFF,
            )
            if rerun.world_size > 1 and not _is_launched(trainer):
                rerun.require_ranks(1)  # Lightning would run the user's whole script again
            trainer.datamodule = datamodule
            fit.steer(undo, trainer)
            batches = noted.get("batches")
            trainer.fit(model, range(batches) if batches else itertools.repeat(None))
        finally:
            undo.close()


class _Fit:
    """Takes a Trainer through the recorded steps, each at its own epoch and batch index."""

    def __init__(self, rerun: Rerun, model: Any, tap: ActivationTap) -> None:
        self._rerun, self._model, self._tap = rerun, model, tap
        self._steps = deque(rerun.steps)
        self._batch: Any = None

    def steer(self, undo: UndoStack, trainer: Any) -> None:
        """Patch the Trainer and the model until `undo` closes."""
        self._trainer, model = trainer, self._model
        lightning_loop.keep_trainer_of(undo, model)
        lightning_loop.take_over_batches(undo, trainer, self._train_next_batch)
        # The batch was recorded after all hooks had changed it, and so was the snapshot.
        lightning_loop.replace_batch(undo, trainer, model, lambda: self._batch)
        patch_method(undo, self._tap, "on_train_batch_start", self._with_recorded_batch)
        patch_method(undo, trainer.strategy, "on_train_batch_start", self._after_all_hooks)
        patch_method(undo, model, "on_train_epoch_end", self._if_epoch_has_ended)
        patch_method(undo, model, "configure_callbacks", lambda made: _that_train(several(made())))
        for owner, name in [(trainer, "save_checkpoint"), *((model, n) for n in _HOOKS_THAT_SAVE)]:
            patch_method(undo, owner, name, lambda *args, **kwargs: None)

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        """Adjust what is known only once the model has made its schedulers and callbacks."""
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau:  # it would ask for validation's metrics
                config.frequency = sys.maxsize
        if any(hasattr(each, "get_accumulate_grad_batches") for each in trainer.callbacks):
            trainer.accumulate_grad_batches = 1  # GradientAccumulationScheduler insists on that

    def on_train_epoch_start(self, trainer: Any, model: Any) -> None:
        """Jump to the epoch of the next step, before any other hook looks."""
        step = self._steps[0]
        lightning_loop.set_epoch(trainer, step.position.epoch)
        self._set_batch(step)

    def _set_batch(self, step: Step) -> None:
        position = step.position
        lightning_loop.set_batch(
            self._trainer, position.batch_idx, position.global_step, step.number
        )

    def _train_next_batch(self, run_batch: lightning_loop.RunBatch) -> None:
        trainer, rerun = self._trainer, self._rerun
        if self._steps[0].position.epoch != trainer.current_epoch:
            raise StopIteration
        step = self._steps.popleft()
        self._set_batch(step)
        batch = rerun.originals.batch(step.number)
        self._batch = move_data_to_device(batch, trainer.strategy.root_device)
        for_hooks = copy.deepcopy(self._batch)
        rerun.go_to(step)
        run_batch(for_hooks, self._ends_epoch(step))
        rerun.check()
        trainer.should_stop = not self._steps

    def _ends_epoch(self, step: Step) -> bool:
        """Say whether a loader without a length ran out here, which ends accumulation early."""
        if following := self._rerun.recorded.after(step.number):
            return following.position.epoch != step.position.epoch and step.has_update is not False
        is_early = (step.position.batch_idx + 1) % self._trainer.accumulate_grad_batches
        return bool(step.has_update and is_early)

    def _with_recorded_batch(
        self, hook: Callable[..., None], trainer: Any, model: Any, batch: Any, batch_idx: int
    ) -> None:
        hook(trainer, model, self._batch, batch_idx)

    def _after_all_hooks(self, hook: Callable[..., None], *args: Any) -> None:
        hook(*args)
        self._rerun.load_snapshot()

    def _if_epoch_has_ended(self, hook: Callable[[], None]) -> None:
        if lightning_loop.has_finished_epoch(self._trainer):
            hook()


def _noted_settings(rerun: Rerun) -> dict[str, Any]:
    """Return the Trainer's settings, which must be the same in all attempts that are rerun."""
    firsts = {step.attempt: step for step in reversed(rerun.steps) if step.has_snapshot}
    last, *earlier = (
        dict(rerun.originals.setup(step.number).get("trainer", {})) for step in firsts.values()
    )
    for other, key in itertools.product(earlier, last.keys() - set(_LIMITS)):
        if other.get(key) != last[key]:
            raise ConfigError(
                f"these steps were trained with {key}={other.get(key)!r} and then {last[key]!r}: "
                "rerun those of each attempt by themselves"
            )
    return last


def _arguments(rerun: Rerun, noted: Mapping[str, Any], package: Any) -> dict[str, Any]:
    """Turn what `trainers.describe` has noted into the arguments of a Trainer."""
    arguments = {"max_epochs": -1, "accelerator": "cpu", "devices": 1, "plugins": []}
    arguments |= {key: noted[key] for key in _PASSED_ON if key in noted}
    accelerator = str(arguments["accelerator"])
    if accelerator != "cpu" and not torch.get_device_module(accelerator).is_available():
        arguments["accelerator"] = accelerator = "cpu"
    plugins = []
    if noted.get("has_scaler") and accelerator == "cpu":  # or the Trainer would choose bfloat16
        scaler = torch.amp.GradScaler(accelerator)
        plugins.append(package.plugins.MixedPrecision(arguments.pop("precision"), "cpu", scaler))
    if rerun.world_size == 1:  # one process, even under SLURM or torchrun
        environments = import_module(f"{package.__name__}.plugins.environments")
        plugins.append(environments.LightningEnvironment())
    else:
        nodes = noted.get("num_nodes", 1)
        arguments |= {"num_nodes": nodes, "devices": rerun.world_size // nodes}
    if (strategy := noted.get("strategy")) in ("DDPStrategy", "ModelParallelStrategy"):
        arguments["strategy"] = getattr(package.strategies, strategy)(**noted["strategy_arguments"])
    return arguments | {"plugins": plugins}


_PASSED_ON = (
    *("accelerator", "precision", "deterministic", "sync_batchnorm", *_LIMITS),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
)


def _is_launched(trainer: Any) -> bool:
    environment = trainer.strategy.cluster_environment
    return bool(environment and environment.creates_processes_externally)


def _that_train(callbacks: Sequence[Any]) -> list[Any]:
    return [
        callback
        for callback in callbacks
        if _BYSTANDERS.isdisjoint(cls.__name__ for cls in type(callback).__mro__)
    ]


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence Lightning's advice on a Trainer that the user has not made."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning\.")
            yield
    finally:
        logging.disable(disabled)
