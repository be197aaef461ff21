"""Record activations, gradients and state_dicts from training to Zarr, and read them back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_tap.errors import ConfigError, DamageError, NotRecordedError, TapError, TapWarning

if TYPE_CHECKING:
    from lightning_tap.read.stream import Stream
    from lightning_tap.replay.loader import ReplayLoader
    from lightning_tap.run import Run, compare, open_run
    from lightning_tap.taps.lightning import ActivationTap
    from lightning_tap.taps.recorder import Recorder
    from lightning_tap.taps.saver import DataSaver

__all__ = [
    "ActivationTap",
    "ConfigError",
    "DamageError",
    "DataSaver",
    "NotRecordedError",
    "Recorder",
    "ReplayLoader",
    "Run",
    "Stream",
    "TapError",
    "TapWarning",
    "compare",
    "open_run",
]

# Imported on first use, so that reading a run loads neither torch nor Lightning.
_MODULES = {
    "ActivationTap": "taps.lightning",
    "DataSaver": "taps.saver",
    "Recorder": "taps.recorder",
    "ReplayLoader": "replay.loader",
    "Run": "run",
    "Stream": "read.stream",
    "compare": "run",
    "open_run": "run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
