"""The `stats` of a tensor, on its device and in float32. Nothing here waits for a GPU.

Mean, deviation, extremes and norm are those of the finite values, so that one NaN or an attention
mask doesn't blank them. They are computed in units of the largest magnitude: squares overflow from
2e19 on, which is just where a diverging run gets interesting.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap.capture.reduce.pieces import (
    SMALL,
    PartialSummary,
    RunningMoments,
    as_real,
    finished,
    host_pieces,
    host_row,
    is_on_host,
    pieces,
    snapshot,
    unit_of,
)
from lightning_tap.format.summary_fields import EDGE_STEP, HIGHEST_EDGE, LOWEST_EDGE, STATS_FIELDS

_DEVICE_PIECE = 1 << 24  # This bounds the temporaries, and float32 counts exactly up to here.
_BIAS, _NONFINITE = 127, 255  # These are values of float32's exponent.
_LOW, _HIGH = LOWEST_EDGE + _BIAS, HIGHEST_EDGE + _BIAS
_BIN_COUNT = 256 // EDGE_STEP
_MOMENTS, _FRACTIONS = slice(1, 6), slice(6, 9)
_INF, _NAN = math.inf, math.nan


def start_stats(tensor: Tensor, scale: Tensor | None = None, more_zeros: int = 0) -> PartialSummary:
    """Begin the vector that `STATS_FIELDS` names, for `tensor / scale` and some further zeros."""
    if 0 < tensor.numel() <= SMALL and not more_zeros:
        return PartialSummary(snapshot(tensor, scale), stats_of_copies, tensor.numel())
    compute = stats_on_host if is_on_host(tensor) else stats_on_device
    return finished(compute(tensor, scale, more_zeros))


def stats_on_host(tensor: Tensor, scale: Tensor | None, more_zeros: int) -> Tensor:
    """Compute the stats of a CPU tensor, leaving out the work that its values don't need."""
    running, zeros, neginf = RunningMoments(), more_zeros, 0
    bins = np.zeros(_BIN_COUNT, np.int64)
    for values in host_pieces(tensor, scale):
        low, high = float(values.min()), float(values.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            neginf += int(np.count_nonzero(values == -_INF))
            if not len(values := values[np.isfinite(values)]):
                continue
            low, high = float(values.min()), float(values.max())
        running.add(values, low, high)
        counts = _count_bins_on_host(values)
        bins += counts
        if counts[0]:
            zeros += int(np.count_nonzero(values == 0))
    if more_zeros:
        running.merge(more_zeros, 0.0, 0.0, 0.0, 0.0)
        bins[0] += more_zeros
    count = tensor.numel() + more_zeros
    mean, std, _, *rest = running.result()
    fractions = [number / max(1, count) for number in (zeros, count - running.count, neginf)]
    first, last, each = (_LOW + 1) // EDGE_STEP, (_HIGH + 1) // EDGE_STEP, bins.tolist()
    histogram = [sum(each[:first]) - zeros, *each[first:last], sum(each[last:])]
    return host_row([count, mean, std, *rest, *fractions, *histogram])


def _count_bins_on_host(values: NDArray[np.float32]) -> NDArray[np.int64]:
    """Count finite values by (exponent + 1) // 2, which changes at each of the histogram's edges.

    Counting is the slowest step, so the bins of two neighbors are counted as one 16-bit number.
    """
    codes = np.empty(len(values) + len(values) % 2, np.uint8)
    codes[-1] = 0
    np.right_shift(values.view(np.uint32), 23, out=codes[: len(values)], casting="unsafe")
    codes += 1
    codes //= 2
    rows = int(codes.max()) + 1
    pairs = torch.from_numpy(codes.view(np.int16)).bincount(minlength=256 * rows)
    table = pairs.numpy().reshape(rows, 256)[:, :rows]
    counts = np.zeros(_BIN_COUNT, np.int64)
    counts[:rows] = table.sum(0) + table.sum(1)
    counts[0] -= len(values) % 2
    return counts


def stats_on_device(tensor: Tensor, scale: Tensor | None, more_zeros: int) -> Tensor:
    """Compute the stats with ops that don't depend on the tensor's values."""
    rows = [
        _count_rows(as_real(piece, scale).reshape(1, -1)) for piece in pieces(tensor, _DEVICE_PIECE)
    ]
    if more_zeros or not rows:
        rows.append(torch.zeros(1, len(STATS_FIELDS), dtype=torch.float32, device=tensor.device))
        rows[-1][0, 0:7:6].fill_(more_zeros)  # They are both the count and the zeros.
        rows[-1][0, _MOMENTS].fill_(0 if more_zeros else _NAN)
    row = rows[0][0] if len(rows) == 1 else _merge(torch.cat(rows))
    row[_FRACTIONS].div_(row[0].clamp_min(1))
    return row


def stats_of_copies(stack: Tensor, numel: int) -> Tensor:
    """Return the stats of each of a stack of small tensors."""
    rows = _count_rows(stack.reshape(-1, numel).float())
    rows[:, _FRACTIONS].div_(numel)
    return rows


def _count_rows(x: Tensor) -> Tensor:
    """Return the stats of each row of a matrix, with counts in place of the fractions."""
    exponents = _count_exponents(x)
    count, nonfinite = exponents.sum(1), exponents[:, _NONFINITE]
    work = torch.empty_like(x)
    zeros = torch.eq(x, 0, out=work).sum(1)
    neginf = torch.eq(x, -_INF, out=work).sum(1)
    low = torch.nan_to_num(x, _INF, _INF, _INF, out=work).amin(1)
    high = torch.nan_to_num(x, -_INF, -_INF, -_INF, out=work).amax(1)
    unit, finite = unit_of(low, high), count - nonfinite
    torch.div(x, unit[:, None], out=work).nan_to_num_(_NAN, _NAN, _NAN)
    mean = work.nansum(1) / finite
    variance = work.sub_(mean[:, None]).square_().nansum(1) / finite
    norm = (finite * (variance + mean * mean)).sqrt()
    blank = mean * 0  # This is NaN if no value is finite.
    moments = (mean * unit, variance.sqrt() * unit, low + blank, high + blank, norm * unit)
    tiny, huge = exponents[:, :_LOW].sum(1) - zeros, exponents[:, _HIGH:_NONFINITE].sum(1)
    head = torch.stack([count, *moments, zeros, nonfinite, neginf, tiny], 1)
    bins = exponents[:, _LOW:_HIGH].unflatten(1, (-1, EDGE_STEP)).sum(2)
    return torch.cat([head, bins, huge[:, None]], 1)


def _count_exponents(x: Tensor) -> Tensor:
    """Count each row's exponents, in one histogram that has 256 bins for each row."""
    bins = 256 * len(x)
    indices = (x.view(torch.int32) >> 23).bitwise_and_(255)
    if len(x) > 1:
        indices += torch.arange(0, bins, 256, dtype=torch.int32, device=x.device)[:, None]
    if x.is_cpu:
        counts = indices.reshape(-1).bincount(minlength=bins)
    else:  # bincount would wait for the GPU. CUDA's histc is deterministic for integers alone.
        counts = (indices if x.is_cuda else indices + 0.5).histc(bins, 0, bins)
    return counts.float().view(-1, 256)


def _merge(rows: Tensor) -> Tensor:
    """Join the stats of pieces. Those with no finite value have NaN moments, and no weight."""
    row = rows.sum(0)
    means, deviations, lows, highs, norms = rows[:, _MOMENTS].T
    low, high = lows.nan_to_num(_INF).amin(), highs.nan_to_num(-_INF).amax()
    unit, finite = unit_of(low, high), rows[:, 0] - rows[:, STATS_FIELDS.index("nonfinite")]
    weights = finite / finite.sum()
    mean = (weights * means.nan_to_num(0) / unit).sum()
    spreads = (deviations / unit).square() + (means / unit - mean).square()
    deviation, norm = (weights * spreads).nansum().sqrt(), (norms / unit).square().nansum().sqrt()
    moments = torch.stack([mean * unit, deviation * unit, low, high, norm * unit])
    row[_MOMENTS] = moments + mean * 0
    return row
