"""Tallies of `stats` and `moments` on a GPU, with few ops, of which none waits for a result.

The device only reads the tensor, and leaves a few numbers for each piece of it: a reading. Whatever
can be worked out from those is left to `tallies`, which runs on the host once they have arrived.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap.capture.reduce import tally
from lightning_tap.format.summary_fields import EDGE_STEP, HIGHEST_EDGE, LOWEST_EDGE

PIECE = 1 << 24
"""How many elements to take at a time. It bounds the temporaries, and float32 counts up to here."""

_HALF_PRECISION = (torch.float16, torch.bfloat16)
_EXPONENT_BITS = 255 << 23
_INF, _NAN = math.inf, math.nan


def _upper_ends() -> NDArray[np.float32]:
    """The largest value of each class: -inf, the negative bins, 0, the positive bins, and inf."""
    edges = (2.0 ** np.arange(LOWEST_EDGE, HIGHEST_EDGE + 1, EDGE_STEP)).astype(np.float32)
    limits = np.finfo(np.float32)
    negative = [-_INF, *-edges[::-1], -limits.smallest_subnormal]
    return np.array([*negative, 0, *np.nextafter(edges, np.float32(0)), limits.max, _INF], "f4")


_UPPER_ENDS = _upper_ends()
_ZERO_CLASS = 1 + tally.BINS
_NAN_CLASS = len(_UPPER_ENDS)
_PADDING_CLASS = _NAN_CLASS + 1
_CLASSES = _PADDING_CLASS + 1
_NUMBERS = 6  # that come before the counts of the classes in a full reading


def quick_moments(tensor: Tensor, scale: Tensor | None) -> Tensor | None:
    """Read the moments where the tensor lies, with no copy. Return None if its dtype needs one."""
    if tensor.dtype is torch.float32:
        std, mean = torch.std_mean(tensor, correction=0)
    elif tensor.dtype in _HALF_PRECISION and not tensor.is_cpu:
        # Given a float32 result, the kernels widen as they read. std_mean would round to 3 digits.
        mean = tensor.mean(dtype=torch.float32)
        std = torch.std(tensor, correction=0, out=torch.empty_like(mean))
    else:
        return None
    # aminmax copies a tensor that is not contiguous.
    extremes = tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    count = mean.new_full((), tensor.numel(), dtype=torch.float64)
    reading = torch.stack([count, mean, std, *extremes])
    if scale is not None:
        reading[1:].div_(scale.reshape(()))
    return reading


def full_readings(pieces: Iterable[tuple[Tensor, Tensor | None]], more_zeros: int) -> Tensor:
    """Read the pieces of a tensor, each with its mask, and count in some further zeros."""
    readings = [_read(values, mask) for values, mask in pieces]
    if more_zeros:
        readings.append(torch.zeros_like(readings[0]))
        readings[-1][_NUMBERS + _ZERO_CLASS].fill_(more_zeros)
    return torch.stack(readings).double()


def _read(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        x = torch.where(mask, x, _NAN)  # What follows passes over NaNs.
    x = x.contiguous()
    # The copy is queued, and doesn't wait: the driver sets so few bytes aside at once.
    ends = torch.from_numpy(_UPPER_ENDS).to(x.device, x.dtype, non_blocking=True)
    classes = torch.bucketize(x, ends, out_int32=True)
    if mask is not None:
        classes = torch.where(mask, classes, _PADDING_CLASS)
    # bincount would wait for the GPU. CUDA's histc is deterministic for integers alone.
    counts = (classes if x.is_cuda else classes + 0.5).histc(_CLASSES, 0, _CLASSES)
    del classes

    work = torch.nan_to_num(x, _INF, _INF, _INF)
    low = work.amin()
    high = torch.nan_to_num(x, -_INF, -_INF, -_INF, out=work).amax()
    # Squares overflow from 2e19 on, which is just where a diverging run gets interesting. So the
    # unit is a power of two near the largest magnitude, by which dividing rounds nothing.
    peak = torch.maximum(-low, high).float().clamp_min(torch.finfo(torch.float32).tiny)
    unit = (peak.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    work.div_(unit).nan_to_num_(_NAN, _NAN, _NAN)
    center = work.nansum() / counts[1 : _NAN_CLASS - 1].sum()
    spread, offset = torch.std_mean(work.sub_(center).nan_to_num_(0, 0, 0), correction=0)
    return torch.cat([torch.stack([low, high, unit, center, offset, spread]), counts])


def tallies(how: str, readings: NDArray[np.float64]) -> NDArray[np.float64]:
    """Turn readings, which lie along the last axis, into tallies."""
    if readings.shape[-1] == tally.WIDTHS["moments"]:  # A quick reading is a tally already.
        return readings
    low, high, unit, center, offset, spread = np.moveaxis(readings[..., :_NUMBERS], -1, 0)
    counts = readings[..., _NUMBERS:]
    neginf, zeros, posinf, nans = (
        counts[..., index] for index in (0, _ZERO_CLASS, _NAN_CLASS - 1, _NAN_CLASS)
    )
    bins = counts[..., _ZERO_CLASS + 1 : _NAN_CLASS - 1] + counts[..., _ZERO_CLASS - 1 : 0 : -1]
    finite, nonfinite = bins.sum(-1) + zeros, neginf + posinf + nans
    with np.errstate(all="ignore"):
        # The offset and the spread are of all elements, with a 0 for each that is left out.
        dilution = counts.sum(-1) / finite
        shift = offset * dilution
        variance = np.maximum(0, (spread**2 + offset**2) * dilution - shift**2)
        mean, std = np.where(finite > 0, ((center + shift) * unit, np.sqrt(variance) * unit), 0)
    if how == "stats":
        head = np.stack([finite, mean, std, low, high, zeros, nonfinite, neginf], -1)
        return np.concatenate([head, bins], -1)
    low = np.select([nans > 0, neginf > 0], [_NAN, -_INF], low)
    high = np.select([nans > 0, posinf > 0], [_NAN, _INF], high)
    return np.stack([finite + nonfinite, mean, std, low, high], -1)
