"""What all HTML pages share: the style, the frame, and the check of where they go."""

import os
from collections.abc import Iterator
from pathlib import Path

from lightning_tap.analysis.explain import Explanation
from lightning_tap.errors import ConfigError
from lightning_tap.read import html

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #30343b; background: white;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 1.2rem; margin: 1.5rem 0 .5rem; border-bottom: 1px solid #d9dce1 }
h3 { font-size: 1rem; margin: .5rem 0 0 }
p { margin: .3rem 0 }
nav a { margin-right: 1rem; color: #1f5fa8; white-space: nowrap; text-decoration: none }
svg { display: block; width: 100%; height: auto }
code { overflow-wrap: anywhere }
table { border-collapse: collapse; font-size: 13px }
td, th { padding: .1rem 1.2rem .1rem 0; overflow-wrap: anywhere }
.faint { color: #69707c; font-size: 13px }
.good, .bad, .note { border-left: 4px solid #2e9e5b; padding: .2rem .7rem; background: #f5f6f8 }
.bad { border-color: #d7263d }
.note { border-color: #e0a100 }
"""
# Whatever a name may hold, the page runs no script and loads nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def checked_target(path: str | os.PathLike[str]) -> Path:
    """Raise a ConfigError unless a page can be written to this path."""
    target = Path(path).expanduser()
    if "://" in os.fspath(path) or target.is_dir() or not target.parent.is_dir():
        raise ConfigError(
            f"the report can't go to {os.fspath(path)!r}: name a local file in a folder that "
            "exists, such as report.html"
        )
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise ConfigError(f"there is no permission to write {target}: name another file")
    return target


def section_lines(explanation: Explanation) -> Iterator[str]:
    """Lay out the findings about a step, without their title."""
    for section in explanation.sections():
        yield f"<p>{html.text(section.text)}</p>"
        if section.rows:
            yield html.table(section.heads, section.rows)


def document(title: str, body: list[str]) -> list[str]:
    """Return the lines of a whole page. Both arguments are HTML."""
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{STYLE}</style>"
    )
    return [f'<!doctype html><html lang="en"><head>{head}</head><body>', *body, "</body></html>"]
