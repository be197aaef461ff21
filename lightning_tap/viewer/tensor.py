"""One tensor as a picture, and one of its units over training."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from bokeh.events import RangesUpdate, Tap
from bokeh.models import BoxZoomTool, Button, Range1d, Select, Slider

from lightning_tap.analysis.measures import Source
from lightning_tap.analysis.report.scales import RED
from lightning_tap.analysis.report.survey import is_bad
from lightning_tap.read.records import Records
from lightning_tap.read.sample_ids import SampleIds
from lightning_tap.read.selection import as_slice
from lightning_tap.read.step_array import StepArray, whole_shapes
from lightning_tap.viewer.axes import ABOVE, BELOW, Colors, Warp
from lightning_tap.viewer.charts import CHOSEN, Curves, columns_of, hover, number, plain_figure
from lightning_tap.viewer.context import Context
from lightning_tap.viewer.following import ByRecord, RunState
from lightning_tap.viewer.jobs import Progress
from lightning_tap.viewer.layer import LEFT, whole_stream
from lightning_tap.viewer.series import Columns, Series
from lightning_tap.viewer.slices import MOST_PIXELS, Picture, Plane, picture_of, unit_of
from lightning_tap.viewer.widgets import box, heading, line, message, text_box

_HEIGHT, _WIDTH = (2 * pixels for pixels in MOST_PIXELS)
_PADDING = "#8b9098"
_MOST_CROSSES = 200
_WIDEST_RANGE = 1e4  # between the magnitudes that the colors tell apart

Window = tuple[range, range]


class _Tensor(NamedTuple):
    """A picture, with what it is of and what else could have been chosen."""

    stream: str
    step: int
    steps: range
    options: dict[str, list[int]]
    """The ranks, calls and repeats of the step."""
    record: dict[str, int]
    """The one of each that is shown."""
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    plane: Plane
    sample_id: object
    picture: Picture | None
    """None if the tensor is empty."""


def _read_tensor(
    run: RunState,
    layer: Source,
    step: int | None,
    wishes: dict[str, Any],
    window: Window | None,
    progress: Progress,
) -> Iterator[_Tensor]:
    """Read the picture that comes nearest to the wishes, which are the controls' values by name."""
    records = run.reader.scan(whole_stream(run, layer))
    steps = np.unique(records.step_column)
    step = int(steps[-1] if step is None else steps[np.abs(steps - step).argmin()])
    every = range(steps[0], steps[-1] + 1, max(1, np.gcd.reduce(np.diff(steps))))
    records, options, record = records.at(step), {}, {}
    info = records.part(0).info
    ranks_differ = info.layout == "batch" or (info.group and not info.shard)
    for column in ("rank", "call", "repeat") if ranks_differ else ("call", "repeat"):
        options[column] = np.unique(records.table[column]).tolist()
        record[column] = (
            wishes[column] if wishes.get(column) in options[column] else options[column][0]
        )
        records = records.select(**{column: record[column]})

    array = StepArray(records)
    dims, shape = array.dims[1:], array.shape[1:]
    axes = list(range(len(dims)))
    columns = wishes.get("columns") if wishes.get("columns") in axes else max(axes, default=None)
    axes = [axis for axis in axes if axis != columns]
    rows = wishes.get("rows") if wishes.get("rows") in axes else max(axes, default=None)
    position = [max(0, min(wishes.get(dim, 0), n - 1)) for dim, n in zip(dims, shape, strict=True)]
    plane, sample_id, picture = Plane(rows, columns, tuple(position)), None, None
    if 0 not in shape:
        whole = [range(length) for length in plane.lengths(shape)]
        high, wide = (
            all_[as_slice(own)] or all_ for all_, own in zip(whole, window or whole, strict=True)
        )
        progress.total = len(high) * len(wide)
        picture = picture_of(array, plane, (high, wide), progress)
        ids = SampleIds.of(run.reader.scan, layer.stream.stage)
        if ids and dims[:1] == ("sample",) and 0 not in (rows, columns):
            batch = ids.at(step, record["rank"]) or []
            sample_id = batch[position[0]] if len(batch) == shape[0] else None
    yield _Tensor(
        records.name, step, every, options, record, dims, shape, plane, sample_id, picture
    )


