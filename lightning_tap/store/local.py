"""A store in a folder of this machine, or of a file system that it has mounted."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from lightning_tap.store import syscalls
from lightning_tap.store.base import TEMPORARY, Bytes, Store
from lightning_tap.store.flock import FileLock


class LocalStore(Store):
    """Replaces a file by renaming a temporary one, and locks with flock.

    Paths are joined as text: this runs for each chunk, holding the GIL that training needs.
    """

    _lock_suffix = ".lock"

    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser().absolute()
        self.path = str(self._root)
        self._temporary = f".{os.urandom(4).hex()}{TEMPORARY}"  # ranks share some files
        self._can_write_directly = True
        self._lock: FileLock | None = None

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
        syscalls.sync_file(f"{self.path}/{key}")

    def sync_folder(self, key: str) -> None:
        syscalls.sync_folder(f"{self.path}/{key}")

    def rename(self, source: str, target: str) -> None:
        """Replace a file atomically by another."""
        syscalls.replace(f"{self.path}/{source}", f"{self.path}/{target}")

    def make_folder(self, key: str) -> None:
        if key:  # without its parents: a run that was deleted must fail, not grow back in part
            with suppress(FileExistsError):
                os.mkdir(self._writable(key))  # noqa: PTH102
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
        # Folder by folder, so that a kill leaves no empty ones, which no listing of files shows.
        for folder, inside in groupby(sorted(keys), lambda key: Path(key).parent):
            for key in inside:
                self.remove(key)
            with suppress(OSError):  # it holds something else
                for each in (folder, *folder.parents)[:-1]:
                    (self._root / each).rmdir()

    def delete(self, key: str) -> None:
        folder = self._root / key
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder)

    def for_zarr(self) -> Any:
        import zarr.storage

        return zarr.storage.LocalStore(self._root, read_only=True)

    def real_path(self) -> str:
        return self._root.resolve().as_posix()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    def is_linked(self, key: str) -> bool:
        return (self._root / key).resolve() != self._root.resolve() / key

    def lock(self, key: str, rank: int = 0) -> bool:
        self._lock = FileLock(self._root / self._lock_file(key, rank))
        if not self._lock.acquire():
            return False
        for file in [] if rank else self._lock_files_of_other_ranks(key):
            other = FileLock(self._root / file)
            if not other.acquire():
                self.unlock()
                return False
            other.release()
        return True

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def _writable(self, key: str) -> str:
        if self._lock:
            self._lock.check()
        return f"{self.path}/{key}"

    def _write_past_cache(self, path: str, offset: int, content: Bytes, flags: int = 0) -> None:
        if self._can_write_directly and syscalls.try_direct_write(path, offset, content, flags):
            return
        self._can_write_directly = False
        syscalls.write(path, offset, content, flags, evict=True)
