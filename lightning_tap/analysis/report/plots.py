"""Which plots there are, what each shows, and making one by its name."""

import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.measures import Source, Wanted
from lightning_tap.analysis.report import drawing
from lightning_tap.analysis.report.survey import Formula, Group, Survey, groups_of, survey, work_of
from lightning_tap.config import values
from lightning_tap.config.arguments import checked
from lightning_tap.errors import ConfigError, DamageError, NotRecordedError, nearest
from lightning_tap.format.names import glob_regex
from lightning_tap.read.html import printable
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.read.reader import RunReader

ALL_STEPS = range(sys.maxsize)


class Plot(NamedTuple):
    """A plot of the streams of one kind. `cells` computes its values from their sums."""

    kind: str
    title: str
    cells: Formula
    label: str = "root mean square"
    is_share: bool = False
    remark: str = ""


def _mean(sums: NDArray[Any]) -> Any:
    return sums["total"] / (sums["count"] - sums["nonfinite"])


def _size(sums: NDArray[Any]) -> Any:
    return np.sqrt(sums["squares"] / (sums["count"] - sums["nonfinite"]))


PLOTS = {
    "loss": Plot("loss", "Loss", _mean, "loss"),
    "output": Plot("output", "Size of the outputs", _size),
    "input": Plot("input", "Size of the inputs", _size),
    "output_grad": Plot("output_grad", "Size of the outputs' gradients", _size),
    "input_grad": Plot("input_grad", "Size of the inputs' gradients", _size),
    "dead_units": Plot(
        "output",
        "Dead units",
        lambda sums: sums["dead"] / sums["units"],
        "never above zero in a batch",
        is_share=True,
        remark="Next to a ReLU or a GELU, a unit that is never above zero passes little or "
        "nothing on. Units lie along the last axis, or along axis 1 of outputs with four or more.",
    ),
    "zeros": Plot(
        "output",
        "Zeros in the outputs",
        lambda sums: sums["zeros"] / sums["count"],
        "values that are exactly zero",
        is_share=True,
    ),
    "updates": Plot(
        "state_dict",
        "Update-to-weight ratios",
        lambda sums: np.sqrt(sums["moved"] / np.where(sums["base"] > 0, sums["base"], np.nan)),
        "‖change‖ / ‖weights‖, per update",
        remark="Without the kind update, the change is that up to the next recorded state, divided "
        "by the updates in between. Moves that cancel out then don't count.",
    ),
    "update": Plot("update", "Size of the updates", _size),
    "sample_grad_norm": Plot("sample_grad_norm", "Norms of the samples' gradients", _size),
    "param_grad": Plot("param_grad", "Size of the parameters' gradients", _size),
    "state_dict": Plot("state_dict", "Size of the weights", _size),
    "custom": Plot("custom", "Size of the saved tensors", _size),
}


def plots_of(group: Group) -> list[str]:
    """Name the plots of some streams. A `DataSaver`'s have no kind, and count as custom."""
    kind = group.kind or "custom"
    if group.reduction:  # A fingerprint's numbers mean nothing alone.
        is_shown = kind in PLOTS and group.reduction != "fingerprint"
        return [f"{kind}@{group.reduction}"] if is_shown else []
    names = [name for name, plot in PLOTS.items() if plot.kind == kind]
    return [*names, "updates"] if kind == "update" else names


def plot_named(name: str, found: Survey) -> Plot:
    """Return a plot. That of a reduction, such as "output@skew", keeps a scalar's sign."""
    kind, _, reduction = name.partition("@")
    if not reduction:
        return PLOTS[name]
    title = f"{kind}, reduced by {reduction}"
    return (
        Plot(kind, title, _mean, reduction) if found.has_only_scalars else Plot(kind, title, _size)
    )


def wanted_for(names: Collection[str], unit_axis: int | None) -> Wanted:
    """Say which sums some plots need."""
    axis = checked("unit_axis", unit_axis, values.Whole | None)
    return Wanted("dead_units" in names, "updates" in names, axis)


def formulas_for(names: Collection[str]) -> set[Formula]:
    """Say which values some plots need. For a reduction, that shows only once it is read."""
    return {
        each for name in names for each in ([_mean, _size] if "@" in name else [PLOTS[name].cells])
    }


def cells_of(name: str, found: Survey) -> drawing.Cells | None:
    """Work out what a plot shows, if anything."""
    plot = plot_named(name, found)
    grid, bad = found.values[plot.cells], found.bad
    known = ~np.isnan(grid) | (bad & (plot.cells in (_mean, _size)))
    if not known.any():
        return None
    rows, columns = np.flatnonzero(known.any(axis=1)), np.flatnonzero(known.any(axis=0))
    names, shown = [found.rows[row] for row in rows], np.ix_(rows, columns)
    return drawing.Cells(names, found.steps[columns], grid[shown], bad[shown])


