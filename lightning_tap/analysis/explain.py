"""What was unusual at a step: the layers that left their usual range, and the samples behind it."""

import io
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from lightning_tap.analysis.measures import Source, moments_of
from lightning_tap.analysis.samples import NORMS_RULE, Sample, samples
from lightning_tap.errors import NotRecordedError, escape_controls
from lightning_tap.read.html import printable
from lightning_tap.read.reader import RunReader
from lightning_tap.read.sample_ids import SampleIds
from lightning_tap.read.stream import no_such_step

_KINDS = (
    *("input", "output", "input_grad", "output_grad"),
    *("sample_grad_norm", "param_grad", "update", "state_dict"),
)
_LAYERS_RULE = '{layers: "**", record: [output, output_grad], reduce: moments}'

_HISTORY, _LEAST_HISTORY = 20, 3  # These many recorded steps define the usual range.
_LOOK_BACK = 8  # A departure may have begun up to this many recorded steps earlier.
_DEVIATIONS = 5
_LEAST_DEVIATION = 0.03  # This is of the logarithm, so it is about 3% of the value.
_MAD_TO_DEVIATION = 1.4826
_SHOWN = 10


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


class Section(NamedTuple):
    """A sentence, and the table that it introduces, if any."""

    text: str
    heads: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()


@dataclass
class Explanation:
    """What a run says about one step. `missing` tells the user what to record for more."""

    stage: str
    step: int
    reasons: list[str]
    layers_checked: int
    layers: list[Departure]
    samples: list[Sample]
    missing: list[str]

    @property
    def title(self) -> str:
        """The step, and why it is of interest."""
        title = f"Step {self.step} of {self.stage}"
        return f"{title}: {', '.join(self.reasons)}" if self.reasons else title

    def sections(self) -> Iterator[Section]:
        """Lay out the findings, for a terminal or a page."""
        if self.samples:
            yield self._sample_section()
        if self.layers:
            yield self._layer_section()
        elif self.layers_checked:
            yield Section(f"None of {self.layers_checked} streams left its usual range.")
        yield from map(Section, self.missing)

    def __str__(self) -> str:
        output = io.StringIO()
        console = Console(
            file=output, force_jupyter=False, width=1000, markup=False, highlight=False, emoji=False
        )
        console.print(printable(self.title))
        for section in self.sections():
            console.print(f"\n{section.text}")
            if section.rows:
                table = Table(*section.heads, box=None)
                for row in section.rows:
                    table.add_row(*(printable(str(cell)) for cell in row))
                console.print(table)
        lines = escape_controls(output.getvalue()).splitlines()
        return "\n".join(line.rstrip() for line in lines)

    def as_json(self) -> dict[str, Any]:
        """Return all findings as plain values. JSON has no NaN or infinity, so those are text."""

        def plain(row: Departure | Sample) -> dict[str, Any]:
            return {
                key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in row._asdict().items()
            }

        tables = {"layers": [*map(plain, self.layers)], "samples": [*map(plain, self.samples)]}
        return vars(self) | tables

    def _sample_section(self) -> Section:
        norms = [sample.grad_norm for sample in self.samples if math.isfinite(sample.grad_norm)]
        median = statistics.median(norms) if norms else 0
        rows = [
            (
                ("?" if sample.id is None else str(sample.id))
                + (" (repeated)" if sample.repeated else ""),
                sample.rank,
                sample.position,
                f"{sample.grad_norm:.3g}",
                f"{sample.grad_norm / median:.1f}" if median else "",
                sample.layer or "",
            )
            for sample in self.samples[:_SHOWN]
        ]
        heads = ("id", "rank", "position", "grad norm", "times the median", "largest in")
        return Section(
            f"The samples with the largest gradients, of {len(self.samples)}:", heads, rows
        )

    def _layer_section(self) -> Section:
        rows = [
            (
                layer.stream,
                layer.step,
                layer.rank,
                f"{layer.statistic} {layer.value:.3g}",
                f"{layer.usual_low:.3g} to {layer.usual_high:.3g}",
            )
            for layer in self.layers[:_SHOWN]
        ]
        count = len({layer.stream for layer in self.layers})
        text = (
            f"{count} of {self.layers_checked} streams left their usual range. "
            "The first, in the order of execution:"
        )
        return Section(text, ("stream", "from step", "rank", "value", "usual"), rows)


