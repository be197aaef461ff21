"""The page: its layout, and which parts are drawn again when the user or the run changes."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from bokeh.document import Document
from bokeh.models import (
    Button,
    CheckboxButtonGroup,
    Select,
    TextInput,
)

from lightning_tap.analysis import summary
from lightning_tap.analysis.explain import explain
from lightning_tap.analysis.measures import Source
from lightning_tap.analysis.report import catalog
from lightning_tap.analysis.report.document import section_lines
from lightning_tap.config.values import STAGES
from lightning_tap.read import html
from lightning_tap.read.reader import RunReader
from lightning_tap.read.sample_ids import SampleIds
from lightning_tap.viewer.context import Context
from lightning_tap.viewer.following import Follower, RunState
from lightning_tap.viewer.jobs import Progress
from lightning_tap.viewer.layer import LayerView
from lightning_tap.viewer.overview import HeatMap, Loss
from lightning_tap.viewer.tensor import TensorView
from lightning_tap.viewer.widgets import box, heading, line, message, text_box

_POLL_MILLISECONDS, _ZOOM_MILLISECONDS = 2000, 200
_MOST_NOTES = 3
_HINT = (
    "Click a cell or a layer's name to see its curves and its tensors. Click the loss to see what "
    "was unusual at a step. Drag across a plot to zoom in on its steps."
)
# Whatever a name may hold, the page loads nothing from elsewhere.
_TEMPLATE = """{% block preamble %}
<meta http-equiv="Content-Security-Policy"
  content="default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:">
<link rel="icon" href="data:,">
<style>body { background: white }</style>
{% endblock %}"""
# The overview, the step and the layer scroll separately. In a narrow window, such as a notebook's,
# they follow each other.
_LAYOUT = """
:host { display: grid; grid-template: auto minmax(0, 1fr) auto / minmax(0, 1fr) 710px;
  column-gap: 12px; height: 100vh; padding: 8px 14px 0; box-sizing: border-box }
