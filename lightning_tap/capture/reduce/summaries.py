"""`stats` and `moments`, in two halves: before the tensor can change, and later on the host.

What the first half hands to the second is the record that a stream takes. It is one of these:

- A small tensor itself, which is never float64. Copying it costs training less than any op would,
  and the records of many steps are then summarized together.
- A float64 vector: the finished row, of a tensor on the host.
- A float64 matrix: the readings of a tensor on a GPU.
"""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap.capture.reduce import device, host, tally
from lightning_tap.tensors.values import PLAIN_TYPES

_SMALL = 1 << 16  # elements
_SMALL_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool}
_MOST_RECORDS = 256  # at a time: each takes a table of counts


def is_small(value: Any) -> bool:
    """Say whether a value, if it is dense, is to be handed over as it is."""
    return (
        type(value) in PLAIN_TYPES and value.dtype in _SMALL_DTYPES and 0 < value.numel() <= _SMALL
    )


def start_summary(
    how: str,
    tensor: Tensor,
    scale: Tensor | None = None,
    mask: Tensor | None = None,
    more_zeros: int = 0,
) -> Tensor:
    """Read a dense tensor, and return a record of a few numbers for `finish_summaries`.

    Args:
        how: "stats" or "moments".
        tensor: Complex numbers count by their magnitudes.
        scale: A loss scale, by which the values are divided.
        mask: Booleans in the shape of the tensor's leading axes. Only where it is true do values
            count, and the others may be anything.
        more_zeros: How many further zeros to count, which a sparse tensor leaves out.
    """
    dtype = torch.float64 if how == "moments" and tensor.element_size() > 4 else torch.float32
    if tensor.numel() and not (tensor.is_cpu and type(tensor) is Tensor):
        is_plain = how == "moments" and mask is None and not more_zeros
        if is_plain and (reading := device.quick_moments(tensor, scale)) is not None:
            return reading[None]
        return device.full_readings(_pieces(tensor, scale, mask, dtype, device.PIECE), more_zeros)
    tallies = []
    for values, own in _pieces(tensor, scale, mask, dtype, host.PIECE):
        # After `.numpy()`, the storage could never be resized again, as FSDP and offloading do.
        array = np.from_dlpack(values if own is None else values[own])
        tallies.append(host.tallies(how, array.reshape(1, -1))[0])
    if more_zeros or not tallies:
        tallies.append(tally.of_zeros(how, more_zeros))
    return torch.from_numpy(tally.to_rows(how, np.array([tallies]))[0].astype(np.float64))


def finish_summaries(how: str, records: NDArray[Any]) -> NDArray[np.float32]:
    """Return a row of statistics for each record along the first axis."""
    if records.dtype == np.float64:
        if records.ndim == 2:
            return records.astype(np.float32)
        return tally.to_rows(how, device.tallies(how, records))
    values = records.reshape(len(records), -1)
    dtype = np.float64 if how == "moments" and values.itemsize > 4 else np.float32
    count = min(_MOST_RECORDS, max(1, host.PIECE // max(1, values.shape[1])))
    tallies = [
        host.tallies(how, np.ascontiguousarray(values[first : first + count], dtype))
        for first in range(0, len(values), count)
    ]
    return tally.to_rows(how, np.concatenate(tallies)[:, None])


def _pieces(
    tensor: Tensor, scale: Tensor | None, mask: Tensor | None, dtype: torch.dtype, limit: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield `tensor / scale` in a floating dtype, piece by piece, each with its mask."""
    if not tensor.numel():
        return
    masks: Iterator[Tensor | None] = repeat(None)
    if mask is not None:
        spread = mask.reshape(*mask.shape, *[1] * (tensor.ndim - mask.ndim)).expand(tensor.shape)
        masks = tally.pieces(spread, limit)
    elif tensor.numel() > limit and tensor.is_contiguous():
        tensor = tensor.view(-1)  # This gives the fewest pieces.
    for piece, own in zip(tally.pieces(tensor, limit), masks, strict=False):
        values = (piece.abs() if piece.is_complex() else piece).resolve_neg().to(dtype)
        yield values if scale is None else values / scale.reshape(()), own
