"""The streams of one stage, kind and scale, summed up into a grid of layers by steps."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.measures import SUMS, Source, Wanted, measure, unit_candidates
from lightning_tap.errors import TapError
from lightning_tap.format.names import natural_order
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records

_COLUMNS, _LOSS_COLUMNS = 256, 1024

Formula = Callable[[NDArray[Any]], NDArray[np.float64]]
"""Computes a plot's values from the `SUMS` of its cells."""


class Group(NamedTuple):
    """Streams whose numbers can share a plot."""

    stage: str
    kind: str
    reduction: str
    """Empty for whole tensors, `stats` and `moments`."""


@dataclass
class Survey:
    """`values[formula][row, column]` is of the layer `rows[row]`, from `steps[column]` on.

    Columns hold equally many of the steps that were recorded, so gaps between those take no room.
    """

    stage: str
    kind: str
    steps: NDArray[np.int64]
    last_step: int
    steps_a_column: int
    rows: list[str] = field(default_factory=list)
    values: dict[Formula, NDArray[np.float64]] = field(default_factory=dict)
    bad: NDArray[np.bool_] = field(default_factory=lambda: np.zeros((0, 0), bool))
    """Where there is a NaN, or an infinity that can't be a mask's."""
    extremes: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """For a loss, the lowest and the highest in each column."""
    suspects: list[str] = field(default_factory=list)
    """The streams of the layers that hold a NaN or an infinity."""
    errors: list[str] = field(default_factory=list)
    has_only_scalars: bool = True
    """Whether each record is one number."""


def groups_of(reader: RunReader) -> dict[Group, list[Source]]:
    """List the streams of each stage, kind and reduction."""
    groups = defaultdict(list)
    for name in reader.streams:
        try:
            source = Source.of(reader, name)
        except TapError:  # the survey meets the same error, and reports it
            stream = reader.stream_name(name)
            source = Source(stream, stream.name, "", "")
        groups[Group(source.stream.stage, source.stream.kind, source.reduction)].append(source)
    return dict(groups)


def work_of(reader: RunReader, sources: Sequence[Source], wanted: Wanted) -> int:
    """Count the bytes that `survey` will report to its progress bar."""
    passes = 2 if wanted.updates and sources[0].stream.kind == "state_dict" else 1
    return passes * sum(reader.recorded_bytes(str(source.stream)) for source in sources)


def survey(
    reader: RunReader,
    sources: Sequence[Source],
    steps: range,
    wanted: Wanted,
    formulas: Collection[Formula],
    advance: Advance,
) -> Survey:
    """Read the streams of one group, one at a time. Those that are damaged are left out."""
    layers, recorded, errors = layers_of(reader, sources, steps, wanted)
    stage, kind = sources[0].stream.stage, sources[0].stream.kind
    each = steps_a_column(kind, len(recorded))
    found = Survey(stage, kind, recorded[::each].copy(), int(recorded.max(initial=0)), each)
    found.errors = errors
    # Only what is drawn is kept for each layer: its sums would take ten times the memory.
    shape = len(layers), len(found.steps)
    grids, bad = {formula: np.empty(shape) for formula in formulas}, np.empty(shape, bool)
    for layer, names in layers.items():
        try:
            at, sums = measure_layer(reader, names, steps, wanted, advance)
        except TapError as error:
            errors.append(str(error))
            continue
        if not sums["count"].any():  # integers, or no tensors
            continue
        pooled = pool(kind, at, sums, found.steps)
        with np.errstate(all="ignore"):
            for formula, grid in grids.items():
                grid[len(found.rows)] = formula(pooled.sums)
        bad[len(found.rows)] = pooled.bad
        if kind == "loss":
            found.extremes[layer] = pooled.extremes
        found.rows.append(layer)
        found.has_only_scalars &= bool((sums["count"] == 1).all())
        if sums["nonfinite"].any():
            found.suspects += names
    found.values = {formula: grid[: len(found.rows)] for formula, grid in grids.items()}
    found.bad = bad[: len(found.rows)]
    return found


