"""Tallies: what `stats` and `moments` keep of each piece of a tensor, and how those add up.

A tally is a float64 vector. For `moments` it has five entries, which cover all values. For `stats`
these five cover the finite values, so that one NaN or an attention mask doesn't blank them, and
counts follow: of zeros, of values that are not finite, of -inf, and of each bin of the histogram.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap.format.summary_fields import EDGE_STEP, HIGHEST_EDGE, LOWEST_EDGE

COUNT, MEAN, STD, LOW, HIGH, ZEROS, NONFINITE, NEGINF, FIRST_BIN = range(9)
BINS = (HIGHEST_EDGE - LOWEST_EDGE) // EDGE_STEP + 2
WIDTHS = {"moments": ZEROS, "stats": FIRST_BIN + BINS}


def of_zeros(how: str, count: int) -> NDArray[np.float64]:
    """Return the tally of so many zeros, which may be none."""
    tally = np.zeros(WIDTHS["stats"])
    tally[[COUNT, ZEROS]] = count
    if not count:
        tally[[LOW, HIGH]] = np.inf, -np.inf
    return tally[: WIDTHS[how]]


def to_rows(how: str, tallies: NDArray[np.float64]) -> NDArray[np.float32]:
    """Turn tallies with the axes (record, piece, entry) into each record's row of statistics."""
    with np.errstate(all="ignore"):
        count, mean, std, low, high = _merge(tallies)
        # With no value or one that is not finite, this is NaN. Otherwise it is 0.
        blank = low * 0 + high * 0
        # The moments of equal values are exact, whatever their sums have rounded.
        is_constant = low == high
        mean = np.where(is_constant, low, mean) + blank
        std = np.where(is_constant, 0, std) + blank
        low, high = np.where(count > 0, (low, high), np.nan)
        rms = np.hypot(mean, std)
        norm = rms * np.sqrt(count)
        columns: list[Any]
        if how == "moments":
            columns = [count, mean, std, rms, low, high, norm]
        else:
            sums = tallies.sum(1).T
            count = count + sums[NONFINITE]
            fractions = sums[ZEROS:FIRST_BIN] / np.maximum(1, count)
            columns = [count, mean, std, low, high, norm, *fractions, *sums[FIRST_BIN:]]
        return np.array(columns, np.float32).T.copy()


def _merge(tallies: NDArray[np.float64]) -> tuple[NDArray[np.float64], ...]:
    """Return the count, mean, std, minimum and maximum of each record's pieces together."""
    if tallies.shape[1] == 1:
        return tuple(tallies[:, 0, :ZEROS].T)
    counts, means, stds, lows, highs = tallies[..., :ZEROS].transpose(2, 0, 1)
    count = counts.sum(1)
    weights = counts / count[:, None]
    mean = (weights * means).sum(1)
    variance = (weights * (stds**2 + (means - mean[:, None]) ** 2)).sum(1)
    return count, mean, np.sqrt(variance), lows.min(1), highs.max(1)


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Cut a tensor into views of at most `limit` elements. Tensors of one shape are cut alike."""
    if tensor.numel() <= limit:
        yield tensor
    elif len(tensor) == 1:
        yield from pieces(tensor[0], limit)
    else:
        for piece in tensor.split(max(1, limit * len(tensor) // tensor.numel())):
            yield from pieces(piece, limit)
