"""Undoing hooks, patches, threads and locks."""

from collections.abc import Callable
from contextlib import ExitStack

from lightning_tap._compat.signals import signals_held


class UndoStack:
    """An `ExitStack` that holds signals back while it closes.

    Hold them back as well while you acquire something and push what releases it.
    """

    def __init__(self) -> None:
        self._actions = ExitStack()

    def push(self, action: Callable[[], object]) -> None:
        """Add an action, which will run before those that were added earlier."""
        self._actions.callback(action)

    def close(self) -> None:
        """Run all actions, even if some of them raise."""
        with signals_held():
            self._actions.close()
