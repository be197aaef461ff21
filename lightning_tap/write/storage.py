"""A writer's access to its store: watched calls, and the folders that need a sync."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from lightning_tap.format.names import OWN
from lightning_tap.store import Bytes, Store

ForEach = Callable[[Callable[[Any], Any], Sequence[Any]], object]
"""Calls a function on each item, on several threads."""

_CLEANING_SECONDS = 1.0


class RunStorage:
    """Knows which folders exist, and which have entries that are not durable yet."""

    def __init__(
        self, store: Store, calling: Callable[[], AbstractContextManager[object]], for_each: ForEach
    ) -> None:
        self.store, self.for_each = store, for_each
        self.calling = calling
        """Gives the context in which each single call to the store is made."""
        self.temporary_keys: set[str] = set()
        """The files that wait for a commit to rename them."""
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
        """Replace a file during a commit. It is durable after the next `sync_folders`."""
        folder = key.rpartition("/")[0]
        self.make_folders(folder)
        with self.calling():
            self.store.put(key, content)
        self._unsynced.add(folder)

    def sync_folders(self) -> None:
        """Make durable all that was put, and the folders that were made."""
        folders = [self._unsynced.pop() for _ in range(len(self._unsynced))]  # workers add to it
        if self.store.needs_syncs:
            self.for_each(self._sync_folder, sorted(folders))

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

    def _sync_folder(self, path: str) -> None:
        with self.calling():
            self.store.sync_folder(path)