def _index(plane: Plane, whole_axes: Any) -> str:
    """Write a position as a NumPy index."""
    items = (":" if axis in whole_axes else str(at) for axis, at in enumerate(plane.position))
    return f"[{', '.join(items)}]"


class TensorView:
    """The picture of the chosen layer at the chosen step, with its controls."""

    def __init__(self, context: Context) -> None:
        self._context, self._job, self.unit = context, context.new_job(), UnitView(context)
        self._tensor: _Tensor | None = None
        self._layer: Source | None = None
        self._window: Window | None = None
        self._wishes: dict[str, Any] = {}
        self._controls: dict[str, Any] = {}
        self._is_showing = False
        self._title, self._caption = text_box(), text_box()
        self._zoom_out = Button(label="Zoom out", visible=False)
        self._zoom_out.on_click(lambda: self._zoom(None))
        self._bar = line()

        self._image = columns_of("color", "value", "row", "column", "x", "y", "width", "height")
        self._crosses, self._marker = columns_of("x", "y"), columns_of("x", "y")
        self._colors = Colors(width=8)
        self._colors.mapper.update(low_color="black", nan_color=_PADDING)
        ranges = {"x_range": Range1d(), "y_range": Range1d()}
        plot = plain_figure("tensor", frame_height=_HEIGHT, min_border_left=LEFT, **ranges)
        plot.add_layout(self._colors.bar, "right")
        geometry = "color", "x", "y", "width", "height"
        image = plot.image(*geometry, source=self._image, color_mapper=self._colors.mapper)
        plot.scatter("x", "y", source=self._crosses, marker="x", color=RED, size=11, line_width=2)
        plot.scatter(
            "x", "y", source=self._marker, size=12, fill_alpha=0, color=CHOSEN, line_width=2
        )
        lines = [("row, column", "@row{%d}, @column{%d}"), ("value", number("value"))]
        plot.add_tools(BoxZoomTool(), hover(image, lines))
        plot.on_event(Tap, self._clicked)
        plot.on_event(RangesUpdate, self._zoomed)
        self._figure = plot
        parts = self._title, self._job.status, self._bar, plot, self._caption, self.unit.layout
        self.layout = box(*parts)

    def draw(self) -> None:
        """Read and show the tensor."""
        run, layer, step = self._context.run, self._context.layer, self._context.step
        assert layer
        if layer != self._layer:
            self._layer, self._window = layer, None
            self._forget_unit()
        chosen = dict(self._wishes), self._window
        self._job.start(lambda go: _read_tensor(run, layer, step, *chosen, go), self._show)

    def _show(self, tensor: _Tensor | None) -> None:
        self._tensor = tensor
        self._figure.visible = self._caption.visible = bool(tensor and tensor.picture)
        if not tensor:
            self._title.text, self._bar.elements = heading("Tensor"), []
            return
        plane, wanted = tensor.plane, self._context.step
        facts = [f"{_index(plane, (plane.rows, plane.columns))} of {tensor.shape}"]
        if tensor.sample_id is not None:
            facts.append(f"sample id {tensor.sample_id!r}")
        if wanted not in (None, tensor.step):
            facts.append(f"step {wanted} has no tensor")
        self._title.text = heading(f"Tensor at step {tensor.step}", ", ".join(facts))
        self._show_controls(tensor)
        if tensor.picture:
            self._show_picture(tensor, tensor.picture)

    def _show_controls(self, tensor: _Tensor) -> None:
        plane, shown = tensor.plane, []
        self._is_showing = True
        if len(steps := tensor.steps) > 1:
            ends = {"start": steps.start, "end": steps[-1], "step": steps.step}
            shown.append(self._control(Slider, "step", value=tensor.step, **ends))
        for axis, (dim, length) in enumerate(zip(tensor.dims, tensor.shape, strict=True)):
            if axis not in (plane.rows, plane.columns) and length > 1:
                at = plane.position[axis]
                shown.append(self._control(Slider, dim, start=0, end=length - 1, value=at))
        for column, numbers in tensor.options.items():
            if len(numbers) > 1:
                options, at = [(n, str(n)) for n in numbers], tensor.record[column]
                shown.append(self._control(Select, column, options=options, value=at))
        for name, own in (("rows", plane.rows), ("columns", plane.columns)):
            if len(tensor.dims) > 1:
                axes = list(enumerate(tensor.dims))
                shown.append(self._control(Select, name, options=axes, value=own))
        self._is_showing = False
        self._zoom_out.visible = self._window is not None
        self._bar.elements = [*shown, self._zoom_out]

    def _control(self, kind: Any, name: str, **settings: Any) -> Any:
        """Update a control. Making a new one would take it from under the user's pointer."""
        if name not in self._controls:
            width = 120 if kind is Slider else 84
            control = kind(title=name, width=width, css_classes=[name], margin=(2, 9), **settings)
            control.on_change("value", lambda attr, old, new: self._changed(name, old, new))
            self._controls[name] = control
        self._controls[name].update(**settings)
        return self._controls[name]

    def _changed(self, name: str, old: int, new: int) -> None:
        if self._is_showing:
            return
        if name == "step":
            self._context.choose_step(int(new))
            return
        if name in ("rows", "columns"):
            axes = {key: self._controls[key].value for key in ("rows", "columns")}
            # Choosing the other one's axis swaps the two.
            self._wishes |= {key: old if own == new else own for key, own in axes.items()}
            self._window = None
        self._wishes[name] = int(new)
        self._forget_unit()
        self.draw()

    def _show_picture(self, tensor: _Tensor, picture: Picture) -> None:
        values, (rows, columns), (high, wide) = picture.values, picture.window, picture.block
        is_shown = np.isfinite(values) & picture.real
        sizes = np.abs(values[is_shown & (values != 0)])
        most = sizes.max() if len(sizes) else 1.0
        warp = Warp(max(np.median(sizes), most / _WIDEST_RANGE) * 2 if len(sizes) else None)
        colors = self._colors.fit(values, warp, -most if (values[is_shown] < 0).any() else 0, most)
        colors[~np.isfinite(values)] = ABOVE
        colors[np.isneginf(values)] = BELOW
        colors[~picture.real] = np.nan
        self._image.data = {
            "color": [colors],
            "value": [values],
            "row": [picture.rows.astype(float)],
            "column": [picture.columns.astype(float)],
            "x": [columns.start - 0.5],
            "y": [rows.start - 0.5],
            "width": [values.shape[1] * wide],
            "height": [values.shape[0] * high],
        }
        # A lone pixel is easy to miss, but many are plain enough without crosses.
        marked = (colors == ABOVE) & ((colors == ABOVE).sum() <= _MOST_CROSSES)
        self._crosses.data = {"x": picture.columns[marked], "y": picture.rows[marked]}

        plot, plane = self._figure, tensor.plane
        plot.x_range.update(start=columns.start - 0.5, end=columns.stop - 0.5)
        plot.y_range.update(start=rows.stop - 0.5, end=rows.start - 0.5)
        plot.frame_height = min(_HEIGHT, 40 * len(rows))
        is_square = len(set(plane.lengths(tensor.shape))) == 1 and len(columns) <= MOST_PIXELS[0]
        plot.frame_width = _HEIGHT if is_square else _WIDTH
        for axis, number_ in ((plot.yaxis, plane.rows), (plot.xaxis, plane.columns)):
            axis.axis_label = "" if number_ is None else tensor.dims[number_]
        self._caption.text = message(_caption(picture, is_shown))

    def _zoomed(self, event: Any) -> None:
        ends = sorted([event.y0, event.y1]), (event.x0, event.x1)
        rows, columns = (range(max(0, round(low)), math.ceil(high + 0.5)) for low, high in ends)
        if self._tensor and self._tensor.picture and (rows, columns) != self._tensor.picture.window:
            self._zoom((rows, columns))

    def _zoom(self, window: Window | None) -> None:
        self._window = window
        self.draw()

    def _clicked(self, event: Any) -> None:
        if not (self._tensor and (picture := self._tensor.picture)):
            return
        (rows, columns), row, column = picture.window, round(event.y), round(event.x)
        if row in rows and column in columns:
            pixel = rows.index(row) // picture.block[0], columns.index(column) // picture.block[1]
            row, column = int(picture.rows[pixel]), int(picture.columns[pixel])
            self._marker.data = {"x": [column], "y": [row]}
            self.unit.choose(self._tensor._replace(plane=self._tensor.plane.at(row, column)))

    def _forget_unit(self) -> None:
        self._marker.data = {"x": [], "y": []}
        self.unit.choose(None)


