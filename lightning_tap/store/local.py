"""A store in a folder of this machine, or of a file system that it has mounted."""

import os
import shutil
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from lightning_tap.errors import warn
from lightning_tap.store.base import TEMPORARY, Bytes, Store

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)


class LocalStore(Store):
    """Replaces a file by renaming a temporary one, and locks with flock."""

    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser().absolute()
        self.path = str(self._root)
        self._temporary = f".{os.urandom(4).hex()}{TEMPORARY}"  # ranks share some files
        self._locked: IO[bytes] | None = None
        self._lock_status: os.stat_result

    def get(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        try:
            with open(f"{self.path}/{key}", "rb") as file:  # noqa: PTH123
                size = os.fstat(file.fileno()).st_size  # a damaged index may ask for any range
                file.seek(min(offset, size))
                return file.read(min(length, size))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def put(self, key: str, *pieces: Bytes) -> None:
        # Text in place of pathlib: this runs once a chunk, holding the GIL that training needs.
        path = f"{self.path}/{key}"
        temporary = path + self._temporary
        self._check_still_ours()
        try:
            _write_file(temporary, pieces)
            os.replace(temporary, path)  # noqa: PTH105
        except OSError:
            with suppress(OSError):
                Path(temporary).unlink()
            raise

    def _check_still_ours(self) -> None:
        # Another job may have made a new run where ours was, and our lock went with the old one.
        if locked := self._locked:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.stat(locked.name), self._lock_status):  # noqa: PTH116
                    return
            raise FileNotFoundError("the run was moved, deleted or replaced while being written")

    def make_folder(self, key: str) -> None:
        # No parents below the root: a run that was deleted must fail, not grow back in part.
        self._check_still_ours()
        (self._root / key).mkdir(parents=not key, exist_ok=True)

    def children(self, key: str = "") -> list[str]:
        try:
            return sorted(child.name for child in (self._root / key).iterdir())
        except FileNotFoundError:
            return []

    def delete(self, key: str) -> None:
        folder = self._root / key
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder)

    def for_zarr(self) -> Any:
        import zarr.storage

        return zarr.storage.LocalStore(self._root, read_only=True)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    def lock(self, key: str, content: bytes) -> bool:
        if sys.platform == "win32":
            return super().lock(key, content)
        import fcntl

        # Never replaced: a lock belongs to the file, not to its name.
        file = (self._root / key).open("ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        except OSError as error:
            warn(f"{self.path} can't be locked ({error}): let no second job write to it")
        self._lock_status, self._locked = os.fstat(file.fileno()), file
        _LOCK_HOLDERS.add(self)
        if self.get(key) != content:
            file.truncate(0)
            file.write(content)
        return True

    def unlock(self) -> None:
        if self._locked:
            self._locked.close()
            self._locked = None


def _write_file(path: str, pieces: Sequence[Bytes]) -> None:
    """Write with as few system calls as can be: after each, training has to hand over the GIL."""
    file = os.open(path, _CREATE, 0o666)
    try:
        written = os.writev(file, pieces) if pieces and hasattr(os, "writev") else 0
        if written < sum(memoryview(piece).nbytes for piece in pieces):
            rest = memoryview(b"".join(pieces))[written:]
            while rest:
                rest = rest[os.write(file, rest) :]
    finally:
        os.close(file)


_LOCK_HOLDERS: weakref.WeakSet[Store] = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    # A DataLoader worker that outlives a killed job must not keep the job's run locked.
    for store in _LOCK_HOLDERS:
        store.unlock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
