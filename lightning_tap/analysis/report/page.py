"""The report: one HTML file that needs nothing else."""

import os
from dataclasses import dataclass, field
from html import escape
from itertools import compress
from pathlib import Path

import numpy as np

from lightning_tap.analysis import summary
from lightning_tap.analysis.explain import Explanation, explain_triggers
from lightning_tap.analysis.nonfinite import NonFinite, first_nonfinite
from lightning_tap.analysis.report import catalog, plots
from lightning_tap.analysis.report.document import checked_target, document, section_lines
from lightning_tap.analysis.report.drawing import Picture
from lightning_tap.analysis.report.survey import Survey, groups_of, survey, work_of
from lightning_tap.config.values import STAGES
from lightning_tap.errors import TapError
from lightning_tap.read import html
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.read.reader import RunReader

_MOST_EXPLAINED = 10
_MOST_ROWS = 200  # in one picture, which takes 50 kB a row while it is drawn


@dataclass
class Findings:
    """What a report says. `plots` has each as "stage/name"."""

    path: Path
    plots: list[str] = field(default_factory=list)
    first_nonfinite: NonFinite | None = None
    errors: list[str] = field(default_factory=list)


def write_report(
    reader: RunReader, path: str | os.PathLike[str] | None, unit_axis: int | None, progress: bool
) -> Findings:
    """Read the whole run and write the page. A damaged stream is named in it, and left out."""
    findings = Findings(_target(reader, path))
    groups = groups_of(reader)
    wanted = {key: catalog.wanted_for(catalog.plots_of(key), unit_axis) for key in groups}
    work = sum(work_of(reader, groups[key], wanted[key]) for key in groups)
    drawn, suspects = {}, []
    with progress_bar("Reading", work, progress) as advance:
        # Recorded updates come last: their ratios replace those from changes of state.
        for group in sorted(groups, key=lambda group: group.kind == "update"):
            formulas = catalog.formulas_for(catalog.plots_of(group))
            found = survey(
                reader, groups[group], catalog.ALL_STEPS, wanted[group], formulas, advance
            )
            # A NaN in the padding is in no sum, so every stream has to be searched.
            everything = [str(source.stream) for source in groups[group]]
            suspects += everything if reader.has_masks else found.suspects
            findings.errors += found.errors
            for name in catalog.plots_of(group):
                if section := _section(reader, name, found):
                    drawn[group.stage, name] = section
        try:
            findings.first_nonfinite = first_nonfinite(reader, suspects)
        except TapError as error:  # in a tensor that its stats stood in for
            findings.errors.append(str(error))
        try:
            explanations = explain_triggers(reader, _MOST_EXPLAINED)
        except TapError as error:
            explanations = []
            if str(error) not in findings.errors:
                findings.errors.append(str(error))

    pictures = {key: drawn[key] for key in sorted(drawn, key=_position)}
    findings.plots = [_anchor(*key) for key in pictures]
    lines = _page(reader, findings, pictures, explanations)
    with findings.path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(f"{line}\n" for line in lines)
    return findings


def _section(reader: RunReader, name: str, found: Survey) -> tuple[catalog.Plot, str] | None:
    """Draw a plot. A share or a ratio that is always zero gets no row, and is counted instead."""
    if not (cells := plots.cells_of(name, found)):
        return None
    plot = catalog.plot_named(name, found.has_only_scalars)
    if name in catalog.DERIVED:
        kept = np.array(((cells.values > 0) | cells.bad).any(1))
        if name == "zeros" and not kept.any():
            return None
        if blank := len(kept) - kept.sum():
            note = f"Rows that are zero at every step are left out: {blank} of {len(kept)}."
            plot = plot._replace(remark=f"{plot.remark} {note}".strip())
        rows = list(compress(cells.rows, kept))
        cells = cells._replace(rows=rows, values=cells.values[kept], bad=cells.bad[kept])
    pictures = plots.draw(reader, name, found, cells, _MOST_ROWS) if cells.rows else ()
    return plot, "\n".join(map(_as_svg, pictures))


def _as_svg(picture: Picture) -> str:
    svg = picture.svg()
    picture.clear()  # a figure is full of reference cycles, and would wait for the collector
    return svg


def _position(key: tuple[str, str]) -> tuple[int, int, str]:
    stage, name = key
    return (*STAGES, "").index(stage), list(catalog.PLOTS).index(name.partition("@")[0]), name


def _target(reader: RunReader, path: str | os.PathLike[str] | None) -> Path:
    """Check the path now, since reading may take long."""
    if path is None:
        path = f"{_name(reader).removesuffix('.zarr')}-report.html"
    return checked_target(path)


def _name(reader: RunReader) -> str:
    return Path(reader.path).name or "run"


def _anchor(stage: str, name: str) -> str:
    return f"{stage}/{name}" if stage else name


def _page(
    reader: RunReader,
    findings: Findings,
    pictures: dict[tuple[str, str], tuple[catalog.Plot, str]],
    explanations: list[Explanation],
) -> list[str]:
    streams, title = summary.summarize(reader), html.text(_name(reader))
    body = [f"<h1>{title}</h1>", f'<p class="faint">{html.text(summary.total(reader))}</p>']
    body += [f'<p class="{tone}">{words}</p>' for tone, words in _verdicts(reader, findings)]
    for explanation in explanations:
        body += [f"<h2>{html.text(explanation.title)}</h2>", *section_lines(explanation)]
    for stage in dict.fromkeys(stage for stage, _ in pictures):
        names = [name for of, name in pictures if of == stage]
        links = (f'<a href="#{escape(_anchor(stage, name))}">{escape(name)}</a>' for name in names)
        body += [f"<h2>{stage or 'saved'}</h2>", f"<nav>{' '.join(links)}</nav>"]
        for name in names:
            plot, svg = pictures[stage, name]
            body.append(f'<h3 id="{escape(_anchor(stage, name))}">{escape(plot.title)}</h3>')
            if plot.remark:
                body.append(f'<p class="faint">{escape(plot.remark)}</p>')
            body.append(svg)
    if not pictures:
        body.append("<p>There is nothing to plot: no loss, activations, gradients or weights.</p>")
    body.append("<h2>Streams</h2>")
    for kind, lines in summary.by_kind(reader, streams).items():
        table = html.table(summary.HEADS, map(summary.cells, lines))
        body.append(f"<details><summary>{html.text(kind)}</summary>{table}</details>")
    return document(title, body)


def _verdicts(reader: RunReader, findings: Findings) -> list[tuple[str, str]]:
    """Return what to know first: for each, a style and HTML."""
    scope = " in what could be read" if findings.errors else ""
    if first := findings.first_nonfinite:
        stream = f"<code>{html.text(first.stream)}</code>"
        where = f"{stream} at step {first.step}, rank {first.rank}, call {first.call}"
        verdicts = [("bad", f"The first NaN or infinity{scope} is in {where}.")]
    else:
        verdicts = [("good", f"No NaN or infinity was found{scope}.")]
    verdicts += [("bad", html.text(error)) for error in findings.errors]
    return verdicts + [("note", html.text(note)) for note in summary.notes(reader)]
