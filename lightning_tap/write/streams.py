"""The streams on the packer's side: which part each record goes to, and when a new one opens."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format import index
from lightning_tap.format.names import Folders, StreamName, part_name
from lightning_tap.format.parts import PartInfo
from lightning_tap.format.tables import table_of
from lightning_tap.write.budget import Budget, Buffer
from lightning_tap.write.cells import WaitingCells
from lightning_tap.write.files import RunFiles
from lightning_tap.write.part import PartWriter
from lightning_tap.write.segments import Piece, Row, Signature, StreamInfo
from lightning_tap.write.step_index import StepIndex, pack_numbers
from lightning_tap.write.table import TableFiles
from lightning_tap.write.workers import Workers


class Streams:
    """The parts of one rank's attempt. Only the packer's thread calls this."""

    def __init__(
        self,
        rank: int,
        attempt: int,
        folders: Folders,
        files: RunFiles,
        budget: Budget,
        workers: Workers,
    ) -> None:
        self.steps = StepIndex()
        self.dumps = StepIndex()
        """The flight recorder writes its steps later, so they have an index and parts apart."""
        self._rank, self._attempt, self._folders = rank, attempt, folders
        self._files, self._budget, self._workers = files, budget, workers
        self._counts: Counter[StreamName] = Counter()
        self._open_parts: dict[tuple[Any, ...], PartWriter] = {}
        self._latest: dict[StreamInfo, tuple[Signature, PartWriter, bytes]] = {}
        """For each stream: its last record's signature, its part, and its folded axes' lengths."""

    def append(
        self, row: Row, records: NDArray[np.uint8], serials: Sequence[bytes], slab: Buffer | None
    ) -> None:
        """Append the record of one row of the log in each of some steps, or one piece of one."""
        record, _, *numbers = row
        signature = record.signature if isinstance(record, Piece) else record
        if signature.stream.spec.fields:
            self._cells_of(signature.stream).append(row, records, serials)
            return
        latest = self._latest.get(signature.stream)
        goes_on = isinstance(record, Piece) and record.start > 0
        if not (latest and latest[0] is signature and (goes_on or latest[1].takes_records)):
            part = self._part_for(signature)
            dims = index.pack(signature.shape[: part.folded])
            latest = self._latest[signature.stream] = signature, part, dims
        _, part, dims = latest
        part.write(records, slab)
        part.takes_records = not isinstance(record, Piece) or record.is_last
        if part.takes_records:
            rest = pack_numbers(*numbers) + dims
            part.entries += rest.join(serials) + rest

    def clear(self) -> None:
        """Let go of the memory."""
        for step_index in (self.steps, self.dumps):
            for part in step_index.parts:
                part.clear()
            step_index.tables.clear()

    def _cells_of(self, stream: StreamInfo) -> WaitingCells:
        spec, tables = stream.spec, (self.dumps if stream.spec.window else self.steps).tables
        key = stream.name.stage, stream.name.kind, spec.reduce
        if key not in tables:
            tables[key] = WaitingCells(len(spec.fields), partial(self._open_table, stream))
        return tables[key]

    def _open_table(self, stream: StreamInfo, names: int) -> TableFiles:
        spec, chunk_bytes = stream.spec, self._budget.largest_chunk
        name = self._next_name(table_of(stream.name, str(spec.reduce)))
        info = PartInfo(self._rank, self._attempt, "float32", "", 0, None, spec.reduce, spec.fields)
        return self._files.open_table(stream.name, name, info, names, chunk_bytes)

    def _next_name(self, stream: StreamName) -> str:
        self._counts[stream] += 1
        return part_name(self._rank, self._attempt, self._counts[stream] - 1)

    def _part_for(self, signature: Signature) -> PartWriter:
        stream, shape = signature.stream, tuple(signature.shape)
        key = stream, signature.dtype.name, signature.is_json, len(shape), signature.shard
        folded = 1 if signature.is_json else min(stream.spec.row_axes, len(shape))
        name, entries = None, bytearray()
        if old := self._open_parts.get(key):
            folded = old.folded
            while shape[folded:] != old.files.grid.row_shape[folded - old.folded :]:
                folded += 1  # a part that folds more fits all that the old one did
            # Chunks that were chosen for an empty record don't suit a real one.
            was_empty = signature.size and not old.has_bytes
            if folded == old.folded and old.takes_records and not was_empty:
                return old
            if folded == old.folded and was_empty and not old.is_committed:
                name, entries = old.files.path.rpartition("/")[2], old.entries
                old.entries = bytearray()
            old.close_chunk()  # it ends at its last whole record
            self._budget.return_chunk(old.claimed_bytes)
        part = self._open_parts[key] = self._open(signature, folded, name)
        part.entries = entries
        (self.dumps if stream.spec.window else self.steps).parts.append(part)
        return part

    def _open(self, signature: Signature, folded: int, name: str | None) -> PartWriter:
        stream, spec, shard = signature.stream.name, signature.stream.spec, signature.shard
        name = name or self._next_name(stream)
        dtype = None if signature.is_json else signature.dtype.name
        layout, group = ("shard", None) if shard else (spec.layout, spec.group)
        info = PartInfo(
            self._rank, self._attempt, dtype, layout, folded, shard, spec.reduce, spec.fields, group
        )
        elements = math.prod(max(1, length) for length in signature.shape)
        claimed = self._budget.claim_chunk(elements * signature.dtype.itemsize)
        files = self._files.open_part(
            self._folders.assign(stream), name, info, signature.shape, claimed, signature.is_cast
        )
        return PartWriter(files, folded, claimed, self._budget.chunks, self._workers)
