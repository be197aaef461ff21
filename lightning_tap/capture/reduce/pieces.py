"""What `stats` and `moments` share: going through a large tensor in pieces of bounded size."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SMALL = 1 << 16
"""A tensor of up to so many elements is copied, and summarized together with others of its size."""

HOST_PIECE = 1 << 18
"""The elements in a piece on the CPU. It stays in the cache from one op to the next."""

_RUN = 1024  # Rounding errors pile up if more terms than this are added in float32.
_ONES = np.ones(_RUN, np.float32)
_SAFE_PEAKS = (2.0**-36, 2.0**48)  # Outside this range, squares underflow or overflow float32.
_EXPONENT_BITS = 255 << 23


class PartialSummary(NamedTuple):
    """The part of a summary that must be computed before the tensor can change.

    `finish` takes a stack of any number of such `values`, which it may overwrite, and the number of
    elements that each tensor had. It returns a row of statistics for each tensor.
    """

    values: Tensor
    finish: Callable[[Tensor, int], Tensor]
    numel: int

    def result(self) -> Tensor:
        """Finish this one summary alone."""
        return self.finish(self.values[None], self.numel)[0]


def finished(row: Tensor) -> PartialSummary:
    """Wrap a row of statistics that needs no more work."""
    return PartialSummary(row, _unchanged, 0)


def _unchanged(rows: Tensor, numel: int) -> Tensor:
    return rows


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Cut a tensor into views of at most `limit` elements. An empty tensor has none."""
    if tensor.numel() <= limit:
        if tensor.numel():
            yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(limit)
    elif len(tensor) == 1:
        yield from pieces(tensor[0], limit)
    else:
        for piece in tensor.split(max(1, limit * len(tensor) // tensor.numel())):
            yield from pieces(piece, limit)


def host_pieces(
    tensor: Tensor, scale: Tensor | None, dtype: torch.dtype = torch.float32
) -> Iterator[NDArray[Any]]:
    """Yield `tensor / scale` as flat NumPy arrays, whose ops have less overhead than torch's."""
    if scale is None and tensor.dtype is dtype and tensor.is_contiguous():
        array = tensor.numpy(force=True).reshape(-1)
        yield from (array[start : start + HOST_PIECE] for start in range(0, len(array), HOST_PIECE))
    else:
        for piece in pieces(tensor, HOST_PIECE):
            yield as_real(piece, scale, dtype).numpy().reshape(-1)


def host_row(numbers: list[Any]) -> Tensor:
    """Return numbers as float32 on the CPU. Those that are too large for it become infinities."""
    return torch.from_numpy(np.array(numbers, float)).float()


def as_real(tensor: Tensor, scale: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `tensor / scale` in a floating dtype. Complex numbers count by their magnitudes."""
    values = (tensor.abs() if tensor.is_complex() else tensor).resolve_neg().to(dtype)
    return values if scale is None else values / scale.reshape(())


def snapshot(tensor: Tensor, scale: Tensor | None) -> Tensor:
    """Return a copy of `tensor / scale` that converts to a floating dtype."""
    if scale is None and not tensor.is_complex():
        return tensor.clone()
    return as_real(tensor, scale, working_dtype(tensor))


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Return float64 for a tensor that has more digits than float32, if its device has float64."""
    return torch.float64 if tensor.element_size() > 4 and not tensor.is_mps else torch.float32


def is_on_host(tensor: Tensor) -> bool:
    """Say whether the tensor's values can be read at once, and through NumPy."""
    return tensor.is_cpu and type(tensor) is Tensor


def unit_of(low: Tensor, high: Tensor) -> Tensor:
    """Return a power of two near the largest magnitude. Dividing by it rounds nothing."""
    peak = torch.maximum(-low, high).float().clamp_min(torch.finfo(torch.float32).tiny)
    return (peak.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


class RunningMoments:
    """The moments of finite values on the CPU, where reading a result waits for nothing."""

    def __init__(self) -> None:
        self.count = 0
        self.low, self.high = math.inf, -math.inf
        self._mean = 0.0
        self._squared_deviations = 0.0

    def add(self, values: NDArray[Any], low: float, high: float) -> None:
        """Take in a flat piece, with its extremes."""
        count = len(values)
        if low == high:
            return self.merge(count, low, 0.0, low, high)
        if not _SAFE_PEAKS[0] < max(-low, high) < _SAFE_PEAKS[1]:
            values = values.astype(float)
        mean, variance = _mean_and_variance(values)
        if mean * mean > variance:  # The subtraction has cancelled digits, so center the values.
            center = values.dtype.type(mean)
            offset, variance = _mean_and_variance(values - center)
            mean = float(center) + offset
        return self.merge(count, mean, max(0.0, variance), low, high)

    def merge(self, count: int, mean: float, variance: float, low: float, high: float) -> None:
        """Take in a piece whose moments are known."""
        share, distance = count / (self.count + count), mean - self._mean
        self._squared_deviations += count * variance + self.count * share * distance * distance
        self._mean += share * distance
        self.count += count
        self.low, self.high = min(self.low, low), max(self.high, high)

    def result(self) -> tuple[float, ...]:
        """Return mean, std, rms, min, max and norm. They are NaN if there was no value."""
        if not self.count:
            return (math.nan,) * 6
        std = math.sqrt(self._squared_deviations / self.count)
        rms = math.hypot(self._mean, std)
        return self._mean, std, rms, self.low, self.high, rms * math.sqrt(self.count)


def _mean_and_variance(values: NDArray[Any]) -> tuple[float, float]:
    count = len(values)
    runs, rest = values[count % _RUN :].reshape(-1, _RUN), values[: count % _RUN]
    total = np.vecdot(runs, _ONES).sum(dtype=float)
    squares = np.vecdot(runs, runs).sum(dtype=float)
    if len(rest):
        total, squares = total + rest.sum(dtype=float), squares + np.square(rest, dtype=float).sum()
    mean = float(total) / count
    return mean, float(squares) / count - mean * mean
