"""The index rows of records, from when they are packed until a commit takes them.

The packer notes only a few numbers for each record, in its part's `entries`, and each step once.
The commit's thread expands them into rows of the index, all at once.
"""

import struct
from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from lightning_tap.write.cells import WaitingCells
from lightning_tap.write.part import PartWriter
from lightning_tap.write.segments import Step
from lightning_tap.write.table import Cells, TableFiles

pack_numbers = struct.Struct("3I").pack
"""Packs a call, a repeat and an order. In an entry, the step's serial comes before these, and the
lengths of the folded axes come after them."""

ExpandRows = Callable[[], NDArray[np.int64]]

_pack_serial = struct.Struct("I").pack
_STEP = struct.Struct("5q")


class StepIndex:
    """Gives each step a serial number. A commit takes only the records of finished steps."""

    def __init__(self) -> None:
        self.parts: list[PartWriter] = []
        self.tables: dict[tuple[str, str, str | None], WaitingCells] = {}
        """By stage, kind and reduction."""
        self._steps = bytearray()
        """The number and the position of each step, from the serial `_first` on."""
        self._latest: Step | None = None
        self._first = self._count = self._finished = 0

    def serial_of(self, step: Step) -> bytes:
        """Return what the entries of a step begin with. Steps must come in order."""
        if step is not self._latest:
            self._latest, self._count = step, self._count + 1
            self._steps += _STEP.pack(step.number, *step.position)
        return _pack_serial(self._count - 1)

    def finish(self, serial: bytes | None = None) -> None:
        """Let the next commit take the steps up to a serial, or else all of them."""
        self._finished = struct.unpack("I", serial)[0] + 1 if serial else self._count
        if self._finished == self._count:
            self._latest = None

    def take(self) -> tuple[dict[PartWriter, ExpandRows], dict[TableFiles, Callable[[], Cells]]]:
        """Take the entries of the finished steps: those of the parts, and those of the tables."""
        size = (self._finished - self._first) * _STEP.size
        steps = np.frombuffer(self._steps[:size], np.int64).reshape(-1, 5)
        first, self._first = self._first, self._finished
        del self._steps[:size]
        taken: dict[PartWriter, ExpandRows] = {}
        for part in [part for part in self.parts if part.entries]:
            # A copy, since nothing can be appended to memory that an array looks at.
            entries = np.frombuffer(bytes(part.entries), np.int64).reshape(-1, 2 + part.folded)
            count = np.searchsorted(entries.view(np.uint32)[:, 0], self._finished)
            if len(entries := entries[:count]):
                del part.entries[: entries.nbytes]
                taken[part] = partial(_index_rows, entries, part.committed_rows, steps, first)
                part.committed_rows += int(entries[:, 2:].prod(axis=1).sum())
                part.is_committed = True
        cells = (waiting.take(steps, first).items() for waiting in self.tables.values())
        return taken, dict(chain.from_iterable(cells))


def _index_rows(
    entries: NDArray[np.int64], first_row: int, steps: NDArray[np.int64], first_serial: int
) -> NDArray[np.int64]:
    """Expand a part's entries into the columns of `format.index`."""
    serial, call, repeat, order = entries.view(np.uint32)[:, :4].T
    dims = entries[:, 2:]
    counts = dims.prod(axis=1)
    stop = first_row + counts.cumsum()
    step = steps[serial - first_serial]
    return np.column_stack(
        [step[:, 0], call, repeat, stop - counts, stop, order, step[:, 1:], dims]
    )
