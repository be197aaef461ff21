"""Whether a tensor's memory can be read, and on which devices ops of ours may run."""

from torch import Tensor

FREED = (
    "its storage was freed or shrunk, as offloading and FSDP do between uses: record it at a "
    "moment when it has its values"
)


def has_memory(tensor: Tensor) -> bool:
    """Say whether a strided tensor's storage holds all its elements. Reading others can crash."""
    available, last = tensor.untyped_storage().nbytes(), tensor.storage_offset()
    if tensor.is_contiguous():
        if not last:  # This is the usual case, and is asked for each record.
            return tensor.nbytes <= available
        last += tensor.numel() - 1
    else:
        lengths = zip(tensor.shape, tensor.stride(), strict=True)
        last += sum((length - 1) * stride for length, stride in lengths)
    return last < available // tensor.element_size() or not tensor.numel()


def on_cpu_or_cuda(tensor: Tensor) -> Tensor:
    """Move a tensor of any other device to the host, before any other op of ours touches it.

    Only `.cpu()` can be trusted there. On MPS, a copy to the host that also casts can overwrite
    its source, and `histc` can abort the process.
    """
    return tensor if tensor.device.type in ("cpu", "cuda", "meta") else tensor.detach().cpu()
