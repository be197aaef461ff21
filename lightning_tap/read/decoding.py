"""Turning a record of tagged JSON into values, with tensors or with NumPy arrays."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap._compat.containers import quantized_tensor
from lightning_tap.format import tagged


def decode(raw: bytes, record: Callable[[str], Any], as_torch: bool, keep_arrays: bool) -> Any:
    """Decode a record. With `keep_arrays`, what was a NumPy array becomes one again."""

    def array(given: tagged.Array) -> Any:
        if given.data is None and not given.layout:  # its stream was removed
            return None
        if not keep_arrays:
            return replace(given, mask=as_numpy(given.mask)).unwrapped()
        return replace(given, data=as_numpy(given.data), mask=as_numpy(given.mask)).to_numpy()

    if as_torch:
        return tagged.loads(raw, record, _sparse_tensor, quantized_tensor, _torch_object, array)
    return tagged.loads(raw, record, _dense_array, _dequantized, _torch_name, array)


def as_numpy(value: Any) -> Any:
    """Turn a tensor into an array, and leave any other value as it is."""
    if not hasattr(value, "numpy"):
        return value
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()


def _dense_array(shape: tuple[int, ...], indices: NDArray[Any], values: NDArray[Any]) -> Any:
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, tuple(indices.T), values)
    return dense


def _sparse_tensor(shape: tuple[int, ...], indices: Any, values: Any) -> Any:
    import torch

    return torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=True)


def _dequantized(integers: NDArray[Any], scale: Any, zero_point: Any, axis: int | None) -> Any:
    shape = [-1 if each == axis else 1 for each in range(integers.ndim)]
    scale, zero_point = np.reshape(scale, shape), np.reshape(zero_point, shape)
    return ((integers.astype(np.float64) - zero_point) * scale).astype(np.float32)


def _torch_name(kind: str, name: str) -> str:
    return name


def _torch_object(kind: str, name: str) -> object:
    import torch

    if kind == "dtype":
        dtype = vars(torch).get(name)  # getattr would import a submodule of that name
        return dtype if isinstance(dtype, torch.dtype) else tagged.Unsupported(f"torch.{name}")
    try:
        return torch.device(name)
    except RuntimeError:  # one that only a plug-in knows
        return tagged.Unsupported(f"device {name}")
