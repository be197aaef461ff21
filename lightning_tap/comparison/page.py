"""A comparison as one HTML file."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from lightning_tap.analysis.report.document import document
from lightning_tap.comparison.pairing import Unpaired
from lightning_tap.comparison.plot import ErrorGrid, draw
from lightning_tap.read import html

_UNPAIRED_HEADS = ("stream", "unpaired", "in run", "count", "first step", "last step", "shapes")
_HOW_TO_READ = (
    "The rows are in the order of execution. The left panel shows ‖A - B‖ / ‖A‖. The right one "
    "divides it by the error that the record's inputs, its past and its dtypes explain, and orange "
    "is more than rounding explains. Only the first divergence is a finding: later ones follow "
    "from it."
)


def write_page(
    target: Path,
    paths: tuple[str, str],
    lines: Sequence[tuple[str, str]],
    grids: dict[str, ErrorGrid],
    first: tuple[str, int] | None,
    horizons: dict[str, int],
    unpaired: Sequence[Unpaired],
) -> None:
    """Write the page. Each of `lines` is a style and a text, and the mappings are by stage."""
    title = " against ".join(html.text(Path(path).name) for path in paths)
    body = [f"<h1>{title}</h1>"]
    body.append(f'<p class="faint">A is {html.text(paths[0])}, and B is {html.text(paths[1])}.</p>')
    body += [f'<p class="{style}">{html.text(line)}</p>' for style, line in lines]
    body.append(f'<p class="faint">{_HOW_TO_READ}</p>')
    for stage, grid in grids.items():
        by_kind = defaultdict(list)
        for stream in grid.streams:
            by_kind[stream.split("/")[1] if stage else ""].append(stream)
        body.append(f"<h2>{stage or 'saved'}</h2>")
        if len(by_kind) > 1:
            body += ["<h3>All streams</h3>", draw(grid, first, horizons.get(stage)).svg()]
        for kind, streams in by_kind.items():
            if len(streams) > 2 or len(by_kind) == 1:
                picture = draw(grid.select(streams), first, horizons.get(stage))
                body += [f"<h3>{html.text(kind)}</h3>", picture.svg()]
    if unpaired:
        body += ["<h2>Not compared</h2>", html.table(_UNPAIRED_HEADS, map(astuple, unpaired))]
    target.write_text("\n".join(document(title, body)), "utf-8", "backslashreplace")
