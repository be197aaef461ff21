"""Tables as plain strings."""

from io import StringIO

from rich.console import Console


def text_console(text: StringIO) -> Console:
    """Make a console that writes into `text`, with no colors, markup or folded lines.

    By default, rich would display in a notebook in place of writing, and obey FORCE_COLOR.
    """
    return Console(
        file=text,
        width=10_000,
        force_jupyter=False,
        force_terminal=False,
        markup=False,
        emoji=False,
    )
