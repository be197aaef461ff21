"""Charts over the steps. All share one axis, with its zoom, its marks and its chosen step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from bokeh.events import Tap
from bokeh.models import (
    BasicTicker,
    BoxZoomTool,
    ColumnDataSource,
    FixedTicker,
    HoverTool,
    NumeralTickFormatter,
    Range1d,
    WheelZoomTool,
)
from bokeh.palettes import Category10_10
from bokeh.plotting import figure

from lightning_tap.analysis.report.scales import INK, RED
from lightning_tap.read.html import printable
from lightning_tap.viewer.axes import Warp, set_ticks
from lightning_tap.viewer.series import Series

CHOSEN = "#f2541b"
NOT_FINITE = "NaN or infinity"
_REACH = 0.005  # the share of the axis by which a click may miss a spike


def plain_figure(name: str, **options: Any) -> figure:
    """Make a figure without a toolbar, whose axes have whole numbers."""
    plot = figure(name=name, tools="", toolbar_location=None, margin=0, **options)
    plot.css_classes = [name]
    plot.outline_line_color, plot.grid.visible = "#b8bdc6", False
    for axis in plot.axis:
        axis.ticker = BasicTicker(min_interval=1, num_minor_ticks=0)
        axis.formatter = NumeralTickFormatter(format="0")
        axis.update(axis_line_color=None, major_tick_line_color="#b8bdc6", major_tick_in=0)
        axis.update(major_tick_out=3, major_label_text_font_size="10px")
        axis.update(axis_label_text_font_size="11px", axis_label_text_font_style="normal")
    return plot


def columns_of(*names: str) -> ColumnDataSource:
    """Make a source that has no rows yet."""
    return ColumnDataSource({name: [] for name in names})


def number(column: str) -> str:
    """Return what a tooltip needs to show a column with six digits."""
    return f"@{column}{{%.6g}}"


def hover(renderer: Any, lines: list[tuple[str, str]]) -> HoverTool:
    """Make a tooltip. Bokeh inserts the columns' values as text."""
    formats = {f"@{name}": "printf" for name in renderer.data_source.data}
    return HoverTool(
        renderers=[renderer], tooltips=lines, formatters=formats, point_policy="follow_mouse"
    )


def steps_of(series: Series) -> list[str]:
    """Name the steps of each column."""
    ends = zip(series.columns.first.tolist(), series.columns.last.tolist(), strict=True)
    return [str(first) if first == last else f"{first} to {last}" for first, last in ends]


class StepAxis:
    """The axis that all charts share."""

    def __init__(self) -> None:
        self.range = Range1d(0, 1, min_interval=1)
        self.triggers, self.chosen = columns_of("step"), columns_of("step")

    @property
    def view(self) -> range:
        """The steps that are in view."""
        return range(round(self.range.start), round(self.range.end) + 1)

    def figure(self, name: str, height: int, left: int, **options: Any) -> figure:
        """Make a chart. Dragging across it zooms, and so does the wheel with Ctrl."""
        plot = plain_figure(
            name,
            x_range=self.range,
            y_range=Range1d(0, 1),
            frame_height=height,
            sizing_mode="stretch_width",
            min_border_left=left,
            min_border_right=14,
            **options,
        )
        plot.yaxis.ticker = FixedTicker()
        wheel = WheelZoomTool(dimensions="width", modifiers="ctrl", maintain_focus=False)
        plot.add_tools(BoxZoomTool(dimensions="width"), wheel)
        plot.toolbar.active_scroll = wheel
        marks = {"x": "step", "level": "annotation"}
        plot.vspan(source=self.triggers, line_color="white", line_width=2, **marks)
        plot.vspan(source=self.triggers, line_color=INK, line_width=2, line_dash="dotted", **marks)
        plot.vspan(source=self.chosen, line_color=CHOSEN, line_width=1.5, **marks)
        return plot

    def step_at(self, series: Series, x: float) -> int | None:
        """Return the step that a click on a curve or a row means."""
        return series.step_at(x, _REACH * (self.range.end - self.range.start))


