"""Reductions over the real positions of a padded tensor.

Padding may hold NaN, so values are selected and never multiplied by the mask. No result's shape
depends on the mask's values, so nothing waits for a device. Where an entry of a result has no real
position to come from, it is 0.
"""

import math

import torch
from torch import Tensor


def spread(mask: Tensor, ndim: int, batch_axis: int) -> Tensor:
    """Give a mask the axes of a tensor, so that it broadcasts."""
    real = mask.reshape(*mask.shape, *[1] * (ndim - mask.ndim))
    return real.movedim(0, batch_axis) if ndim > 1 else real


def along_axes(name: str, x: Tensor, real: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Compute one of `OVER_AXES`. For all but min and max, `x` must be floating."""
    if name in ("min", "max"):
        lowest, highest = _limits(x.dtype)
        reduce, worst = (torch.amin, highest) if name == "min" else (torch.amax, lowest)
        return reduce(x.masked_fill(~real, worst), axes).masked_fill(~real.any(axes), 0)
    x = x.masked_fill(~real, 0)
    if name == "sum":
        return x.sum(axes)
    if name == "norm":
        return torch.linalg.vector_norm(x, dim=axes)
    repeats = math.prod(x.shape[axis] for axis in axes if real.shape[axis] == 1)
    count = (real.sum(axes, keepdim=True) * repeats).clamp_min(1)
    mean = x.sum(axes, keepdim=True) / count
    if name == "mean":
        return mean.squeeze(axes)
    norm = torch.linalg.vector_norm(x.sub_(mean).masked_fill_(~real, 0), dim=axes)
    return norm / count.squeeze(axes).to(norm.dtype).sqrt()


def indexed(x: Tensor, real: Tensor, axis: int, index: int | slice) -> Tensor:
    """Index an axis as if it had only its real positions, so that -1 is the last real token."""
    if isinstance(index, int):
        x.select(axis, index)  # raises if it is out of range
        return indexed(x, real, axis, slice(index, index + 1 or None)).squeeze(axis)
    key = (*[slice(None)] * axis, index)
    if real.shape[axis] != x.shape[axis]:  # an axis that has no padding
        return x[key].masked_fill(~real, 0)
    count = real.sum(axis, keepdim=True)
    start, stop = (
        (count + end if end < 0 else count.clamp_max(end)).clamp_min(0)
        for end in (index.start or 0, x.shape[axis] if index.stop is None else index.stop)
    )
    offsets = torch.arange(x[key].shape[axis], device=x.device) * (index.step or 1)
    wanted = start + offsets.reshape(-1, *[1] * (x.ndim - axis - 1))
    positions = _real_first(real, axis).gather(axis, wanted.clamp_max(x.shape[axis] - 1))
    return x.take_along_dim(positions, axis).masked_fill_(wanted >= stop, 0)


def packed(x: Tensor, mask: Tensor, has_samples: bool) -> Tensor:
    """Move each sample's real positions to its front, and put zeros behind them.

    A fingerprint of the result is the same however the sample was padded.
    """
    if not x.numel():
        return x
    real = mask.reshape(len(mask) if has_samples else 1, -1)
    order = _real_first(real, 1)
    samples = torch.arange(len(real), device=x.device)[:, None]
    moved = x.reshape(*real.shape, -1)[samples, order]
    return moved.masked_fill_(~real.gather(1, order)[..., None], 0)


def _real_first(real: Tensor, axis: int) -> Tensor:
    return (~real).to(torch.uint8).argsort(dim=axis, stable=True)


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
