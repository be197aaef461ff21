"""Curves and heat maps, without pyplot: it would choose a backend and keep every figure alive.

Positions are computed in inches. A layout engine would take minutes over thousands of names.
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogFormatter, LogLocator, MaxNLocator
from numpy.typing import NDArray

from lightning_tap.analysis.report.scales import GRAY, INK, RED, ZERO, Scale, curve_scale, scale_of
from lightning_tap.analysis.report.survey import Survey
from lightning_tap.read.html import printable

_FRAME = "#b8bdc6"
_POINTS = 8
_LETTER = 0.602 * _POINTS / 72  # in a monospaced font
_WIDTH, _LEAST_LEFT, _RIGHT, _BOTTOM, _ROW = 7.2, 2.2, 0.3, 0.45, 0.17
_DOTTED: Any = {"color": INK, "linestyle": ":", "linewidth": 1}
_CROSS: Any = {"color": RED, "linestyle": "", "marker": "x", "markersize": 4}
_SVG_METADATA = ("Creator", "Date", "Format", "Type")
_TALL = 25  # rows from which on the steps are shown at the top too


class Cells(NamedTuple):
    """A value for each row and column, NaN where there is none, and where values are not finite."""

    rows: list[str]
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    bad: NDArray[np.bool_]


class Picture(Figure):
    """A figure that shows in a notebook, whether or not pyplot was ever imported."""

    def add_title(self, title: str) -> None:
        """Put a title at the top left."""
        width, height = self.get_size_inches()
        self.text(
            0.1 / width,
            1 - 0.1 / height,
            title,
            va="top",
            weight="bold",
            color=INK,
            parse_math=False,
        )

    def svg(self) -> str:
        """Return an element for an HTML page, in which text stays text."""
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.image_inline": True}):
            text = self._rendered("svg", metadata=dict.fromkeys(_SVG_METADATA)).decode()
        return text[text.index("<svg") :]

    def _repr_png_(self) -> bytes:
        return self._rendered("png", dpi=100)

    def _rendered(self, file_format: str, **options: Any) -> bytes:
        file = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser has more fonts
            self.savefig(file, format=file_format, **options)
        return file.getvalue()


def curves(found: Survey, cells: Cells, triggers: Sequence[int]) -> Picture:
    """Draw each row's mean over the steps, in a band from its lowest to its highest."""
    picture, axes = _frame(_LEAST_LEFT, 1.6, 0.3)
    for row, values in zip(cells.rows, cells.values, strict=True):
        dots = "." if len(values) < 30 else ""
        (line,) = axes.plot(cells.steps, values, marker=dots, linewidth=1.2)
        band = found.extremes[row][:, np.isin(found.steps, cells.steps)]
        axes.fill_between(cells.steps, *band, color=line.get_color(), alpha=0.25, linewidth=0)
    if len(cells.rows) > 1:
        legend = axes.legend(axes.lines, map(printable, cells.rows), fontsize=_POINTS)
        for text in legend.get_texts():
            text.set_parse_math(False)
    is_log, limits = curve_scale(cells.values)
    if is_log:
        axes.set_yscale("log")
        if limits:
            axes.set_ylim(limits)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    if len(bad := cells.steps[cells.bad.any(axis=0)]):
        axes.plot(bad, np.full(len(bad), 0.97), transform=axes.get_xaxis_transform(), **_CROSS)
    axes.set_xlim(found.steps[0] - 0.5, found.last_step + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    axes.grid(color=GRAY)
    _finish(axes, found, marked := [s for s in triggers if found.steps[0] <= s <= found.last_step])
    keys = []
    if len(bad):
        keys.append(Line2D([], [], label="NaN or infinity", **_CROSS))
    if marked:
        keys.append(Line2D([], [], label="trigger", **_DOTTED))
    _add_keys(axes, keys, 0.12)
    return picture


def heat_maps(
    found: Survey, cells: Cells, triggers: Sequence[int], label: str, is_share: bool, most_rows: int
) -> Iterator[Picture]:
    """Draw a line of cells for each row, in pictures of `most_rows` that share one scale."""
    scale = scale_of(cells.values, is_share)
    names = list(map(printable, cells.rows))
    left = max(_LEAST_LEFT, _LETTER * max(map(len, names)) + 0.25)
    for first in range(0, len(names), most_rows):
        rows = slice(first, first + most_rows)
        some = Cells(names[rows], cells.steps, cells.values[rows], cells.bad[rows])
        yield _heat_map(found, some, triggers, label, is_share, scale, left)


def _heat_map(
    found: Survey,
    cells: Cells,
    triggers: Sequence[int],
    label: str,
    is_share: bool,
    scale: Scale,
    left: float,
) -> Picture:
    """Draw one picture: grey where nothing is known, red where values are not finite."""
    names, steps, values = cells.rows, cells.steps, scale.fit(cells.values)
    norm = (LogNorm if scale.limits else Normalize)(scale.low, scale.high)
    is_tall = len(names) >= _TALL
    picture, axes = _frame(left, _ROW * max(len(names), 2), 0.95 if is_tall else 0.75)
    colors = matplotlib.colormaps["PuOr_r" if scale.is_signed else "viridis_r"]
    options: dict[str, Any] = {"aspect": "auto", "interpolation": "none"}
    axes.imshow(values, colors.with_extremes(bad=GRAY, under=ZERO), norm, **options)
    keys = []
    if (np.isnan(values) & ~cells.bad).any():
        keys.append((GRAY, "no value"))
    if scale.limits and (cells.values == 0).any():
        keys.append((ZERO, "all zero"))
    if cells.bad.any():
        axes.imshow(np.ma.masked_equal(cells.bad, False), ListedColormap([RED]), **options)
        keys.append((RED, "NaN or infinity"))

    axes.set_yticks([])
    beside: Any = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
    for row, name in enumerate(names):  # ticks would take ten times as long
        axes.text(-0.008, row, name, family="monospace", size=_POINTS, parse_math=False, **beside)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(lambda x, _: str(steps[int(x)]) if 0 <= x < len(steps) else "")
    axes.tick_params(top=is_tall, labeltop=is_tall)
    marked = [step for step in triggers if steps[0] <= step <= found.last_step]
    _finish(axes, found, (steps.searchsorted(marked, "right") - 1).tolist())

    width, height = picture.get_size_inches()
    y = 1 - 0.4 / height
    bar = picture.add_axes(((left + _WIDTH - 2.8) / width, y, 2.8 / width, 0.09 / height))
    picture.colorbar(
        ScalarMappable(norm, colors), bar, orientation="horizontal", extend=scale.passed
    )
    if is_share:
        bar.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    elif not scale.is_signed:
        bar.xaxis.set_major_locator(LogLocator(numticks=6))
        bar.xaxis.set_major_formatter(_Plain())
        bar.xaxis.set_minor_formatter(_Plain(minor_thresholds=(1, 0.3)))
    bar.tick_params(which="both", labelsize=_POINTS - 1, length=2, pad=1)
    bar.set_title(printable(label), size=_POINTS, pad=3, parse_math=False)
    patches: list[Artist] = [
        Patch(facecolor=color, edgecolor=_FRAME, label=text) for color, text in keys
    ]
    if marked:
        patches.append(Line2D([], [], label="trigger", **_DOTTED))
    _add_keys(axes, patches, 0.36)
    return picture


class _Plain(LogFormatter):
    """Labels the same ticks of a log scale, but as 0.002 rather than 2e-03."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.3g}" if super().__call__(x, pos) else ""


def _frame(left: float, tall: float, top: float) -> tuple[Picture, Axes]:
    width, height = left + _WIDTH + _RIGHT, top + tall + _BOTTOM
    picture = Picture((width, height))
    axes = picture.add_axes((left / width, _BOTTOM / height, _WIDTH / width, tall / height))
    return picture, axes


def _finish(axes: Axes, found: Survey, triggers: Sequence[int]) -> None:
    label = "step"
    if found.steps_a_column > 1:
        label += f" ({found.steps_a_column} recorded steps at a time)"
    axes.set_xlabel(label, size=_POINTS, labelpad=2)
    axes.tick_params(labelsize=_POINTS, length=2)
    axes.spines[:].set_color(_FRAME)
    for x in triggers:
        axes.axvline(x, gapcolor="white", **_DOTTED)


def _add_keys(axes: Axes, keys: Sequence[Artist], from_top: float) -> None:
    if keys and isinstance(figure := axes.figure, Figure):
        anchor = axes.get_position().x0, 1 - from_top / figure.get_figheight()
        style: Any = {"fontsize": _POINTS, "frameon": False, "columnspacing": 1, "handlelength": 1}
        figure.legend(handles=keys, loc="center left", bbox_to_anchor=anchor, ncols=4, **style)
