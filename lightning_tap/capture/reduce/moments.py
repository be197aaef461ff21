"""The `moments` of a tensor, in few ops on its device. Nothing here waits for a GPU.

Unlike `stats`, they don't pass over NaNs and infinities, which would take several more passes. If a
tensor has one, its `min` or `max` is not finite, and `mean`, `std`, `rms` and `norm` are NaN.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_tap.capture.reduce.pieces import (
    SMALL,
    PartialSummary,
    RunningMoments,
    finished,
    host_pieces,
    host_row,
    is_on_host,
    snapshot,
    unit_of,
    working_dtype,
)
from lightning_tap.capture.reduce.stats import stats_on_device
from lightning_tap.format.summary_fields import STATS_FIELDS

_FULL_PRECISION = (torch.float32, torch.float64)
_HALF_PRECISION = (torch.float16, torch.bfloat16)


def start_moments(
    tensor: Tensor, scale: Tensor | None = None, more_zeros: int = 0
) -> PartialSummary:
    """Begin the vector that `MOMENTS_FIELDS` names, for `tensor / scale` and some further zeros."""
    if 0 < tensor.numel() <= SMALL and not more_zeros:
        return PartialSummary(snapshot(tensor, scale), moments_of_copies, tensor.numel())
    if is_on_host(tensor):
        return finished(moments_on_host(tensor, scale, more_zeros))
    return moments_on_device(tensor, scale, more_zeros)


def moments_on_host(tensor: Tensor, scale: Tensor | None, more_zeros: int) -> Tensor:
    """Compute the moments of a CPU tensor, leaving out the work that its values don't need."""
    running, nonfinite = RunningMoments(), []
    for values in host_pieces(tensor, scale, working_dtype(tensor)):
        low, high = float(values.min()), float(values.max())
        if math.isfinite(low) and math.isfinite(high):
            running.add(values, low, high)
        else:
            nonfinite += [low, high]
    if more_zeros:
        running.merge(more_zeros, 0.0, 0.0, 0.0, 0.0)
    fields = running.result()
    if nonfinite:
        low, high = np.min([*nonfinite, running.low]), np.max([*nonfinite, running.high])
        fields = (math.nan, math.nan, math.nan, low, high, math.nan)
    return host_row([tensor.numel() + more_zeros, *fields])


def moments_on_device(tensor: Tensor, scale: Tensor | None, more_zeros: int) -> PartialSummary:
    """Begin the moments with reductions that read the tensor where it lies, and copy nothing."""
    is_plain = tensor.numel() and not more_zeros
    if is_plain and tensor.dtype in _FULL_PRECISION:
        std, mean = torch.std_mean(tensor, correction=0)
    elif is_plain and tensor.dtype in _HALF_PRECISION and not (tensor.is_mps or tensor.is_cpu):
        # Given a float32 result, the kernels widen as they read. std_mean would round to 3 digits.
        mean = tensor.mean(dtype=torch.float32)
        std = torch.std(tensor, correction=0, out=torch.empty_like(mean))
    else:
        row = stats_on_device(tensor, scale, more_zeros)
        values = torch.where(row[STATS_FIELDS.index("nonfinite")] > 0, math.nan, row[1:5])
        return PartialSummary(values, _complete, tensor.numel() + more_zeros)
    # aminmax copies a tensor that is not contiguous.
    extremes = tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    values = torch.stack([mean, std, *extremes])
    return PartialSummary(values if scale is None else values / scale, _complete, tensor.numel())


def moments_of_copies(stack: Tensor, numel: int) -> Tensor:
    """Return the moments of each of a stack of small tensors, which it overwrites."""
    x = stack.reshape(-1, numel).to(working_dtype(stack))
    low, high = x.amin(1), x.amax(1)
    unit = unit_of(low, high)  # In this unit, no square overflows or underflows.
    x /= unit[:, None]
    center = x.mean(1)
    # The center is rounded. If the mean dwarfs the spread, the offset that is left matters.
    offset = x.sub_(center[:, None]).mean(1)
    std = x.sub_(offset[:, None]).square_().mean(1).sqrt_()
    return _complete(torch.stack([(center + offset) * unit, std * unit, low, high], 1), numel)


def _complete(rows: Tensor, numel: int) -> Tensor:
    """Make whole rows of moments from rows of mean, std, min and max."""
    extremes = rows[:, 2:]
    mean, std = (rows[:, :2] + (extremes * 0).sum(1, keepdim=True)).T  # Infinities give NaN.
    rms = torch.hypot(mean, std)
    count = torch.full_like(mean, numel)
    return torch.stack([count, mean, std, rms, *extremes.T, rms * math.sqrt(numel)], 1).float()
