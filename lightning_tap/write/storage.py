"""A writer's access to its store: watched calls, and what has yet to be synced."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from lightning_tap.format.names import OWN
from lightning_tap.store import TEMPORARY, Bytes, LocalStore, Store

T = TypeVar("T")
ForEach = Callable[[Callable[[Any], Any], Sequence[Any]], object]
"""Calls a function on each item, on several threads."""

_CLEANING_SECONDS = 1.0
_SHARES_PER_REQUEST = 4


class RunStorage:
    """Knows which folders exist, and which files and folders are not durable yet."""

    def __init__(
        self, store: Store, calling: Callable[[], AbstractContextManager[object]], for_each: ForEach
    ) -> None:
        self.store, self._spread = store, for_each
        self.calling = calling
        """Gives the context in which each single call to the store is made."""
        self.temporary_keys: set[str] = set()
        """The files that wait for a commit to rename them."""
        self._suffix = f".{os.urandom(4).hex()}{TEMPORARY}"  # ranks share some files
        self._waiting: dict[str, str] = {}
        """For each file that the commit under way has to sync, the name that it has until then."""
        self._folders = {"", OWN}
        self._unsynced: set[str] = set()

    def make_folders(self, path: str) -> None:
        """Make a folder and those above it, unless that is done. Any thread may call this."""
        if path not in self._folders:
            self.make_folders(path.rpartition("/")[0])
            with self.calling():
                self.store.make_folder(path)
            self._unsynced.add(path.rpartition("/")[0])  # its entry there is not durable yet
            self._folders.add(path)

    def put(self, key: str, content: Bytes) -> None:
        """Replace a file during a commit. On a file system, that takes effect in `make_durable`."""
        folder = key.rpartition("/")[0]
        self.make_folders(folder)
        if not isinstance(self.store, LocalStore):
            with self.calling():
                return self.store.put(key, content)
        self.temporary_keys.add(temporary := key + self._suffix)
        with self.calling():
            self.store.write_new(temporary, memoryview(content))
        self._unsynced.add(folder)
        return self.sync_later(key, temporary)

    def get(self, key: str) -> bytes | None:
        """Read a file as it was last put."""
        with self.calling():
            return self.store.get(self._waiting.get(key, key))

    def sync_later(self, key: str, temporary: str | None = None) -> None:
        """Have `make_durable` sync a file. If it has a temporary name, it then gets its own."""
        self._waiting[key] = temporary or key

    def make_durable(self) -> None:
        """Sync the files that wait, rename them in the order in which they came, and sync folders.

        A sync after each write would be simpler, but takes several times the CPU: each puts the
        thread to sleep, and has the file system write the same folders and inodes again.
        """
        store, waiting, self._waiting = self.store, self._waiting, {}
        folders = [self._unsynced.pop() for _ in range(len(self._unsynced))]  # workers add to it
        if not isinstance(store, LocalStore):
            return
        self.for_each(partial(self._call, store.sync_file), list(waiting.values()))
        for key, temporary in waiting.items():
            if temporary != key:
                self._call(store.rename, temporary, key)
                self.temporary_keys.discard(temporary)
        self.for_each(partial(self._call, store.sync_folder), sorted(folders))

    def for_each(self, function: Callable[[T], object], items: Sequence[T]) -> None:
        """Call a function on each item, on several threads. Each takes many items at a time."""

        def call(share: Sequence[T]) -> None:
            for item in share:
                function(item)

        count = min(len(items), _SHARES_PER_REQUEST * self.store.requests)
        self._spread(call, [items[first::count] for first in range(count)])

    def close(self) -> None:
        """Delete the files that no commit has renamed."""
        if self.temporary_keys:
            # On a thread, since the writer may be closing because the storage hangs.
            thread = threading.Thread(target=self._remove_temporary, name="tap-clean", daemon=True)
            with suppress(RuntimeError):
                thread.start()
                thread.join(_CLEANING_SECONDS)

    def _remove_temporary(self) -> None:
        keys, self.temporary_keys = self.temporary_keys.copy(), set()
        with suppress(OSError):
            for key in keys:
                self.store.remove(key)

    def _call(self, function: Callable[..., object], *keys: str) -> None:
        with self.calling():
            function(*keys)
