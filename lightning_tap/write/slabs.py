"""Slabs: the buffers that training fills with one record after the other, on the host or a GPU."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.write import transfer
from lightning_tap.write.budget import Buffer, Pool
from lightning_tap.write.segments import ALIGNMENT, Place, Row, Segment, Signature
from lightning_tap.write.threads import device_error

_SMALL_PER_FULL = 32  # small steps take small slabs

# The same memmove twice. Letting go of the GIL costs more than a small copy does.
_SMALL_BYTES = 128 << 10
_ARGUMENTS = (None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_ADDRESS = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
_move_with_gil = ctypes.PYFUNCTYPE(*_ARGUMENTS)(_ADDRESS)
_move_without_gil = ctypes.CFUNCTYPE(*_ARGUMENTS)(_ADDRESS)


class Slabs:
    """The open slab of one device, and how far the open segment has filled it.

    All methods are called under the sink's lock. This class itself drops the bytes, for a dry run.
    """

    def __init__(self, full_size: int) -> None:
        self.full_size = full_size
        self.used = 0
        self.room = -1
        """How many bytes the open segment may use. Without one it is -1, so that nothing fits."""
        self.rows: list[Row] = []
        """The log of the open segment."""
        self._slab: Buffer | None = None
        self._start = self._step_bytes = self._largest_step = 0

    def is_too_full(self, size: int) -> bool:
        """Say whether there is an open slab that has to be replaced for a record of this size."""
        if not self._step_bytes + self.used and self._largest_step <= self.full_size // 4:
            size = max(size, self._largest_step)  # whole steps are packed faster
        return self._slab is not None and self._start + self.used + size > self._slab.size

    def join(self, segment: Segment, size: int) -> None:
        """Take records for a segment. Without an open slab, wait for one that holds `size`."""
        self.rows, self.room = segment.rows, self.full_size

    def check(self) -> None:
        """Raise a `RuntimeError` if nothing can be copied now."""

    def copy(
        self,
        offset: int,
        signature: Signature,
        tensor: Tensor,
        scale: Tensor | None,
        start: int,
        size: int,
    ) -> None:
        """Copy `size` bytes of a record, from `start` on, to an offset in the segment's place."""

    def seal(self, segment: Segment) -> None:
        """Tell the segment where its bytes lie. After an interrupt, this can be called again."""
        if self.room >= 0:
            self._leave(segment)
            self._step_bytes += self.used
            self._start, self.used, self.room = self._start + self.used, 0, -1
        self._largest_step = max(self._largest_step, self._step_bytes)
        if segment.ends_step:
            self._step_bytes = 0

    def retire(self) -> None:
        """Give up the open slab, whose segments have all been handed over."""

    def _leave(self, segment: Segment) -> None:
        pass

    def _next_size(self, size: int, steps: int) -> int:
        """Choose a small slab if it holds so many steps. Two sizes keep the pools simple."""
        small = self.full_size // _SMALL_PER_FULL
        return (
            small if steps * max(size, self._largest_step, ALIGNMENT) <= small else self.full_size
        )


class HostSlabs(Slabs):
    """The CPU's slabs. Each takes many steps, and goes to `on_full` when it has no more room."""

    def __init__(self, full_size: int, pool: Pool, on_full: Callable[[Buffer], None]) -> None:
        super().__init__(full_size)
        self._pool, self._on_full = pool, on_full
        self._slab_address = self._address = 0

    def join(self, segment: Segment, size: int) -> None:
        if not (slab := self._slab):
            slab = self._pool.take(self._next_size(size, steps=16))
            self._slab, self._start, self._slab_address = slab, 0, slab.memory.ctypes.data
        self._address = self._slab_address + self._start
        self.rows, self.room = segment.rows, slab.size - self._start

    def copy(
        self,
        offset: int,
        signature: Signature,
        tensor: Tensor,
        scale: Tensor | None,
        start: int,
        size: int,
    ) -> None:
        if (
            signature.is_verbatim
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and (address := tensor.data_ptr())
        ):
            move = _move_with_gil if size < _SMALL_BYTES else _move_without_gil
            move(self._address + offset, address + start, size)
        elif torch_api.dispatch_mode_count():
            # Selective checkpointing and FLOP counters must not take our ops for the model's.
            with torch_api.disable_dispatch_modes():
                self.copy(offset, signature, tensor, scale, start, size)
        elif size and self._slab:
            first = self._start + offset
            target = torch.from_numpy(self._slab.memory[first : first + size])
            skipped = start // signature.dtype.itemsize
            for pair in _paired_views(target.view(signature.torch_dtype), tensor.detach(), skipped):
                _copy(*pair, scale)

    def retire(self) -> None:
        slab, self._slab = self._slab, None
        if slab:
            self._on_full(slab)

    def _leave(self, segment: Segment) -> None:
        assert self._slab
        segment.places[self] = Place(self._slab, self._start, self.used)


