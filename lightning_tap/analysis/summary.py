"""A run at a glance: a line of facts for each stream."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from lightning_tap.errors import TapError
from lightning_tap.read import html
from lightning_tap.read.part import StoredPart
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records

HEADS = ("stream", "steps", "shape", "dtype", "recorded", "on disk")

_STREAMS_IN_NOTEBOOK = 60
_STATES = {"open": "is being written, or its writer was killed", "failed": "ended in an exception"}


@dataclass(frozen=True)
class StreamSummary:
    """A length of None varies between records. Sizes include records that are not shown."""

    name: str
    recorded_bytes: int
    stored_bytes: int
    steps: int = 0
    first_step: int | None = None
    last_step: int | None = None
    shape: list[int | None] | None = None
    dtype: str = ""
    error: str | None = None


def summarize(reader: RunReader) -> list[StreamSummary]:
    """Describe each stream."""
    return [of(reader, name) for name in reader.streams]


def of(reader: RunReader, name: str) -> StreamSummary:
    """Describe a stream from its metadata. A damaged one has an `error`."""
    sizes = _sizes(reader.parts(name))
    try:
        records = reader.scan(name)
        dtypes = dict.fromkeys(part.info.torch_dtype or "json" for part in records.parts)
        shape = None if "json" in dtypes else _shape(records)
    except TapError as error:
        return StreamSummary(name, *sizes, error=str(error))
    steps = np.unique(records.step_column)
    span = len(steps), int(steps[0]), int(steps[-1])
    return StreamSummary(name, *sizes, *span, shape, ", ".join(dtypes))


def total(reader: RunReader, names: Sequence[str] | None = None) -> str:
    """Say in a line how large a run is, or some of its streams."""
    count = len(reader.streams)
    names = reader.streams if names is None else names
    share = f"{len(names)} of {count}" if len(names) < count else count
    recorded, stored = map(decimal, _sizes([p for name in names for p in reader.parts(name)]))
    return f"{share} streams, {recorded} recorded, {stored} on disk{caveat(reader)}"


def caveat(reader: RunReader) -> str:
    """Return what must go with any description of a run whose values are not exact."""
    return ", an approximate rerun" if (reader.view.rerun_of or {}).get("approximate") else ""


def notes(reader: RunReader) -> list[str]:
    """Say what is out of the ordinary: attempts that didn't end well, and triggers."""
    found = [
        f"Attempt {attempt['attempt']} {_STATES[state]}."
        for attempt in reader.attempts
        for state in sorted(set(attempt["states"]) & _STATES.keys())
    ]
    for stage, steps in reader.partial_steps.items():
        found.append(f"Partial {stage} steps, which an exception ended: {steps}")
    for stage, lagging in reader.view.incomplete_steps.items():
        span = f"{stage} steps {lagging[0]} to {lagging[-1]}".strip().capitalize()
        found.append(f"{span} are on only some ranks: the others lag, or died before a commit.")
    for each in reader.triggers:
        where = f"{each['stage']} step {each['step']}, rank {each['rank']}"
        dump = f"steps {each['first_step']} to {each['last_step']} were written"
        dump = "nothing was written" if each["first_step"] is None else dump
        found.append(f"Trigger at {where} ({each['reason']}): {dump}.")
    return found


def _sizes(parts: Sequence[StoredPart]) -> tuple[int, int]:
    return sum(p.entry.recorded_bytes for p in parts), sum(p.entry.stored_bytes for p in parts)


def _shape(records: Records) -> list[int | None] | None:
    extremes = set()
    for part in records.parts:
        dims = part.records[:, part.records.shape[1] - part.info.folded :]
        for folded in (dims.min(0), dims.max(0)):
            shard = part.info.shard
            extremes.add(shard.global_shape if shard else (*folded.tolist(), *part.row_shape))
    if len({len(shape) for shape in extremes}) > 1:
        return None
    return [axis[0] if len(set(axis)) == 1 else None for axis in zip(*extremes, strict=True)]


def cells(line: StreamSummary) -> list[str]:
    """Format a summary as a row of the table whose columns are `HEADS`."""
    span = f"{line.steps} ({line.first_step}-{line.last_step})"
    steps = span if line.steps > 1 else f"1 ({line.first_step})"
    shape = "" if line.shape is None else str(tuple(line.shape)).replace("None", "*")
    facts = ("unreadable", "", "") if line.error else (steps, shape, line.dtype)
    return [
        *map(html.printable, (line.name, *facts)),
        decimal(line.recorded_bytes),
        decimal(line.stored_bytes),
    ]


def by_kind(reader: RunReader, summaries: list[StreamSummary]) -> dict[str, list[StreamSummary]]:
    """Group streams under a title for each stage and kind. Empty ones are only counted."""
    kinds = defaultdict(list)
    for line in summaries:
        stream = reader.stream_name(line.name)
        kinds[f"{stream.stage}/{stream.kind}" if stream.stage else "saved"].append(line)
    groups = {}
    for kind, lines in kinds.items():
        shown = [line for line in lines if line.recorded_bytes or line.error]
        size = decimal(sum(line.stored_bytes for line in lines))
        title = f"{kind}: {len(lines)} stream{'s' * (len(lines) > 1)}, {size} on disk"
        if empty := len(lines) - len(shown):
            title += f" ({empty} with only empty tensors not listed)"
        groups[title] = shown
    return groups


def show_by_kind(reader: RunReader, summaries: list[StreamSummary]) -> None:
    """Print a table for each stage and kind."""
    for title, lines in by_kind(reader, summaries).items():
        print(f"\n{title}")
        if lines:
            show(lines)


def show(summaries: list[StreamSummary]) -> None:
    """Print the summaries as a table. Into a file or a pipe, names are never folded."""
    left = [Column(title, overflow="fold") for title in HEADS[:4]]
    right = [Column(title, justify="right", no_wrap=True) for title in HEADS[4:]]
    result = Table(*left, *right, box=None, pad_edge=False, header_style="bold")
    for line in summaries:
        result.add_row(*map(Text, cells(line)))
    Console(width=None if sys.stdout.isatty() else 1000).print(result)


def as_html(reader: RunReader) -> str:
    """Show the streams in a notebook, or the first and the last of many."""
    names = reader.streams
    rows = [
        ["…"] * len(HEADS) if index is None else cells(of(reader, names[index]))
        for index in html.both_ends(len(names), _STREAMS_IN_NOTEBOOK)
    ]
    lines = "<br>".join(map(html.text, [f"{reader.path}: {total(reader)}", *notes(reader)]))
    return f"<p>{lines}</p>{html.table(HEADS, rows)}"
