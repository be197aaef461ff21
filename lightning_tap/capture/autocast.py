"""Noting the precision that training computes in, which a tensor's dtype does not show.

`compare` sets its tolerances by it. The first step of each stage is watched, so later steps cost
nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tap._compat.patching import patch_method
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.format.precision import FINGERPRINTS, PRECISION, SOURCES, rounding_of
from lightning_tap.write.sink import RecordSink

_FORMATS = {"tf32": "tf32", "bf16": "bfloat16"}  # by the value of torch's fp32_precision
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    nn.RNNBase,
)


class PrecisionWatcher(Kind):
    """Tells the sink of the formats that it sees, for the marker."""

    def __init__(self, model: nn.Module, sink: RecordSink) -> None:
        self._model, self._sink = model, sink
        self._stages: set[str] = set()
        self._formats: dict[str, set[str]] = {source: set() for source in SOURCES}
        self._devices: set[str] = set()
        self._undo = UndoStack()
        self._is_watching = False

    def attach(self, undo: UndoStack) -> None:
        undo.push(self._undo.close)

    def begin_step(self, step: Step) -> None:
        """Look at the model and at torch's settings, and watch for autocast until `end_step`."""
        if step.stage in self._stages:
            return
        self._stages.add(step.stage)
        model = self._model
        parameters = list(model.parameters())
        self._devices = {parameter.device.type for parameter in parameters} or {"cpu"}
        self._formats["weights"] |= {_name(p.dtype) for p in parameters if p.is_floating_point()}
        backends = torch.backends
        settings: dict[str, tuple[Any, Any]] = {
            "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),  # type: ignore[attr-defined]
            "cuda": (backends.cuda.matmul, backends.cudnn.conv),  # type: ignore[attr-defined]
        }
        for matmul, convolution in (settings[name] for name in self._devices & settings.keys()):
            self._formats["matmul"].add(_FORMATS.get(matmul.fp32_precision, "float32"))
            if any(isinstance(module, _CONVOLUTIONS) for module in model.modules()):
                self._formats["convolution"].add(
                    _FORMATS.get(convolution.fp32_precision, "float32")
                )
        self._note_autocast()
        # A model may enter autocast anywhere, also around layers that have no hook.
        self._is_watching = True
        patch_method(self._undo, torch.autocast, "__enter__", self._on_autocast)

    def end_step(self) -> None:
        """Stop watching, if this step was watched."""
        if self._is_watching:
            self._undo.close()
            formats = {source: sorted(names) for source, names in self._formats.items()}
            self._sink.note(PRECISION, formats)
            self._is_watching = False

    def _on_autocast(self, enter: Callable[..., Any], context: torch.autocast) -> Any:
        result = enter(context)
        if not torch.compiler.is_dynamo_compiling():
            self._note_autocast()
        return result

    def _note_autocast(self) -> None:
        for device in self._devices:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                self._formats["autocast"].add(_name(torch.get_autocast_dtype(device)))


class FingerprintSources:
    """Tells the sink what each stream's fingerprints are taken of."""

    def __init__(self, sink: RecordSink) -> None:
        self._sink = sink
        self._sources: dict[str, tuple[str, int]] = {}

    def note(self, stream: str, source: Any, fingerprints: Tensor) -> None:
        """Note a stream's first tensor, and any later one of a lower precision."""
        if not isinstance(source, Tensor):
            source = torch.as_tensor(source)
        known, dtype = self._sources.get(stream), _name(source.dtype)
        if not known or rounding_of(dtype) > rounding_of(known[0]):
            samples = len(fingerprints) if fingerprints.ndim > 1 else 1
            # A new mapping, since the committing thread may be reading the old one.
            self._sources = {**self._sources, stream: (dtype, source.numel() // max(1, samples))}
            self._sink.note(FINGERPRINTS, self._sources)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
