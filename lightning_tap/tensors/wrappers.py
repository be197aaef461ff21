"""The values of quantized tensors, and of subclasses that keep their data in other tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_tap.tensors.dtensor import is_dtensor

_CONVERTERS = ("get_original_weight", "to_original_precision", "dequantize")
"""The methods by which quantized subclasses, such as torchao's, give their values."""


def is_wrapper(value: object) -> bool:
    """Say whether a tensor subclass handles its own ops. DTensors and nested ones don't count."""
    return (
        isinstance(value, Tensor)
        and type(value) is not Tensor
        and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
        and not (value.is_nested or is_dtensor(value))
    )


def plain(tensor: Any) -> Tensor:
    """Return the values that a quantized tensor or a wrapper stands for. It may raise anything."""
    if not is_wrapper(tensor):
        return tensor.dequantize() if tensor.is_quantized else tensor
    with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
        if isinstance(tensor, torch.sparse.SparseSemiStructuredTensor):
            return tensor.to_dense()
        for name in _CONVERTERS:
            if getattr(type(tensor), name, None) is not getattr(Tensor, name, None):
                values = getattr(tensor, name)()
                if type(values) is not type(tensor):
                    return plain(values)
        target = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        target.copy_(tensor)
        return target


def inner_tensors(tensor: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that a wrapper is made of, if it says which, each with its dotted path."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            inner = getattr(tensor, name)
            if is_wrapper(inner):
                yield from inner_tensors(inner, f"{prefix}{name}.")
            elif isinstance(inner, Tensor):
                yield prefix + name, inner


def with_inner_tensors(like: Any, new: Mapping[str, Tensor], prefix: str = "") -> Any:
    """Make a wrapper of the same class and settings as `like`, from other inner tensors."""
    names, context = like.__tensor_flatten__()
    inner = {name: getattr(like, name) for name in names}
    for name, old in inner.items():
        if is_wrapper(old):
            inner[name] = with_inner_tensors(old, new, f"{prefix}{name}.")
        elif isinstance(old, Tensor):
            inner[name] = new[prefix + name].to(old.device)
    return type(like).__tensor_unflatten__(inner, context, like.shape, like.stride())
