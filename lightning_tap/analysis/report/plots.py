"""Which plots there are, what each shows, and making one by its name."""

import re
import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.report import drawing
from lightning_tap.analysis.report.measures import Wanted
from lightning_tap.analysis.report.survey import STATS, Survey, groups_of, survey, work_of
from lightning_tap.bars import progress_bar
from lightning_tap.config import values
from lightning_tap.config.arguments import checked
from lightning_tap.errors import ConfigError, DamageError, NotRecordedError, nearest
from lightning_tap.format.names import StreamName, glob_regex
from lightning_tap.read.reader import RunReader

ALL_STEPS = range(sys.maxsize)


class Plot(NamedTuple):
    """A plot of the streams of one kind. `cells` makes its values of their sums."""

    kind: str
    title: str
    cells: Callable[[NDArray[Any]], NDArray[np.float64]]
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
        remark="The change up to the next recorded state, divided by the updates in between. "
        "Where states are several updates apart, moves that cancel out don't count.",
    ),
    "param_grad": Plot("param_grad", "Size of the parameters' gradients", _size),
    "state_dict": Plot("state_dict", "Size of the weights", _size),
    "custom": Plot("custom", "Size of the saved tensors", _size),
}


def plots_of(kind: str) -> list[str]:
    """Name the plots of a kind of stream. A `DataSaver`'s have no kind, and count as custom."""
    return [name for name, plot in PLOTS.items() if plot.kind == (kind or "custom")]


def wanted_for(names: Collection[str], unit_axis: int | None) -> Wanted:
    """Say which sums some plots need."""
    axis = checked("unit_axis", unit_axis, values.Whole | None)
    return Wanted("dead_units" in names, "updates" in names, axis)


def cells_of(name: str, found: Survey) -> drawing.Cells | None:
    """Work out what a plot shows, if anything."""
    plot, sums = PLOTS[name], found.sums
    with np.errstate(all="ignore"):
        grid = plot.cells(sums)
    may_be_masked = not found.kind.endswith(("_grad", "loss"))
    bad = sums["nonfinite"] > sums["neginf"] * may_be_masked
    known = ~np.isnan(grid) | (bad & (plot.cells in (_mean, _size)))
    if not known.any():
        return None
    rows, columns = np.flatnonzero(known.any(axis=1)), np.flatnonzero(known.any(axis=0))
    names, shown = [found.rows[row] for row in rows], np.ix_(rows, columns)
    return drawing.Cells(names, found.steps[columns], grid[shown], bad[shown])


def draw(reader: RunReader, name: str, found: Survey, cells: drawing.Cells) -> drawing.Picture:
    """Draw a plot, with the flight recorder's triggers."""
    triggers = sorted({each["step"] for each in reader.triggers if each["stage"] == found.stage})
    if name == "loss":
        return drawing.curves(found, cells, triggers)
    return drawing.heat_map(found, cells, triggers, PLOTS[name].label, PLOTS[name].is_share)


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
    if name not in PLOTS:
        raise ConfigError(f"there is no plot {name!r}: write one of {', '.join(PLOTS)}")
    if steps is not None and not (isinstance(steps, range) and steps.step > 0):
        raise ConfigError(f"steps={steps!r}: give a rising range, as in range(100, 200)")
    kind = PLOTS[name].kind
    groups = {key[0]: group for key, group in groups_of(reader).items() if name in plots_of(key[1])}
    if not groups:
        raise NotRecordedError(f"{reader.path} has no {kind} to plot: add {kind!r} to record")
    if stage is None:
        stage = "train" if "train" in groups else next(iter(groups))
    if stage not in groups:
        raise NotRecordedError(
            f"{reader.path} has no {kind} in {stage!r}: write one of {[*groups]}"
        )

    streams = groups[stage] if layers is None else _matching(groups[stage], layers)
    wanted = wanted_for([name], unit_axis)
    if wanted.units or wanted.updates:  # stats can't tell these, and their steps would add columns
        streams = [stream for stream in streams if not stream.name.endswith(STATS)] or streams
    with progress_bar("Reading", work_of(reader, streams, wanted), progress) as advance:
        found = survey(reader, streams, ALL_STEPS if steps is None else steps, wanted, advance)
    if found.errors:
        raise DamageError(found.errors[0])
    if not (cells := cells_of(name, found)):
        needs = {"dead_units": "whole outputs, with the units' axis", "updates": "two whole states"}
        raise NotRecordedError(
            f"nothing to plot: {name!r} needs {needs.get(name, 'floating tensors')}, at the steps "
            "that were chosen"
        )
    picture = draw(reader, name, found, cells)
    picture.add_title(f"{PLOTS[name].title} ({stage})" if stage else PLOTS[name].title)
    return picture


def _matching(streams: list[StreamName], patterns: str | Collection[str]) -> list[StreamName]:
    names, chosen = {stream: _names_of(stream) for stream in streams}, set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = re.compile(glob_regex(pattern)).fullmatch
        if not (found := {stream for stream in streams if any(map(matches, names[stream]))}):
            near = nearest(pattern, {name for own in names.values() for name in own})
            raise ConfigError(f"layers={pattern!r} matches nothing: the nearest are {near}")
        chosen |= found
    if not chosen:
        raise ConfigError("layers is empty: give a name or a glob, or leave it out")
    return [stream for stream in streams if stream in chosen]


def _names_of(stream: StreamName) -> set[str]:
    """Name a stream as its row does, and by its layer. A parameter is in all the layers above."""
    words = stream.name.partition("@")[0].split(".")
    first = 1 if stream.kind in ("param_grad", "state_dict") else len(words)
    layers = (".".join(words[:count]) for count in range(first, len(words) + 1))
    return {stream.name.removesuffix(STATS), *layers}
