"""Curves and heat maps, without pyplot: it would choose a backend and keep every figure alive.

Positions are computed in inches. A layout engine would take minutes over thousands of names.
"""

import copy
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogFormatter, LogLocator, MaxNLocator
from numpy.typing import NDArray

from lightning_tap.analysis.report.survey import Survey
from lightning_tap.read.html import printable

_RED, _GREY, _INK = "#d7263d", "#eceef1", "#30343b"
_POINTS = 8
_LETTER = 0.602 * _POINTS / 72  # in a monospaced font
_WIDTH, _LEAST_LEFT, _RIGHT, _BOTTOM, _ROW = 7.2, 2.2, 0.3, 0.45, 0.17
_REACH = 30  # how many times the usual value a scale goes to
_DOTTED: Any = {"color": _INK, "linestyle": ":", "linewidth": 1}
_CROSS: Any = {"color": _RED, "linestyle": "", "marker": "x", "markersize": 4}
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
            color=_INK,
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
    finite = cells.values[np.isfinite(cells.values)]
    if len(finite) and finite.min() > 0 and finite.max() > 30 * finite.min():
        axes.set_yscale("log")
        if finite.max() > (top := _REACH**2 * max(np.median(finite), finite[0])):
            axes.set_ylim(finite.min() / 2, top)  # a blow-up leaves the picture
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    if len(bad := cells.steps[cells.bad.any(axis=0)]):
        axes.plot(bad, np.full(len(bad), 0.97), transform=axes.get_xaxis_transform(), **_CROSS)
    axes.set_xlim(found.steps[0] - 0.5, found.last_step + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    axes.grid(color=_GREY)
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
    scale = _scale(cells.values, is_share)
    names = list(map(printable, cells.rows))
    left = max(_LEAST_LEFT, _LETTER * max(map(len, names)) + 0.25)
    for first in range(0, len(names), most_rows):
        rows = slice(first, first + most_rows)
        some = Cells(names[rows], cells.steps, cells.values[rows], cells.bad[rows])
        yield _heat_map(found, some, triggers, label, is_share, scale, left)


class _Scale(NamedTuple):
    """The scale of the colours, and the ends of it that some values pass."""

    norm: Normalize
    passed: str = "neither"
    limits: tuple[float, float] | None = None
    """For a logarithmic scale, what values are clipped to."""


def _heat_map(
    found: Survey,
    cells: Cells,
    triggers: Sequence[int],
    label: str,
    is_share: bool,
    scale: _Scale,
    left: float,
) -> Picture:
    """Draw one picture: grey where nothing is known, red where values are not finite."""
    names, steps, values = cells.rows, cells.steps, cells.values
    norm = copy.deepcopy(scale.norm)  # a norm refers to the images that use it
    passed = scale.passed
    if scale.limits:  # zero is drawn as under the scale
        values = np.where(values == 0, float(norm.vmin or 0) / 2, values.clip(*scale.limits))
    is_tall = len(names) >= _TALL
    picture, axes = _frame(left, _ROW * max(len(names), 2), 0.95 if is_tall else 0.75)
    is_signed = isinstance(norm, CenteredNorm)
    colors = matplotlib.colormaps["YlGnBu" if is_share else "PuOr_r" if is_signed else "viridis"]
    options: dict[str, Any] = {"aspect": "auto", "interpolation": "none"}
    axes.imshow(values, colors.with_extremes(bad=_GREY, under="black"), norm, **options)
    keys = []
    if (np.isnan(values) & ~cells.bad).any():
        keys.append((_GREY, "no value"))
    if isinstance(norm, LogNorm) and (cells.values == 0).any():
        keys.append(("black", "all zero"))
    if cells.bad.any():
        axes.imshow(np.ma.masked_equal(cells.bad, False), ListedColormap([_RED]), **options)
        keys.append((_RED, "NaN or infinity"))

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
    picture.colorbar(ScalarMappable(norm, colors), bar, orientation="horizontal", extend=passed)
    if is_share:
        bar.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    elif not is_signed:
        bar.xaxis.set_major_locator(LogLocator(numticks=6))
        bar.xaxis.set_major_formatter(_Plain())
        bar.xaxis.set_minor_formatter(_Plain(minor_thresholds=(1, 0.3)))
    bar.tick_params(which="both", labelsize=_POINTS - 1, length=2, pad=1)
    bar.set_title(printable(label), size=_POINTS, pad=3, parse_math=False)
    patches: list[Artist] = [Patch(color=color, label=text) for color, text in keys]
    if marked:
        patches.append(Line2D([], [], label="trigger", **_DOTTED))
    _add_keys(axes, patches, 0.36)
    return picture


class _Plain(LogFormatter):
    """Labels the same ticks of a log scale, but as 0.002 rather than 2e-03."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.3g}" if super().__call__(x, pos) else ""


def _scale(values: NDArray[np.float64], is_share: bool) -> _Scale:
    """Choose the scale of the colours.

    The scale stays near what is usual for the rows, or a blow-up would make all else one colour.
    """
    if is_share:
        return _Scale(Normalize(0, max(0.01, np.nanmax(values))))
    if (values < 0).any():
        reach = np.abs(values[np.isfinite(values)]).max(initial=1e-100)
        return _Scale(CenteredNorm(0, reach))
    # Row by row, since a median of them all would take several copies of the values.
    rows = (row[row > 0].clip(1e-100, 1e100) for row in values)
    facts = [(row.min(), np.median(row), row.max()) for row in rows if len(row)] or [(1, 1, 1)]
    (least, least_usual, _), (_, most_usual, most) = np.min(facts, 0), np.max(facts, 0)
    low, high = max(least, least_usual / _REACH), min(most, most_usual * _REACH)
    if least < low:
        passed = "both" if most > high else "min"
    else:
        passed = "max" if most > high else "neither"
    margin = np.sqrt(max(1.01, 2 * low / high))
    return _Scale(LogNorm(low / margin, high * margin), passed, (low, high))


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
    axes.spines[:].set_color("#b8bdc6")
    for x in triggers:
        axes.axvline(x, gapcolor="white", **_DOTTED)


def _add_keys(axes: Axes, keys: Sequence[Artist], from_top: float) -> None:
    if keys and isinstance(figure := axes.figure, Figure):
        anchor = axes.get_position().x0, 1 - from_top / figure.get_figheight()
        style: Any = {"fontsize": _POINTS, "frameon": False, "columnspacing": 1, "handlelength": 1}
        figure.legend(handles=keys, loc="center left", bbox_to_anchor=anchor, ncols=4, **style)
