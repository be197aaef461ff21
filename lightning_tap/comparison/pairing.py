"""Pairing the records of two runs by stream, step and call, and measuring each pair.

The streams are read one after the other, so only one stream's index is in memory at a time.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightning_tap.comparison import difference
from lightning_tap.comparison.alignment import (
    RankScale,
    SampleOrder,
    reordered,
    scaled_family,
)
from lightning_tap.comparison.difference import Difference
from lightning_tap.comparison.measurement import Measurement
from lightning_tap.comparison.names import match_streams
from lightning_tap.comparison.rounding import RunPrecision
from lightning_tap.config.reductions import FINGERPRINT
from lightning_tap.errors import DamageError, TapError
from lightning_tap.format import tagged
from lightning_tap.format.fingerprint import SIZE
from lightning_tap.format.names import StreamName
from lightning_tap.format.precision import rounding_of
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records

Reason = Literal["stream", "steps", "calls", "shape"]

# Of a summary, these are compared. Counts and histograms jump when a value crosses an edge.
_SMOOTH_FIELDS = ("mean", "std", "min", "max")
# The effect of these shows in @param_groups and the gradients, and the rest is bookkeeping.
_IGNORED = ("optimizer/@schedulers", "optimizer/@scaler")


@dataclass
class Unpaired:
    """Records that could not be compared.

    Attributes:
        stream: The stream's name in the run that has the records, or in A if both have.
        reason: "stream" if the other run lacks the stream, "steps" or "calls" if it lacks some of
            its records, and "shape" if the shapes differ.
        run: "A" or "B" for the run that has the records, or "both".
        count: The number of steps concerned, or of calls or records.
        first_step: The first step concerned.
        last_step: The last one.
        detail: For "shape", the first two shapes that differ.
    """

    stream: str
    reason: Reason
    run: str
    count: int
    first_step: int
    last_step: int
    detail: str = ""


class _MismatchError(Exception):
    """Two records have no common shape."""


class RunPair:
    """Two runs, whose records `measure` goes through."""

    def __init__(self, a: RunReader, b: RunReader, rename: Mapping[str, str] | None) -> None:
        self.a, self.b = a, b
        self._names = match_streams(a, b, rename)
        self._common = [name for name, other in self._names.items() if other in b]
        self.precisions = RunPrecision(a), RunPrecision(b)
        self.order = SampleOrder(a, b)
        self.scale = RankScale()
        self._world_sizes = [[each["world_size"] for each in run.attempts] for run in (a, b)]
        self._is_one_run = a.view.root.run_id == b.view.root.run_id
        self._unpaired: dict[tuple[str, Reason, str], Unpaired] = {}
        self.crosses_attempts = False
        """Whether any pair was written by two different attempts."""

    @property
    def total_bytes(self) -> int:
        """The total that `measure` reports to its progress bar."""
        return sum(map(self.a.recorded_bytes, self._common))

    @property
    def unpaired(self) -> list[Unpaired]:
        """What `measure` could not pair."""
        return list(self._unpaired.values())

    @property
    def are_attempts(self) -> bool:
        """Whether the two are one run, as two different attempts left it."""
        return self._is_one_run and len(self.a.attempts) != len(self.b.attempts)

    def measure(self, advance: Advance) -> Iterator[Measurement]:
        """Measure every pair of records, stream by stream."""
        wanted = set(self._names.values())
        for run, reader, names in (
            ("A", self.a, [name for name, other in self._names.items() if other not in self.b]),
            ("B", self.b, [name for name in self.b.streams if name not in wanted]),
        ):
            for name in names:
                self._note_steps(name, "stream", run, np.unique(reader.scan(name).step_column))
        names = [name for name in self._common if not name.endswith(_IGNORED)]
        if len({size for sizes in self._world_sizes for size in sizes}) > 1:
            names.sort(key=self._first_gradient)
        yield from self.order.measure()
        for name in names:
            yield from self._measure_stream(name, advance)

    def _first_gradient(self, name: str) -> tuple[int, int]:
        """A sort key that lets the first gradient of the backward pass set the ranks' factor."""
        if not scaled_family(self.a.stream_name(name).kind):
            return 0, 0
        return min(self.a.scan(name).table[["step", "order"]].tolist(), default=(0, 0))

    def _measure_stream(self, name: str, advance: Advance) -> Iterator[Measurement]:
        stream, other = self.a.stream_name(name), self._names[name]
        ours, theirs = self.a.scan(name), self.b.scan(other)
        self._note_steps(name, "steps", "A", np.setdiff1d(ours.step_column, theirs.step_column))
        self._note_steps(other, "steps", "B", np.setdiff1d(theirs.step_column, ours.step_column))
        steps = np.intersect1d(ours.step_column, theirs.step_column)
        previous = None
        for step in map(int, steps):
            calls_a, calls_b = _by_call(ours.at(step)), _by_call(theirs.at(step))
            for key in calls_a | calls_b:
                if key not in calls_b:
                    self._note(name, "calls", "A", step)
                elif key not in calls_a:
                    self._note(other, "calls", "B", step)
                else:
                    try:
                        pair = self._read(stream, step, calls_a[key], calls_b[key])
                    except _MismatchError as error:
                        self._note(name, "shape", "both", step, str(error))
                        continue
                    yield pair.measurement(previous)
                    previous = pair if stream.kind == "state_dict" else None
            advance(self.a.recorded_bytes(name) // len(steps))

    def _read(self, stream: StreamName, step: int, ours: Records, theirs: Records) -> "_RecordPair":
        attempts = [int(records.table["attempt"][0]) for records in (ours, theirs)]
        self.crosses_attempts |= attempts[0] != attempts[1]
        ranks = [sizes[n] for sizes, n in zip(self._world_sizes, attempts, strict=True)]
        order = None
        if ours.part(0).info.layout == theirs.part(0).info.layout == "batch":
            ours, theirs = _same_ranks(ours, theirs, ranks)
            order = self.order.at(stream.stage, step) if stream.kind != "rng" else None
        is_pooled = ranks[0] != ranks[1] or order is not None
        a, b = _value(ours, is_pooled), _value(theirs, is_pooled)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            if a.shape != b.shape:
                raise _MismatchError(f"{a.shape} in A and {b.shape} in B")
            if order and (ours.part(0).info.folded or not ours.part(0).info.reduce):
                b = _closer(a, b, reordered(b, order))
            if (factor := self.scale.of(stream.kind, ranks[1] / ranks[0], a, b)) != 1:
                b = b / factor
        elif isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            raise _MismatchError("a tensor in only one of the runs")
        elif order and isinstance(b, list) and len(b) == len(order):
            b = [b[index] for index in order]

        sources = [
            precision.source(records.name)
            for precision, records in zip(self.precisions, (ours, theirs), strict=True)
        ]
        dtypes = [records.part(0).info.torch_dtype or "float32" for records in (ours, theirs)]
        dtypes += [source[0] for source in sources if source]
        return _RecordPair(stream, ours, a, b, dtypes, sources[0][1] if sources[0] else None)

    def _note_steps(self, name: str, reason: Reason, run: str, steps: NDArray[np.int64]) -> None:
        if len(steps):
            found = Unpaired(name, reason, run, len(steps), int(steps[0]), int(steps[-1]))
            self._unpaired[name, reason, run] = found

    def _note(self, name: str, reason: Reason, run: str, step: int, detail: str = "") -> None:
        first = Unpaired(name, reason, run, 0, step, step, detail)
        found = self._unpaired.setdefault((name, reason, run), first)
        found.count, found.last_step = found.count + 1, step


@dataclass
class _RecordPair:
    """The values of two records, in the same shape, order and scale."""

    stream: StreamName
    records: Records
    """A's, one for each rank."""
    a: Any
    b: Any
    dtypes: list[str]
    source_size: int | None
    """For fingerprints, the number of elements that each was taken of."""

    def measurement(self, previous: "_RecordPair | None") -> Measurement:
        """Measure the pair. For weights, `previous` is the stream's pair before it."""
        row, info = self.records.table[0], self.records.part(0).info
        rounding, sample_size, change = max(map(rounding_of, self.dtypes)), 1, None
        if not isinstance(self.a, np.ndarray):
            found = difference.of_values(self.a, self.b, self.stream.kind == "optimizer")
        else:
            a, b = self._as_samples(self.a), self._as_samples(self.b)
            sample_size = self.source_size or a.shape[1]
            if not rounding:
                found = difference.of_integers(a, b)
            elif self.stream.kind == "update":
                found = difference.of_updates(a, b)
            else:
                found = difference.of_samples(a, b)
            if rounding and previous and np.shape(previous.a) == self.a.shape:
                with np.errstate(invalid="ignore"):  # a buffer may hold infinities
                    moved = a - self._as_samples(previous.a), b - self._as_samples(previous.b)
                change = difference.of_updates(*moved)
            if self.source_size:
                found = self._of_source(found)
                change = change and self._of_source(change)
        return Measurement.of(self.stream, row, found)._replace(
            rounding=rounding,
            sample_size=sample_size,
            is_reduced=info.reduce not in (None, FINGERPRINT),
            change=change,
        )

    def _as_samples(self, array: NDArray[Any]) -> NDArray[Any]:
        info = self.records.part(0).info
        if info.fields:
            array = array[..., [info.fields.index(field) for field in _SMOOTH_FIELDS]]
        count = len(array) if array.ndim and info.folded and info.layout == "batch" else 1
        rows = array.reshape(count, array.size // max(1, count))
        return np.concatenate([rows.real, rows.imag], axis=1) if np.iscomplexobj(rows) else rows

    def _of_source(self, found: Difference) -> Difference:
        """Turn what was measured on fingerprints into facts about the tensors."""
        assert self.source_size
        size = found.size * math.sqrt(SIZE / self.source_size)
        return found._replace(size=size, changes_sign=False)


def _by_call(records: Records) -> dict[tuple[int, int], Records]:
    """Group one step's records by call and repeat. A group has a record for each rank."""
    keys = records.table[["call", "repeat"]].tolist()
    if len(set(keys)) == 1:
        return {keys[0]: records}
    return {key: records[np.array([own == key for own in keys])] for key in sorted(set(keys))}


def _same_ranks(ours: Records, theirs: Records, world_sizes: list[int]) -> tuple[Records, Records]:
    """Keep the records that are of the same samples, where not every rank has recorded."""
    if [len(ours), len(theirs)] == world_sizes:
        return ours, theirs
    ranks_a, ranks_b = ours.table["rank"], theirs.table["rank"]
    common = np.intersect1d(ranks_a, ranks_b)
    if world_sizes[0] != world_sizes[1] or not len(common):
        raise _MismatchError(
            f"{len(ours)} of {world_sizes[0]} ranks in A and {len(theirs)} of {world_sizes[1]} in B"
        )
    return ours[np.isin(ranks_a, common)], theirs[np.isin(ranks_b, common)]


def _value(records: Records, is_pooled: bool) -> Any:
    """Make one value of the ranks' records. If `is_pooled`, it is what one process would have."""
    info = records.part(0).info
    if not info.torch_dtype:
        return _json_value(records, is_pooled)
    if is_pooled and len(records) > 1 and info.layout == "batch":
        is_linear = info.reduce == FINGERPRINT or (info.reduce or "").startswith("mean")
        is_number = not records.shape(0) and not info.reduce
        if rounding_of(info.torch_dtype) and (is_number or (is_linear and not info.folded)):
            return np.asarray(records.joined().mean(axis=0))
    try:
        return records.joined()
    except DamageError:
        raise
    except TapError:  # each rank has a shape of its own, as with padding to the longest sample
        return np.concatenate([records.array(n).reshape(-1) for n in range(len(records))])[None]


def _json_value(records: Records, is_pooled: bool) -> Any:
    each = [tagged.loads(records.array(n).tobytes()) for n in range(len(records))]
    if records.part(0).info.layout == "replica":
        return each[0]
    if all(isinstance(value, list | tuple) for value in each):
        return [item for value in each for item in value]
    if len(each) == 1 or (is_pooled and all(value == each[0] for value in each)):
        return each[0]
    if is_pooled and all(isinstance(value, float) for value in each):
        return sum(each) / len(each)
    if is_pooled:
        raise _MismatchError("a value for each rank")
    return each


def _closer(a: NDArray[Any], b: NDArray[Any], in_order: NDArray[Any]) -> NDArray[Any]:
    """Choose `in_order`, unless the first axis only has the batch's length by chance."""
    if a.dtype.kind not in "fc":
        return b if np.array_equal(a, b) else in_order
    errors = [np.nansum(abs(a - other), dtype=np.float64) for other in (in_order, b)]
    return b if errors[1] < errors[0] / 10 else in_order
