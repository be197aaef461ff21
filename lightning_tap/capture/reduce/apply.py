"""Applying a rule's reduction to a tensor, on its device and before the copy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tap.capture.readable import readable
from lightning_tap.capture.reduce import masked
from lightning_tap.capture.reduce.fingerprint import fingerprint
from lightning_tap.capture.reduce.summaries import start_summary
from lightning_tap.config.reductions import Reduction
from lightning_tap.tensors.dtensor import is_sharded
from lightning_tap.tensors.values import UnstorableError
from lightning_tap.tensors.wrappers import plain

_KEEP_DTYPE: dict[str, Callable[..., Tensor]] = {"min": torch.amin, "max": torch.amax}
_IN_FLOAT: dict[str, Callable[..., Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "std": lambda x, dim: torch.std(x, dim, correction=0),
    "norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
}


def reduce(
    how: Reduction,
    value: Any,
    scale: Tensor | None,
    batch_axis: int | None = 0,
    mask: Tensor | None = None,
) -> tuple[Any, Tensor | None]:
    """Return the reduced value, and the loss scale that its copy has yet to take out.

    `batch_axis` is None for a tensor that has no samples. `mask` has the shape of the leading axes,
    with the batch axis first, where a fingerprint also needs it in the tensor. A function of the
    user's is given the padding too. For `stats` and `moments`, call `summarize`.
    """
    tensor = _local_tensor(value, how)
    with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
        if how.function:
            return _call(how.function, tensor, scale), None
        if tensor.is_nested or tensor.layout is not torch.strided:
            raise UnstorableError(f"{how.text} needs a dense tensor: write reduce: stats")
        if mask is not None and _is_float8(tensor):
            tensor = tensor.float()
        if how.is_fingerprint and mask is not None:
            tensor = masked.packed(tensor, mask, has_samples=batch_axis is not None)
        if how.is_fingerprint:
            return fingerprint(tensor, batch_axis), scale
        if mask is not None:
            mask = masked.spread(mask, tensor.ndim, batch_axis or 0)
        return _along_axes(how, tensor, scale, mask)


def summarize(
    how: Reduction, value: Any, scale: Tensor | None, mask: Tensor | None = None
) -> Tensor:
    """As `start_summary`, for any value. Only a dense tensor can have a mask."""
    tensor = _local_tensor(value, how)
    if tensor.is_nested:
        items = [item.reshape(-1) for item in tensor.unbind()]
        return start_summary(how.text, torch.cat(items), scale)
    if tensor.layout is torch.strided:
        return start_summary(how.text, tensor, scale, mask)
    values = tensor.to_sparse_coo().coalesce().values()  # A row that was hit twice counts once.
    return start_summary(how.text, values, scale, more_zeros=tensor.numel() - values.numel())


def dense_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of this rank's piece of a dense tensor, and () for any other value."""
    if not isinstance(value, Tensor) or value.is_nested or value.layout is not torch.strided:
        return ()
    tensor: Any = plain(value)
    return tuple((tensor.detach().to_local() if hasattr(tensor, "placements") else tensor).shape)


def _local_tensor(value: Any, how: Reduction) -> Tensor:
    """Take this rank's piece: any op on a DTensor itself might start a collective."""
    if not isinstance(value, Tensor):
        if not isinstance(value, int | float | np.number | np.ndarray):
            raise UnstorableError(
                f"a {type(value).__name__} can't be reduced: give it a rule of its own"
            )
        return torch.tensor(value, device="cpu")
    tensor: Any = value
    if not hasattr(tensor, "placements"):
        return plain(readable(tensor))
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnstorableError("it is a DTensor that the ranks have yet to add up")
    if is_sharded(tensor) and not how.is_summary:
        raise UnstorableError(f"it is sharded, and {how.text} needs all of it: write reduce: stats")
    return plain(readable(tensor.detach().to_local()))


def _along_axes(
    how: Reduction, x: Tensor, scale: Tensor | None, real: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    for axis in how.axes or ():
        if not -x.ndim <= axis < x.ndim:
            raise UnstorableError(
                f"{how.text} names axis {axis}, but its shape is {tuple(x.shape)}"
            )
    axes = how.axes or tuple(range(x.ndim))
    if how.index is not None and real is not None:
        return masked.indexed(x, real, axes[0] % x.ndim, how.index), scale
    if how.index is not None:
        return x[(*[slice(None)] * (axes[0] % x.ndim), how.index)], scale
    if how.name in _KEEP_DTYPE:
        x = x.float() if _is_float8(x) else x
    else:
        x, scale = _unscaled(x, scale), None
    if real is not None:
        return masked.along_axes(how.name, x, real, axes), scale
    return (_KEEP_DTYPE | _IN_FLOAT)[how.name](x, axes), scale


def _call(function: Callable[[Any], Any], tensor: Tensor, scale: Tensor | None) -> Any:
    # The function must not change training, so it gets a copy and a forked random state.
    own = tensor.clone() if scale is None else _unscaled(tensor, scale)
    devices = [] if tensor.is_cpu else [tensor.device]
    with torch.random.fork_rng(devices, device_type=tensor.device.type):
        return function(own)


def _is_float8(x: Tensor) -> bool:
    return x.is_floating_point() and x.element_size() == 1


def _unscaled(x: Tensor, scale: Tensor | None) -> Tensor:
    wide = x if x.is_complex() or x.dtype is torch.float64 else x.float()
    return wide if scale is None else wide / scale.reshape(())
