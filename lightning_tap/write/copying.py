"""Copying a tensor, whole or in pieces, into host memory that is filled end to end."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.format.dtypes import DType
from lightning_tap.format.parts import Shard
from lightning_tap.tensors.values import PLAIN_TYPES

# The same memmove twice. Letting go of the GIL costs more than a small copy does.
_SMALL_BYTES = 128 << 10
_ARGUMENTS = (None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_ADDRESS = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
_move_with_gil = ctypes.PYFUNCTYPE(*_ARGUMENTS)(_ADDRESS)
_move_without_gil = ctypes.CFUNCTYPE(*_ARGUMENTS)(_ADDRESS)


@dataclass(slots=True, eq=False)
class BufferSlice:
    """Host memory, of which the first `filled` bytes are written and never change again."""

    bytes: NDArray[np.uint8]
    address: int
    size: int
    filled: int


class Signature(NamedTuple):
    """All about a dense tensor that decides which part it goes to, and how it is copied."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_scaled: bool
    shard: Shard | None
    is_json: bool
    is_subclass: bool

    @classmethod
    def of(
        cls, tensor: Tensor, scale: Tensor | None, shard: Shard | None = None, is_json: bool = False
    ) -> "Signature":
        """Describe a tensor, which `scale` is to divide."""
        facts = tensor.shape, tensor.dtype, tensor.device, scale is not None
        return cls(*facts, shard, is_json, type(tensor) not in PLAIN_TYPES)


@dataclass(slots=True)
class CopySpec:
    """What a copy needs to know of its tensor. Asking the tensor each time takes far longer."""

    shape: torch.Size
    size: int
    """In bytes, as it is stored."""
    is_verbatim: bool
    """Whether it is a plain tensor that needs no cast, no scale and no conjugation."""

    @classmethod
    def of(cls, signature: Signature, dtype: DType) -> "CopySpec":
        """Describe the copy of a tensor into a destination of some dtype."""
        is_special = signature.is_subclass or signature.is_scaled or signature.dtype.is_complex
        is_verbatim = not is_special and signature.dtype is getattr(torch, dtype.name)
        return cls(signature.shape, math.prod(signature.shape) * dtype.itemsize, is_verbatim)


class SharedBuffer(Protocol):
    """Host memory that is reused once all who borrowed it have given it back."""

    bytes: NDArray[np.uint8]
    address: int

    def borrow(self) -> Callable[[], None]:
        """Return the function that gives it back."""


class Destination(ABC):
    """Takes elements of one dtype from one thread, and fills one slice after the other."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.torch_dtype: torch.dtype = getattr(torch, dtype.name)
        self._open: BufferSlice | None = None

    @abstractmethod
    def _open_slice(self) -> BufferSlice:
        """Set `_open` to the next slice, and return it."""

    @abstractmethod
    def close_slice(self) -> None:
        """Close the open slice, because it is full or is the last."""

    def write(self, address: int, size: int) -> None:
        """Append bytes from host memory."""
        while size:
            target = self._open or self._open_slice()
            free = target.size - target.filled
            count = size if size < free else free
            move = _move_with_gil if count < _SMALL_BYTES else _move_without_gil
            move(target.address + target.filled, address, count)
            target.filled += count
            if count == free:
                self.close_slice()
            address += count
            size -= count

    def write_shared(self, source: SharedBuffer, offset: int, size: int) -> None:
        """Append bytes that need no copy if the buffer is borrowed."""
        self.write(source.address + offset, size)

    def write_tensor(self, tensor: Tensor, scale: Tensor | None, spec: CopySpec) -> None:
        """Append a tensor's elements in C order, by a copy that is over when this returns."""
        if (
            spec.is_verbatim
            and tensor.is_cpu
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and (address := tensor.data_ptr())
        ):
            return self.write(address, spec.size)
        if torch_api.dispatch_mode_count():
            # Selective checkpointing and FLOP counters must not take our ops for the model's.
            with torch_api.disable_dispatch_modes():
                return self.write_tensor(tensor, scale, spec)
        source, itemsize = tensor.detach(), self.dtype.itemsize
        done, total = 0, source.numel()
        while done < total:
            target = self._open or self._open_slice()
            count = min(total - done, (target.size - target.filled) // itemsize)
            free = target.bytes[target.filled : target.filled + count * itemsize]
            for into, piece in pieces(torch.from_numpy(free).view(self.torch_dtype), source, done):
                copy_piece(into, piece, scale)
            target.filled += count * itemsize
            if target.filled == target.size:
                self.close_slice()
            done += count


class BufferedTensor(Destination):
    """One tensor's bytes. Their memory is reserved first, since a GPU's bytes come later."""

    def __init__(self, dtype: DType, slices: list[BufferSlice]) -> None:
        super().__init__(dtype)
        self.slices = slices
        self._closed = 0

    def _open_slice(self) -> BufferSlice:
        self._open = self.slices[self._closed]
        return self._open

    def close_slice(self) -> None:
        self._open = None
        self._closed += 1

    def result(self) -> NDArray[np.float32] | None:
        """Return the numbers of a float32 tensor in one slice, or None if they have not arrived."""
        (only,) = self.slices
        return only.bytes.view(np.float32) if only.filled == only.size else None


def pieces(target: Tensor, source: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair views that fill the flat `target` with the elements of `source` from `start` on.

    Flattening `source` instead would copy all of it, unless it is contiguous.
    """
    count = target.shape[0]
    if count == source.numel() and source.ndim:
        yield target.view(source.shape), source
    elif source.ndim <= 1 or source.is_contiguous():
        yield target, source.reshape(-1)[start : start + count]
    else:
        slab = math.prod(source.shape[1:])
        row, within = divmod(start, slab)
        head = min(count, -within % slab)
        if head:
            yield from pieces(target[:head], source[row], within)
            row += 1
        rows, tail = divmod(count - head, slab)
        if rows:
            yield from pieces(target[head : count - tail], source[row : row + rows], 0)
        if tail:
            yield from pieces(target[count - tail :], source[row + rows], 0)


def copy_piece(target: Tensor, source: Tensor, scale: Tensor | None) -> None:
    """Copy, casting to the target's dtype, with a loss scale taken out on the way."""
    if scale is None:
        target.copy_(source)
    elif target.device == source.device:
        # The scale has one axis, so the division is in float32 even for a float16 source.
        torch.div(source, scale, out=target if target.ndim else target[None])
    else:
        target.copy_(source / scale)
