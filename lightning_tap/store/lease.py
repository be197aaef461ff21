"""A lock for storage that has none: a file that its holder keeps changing.

No clocks are compared. A process that finds the file watches it, and takes over if it stays
unchanged.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from lightning_tap.errors import TapError

BEAT_SECONDS = 3.0
_MISSED_BEATS = 5

T = TypeVar("T")


class LeaseStore(Protocol):
    """What a lease needs of its store."""

    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, *pieces: bytes) -> None: ...
    def create(self, key: str, content: bytes) -> bool: ...
    def remove(self, key: str) -> None: ...
    def map(self, function: Callable[[str], T], items: Sequence[str]) -> list[T]: ...


class Lease:
    """One claim to a key."""

    def __init__(self, files: LeaseStore, key: str) -> None:
        self._files, self._key = files, key
        self._token = os.urandom(16).hex().encode()
        self._beats = 0
        self._renewed = 0.0
        self._lost = False
        self._renewing = threading.Lock()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._heartbeat, name="tap-lease", daemon=True)

    def acquire(self, others: Callable[[], list[str]]) -> bool:
        """Take the lease, unless its holder is alive, or that of a lease which `others` lists."""
        files, key = self._files, self._key
        seen = self._read([key, *others()])
        if self._is_any_beating(seen):
            return False
        if key in seen or not files.create(key, self._token):
            files.put(key, self._token)
            time.sleep(BEAT_SECONDS)  # if several processes do this at once, the last writer wins
        self._renewed = time.monotonic()
        if not self._is_ours():
            return False
        self._thread.start()
        left = self._read(others())
        if not left.items() <= seen.items():  # a job has begun meanwhile, and its rank 0 has ended
            self.release()
            return False
        files.map(files.remove, list(left))  # a holder that wakes up learns that it has lost
        return True

    def check(self) -> None:
        """Raise if another job has taken over, as it may after an outage or a suspension."""
        self._renew(older_than=_MISSED_BEATS * BEAT_SECONDS / 2)
        if self._lost:
            raise TapError("another job has taken the run over, or it was deleted")

    def release(self) -> None:
        """Delete the file. If storage doesn't answer soon, it is left to run out."""
        self._ended.set()
        if self._thread.ident is None:  # `acquire` was interrupted, perhaps after its write
            self._thread = threading.Thread(target=self._heartbeat, name="tap-lease", daemon=True)
            self._thread.start()
        self._thread.join(BEAT_SECONDS)

    def _read(self, keys: list[str]) -> dict[str, bytes]:
        contents = zip(keys, self._files.map(self._files.get, keys), strict=True)
        return {key: content for key, content in contents if content is not None}

    def _is_any_beating(self, seen: dict[str, bytes]) -> bool:
        deadline = time.monotonic() + _MISSED_BEATS * BEAT_SECONDS
        while seen and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 10)
            now = self._read(list(seen))
            if not now.items() <= seen.items():
                return True
            seen = now
        return False

    def _is_ours(self) -> bool:
        return (self._files.get(self._key) or b"").startswith(self._token)

    def _renew(self, older_than: float) -> None:
        if time.monotonic() - self._renewed < older_than:
            return
        with self._renewing:
            start = time.monotonic()
            if self._lost or start - self._renewed < older_than:
                return
            self._lost = not self._is_ours()
            if not self._lost:
                self._beats += 1
                self._files.put(self._key, b"%s %d" % (self._token, self._beats))
                self._renewed = start

    def _heartbeat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            with suppress(TapError):  # writes meet the same trouble, and report it
                self._renew(older_than=0)
        with suppress(TapError):
            if self._is_ours():
                self._files.remove(self._key)