:host > div:nth-of-type(1) { grid-column: 1 / -1 }
:host > div:nth-of-type(n + 2) { overflow: hidden auto }
:host > div:nth-of-type(3) { grid-area: 3 / 1; max-height: 38vh; border-top: 2px solid #d9dce1 }
:host > div:nth-of-type(4) { grid-area: 2 / 2 / 4 }
@media (max-width: 1250px) { :host { display: block; height: auto } }
"""
_TOGGLES = """
.bk-btn-group { flex-wrap: wrap } .bk-btn { padding: 6px 8px }
.bk-btn.bk-active { background: #dcebf7; box-shadow: none; font-weight: bold }
"""


class Page:
    """One browser tab's view of the run."""

    def __init__(self, document: Document, follower: Follower) -> None:
        self._follower = follower
        context = self._context = Context(
            document, follower.closed, follower.latest, self._choose_step, self._choose_layer
        )
        self._polling, self._explaining = context.new_job(), context.new_job()
        self._is_ready = False
        self._steps, self._view = range(0), range(0)
        self._sources: dict[str, Source] = {}
        self._heat_maps: dict[str, HeatMap] = {}
        self._shown: list[str] = []  # the names of the heat maps that are switched on
        self._loss = Loss(context)

        self._stage = Select(visible=False)
        self._plots = CheckboxButtonGroup()
        self._filter = TextInput(placeholder="Filter layers, as mlp or blocks.*", width=220)
        self._streams = Select(value="", width=200, css_classes=["stream"])
        zoom_out = Button(label="All steps")
        zoom_out.on_click(self._show_all_steps)
        self._stage.on_change("value", lambda attr, old, new: self._change_stage(new))
        self._plots.on_change("active", lambda attr, old, new: self._toggled(new))
        self._filter.on_change("value_input", lambda attr, old, new: self._draw_heat_maps())
        self._streams.on_change("value", lambda attr, old, new: self._open_stream(new))
        for end in ("start", "end"):
            context.axis.range.on_change(end, lambda attr, old, new: self._zoomed())

        self._title, self._explanation, self._hint = (
            text_box(),
            text_box(),
            text_box(message(_HINT)),
        )
        controls = line(self._stage, self._plots, self._filter, self._streams, zoom_out)
        top = box(self._title, self._polling.status, controls)
        self._overview = box(self._loss.layout)
        self._step = box(self._explanation, self._explaining.status, visible=False)
        self._details = box(visible=False)
        root = box(top, self._overview, self._step, box(self._hint, self._details), css=_LAYOUT)
        document.title, document.template = self._name, _TEMPLATE
        document.add_root(root)
        document.add_periodic_callback(self._poll, _POLL_MILLISECONDS)
        document.on_session_destroyed(lambda _: self._stop())
        self._poll()

    @property
    def _name(self) -> str:
        return html.printable(Path(self._context.run.reader.path).name)

    @cached_property
    def _layer(self) -> LayerView:
        return LayerView(self._context)

    @cached_property
    def _tensor(self) -> TensorView:
        return TensorView(self._context)

    def _add_details(self) -> None:
        """Build the right side. That takes time, so it comes after the first screen."""
        self._details.elements = [self._layer.layout, self._tensor.layout]

    def _stop(self) -> None:
        for job in self._context.jobs:
            job.cancel()

    def _poll(self) -> None:
        """Look for new steps, unless that would keep interrupting a long read."""

        def read(_: Progress) -> Iterator[RunState]:
            run = self._follower.refresh()
            run.groups  # noqa: B018  (reads files, which the page's own thread must not)
            yield run

        if any(job.is_busy for job in self._context.jobs):
            return
        self._polling.start(read, self._show_run, quietly=self._is_ready)
        if self._is_ready:
            self._add_details()

    def _show_run(self, run: RunState | None) -> None:
        context = self._context
        if not run or (self._is_ready and run is context.run):
            return
        context.run, notes = run, summary.notes(run.reader)
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"lightning-tap info lists {len(notes) - _MOST_NOTES} more."]
        size = f'<span class="faint">{html.text(summary.total(run.reader))}</span>'
        self._title.text = f"<h1>{html.text(self._name)}{size}</h1>"
        self._title.text += message(" ".join(notes), "note") if notes else ""
        self._list_streams()
        if not run.groups:
            self._title.text += message("The run has no steps yet. They will appear here.", "note")
            return

        stages = sorted({group.stage for group in run.groups}, key=(*STAGES, "").index)
        self._stage.update(options=[(s, s or "saved") for s in stages], visible=len(stages) > 1)
        if not self._is_ready or context.stage not in stages:
            self._change_stage(stages[0], anew=True)
            return
        self._list_plots()
        self._span_steps()
        self._draw_steps()
        if context.layer:
            self._tensor.draw()

    def _list_streams(self) -> None:
        """Offer every tensor once, under its stage and kind."""
        menu: dict[str, dict[str, str]] = {"": {"Open any stream": ""}}
        for group, sources in self._context.run.groups.items():
            entries = menu.setdefault(f"{group.stage}/{group.kind}" if group.stage else "saved", {})
            for source in sources:
                key = html.printable(str(source.stream))
                self._sources[key] = source
                entries.setdefault(html.printable(source.name), key)
        self._streams.options = {
            title: [(key, label) for label, key in entries.items()]
            for title, entries in menu.items()
        }

    def _change_stage(self, stage: str, anew: bool = False) -> None:
        context = self._context
        if stage == context.stage and not anew:
            return
        self._is_ready = False
        self._stop()
        if context.layer:
            self._tensor.unit.choose(None)
        context.stage, context.step, context.layer, self._stage.value = stage, None, None, stage
        context.axis.chosen.data = {"step": []}
        self._details.visible = self._step.visible = False
        self._hint.visible = True
        self._list_plots()
        self._steps = range(0)
        self._span_steps()
        self._is_ready = True
        self._draw_steps()

    def _list_plots(self) -> None:
        """Offer every heat map. Those without data are faint, and say what to record."""
        groups = [group for group in self._context.run.groups if group.stage == self._context.stage]
        own = {name for group in groups for name in catalog.plots_of(group)}
        names = [name for name in catalog.PLOTS if name != "loss"] + sorted(own - {*catalog.PLOTS})
        if not self._is_ready and not own.intersection(self._shown):
            kinds = [name for name in names if name in own and name not in catalog.DERIVED]
            self._shown = kinds[:2] or ["output"]
        self._shown = [name for name in names if name in self._shown]
        self._plots.update(labels=names, active=[names.index(name) for name in self._shown])
        lacking = (number for number, name in enumerate(names, 1) if name not in own)
        faint = "".join(f".bk-btn:nth-child({number}) {{ color: #a3a8b1 }}" for number in lacking)
        self._plots.stylesheets = [_TOGGLES + faint]

    def _toggled(self, active: list[int]) -> None:
        old, self._shown = self._shown, [self._plots.labels[number] for number in sorted(active)]
        self._draw_heat_maps(up_to_date=old)

    def _span_steps(self) -> None:
        """Let the axis reach over the stage's steps. It grows with them, unless it is zoomed in."""
        context, axis = self._context, self._context.axis
        old, self._steps = self._steps, context.run.steps(context.stage)
        axis.range.bounds = self._steps.start - 0.5, self._steps.stop - 0.5
        if not old:
            self._show_all_steps()
        elif axis.range.end >= old.stop - 0.5:
            axis.range.end = self._steps.stop - 0.5
        triggers = context.run.reader.triggers
        axis.triggers.data = {"step": [t["step"] for t in triggers if t["stage"] == context.stage]}

    def _show_all_steps(self) -> None:
        self._context.axis.range.update(start=self._steps.start - 0.5, end=self._steps.stop - 0.5)

    def _zoomed(self) -> None:
        """Draw again once the axis has come to rest."""
        view = self._context.axis.view

        def draw() -> None:
            if self._is_ready and view == self._context.axis.view != self._view:
                self._draw_steps()

        self._context.document.add_timeout_callback(draw, _ZOOM_MILLISECONDS)

    def _draw_steps(self) -> None:
        """Draw all that has the axis of the steps."""
        self._view = self._context.axis.view
        self._loss.draw()
        self._draw_heat_maps()
        if self._context.layer:
            self._layer.draw()
            self._tensor.unit.draw()

    def _draw_heat_maps(self, up_to_date: Collection[str] = ()) -> None:
        if not self._is_ready:
            return
        for name, heat_map in self._heat_maps.items():
            if name not in self._shown:
                heat_map.job.cancel()
        for name in self._shown:
            if name not in self._heat_maps:
                self._heat_maps[name] = HeatMap(self._context, name)
            if name not in up_to_date:
                self._heat_maps[name].draw(self._filter.value_input.strip())
        maps = (self._heat_maps[name].layout for name in self._shown)
        self._overview.elements = [self._loss.layout, *maps]

    def _open_stream(self, name: str) -> None:
        if source := self._sources.get(name):
            self._streams.value = ""
            self._change_stage(source.stream.stage)
            self._choose_layer(source, None)

    def _choose_layer(self, layer: Source, step: int | None) -> None:
        is_new, self._context.layer = layer != self._context.layer, layer
        self._add_details()
        self._hint.visible, self._details.visible = False, True
        if step is None:
            self._tensor.draw()
        else:
            self._choose_step(step)
        if is_new:
            self._layer.draw()
            for heat_map in self._heat_maps.values():
                heat_map.mark_layer()

    def _choose_step(self, step: int) -> None:
        context = self._context
        context.step, context.axis.chosen.data = step, {"step": [step]}
        if context.layer:
            self._tensor.draw()
        if not (stage := context.stage):  # a DataSaver knows neither layers nor samples
            return
        reader, self._step.visible = context.run.reader, True
        self._explanation.text = heading(f"Step {step} of {stage}")

        def show(text: str | None) -> None:
            self._explanation.text = text or self._explanation.text

        self._explaining.start(lambda progress: [_explained(reader, step, stage, progress)], show)


def _explained(reader: RunReader, step: int, stage: str, progress: Progress) -> str:
    """Return the HTML of `explain`. Samples that it has nothing to rank by are just listed."""
    found, ids = explain(reader, step, stage, progress), SampleIds.of(reader.scan, stage)
    lines = [heading(found.title), *section_lines(found)]
    if ids and not found.samples:
        batches = {rank: ids.at(step, rank) for rank in ids.ranks(step)}
        lines[1:1] = [
            message(f"Sample ids on rank {rank}: {own}", "") for rank, own in batches.items()
        ]
    return "".join(lines)
