"""The private state of Python's locks."""

from _thread import RLock


def is_held(lock: RLock) -> bool:
    """Say whether this thread holds a lock, as it may in a signal handler."""
    return lock._is_owned()  # type: ignore[attr-defined]
