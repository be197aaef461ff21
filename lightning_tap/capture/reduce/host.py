"""Tallies of `stats` and `moments` on the host, where reading a value waits for nothing.

So the work that the values don't need is left out. A tally never depends on the other tensors that
are summarized with it: which those are is a matter of timing, and equal runs must give equal bits.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_tap.capture.reduce import tally
from lightning_tap.format.summary_fields import EDGE_STEP, HIGHEST_EDGE, LOWEST_EDGE

PIECE = 1 << 18
"""How many elements to take at a time. They stay in the cache from one op to the next."""

_RUN = 1024  # Rounding errors pile up if more terms than this are added in float32.
_ONES = np.ones(_RUN, np.float32)
_SAFE_PEAKS = (2.0**-36, 2.0**48)  # Outside this range, squares underflow or overflow float32.
_BIAS = 127  # of float32's exponent


def tallies(how: str, x: NDArray[Any]) -> NDArray[np.float64]:
    """Return a tally for each row of a float32 matrix. `moments` also take float64."""
    if not x.shape[1]:
        return np.tile(tally.of_zeros(how, 0), (len(x), 1))
    result = np.zeros((len(x), tally.WIDTHS[how]))
    low, high = x.min(1), x.max(1)
    peak = np.maximum(-low, high)
    if how == "stats" and not np.isfinite(peak).all():
        return np.array([_stats_of_finite_values(row) for row in x])
    result[:, tally.COUNT], result[:, tally.LOW], result[:, tally.HIGH] = x.shape[1], low, high
    with np.errstate(all="ignore"):
        mean, variance = _centered_moments(x)
        is_unsafe = (peak > _SAFE_PEAKS[1]) | (peak < _SAFE_PEAKS[0])
        if is_unsafe.any() and (is_unsafe := is_unsafe & (peak > 0)).any():
            mean[is_unsafe], variance[is_unsafe] = _centered_moments(x[is_unsafe].astype(float))
    result[:, tally.MEAN], result[:, tally.STD] = mean, np.sqrt(np.maximum(0, variance))
    if how == "stats":
        result[:, tally.FIRST_BIN :] = _histograms(x)
        for row in np.flatnonzero(result[:, tally.FIRST_BIN]):  # Zeros are in the lowest bin.
            result[row, tally.ZEROS] = np.count_nonzero(x[row] == 0)
        result[:, tally.FIRST_BIN] -= result[:, tally.ZEROS]
    return result


def _stats_of_finite_values(values: NDArray[np.float32]) -> NDArray[np.float64]:
    finite = values[np.isfinite(values)]
    result: NDArray[np.float64] = tallies("stats", finite[None])[0]
    result[tally.NONFINITE] = len(values) - len(finite)
    result[tally.NEGINF] = np.count_nonzero(values == -np.inf)
    return result


def _centered_moments(x: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each row's mean and variance."""
    mean, variance = _moments(x)
    # If the mean dwarfs the spread, the subtraction has cancelled digits, so center the values.
    if (has_cancelled := mean * mean > variance).any():
        center = np.where(has_cancelled, mean, 0).astype(x.dtype)
        offset, variance = _moments(x - center[:, None])
        mean = center + offset
    return mean, variance


def _moments(x: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    count, sums = x.shape[1], np.zeros((2, len(x)))
    whole = count - count % _RUN
    for runs in (x[:, :whole].reshape(len(x), -1, _RUN), x[:, None, whole:]):
        if runs.size:
            both = np.vecdot(runs, _ONES[: runs.shape[2]]), np.vecdot(runs, runs)
            sums += np.array(both, float).sum(2)
    mean, squares = sums / count
    return mean, squares - mean * mean


def _histograms(x: NDArray[np.float32]) -> NDArray[np.int64]:
    """Count each row's finite values by their exponents.

    Counting is the slowest step, so the bins of two values are counted as one number.
    """
    (rows, length), size = x.shape, tally.BINS
    bins = np.empty(x.shape, np.uint8)
    np.right_shift(x.view(np.uint32), 23, out=bins, casting="unsafe")
    bins.clip(np.uint8(_BIAS + LOWEST_EDGE - 1), np.uint8(_BIAS + HIGHEST_EDGE), out=bins)
    bins -= _BIAS + LOWEST_EDGE - EDGE_STEP
    bins //= EDGE_STEP
    half = length // 2
    pairs = np.multiply(bins[:, :half], size, dtype=np.int16 if rows == 1 else np.int32)
    pairs += bins[:, half : 2 * half]
    if rows > 1:  # Each row gets a table of its own.
        pairs += np.arange(0, rows * size**2, size**2, dtype=np.int32)[:, None]
    flat = torch.from_numpy(pairs.reshape(-1)).bincount(minlength=rows * size**2)  # NumPy is slower
    table = flat.numpy().reshape(rows, size, size)
    counts: NDArray[np.int64] = table.sum(1) + table.sum(2)
    if length % 2:
        counts[np.arange(rows), bins[:, -1]] += 1
    return counts
