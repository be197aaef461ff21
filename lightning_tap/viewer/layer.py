"""One layer over training: its curves, and the histogram of its values."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from bokeh.events import Tap
from bokeh.palettes import Blues256
from bokeh.transform import linear_cmap

from lightning_tap.analysis.measures import Source, Wanted
from lightning_tap.analysis.report import catalog
from lightning_tap.analysis.report.survey import Group
from lightning_tap.errors import DamageError, NotRecordedError
from lightning_tap.read.records import Records
from lightning_tap.viewer.axes import Warp, set_ticks
from lightning_tap.viewer.charts import Curves, columns_of, hover, number, steps_of
from lightning_tap.viewer.context import Context
from lightning_tap.viewer.following import ByRecord, RunState
from lightning_tap.viewer.jobs import Progress
from lightning_tap.viewer.series import Columns, Series
from lightning_tap.viewer.slices import as_floats
from lightning_tap.viewer.widgets import box, heading, text_box

LEFT = 56  # pixels
_AT_ONCE = 1 << 20  # elements
# The bins are equally wide on a warped scale. They reach to 11,000 units on each side of zero, and
# the two outermost take all that lies beyond.
_BINS_A_SIDE, _BIN_WIDTH = 60, 1 / 6
_EDGES = np.arange(-_BINS_A_SIDE, _BINS_A_SIDE + 1) * _BIN_WIDTH
_BLUES = Blues256[205::-1]  # without the palest, so that a single value shows


def streams_of(run: RunState, layer: Source) -> list[Source]:
    """Return the streams that describe one tensor: the whole of it, and its summaries."""
    group = Group(layer.stream.stage, layer.stream.kind, layer.reduction)
    return [source for source in run.groups.get(group, []) if source.name == layer.name]


def whole_stream(run: RunState, layer: Source) -> str:
    """Name the stream with a layer's tensors, or raise an error that says how to record it."""
    for source in streams_of(run, layer):
        if not source.summary:
            return str(source.stream)
    raise NotRecordedError(
        "This layer has only statistics. To see its histogram and its tensors, add a rule without "
        f"reduce, such as {{layers: {_layer_of(layer)!r}, record: {layer.stream.kind}, every: 100}}"
    )


def _layer_of(source: Source) -> str:
    is_parameter = source.stream.kind in ("param_grad", "state_dict", "update")
    return (source.name.rpartition(".")[0] or "self") if is_parameter else source.name


class _Histogram(NamedTuple):
    """For each column of steps, the share of the finite values that lies in each bin."""

    warp: Warp
    shares: Any
    series: Series


class _Course(NamedTuple):
    size: Series
    mean: Series
    has_tensors: bool
    histogram: _Histogram | None = None


def _read(run: RunState, layer: Source, view: range, progress: Progress) -> Iterator[_Course]:
    """Yield the curves, and then the histogram with them."""
    sources, wanted, kind = streams_of(run, layer), Wanted(moments=True), layer.stream.kind
    if not sources:
        raise NotRecordedError(f"The run no longer has {layer.stream}.")
    layers, errors = run.layers(sources, wanted)
    if not layers:
        raise DamageError(errors[0])
    names = layers[layer.name]
    whole = [
        name
        for name in names
        if not Source.of(run.reader, name).summary and run.reader.parts(name)[0].info.torch_dtype
    ]
    progress.total = sum(map(run.reader.recorded_bytes, names + whole))
    sums = run.sums(names, wanted, progress)
    size = Series.of("rms", kind, sums, catalog.size, view)
    mean = Series.of("mean", kind, sums, catalog.mean, view)
    columns = mean.columns
    extremes = (
        columns.reduce(np.fmin, columns.values["min"]),
        columns.reduce(np.fmax, columns.values["max"]),
    )
    course = _Course(
        size._replace(band=(size.values, size.values)),
        mean._replace(band=extremes, scores=size.scores),
        bool(whole),
    )
    yield course
    if errors:
        raise DamageError(errors[0])
    if not whole:
        return
    records = run.reader.scan(whole[0])

    # A power of two, so that the bins of a growing run seldom change.
    with np.errstate(all="ignore"):
        sizes = catalog.size(sums[1])
    usual = np.median(sizes[sizes > 0]) if (sizes > 0).any() else 1
    warp = Warp(2.0 ** math.floor(math.log2(np.clip(usual, 1e-30, 1e30)) - 1))
    counts = run.computed(
        warp, whole, lambda steps: _count(records.select(step=steps), warp, progress)
    )
    columns = Columns(kind, counts, view)
    pooled = columns.reduce(np.add, columns.values)
    shares = pooled / np.maximum(1, pooled.sum(1, keepdims=True))
    series = size._replace(columns=columns, values=pooled.sum(1), scores=-columns.at.astype(float))
    yield course._replace(histogram=_Histogram(warp, shares, series))


