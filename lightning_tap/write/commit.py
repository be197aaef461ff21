"""The thread that commits: on a timer, and when asked. Commits never overlap."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rich.filesize import decimal

from lightning_tap.format.markers import Marker
from lightning_tap.store import Store
from lightning_tap.write.files import RunFiles
from lightning_tap.write.packer import Packer
from lightning_tap.write.part import Chunk, PartWriter
from lightning_tap.write.threads import Condition, ThreadGroup
from lightning_tap.write.workers import Workers

_SHORTEST_IDLE_SECONDS = 1.0
_POLL_SECONDS = 0.1
_LEAST_PAUSE = 9  # times what a commit took, so that the timer's take a tenth of the time at most

_log = logging.getLogger(__name__)


class IdleDetector:
    """Notices that steps have stopped coming.

    When one rank dies, the others may hang in a collective until their launcher kills them, which
    Lightning's does within five seconds. Only a commit in that time saves their latest steps.
    """

    def __init__(self) -> None:
        self._count = 0
        self._since = time.monotonic()
        self._timeout = math.inf

    def has_stalled(self, step_count: int) -> bool:
        """Return True, at most once for a step, if it has taken twice as long as the last."""
        now = time.monotonic()
        if step_count != self._count:
            self._timeout = max(_SHORTEST_IDLE_SECONDS, 2 * (now - self._since))
            self._count, self._since = step_count, now
        if now - self._since < self._timeout:
            return False
        self._timeout = math.inf
        return True


class Committer:
    """Writes the finished steps that have reached the host, and then the marker that shows them.

    It never waits for training or for a device, so it goes on if either hangs.

    Args:
        describe: Fills in what the marker says about the attempt, apart from its steps.
    """

    def __init__(
        self,
        marker: Marker,
        describe: Callable[[Marker], Marker],
        store: Store,
        files: RunFiles,
        workers: Workers,
        threads: ThreadGroup,
        notify: Callable[[str], object],
    ) -> None:
        self.marker = marker
        """The latest marker that was written, without its parts."""
        self.projected_bytes = 0
        """How much the whole run is likely to record; 0 if that is unknown."""
        self._store, self._files, self._workers, self._threads = store, files, workers, threads
        self._describe, self._notify = describe, notify
        self._asked = self._taken = self._answered = 0

    def start(self, packer: Packer, seconds: float, idle: IdleDetector | None) -> None:
        """Start the timer."""
        self._threads.start("commit")(partial(self._loop, packer, seconds, idle))

    def ask(self, until_taken: bool = False) -> Condition:
        """Request a commit of all steps that have arrived, and return a condition to wait on.

        It holds once the commit has ended, or with `until_taken` once it has taken the steps.
        """
        with self._threads.lock:
            self._asked += 1
            ticket = self._asked
            self._threads.notify()
        return lambda: (self._taken if until_taken else self._answered) >= ticket

    def _is_asked(self) -> bool:
        return self._asked > self._answered

    def _loop(self, packer: Packer, seconds: float, idle: IdleDetector | None) -> None:
        threads, due = self._threads, time.monotonic() + seconds
        while True:
            threads.wait(self._is_asked, until=min(due, time.monotonic() + _POLL_SECONDS))
            threads.check()
            has_stalled = idle and idle.has_stalled(packer.step_count)
            if has_stalled or self._is_asked() or time.monotonic() >= due:
                ticket, due = self._asked, time.monotonic() + seconds
                cost = self._commit(packer, ticket)
                due = max(due, time.monotonic() + _LEAST_PAUSE * cost)
                self._check_free_space()
                with threads.lock:
                    self._answered = ticket
                    threads.notify()

    def _commit(self, packer: Packer, ticket: int) -> float:
        """Commit, and return the seconds that it took, apart from waiting for the backlog."""
        # The state is set after the last step, and a note may come with any step that is taken.
        state = self._describe(self.marker).state
        last_steps, partial_steps, triggers, rows, cells = packer.take()
        with self._threads.lock:
            self._taken = ticket
            self._threads.notify()
        marker = self._describe(self.marker)
        marker = replace(
            marker, state=state, steps=last_steps, partial=partial_steps, triggers=triggers
        )
        if not (rows or cells) and marker == self.marker:
            return 0.0
        chunks = [(part, chunk) for part in rows for chunk in part.unwritten_chunks()]
        starts = self._threads.map(self._workers.submit, _write_chunk, chunks)
        start = min(starts, default=time.monotonic())
        self._files.commit(marker, {**{part.files: new for part, new in rows.items()}, **cells})
        self.marker, seconds = marker, time.monotonic() - start
        _log.debug(
            "Committed %d parts up to the steps %s in %.3f s, and %d bytes wait for a worker",
            *(len(rows) + len(cells), marker.steps, seconds, self._workers.backlog_bytes),
        )
        return seconds

    def _check_free_space(self) -> None:
        files = self._files
        if not (self.projected_bytes and files.bytes_encoded):
            return
        # Padding and headers are not going to grow with the run.
        ratio = min(1.0, files.bytes_written / files.bytes_encoded)
        needed = int((self.projected_bytes - files.bytes_encoded) * ratio)
        self.projected_bytes = 0
        with self._threads.storing():
            free = self._store.free_bytes()
        if free is not None and needed > free:
            self._notify(
                f"The disk will fill up: {self._store.path} is on course for {decimal(needed)} "
                f"more, and {decimal(free)} are free. Record less (every, stop, fewer layers, "
                "dtype), or choose another path"
            )


def _write_chunk(pair: tuple[PartWriter, Chunk]) -> float:
    """Bring a chunk's file up to date, and return when its turn came."""
    start, (part, chunk) = time.monotonic(), pair
    part.flush(chunk)
    return start
