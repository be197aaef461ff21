"""Making one plot by its name."""

import sys
from collections.abc import Collection, Iterator

import numpy as np

from lightning_tap.analysis.measures import Source, unit_candidates
from lightning_tap.analysis.report import drawing
from lightning_tap.analysis.report.catalog import (
    ALL_STEPS,
    PLOTS,
    choose,
    formulas_for,
    mean,
    nothing_to_plot,
    plot_named,
    size,
    wanted_for,
)
from lightning_tap.analysis.report.survey import Survey, groups_of, survey, work_of
from lightning_tap.errors import ConfigError, DamageError, warn
from lightning_tap.format.units import unit_axis_of
from lightning_tap.read.html import printable
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.read.reader import RunReader


def cells_of(name: str, found: Survey) -> drawing.Cells | None:
    """Work out what a plot shows, if anything."""
    plot = plot_named(name, found.has_only_scalars)
    grid, bad = found.values[plot.cells], found.bad
    known = ~np.isnan(grid) | (bad & (plot.cells in (mean, size)))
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
    plot = plot_named(name, found.has_only_scalars)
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
    name, stage, streams = choose(reader, groups_of(reader), name, stage, layers)
    steps, wanted = ALL_STEPS if steps is None else steps, wanted_for([name], unit_axis)
    with progress_bar("Reading", work_of(reader, streams, wanted), progress) as advance:
        found = survey(reader, streams, steps, wanted, formulas_for([name]), advance)
    if found.errors:
        raise DamageError(found.errors[0])
    if not (cells := cells_of(name, found)):
        raise nothing_to_plot(name)
    if name == "dead_units" and unit_axis is None:
        _ask_for_unit_axis(reader, [each for each in streams if each.name not in cells.rows])
    (picture,) = draw(reader, name, found, cells)
    title = printable(plot_named(name, found.has_only_scalars).title)
    picture.add_title(f"{title} ({stage})" if stage else title)
    return picture


def _ask_for_unit_axis(reader: RunReader, left_out: list[Source]) -> None:
    names = []
    for source in left_out:
        shape = reader.scan(stream := str(source.stream)).shape(0)
        if len(shape) > 2 and unit_axis_of(shape, unit_candidates(reader, stream)) is None:
            names.append(source.name)
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warn(
            f"dead_units leaves out {names[0]}{more}, since the model doesn't say which axis has "
            "the units: give unit_axis, which is -1 for channels last and 1 for channels first"
        )
