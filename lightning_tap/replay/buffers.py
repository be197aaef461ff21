"""Host memory for batches, which is used again once nothing refers to it.

With plain allocation, each reader thread's heap holds on to many batches that were freed, and
fresh memory costs as much in page faults as the gather that fills it.
"""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tap.transfer import Forms

_LEAST_BYTES = 1 << 20  # below this, the heap does well


class BatchBuffers:
    """Gives batches of up to `rows` rows, and keeps the memory of `most` that were dropped."""

    def __init__(self, forms: Forms, rows: int, most: int) -> None:
        self._forms, self._rows, self._most = forms, rows, most
        # Finalizers append from any thread and at any moment, which a lock wouldn't survive.
        self._free: dict[Any, deque[mmap.mmap]] = {key: deque(maxlen=most) for key in forms}

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchBuffers, (self._forms, self._rows, self._most)

    def empty(self, rows: int) -> dict[Any, Tensor]:
        """Return a tensor for each key, whose memory no other tensor has."""
        return {key: self._tensor(key, rows) for key in self._forms}

    def _tensor(self, key: Any, rows: int) -> Tensor:
        dtype, shape = self._forms[key]
        width = dtype.itemsize * math.prod(shape)
        if rows * width < _LEAST_BYTES:
            return torch.empty((rows, *shape), dtype=dtype, device="cpu")
        free = self._free[key]
        try:
            memory = free.pop()
        except IndexError:
            # Private, or a forked process would write into its parent's batches.
            memory = mmap.mmap(-1, self._rows * width, access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # only Linux has them, and not every one
                memory.madvise(mmap.MADV_HUGEPAGE)
        # The tensor's storage holds this array, so it lives as long as any view of the tensor.
        array = np.frombuffer(memory, np.uint8, rows * width)
        weakref.finalize(array, free.append, memory)
        return torch.from_numpy(array).view(dtype).view(rows, *shape)
