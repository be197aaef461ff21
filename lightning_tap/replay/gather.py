"""Gathering random rows on the host, which waits for memory much more than it copies."""

import math

import numpy as np
import torch
from torch import Tensor

# index_select lacks some dtypes, such as uint16, so it gets an integer dtype of the same size.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDE_BYTES = 1024
_AT_ONCE = 256  # rows, whose pages must all fit in the processor's TLB


def bits_of(tensor: Tensor) -> Tensor:
    """View a tensor in a dtype that can be gathered."""
    return tensor if tensor.is_complex() else tensor.view(_BITS[tensor.element_size()])


def gather(source: Tensor, rows: Tensor, out: Tensor, readers: int) -> None:
    """Copy some rows into `out`. `readers` is the number of threads that gather at once.

    Torch would start a team of threads for each reader, which pays only with cores to spare.
    """
    width = math.prod(source.shape[1:]) * source.element_size()
    is_plain = source.is_contiguous() and not source.is_complex()  # NumPy would copy any other
    if width < _WIDE_BYTES or not is_plain or torch.get_num_threads() > readers:
        torch.index_select(bits_of(source), 0, rows, out=bits_of(out))
        return
    whole, target = (t.view(-1).view(torch.uint8).numpy() for t in (source, out))
    lines, target, numbers = whole.reshape(-1, width), target.reshape(-1, width), rows.numpy()
    ends = np.add.outer(numbers * width, [0, width - 1])
    for start in range(0, len(numbers), _AT_ONCE):
        some = slice(start, start + _AT_ONCE)
        # Touching the rows first overlaps their page lookups, which the copies would do one by one.
        whole.take(ends[some], mode="clip")
        lines.take(numbers[some], 0, target[some], "clip")  # the default mode copies twice
