"""The thread that sorts the records of steps into streams.

Python on this thread stalls training, which retakes the GIL after every op. So it wakes only for a
full slab, a commit or the flight recorder, and then takes all steps so far. Steps with equal logs
form a matrix, and a stream's records are one strided copy out of it.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from lightning_tap.write.budget import Budget, Buffer
from lightning_tap.write.cells import Bytes, Summarizer
from lightning_tap.write.part import PartWriter
from lightning_tap.write.segments import Piece, Row, Segment
from lightning_tap.write.step_index import ExpandRows
from lightning_tap.write.streams import Streams
from lightning_tap.write.table import Cells, TableFiles
from lightning_tap.write.threads import Job, ThreadGroup
from lightning_tap.write.window import FlightRecorder

# About what a segment and a row of its log take, and what a step and a record take in the index.
_SEGMENT_BYTES, _ROW_BYTES = 1024, 128
_STEP_BYTES, _ENTRY_BYTES = 40, 24


class Finished(NamedTuple):
    """What a commit shows. Only `rows` and `cells` are limited to what is new."""

    last_steps: dict[str, int]
    partial_steps: dict[str, list[int]]
    triggers: tuple[Mapping[str, Any], ...]
    rows: dict[PartWriter, ExpandRows]
    cells: dict[TableFiles, Callable[[], Cells]]


class Packer:
    """Takes segments that have reached the host, from one thread at a time and in order."""

    def __init__(
        self, streams: Streams, flight: FlightRecorder | None, budget: Budget, threads: ThreadGroup
    ) -> None:
        self.step_count = 0
        """How many steps have reached the host."""
        self.index_bytes = 0
        """About how much memory the entries take that no commit has taken."""
        self._streams, self._flight, self._threads = streams, flight, threads
        self._summarizer = Summarizer()
        self._submit = threads.start("packer")
        self._inbox: deque[Segment] = deque()
        self._latest: Segment | None = None
        self._last_steps: dict[str, int] = {}
        self._partial_steps: dict[str, list[int]] = {}
        self._most_log_bytes = budget.index_bytes // 2
        # Running totals, in bytes, of the logs and of the records: so far, and as far as packed.
        self._log_bytes = self._packed_log_bytes = 0
        self._arrived_bytes = self._due_bytes = self._packed_bytes = 0

    @property
    def backlog_bytes(self) -> int:
        """The size of the segments that it has been woken for, and has yet to pack."""
        return max(0, self._due_bytes - self._packed_bytes)

    def is_behind(self) -> bool:
        """Say whether the logs that wait take more than their share of memory."""
        return self._log_bytes - self._packed_log_bytes > self._most_log_bytes

    def expect(self, segment: Segment) -> None:
        """Count a segment that training sends off. It may have to wait for a GPU first."""
        self._log_bytes += _SEGMENT_BYTES + _ROW_BYTES * len(segment.rows)
        segment.log_bytes = self._log_bytes

    def put(self, segment: Segment) -> None:
        """Take a segment that has reached the host."""
        if segment.downloads:
            segment.fill_downloads()
        self._arrived_bytes += sum(place.size for place in segment.places.values())
        self.step_count += segment.ends_step
        self._inbox.append(segment)
        step, waiting = segment.step, segment.log_bytes - self._packed_log_bytes
        if step.in_window or step.reasons or waiting > self._most_log_bytes // 2:
            self.after_packing(_nothing)

    def retire(self, slab: Buffer) -> None:
        """Release a full slab, once its segments are packed."""
        self.after_packing(slab.release)

    def after_packing(self, job: Job) -> None:
        """Have the thread pack all segments so far, and then do a job. Any thread may call this."""
        self._due_bytes = self._arrived_bytes
        self._submit(partial(self._pack, job))

    def take(self) -> Finished:
        """Wait until all segments so far are packed, and take the finished steps for a commit."""
        taken: list[Finished] = []
        self.after_packing(lambda: taken.append(self._take()))
        self._threads.wait(self._threads.fence(self._submit))
        return taken[0]

    def clear(self) -> None:
        """Let go of the memory. The thread has ended."""
        self._inbox.clear()
        self._streams.clear()
        if self._flight:
            self._flight.clear()

    def _take(self) -> Finished:
        self.index_bytes = 0
        triggers = tuple(self._flight.triggers) if self._flight else ()
        dumped_rows, dumped_cells = self._streams.dumps.take()
        rows, cells = self._streams.steps.take()
        steps = self._last_steps.copy(), self._partial_steps.copy()
        return Finished(*steps, triggers, dumped_rows | rows, dumped_cells | cells)

    def _pack(self, job: Job) -> None:
        arrived_bytes = self._arrived_bytes
        segments = [self._inbox.popleft() for _ in range(len(self._inbox))]
        for run in self._equal_runs(segments):
            self._pack_run(run)
        with self._threads.lock:
            self._packed_bytes = arrived_bytes
            self._packed_log_bytes = segments[-1].log_bytes if segments else self._packed_log_bytes
            self._threads.notify()
        job()

    def _equal_runs(self, segments: list[Segment]) -> Iterator[list[Segment]]:
        """Group the segments for `_pack_run`. The flight recorder takes one at a time."""
        run: list[Segment] = []
        for segment in segments:
            if segment is self._latest:  # an interrupt made training send it again
                continue
            if run and (self._flight or not segment.repeats(run[-1])):
                yield run
                run = []
            run.append(segment)
            self._latest = segment
        if run:
            yield run

    def _pack_run(self, run: Sequence[Segment]) -> None:
        """Pack segments that have the same log, and that lie one behind the other."""
        first, index = run[0], self._streams.steps
        serials = [index.serial_of(segment.step) for segment in run]
        matrices = {slabs: place.matrix(len(run)) for slabs, place in first.places.items()}

        def contents(rows: Sequence[Row], steps: slice) -> Iterator[tuple[Row, Bytes]]:
            for row in rows:
                record, offset = row[:2]
                slabs = record.signature.slabs if isinstance(record, Piece) else record.slabs
                yield row, matrices[slabs][steps, offset : offset + record.size]

        def pack(rows: Sequence[Row], steps: slice) -> None:
            for row, records in self._summarizer.apply(contents(rows, steps)):
                signature = row[0].signature if isinstance(row[0], Piece) else row[0]
                if self._flight and signature.stream.spec.window:
                    self._flight.hold(first.step, row, records[0])
                elif signature.stream.spec.fields:
                    self._streams.append(row, records, serials[steps], None)
                    self.index_bytes += _ENTRY_BYTES * len(records) + records.size
                else:
                    slab = first.places[signature.slabs].slab
                    self._streams.append(row, records, serials[steps], slab)
                    self.index_bytes += _ENTRY_BYTES * len(records)

        # A stream with several records in a step needs those of one step before the next step's.
        single, repeated = _split_by_count(first.rows) if len(run) > 1 else ([], first.rows)
        pack(single, slice(None))
        for number, segment in enumerate(run):
            pack(repeated, slice(number, number + 1))
            if segment.ends_step:
                self._finish(segment, serials[number])

    def _finish(self, segment: Segment, serial: bytes) -> None:
        step = segment.step
        self._streams.steps.finish(serial)
        self.index_bytes += _STEP_BYTES
        self._last_steps[step.stage] = step.number
        if step.is_partial:
            earlier = self._partial_steps.get(step.stage, [])
            self._partial_steps[step.stage] = sorted({*earlier, step.number})
        if self._flight:
            self._flight.examine(step)


def _split_by_count(rows: Sequence[Any]) -> tuple[list[Row], list[Row]]:
    """Split a log without pieces into the streams' only rows, and the others."""
    counts = Counter(row[0].stream for row in rows)
    return (
        [row for row in rows if counts[row[0].stream] == 1],
        [row for row in rows if counts[row[0].stream] > 1],
    )


def _nothing() -> None:
    pass
