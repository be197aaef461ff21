"""What a dry run has found, as values and as text."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import groupby

from rich.filesize import decimal
from rich.table import Table
from torch import nn

from lightning_tap.capture import schedule
from lightning_tap.capture.dry_run.rehearsal import DryRunSession
from lightning_tap.capture.dry_run.shapes import RecordShape
from lightning_tap.capture.layers import ROOT
from lightning_tap.capture.rules import ResolvedRule
from lightning_tap.config.settings import Window
from lightning_tap.config.values import PROBE
from lightning_tap.format.names import STRUCTURE, StreamName
from lightning_tap.read.plain_text import text_console


@dataclass(frozen=True)
class StreamPreview:
    """What one step would add to a stream.

    Attributes:
        name: The stream's name.
        shape: The shape of its first record.
        dtype: The stored dtype, or None for a value that is stored as JSON.
        records: The number of records in a step.
        bytes: Their size before compression.
        picked: The path that `tensors: first` chose in a nested value, or None if it had no choice.
        left: The other paths in that value, which are not recorded.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str | None
    records: int
    bytes: int
    picked: str | None
    left: tuple[str, ...]


@dataclass(frozen=True)
class RulePreview:
    """What one rule would record.

    Attributes:
        description: The rule's kinds, stages and schedule, in words.
        layers: The names of the layers that it matches.
        streams: The streams that it would write.
    """

    description: str
    layers: tuple[str, ...]
    streams: tuple[StreamPreview, ...]


@dataclass(frozen=True)
class LayerPreview:
    """A layer of the model.

    Attributes:
        name: The name to write in `layers`.
        type: The name of its class.
        parameters: The number of elements in its parameters, including those of its children.
        shape: The shape of its first output, or None if it was not called.
    """

    name: str
    type: str
    parameters: int
    shape: tuple[int, ...] | None


@dataclass(frozen=True, repr=False)
class Preview:
    """What would be recorded. `plan` returns it, and `str()` formats it as tables.

    All sizes are before compression.

    Attributes:
        rules: What each rule would record.
        layers: All layers of the model, if there are no rules. Otherwise it is empty.
        bytes_per_step: The size of a training step at which every rule records.
        steps: The number of training steps that `bytes_for_run` is for.
        bytes_for_run: The size of that many steps, with one optimizer update in each. What a
            flight recorder writes is not included.
        notes: Further findings, such as how much memory a flight recorder needs.
        longest_rerun: With `snapshot_every`, the most steps that a rerun of one step has to train.
    """

    rules: tuple[RulePreview, ...]
    layers: tuple[LayerPreview, ...]
    bytes_per_step: int
    steps: int
    bytes_for_run: int
    notes: tuple[str, ...]
    longest_rerun: int | None = None

    def __repr__(self) -> str:
        return f"<Preview: {len(self.rules)} rules, {decimal(self.bytes_per_step)} a step>"

    def __str__(self) -> str:
        console = text_console(text := StringIO())
        if self.layers:
            console.print("There are no rules yet. These are the names to write in layers:")
            console.print(_layer_table(self.layers))
        for number, rule in enumerate(self.rules, 1):
            console.print(f"Rule {number}: {rule.description}")
            if rule.layers:
                console.print(f"  matches {', '.join(rule.layers)}", soft_wrap=True)
            if rule.streams:
                console.print(_stream_table(rule.streams))
        if self.bytes_per_step:
            console.print(
                f"{decimal(self.bytes_per_step)} in a training step with every rule due, and "
                f"{decimal(self.bytes_for_run)} in {self.steps:,} steps, before compression"
            )
        for note in self.notes:
            console.print(f"Note: {note}")
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def preview(
    dry_run: DryRunSession,
    steps: int,
    host_memory: int,
    memory_for: Callable[[Mapping[Window, int]], int],
    notes: Sequence[str],
) -> Preview:
    """Sum up a dry run. `memory_for` says what windows need, from the bytes of a step in each."""
    if not (rules := dry_run.rule_set.rules):
        return Preview((), _layers(dry_run), 0, steps, 0, tuple(notes))
    sizes: dict[StreamName, int] = {}
    rules_of: dict[StreamName, list[ResolvedRule]] = defaultdict(list)
    held: dict[Window, int] = defaultdict(int)
    for rule, sink in zip(rules, dry_run.sinks, strict=True):
        for name, records in sink.records.items():
            if name.stage in ("train", PROBE):
                sizes[name] = sum(record.size for record in records)
                rules_of[name].append(rule)
    for name, named_by in rules_of.items():
        if window := next((t.settings.window for t in named_by if t.settings.window), None):
            held[window] += sizes[name]
    if held:
        needed = memory_for(held)
        verdict = "that fits" if needed <= host_memory else "raise host_memory to that"
        notes = [*notes, f"the flight recorder needs {needed // 2**20}MiB: {verdict}"]
    if copied := _copied_for_updates(dry_run):
        notes = [
            *notes,
            f"update takes {decimal(copied)} of memory on the weights' device, for a copy of them "
            "during the optimizer's step",
        ]
    times = {key: _times_due(key, steps) for key in set(map(tuple, rules_of.values()))}
    total = sum(  # a probe runs once more after the last step
        size * (times[tuple(rules_of[name])] + (name.stage == PROBE))
        for name, size in sizes.items()
    )
    longest = next((min(r.settings.every, steps) for r in rules if r.is_for_snapshots), None)
    if longest:
        notes = [
            *notes,
            f"a rerun trains at most {longest:,} steps to get any one of them, times the number "
            "of batches that you accumulate",
        ]
    shown = tuple(_rule(dry_run, rule) for rule in rules)
    return Preview(shown, (), sum(sizes.values()), steps, total, tuple(notes), longest)