def layers_of(
    reader: RunReader, sources: Sequence[Source], steps: range, wanted: Wanted
) -> tuple[dict[str, list[str]], NDArray[np.int64], list[str]]:
    """Return each layer's streams in the order of the forward pass, their steps, and any damage."""
    layers: dict[str, list[str]] = defaultdict(list)
    recorded, orders, errors = np.empty(0, np.int64), dict[str, int](), []
    # Where a step has several, the first is read. Stats are cheap, and moments say the least.
    needs_tensors = wanted.units or wanted.updates
    preferred = ("", "stats", "moments") if needs_tensors else ("stats", "", "moments")
    for stream, layer, *_ in sorted(sources, key=lambda source: preferred.index(source.summary)):
        try:
            records = _records(reader, str(stream), steps)
        except TapError as error:
            errors.append(str(error))
            continue
        if len(records):
            layers[layer].append(str(stream))
            recorded = np.union1d(recorded, records.step_column)
            orders.setdefault(layer, int(records.table["order"][0]))
    sign = -1 if sources[0].stream.kind in ("input_grad", "output_grad") else 1
    in_order = sorted(layers, key=lambda layer: (sign * orders[layer], natural_order(layer)))
    return {layer: layers[layer] for layer in in_order}, recorded, errors


def steps_a_column(kind: str, steps: int) -> int:
    """Say how many of the recorded steps each column of a plot combines."""
    return max(1, -(-steps // (_LOSS_COLUMNS if kind == "loss" else _COLUMNS)))


class Pooled(NamedTuple):
    """A layer's records, combined into columns."""

    sums: NDArray[Any]
    bad: NDArray[np.bool_]
    extremes: NDArray[np.float64]
    """The lowest and the highest of the records' means."""


def pool(kind: str, at: NDArray[np.int64], sums: NDArray[Any], starts: NDArray[np.int64]) -> Pooled:
    """Add up the sums of records at the steps `at`, into columns that begin at `starts`."""
    columns = np.searchsorted(starts, at, "right") - 1
    pooled = np.empty(len(starts), SUMS)
    for name in SUMS.names or ():
        pooled[name] = np.bincount(columns, sums[name], len(starts))
    return Pooled(pooled, is_bad(kind, pooled), _extremes(columns, sums, len(starts)))


def is_bad(kind: str, sums: NDArray[Any]) -> Any:
    """Say which sums count a NaN, or an infinity that can't be a mask's."""
    may_be_masked = not kind.endswith(("_grad", "loss", "update"))
    return sums["nonfinite"] > sums["neginf"] * may_be_masked


def _records(reader: RunReader, name: str, steps: range) -> Records:
    return reader.scan(name).select(step=steps)


def measure_layer(
    reader: RunReader, names: list[str], steps: range, wanted: Wanted, advance: Advance
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return the steps and sums of a layer's records, each from the first stream that has it."""
    seen, at, sums = set[tuple[int, int]](), [], []
    for name in names:
        records = _records(reader, name, steps)
        kept = np.ones(len(records), bool)
        if len(names) > 1:
            keys = records.table[["step", "rank"]].tolist()
            kept[:] = [key not in seen for key in keys]
            seen.update(keys)
        at.append(records.step_column[kept])
        if wanted.units:
            wanted = wanted._replace(unit_candidates=unit_candidates(reader, name))
        sums.append(measure(records[kept], wanted, advance))
        if wanted.updates and reader.stream_name(name).kind == "update":
            _add_weights(reader, Source.of(reader, name), records[kept], sums[-1])
    return np.concatenate(at), np.concatenate(sums)


def _add_weights(reader: RunReader, source: Source, updates: Records, sums: NDArray[Any]) -> None:
    """Pair each update with the size of the weights that it was added to, where that is known."""
    whole = f"{source.stream.stage}/state_dict/{source.name}"
    clock = "global_step" if (updates.table["global_step"] >= 0).all() else "step"
    keys = updates.table[[clock, "rank"]].tolist()
    for name in (f"{whole}@moments", f"{whole}@stats", whole):
        if name not in reader or Source.of(reader, name).reduction:
            continue
        states = reader.scan(name)
        unpaired = set(compress(keys, sums["base"] == 0))
        states = states[np.array([k in unpaired for k in states.table[[clock, "rank"]].tolist()])]
        squares = measure(states, Wanted(), lambda _: None)["squares"]
        by_key = dict(zip(states.table[[clock, "rank"]].tolist(), squares.tolist(), strict=True))
        sums["base"] += [by_key.get(key, 0.0) for key in keys]
    sums["moved"] = np.where(sums["base"] > 0, sums["squares"], 0)


def _extremes(columns: NDArray[np.intp], sums: NDArray[Any], count: int) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        means = sums["total"] / (sums["count"] - sums["nonfinite"])
    extremes = np.full((2, count), np.nan)
    np.fmin.at(extremes[0], columns, means)
    np.fmax.at(extremes[1], columns, means)
    return extremes
