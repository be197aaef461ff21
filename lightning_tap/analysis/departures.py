"""The tensors whose size left its usual range at a step, or shortly before."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from lightning_tap.analysis.measures import Source, moments_of
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader

KINDS = (
    *("input", "output", "input_grad", "output_grad"),
    *("sample_grad_norm", "param_grad", "update", "state_dict"),
)

_HISTORY, LEAST_HISTORY = 20, 3  # These many recorded steps define the usual range.
_LOOK_BACK = 8  # A departure may have begun up to this many recorded steps earlier.
DEVIATIONS = 5
_LEAST_DEVIATION = 0.03  # This is of the logarithm, so it is about 3% of the value.
MAD_TO_DEVIATION = 1.4826


class Departure(NamedTuple):
    """A tensor whose `statistic` has been outside its usual range from `step` on."""

    step: int
    order: int
    rank: int
    stream: str
    statistic: str
    value: float
    usual_low: float
    usual_high: float


class _Point(NamedTuple):
    """A tensor at one step and rank. Of several calls, the largest counts."""

    order: int
    sizes: dict[str, float]


def departures(
    reader: RunReader, step: int, stage: str, advance: Advance
) -> tuple[int, list[Departure]]:
    """Count the tensors that can be judged, and list those that are unusual at the step."""
    by_tensor: dict[tuple[str, str], list[Source]] = defaultdict(list)
    for name in reader.streams:
        source = Source.of(reader, name)
        kind = source.stream.kind
        if source.stream.stage == stage and kind in KINDS and source.reduction != "fingerprint":
            by_tensor[kind, source.name].append(source)
    checked, found = 0, []
    for (kind, name), sources in by_tensor.items():
        histories = {
            rank: points
            for rank, points in _histories(reader, sources, step).items()
            if step in points and len(points) > LEAST_HISTORY
        }
        checked += bool(histories)
        advance(0)
        for rank, points in histories.items():
            if departure := _departure(f"{kind}/{name}", rank, points):
                found.append(departure)
    return checked, sorted(_without_containers(found))


def _without_containers(found: list[Departure]) -> list[Departure]:
    """Leave out a layer that only passes on a tensor of a layer in it, such as its last child."""

    def tensor_of(departure: Departure, layer: str) -> tuple[object, ...]:
        # As text, so that NaN equals NaN.
        return layer, departure.step, departure.rank, repr(departure[4:])

    of_children = set()
    for each in found:
        kind, _, name = each.stream.partition("/")
        words = name.partition("@")[0].split(".")
        parents = [".".join(words[:count]) or "self" for count in range(len(words))]
        if words != ["self"]:
            of_children |= {tensor_of(each, f"{kind}/{parent}") for parent in parents}
    return [e for e in found if tensor_of(e, e.stream.partition("@")[0]) not in of_children]


def _histories(reader: RunReader, sources: list[Source], step: int) -> dict[int, dict[int, _Point]]:
    """By rank and step, a tensor's latest sizes. Whole tensors are read only where need be."""
    histories: dict[int, dict[int, _Point]] = defaultdict(dict)
    for source in sorted(
        sources, key=lambda source: ("stats", "moments", "").index(source.summary)
    ):
        records = reader.scan(str(source.stream))
        if not records.parts[0].info.torch_dtype or records.parts[0].data.dtype.kind not in "fc":
            continue
        steps = np.unique(records.step_column[records.step_column <= step])
        records = records[np.isin(records.step_column, steps[-_HISTORY - _LOOK_BACK - 1 :])]
        keys = records.table[["rank", "step"]].tolist()
        records = records[np.array([at not in histories[rank] for rank, at in keys], bool)]
        moments = moments_of(records)
        peaks = np.maximum(np.abs(moments["min"]), np.abs(moments["max"]))
        for index, (rank, at, order) in enumerate(
            records.table[["rank", "step", "order"]].tolist()
        ):
            if not moments["count"][index]:
                continue
            sizes = {"rms": float(moments["rms"][index]), "largest": float(peaks[index])}
            if not moments["finite"][index]:
                sizes = dict.fromkeys(sizes, math.nan)
            if other := histories[rank].get(at):
                order = other.order
                sizes = {key: float(np.maximum(sizes[key], other.sizes[key])) for key in sizes}
            histories[rank][at] = _Point(order, sizes)
    return histories


def _departure(stream: str, rank: int, points: dict[int, _Point]) -> Departure | None:
    """Find the earliest step from which a statistic stays outside the range of the steps before."""
    steps = sorted(points)
    for start in range(max(LEAST_HISTORY, len(steps) - _LOOK_BACK - 1), len(steps)):
        first = points[steps[start]]
        for statistic, value in first.sizes.items():
            values = [points[step].sizes[statistic] for step in steps]
            usual = [own for own in values[max(0, start - _HISTORY) : start] if math.isfinite(own)]
            if len(usual) < LEAST_HISTORY:  # A mask, for one, is never finite.
                continue
            low, high = _limits(usual)
            if not any(low <= own <= high for own in values[start:]):
                where = (steps[start], first.order, rank, stream)
                return Departure(*where, statistic, value, min(usual), max(usual))
    return None


def _limits(usual: list[float]) -> tuple[float, float]:
    """Return the limits beyond which a size is unusual. Sizes vary by factors, so it uses logs."""
    logs = np.log(np.maximum(usual, 1e-100))
    center = np.median(logs)
    distances = np.abs(logs - center)
    # A few steps say little about their spread, so then the whole of their range counts as one.
    spread = MAD_TO_DEVIATION * np.median(distances) if len(logs) >= 8 else np.ptp(logs)
    margin = min(200, DEVIATIONS * max(spread, _LEAST_DEVIATION))
    return min(*usual, math.exp(center - margin)), max(*usual, math.exp(center + margin))
