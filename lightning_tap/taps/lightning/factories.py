"""Making the model and the batch that `lightning-tap plan` is given by name."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.data import DataLoader

from lightning_tap.errors import ConfigError
from lightning_tap.taps.lightning.plan import package_of


def model_and_batch(model_name: str, batch_name: str | None) -> tuple[nn.Module, Any]:
    """Without a batch's name, the batch is one that the model comes with, or else None."""
    made = _make("--model", model_name)
    model, batch = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"--model {model_name} gives a {type(model).__name__}: name a class or function that "
            "returns a module, or a module and a batch"
        )
    if batch_name:
        batch = _make("--batch", batch_name)
    elif batch is None and (package := package_of(model)):
        has_loader = is_overridden("train_dataloader", model, package.LightningModule)
        module: Any = model
        batch = next(iter(module.train_dataloader())) if has_loader else module.example_input_array
    return model, next(iter(batch)) if isinstance(batch, DataLoader) else batch


def _make(option: str, name: str) -> Any:
    location, _, attribute = name.rpartition(":")
    folder, module = Path(), name
    if location.endswith(".py"):
        folder, module = Path(location).parent, f"{Path(location).stem}:{attribute}"
    sys.path.insert(0, str(folder.resolve()))
    try:
        found = pkgutil.resolve_name(module)
        return found() if callable(found) and not isinstance(found, nn.Module) else found
    except Exception as error:
        raise ConfigError(
            f"{option} {name} raised {type(error).__name__}: {error}. Name a class or function "
            "that takes no arguments, as in my_package.models:build or train.py:Model"
        ) from error
