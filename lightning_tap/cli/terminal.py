"""What the commands print. It may quote someone else's run, which must not steer the terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from lightning_tap.errors import escape_controls


class _EscapedOutput:
    def __init__(self, file: TextIO) -> None:
        # rich writes straight to an attribute of this name, so its progress bars keep working.
        self.rich_proxied_file = file

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(escape_controls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


@contextmanager
def escaped_output() -> Iterator[None]:
    """Within the block, `print` shows control characters in place of sending them."""
    out: Any = _EscapedOutput(sys.stdout)
    err: Any = _EscapedOutput(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield
