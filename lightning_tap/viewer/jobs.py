"""Reading in the background, so that the page keeps answering."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from bokeh.document import Document

from lightning_tap.errors import NotRecordedError, TapError
from lightning_tap.viewer.widgets import message, text_box

T = TypeVar("T")

_REDRAW_SECONDS = 0.4


class _Cancelled(BaseException):
    """Unwinds work whose result is no longer wanted."""


class Progress:
    """Is called with the bytes that were read, out of `total`. It raises to end unwanted work."""

    def __init__(self, report: Callable[["Progress"], None]) -> None:
        self.done = self.total = 0
        self._report = report

    def __call__(self, count: int) -> None:
        self.done += count
        self._report(self)


class Job:
    """Does the reading for one part of the page. Starting it again cancels what it was doing.

    Attributes:
        status: Shows the progress, and then an error if there was one.
        is_busy: Whether the result of the last start is yet to be shown.
    """

    def __init__(self, document: Document, closed: threading.Event) -> None:
        self.status = text_box()
        self.is_busy = False
        self._document, self._closed = document, closed
        self._turn = 0
        self._one_at_a_time = threading.Lock()

    def start(
        self,
        work: Callable[[Progress], Iterable[T]],
        show: Callable[[T | None], None],
        quietly: bool = False,
    ) -> None:
        """Run `work` on a thread. `show` gets some of what it yields, and always the last.

        Only `show` may touch the page. If the work fails, it gets None. With `quietly`, the status
        doesn't change until the work reports progress or ends.
        """
        self._turn, self.is_busy = self._turn + 1, True
        if not quietly:
            self.status.text = "<progress></progress>"
        arguments = work, show, self._turn
        threading.Thread(target=self._run, args=arguments, name="tap-view", daemon=True).start()

    def cancel(self) -> None:
        """End the work at its next report of progress, and drop its results."""
        self._turn += 1
        self.is_busy, self.status.text = False, ""

    def _run(
        self, work: Callable[[Progress], Iterable[Any]], show: Callable[[Any], None], turn: int
    ) -> None:
        unshown: list[Any] = []
        due = time.monotonic() + _REDRAW_SECONDS

        def post(status: str, is_busy: bool) -> None:
            results, unshown[:] = unshown[:], []

            def update() -> None:
                if turn == self._turn:
                    self.status.text, self.is_busy = status, is_busy
                    for result in results:
                        show(result)

            if not self._closed.is_set():
                self._document.add_next_tick_callback(update)

        def report(progress: Progress) -> None:
            nonlocal due
            if turn != self._turn or self._closed.is_set():
                raise _Cancelled
            if time.monotonic() > due:
                share = f' value="{progress.done}" max="{progress.total}"' * bool(progress.total)
                post(f"<progress{share}></progress>", is_busy=True)
                due = time.monotonic() + _REDRAW_SECONDS

        status, progress = "", Progress(report)
        with self._one_at_a_time:
            try:
                progress(0)
                for result in work(progress):
                    unshown[:] = [result]
                    progress(0)
            except _Cancelled:
                return
            except Exception as error:
                if not isinstance(error, TapError):
                    logging.getLogger(__name__).exception("The viewer failed")
                unshown[:] = [None]
                status = message(error, "note" if isinstance(error, NotRecordedError) else "bad")
            post(status, is_busy=False)
