"""The samples of one step, with their ids and the norms of their gradients."""

import math
import operator
from typing import NamedTuple

import numpy as np

from lightning_tap.errors import NotRecordedError
from lightning_tap.read.reader import RunReader
from lightning_tap.read.sample_ids import NO_IDS, SampleId, SampleIds
from lightning_tap.read.stream import no_such_step

KIND = "sample_grad_norm"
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


def samples(reader: RunReader, step: int, stage: str = "train") -> list[Sample]:
    """List a step's samples, the largest gradient first.

    Raises:
        NotRecordedError: The step has neither ids nor norms.
    """
    step = operator.index(step)
    ids, norms = SampleIds.of(reader.records, stage), _total_norms(reader, step, stage)
    ranks = {rank for rank, _ in norms}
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
        for backward, values in passes.items() or [(None, [math.nan] * len(batch))]:
            has_ids = len(batch) == len(values)
            for position, norm in enumerate(values):
                own_id, is_repeated = (
                    (batch[position], repeated[position]) if has_ids else (None, False)
                )
                layer = layers.get((rank, backward, position))
                found.append(Sample(own_id, rank, position, norm, layer, is_repeated, backward))
    return sorted(found, key=lambda s: (s.backward is None, -_nan_as_largest(s.grad_norm)))


def _nan_as_largest(norm: float) -> float:
    return math.inf if math.isnan(norm) else norm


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
            for position, norm in enumerate(map(_nan_as_largest, records.array(index).tolist())):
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
