"""Presenting a NumPy array as a tensor without copying it, so that `host_memory` holds."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap._compat import torch_api

_COPIED_BYTES = 256 << 10


def as_tensor(given: NDArray[Any]) -> Tensor:
    """Return a tensor with an array's values, which is only to be read, and only right away."""
    array = np.asarray(given)
    can_view = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if can_view and array.dtype.isnative and array.flags.aligned:
        # torch warns of a read-only array, so it gets another array on the same memory.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        writable = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        return torch.from_numpy(writable)
    if array.nbytes <= _COPIED_BYTES:
        return _native_copy(array)
    dtype = getattr(torch, array.dtype.name)
    return _LazyArray(array, torch.empty(array.shape, dtype=dtype, device="meta"))


def _native_copy(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


class _LazyArray(Tensor):
    """An array that torch can't view, such as a reversed or a big-endian one, in C order.

    Slicing it copies nothing. Any other op gets a copy of just the elements that its slice spans.
    """

    _array: NDArray[Any]
    _window: Tensor
    """A tensor without memory, whose offset and strides count the array's elements."""

    def __new__(cls, array: NDArray[Any], window: Tensor) -> "_LazyArray":
        self: _LazyArray = torch_api.make_wrapper_subclass(
            cls, window.shape, window.stride(), dtype=window.dtype, device="cpu"
        )
        self._array, self._window = array, window
        return self

    def _values(self) -> Tensor:
        shape, strides, start = self.shape, self.stride(), self._window.storage_offset()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return _native_copy(self._array.flat[start : start + span]).as_strided(shape, strides)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.is_view:
            return cls(args[0]._array, op(args[0]._window, *args[1:], **kwargs or {}))
        return op(*[arg._values() if isinstance(arg, cls) else arg for arg in args], **kwargs or {})
