"""Finding the first NaN or infinity of a run, in the order in which things were computed.

Two kinds of infinity are normal, and count only if nothing worse is found: the -inf of an attention
mask, and the overflows with which a loss scaler finds its scale.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.measures import Source, count_nonfinite
from lightning_tap.format import tagged
from lightning_tap.format.names import StreamName
from lightning_tap.format.summary_fields import SUMMARY_FIELDS
from lightning_tap.read.part import StoredPart
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records

_AT_ONCE = 1 << 22  # elements

_Time = tuple[int, ...]
"""Sorts as things happened: (attempt, global_step, is training, step, order, rank)."""
_NEVER: _Time = (1 << 62,)


class NonFinite(NamedTuple):
    """Where a run's first NaN or infinity is: in `run[stream].read(step, rank, call, repeat)`.

    Attributes:
        stream: The stream's name.
        step: The step.
        rank: The rank that recorded it.
        call: Which call of the layer in that step it is, from 0.
        repeat: Which gradient of the same tensor it is, from 0.
    """

    stream: str
    step: int
    rank: int
    call: int
    repeat: int


class _Candidate(NamedTuple):
    time: _Time
    where: NonFinite


def first_nonfinite(reader: RunReader, names: Sequence[str]) -> NonFinite | None:
    """Search the streams, the small ones first. After a hit, later records need not be read."""
    sizes = {name: reader.recorded_bytes(name) for name in names}
    loss_is_scaled, has_masks = reader.loss_is_scaled, reader.has_masks
    first: _Candidate | None = None
    new_masks: list[_Candidate] = []
    overflows: list[_Candidate] = []
    for name in sorted(sizes, key=sizes.__getitem__):
        records = reader.scan(name)
        summaries = (f"{name}@{how}" for how in SUMMARY_FIELDS if f"{name}@{how}" in sizes)
        # A summary that a mask applied to leaves out the padding, which may hold the first NaN.
        if not has_masks and any(
            Source.of(reader, other).summary and _keys(records) <= _keys(reader.scan(other))
            for other in summaries
        ):
            continue
        stream = records.parts[0].stream
        worst, mask = _search(records, stream, first.time if first else _NEVER)
        if mask and mask.where.step > records.step_column[0]:
            new_masks.append(mask)
        if worst and loss_is_scaled and "_grad" in stream.kind:
            overflows.append(worst)
        elif worst and (not first or worst < first):
            first = worst
    if first:  # a stream's first -inf in the very step may be the cause, as that of log(0) is
        found = min([first, *(mask for mask in new_masks if mask.time[:4] == first.time[:4])])
    elif lesser := new_masks + overflows:
        found = min(lesser)
    else:
        return None
    source = Source.of(reader, found.where.stream)
    full = str(replace(source.stream, name=source.name))
    has_tensor = full in sizes and found.where[1:] in _keys(reader.scan(full))
    return found.where._replace(stream=full) if has_tensor else found.where


def _keys(records: Records) -> set[tuple[int, ...]]:
    return set(records.table[["step", "rank", "call", "repeat"]].tolist())


def _search(records: Records, stream: StreamName, until: _Time) -> tuple[_Candidate | None, ...]:
    """Return a stream's first non-finite record, and its first that may be just a mask."""
    table, is_training = records.table, stream.stage == "train"
    times = table[["attempt", "global_step", "step", "order", "rank"]].tolist()
    times = [(*time[:2], is_training, *time[2:]) for time in times]
    may_be_masked = not stream.kind.endswith(("_grad", "loss", "optimizer", "update"))
    worst, masks = [], []
    for owner, part in enumerate(records.parts):
        indexes = [p for p in np.flatnonzero(records.owners == owner).tolist() if times[p] < until]
        indexes.sort(key=lambda index: table["start"][index])
        for index, is_mask in _bad_records(records, part, indexes):
            keys = table[["step", "rank", "call", "repeat"]][index].tolist()
            candidate = _Candidate(times[index], NonFinite(records.name, *keys))
            if is_mask and may_be_masked:
                masks.append(candidate)
            else:
                worst.append(candidate)
                break
    return min(worst, default=None), min(masks, default=None)


def _bad_records(
    records: Records, part: StoredPart, indexes: list[int]
) -> Iterator[tuple[int, bool]]:
    """Yield the records that are not finite, each with whether a mask could explain it."""
    if not part.info.torch_dtype:
        if part.stream.kind not in ("loss", "custom", ""):
            return
        for index in indexes:
            value = tagged.loads(records.array(index).tobytes())
            if isinstance(value, float) and not math.isfinite(value):
                yield index, value < 0
        return
    size = math.prod(part.row_shape)
    if not indexes or not size or part.data.dtype.kind not in "fc":
        return
    starts, stops = (records.table[column][indexes] * size for column in ("start", "stop"))
    fields = SUMMARY_FIELDS.get(part.info.reduce or "")
    stride = _AT_ONCE - _AT_ONCE % size if fields else _AT_ONCE
    for first in range(starts[0], stops[-1], stride):
        values = part.read(first, min(first + stride, stops[-1]))
        if fields:
            columns = values.reshape(-1, size).T.astype(float)
            nonfinite, neginf = count_nonfinite(dict(zip(fields, columns, strict=True)))
            for row in np.flatnonzero(nonfinite).tolist():
                index = indexes[int(np.searchsorted(stops, first + row * size, "right"))]
                yield index, bool(nonfinite[row] == neginf[row])
        elif not np.isfinite(values).all():
            low, high = np.searchsorted(stops, [first, first + len(values) - 1], "right")
            for number in range(low, high + 1):
                own = values[max(0, starts[number] - first) : stops[number] - first]
                if not np.isfinite(own).all():
                    yield indexes[number], _is_mask(own, part.stream)


def _is_mask(values: NDArray[Any], stream: StreamName) -> bool:
    if stream.kind == "state_dict":  # a buffer for a running minimum starts at +inf
        return not np.isnan(values).any()
    return values.dtype.kind == "f" and bool((values < np.inf).all())
