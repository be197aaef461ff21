"""What the flight recorder looks at, reduced on the device to one number each."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat import torch_api
from lightning_tap.capture.kind import Kind
from lightning_tap.capture.optimizers import OptimizerWatcher, parameters_of
from lightning_tap.capture.readable import readable
from lightning_tap.capture.router import StreamRouter
from lightning_tap.tensors.values import UnstorableError


class TriggerValues(Kind):
    """Shows the flight recorder the losses and the gradients of the stages that have a window."""

    def __init__(
        self, stages: Collection[str], watcher: OptimizerWatcher, router: StreamRouter
    ) -> None:
        self._stages, self._router, self._sink = stages, router, router.sink
        watcher.listen(self)

    def on_loss(self, loss: Any) -> None:
        if self._router.stage in self._stages and self._sink.is_open:
            with self._router.device_errors():
                if (number := loss_number(loss)) is not None:
                    self._sink.watch(number, is_loss=True)

    def before_update(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        if scaler and scaler.is_enabled():  # then gradients that overflow are normal
            self._sink.note_loss_scale()
        elif self._router.stage in self._stages and self._sink.is_open:
            with self._router.device_errors():
                for number in gradient_numbers(parameters_of(optimizer)):
                    self._sink.watch(number, is_loss=False)


def loss_number(loss: Any) -> Tensor | None:
    """Return a loss as one number, or None if it is no tensor and no number."""
    if not isinstance(loss, Tensor):
        return torch.tensor(float(loss), device="cpu") if isinstance(loss, int | float) else None
    values = local_values(loss)
    return values.float().mean() if values.numel() else None


def gradient_numbers(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield, for each device, a number that is finite if the gradients there are."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None and (gradient := local_values(parameter.grad)).numel():
            by_device[gradient.device].append(gradient)
    for device, gradients in by_device.items():
        if device.type == "cpu":  # there a sum is several times as fast as the largest magnitude
            numbers = [g.sum(dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients]
        else:
            numbers = list(torch_api.foreach_norm(gradients, math.inf))
        yield torch.stack(numbers).mul_(0).sum()


def local_values(tensor: Any) -> Tensor:
    """Return this rank's values as a dense, real tensor, which is empty if they can't be read."""
    try:
        tensor = readable(tensor.detach().to_local() if hasattr(tensor, "placements") else tensor)
    except UnstorableError:
        return torch.empty(0, device="cpu")
    tensor = (
        tensor
        if tensor.layout is torch.strided
        else torch_api.sparse_values(tensor.to_sparse_coo())
    )
    return tensor.abs() if tensor.is_complex() else tensor