def draw(
    reader: RunReader, name: str, found: Survey, cells: drawing.Cells, most_rows: int = sys.maxsize
) -> Iterator[drawing.Picture]:
    """Draw a plot with the flight recorder's triggers, as several pictures if it has many rows."""
    triggers = sorted({each["step"] for each in reader.triggers if each["stage"] == found.stage})
    plot = plot_named(name, found)
    if name == "loss":
        yield drawing.curves(found, cells, triggers)
    else:
        yield from drawing.heat_maps(found, cells, triggers, plot.label, plot.is_share, most_rows)


def plot(
    reader: RunReader,
    name: str,
    stage: str | None,
    layers: str | Collection[str] | None,
    steps: range | None,
    unit_axis: int | None,
    progress: bool,
) -> drawing.Picture:
    """Read what one plot needs, and draw it. See `Run.plot`."""
    if not isinstance(name, str) or name.partition("@")[0] not in PLOTS:
        raise ConfigError(f"there is no plot {name!r}: write one of {', '.join(PLOTS)}")
    if steps is not None and not (isinstance(steps, range) and steps.step > 0):
        raise ConfigError(f"steps={steps!r}: give a rising range, as in range(100, 200)")
    name, stage, streams = _choose(reader, name, stage, layers)
    steps, wanted = ALL_STEPS if steps is None else steps, wanted_for([name], unit_axis)
    with progress_bar("Reading", work_of(reader, streams, wanted), progress) as advance:
        found = survey(reader, streams, steps, wanted, formulas_for([name]), advance)
    if found.errors:
        raise DamageError(found.errors[0])
    if not (cells := cells_of(name, found)):
        needs = {
            "dead_units": "whole outputs, with the units' axis",
            "zeros": "whole outputs or their stats",
            "updates": "two whole states, or record: [update, state_dict]",
        }
        raise NotRecordedError(
            f"nothing to plot: {name!r} needs {needs.get(name, 'floating tensors')}, at the steps "
            "that were chosen"
        )
    (picture,) = draw(reader, name, found, cells)
    title = printable(plot_named(name, found).title)
    picture.add_title(f"{title} ({stage})" if stage else title)
    return picture


def _choose(
    reader: RunReader, name: str, stage: str | None, layers: str | Collection[str] | None
) -> tuple[str, str, list[Source]]:
    """Return a plot's full name, its stage and its streams."""
    kind = PLOTS[name.partition("@")[0]].kind
    groups = {
        group: sources
        for group, sources in groups_of(reader).items()
        if any(name in (own, own.partition("@")[0]) for own in plots_of(group))
    }
    if not groups:
        hint = f"add {kind!r} to record" + (", with that reduction" if "@" in name else "")
        raise NotRecordedError(
            f"{reader.path} has no {name if '@' in name else kind} to plot: {hint}"
        )
    stages = list(dict.fromkeys(group.stage for group in groups))
    if stage is None:
        stage = "train" if "train" in stages else stages[0]
    if stage not in stages:
        raise NotRecordedError(f"{reader.path} has no {kind} in {stage!r}: write one of {stages}")
    sources = [source for group in groups if group.stage == stage for source in groups[group]]
    if layers is not None:
        sources = _matching(sources, layers)
    # The tensors themselves go before reductions, and recorded updates before changes of state.
    first = min(sources, key=lambda source: (source.reduction, source.stream.kind != "update"))
    sources = [
        source
        for source in sources
        if (source.reduction, source.stream.kind) == (first.reduction, first.stream.kind)
    ]
    if name == "dead_units" or (name, first.stream.kind) == ("updates", "state_dict"):
        # Summaries can't tell these, and their steps would add columns.
        sources = [source for source in sources if not source.summary] or sources
    return f"{kind}@{first.reduction}" if first.reduction else name, stage, sources


def _matching(streams: list[Source], patterns: str | Collection[str]) -> list[Source]:
    names, chosen = {stream: _names_of(stream) for stream in streams}, set()
    if isinstance(patterns, str):
        patterns = [patterns]
    for pattern in patterns:
        matches = re.compile(glob_regex(pattern)).fullmatch
        if not (found := {stream for stream in streams if any(map(matches, names[stream]))}):
            near = nearest(pattern, {name for own in names.values() for name in own})
            raise ConfigError(f"layers={pattern!r} matches nothing: the nearest are {near}")
        chosen |= found
    if not chosen:
        raise ConfigError("layers is empty: give a name or a glob, or leave it out")
    return [stream for stream in streams if stream in chosen]


def _names_of(source: Source) -> set[str]:
    """Name a stream as its row does, and by its layer. A parameter is in all the layers above."""
    words = source.name.partition("@")[0].split(".")
    first = 1 if source.stream.kind in ("param_grad", "state_dict", "update") else len(words)
    layers = (".".join(words[:count]) for count in range(first, len(words) + 1))
    return {source.name, *layers}
