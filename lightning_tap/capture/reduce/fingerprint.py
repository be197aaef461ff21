"""Computing fingerprints on a tensor's device. format/fingerprint.py defines them.

No matrix product is used: its precision would depend on the device and on the user's settings.
"""

import math
from functools import cache

import torch
from torch import Tensor

from lightning_tap.format.fingerprint import PERIOD, SIZE, weights
from lightning_tap.tensors.values import UnstorableError

# How many elements of each sample are processed at a time. On the CPU the partial sums should stay
# in the cache, and on a GPU the kernels should be few.
_CPU_BLOCK = SIZE * 256
_GPU_BLOCK = SIZE * 4096


def fingerprint(tensor: Tensor, batch_axis: int | None) -> Tensor:
    """Return `SIZE` numbers for each sample, or for the whole tensor if it has no batch axis.

    They are float32, or float64 for a float64 tensor.
    """
    has_samples = batch_axis is not None and tensor.ndim > 0
    if batch_axis and tensor.ndim > 1:
        if not -tensor.ndim <= batch_axis < tensor.ndim:
            raise UnstorableError(f"batch_axis={batch_axis} is beyond its {tensor.ndim} axes")
        tensor = tensor.movedim(batch_axis, 0)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not has_samples:
        return _project(tensor.reshape(1, -1))[0]
    return _project(tensor.reshape(len(tensor), math.prod(tensor.shape[1:])))


def _project(samples: Tensor) -> Tensor:
    count, length = samples.shape
    dtype = torch.float64 if samples.dtype is torch.float64 else torch.float32
    if samples.is_floating_point() and samples.element_size() == 1:
        samples = samples.float()  # torch does not promote float8
    table = _weights_on(samples.device)
    block = _CPU_BLOCK if samples.is_cpu else _GPU_BLOCK
    width = min(block, length + -length % SIZE)
    sums = torch.zeros(count, width, dtype=dtype, device=samples.device)
    for start in range(0, length, block):
        size, offset = min(block, length - start), start % PERIOD
        target = sums if size == width else sums[:, :size]
        target.addcmul_(samples[:, start : start + size], table[offset : offset + size])
    return sums.view(count, width // SIZE, SIZE).sum(1)


@cache
def _weights_on(device: torch.device) -> Tensor:
    """Return the weights twice in a row, so that a block's weights are always one slice."""
    return torch.from_numpy(weights()).repeat(2).to(device)
