"""The loss, and the heat maps of layers by steps."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from bokeh.events import Tap
from bokeh.models import RadioButtonGroup, Select

from lightning_tap.analysis.measures import Source
from lightning_tap.analysis.report import catalog
from lightning_tap.analysis.report.scales import GRAY, scale_of
from lightning_tap.errors import NotRecordedError, TapError
from lightning_tap.format.names import glob_regex
from lightning_tap.read.html import printable
from lightning_tap.viewer.axes import ABOVE, BELOW, Colors, Warp
from lightning_tap.viewer.charts import NOT_FINITE, Curves, columns_of, hover, number, steps_of
from lightning_tap.viewer.context import Context
from lightning_tap.viewer.following import RunState
from lightning_tap.viewer.jobs import Progress
from lightning_tap.viewer.series import Series
from lightning_tap.viewer.widgets import box, heading, message, text_box

_ROWS_A_PAGE = 40
# The order of the forward pass takes each layer's index. With more layers than this, the pages are
# cut by name, and only each page is put in that order.
_MOST_IN_ORDER = 320
_ROW, _LEFT, _TOP = 16, 250, 36  # pixels
_MOST_ERRORS = 3
# A long name loses its start, since its end tells more. The marks keep it reading left to right.
_LABEL_STYLE = f"""
.bk-btn-group.bk-vertical > .bk-btn {{ display: block; flex: none; width: 100%;
  height: {_ROW}px; margin: 0 !important; padding: 0 5px; border: 0; box-shadow: none; outline: 0;
  font: 11px/{_ROW}px monospace; text-align: right; direction: rtl; overflow: hidden;
  text-overflow: ellipsis }}
