"""The errors by stream and step: as they are, and against what rounding explains."""

from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from lightning_tap.analysis.report.drawing import Picture
from lightning_tap.comparison.context import MARGIN
from lightning_tap.comparison.database import ErrorTable
from lightning_tap.read.html import printable

_MOST_COLUMNS = 300
_MOST_LABELS = 80
_POINTS = 8
_LETTER_INCHES = 0.602 * _POINTS / 72  # in a monospaced font
_ROW_INCHES, _PANEL_INCHES, _GAP_INCHES, _TOP_INCHES, _BOTTOM_INCHES = 0.15, 3.5, 0.3, 1.15, 0.45
_MISSING, _EQUAL, _MARK = "#c9cdd4", "white", "#d7263d"
_CIRCLE: dict[str, Any] = {"marker": "o", "linestyle": "", "markerfacecolor": "none"}
_DASHED: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
# Blue up to the margin, which is in the middle of the scale, and orange beyond it.
_MULTIPLES = LinearSegmentedColormap.from_list(
    "multiples", [(0, "#e8f0f8"), (0.5, "#6b9fd0"), (0.5, "#fdae61"), (1, "#7f2704")]
)


@dataclass(frozen=True)
class ErrorGrid:
    """A stage's largest errors, for each stream and each column of steps. NaN means no record."""

    streams: list[str]
    steps: NDArray[np.int64]
    """The first step of each column."""
    errors: NDArray[np.float64]
    multiples: NDArray[np.float64]
    """The errors divided by the expected ones."""

    @classmethod
    def of(cls, table: ErrorTable, stage: str) -> "ErrorGrid":
        """Pool a stage's errors."""
        rows = {stream: row for row, stream in enumerate(table.streams(stage))}
        columns: dict[int, int] = {}
        cells = np.full((2, len(rows), _MOST_COLUMNS), np.nan)
        for step, stream, error, multiple in table.largest(stage, _MOST_COLUMNS):
            cells[:, rows[stream], columns.setdefault(step, len(columns))] = error, multiple
        return cls(list(rows), np.array(list(columns)), *cells[:, :, : len(columns)])

    def select(self, streams: list[str]) -> "ErrorGrid":
        """Keep some of the streams."""
        rows = np.isin(self.streams, streams)
        names = [name for name, is_kept in zip(self.streams, rows, strict=True) if is_kept]
        return ErrorGrid(names, self.steps, self.errors[rows], self.multiples[rows])

    def column(self, step: int) -> int:
        """Return the column that holds a step."""
        return int(self.steps.searchsorted(step, "right")) - 1


def draw(grid: ErrorGrid, first: tuple[str, int] | None, horizon: int | None) -> Picture:
    """Draw both panels. `first` is the stream and step to mark, and `horizon` a step."""
    marked = grid.streams.index(first[0]) if first and first[0] in grid.streams else None
    labels = _labels(grid.streams, marked)
    left = max(1.5, _LETTER_INCHES * max(map(len, labels.values())) + 0.25)
    tall = _ROW_INCHES * min(max(len(grid.streams), 2), _MOST_LABELS)
    width, height = left + 2 * (_PANEL_INCHES + _GAP_INCHES), _TOP_INCHES + tall + _BOTTOM_INCHES
    picture = Picture((width, height))

    def add_axes(x: float, y: float, high: float) -> Axes:
        return picture.add_axes((x / width, y / height, _PANEL_INCHES / width, high / height))

    shown = grid.errors[(grid.errors > 0) & np.isfinite(grid.errors)]
    low = min(1e-2, max(shown.min(initial=1.0), shown.max(initial=0.0) / 1e9))
    panels = (
        ("relative error", grid.errors, matplotlib.colormaps["viridis_r"], LogNorm(low, 1)),
        ("error / expected error", grid.multiples, _MULTIPLES, LogNorm(MARGIN / 100, MARGIN * 100)),
    )
    for number, (title, values, colors, norm) in enumerate(panels):
        x = left + number * (_PANEL_INCHES + _GAP_INCHES)
        axes = add_axes(x, _BOTTOM_INCHES, tall)
        lowest, highest = float(norm.vmin or 0), float(norm.vmax or 0)
        drawn = np.where(values == 0, lowest / 2, values.clip(lowest, highest))
        colors = colors.with_extremes(bad=_MISSING, under=_EQUAL)
        image = axes.imshow(drawn, colors, norm, aspect="auto", interpolation="none")
        bar = add_axes(x, _BOTTOM_INCHES + tall + 0.3, 0.09)
        picture.colorbar(image, bar, orientation="horizontal")
        bar.set_title(title, size=_POINTS, pad=3)
        bar.tick_params(which="both", labelsize=_POINTS - 1, length=2, pad=1)
        bar.minorticks_off()
        _add_steps(axes, grid.steps)
        if first and marked is not None:
            for color, line in (("white", 4), (_MARK, 2)):
                style = {"color": color, "markeredgewidth": line, "markersize": 13, **_CIRCLE}
                axes.plot(grid.column(first[1]), marked, clip_on=False, **style)
        if horizon is not None:
            axes.axvline(grid.column(horizon) - 0.5, gapcolor="white", **_DASHED)
        if not number:
            _add_labels(axes, labels, marked)

    keys: list[Any] = [Patch(facecolor=_EQUAL, edgecolor=_MISSING, label="equal")]
    if np.isnan(grid.errors).any():
        keys.append(Patch(color=_MISSING, label="not compared"))
    if marked is not None:
        keys.append(Line2D([], [], color=_MARK, label="first divergence", **_CIRCLE))
    if horizon is not None:
        keys.append(Line2D([], [], label="no longer comparable", **_DASHED))
    anchor = left / width, 1 - 0.42 / height
    style = {"fontsize": _POINTS, "frameon": False, "ncols": 4, "borderaxespad": 0}
    picture.legend(handles=keys, loc="center left", bbox_to_anchor=anchor, **style)
    return picture


def _labels(streams: list[str], marked: int | None) -> dict[int, str]:
    """Choose the rows to name: all that there is room for, and always the marked one."""
    every = -(-len(streams) // _MOST_LABELS)
    rows = range((marked or 0) % every, len(streams), every)
    return {row: printable(streams[row].split("/", 1)[-1]) for row in rows}


def _add_labels(axes: Axes, labels: dict[int, str], marked: int | None) -> None:
    style: dict[str, Any] = {"family": "monospace", "size": _POINTS, "parse_math": False}
    style |= {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
    for row, label in labels.items():
        emphasis: dict[str, Any] = {"color": _MARK, "weight": "bold"} if row == marked else {}
        axes.text(-0.02, row, label, **style, **emphasis)


def _add_steps(axes: Axes, steps: NDArray[np.int64]) -> None:
    axes.set_yticks([])
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(lambda x, _: str(steps[int(x)]) if 0 <= x < len(steps) else "")
    axes.set_xlabel("step", size=_POINTS, labelpad=2)
    axes.tick_params(labelsize=_POINTS, length=2)
    axes.spines[:].set_color(_MISSING)
