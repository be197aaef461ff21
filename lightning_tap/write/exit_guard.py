"""Closing a writer that is still open when the process exits, or is told to."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from types import FrameType

from lightning_tap._compat.signals import get_handler, in_main_thread, set_handler

_HANDLER_SECONDS = 2.0  # a launcher kills a rank five seconds after its SIGTERM


class ExitGuard:
    """Looks after one writer.

    Args:
        close: Called when the process exits.
        rescue: Called on another thread, if SIGTERM has to end a process whose main thread hangs.
        disown: Called in a child that is forked from the process.
    """

    def __init__(
        self, close: Callable[[], None], rescue: Callable[[], None], disown: Callable[[], None]
    ) -> None:
        self.rescue, self.disown = rescue, disown
        self._close = close
        self._finalizer: Finalize | None = None

    def install(self) -> None:
        """Start to guard."""
        _guards.append(self)
        # Unlike atexit, this also runs in the processes of ddp_spawn and ddp_fork, and it never
        # runs in a child that merely inherited it.
        self._finalizer = Finalize(None, self._close, exitpriority=100)
        if in_main_thread() and not _handlers and get_handler(signal.SIGTERM) == signal.SIG_DFL:
            _handlers.append(_SigtermHandler())

    def cancel(self) -> None:
        """Undo it all, or as much as was done. Only the main thread can restore SIGTERM."""
        if self._finalizer:
            self._finalizer.cancel()
        with suppress(ValueError):
            _guards.remove(self)
        if _handlers and not _guards and in_main_thread():
            _handlers.pop().remove()


class _SigtermHandler:
    """Turns SIGTERM, which would skip the exit handlers, into a `SystemExit`.

    Python can't run a handler while the main thread waits in C++, as `backward` does on a GPU that
    hangs. But it writes the signal's number to the wakeup socket at once. So a thread listens
    there, and ends the process if the handler doesn't run, as SIGTERM would have without us.
    """

    def __init__(self) -> None:
        self._has_run = threading.Event()
        self._receiver, self._sender = socket.socketpair()
        self._sender.setblocking(False)
        self._earlier_fd = signal.set_wakeup_fd(self._sender.fileno(), warn_on_full_buffer=False)
        self._process = os.getpid()
        set_handler(signal.SIGTERM, self)
        self._thread = threading.Thread(target=self._listen, name="tap-sigterm", daemon=True)
        self._thread.start()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._has_run.set()
        if get_handler(number) is self:
            set_handler(number, signal.SIG_DFL)  # a second one ends the process at once
        raise SystemExit(128 + number)

    def remove(self) -> None:
        """Put back the handler and the wakeup socket, unless someone has replaced ours."""
        if get_handler(signal.SIGTERM) is self:
            set_handler(signal.SIGTERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) == self._sender.fileno():
            current = self._earlier_fd
        with suppress(OSError, ValueError):  # its owner may have closed it
            signal.set_wakeup_fd(current)
        if os.getpid() == self._process:
            self._has_run.set()
            self._sender.shutdown(socket.SHUT_WR)
            self._thread.join()
        self._sender.close()
        self._receiver.close()

    def _listen(self) -> None:
        while numbers := self._receiver.recv(64):
            with suppress(OSError):
                os.write(self._earlier_fd, numbers)  # asyncio gets its signals this way
            if signal.SIGTERM in numbers and self._is_stuck():
                for guard in _guards.copy():
                    guard.rescue()
                if not self._has_run.is_set():
                    os._exit(128 + signal.SIGTERM)

    def _is_stuck(self) -> bool:
        """Wait for the handler. While signals are held, or another has its place, it is not due."""
        return self._is_next() and not self._has_run.wait(_HANDLER_SECONDS) and self._is_next()

    def _is_next(self) -> bool:
        handler: object = signal.getsignal(signal.SIGTERM)
        return handler is self


_guards: list[ExitGuard] = []
_handlers: list[_SigtermHandler] = []


def _after_fork() -> None:
    while _guards:
        _guards.pop().disown()
    if _handlers:
        _handlers.pop().remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