def _copied_for_updates(dry_run: DryRunSession) -> int:
    """Count the bytes of the parameters that the kind `update` has a record of."""
    streams = [name for sink in dry_run.sinks for name in sink.records if name.kind == "update"]
    names = {stream.name.partition("@")[0] for stream in streams}
    return sum(p.nbytes for name, p in dry_run.rule_set.layers.parameters() if name in names)


def _times_due(rules: Sequence[ResolvedRule], steps: int) -> int:
    """Count the steps, of one epoch, at which any of the rules writes."""
    direct = [rule.settings for rule in rules if not rule.settings.window]
    counts = [schedule.due_counts(each, min(steps, each.first_batches or steps)) for each in direct]
    most = max(map(len, counts), default=0)
    if len(counts) < 2 or most == steps:
        return most
    return sum(1 for _ in groupby(heapq.merge(*counts)))


def _rule(dry_run: DryRunSession, rule: ResolvedRule) -> RulePreview:
    index = dry_run.rule_set.rules.index(rule)
    paths = dry_run.sessions[index].activations.paths

    def stream(name: StreamName, records: list[RecordShape]) -> StreamPreview:
        offered = paths.get((name.kind, name.name.removesuffix(rule.suffix)), ())
        has_choice = len(offered) > 1 and rule.tensors(name.kind) == ("first",)
        choice = (offered[0], offered[1:]) if has_choice else (None, ())
        size = sum(record.size for record in records)
        return StreamPreview(str(name), *records[0][:2], len(records), size, *choice)

    noted = dry_run.sinks[index].records
    when = f"{', '.join(rule.stages)}, {rule.describe()}"
    return RulePreview(
        f"{', '.join(rule.settings.record)}: {when}",
        rule.layer_names,
        tuple(stream(name, records) for name, records in noted.items() if name.kind != STRUCTURE),
    )


def _layers(dry_run: DryRunSession) -> tuple[LayerPreview, ...]:
    outputs = dry_run.sinks[0].records

    def layer(name: str, module: nn.Module) -> LayerPreview:
        count = sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
        records = outputs.get(StreamName("train", "output", name))
        shape = records[0].shape if records else None
        return LayerPreview(name, type(module).__name__, count, shape)

    return tuple(layer(n or ROOT, module) for n, module in dry_run.rule_set.layers.by_name.items())


def _layer_table(layers: Sequence[LayerPreview]) -> Table:
    table = Table("layer", "type", "parameters", "output", box=None, padding=(0, 0, 0, 2))
    table.columns[2].justify = "right"
    for layer in layers:
        shape = "" if layer.shape is None else str(layer.shape)
        table.add_row(layer.name, layer.type, f"{layer.parameters:,}", shape)
    return table


def _stream_table(streams: Sequence[StreamPreview]) -> Table:
    table = Table("stream", "shape", "dtype", "a step", "", box=None, padding=(0, 0, 0, 2))
    table.columns[3].justify = "right"
    for stream in streams:
        remarks = [f"{stream.records} records"] if stream.records > 1 else []
        if stream.left:
            remarks.append(f"picked {stream.picked}, left {', '.join(stream.left)}")
        form = (str(stream.shape), stream.dtype) if stream.dtype else ("", "JSON")
        table.add_row(stream.name, *form, decimal(stream.bytes), "; ".join(remarks))
    return table
