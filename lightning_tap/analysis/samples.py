"""The samples of one step, with their ids, their gradients' norms and what was saved of them."""

import math
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from lightning_tap.errors import NotRecordedError
from lightning_tap.format import tagged
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records
from lightning_tap.read.sample_ids import NO_IDS, SampleId, SampleIds
from lightning_tap.read.stream import no_such_step

KIND = "sample_grad_norm"
SAMPLE_LOSS = "sample_loss"
"""The name under which a user saves each sample's own loss."""
NORMS_RULE = f"{{layers: self, record: {KIND}}}"


class Sample(NamedTuple):
    """A row of `Run.samples`, which says what the fields mean."""

    id: SampleId | None
    rank: int
    position: int
    grad_norm: float
    layer: str | None
    repeated: bool
    backward: int | None
    saved: dict[str, float]
    """Its number in each value of the user's that has one for each sample."""

    def columns(self) -> dict[str, Any]:
        """Return the row. A saved value whose name is that of a field gets its kind in front."""
        row = self._asdict()
        saved = row.pop("saved")
        return row | {f"custom/{name}" if name in row else name: saved[name] for name in saved}


def samples(reader: RunReader, step: int, stage: str = "train") -> list[Sample]:
    """List a step's samples, the largest gradient first.

    Raises:
        NotRecordedError: The step has no ids, norms or losses of samples.
    """
    step = operator.index(step)
    ids, norms = SampleIds.of(reader.records, stage), _total_norms(reader, step, stage)
    saved = _saved_numbers(reader, step, stage)
    ranks = {rank for rank, _ in norms} | {rank for rank in saved if SAMPLE_LOSS in saved[rank]}
    if ids:
        ranks.update(ids.ranks(step))
    if not ranks:
        raise _nothing_at(reader, step, stage, ids)
    layers = _largest_layers(reader, step, stage)
    seen = ids.earlier_in_pass(step) if ids else set()
    found = []
    for rank in sorted(ranks):
        batch = (ids.at(step, rank) if ids else None) or []
        repeated = []
        for own in batch:
            repeated.append(own in seen)
            seen.add(own)
        passes = {backward: values for (of, backward), values in norms.items() if of == rank}
        size = len(batch or saved[rank].get(SAMPLE_LOSS, ()))
        for backward, values in passes.items() or [(None, [math.nan] * size)]:
            fitting = {name: own for name, own in saved[rank].items() if len(own) == len(values)}
            has_ids = len(batch) == len(values)
            for position, norm in enumerate(values):
                own_id, is_repeated = (
                    (batch[position], repeated[position]) if has_ids else (None, False)
                )
                layer = layers.get((rank, backward, position))
                numbers = {name: own[position] for name, own in fitting.items()}
                found.append(
                    Sample(own_id, rank, position, norm, layer, is_repeated, backward, numbers)
                )
    return sorted(found, key=lambda s: (s.backward is None, -nan_as_largest(s.grad_norm)))


def nan_as_largest(number: float) -> float:
    """A sort key that puts NaN above all numbers."""
    return math.inf if math.isnan(number) else number


def numbers_of(records: Records, index: int) -> list[float] | None:
    """Return a record if it is a vector, a column or a list of real numbers."""
    info, shape = records.part(index).info, records.shape(index)
    if not info.torch_dtype:
        values = tagged.loads(records.array(index).tobytes())
        is_list = isinstance(values, list | tuple)
        return list(values) if is_list and all(isinstance(v, int | float) for v in values) else None
    has_samples = shape and (info.folded or not info.reduce) and math.prod(shape[1:]) == 1
    if not has_samples or records.part(index).data.dtype.kind == "c":
        return None
    return list(records.array(index).reshape(-1).tolist())


def _saved_numbers(reader: RunReader, step: int, stage: str) -> dict[int, dict[str, list[float]]]:
    """By rank and name, the vectors that were saved in a step. Several calls are joined."""
    saved: dict[int, dict[str, list[float]]] = defaultdict(dict)
    for stream in map(reader.stream_name, reader.streams):
        if (stream.stage, stream.kind) == (stage, "custom"):
            records = reader.scan(str(stream)).at(step)
            for index, rank in enumerate(records.table["rank"].tolist()):
                if numbers := numbers_of(records, index):
                    saved[rank].setdefault(stream.name, []).extend(numbers)
    return saved


def _total_norms(reader: RunReader, step: int, stage: str) -> dict[tuple[int, int], list[float]]:
    """By rank and backward pass, the norms over all the parameters that the step recorded."""
    norms: dict[tuple[int, int], list[float]] = {}
    for stream in reader.structures(KIND, stage):
        records = reader.records(stream.name).at(step)
        for index, key in enumerate(records.table[["rank", "repeat"]].tolist()):
            norms.setdefault(key, records.array(index).tolist())
    return norms


def _largest_layers(
    reader: RunReader, step: int, stage: str
) -> dict[tuple[int, int | None, int], str]:
    """By rank, backward pass and position, the innermost layer that has the largest norm."""
    streams = [reader.stream_name(name) for name in reader.streams]
    at_step = {
        stream.name: records
        for stream in streams
        if (stream.stage, stream.kind) == (stage, KIND)
        and not reader.parts(str(stream))[0].info.reduce
        and len(records := reader.scan(str(stream)).at(step))
    }
    parents = {name[:cut] for name in at_step for cut, letter in enumerate(name) if letter == "."}
    if len(at_step) > 1:
        parents.add("self")
    largest: dict[tuple[int, int | None, int], tuple[float, str]] = {}
    for name in (name for name in at_step if name not in parents):
        records = at_step[name]
        for index, (rank, backward) in enumerate(records.table[["rank", "repeat"]].tolist()):
            for position, norm in enumerate(map(nan_as_largest, records.array(index).tolist())):
                if norm > largest.get((rank, backward, position), (-1.0,))[0]:
                    largest[rank, backward, position] = norm, name
    return {key: name for key, (_, name) in largest.items()}


def _nothing_at(
    reader: RunReader, step: int, stage: str, ids: SampleIds | None
) -> NotRecordedError:
    steps = {own for stream in reader.structures(KIND, stage) for own in stream.steps}
    if ids:
        steps.update(np.unique(ids.records.step_column).tolist())
    if steps:
        return no_such_step(
            "the list of samples", step, sorted(steps), reader.withheld_steps(stage)
        )
    return NotRecordedError(
        f"{reader.path} knows no samples in {stage!r}: {NO_IDS}, and the rule {NORMS_RULE}"
    )
