"""What was unusual at a step: the layers that left their usual range, and the samples behind it."""

import io
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from rich.table import Table

from lightning_tap.analysis import standouts
from lightning_tap.analysis.departures import DEVIATIONS, LEAST_HISTORY, Departure, departures
from lightning_tap.analysis.samples import NORMS_RULE, SAMPLE_LOSS, Sample, nan_as_largest, samples
from lightning_tap.config.settings import ACTIVATION_KINDS
from lightning_tap.errors import NotRecordedError, escape_controls
from lightning_tap.read.html import printable
from lightning_tap.read.plain_text import text_console
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader
from lightning_tap.read.stream import no_such_step

_LAYERS_RULE = '{layers: "**", record: [output, output_grad], reduce: moments}'

_SHOWN = 10
_MOST_SPIKES, _MOST_WITHOUT_A_SPIKE = 5, 3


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
        return f"{title}: {'; '.join(self.reasons)}" if self.reasons else title

    def sections(self) -> Iterator[Section]:
        """Lay out the findings, for a terminal or a page."""
        if self.samples:
            yield self._sample_section()
            if SAMPLE_LOSS not in self.samples[0].saved:
                yield Section(
                    "In text, these norms mostly follow a sample's length. To rank the samples by "
                    f"their own loss, give it to save({SAMPLE_LOSS!r}, losses)."
                )
        if self.layers:
            yield self._layer_section()
        elif self.layers_checked:
            yield Section(f"None of {self.layers_checked} streams left its usual range.")
        yield from map(Section, self.missing)

    def __str__(self) -> str:
        console = text_console(output := io.StringIO())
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

        def plain(row: dict[str, Any]) -> dict[str, Any]:
            return {
                key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in row.items()
            }

        return vars(self) | {
            "layers": [plain(layer._asdict()) for layer in self.layers],
            "samples": [plain(sample.columns()) for sample in self.samples],
        }

    def _sample_section(self) -> Section:
        has_loss = SAMPLE_LOSS in self.samples[0].saved
        values = [s.saved[SAMPLE_LOSS] if has_loss else s.grad_norm for s in self.samples]
        median = statistics.median([*filter(math.isfinite, values)] or [0])
        rows = [
            {
                "id": ("?" if sample.id is None else str(sample.id))
                + (" (repeated)" if sample.repeated else ""),
                "rank": sample.rank,
                "position": sample.position,
                "loss" if has_loss else "grad norm": f"{value:.3g}",
                "times the median": f"{value / median:.1f}" if median else "",
                "grad norm": "" if sample.backward is None else f"{sample.grad_norm:.3g}",
                "largest in": sample.layer or "",
            }
            for sample, value in zip(self.samples[:_SHOWN], values, strict=False)
        ]
        heads = [head for head in rows[0] if any(row[head] != "" for row in rows)]
        what = "losses" if has_loss else "gradients"
        text = f"The samples with the largest {what}, of {len(self.samples)}:"
        return Section(text, heads, [[row[head] for head in heads] for row in rows])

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


class Findings(NamedTuple):
    """The explanations of a run's notable steps, and what else to say about the search for them."""

    steps: list[Explanation]
    notes: list[str]


def explain_run(reader: RunReader, stage: str = "train") -> Findings:
    """Explain each trigger, and the steps of a stage that stand out most in the stored losses."""
    explained, notes = explain_triggers(reader), []
    found = list(standouts.in_sample_losses(reader, stage))
    if not explained:  # otherwise the flight recorder has searched the loss already
        found += standouts.in_loss(reader, stage)
    found.sort(key=lambda each: -each.deviations)
    chosen = [each for each in found if each.is_spike]
    if not (explained or chosen):
        chosen = [each for each in found if each.deviations > 0][:_MOST_WITHOUT_A_SPIKE]
        notes.append(_no_spike(reader, stage, bool(chosen)))
    reasons = defaultdict(list)
    for each in chosen:
        reasons[each.step].append(each.reason)
    for known in explained:
        known.reasons += reasons.pop(known.step, []) if known.stage == stage else []
    steps = list(reasons)
    for step in steps[:_MOST_SPIKES]:
        explained.append(replace(_explain(reader, step, stage), reasons=reasons[step]))
    if rest := steps[_MOST_SPIKES:]:
        notes.append(
            f"The {_MOST_SPIKES} largest of {len(steps)} spikes are explained. The next are at the "
            f"steps {rest[:_SHOWN]}: choose one with --step N."
        )
    return Findings(explained, notes)


