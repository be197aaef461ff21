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

from lightning_tap.write.transfer import RowSpecs

_LEAST_BYTES = 1 << 20  # below this, the heap does well


class BatchBuffers:
    """Allocates batches of up to `rows` rows, and reuses the memory of up to `max_free`."""

    def __init__(self, row_specs: RowSpecs, rows: int, max_free: int) -> None:
        self._row_specs, self._rows, self._max_free = row_specs, rows, max_free
        # Finalizers append from any thread and at any moment, which a lock wouldn't survive.
        self._free: dict[Any, deque[mmap.mmap]] = {key: deque(maxlen=max_free) for key in row_specs}

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchBuffers, (self._row_specs, self._rows, self._max_free)

    def empty(self, rows: int) -> dict[Any, Tensor]:
        """Return an uninitialized tensor for each key. No other tensor shares its memory."""
        return {key: self._tensor(key, rows) for key in self._row_specs}

    def _tensor(self, key: Any, rows: int) -> Tensor:
        dtype, shape = self._row_specs[key]
        width = dtype.itemsize * math.prod(shape)
        if rows * width < _LEAST_BYTES:
            return torch.empty((rows, *shape), dtype=dtype, device="cpu")
        free = self._free[key]
        try:
            memory = free.pop()
        except IndexError:
            # Private, or a forked process would write into its parent's batches.
            memory = mmap.mmap(-1, self._rows * width, access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # only some Linux systems have huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
        # The tensor's storage holds this array, so it lives as long as any view of the tensor.
        array = np.frombuffer(memory, np.uint8, rows * width)
        weakref.finalize(array, free.append, memory)
        return torch.from_numpy(array).view(dtype).view(rows, *shape)
