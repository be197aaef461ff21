"""`RecordSink`: training's side of recording, and all that `capture/` knows of where values go.

A record is one copy into its device's open slab, and one row in the log of the open segment. Ctrl-C
can stop the thread between any two calls. So the record's space is reserved first, and the record
exists only once its row does.
"""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.config.settings import Window
from lightning_tap.errors import TapError
from lightning_tap.format.dtypes import DTYPES, DType
from lightning_tap.format.index import Position
from lightning_tap.format.names import StreamName
from lightning_tap.tensors.memory import has_memory, on_cpu_or_cuda
from lightning_tap.tensors.values import PLAIN_TYPES, Prepared, is_dense
from lightning_tap.write.segments import (
    ALIGNMENT,
    Download,
    Piece,
    Segment,
    Signature,
    Step,
    StreamInfo,
    StreamSpec,
    aligned,
)
from lightning_tap.write.slabs import GpuSlabs, Slabs
from lightning_tap.write.threads import FAILURES

__all__ = ["Download", "RecordSink", "StreamSink", "StreamSpec"]

_Group = list[tuple[int, Signature]]
"""Tensors that one launch can copy, each with its index among the values."""

_MOST_SIGNATURES = 16  # for each stream; when shapes vary, few are used again
_WHOLE_PER_SLAB = 8  # a record of at most this share of a slab never spans two
_FOREACH_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64}
_NO_STREAM = StreamInfo(StreamName("", "", ""), StreamSpec())
_INTERRUPTED = "it came in the middle of another record, as it can from a signal handler"


class StreamSink(StreamInfo):
    """One stream. Its records belong to the step that began last, even if that has ended."""

    def __init__(self, name: StreamName, spec: StreamSpec, sink: "RecordSink") -> None:
        super().__init__(name, spec)
        self._sink = sink
        self._signatures: dict[tuple[Any, ...], Signature] = {}
        self._latest: tuple[tuple[Any, ...], Signature | None] = (), None

    def append(
        self, value: Any, call: int = 0, repeat: int = 0, scale: Tensor | None = None
    ) -> bool:
        """Copy a plain, dense tensor as one record, divided by `scale`. Any thread may call this.

        For any other value, record nothing and return False: `tensors.values` prepares those.
        """
        if signature := self.known_signature(value, scale):
            self._sink.record(signature, value, scale, call, repeat)
        elif is_dense(value):
            self.append_prepared(Prepared(value), call, repeat, scale)
        else:
            return False
        return True

    def known_signature(self, value: Any, scale: Tensor | None) -> Signature | None:
        """Return the signature of a plain, dense tensor that is like an earlier one."""
        if type(value) not in PLAIN_TYPES:
            return None
        try:
            key = value.shape, value.dtype, value.device, scale is None
            latest_key, signature = self._latest
            if key != latest_key:  # comparing takes half as long as hashing
                signature = self._signatures.get(key)
                self._latest = key if signature else (), signature
            return signature if signature and has_memory(value) else None
        except RuntimeError:  # a nested tensor has no shape, and a sparse or vmapped one no memory
            return None

    def append_prepared(
        self, value: Prepared, call: int = 0, repeat: int = 0, scale: Tensor | None = None
    ) -> None:
        """Record a value and its companions. `scale` divides the floating-point tensors in it."""
        for suffix, companion, row_axes in value.companions:
            name = replace(self.name, name=self.name.name + suffix)
            cast = None if companion.is_exact else self.spec.cast
            other = self._sink.stream(name, replace(self.spec, row_axes=row_axes, cast=cast))
            other.append_prepared(companion, call, repeat, scale)
        tensor = on_cpu_or_cuda(value.tensor)
        is_scaled = scale is not None and (tensor.is_floating_point() or tensor.is_complex())
        scale = on_cpu_or_cuda(scale) if scale is not None and is_scaled else None
        key: tuple[Any, ...] = tensor.shape, tensor.dtype, tensor.device, scale is None
        if value.shard or value.is_json or type(tensor) not in PLAIN_TYPES:
            key += value.shard, value.is_json, type(tensor) in PLAIN_TYPES
        if not (signature := self._signatures.get(key)):
            if len(self._signatures) >= _MOST_SIGNATURES:
                self._signatures.clear()
            signature = self._signatures[key] = self._describe(tensor, value, is_scaled)
        self._sink.record(signature, tensor, scale, call, repeat)

    def _describe(self, tensor: Tensor, value: Prepared, is_scaled: bool) -> Signature:
        dtype = _stored_dtype(tensor.dtype, is_scaled, self.spec.cast)
        is_same = tensor.dtype is getattr(torch, dtype.name)
        is_special = type(tensor) not in PLAIN_TYPES or is_scaled or tensor.is_complex()
        return Signature(
            self,
            self._sink.slabs_of(tensor.device),
            tensor.shape,
            dtype,
            is_verbatim=is_same and not is_special,
            is_cast=dtype.name == self.spec.cast and not is_same,
            shard=value.shard,
            is_json=value.is_json,
        )


