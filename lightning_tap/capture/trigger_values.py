"""What the flight recorder looks at, reduced on the device to one number each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_tap._compat import torch_api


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
    """Return this rank's values as a dense, real tensor."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "placements") else tensor
    tensor = (
        tensor
        if tensor.layout is torch.strided
        else torch_api.sparse_values(tensor.to_sparse_coo())
    )
    return tensor.abs() if tensor.is_complex() else tensor
