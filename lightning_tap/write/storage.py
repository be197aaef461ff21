"""A writer's access to its store: watched calls, folders, groups and parallel requests."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

from lightning_tap.format.names import OWN
from lightning_tap.store import Bytes, Store

T = TypeVar("T")

_SYNC_THREADS = 4  # a file system merges the syncs that reach it at once
_CLEANING_SECONDS = 1.0


class RunStorage:
    """Knows which folders exist, and which have entries that are not durable yet."""

    def __init__(self, store: Store, calling: Callable[[], AbstractContextManager[object]]) -> None:
        self.store = store
        self.calling = calling
        """Gives the context in which each single call to the store is made."""
        self.temporary_keys: set[str] = set()
        """The files that wait for a commit to rename them."""
        self._folders = {"", OWN}
        self._unsynced: set[str] = set()
        self._is_closed = False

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

    def for_each(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        """Call a function on each item, on several threads, and raise the first error.

        The threads are daemons, unlike an executor's, so hung storage can't keep the process alive.
        """
        waiting, errors = deque(items), list[BaseException]()

        def work() -> None:
            while not (errors or self._is_closed):
                try:
                    item = waiting.popleft()
                except IndexError:
                    return
                try:
                    function(item)
                except BaseException as error:
                    errors.append(error)

        threads = []
        for _ in range(min(len(waiting), max(self.store.requests, _SYNC_THREADS)) - 1):
            thread = threading.Thread(target=work, name="tap-commit-request", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # some versions of Python start no thread while they exit
                break
            threads.append(thread)
        work()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
        if waiting:
            raise RuntimeError("the writer was closed during a commit")

    def close(self) -> None:
        """End the threads of a commit that is under way, and delete what no commit has renamed."""
        self._is_closed = True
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