class Curves:
    """Lines in bands, with crosses where values are not finite."""

    def __init__(
        self, axis: StepAxis, name: str, height: int, left: int, choose: Callable[[int], None]
    ) -> None:
        self._axis, self._choose = axis, choose
        self._series: Sequence[Series] = []
        self._lines = columns_of("x", "y", "band_x", "band_y", "color")
        self._points = columns_of("x", "y", "left", "right", "color", "size", "step", "text")
        self._crosses = columns_of("x", "y")
        plot = self.figure = axis.figure(name, height, left, visible=False)
        plot.ygrid.update(visible=True, grid_line_color="#eceef1")
        plot.patches("band_x", "band_y", source=self._lines, color="color", alpha=0.2, line_width=0)
        plot.multi_line("x", "y", source=self._lines, color="color", line_width=1.5)
        plot.scatter("x", "y", source=self._points, color="color", size="size", line_width=0)
        plot.scatter("x", "y", source=self._crosses, marker="x", color=RED, size=7, line_width=2)
        strips = plot.vstrip("left", "right", source=self._points, alpha=0)
        plot.add_tools(hover(strips, [("step", "@step"), ("", "@text")]))
        plot.on_event(Tap, self._clicked)

    def show(self, series: Sequence[Series], keep_room: bool = False) -> None:
        """Draw some curves in place of the earlier ones. With none, the chart is hidden."""
        self._series, self.figure.visible = series, bool(series) or keep_room
        everything = np.concatenate([[], *(v for s in series for v in (s.values, *s.band))])
        warp = Warp.for_curves(everything)
        drawn = warp(everything[np.isfinite(everything)])
        low, high = (drawn.min(), drawn.max()) if len(drawn) else (0, 1)
        margin = max((high - low) * 0.08, abs(high) * 1e-5) or 1
        self.figure.y_range.update(start=low - margin, end=high + margin)
        set_ticks(self.figure.yaxis[0], warp.ticks(low - margin, high + margin))

        lines: dict[str, list[Any]] = {key: [] for key in self._lines.data}
        points: dict[str, list[Any]] = {key: [] for key in self._points.data}
        for index, each in enumerate(series):
            x, y, color = each.columns.first, warp(each.values), Category10_10[index % 10]
            known = np.isfinite(each.band).all(0)
            band_x = np.append(x[known], x[known][::-1])
            band_y = warp(np.append(each.band[0][known], each.band[1][known][::-1]))
            for key, value in zip(lines, (x, y, band_x, band_y, color), strict=True):
                lines[key].append(value)
            edges = each.columns.left.tolist(), each.columns.right.tolist()
            looks = [color] * len(x), [4 if len(x) < 60 else 0] * len(x)
            own: Sequence[list[Any]] = (
                x.tolist(),
                y.tolist(),
                *edges,
                *looks,
                steps_of(each),
                _texts(each),
            )
            for key, values in zip(points, own, strict=True):
                points[key] += values
        bad = np.concatenate([[], *(each.columns.first[each.bad] for each in series)])
        self._lines.data, self._points.data = lines, points
        self._crosses.data = {"x": bad, "y": np.full(len(bad), high + margin / 3)}

    def _clicked(self, event: Any) -> None:
        steps = [self._axis.step_at(series, event.x) for series in self._series]
        if found := [step for step in steps if step is not None]:
            self._choose(min(found, key=lambda step: abs(step - event.x)))


def _texts(series: Series) -> list[str]:
    texts = []
    for value, low, high, is_bad in zip(series.values, *series.band, series.bad, strict=True):
        words = [f"{printable(series.name)} {value:.6g}"]
        if low < high:
            words.append(f"from {low:.6g} to {high:.6g}")
        texts.append(", ".join(words + [NOT_FINITE] * bool(is_bad)))
    return texts