def explain_triggers(reader: RunReader, most: int | None = None) -> list[Explanation]:
    """Explain each step at which the flight recorder was triggered, or the first `most` of them."""
    steps = dict.fromkeys((trigger["stage"], trigger["step"]) for trigger in reader.triggers)
    return [_explain(reader, step, stage) for stage, step in list(steps)[:most]]


def explain(reader: RunReader, step: int, stage: str = "train") -> Explanation:
    """Explain any step.

    Raises:
        NotRecordedError: Nothing at all is known of the step.
    """
    found = _explain(reader, step, stage)
    if not (found.reasons or found.layers_checked or found.samples):
        names = [name for name in reader.streams if reader.stream_name(name).stage == stage]
        steps = {own for name in names for own in np.unique(reader.scan(name).step_column).tolist()}
        if step not in steps:
            raise no_such_step(stage, step, sorted(steps), reader.withheld_steps(stage))
    return found


def _explain(reader: RunReader, step: int, stage: str) -> Explanation:
    triggers = [t for t in reader.triggers if (t["stage"], t["step"]) == (stage, step)]
    reasons = list(dict.fromkeys(trigger["reason"] for trigger in triggers))
    checked, layers = _departures(reader, step, stage)
    try:
        ranked = [sample for sample in samples(reader, step, stage) if sample.backward is not None]
    except NotRecordedError:
        ranked = []
    missing = []
    if not checked:
        missing.append(
            f"No layer is recorded at this step and at {_LEAST_HISTORY} before it. To see which "
            f"layers left their usual range, add the rule {_LAYERS_RULE}"
        )
    if stage == "train" and not ranked:
        missing.append(f"To see the samples with the largest gradients, add the rule {NORMS_RULE}")
    if stage == "train" and not SampleIds.of(reader.records, stage):
        missing.append(
            "To see the samples by id, have the dataset return one, and name its path in the "
            "batch, as in sample_id: idx"
        )
    return Explanation(stage, step, reasons, checked, layers, ranked, missing)


class _Point(NamedTuple):
    """A tensor at one step and rank. Of several calls, the largest counts."""

    order: int
    sizes: dict[str, float]


def _departures(reader: RunReader, step: int, stage: str) -> tuple[int, list[Departure]]:
    """Count the tensors that can be judged, and list those that are unusual at the step."""
    by_tensor: dict[tuple[str, str], list[Source]] = defaultdict(list)
    for name in reader.streams:
        source = Source.of(reader, name)
        kind = source.stream.kind
        if source.stream.stage == stage and kind in _KINDS and source.reduction != "fingerprint":
            by_tensor[kind, source.name].append(source)
    checked, found = 0, []
    for (kind, name), sources in by_tensor.items():
        histories = {
            rank: points
            for rank, points in _histories(reader, sources, step).items()
            if step in points and len(points) > _LEAST_HISTORY
        }
        checked += bool(histories)
        for rank, points in histories.items():
            if departure := _departure(f"{kind}/{name}", rank, points):
                found.append(departure)
    return checked, sorted(found)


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
    for start in range(max(_LEAST_HISTORY, len(steps) - _LOOK_BACK - 1), len(steps)):
        first = points[steps[start]]
        for statistic, value in first.sizes.items():
            values = [points[step].sizes[statistic] for step in steps]
            usual = [own for own in values[max(0, start - _HISTORY) : start] if math.isfinite(own)]
            if len(usual) < _LEAST_HISTORY:  # A mask, for one, is never finite.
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
    spread = _MAD_TO_DEVIATION * np.median(distances) if len(logs) >= 8 else np.ptp(logs)
    margin = min(200, _DEVIATIONS * max(spread, _LEAST_DEVIATION))
    return min(*usual, math.exp(center - margin)), max(*usual, math.exp(center + margin))