def _count(records: Records, warp: Warp, progress: Progress) -> ByRecord:
    """Count the finite values of each record by bin. Padding is left out."""
    counts = np.zeros((len(records), 2 * _BINS_A_SIDE), np.int64)
    for index, shape in enumerate(records.shapes()):
        length, mask = math.prod(shape), records.mask(index)
        for start in range(0, length, _AT_ONCE):
            stop = min(start + _AT_ONCE, length)
            values = records.elements(index, start, stop)
            progress(values.nbytes)
            if mask is not None:
                values = values[mask.reshape(-1)[np.arange(start, stop) // (length // mask.size)]]
            # Sorting is quicker than warping each value, and puts the NaNs beyond the last edge.
            values = np.sort(as_floats(values))
            edges = warp.undo(_EDGES).astype(values.dtype)
            edges[[0, -1]] = np.finfo(values.dtype).min, np.inf
            counts[index] += np.diff(values.searchsorted(edges))
    return records.step_column, counts


class LayerView:
    """The chosen layer's size, its mean between its extremes, and its histogram."""

    def __init__(self, context: Context) -> None:
        self._context, self._job = context, context.new_job()
        self._title = text_box()
        self._layer: Source | None = None
        self._histogram: _Histogram | None = None
        self._size = Curves(context.axis, "size", 70, LEFT, context.choose_step)
        self._mean = Curves(context.axis, "mean", 70, LEFT, context.choose_step)
        self._size.figure.xaxis.visible = False
        self._bins = columns_of("left", "right", "bottom", "top", "color", "step", "bin", "share")
        plot = self._figure = context.axis.figure("histogram", 130, LEFT, visible=False)
        color = linear_cmap("color", _BLUES, 0, 1)
        bins = plot.quad("left", "right", "top", "bottom", source=self._bins, color=color)
        lines = [("step", "@step"), ("values", "@bin"), ("share", f"{number('share')}%")]
        plot.add_tools(hover(bins, lines))
        plot.on_event(Tap, self._clicked)
        charts = {"rms": self._size.figure, "min, mean, max": self._mean.figure, "histogram": plot}
        for label, chart in charts.items():
            chart.yaxis.axis_label = label
        self.layout = box(self._title, self._job.status, *charts.values())

    def draw(self) -> None:
        """Read and show the chosen layer, at the steps that are in view."""
        run, layer, view = self._context.run, self._context.layer, self._context.axis.view
        assert layer
        if layer != self._layer:  # the old curves must not stand under the new name
            self._layer, self._title.text = layer, heading(layer.name, layer.stream.kind)
            self._size.show([], keep_room=True)
            self._mean.show([], keep_room=True)
            self._bins.data = {key: [] for key in self._bins.data}
        self._job.start(lambda progress: _read(run, layer, view, progress), self._show)

    def _show(self, course: _Course | None) -> None:
        self._size.show([course.size] if course else [])
        self._mean.show([course.mean] if course else [])
        self._histogram = course.histogram if course else None
        if self._histogram:
            self._show_histogram(*self._histogram)
        self._figure.visible = bool(course and course.has_tensors)

    def _show_histogram(self, warp: Warp, shares: Any, series: Series) -> None:
        columns, bins = np.nonzero(shares)
        edges = [-math.inf, *warp.undo(_EDGES[1:-1]), math.inf]
        names = np.array([f"{low:.4g} to {high:.4g}" for low, high in pairwise(edges)])
        shown = shares[columns, bins]
        self._bins.data = {
            "left": series.columns.left[columns],
            "right": series.columns.right[columns],
            "bottom": _EDGES[bins],
            "top": _EDGES[bins + 1],
            "color": np.sqrt(shown / shown.max(initial=0)),
            "step": np.array(steps_of(series))[columns],
            "bin": names[bins],
            "share": 100 * shown,
        }
        low, high = (_EDGES[bins.min()], _EDGES[bins.max() + 1]) if len(bins) else (-1, 1)
        self._figure.y_range.update(start=low, end=high)
        set_ticks(self._figure.yaxis[0], warp.ticks(low, high))

    def _clicked(self, event: Any) -> None:
        if self._histogram and (step := self._histogram.series.step_at(event.x, 0)) is not None:
            self._context.choose_step(step)
