"""The AMP loss scale: knowing which gradients carry it, without ever reading it from the GPU."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from lightning_tap.capture.calls import after_backward
from lightning_tap.capture.observe import Undo, observe
from lightning_tap.tensors import nesting


class LossScale:
    """Marks the backward passes that start from a scaled loss.

    Asking the scaler would not do: a gradient penalty runs an unscaled pass in the same step.
    """

    def __init__(self) -> None:
        self.scaler: GradScaler | None = None
        """The scaler that was last used."""
        self._running: dict[torch.device, Tensor] = {}

    def watch(self, scaler_class: type[GradScaler]) -> Undo:
        """Follow all scalers of a class, so that none can be forgotten."""
        undo = ExitStack()
        # FSDP's ShardedGradScaler has a method of its own, which never calls the inherited one.
        own = [cls for cls in scaler_class.__subclasses__() if "scale" in vars(cls)]
        for cls in (scaler_class, *own):
            undo.callback(observe(cls, "scale", self._on_scale))
        return undo.close

    def end_step(self) -> None:
        """Forget a backward pass that an exception ended."""
        self._running = {}

    def of_backward(self, gradient: Tensor) -> Tensor | None:
        """Return the scale that a gradient of the running backward pass carries."""
        if not (running := self._running):
            return None
        if gradient.device not in running:
            running[gradient.device] = beside(next(iter(running.values())), gradient)
        return running[gradient.device]

    @torch.compiler.disable
    def _on_scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not scaler.is_enabled() or scaler._scale is None:
            return scaled
        self.scaler = scaler
        factor = scaler._scale.reshape(1).clone()

        def start(_: Tensor) -> None:
            self._running = {factor.device: factor}
            after_backward(self.end_step)

        for _, loss in nesting.tensors(scaled):
            if loss.requires_grad:
                loss.register_hook(start)
        return scaled


def left_in_gradients(scaler: GradScaler | None, optimizer: Optimizer) -> Tensor | None:
    """Return the scale that an optimizer's gradients still carry, as those of fused ones do."""
    if scaler is None or not scaler.is_enabled() or scaler._scale is None:
        return None
    state = scaler._per_optimizer_states.get(id(optimizer))
    return scaler._scale.reshape(1) if not state or state["stage"] is OptState.READY else None


def beside(scale: Tensor, tensor: Tensor) -> Tensor:
    """Move a scale to a tensor's device. Only a copy to the CPU has to wait."""
    return scale.to(tensor.device, non_blocking=not tensor.is_cpu)
