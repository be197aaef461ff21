"""`tap.plan`: a dry run with a module's own steps, under a Trainer that keeps nothing."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_tap.callback import trainers
from lightning_tap.capture.dry_run.preview import Preview, preview
from lightning_tap.capture.dry_run.session import (
    STEPS,
    DryRunSession,
    on_a_copy,
    run_forward,
    stages_of,
)
from lightning_tap.config.settings import Rule, TapSettings
from lightning_tap.errors import ConfigError, TapError, TapWarning
from lightning_tap.write.flight.recorder import memory_for

_LOOPS = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}
_PRECISIONS = {torch.float64: "64-true", torch.bfloat16: "bf16-true", torch.float16: "16-true"}
_WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}
_HOOKS_THAT_SAVE = (
    *("prepare_data", "configure_callbacks", "on_fit_end", "teardown"),
    *(f"on_{s}{end}_end" for s in _WORDS.values() for end in ("", "_epoch")),
)


class DryRun:
    """One call of `tap.plan`."""

    def __init__(self, settings: TapSettings, tap: object) -> None:
        self.session: DryRunSession | None = None
        self._settings, self._tap = settings, tap
        self._rules: Sequence[Rule] = settings.rules

    def preview(self, model: nn.Module, batch: Any, steps: int) -> Preview:
        """Do the dry run in the first way that works: the module's steps, or else its `forward`."""
        if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
            raise ConfigError(f"steps={steps!r}: write how many batches you will train on")
        ways = (
            [self._with_trainer, self._with_forward] if package_of(model) else [self._with_forward]
        )
        failures: list[str] = []
        for way in [self._with_no_batch] if batch is None else ways:
            try:
                notes = self._try(way, model, batch)
            except TapError:
                raise
            except Exception as error:
                name = "forward" if way == self._with_forward else "step"
                failures.append(f"the model's {name} raised {type(error).__name__}: {error}")
                cause = error
                continue
            assert self.session
            if batch is None:
                notes = ["give a batch to see shapes and sizes"]
            elif way == self._with_forward and self._rules:
                notes.append("only forward ran, with AdamW and the sum of its outputs as the loss")
            memory = self._settings.host_memory
            return preview(self.session, steps, memory, memory_for, failures + notes)
        raise ConfigError(
            f"{'; and '.join(failures)}. Give a batch as your DataLoader makes it"
        ) from cause

    def _try(self, way: Callable[[Any, Any], None], model: nn.Module, batch: Any) -> list[str]:
        self.session = None
        with on_a_copy(model, batch, self._tap) as copies, _hushed() as caught:
            failed = True
            try:
                way(*copies)
                failed = not self._rules
            finally:
                if self.session:
                    self.session.close(failed)
        return [str(each.message) for each in caught if issubclass(each.category, TapWarning)]

    def _start(self, model: Any) -> DryRunSession:
        if not self.session:
            self.session = DryRunSession(model, self._rules)
            self.session.attach()
        return self.session

    def _with_no_batch(self, model: Any, batch: None) -> None:
        if package_of(model):
            model.configure_model()
        self._start(model)

    def _with_forward(self, model: Any, batch: Any) -> None:
        self._with_no_batch(model, None)
        run_forward(self._start(model), model, batch, stages_of(self._rules))

    def _with_trainer(self, model: Any, batch: Any) -> None:
        package, device = package_of(model), model.device
        for hook in _HOOKS_THAT_SAVE:
            setattr(model, hook, lambda *args, **kwargs: None)

        def begin(stage: str) -> Callable[..., None]:
            return lambda _, __, batch, *rest: self._start(model).begin_step(stage, batch)

        def end(trainer: Any, module: Any, outputs: Any, *rest: Any) -> None:
            self._start(model).end_step(None if trainer.predicting else trainers.loss_of(outputs))

        callback = package.Callback()
        callback.on_train_start = lambda t, _: self._start(model).watch(trainers.optimization(t))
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
            for stage in stages_of(self._rules):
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


@contextmanager
def _hushed() -> Iterator[list[warnings.WarningMessage]]:
    """Catch all warnings, and keep Lightning's remarks on the hardware back."""
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        logging.disable(disabled)
