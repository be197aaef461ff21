"""Tensors that are kept on one CUDA stream and used on another.

Lightning builds DDP under a side CUDA stream, so hooks on parameters run there, while the layers
run on the default one. A user may also clip or step under a CUDA stream of their own. A kernel that
reads a kept tensor then has two hazards:

1. It may overtake the kernel that writes the tensor.
2. Once the tensor is dropped, its own CUDA stream may overwrite it in mid-read. The allocator hands
   the memory out again, or autograd adds to a gradient in place because nobody else holds it.
   `record_stream` would prevent only the first of these.

So the reader waits for the other CUDA streams first, and they wait for the reader afterwards. The
host never waits, and with a single CUDA stream nothing is queued at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_tap.capture.readable import readable
from lightning_tap.write import transfer


class KeptTensors:
    """Knows on which CUDA streams some tensors were kept. It holds none of the tensors."""

    def __init__(self) -> None:
        self._devices: dict[torch.device, tuple[transfer.Cuda | None, set[Any]]] = {}

    def note(self, tensor: Tensor) -> None:
        """Note that tensors on this one's device are kept on the current CUDA stream."""
        if (device := tensor.device) not in self._devices:
            self._devices.setdefault(device, (transfer.runtime_for(device), set()))
        cuda, streams = self._devices[device]
        if cuda and not cuda.is_capturing():
            streams.add(cuda.current_stream())

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Return a copy to keep. Raises `UnstorableError` if the tensor can't be read now."""
        values = readable(tensor)
        self.note(values)
        return values.clone() if values.device == tensor.device else values

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within the block, the current CUDA stream may read the kept tensors."""
        pairs = [
            (cuda, current, other)
            for cuda, streams in list(self._devices.values())
            if cuda and not cuda.is_capturing()  # A CUDA graph can't wait for work outside it.
            for other in list(streams)
            if other != (current := cuda.current_stream())
        ]
        for cuda, current, other in pairs:
            current.wait_event(transfer.event_on(cuda, other))  # hazard 1
        try:
            yield
        finally:
            for cuda, current, other in pairs:
                other.wait_event(transfer.event_on(cuda, current))  # hazard 2
