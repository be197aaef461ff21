"""What every store can do."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Bytes = bytes | bytearray | memoryview

TEMPORARY = ".partial"
"""How the name of a file ends while it is being written."""

_THREAD = "tap-request"

T = TypeVar("T")
R = TypeVar("R")


class Store(ABC):
    """A folder of files, each of which is replaced whole or not at all."""

    path: str
    """Where the store is: absolute, and without credentials."""
    requests = 1
    """How many requests should be under way at once, so that latency doesn't set the rate."""
    _lock_suffix: str

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""

    @abstractmethod
    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        """Return some of a file's bytes, or fewer where it ends; None if there is no such file."""

    @abstractmethod
    def put(self, key: str, *pieces: Bytes) -> None:
        """Replace a file atomically by the pieces, joined. Its folder must exist.

        After a loss of power the file is the old or the new one, and after `sync_folder` the new.
        """

    def sync_folder(self, key: str) -> None:  # noqa: B027
        """Make a folder's entries durable, as fsync on the folder does."""

    @abstractmethod
    def make_folder(self, key: str) -> None:
        """Make a folder. Only the store's own folder, "", is made with its parents."""

    @abstractmethod
    def children(self, key: str = "") -> list[str]:
        """List the names in a folder. The list is empty if there is no such folder."""

    @abstractmethod
    def files_under(self, key: str) -> list[str]:
        """Return the keys of a folder's files, at any depth. A link counts as a file."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Delete one file."""

    @abstractmethod
    def remove_all(self, keys: Sequence[str]) -> None:
        """Delete files, and the folders that this leaves empty."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete a folder with all that it holds."""

    @abstractmethod
    def for_zarr(self) -> Any:
        """Return the same folder as a read-only store of the zarr package."""

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Call a function that uses the store on each item, many at once where that is faster."""
        if min(self.requests, len(items)) < 2:
            return [function(item) for item in items]
        is_nested = threading.current_thread().name.startswith(_THREAD)  # threads would multiply
        with ThreadPoolExecutor(4 if is_nested else self.requests, _THREAD) as pool:
            return list(pool.map(function, items))

    def real_path(self) -> str:
        """Return `path` with any links followed, and with forward slashes."""
        return self.path

    def lies_in(self, other: "Store") -> bool:
        """Say whether this is the other store's folder, or one inside it."""
        return f"{self.real_path()}/".startswith(f"{other.real_path()}/")

    def free_bytes(self) -> int | None:
        """Return the free space, or None if it is unknown."""
        return None

    def is_linked(self, key: str) -> bool:
        """Say whether the way to a key leads through a symbolic link inside the store."""
        return False

    @abstractmethod
    def lock(self, key: str, rank: int = 0) -> bool:
        """Hold a lock until `unlock` or the end of the process. Return False if it is taken.

        The ranks of a job end at different times, so each has a file of its own. Rank 0 locks
        first, and is refused as long as any rank of another job is alive.
        """

    @abstractmethod
    def unlock(self) -> None:
        """Give up the lock, if one is held, and any request that is still being retried."""

    def _lock_file(self, key: str, rank: int) -> str:
        return f"{key}.rank{rank}{self._lock_suffix}" if rank else key + self._lock_suffix

    def _lock_files_of_other_ranks(self, key: str) -> list[str]:
        folder, slash, name = key.rpartition("/")
        pattern = re.compile(rf"{re.escape(name)}\.rank\d+{re.escape(self._lock_suffix)}")
        return [folder + slash + each for each in self.children(folder) if pattern.fullmatch(each)]