.bk-btn::before, .bk-btn::after {{ content: "\\200e" / "" }}
.bk-btn-group.bk-vertical > .bk-active {{ background: #fde3d8; font-weight: bold }}
"""


class _Rows(NamedTuple):
    """One page of a plot's layers. A layer has no series until it is read, or if it is damaged."""

    plot: catalog.Plot
    total: int
    """How many layers there are on all pages."""
    page: int
    layers: list[Source]
    series: dict[str, Series]
    errors: list[str]
    damaged: list[str]


def _read_rows(
    run: RunState, name: str, stage: str, pattern: str, page: int, view: range, progress: Progress
) -> Iterator[_Rows]:
    """Read a page of layers, and yield all that is known after each."""
    name, _, sources = catalog.choose(run.reader, run.groups, name, stage, None)
    wanted, source_of = catalog.wanted_for([name], None), {each.name: each for each in sources}
    matches = re.compile(glob_regex(pattern)).fullmatch
    names = [layer for layer in source_of if pattern in layer or matches(layer)]
    if not names:
        raise NotRecordedError(f"No layer matches {pattern!r}.")
    page = min(page, (len(names) - 1) // _ROWS_A_PAGE)
    rows_of_page = slice(page * _ROWS_A_PAGE, (page + 1) * _ROWS_A_PAGE)
    if len(source_of) <= _MOST_IN_ORDER:
        layers, errors = run.layers(sources, wanted)
        shown = [layer for layer in layers if layer in names][rows_of_page]
    else:
        own = [source for source in sources if source.name in names[rows_of_page]]
        layers, errors = run.layers(own, wanted)
        shown = list(layers)
    sizes = {layer: sum(map(run.reader.recorded_bytes, layers[layer])) for layer in shown}
    progress.total = sum(sizes.values())

    rows = _Rows(catalog.plot_named(name, True), len(names), page, [], {}, errors, [])
    rows = rows._replace(layers=[source_of[layer] for layer in shown])
    yield rows  # the names need not wait for the first layer
    for layer, done in zip(shown, np.cumsum(list(sizes.values())).tolist(), strict=True):
        try:
            sums = run.sums(layers[layer], wanted, progress)
        except TapError as error:
            rows = rows._replace(errors=[*rows.errors, str(error)], damaged=[*rows.damaged, layer])
        else:
            plot = catalog.plot_named(name, bool((sums[1]["count"] <= 1).all()))
            series = Series.of(layer, source_of[layer].stream.kind, sums, plot.cells, view)
            rows = rows._replace(plot=plot, series={**rows.series, layer: series})
        progress.done = done
        yield rows
    if not rows.errors and not any(
        np.isfinite(s.scores).any() or s.bad.any() for s in rows.series.values()
    ):
        raise catalog.nothing_to_plot(name)


def _columns(widths: str) -> str:
    return f":host {{ display: grid; grid-template-columns: {widths} }}"


def _damage(rows: _Rows | None) -> str:
    errors = rows.errors if rows else []
    more = [f"{len(errors) - _MOST_ERRORS} more are damaged."] * (len(errors) > _MOST_ERRORS)
    return "".join(message(error, "bad") for error in errors[:_MOST_ERRORS] + more)


class Loss:
    """The curve of the loss."""

    def __init__(self, context: Context) -> None:
        self._context, self._job, self._errors = context, context.new_job(), text_box()
        self._curves = Curves(context.axis, "loss", 130, _LEFT, context.choose_step)
        parts = text_box(heading("Loss")), self._job.status, self._errors, self._curves.figure
        self.layout = box(*parts)

    def draw(self) -> None:
        """Read and show the steps that are in view."""
        run, stage, view = self._context.run, self._context.stage, self._context.axis.view
        self._job.start(lambda go: _read_rows(run, "loss", stage, "", 0, view, go), self._show)

    def _show(self, rows: _Rows | None) -> None:
        self._errors.text = _damage(rows)
        self._curves.show(list(rows.series.values()) if rows else [], keep_room=bool(rows))


class HeatMap:
    """One of the report's heat maps, a page of layers at a time."""

    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name, self._pattern = context, name, ""
        self.job = context.new_job()
        self._rows: _Rows | None = None
        self._title, self._errors = (
            text_box(heading(catalog.plot_named(name, False).title)),
            text_box(),
        )
        self._pages = Select(visible=False, margin=(4, 14, 0, 0), height=26)
        self._pages.on_change("value", lambda attr, old, new: self._turned(new))
        self._labels = RadioButtonGroup(
            orientation="vertical", width=_LEFT - 1, margin=(_TOP, 0, 0, 0)
        )
        self._labels.stylesheets = [_LABEL_STYLE]
        self._labels.on_change("active", lambda attr, old, new: self._choose(new, None))

        self._cells = columns_of("left", "right", "row", "color", "layer", "step", "value", "note")
        self._colors = Colors(width=220, height=8, location="right")
        plot = self._figure = context.axis.figure(name, _ROW, 1, min_border_top=_TOP)
        plot.yaxis.visible, plot.background_fill_color = False, GRAY
        plot.add_layout(self._colors.bar, "above")
        color = {"field": "color", "transform": self._colors.mapper}
        # The outline closes the seams that smoothing would leave between cells.
        cells = plot.hbar("row", 1, "right", "left", source=self._cells, color=color)
        lines = [("layer", "@layer"), ("step", "@step"), ("value", f"{number('value')} @note")]
        plot.add_tools(hover(cells, lines))
        plot.on_event(Tap, self._clicked)

        self._body = box(
            box(self._labels, plot, css=_columns(f"{_LEFT - 1}px minmax(0, 1fr)")), visible=False
        )
        top = box(self._title, self._pages, css=_columns("minmax(0, 1fr) auto"))
        parts = top, self.job.status, self._errors, self._body
        self.layout = box(*parts)

    def draw(self, pattern: str) -> None:
        """Read and show the layers that match a pattern, at the steps that are in view."""
        context, page = self._context, self._pages.value if pattern == self._pattern else 0
        self._pattern = pattern
        chosen = context.run, self._name, context.stage, pattern, page or 0, context.axis.view
        self.job.start(lambda progress: _read_rows(*chosen, progress), self._show)

    def mark_layer(self) -> None:
        """Highlight the chosen layer's name, if it is here."""
        layers = self._rows.layers if self._rows else []
        self._labels.active = next(
            (i for i, own in enumerate(layers) if self._is_chosen(own)), None
        )

    def _is_chosen(self, source: Source) -> bool:
        chosen = self._context.layer
        return bool(
            chosen and (chosen.stream.kind, chosen.name) == (source.stream.kind, source.name)
        )

    def _show(self, rows: _Rows | None) -> None:
        if rows and self._rows and self.job.is_busy and rows.layers == self._rows.layers:
            # After a zoom or a commit, each row stays until it has been read again.
            rows = rows._replace(series=self._rows.series | rows.series)
        self._rows, self._errors.text = rows, _damage(rows)
        self._body.visible = bool(rows and rows.layers)
        if not rows:
            return
        self._title.text = heading(
            rows.plot.title, rows.plot.label + ", as a share" * rows.plot.is_share
        )
        firsts = range(0, rows.total, _ROWS_A_PAGE)
        pages = [
            f"layers {n + 1} to {min(n + _ROWS_A_PAGE, rows.total)} of {rows.total}" for n in firsts
        ]
        self._pages.update(options=list(enumerate(pages)), value=rows.page, visible=len(pages) > 1)
        self._labels.labels = [
            printable(layer.name) + " (damaged)" * (layer.name in rows.damaged)
            for layer in rows.layers
        ]
        self.mark_layer()
        self._figure.frame_height = _ROW * max(1, len(rows.layers))
        self._figure.y_range.update(start=len(rows.layers) - 0.5, end=-0.5)
        self._cells.data = self._cells_of(rows)

    def _cells_of(self, rows: _Rows) -> dict[str, Any]:
        series = list(rows.series.values())
        if not series:
            return {key: [] for key in self._cells.data}
        counts = [len(each.values) for each in series]
        values = np.concatenate([each.values for each in series])
        bad = np.concatenate([each.bad for each in series])
        scale = scale_of((each.values for each in series), rows.plot.is_share)
        warp = Warp(scale.low / 10 if scale.limits else None)
        colors = self._colors.fit(values, warp, scale.low, scale.high)
        if scale.limits:
            colors[values == 0] = BELOW
        colors[bad] = ABOVE
        numbers = {layer.name: row for row, layer in enumerate(rows.layers)}
        return {
            "left": np.concatenate([each.columns.left for each in series]),
            "right": np.concatenate([each.columns.right for each in series]),
            "row": np.repeat([float(numbers[each.name]) for each in series], counts),
            "color": colors,
            "layer": np.repeat([printable(each.name) for each in series], counts),
            "step": np.array([text for each in series for text in steps_of(each)]),
            "value": values,
            "note": np.where(bad, f"(has a {NOT_FINITE})", ""),
        }

    def _turned(self, page: int) -> None:
        if self._rows and page != self._rows.page:
            self.draw(self._pattern)

    def _clicked(self, event: Any) -> None:
        row = round(event.y)
        if self._rows and 0 <= row < len(self._rows.layers):
            series = self._rows.series.get(self._rows.layers[row].name)
            self._choose(
                row, self._context.axis.step_at(series, event.x) if series else round(event.x)
            )

    def _choose(self, row: int | None, step: int | None) -> None:
        if self._rows and row is not None:
            layer = self._rows.layers[row]
            if step is not None or not self._is_chosen(layer):
                self._context.choose_layer(layer, step)
