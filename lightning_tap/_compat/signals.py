"""Delaying Python's signal handlers, which can otherwise raise between any two calls.

Blocking a signal would not do: it would go to another thread, and Python would still run its
handler on the main thread. So the handlers themselves are replaced for a while.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec

P = ParamSpec("P")

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_waiting: dict[int, Any] = {}
"""The signals that have arrived, each with the handler that it had then."""
_is_holding = False


@contextmanager
def signals_held() -> Iterator[None]:
    """Run the handlers of Ctrl-C, SIGTERM and a scheduler's signals only after the block.

    A signal that arrives a second time is handled at once, so a block that hangs can be left.
    """
    global _is_holding
    if _is_holding or not in_main_thread():
        yield
        return
    try:
        _is_holding = True
        for number in _SIGNALS:
            if callable(handler := get_handler(number)):
                set_handler(number, handler)
        yield
    finally:
        _is_holding = False
        with ExitStack() as deliveries:  # each handler runs, even if an earlier one raises
            while _waiting:
                number, handler = _waiting.popitem()
                deliveries.callback(handler, number, None)
            for number in _SIGNALS:
                if isinstance(delayed := signal.getsignal(number), _Delayed):
                    signal.signal(number, delayed.handler)


def uninterrupted(function: Callable[P, None]) -> Callable[P, None]:
    """Hold signals while a function runs, and run it even if one comes before they are held."""

    @wraps(function)
    def held(*args: P.args, **kwargs: P.kwargs) -> None:
        has_begun = False
        try:
            with signals_held():
                has_begun = True
                function(*args, **kwargs)
        except BaseException:
            if not has_begun:
                with signals_held():
                    function(*args, **kwargs)
            raise

    return held


def is_signal_waiting() -> bool:
    """Say whether a signal has arrived and is being held."""
    return bool(_waiting)


def get_handler(number: int) -> Any:
    """As `signal.getsignal`, but also while signals are held."""
    handler = signal.getsignal(number)
    return handler.handler if isinstance(handler, _Delayed) else handler


def set_handler(number: int, handler: Any) -> None:
    """As `signal.signal`, but also while signals are held."""
    signal.signal(number, _Delayed(handler) if _is_holding and callable(handler) else handler)


def in_main_thread() -> bool:
    """Say whether this is the only thread that runs and installs signal handlers."""
    return threading.current_thread() is threading.main_thread()


class _Delayed:
    """Stands in for a handler while signals are held."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_holding and number not in _waiting:
            _waiting[number] = self.handler
        else:
            _waiting.pop(number, self.handler)(number, frame)
