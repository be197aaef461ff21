"""A store in a folder of this machine, or of a file system that it has mounted."""

import os
import shutil
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from lightning_tap.errors import warn
from lightning_tap.store import syscalls
from lightning_tap.store.base import TEMPORARY, Bytes, Store


class LocalStore(Store):
    """Replaces a file by renaming a temporary one, and locks with flock.

    Paths are joined as text: this runs for each chunk, holding the GIL that training needs.
    """

    needs_syncs = True

    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser().absolute()
        self.path = str(self._root)
        self._temporary = f".{os.urandom(4).hex()}{TEMPORARY}"  # ranks share some files
        self._can_write_directly = True
        self._lock_file: IO[bytes] | None = None
        self._lock_status: os.stat_result | None = None

    def get(self, key: str) -> bytes | None:
        try:
            with open(f"{self.path}/{key}", "rb", buffering=0) as file:  # noqa: PTH123
                return file.read()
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
        path = self._writable(key)
        temporary = path + self._temporary
        try:
            syscalls.write(temporary, 0, b"".join(pieces), os.O_TRUNC, sync=True)
            syscalls.replace(temporary, path)
        except OSError:
            with suppress(OSError):
                Path(temporary).unlink()
            raise

    def write_new(self, key: str, content: memoryview, direct: bool = False) -> None:
        """Write a file that no reader looks for yet, without syncing it.

        With `direct`, the content must start an `aligned_buffer`, and stays out of the page cache.
        """
        path = self._writable(key)
        try:
            if direct:
                whole_pages = len(content) - len(content) % syscalls.PAGE_BYTES
                self._write_past_cache(path, 0, content[:whole_pages], os.O_TRUNC)
                syscalls.write(path, whole_pages, content[whole_pages:])
            else:
                syscalls.write(path, 0, content, os.O_TRUNC)
        except OSError:
            with suppress(OSError):
                Path(path).unlink()
            raise

    def write_at(
        self, key: str, offset: int, content: Bytes, direct: bool = False, evict: bool = False
    ) -> None:
        """Write into a file, which is made if it is missing, without syncing it.

        With `direct`, the offset and the length must be whole pages as well. With `evict`, what
        was written before leaves the page cache as soon as it is on disk.
        """
        if direct:
            self._write_past_cache(self._writable(key), offset, content)
        else:
            syscalls.write(self._writable(key), offset, content, evict=evict)

    def sync_file(self, key: str) -> None:
        """Make a file's content durable, and drop it from the page cache."""
        syscalls.sync_file(self._writable(key))

    def sync_folder(self, key: str) -> None:
        syscalls.sync_folder(f"{self.path}/{key}")

    def rename(self, source: str, target: str) -> None:
        """Replace a file atomically by another."""
        syscalls.replace(self._writable(source), f"{self.path}/{target}")

    def make_folder(self, key: str) -> None:
        if key:  # without its parents: a run that was deleted must fail, not grow back in part
            Path(self._writable(key)).mkdir(exist_ok=True)
            return
        missing = list(takewhile(lambda f: not f.exists(), [self._root, *self._root.parents]))
        self._root.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            with suppress(PermissionError):  # a parent may be writable and yet not readable
                syscalls.sync_folder(str(folder.parent))

    def children(self, key: str = "") -> list[str]:
        try:
            return sorted(child.name for child in (self._root / key).iterdir())
        except FileNotFoundError:
            return []

    def files_under(self, key: str) -> list[str]:
        top = self._root / key
        if top.is_symlink():
            return [key]
        found = []
        for folder, folders, files in os.walk(top):
            links = [name for name in folders if Path(folder, name).is_symlink()]
            prefix = Path(folder).relative_to(self._root).as_posix()
            found += [f"{prefix}/{name}" for name in files + links]
        return found

    def remove(self, key: str) -> None:
        Path(self._writable(key)).unlink(missing_ok=True)

    def remove_all(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.remove(key)
        folders = {parent for key in keys for parent in Path(key).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds something else
                (self._root / folder).rmdir()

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
        # The lock has a file of its own, since on SMB no one else can read a file that is locked.
        if sys.platform != "win32":
            if not self._flock(self._root / f"{key}.lock"):
                return False
            if _is_locked(self._root / key):  # as version 0.1.0 locks a run
                self.unlock()
                return False
        if self.get(key) != content:
            self.put(key, content)
        return True

    def unlock(self) -> None:
        if file := self._lock_file:
            try:
                if self._holds_lock():
                    with suppress(OSError):
                        Path(file.name).unlink()
            finally:
                self.forget_lock()

    def forget_lock(self) -> None:
        """Close the lock's file, and leave it in place."""
        if file := self._lock_file:
            file.close()
        self._lock_file = self._lock_status = None

    def _flock(self, path: Path) -> bool:
        import fcntl

        _LOCK_HOLDERS.add(self)
        # A holder deletes the file as it leaves, so the one that was opened may be gone by now.
        while not self._holds_lock():
            self.forget_lock()
            self._lock_file = file = path.open("ab", buffering=0)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.forget_lock()
                return False
            except OSError as error:
                warn(f"{self.path} can't be locked ({error}): let no second job write to it")
            self._lock_status = os.fstat(file.fileno())
        return True

    def _holds_lock(self) -> bool:
        if (file := self._lock_file) and (status := self._lock_status):
            with suppress(FileNotFoundError, NotADirectoryError):
                return os.path.samestat(os.stat(file.name), status)  # noqa: PTH116
        return False

    def _writable(self, key: str) -> str:
        # Another job may have made a new run where ours was, and our lock went with the old one.
        if self._lock_status and not self._holds_lock():
            raise FileNotFoundError("the run was moved, deleted or replaced while being written")
        return f"{self.path}/{key}"

    def _write_past_cache(self, path: str, offset: int, content: Bytes, flags: int = 0) -> None:
        if self._can_write_directly and syscalls.try_direct_write(path, offset, content, flags):
            return
        self._can_write_directly = False
        syscalls.write(path, offset, content, flags, evict=True)


def _is_locked(path: Path) -> bool:
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


_LOCK_HOLDERS: weakref.WeakSet[LocalStore] = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    # A DataLoader worker that outlives a killed job must not keep the job's run locked.
    for store in _LOCK_HOLDERS:
        store.forget_lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
