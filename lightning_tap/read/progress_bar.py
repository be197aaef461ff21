"""Progress bars, for a terminal or a notebook."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from html import escape

from rich.console import Console
from rich.progress import DownloadColumn, MofNCompleteColumn, Progress, TransferSpeedColumn

Advance = Callable[[int], None]

_REDRAW_SECONDS = 0.3
_DELAY_SECONDS = 1.0


@contextmanager
def progress_bar(
    what: str, total: int, shown: bool = True, stays: bool = False, in_bytes: bool = True
) -> Iterator[Advance]:
    """Show a progress bar, and yield a function that advances it by some bytes or steps.

    The bar is removed at the end, and is not written to a log file, unless `stays` is set.
    """
    console = Console(stderr=True)
    if shown and console.is_jupyter:
        yield from _in_notebook(what, total)
        return
    amounts = [DownloadColumn(), TransferSpeedColumn()] if in_bytes else [MofNCompleteColumn()]
    columns = (*Progress.get_default_columns(), *amounts)
    hidden = not (shown and (stays or console.is_terminal))
    with Progress(*columns, console=console, transient=not stays, disable=hidden) as bar:
        task = bar.add_task(what, total=total)
        yield lambda count: bar.advance(task, count)


@contextmanager
def bar_if_slow(
    what: str, bytes_left: Callable[[], int], shown: bool
) -> Iterator[Callable[[], None]]:
    """Yield a function to call now and then while waiting. After a second, it shows a bar."""
    left, appears = bytes_left(), time.monotonic() + _DELAY_SECONDS
    advance: Advance | None = None

    def tick() -> None:
        nonlocal left, advance
        if shown and time.monotonic() > appears:
            advance = advance or bar.enter_context(progress_bar(what, left, stays=True))
            before, left = left, bytes_left()
            advance(before - left)

    with ExitStack() as bar:
        yield tick
        tick()


def _in_notebook(what: str, total: int) -> Iterator[Advance]:
    """Draw an HTML bar. Rich and tqdm would both need ipywidgets for one."""
    from IPython.display import display

    done, drawn, handle = 0, time.monotonic(), None

    def advance(count: int) -> None:
        nonlocal done, drawn, handle
        done += count
        if time.monotonic() - drawn >= _REDRAW_SECONDS:
            bar = {
                "text/html": f'{escape(what)} <progress value="{done}" max="{total}"></progress>'
            }
            if handle:
                handle.update(bar, raw=True)
            else:
                handle = display(bar, raw=True, display_id=True)
            drawn = time.monotonic()

    try:
        yield advance
    finally:
        if handle:
            handle.update({"text/plain": ""}, raw=True)
