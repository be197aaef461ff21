"""Undoing what was set up, also when Ctrl-C or a signal arrives in the middle of it."""

from collections.abc import Callable


class UndoStack:
    """Like `ExitStack`, but an action that an exception interrupts is run once more.

    So each action must be safe to repeat. Push it before acquiring what it releases, since an
    interrupt can come between any two calls.
    """

    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] = []

    def push(self, action: Callable[[], object]) -> None:
        """Add an action, which will run before those that were added earlier."""
        self._actions.append(action)

    def close(self) -> None:
        """Run all actions, and then raise the first exception that any of them met."""
        first_error, failed = None, None
        while self._actions:
            action = self._actions[-1]
            try:
                action()
            except BaseException as error:
                first_error = first_error or error
                if action is not failed:
                    failed = action
                    continue
            del self._actions[-1:]
        if first_error:
            raise first_error
