"""`stats` and `moments` on the packer's side: from their records to the cells of a table.

Such a record is not stored as it is. It is a small tensor, or a few numbers about a large one, and
its stream's `summarize` turns it into a row of statistics.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_tap.format.dtypes import DTYPES
from lightning_tap.write.segments import Piece, Row, Signature, StreamInfo
from lightning_tap.write.table import Cells, TableFiles

Bytes = NDArray[np.uint8]
"""A matrix with the bytes of a record in each row."""

_BATCH_BYTES = 1 << 20
_SERIAL, _CALL, _REPEAT, _ORDER, _COLUMN, _VALUES = range(6)


class Summarizer:
    """Summarizes records of one shape together, since a call costs more than a small tensor."""

    def __init__(self) -> None:
        self._results: dict[StreamInfo, Signature] = {}
        self._pieces: list[Bytes] = []
        """Those of the record that spans slabs."""

    def apply(self, records: Iterable[tuple[Row, Bytes]]) -> Iterator[tuple[Row, Bytes]]:
        """Yield the records that need no summary as they are, and then the others' statistics."""
        alike: dict[tuple[Any, ...], list[tuple[Any, Bytes]]] = defaultdict(list)
        for row, content in records:
            record = row[0]
            signature = record.signature if isinstance(record, Piece) else record
            if not signature.stream.spec.summarize:
                yield row, content
                continue
            if isinstance(record, Piece):
                self._pieces = [*(self._pieces if record.start else ()), content.copy()]
                if not record.is_last:
                    continue
                row, content, self._pieces = (signature, *row[1:]), np.hstack(self._pieces), []
            key = signature.stream.spec.reduce, signature.dtype.name, signature.shape
            alike[key].append((row, content))
        for group in alike.values():
            count = max(1, _BATCH_BYTES // max(1, group[0][1].size))
            for first in range(0, len(group), count):
                yield from self._summarize(group[first : first + count])

    def _summarize(self, batch: list[tuple[Any, Bytes]]) -> Iterator[tuple[Row, Bytes]]:
        rows, contents = zip(*batch, strict=True)
        signature, (steps, size) = rows[0][0], contents[0].shape
        dtype, summarize = signature.dtype, signature.stream.spec.summarize
        results, count = [], max(1, _BATCH_BYTES // max(1, size))
        for first in range(0, steps, count):  # more than one stream fits only if all its steps do
            raw = np.concatenate([content[first : first + count] for content in contents])
            values = dtype.widen(raw.reshape(-1)).view(dtype.stored)
            results.append(summarize(values.reshape(len(raw), *signature.shape)))
        statistics = np.concatenate(results).view(np.uint8).reshape(len(batch), steps, -1)
        for (source, offset, call, repeat, order), own in zip(rows, statistics, strict=True):
            yield (self._result_of(source.stream), offset, call, repeat, order), own

    def _result_of(self, stream: StreamInfo) -> Signature:
        if stream not in self._results:
            shape = torch.Size([len(stream.spec.fields)])
            self._results[stream] = Signature(stream, None, shape, DTYPES["float32"])
        return self._results[stream]


class WaitingCells:
    """The statistics of one stage, kind and reduction, until a commit takes them.

    They go to two tables. The first has one row for each step, so that the step can be its label.
    The second takes what doesn't fit there: later calls and repeats, and records that come after
    their step was committed.

    Args:
        fields: How many numbers a record has.
        open_table: Opens a table that starts with so many names.
    """

    def __init__(self, fields: int, open_table: Callable[[int], TableFiles]) -> None:
        self._width, self._open_table = _VALUES + fields, open_table
        self._columns: dict[StreamInfo, int] = {}
        self._entries = bytearray()
        self._tables: dict[bool, TableFiles] = {}
        """By whether it is the first."""
        self._last_step = -1

    def append(self, row: Row, records: Bytes, serials: Sequence[bytes]) -> None:
        """Take the statistics of one row of the log, in each of some steps."""
        signature, _, *numbers = row
        assert isinstance(signature, Signature)
        column = self._columns.setdefault(signature.stream, len(self._columns))
        entries = np.empty((len(records), self._width), np.uint32)
        entries[:, _SERIAL] = np.frombuffer(b"".join(serials), np.uint32)
        entries[:, _CALL:_VALUES] = *numbers, column
        entries[:, _VALUES:] = records.view(np.uint32)
        self._entries += entries.data

    def take(
        self, steps: NDArray[np.int64], first_serial: int
    ) -> dict[TableFiles, Callable[[], Cells]]:
        """Take the records of some steps: their numbers and positions, from a serial on."""
        waiting = np.frombuffer(self._entries, np.uint32).reshape(-1, self._width)
        is_finished = waiting[:, _SERIAL] < first_serial + len(steps)
        self._entries = bytearray(waiting[~is_finished].tobytes())
        if not len(chosen := np.flatnonzero(is_finished)):
            return {}
        numbers = steps[waiting[chosen, _SERIAL] - first_serial, 0]
        is_first = (numbers > self._last_step) & ~waiting[chosen, _CALL : _REPEAT + 1].any(1)
        self._last_step = int(numbers[is_first].max(initial=self._last_step))
        streams = [(stream.name.name, stream.spec.layout) for stream in self._columns]
        taken: dict[TableFiles, Callable[[], Cells]] = {}
        for first, own in {True: chosen[is_first], False: chosen[~is_first]}.items():
            if len(own):
                if first not in self._tables:
                    self._tables[first] = self._open_table(len(np.unique(waiting[own, _COLUMN])))
                arguments = waiting, own, streams, steps, first_serial
                taken[self._tables[first]] = partial(_cells, *arguments)
        return taken


def _cells(
    entries: NDArray[np.uint32],
    chosen: NDArray[np.intp],
    streams: list[tuple[str, str]],
    steps: NDArray[np.int64],
    first_serial: int,
) -> Cells:
    """Give some entries a row for each step, call and repeat."""
    serials, calls, repeats, orders, columns = entries[chosen, :_VALUES].T
    # A step that got records after its end has several serials.
    _, firsts, ranks = np.unique(steps[:, 0], return_index=True, return_inverse=True)
    shape = len(firsts), int(calls.max()) + 1, int(repeats.max()) + 1
    keys = np.ravel_multi_index((ranks[serials - first_serial], calls, repeats), shape)
    keys, rows = np.unique(keys, return_inverse=True)
    rank, call, repeat = np.unravel_index(keys, shape)
    own = steps[firsts[rank]]
    positions = np.column_stack([own[:, 0], call, repeat, own[:, 1:]])
    return Cells(positions, streams, rows, columns, orders, entries[chosen, _VALUES:].view("f4"))