def _caption(picture: Picture, is_shown: Any) -> str:
    sentences = []
    if is_shown.any():
        pixel = np.where(is_shown, np.abs(picture.values), -1).argmax()
        value, row, column = (
            each.flat[pixel] for each in (picture.values, picture.rows, picture.columns)
        )
        sentences.append(f"The largest in magnitude is {value:.6g}, at row {row}, column {column}.")
    if picture.nonfinite:
        sentences.append(f"Not finite: {picture.nonfinite} (red, or black for -inf).")
    if not picture.real.all():
        sentences.append("Padding is gray.")
    if picture.nonfinite_in_padding:
        sentences.append(f"Not finite in the padding: {picture.nonfinite_in_padding}.")
    if picture.block != (1, 1):
        high, wide = picture.block
        sentences.append(f"Each cell is the largest of {high} by {wide} values. Drag to zoom in.")
    return " ".join([*sentences, "Click a unit to follow it."])


class UnitView:
    """One element at every step, between the extremes of its column over all rows and samples."""

    def __init__(self, context: Context) -> None:
        self._context, self._job, self._title = context, context.new_job(), text_box()
        self._tensor: _Tensor | None = None
        self._curves = Curves(context.axis, "unit", 100, LEFT, context.choose_step)
        parts = self._title, self._job.status, self._curves.figure
        self.layout = box(*parts, visible=False)

    def choose(self, tensor: _Tensor | None) -> None:
        """Follow the element at the position of a tensor's plane, or none."""
        self._tensor, self.layout.visible = tensor, bool(tensor)
        self._job.cancel()
        self._curves.show([], keep_room=True)
        self.draw()

    def draw(self) -> None:
        """Read and show the steps that are in view."""
        if not (tensor := self._tensor):
            return
        run, view, plane = self._context.run, self._context.axis.view, tensor.plane
        pooled = tuple(
            axis
            for axis, dim in enumerate(tensor.dims)
            if axis == plane.rows or (dim == "sample" and axis != plane.columns)
        )
        remark = f"in a band from the lowest to the highest of {_index(plane, pooled)}"
        self._title.text = heading(f"Unit {_index(plane, ())}", remark if pooled else "")

        def read(progress: Progress) -> Iterator[list[Series]]:
            def compute(steps: range) -> ByRecord:
                records = _like(tensor, run.reader.scan(tensor.stream), steps)
                progress.total = len(np.unique(records.step_column))
                return unit_of(records, plane, pooled, progress)

            what = plane, pooled, *tensor.record.items()
            kind = run.reader.stream_name(tensor.stream).kind
            columns = Columns(kind, run.computed(what, [tensor.stream], compute), view)
            unit, bad = columns.values, is_bad(kind, columns.values)
            known = np.isfinite(unit["value"])
            with np.errstate(invalid="ignore"):
                total = columns.reduce(np.add, np.where(known, unit["value"], 0))
                values = total / columns.reduce(np.add, known)
            band = columns.reduce(np.fmin, unit["min"]), columns.reduce(np.fmax, unit["max"])
            scores = np.where(bad, np.inf, np.fmax(-unit["min"], unit["max"]))
            yield [Series("value", columns, values, band, columns.reduce(np.add, bad) > 0, scores)]

        self._job.start(read, lambda series: self._curves.show(series or []))


def _like(tensor: _Tensor, records: Records, steps: range) -> Records:
    """Select the records of a tensor's rank, call and repeat that have as many axes as it."""
    records = records.select(step=steps, **tensor.record)
    return records[np.array([len(s) == len(tensor.shape) for s in whole_shapes(records)], bool)]
