"""A lock on a file system: a file that its holder locks with flock, and deletes at the end."""

import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

from lightning_tap.errors import warn


class FileLock:
    """One claim to a file. It holds no data, since on SMB no one else can read a locked file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self._status: os.stat_result | None = None
        _LOCKS.add(self)

    def acquire(self) -> bool:
        """Take the lock, unless its holder is alive."""
        if sys.platform == "win32":
            return True
        import fcntl

        # A holder deletes the file as it leaves, so the one that was opened may be gone by now.
        while not self._is_held():
            self.forget()
            self._file = file = self._path.open("ab", buffering=0)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.forget()
                return False
            except OSError as error:
                warn(f"{self._path} can't be locked ({error}): let no second job write to the run")
            self._status = os.fstat(file.fileno())
        return True

    def check(self) -> None:
        """Raise if the file is gone. Another job may have made a new run where ours was."""
        if self._status and not self._is_held():
            raise FileNotFoundError("the run was moved, deleted or replaced while being written")

    def release(self) -> None:
        """Delete the file, if it is still ours."""
        try:
            if self._is_held():
                with suppress(OSError):
                    self._path.unlink()
        finally:
            self.forget()

    def forget(self) -> None:
        """Close the file, and leave it in place."""
        if file := self._file:
            file.close()
        self._file = self._status = None

    def _is_held(self) -> bool:
        if status := self._status:
            with suppress(FileNotFoundError, NotADirectoryError):
                return os.path.samestat(self._path.stat(), status)
        return False


_LOCKS: weakref.WeakSet[FileLock] = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    # A DataLoader worker that outlives a killed job must not keep the job's run locked.
    for lock in _LOCKS:
        lock.forget()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
