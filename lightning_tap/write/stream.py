"""A stream that is being written. `StreamWriter.append` is the path of every record."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lightning_tap.format import index
from lightning_tap.format.names import Folders, StreamName, part_name
from lightning_tap.format.parts import PartInfo, Shard
from lightning_tap.tensors.values import PLAIN_TYPES, is_dense
from lightning_tap.write.buffers import MemoryBudget
from lightning_tap.write.copying import BufferSlice, CopySpec, Signature
from lightning_tap.write.files import RunFiles
from lightning_tap.write.part import PartWriter
from lightning_tap.write.sink import StreamSpec, stored_dtype
from lightning_tap.write.staging import FAILURES, Copy, Staging
from lightning_tap.write.steps import StepLog, pack_entry
from lightning_tap.write.threads import ThreadGroup
from lightning_tap.write.workers import Workers

OnFailure = Callable[[BaseException], None]


@dataclass(slots=True, eq=False)
class RecordPlan:
    """What a stream has worked out once for all the tensors of one signature."""

    signature: Signature
    types: tuple[type, ...]
    """The tensor classes that may reuse the plan. It is empty for a shard, a subclass or JSON."""
    part: PartWriter
    copy: Copy
    spec: CopySpec
    dims: bytes

    def fits(self, value: Any, scale: Tensor | None) -> bool:
        """Say whether any value is a dense tensor with this signature."""
        signature = self.signature
        try:
            return (
                type(value) in self.types
                and value.shape == signature.shape
                and value.dtype is signature.dtype
                and value.device == signature.device
                and (scale is not None) is signature.is_scaled
                and value.data_ptr() != 0
            )
        except RuntimeError:  # a nested tensor has no shape, and a sparse or vmapped one no memory
            return False


class StreamWriter:
    """Copies each record, and notes it in the log of its part."""

    def __init__(
        self,
        name: StreamName,
        spec: StreamSpec,
        log: StepLog,
        staging: Staging,
        parts: "PartFactory",
        on_failure: OnFailure,
    ) -> None:
        self.name, self.spec = name, spec
        self.recorded_bytes = 0
        self._log, self._staging, self._parts, self._on_failure = log, staging, parts, on_failure
        self.plan: RecordPlan | None = None
        self._open_parts: dict[tuple[Any, ...], PartWriter] = {}
        self.torn_part: PartWriter | None = None
        """Set during a copy, so it names the part in which an exception left half a record."""

    def append(
        self,
        value: Any,
        call: int = 0,
        repeat: int = 0,
        scale: Tensor | None = None,
        signature: Signature | None = None,
    ) -> bool:
        """Copy a dense tensor as one record, divided by `scale`. Return False for other values."""
        log = self._log
        try:
            with log.lock:
                if not log.serial:
                    late = partial(self.append, value, call, repeat, scale, signature)
                    return log.in_a_step(late) is not False
                plan = self.plan
                if signature or self.torn_part or not (plan and plan.fits(value, scale)):
                    if not (signature or is_dense(value)):
                        return False
                    plan = self._plan_for(signature or Signature.of(value, scale))
                self.torn_part = part = plan.part
                plan.copy(part, value, scale, plan.spec)
                part.log += pack_entry(log.serial, call, repeat, log.order) + plan.dims
                self.torn_part = None
                log.order += 1
                self.recorded_bytes += plan.spec.size
        except FAILURES as error:
            self._on_failure(error)
        return True

    def append_dense(
        self,
        tensor: Tensor,
        call: int,
        repeat: int,
        scale: Tensor | None,
        shard: Shard | None = None,
        is_json: bool = False,
    ) -> None:
        """As `append`, for a tensor of any class that is known to be dense."""
        self.append(tensor, call, repeat, scale, Signature.of(tensor, scale, shard, is_json))

    def append_bytes(
        self,
        signature: Signature,
        slices: Iterable[BufferSlice],
        call: int,
        repeat: int,
        order: int,
    ) -> None:
        """Append a record that was copied earlier, as the flight recorder's are."""
        plan = self._plan_for(signature)
        for piece in slices:
            plan.part.write(piece.address, piece.size)
        plan.part.log += pack_entry(self._log.serial, call, repeat, order) + plan.dims
        self.recorded_bytes += plan.spec.size

    def _plan_for(self, signature: Signature) -> RecordPlan:
        """Find the part for a tensor, or open one."""
        if self.torn_part:
            self._abandon(self.torn_part)
        if self.plan and self.plan.signature == signature:
            return self.plan
        self.plan = None
        shape, given, device, is_scaled, shard, is_json, is_subclass = signature
        dtype = None if is_json else stored_dtype(given, is_scaled, self.spec.cast).name
        folded = 1 if is_json else min(self.spec.row_axes, len(shape))
        key = (dtype, len(shape), device, shard)
        part = old = self._open_parts.get(key)
        if old:
            folded = old.folded
            while shape[folded:] != old.files.grid.row_shape[folded - old.folded :]:
                folded += 1
        if not part or folded != part.folded:
            # A part that folds more fits all that the old one did, and takes over its memory.
            part = self._parts.open(self.name, self.spec, signature, dtype, folded, old)
            self._log.parts.append(part)
            self._open_parts[key] = part
            if old:
                self._staging.after_arrival(old.close_slice)
        types = () if shard or is_json or is_subclass else PLAIN_TYPES
        copy, spec = self._staging.copy_from(device), CopySpec.of(signature, part.dtype)
        self.plan = RecordPlan(signature, types, part, copy, spec, index.pack(shape[:folded]))
        return self.plan

    def _abandon(self, part: PartWriter) -> None:
        """End a part after its last whole record. The next tensor opens another."""
        self.plan = None
        self._open_parts = {key: p for key, p in self._open_parts.items() if p is not part}
        self._staging.after_arrival(part.close_slice)
        self.torn_part = None
        self._parts.release(part)


class PartFactory:
    """Names the parts of one rank's attempt, and gives them memory and files."""

    def __init__(
        self,
        rank: int,
        attempt: int,
        folders: Folders,
        files: RunFiles,
        budget: MemoryBudget,
        workers: Workers,
        threads: ThreadGroup,
    ) -> None:
        self._rank, self._attempt = rank, attempt
        self._files, self._budget, self._workers, self._threads = files, budget, workers, threads
        self._counts: Counter[StreamName] = Counter()
        self._folders = folders

    def open(
        self,
        stream: StreamName,
        spec: StreamSpec,
        signature: Signature,
        dtype: str | None,
        folded: int,
        replaced: PartWriter | None,
    ) -> PartWriter:
        """Open a stream's next part. Both training and the flight recorder's thread call this."""
        shape, shard = tuple(signature.shape), signature.shard
        size = math.prod(max(1, length) for length in shape) * signature.dtype.itemsize
        claimed = replaced.claimed_bytes if replaced else self._budget.claim_chunk(size)
        with self._threads.lock:
            name = part_name(self._rank, self._attempt, self._counts[stream])
            self._counts[stream] += 1
        layout = "shard" if shard else spec.layout
        info = PartInfo(
            self._rank, self._attempt, dtype, layout, folded, shard, spec.reduce, spec.fields
        )
        is_cast = bool(spec.cast) and dtype == spec.cast != str(signature.dtype).removeprefix(
            "torch."
        )
        files = self._files.open_part(
            self._folders.assign(stream), name, info, shape, claimed, is_cast
        )
        return PartWriter(files, folded, claimed, self._budget.chunks, self._workers, self._threads)

    def release(self, part: PartWriter) -> None:
        """Give back the memory that was set aside for a part."""
        self._budget.return_chunk(part.claimed_bytes)
