"""How each torch dtype is stored. Those that Zarr lacks are widened, and narrowed bit for bit."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_QUIET_NAN = 0x7FC00000
_HALF_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}


@dataclass(frozen=True)
class DType:
    """A torch dtype, by name, and the NumPy dtype that holds it on disk."""

    name: str
    itemsize: int
    stored: np.dtype[Any]

    def widen(self, raw: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Turn a tensor's bytes into the bytes to store."""
        if self.itemsize == self.stored.itemsize:
            return raw
        if self.name == "bfloat16":
            return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.uint8)
        if self.name == "complex32":
            return raw.view(np.float16).astype(np.float32).view(np.uint8)
        return float8_bits(self.name)[raw].view(np.uint8)

    def all_finite(self, raw: NDArray[np.uint8]) -> bool:
        """Say whether a tensor's bytes hold no NaN and no infinity."""
        if infinity := _HALF_INFINITY.get(self.name):  # as bits: NumPy is slow at float16
            return bool((raw.view(np.uint16) & 0x7FFF).max(initial=0) < infinity)
        return bool(np.isfinite(self.widen(raw).view(self.stored)).all())

    def has_infinity(self, raw: NDArray[np.uint8]) -> bool:
        """Say whether the bytes of a float16 or bfloat16 tensor hold an infinity."""
        return bool((raw.view(np.uint16) & 0x7FFF == _HALF_INFINITY[self.name]).any())

    def narrow(self, stored: NDArray[Any]) -> NDArray[np.uint8]:
        """Turn stored values back into a tensor's bytes."""
        flat = np.ascontiguousarray(stored).reshape(-1)
        if self.itemsize == self.stored.itemsize:
            return flat.view(np.uint8)
        if self.name == "bfloat16":  # as bits, since a cast would change NaNs
            return (flat.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        if self.name == "complex32":
            return flat.view(np.float32).astype(np.float16).view(np.uint8)
        bits = float8_bits(self.name)
        codes = np.argsort(bits).astype(np.uint8)
        return codes[np.searchsorted(bits[codes], flat.view(np.uint32))]

    def to_tensor(self, stored: NDArray[Any]) -> Any:
        """Turn stored values back into a tensor of this dtype."""
        import torch

        if self.itemsize == self.stored.itemsize:
            return torch.from_numpy(np.ascontiguousarray(stored).reshape(-1)).reshape(stored.shape)
        dtype = getattr(torch, self.name)
        if not stored.size:
            return torch.empty(stored.shape, dtype=dtype)
        return torch.from_numpy(self.narrow(stored)).view(dtype).reshape(stored.shape)


@cache
def float8_bits(name: str) -> NDArray[np.uint32]:
    """The float32 bits for each of the 256 codes. A NaN carries its code as its payload."""
    codes = np.arange(256)
    mantissa_bits, bias, nans = _FLOAT8[name.removeprefix("float8_")]
    if mantissa_bits:
        exponent, mantissa = divmod(codes & 0x7F, 1 << mantissa_bits)
        fraction = mantissa / (1 << mantissa_bits) + (exponent > 0)
        values = np.where(codes & 0x80, -1.0, 1.0) * np.ldexp(fraction, exponent.clip(1) - bias)
    else:
        values = np.ldexp(1.0, codes.clip(max=254) - bias)
    if name == "float8_e5m2":
        values[[0x7C, 0xFC]] = np.inf, -np.inf
    bits = values.astype(np.float32).view(np.uint32)
    bits[nans] = codes[nans] | _QUIET_NAN
    return bits


_SAME = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
# The bits of the mantissa, the bias of the exponent, and the codes that are NaN.
_FLOAT8 = {
    "e4m3fn": (3, 7, [0x7F, 0xFF]),
    "e4m3fnuz": (3, 8, [0x80]),
    "e5m2": (2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "e5m2fnuz": (2, 16, [0x80]),
    "e8m0fnu": (0, 127, [0xFF]),
}

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(DType(name, np.dtype(name).itemsize, np.dtype(name)) for name in _SAME),
        *(DType(f"float8_{name}", 1, np.dtype("float32")) for name in _FLOAT8),
        DType("bfloat16", 2, np.dtype("float32")),
        DType("complex32", 4, np.dtype("complex64")),
    )
}
