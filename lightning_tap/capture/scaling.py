"""The AMP loss scale: knowing which gradients carry it, without ever reading it from the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat import grad_scaler, torch_api
from lightning_tap._compat.patching import patch_method
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture import graphs
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.router import StreamRouter
from lightning_tap.errors import warn
from lightning_tap.tensors import nesting
from lightning_tap.tensors.memory import on_cpu_or_cuda

_MAY_BE_SCALED = (
    "A backward pass follows a scaled one, and doesn't start from scaler.scale(...). If it goes on "
    "from that one's gradients, as in a chunked loss, its recorded gradients still carry the scale"
)


class LossScale(Kind):
    """Marks the backward passes that start from a scaled loss.

    Asking the scaler would not do: a gradient penalty runs an unscaled pass in the same step.
    """

    def __init__(self, router: StreamRouter) -> None:
        self.scaler: GradScaler | None = None
        """The scaler that was last used."""
        self.running: Tensor | None = None
        """The scale of the backward pass that is running, if it has one."""
        self.latest: Tensor | None = None
        """The scale of the latest scaled pass, which is kept after that has ended."""
        self.was_used = False
        """Whether this step has had a scaled pass."""
        self._router = router
        self._has_warned = False

    def watch(self, undo: UndoStack, scaler_class: type[GradScaler]) -> None:
        """Follow all scalers of a class, so that none can be forgotten."""
        # FSDP's ShardedGradScaler has a method of its own, which never calls the inherited one.
        own = [cls for cls in scaler_class.__subclasses__() if "scale" in vars(cls)]
        for cls in (scaler_class, *own):
            patch_method(undo, cls, "scale", self._on_scale)

    def begin_step(self, step: Step) -> None:
        self.was_used = False

    def end_step(self) -> None:
        """Forget a backward pass that an exception ended."""
        self.running = None

    def of_backward(self, gradient: Tensor) -> Tensor | None:
        """Return the scale that a gradient of the running backward pass carries."""
        scale = self.running
        if scale is None and self.was_used and not self._has_warned and graphs.adds_to_grad():
            self._has_warned = True
            warn(_MAY_BE_SCALED)
        if scale is None or scale.device == gradient.device:
            return scale
        # A copy that was kept for the next gradient might be read on another CUDA stream too soon.
        with self._router.device_errors():
            return to_device_of(scale, gradient)
        return None

    @torch.compiler.disable
    def _on_scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if (live := grad_scaler.current_scale(scaler)) is None:
            return scaled
        self.scaler = scaler
        with self._router.device_errors():
            factor = on_cpu_or_cuda(live).clone()

            def start(_: Tensor) -> None:
                self.running = self.latest = factor
                self.was_used = True
                torch_api.after_backward(self.end_step)

            for _, loss in nesting.tensors(scaled):
                if loss.requires_grad:
                    loss.register_hook(start)
        return scaled


def left_in_gradients(scaler: GradScaler | None, optimizer: Optimizer) -> Tensor | None:
    """Return the scale that an optimizer's gradients still carry, as those of fused ones do."""
    if scaler is None or (scale := grad_scaler.current_scale(scaler)) is None:
        return None
    return None if grad_scaler.has_unscaled(scaler, optimizer) else on_cpu_or_cuda(scale)


def to_device_of(scale: Tensor, tensor: Tensor) -> Tensor:
    """Move a scale to where a tensor is divided by it. Only a copy to the CPU has to wait."""
    return scale.to(tensor.device, non_blocking=True) if tensor.is_cuda else scale.cpu()
