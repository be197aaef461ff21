"""A dry run with a LightningModule's own steps, under a Trainer that keeps nothing."""

import copy
from collections.abc import Callable
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_tap.capture.dry_run.rehearsal import STEPS, stages_of
from lightning_tap.taps.lightning import trainers
from lightning_tap.taps.plan import DryRun, DryRunMethod

_LOOPS = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}
_PRECISIONS = {torch.float64: "64-true", torch.bfloat16: "bf16-true", torch.float16: "16-true"}
_WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}
_HOOKS_THAT_SAVE = (
    *("prepare_data", "configure_callbacks", "on_fit_end", "teardown"),
    *(f"on_{s}{end}_end" for s in _WORDS.values() for end in ("", "_epoch")),
)


class TrainerDryRun(DryRun):
    """Tries a LightningModule's steps before its `forward`."""

    def _methods(self, model: nn.Module) -> list[DryRunMethod]:
        return (
            [self._with_trainer, self._with_forward] if package_of(model) else [self._with_forward]
        )

    def _with_no_batch(self, model: Any, batch: None) -> None:
        if package_of(model):
            model.configure_model()
        self._start(model)

    def _with_trainer(self, model: Any, batch: Any) -> None:
        package, device = package_of(model), model.device
        for hook in _HOOKS_THAT_SAVE:
            setattr(model, hook, lambda *args, **kwargs: None)

        def begin(stage: str) -> Callable[..., None]:
            return lambda _, __, batch, *rest: self._start(model).begin_step(stage, batch)

        def end(trainer: Any, module: Any, outputs: Any, *rest: Any) -> None:
            self._start(model).end_step(None if trainer.predicting else trainers.loss_of(outputs))

        def take_optimizers(trainer: Any, module: Any) -> None:
            self._start(model).given = trainers.optimization(trainer)

        callback = package.Callback()
        callback.on_train_start = take_optimizers
        for stage, word in _WORDS.items():
            setattr(callback, f"on_{word}_batch_start", begin(stage))
            setattr(callback, f"on_{word}_batch_end", end)
        environments = import_module(f"{package.__name__}.plugins.environments")
        with TemporaryDirectory() as folder:
            trainer = package.Trainer(
                accelerator=device.type,
                devices=[device.index or 0] if device.type == "cuda" else 1,
                precision=_PRECISIONS.get(model.dtype, "32-true"),
                plugins=[environments.LightningEnvironment()],  # one process, even under SLURM
                callbacks=[callback],
                default_root_dir=folder,
                max_epochs=1,
                num_sanity_val_steps=0,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            for stage in stages_of(self._settings.rules):
                repeated: Any = [batch] * STEPS
                batches = DataLoader(repeated, batch_size=None, collate_fn=copy.deepcopy)
                trainer.limit_val_batches = int(stage == "val")
                options = {"verbose": False} if stage in ("val", "test") else {}
                getattr(trainer, _LOOPS[stage])(model, batches, **options)
                model.configure_model = lambda: None  # or the hooked layers might be replaced


def package_of(model: object) -> Any:
    """Return the one of Lightning's two packages whose module a model is, or None."""
    packages = (lightning.pytorch, pytorch_lightning)
    return next((p for p in packages if isinstance(model, p.LightningModule)), None)