def explain_triggers(reader: RunReader, most: int | None = None) -> list[Explanation]:
    """Explain each step at which the flight recorder was triggered, or the first `most` of them."""
    steps = dict.fromkeys((trigger["stage"], trigger["step"]) for trigger in reader.triggers)
    return [_explain(reader, step, stage) for stage, step in list(steps)[:most]]


def explain(
    reader: RunReader, step: int, stage: str = "train", advance: Advance = lambda _: None
) -> Explanation:
    """Explain any step. `advance` is called after each layer, and may raise to end the work.

    Raises:
        NotRecordedError: Nothing at all is known of the step.
    """
    found = _explain(reader, step, stage, advance)
    if not (found.reasons or found.layers_checked or found.samples):
        names = [name for name in reader.streams if reader.stream_name(name).stage == stage]
        steps = {own for name in names for own in np.unique(reader.scan(name).step_column).tolist()}
        if step not in steps:
            raise no_such_step(stage, step, sorted(steps), reader.withheld_steps(stage))
    return found


def _explain(
    reader: RunReader, step: int, stage: str, advance: Advance = lambda _: None
) -> Explanation:
    triggers = [t for t in reader.triggers if (t["stage"], t["step"]) == (stage, step)]
    reasons = list(dict.fromkeys(trigger["reason"] for trigger in triggers))
    checked, layers = departures(reader, step, stage, advance)
    try:
        ranked = _ranked(samples(reader, step, stage))
    except NotRecordedError:
        ranked = []
    missing = []
    if not checked:
        missing.append(f"No layer is recorded at this step and at {LEAST_HISTORY} before it.")
        if not _has_rule(reader, stage, ACTIVATION_KINDS):
            missing[-1] += f" To see which left their usual range, add the rule {_LAYERS_RULE}"
    if stage == "train" and not ranked:
        missing.append("No sample has a loss or a gradient norm at this step.")
        if not _has_rule(reader, stage, ["sample_grad_norm"]):
            missing[-1] += f" To see the largest gradients, add the rule {NORMS_RULE}"
    if stage == "train" and not any(a["settings"].get("sample_id") for a in reader.attempts):
        missing.append(
            "To see the samples by id, have the dataset return one, and name its path in the "
            "batch, as in sample_id: idx"
        )
    return Explanation(stage, step, reasons, checked, layers, ranked, missing)


def _ranked(found: list[Sample]) -> list[Sample]:
    """Rank samples by their own loss, or else by their gradients, which mostly follow length."""
    if with_loss := [sample for sample in found if SAMPLE_LOSS in sample.saved]:
        return sorted(with_loss, key=lambda sample: -nan_as_largest(sample.saved[SAMPLE_LOSS]))
    return [sample for sample in found if sample.backward is not None]


def _no_spike(reader: RunReader, stage: str, has_candidates: bool) -> str:
    if has_candidates:
        return (
            f"{reader.path} has no trigger, and no loss is {DEVIATIONS} deviations above what was "
            "expected. The steps above come closest, and may be ordinary noise."
        )
    note = f"{reader.path} has no trigger. Choose a step with --step N."
    if f"{stage}/loss/loss" in reader or _has_rule(reader, stage, ["loss"]):
        return f"{note} Its {stage} loss has no spike, or too few steps to tell."
    return f"{note} To have the loss searched for spikes, add the rule {{record: loss}}"


def _has_rule(reader: RunReader, stage: str, kinds: Collection[str]) -> bool:
    """Say whether any attempt had a rule for one of these kinds, whether or not it was due."""
    return any(
        set(kinds).intersection(rule["record"])
        and stage in (rule["stages"] or [stage])
        and rule["reduce"] != "fingerprint"
        for attempt in reader.attempts
        for rule in attempt["settings"].get("rules", ())
    )
