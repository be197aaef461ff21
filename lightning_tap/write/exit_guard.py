"""Closing a writer that is still open when the process exits."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize
from types import FrameType


class ExitGuard:
    """Calls `close` when the process exits, and `disown` in a child that is forked from it.

    An unhandled SIGTERM would skip the exit handlers, so it is turned into a SystemExit.
    """

    def __init__(self, close: Callable[[], None], disown: Callable[[], None]) -> None:
        self._close, self._disown = close, disown
        self._finalizer: Finalize | None = None

    def install(self) -> None:
        """Start to guard."""
        _guards[self] = self._disown
        # Unlike atexit, this also runs in the processes of ddp_spawn and ddp_fork, and it never
        # runs in a child that merely inherited it.
        self._finalizer = Finalize(None, self._close, exitpriority=100)
        if _in_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _terminate)

    def cancel(self) -> None:
        """Undo it all, or as much as was done."""
        if self._finalizer:
            self._finalizer.cancel()
        _guards.pop(self, None)
        _release_sigterm()


_guards: dict[ExitGuard, Callable[[], None]] = {}


def _terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
    raise SystemExit(128 + number)


def _release_sigterm() -> None:
    if not _guards and _in_main_thread() and signal.getsignal(signal.SIGTERM) is _terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _after_fork() -> None:
    while _guards:
        _guards.popitem()[1]()
    _release_sigterm()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def sigterm_postponed(wanted: bool) -> Iterator[None]:
    """Delay one SIGTERM until the end of the block.

    When a rank dies, the others get an exception and, while they commit, their launcher's SIGTERM.
    """
    handler, arrived = signal.getsignal(signal.SIGTERM), []
    if not (wanted and callable(handler) and _in_main_thread()):
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        signal.signal(number, handler)
        arrived.append(number)

    signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, handler)
        if arrived:
            signal.raise_signal(signal.SIGTERM)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
