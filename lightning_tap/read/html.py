"""HTML tables, for notebooks and reports. Names come from files, so all of them are escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from lightning_tap.read.records import Records

_RECORDS = 10
_ALWAYS, _NEVER = ("step", "epoch", "batch_idx"), ("start", "stop", "order")


def printable(name: str) -> str:
    """Escape the control characters and the invisible characters in a name."""
    return name if name.isprintable() else repr(name)


def text(value: object) -> str:
    """Escape a value for HTML, and for the MathJax of a notebook."""
    return escape(printable(str(value))).replace("$", "<span>$</span>")


def table(heads: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Lay out values, all as text."""

    def line(tag: str, cells: Sequence[Any]) -> str:
        return "".join(f'<{tag} style="text-align: left">{text(cell)}</{tag}>' for cell in cells)

    body = "\n".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    return f"<table><thead><tr>{line('th', heads)}</tr></thead><tbody>\n{body}</tbody></table>"


def of_records(records: Records, heading: str) -> str:
    """Show the index, or its two ends, without the columns that hold only defaults."""
    heads = [
        name
        for name in records.table.dtype.names or ()
        if name not in _NEVER
        and not name.startswith("dim")
        and (records.table[name] >= (0 if name in _ALWAYS else 1)).any()
    ]

    def row(index: int | None) -> list[Any]:
        if index is None:
            return ["…"] * (len(heads) + 2)
        info = records.part(index).info
        shape = records.shape(index) if info.torch_dtype else ""
        return [*(records.table[name][index] for name in heads), shape, info.torch_dtype or "json"]

    rows = map(row, both_ends(len(records), _RECORDS))
    return f"<p>{text(heading)}</p>{table([*heads, 'shape', 'dtype'], rows)}"


def both_ends(count: int, most: int) -> list[int | None]:
    """Return the indexes to show, with None for those in the middle that are left out."""
    if count <= most:
        return list(range(count))
    return [*range(most // 2), None, *range(count - most // 2, count)]