class GpuSlabs(Slabs):
    """A GPU's slabs. Each goes with one segment, so a GPU that hangs keeps no finished step."""

    def __init__(self, full_size: int, pool: Pool, cuda: transfer.Cuda) -> None:
        super().__init__(full_size)
        self.cuda, self._pool = cuda, pool

    def join(self, segment: Segment, size: int) -> None:
        if not (slab := self._slab):
            slab = self._pool.take(self._next_size(size, steps=2), self._allocate, self.cuda)
            self._slab, self._start = slab, 0
        self.rows, self.room = segment.rows, slab.size

    def _allocate(self, size: int) -> transfer.DeviceBuffer:
        try:
            return transfer.DeviceBuffer(self.cuda, size)
        except Exception as error:
            raise device_error(error) from error

    def check(self) -> None:
        transfer.refuse_capture(self.cuda)

    def copy(
        self,
        offset: int,
        signature: Signature,
        tensor: Tensor,
        scale: Tensor | None,
        start: int,
        size: int,
    ) -> None:
        if torch_api.dispatch_mode_count():
            with torch_api.disable_dispatch_modes():
                return self.copy(offset, signature, tensor, scale, start, size)
        transfer.refuse_capture(self.cuda)
        if not (size and self._slab):
            return None
        buffer, dtype = self._slab.memory, signature.torch_dtype
        if size == signature.size:
            target = buffer.view((signature, offset), offset, dtype, signature.shape)
            return buffer.write(_copy, target, tensor.detach(), scale)
        target = buffer.view((dtype, offset, size), offset, dtype, (size // dtype.itemsize,))
        for pair in _paired_views(target, tensor.detach(), start // dtype.itemsize):
            buffer.write(_copy, *pair, scale)
        return None

    def copy_many(
        self, rows: Sequence[tuple[Signature, int, int, int, int]], tensors: list[Tensor]
    ) -> None:
        """Record whole tensors of one dtype that need no cast, in one launch."""
        if self._slab and rows:
            buffer = self._slab.memory
            targets = [
                buffer.views[row]
                if row in buffer.views
                else buffer.view(row, row[1], row[0].torch_dtype, row[0].shape)
                for row in rows
            ]
            with torch.inference_mode():  # in place of detaching each
                buffer.write_many(targets, tensors)
            self.rows += rows

    def seal(self, segment: Segment) -> None:
        super().seal(segment)
        if self in segment.places:
            self._slab = None

    def _leave(self, segment: Segment) -> None:
        assert self._slab
        try:
            events = self._slab.memory.seal()
        except Exception as error:
            raise device_error(error) from error
        segment.places[self] = Place(self._slab, 0, self.used, (self.cuda, events))


def _paired_views(target: Tensor, source: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair views that fill the flat `target` with the elements of `source` from `start` on.

    Flattening `source` instead would copy all of it, unless it is contiguous.
    """
    count = target.shape[0]
    if count == source.numel() and source.ndim:
        yield target.view(source.shape), source
    elif source.ndim <= 1 or source.is_contiguous():
        yield target, source.reshape(-1)[start : start + count]
    else:
        row_size = math.prod(source.shape[1:])
        row, within = divmod(start, row_size)
        head = min(count, -within % row_size)
        if head:
            yield from _paired_views(target[:head], source[row], within)
            row += 1
        rows, tail = divmod(count - head, row_size)
        if rows:
            yield from _paired_views(target[head : count - tail], source[row : row + rows], 0)
        if tail:
            yield from _paired_views(target[count - tail :], source[row + rows], 0)


def _copy(target: Tensor, source: Tensor, scale: Tensor | None) -> None:
    """Copy, casting to the target's dtype, with a loss scale taken out on the way."""
    if scale is None:
        target.copy_(source)
    else:
        # The scale has one axis, so the division is in float32 even for a float16 source.
        torch.div(source, scale, out=target if target.ndim else target[None])
