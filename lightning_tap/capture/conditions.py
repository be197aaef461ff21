"""What a training step depends on besides its state and its batch: taking it, and setting it."""

import platform
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_tap._compat import torch_api
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.optimizers import Optimization, parameters_of
from lightning_tap.capture.trigger_values import local_values
from lightning_tap.tensors import nesting
from lightning_tap.tensors.values import is_dense

Hyperparameters = list[dict[str, Any]]
"""For each of an optimizer's parameter groups, the values that a scheduler may change."""


def flags_of(layers: Layers) -> dict[str, bytes]:
    """Return which modules are in training mode and which parameters train, as a byte each."""
    return {
        "training": bytes(bool(module.training) for module in layers.by_name.values()),
        "requires_grad": bytes(parameter.requires_grad for _, parameter in layers.parameters()),
    }


def set_flags(layers: Layers, flags: Mapping[str, bytes]) -> None:
    """Undo `flags_of`."""
    for module, flag in zip(layers.by_name.values(), flags["training"], strict=False):
        if module.training != flag:
            module.training = bool(flag)
    for (_, parameter), flag in zip(layers.parameters(), flags["requires_grad"], strict=False):
        if parameter.requires_grad != flag:
            parameter.requires_grad_(bool(flag))


def memory_orders(batch: Any) -> dict[str, tuple[int, ...]]:
    """Find a batch's tensors whose axes lie in memory in another order, as with channels_last.

    A record doesn't keep that order, but it decides which kernels run.
    """
    tensors = nesting.tensors(batch, everything=True)
    return {path: x.dim_order() for path, x in tensors if is_dense(x) and not x.is_contiguous()}


def set_memory_orders(batch: Any, orders: Mapping[str, tuple[int, ...]]) -> None:
    """Undo `memory_orders`, in place."""
    for path, tensor in nesting.tensors(batch, everything=True) if orders else ():
        if path in orders:
            like = torch.empty_permuted(
                tensor.shape, orders[path], dtype=tensor.dtype, device="cpu"
            )
            tensor.data = like.copy_(tensor)


def hyperparameters_of(optimizer: Optimizer) -> Hyperparameters:
    """Return the learning rates, momenta and weight decays, without waiting for a device."""
    return [
        {
            key: value.detach().clone() if isinstance(value, Tensor) else value
            for key, value in group.items()
            if key in ("lr", "betas") or isinstance(value, float)
        }
        for group in optimizer.param_groups
    ]


def set_hyperparameters(optimizer: Optimizer, groups: Hyperparameters) -> None:
    """Undo `hyperparameters_of`."""
    for group, recorded in zip(optimizer.param_groups, groups, strict=False):
        for key, value in recorded.items():
            if isinstance(group.get(key), Tensor):
                group[key].fill_(float(value))
            else:
                group[key] = value


def scheduler_steps(given: Optimization) -> list[int | None]:
    """Say how often each scheduler has stepped."""
    return [getattr(scheduler, "last_epoch", None) for scheduler in given.schedulers]


def gradient_norm(optimizer: Optimizer) -> Tensor:
    """Return the norm of this rank's gradients, in a few kernels and with no collective."""
    groups: dict[tuple[object, ...], list[Tensor]] = defaultdict(list)
    for parameter in parameters_of(optimizer):
        if (gradient := parameter.grad) is not None:
            groups[gradient.device, gradient.dtype, is_dense(gradient)].append(gradient)
    norms = []
    with torch_api.disable_dispatch_modes(), torch.no_grad():
        for (device, dtype, are_dense), gradients in groups.items():
            # What holds for one dense gradient holds for all, and asking each takes as long as
            # the norms of a small model do.
            first = local_values(gradients[0])
            if not (are_dense and first.numel() and (first.device, first.dtype) == (device, dtype)):
                gradients = list(map(local_values, gradients))
            wide = torch.promote_types(first.dtype, torch.float32)  # bfloat16 hides differences
            norms.append(torch.stack(torch_api.foreach_norm(gradients, 2, dtype=wide)).norm())
        if len(norms) == 1:
            return norms[0]
        return torch.stack([n.to(norms[0]) for n in norms]).norm() if norms else torch.zeros(())


def classes_of(layers: Layers) -> dict[str, str]:
    """Name the class of each layer. The model's own is left out, so that a subclass will do."""
    return {
        name: (getattr(type(module), "cls_to_become", None) or type(module)).__name__  # if lazy
        for name, module in layers.by_name.items()
        if name
    }


def class_names(objects: Iterable[object]) -> list[str]:
    """Name the classes of optimizers or schedulers."""
    return [type(each).__name__ for each in objects]


def determinism() -> bool | str:
    """Say whether torch uses only deterministic kernels, or "warn" if it only warns of others."""
    is_on = torch.are_deterministic_algorithms_enabled()
    return "warn" if is_on and torch.is_deterministic_algorithms_warn_only_enabled() else is_on


def environment(accelerators: Sequence[torch.device], world_size: int) -> dict[str, Any]:
    """Describe all that can change how a step rounds."""
    devices = {_device_name(device) for device in accelerators or [torch.device("cpu")]}
    found = {
        "device": ", ".join(sorted(devices)),
        "torch": str(torch.__version__),
        "ranks": world_size,
        "deterministic": not accelerators or determinism() is True,
    }
    if accelerators:
        return found | {"matmul precision": torch.backends.cuda.matmul.fp32_precision}
    return found | {"threads": torch.get_num_threads()}


def _device_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    if device.type == "cpu":
        model = (
            module.get_capabilities().get("cpu_name") if hasattr(module, "get_capabilities") else ""
        )
        return f"{model or platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return (
        str(module.get_device_name(device)) if hasattr(module, "get_device_name") else device.type
    )
