"""The streams of one stage and kind, summed up into a grid of layers by steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.report.measures import SUMS, Wanted, measure
from lightning_tap.bars import Advance
from lightning_tap.errors import TapError
from lightning_tap.format.names import StreamName, natural_order
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records

STATS = "@stats"
_COLUMNS, _LOSS_COLUMNS = 256, 1024
_RANKS = 1 << 20  # more than there are, so that one number stands for a step and a rank


@dataclass
class Survey:
    """`sums[row, column]` is of the layer `rows[row]`, at the steps from `steps[column]` on.

    Columns hold equally many of the steps that were recorded, so gaps between those take no room.
    """

    stage: str
    kind: str
    steps: NDArray[np.int64]
    last_step: int
    steps_a_column: int
    rows: list[str] = field(default_factory=list)
    sums: NDArray[Any] = field(default_factory=lambda: np.zeros((0, 0), SUMS))
    extremes: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """For a loss, the lowest and the highest in each column."""
    suspects: list[str] = field(default_factory=list)
    """The streams of the layers that hold a NaN or an infinity."""
    errors: list[str] = field(default_factory=list)


def groups_of(reader: RunReader) -> dict[tuple[str, str], list[StreamName]]:
    """List the streams of each stage and kind."""
    groups = defaultdict(list)
    for name in reader.streams:
        stream = reader.stream_name(name)
        groups[stream.stage, stream.kind].append(stream)
    return dict(groups)


def work_of(reader: RunReader, streams: Sequence[StreamName], wanted: Wanted) -> int:
    """Count the bytes of which `survey` tells its `advance`."""
    return sum(reader.recorded_bytes(str(stream)) for stream in streams) * (1 + wanted.updates)


def survey(
    reader: RunReader, streams: Sequence[StreamName], steps: range, wanted: Wanted, advance: Advance
) -> Survey:
    """Read streams of one stage and kind, one at a time. Those that are damaged are left out."""
    layers: dict[str, list[str]] = defaultdict(list)
    recorded, orders, errors = np.empty(0, np.int64), dict[str, int](), []
    for stream in sorted(streams, key=lambda stream: not stream.name.endswith(STATS)):
        try:
            records = _records(reader, str(stream), steps)
        except TapError as error:
            errors.append(str(error))
            continue
        if len(records):
            layers[layer := stream.name.removesuffix(STATS)].append(str(stream))
            recorded = np.union1d(recorded, records.step_column)
            orders.setdefault(layer, int(records.table["order"][0]))

    stage, kind = streams[0].stage, streams[0].kind
    each = max(1, -(-len(recorded) // (_LOSS_COLUMNS if kind == "loss" else _COLUMNS)))
    found = Survey(stage, kind, recorded[::each].copy(), int(recorded.max(initial=0)), each)
    found.errors, sign = errors, -1 if kind in ("input_grad", "output_grad") else 1
    grid = np.zeros((len(layers), len(found.steps)), SUMS)
    for layer in sorted(layers, key=lambda layer: (sign * orders[layer], natural_order(layer))):
        try:
            at, sums = _measure_layer(reader, layers[layer], steps, wanted, advance)
        except TapError as error:
            errors.append(str(error))
            continue
        if not sums["count"].any():  # integers, or no tensors
            continue
        columns = np.searchsorted(found.steps, at, "right") - 1
        for name in SUMS.names or ():
            grid[name][len(found.rows)] = np.bincount(columns, sums[name], len(found.steps))
        if kind == "loss":
            found.extremes[layer] = _extremes(columns, sums, len(found.steps))
        found.rows.append(layer)
        found.suspects += layers[layer] if sums["nonfinite"].any() else []
    found.sums = grid[: len(found.rows)]
    return found


def _records(reader: RunReader, name: str, steps: range) -> Records:
    records = reader.scan(name)
    at = records.step_column
    return records[(steps.start <= at) & (at < steps.stop) & ((at - steps.start) % steps.step == 0)]


def _measure_layer(
    reader: RunReader, names: list[str], steps: range, wanted: Wanted, advance: Advance
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return the steps and sums of a layer's records. Its stats, if any, are first in `names`."""
    at, sums = np.empty(0, np.int64), np.empty(0, SUMS)
    for name in names:
        records = _records(reader, name, steps)
        keys = records.step_column * _RANKS + records.table["rank"]
        if wanted.units or wanted.updates:  # stats can't tell these, so the tensors go before them
            kept = ~np.isin(at, keys)
            at, sums = at[kept], sums[kept]
        else:
            kept = ~np.isin(keys, at)
            records, keys = records[kept], keys[kept]
        at = np.concatenate([at, keys])
        sums = np.concatenate([sums, measure(records, wanted, advance)])
    return at // _RANKS, sums


def _extremes(columns: NDArray[np.intp], sums: NDArray[Any], count: int) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        means = sums["total"] / (sums["count"] - sums["nonfinite"])
    extremes = np.full((2, count), np.nan)
    np.fmin.at(extremes[0], columns, means)
    np.fmax.at(extremes[1], columns, means)
    return extremes
