"""The one check before an op of ours, such as a reduction or a clone, reads a user's tensor."""

from torch import Tensor

from lightning_tap.tensors.memory import on_cpu_or_cuda
from lightning_tap.tensors.values import UnstorableError, with_memory
from lightning_tap.write import transfer


def readable(tensor: Tensor) -> Tensor:
    """Return a tensor's values, detached, where ops on them can't disturb training.

    Raises:
        UnstorableError: Its storage was freed, or the op would become part of a CUDA graph.
    """
    if (cuda := transfer.runtime_for(tensor.device)) and cuda.is_capturing():
        raise UnstorableError(transfer.CAPTURING)
    return on_cpu_or_cuda(with_memory(tensor).detach())