class RecordSink(ABC):
    """Takes the records of one rank, step by step. The writer and the dry run are built on it."""

    def __init__(self) -> None:
        self.is_open = False
        """False once it is closed or has failed. It then ignores records."""
        self.lock = threading.RLock()
        """Held while a record is copied, and while a step begins or ends."""
        self.next_steps: dict[str, int] = {}
        self.notes: dict[str, Any] = {}
        self.loss_is_scaled = False
        self._streams: dict[tuple[StreamName, Window | None], StreamSink] = {}
        self._slabs: dict[torch.device, Slabs] = {}
        self._step = Step("", -1, Position())
        self._segment: Segment | None = None
        """The open segment; None between steps."""
        self._order = 0
        self._is_counted = True
        self._has_gpu = False
        self._is_busy = False
        """Whether the segment is being changed. Under the lock, only a signal handler sees that."""
        self._reasons: list[str] = []
        """Triggers that no step has taken yet."""

    @abstractmethod
    def _new_slabs(self, device: torch.device) -> Slabs:
        """Return the slabs for a device that has had no record yet."""

    @abstractmethod
    def _send(self, segment: Segment) -> None:
        """Take a sealed segment. After an interrupt, the same one can come twice in a row."""

    @abstractmethod
    def fail(self, error: BaseException, may_raise: bool = True) -> None:
        """Stop recording, because the storage or a device failed, or memory ran out.

        The finished steps are committed, and the step under way is not. Then this raises or warns,
        as `on_error` says.
        """

    def stream(self, name: StreamName, spec: StreamSpec) -> StreamSink:
        """Return a stream, which is made on first use."""
        return self._streams.get((name, spec.window)) or self._streams.setdefault(
            (name, spec.window), StreamSink(name, spec, self)
        )

    def expect_streams(self, count: int) -> None:  # noqa: B027
        """Say how many streams there will be, so that memory is shared out evenly."""

    def note(self, key: str, value: object) -> None:
        """Keep a fact about this attempt, which must be strict JSON, from the next commit on."""
        self.notes[key] = value

    def note_loss_scale(self) -> None:
        """Note that a loss scaler is in use, so that overflowing gradients are normal."""
        self.loss_is_scaled = True

    def next_step(self, stage: str) -> int:
        """Return the number that the stage's next step gets."""
        return self.next_steps.get(stage, 0)

    def begin_step(
        self, stage: str, step: int, position: Position, in_window: bool = False
    ) -> None:
        """Begin a step. `in_window` says that its stage has a flight recorder."""
        with self.lock:
            segment = Segment(Step(stage, step, position, in_window, self._step.count + in_window))
            self._step, self._segment = segment.step, segment if self.is_open else None
            self._order, self._is_counted = 0, False

    def end_step(self, partial: bool = False) -> None:
        """End the step, if one is under way. `partial` says that an exception ended it."""
        try:
            with self.lock:
                try:
                    self._is_busy = True
                    self._end_step(partial)
                finally:  # last, so that a signal handler never counts a step that it can't flush
                    self._is_busy = False
                    if not self._is_counted:
                        self.next_steps[self._step.stage] = self._step.number + 1
                        self._is_counted = True
                if self._reasons:
                    self._in_a_step()
        except FAILURES as error:
            self.fail(error, may_raise=not partial)  # the user's own exception matters more

    def record(
        self, signature: Signature, tensor: Tensor, scale: Tensor | None, call: int, repeat: int
    ) -> None:
        """Copy one record. This is the path of nearly all, so it calls as little as it can."""
        slabs = signature.slabs
        try:
            with self.lock:
                if (offset := slabs.used) + signature.room <= slabs.room and not self._is_busy:
                    try:
                        self._is_busy, slabs.used = True, offset + signature.room
                        self._order += 1
                        slabs.copy(offset, signature, tensor, scale, 0, signature.size)
                        signature.stream.recorded_bytes += signature.recorded_size
                        return slabs.rows.append((signature, offset, call, repeat, self._order - 1))
                    finally:
                        self._is_busy = False
        except FAILURES as error:
            return self.fail(error)
        return self._in_a_step(
            partial(self._record_in_pieces, signature, tensor, scale, call, repeat)
        )

    def append_many(
        self, streams: Sequence[StreamSink], values: Sequence[Any], repeat: int = 0
    ) -> list[int]:
        """Append a value to each stream, with few kernels.

        Return the indices of the values that are not dense tensors, which are not recorded.
        """
        with self.lock:
            first, left = self._order, list(range(len(streams)))
            is_late = not (self._segment or self._is_busy)
            try:
                if is_late:  # a commit shows all of them or none
                    self._reopen_step()
                if self._has_gpu and not torch_api.dispatch_mode_count():
                    together = partial(self._copy_together, streams, values, repeat)
                    left = self._in_a_step(together) or []
                refused = []
                for index in left:
                    self._order = first + index
                    if not _try_append(streams[index], values[index], repeat):
                        refused.append(index)
                return refused
            finally:
                self._order = first + len(streams)
                if is_late:
                    self.end_step()

    def download(self, numbers: Tensor) -> Download:
        """Start to copy a small tensor to the host as float32, without waiting for its device.

        If that is impossible, as while a CUDA graph is captured, NaNs arrive at once.
        """
        download = Download(numbers.numel())
        try:
            self._in_a_step(partial(self._download, numbers, download))
        except RuntimeError:
            download.has_arrived = True
        return download

    def watch(self, number: Tensor, is_loss: bool) -> None:
        """Show the flight recorder a loss, or a number that is finite if the gradients are."""

        def watch() -> None:
            self._download(number, download := Download(1))
            (self._step.losses if is_loss else self._step.gradients).append(download)

        with suppress(RuntimeError):
            self._in_a_step(watch)

    def trigger(self, reason: str) -> bool:
        """Have the flight recorder dump the steps around the latest; False if it has none."""
        if not (self.is_open and self._step.count >= 0):
            return False
        with self.lock:
            self._reasons.append(reason)
            if not (self._segment or self._is_busy):  # else the end of the step takes it
                self._in_a_step()
        return True

    def slabs_of(self, device: torch.device) -> Slabs:
        """Return the slabs that the tensors of a device are copied to."""
        with self.lock:
            if device not in self._slabs:
                self._slabs[device] = slabs = self._new_slabs(device)
                self._has_gpu |= isinstance(slabs, GpuSlabs)
            return self._slabs[device]

    def _in_a_step(self, action: Callable[[], object] = lambda: None) -> Any:
        """Copy under the lock, in the step under way or else in the last. Not if it is closed."""
        try:
            with self.lock:
                if self._is_busy:
                    raise RuntimeError(_INTERRUPTED)
                is_late = False
                try:
                    self._is_busy = True
                    self._finish_hand_over()
                    is_late = self._segment is None
                    self._reopen_step()
                    return action() if self.is_open else None
                finally:
                    try:
                        if is_late:
                            self._end_step(False)
                    finally:
                        self._is_busy = False
        except FAILURES as error:
            self.fail(error)
            return None

    def _reopen_step(self) -> None:
        if self.is_open and not self._segment:
            last = self._step
            late = Segment(Step(last.stage, last.number, last.position, last.in_window, last.count))
            self._step, self._segment = late.step, late

    def _record_in_pieces(
        self, signature: Signature, tensor: Tensor, scale: Tensor | None, call: int, repeat: int
    ) -> None:
        order, self._order = self._order, self._order + 1
        for segment, piece, offset in self._copy_pieces(signature, tensor, scale):
            is_whole = piece.size == signature.size
            segment.rows.append((signature if is_whole else piece, offset, call, repeat, order))
        signature.stream.recorded_bytes += signature.recorded_size

    def _download(self, numbers: Tensor, download: Download) -> None:
        numbers = on_cpu_or_cuda(numbers)
        slabs = self.slabs_of(numbers.device)
        self._finish_hand_over()
        signature = Signature(_NO_STREAM, slabs, numbers.shape, DTYPES["float32"])
        for segment, piece, offset in self._copy_pieces(signature, numbers, None):
            segment.downloads.append((download, piece, offset))

    def _copy_pieces(
        self, signature: Signature, tensor: Tensor, scale: Tensor | None
    ) -> Iterator[tuple[Segment, Piece, int]]:
        """Copy a tensor into as many slabs as it takes, and yield each piece with its offset."""
        slabs, start = signature.slabs, 0
        slabs.check()
        stays_whole = signature.room <= slabs.full_size // _WHOLE_PER_SLAB
        while True:
            wanted = aligned(signature.size - start)
            segment = self._make_room(slabs, wanted if stays_whole else ALIGNMENT, wanted)
            offset = slabs.used
            piece = Piece(signature, start, min(signature.size - start, slabs.room - offset))
            slabs.used += aligned(piece.size)
            slabs.copy(offset, signature, tensor, scale, start, piece.size)
            yield segment, piece, offset
            if piece.is_last:
                return
            start += piece.size

    def _make_room(self, slabs: Slabs, least: int, wanted: int) -> Segment:
        """Return the open segment, once it has room for `least` bytes of a device."""
        if slabs.is_too_full(least):
            self._hand_over()
            slabs.retire()
        assert self._segment
        slabs.join(self._segment, wanted)
        return self._segment

    def _copy_together(
        self, streams: Sequence[StreamSink], values: Sequence[Any], repeat: int
    ) -> list[int]:
        """Copy a GPU's small tensors in a launch for each dtype. Return the indices of the rest."""
        groups: dict[tuple[Any, torch.dtype], _Group] = defaultdict(list)
        left = []
        for index, (stream, value) in enumerate(zip(streams, values, strict=True)):
            signature = stream.known_signature(value, None)
            if (
                signature
                and signature.is_verbatim
                and 0 < signature.room <= signature.slabs.full_size // _WHOLE_PER_SLAB
                and not value.is_neg()
            ):
                groups[signature.slabs, signature.torch_dtype].append((index, signature))
            else:
                left.append(index)
        for (slabs, dtype), group in groups.items():
            is_gpu = isinstance(slabs, GpuSlabs) and not slabs.cuda.is_capturing()
            while group and is_gpu and dtype in _FOREACH_DTYPES:
                self._make_room(slabs, group[0][1].room, sum(each.room for _, each in group))
                rows, tensors, offset = [], [], slabs.used
                for index, signature in group:
                    if offset + signature.room > slabs.room:
                        break
                    rows.append((signature, offset, 0, repeat, self._order + index))
                    tensors.append(values[index])
                    streams[index].recorded_bytes += signature.recorded_size
                    offset += signature.room
                slabs.used, group = offset, group[len(rows) :]
                slabs.copy_many(rows, tensors)
            left += [index for index, _ in group]
        return sorted(left)

    def _end_step(self, is_partial: bool) -> None:
        self._finish_hand_over()
        if segment := self._segment:
            segment.step.is_partial, segment.step.loss_is_scaled = is_partial, self.loss_is_scaled
            segment.step.reasons, self._reasons = segment.step.reasons + self._reasons, []
            segment.ends_step = True
            self._hand_over()

    def _hand_over(self) -> None:
        """Send the open segment off, and open the step's next unless the step ends with it."""
        if segment := self._segment:
            segment.is_sealed = True
            for slabs in self._slabs.values():
                slabs.seal(segment)
            self._send(segment)
            self._segment = None if segment.ends_step else Segment(segment.step)

    def _finish_hand_over(self) -> None:
        """Send off a segment that is sealed but still open, as an interrupt can leave it."""
        if self._segment and self._segment.is_sealed:
            self._hand_over()

    def _refuse_records(self) -> None:
        """Take no more records, and drop the step that is under way."""
        with self.lock:
            self.is_open, self._segment = False, None
            for slabs in self._slabs.values():
                slabs.room = -1


def _try_append(stream: StreamSink, value: Any, repeat: int) -> bool:
    try:
        return stream.append(value, 0, repeat)
    except TapError:
        raise
    except RuntimeError:  # the caller tries it alone, and so learns which stream it was
        return False


@cache
def _stored_dtype(dtype: torch.dtype, is_scaled: bool, cast: str | None) -> DType:
    """Return the dtype that a tensor has after its one copy."""
    if cast and dtype.is_floating_point:
        return DTYPES[cast]
    if is_scaled:
        dtype = torch.promote_types(dtype, torch.float32)
    return DTYPES[str(dtype).removeprefix("torch.")]
