"""The life of a writer: its opening, its commits, its failure and its end."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from lightning_tap.bars import bar_if_slow
from lightning_tap.config.settings import RunSettings, Window
from lightning_tap.errors import ConfigError, TapError, warn
from lightning_tap.format.index import Position
from lightning_tap.store import open_store
from lightning_tap.write.budget import Budget
from lightning_tap.write.commit import Committer, Standstill
from lightning_tap.write.crew import Crew, WriteError
from lightning_tap.write.ending import ExitGuard, sigterm_postponed
from lightning_tap.write.flight.windows import SHARE, Windows
from lightning_tap.write.journal import Journal
from lightning_tap.write.opening import ResumeInfo, open_attempt
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.stats import Stats
from lightning_tap.write.streams import Streams
from lightning_tap.write.workers import Staff, Workers


class Writer(Journal):
    """One rank's side of one attempt: a journal, with the store and the threads behind it."""

    def __init__(
        self,
        path: str,
        settings: RunSettings,
        ranks: Ranks,
        origin: ResumeInfo,
        windows: Sequence[Window] = (),
    ) -> None:
        self._given = path, settings, ranks, origin, windows
        self.is_open = self.has_failed = False

    def fail(self, error: BaseException) -> None:
        """Stop recording, because a device failed."""
        self._guarded(lambda: self._crew.wait(self._committer.ask()))
        self._crew.fail(error)
        self._guarded(self._crew.check)

    def open(self) -> None:
        """Start the attempt and the threads."""
        path, settings, ranks, origin, windows = self._given
        self._store = store = open_store(path, settings.storage_options, settings.stall_seconds)
        self.path = store.path
        self.opening = opening = open_attempt(store, settings, ranks, origin)
        self.has_failed = self._is_inherited = False
        self._settings = settings
        self.verbose = ranks.rank == 0 and not settings.quiet

        host_memory = int(settings.host_memory * (1 - SHARE)) if windows else settings.host_memory
        staff = Staff.choose(store, settings.workers, opening.cores, host_memory)
        threads = staff.threads + staff.has_stand_in
        crew = Crew(store.path, settings.stall_seconds)
        self._budget = budget = Budget(host_memory, settings.device_memory, threads, crew)
        self._workers = workers = Workers(store, settings.compression, staff, budget, crew)
        streams = Streams(ranks.rank, opening.attempt, opening.stream_paths, budget, workers)
        super().__init__(opening, ranks.rank, streams, budget, crew)
        self._committer = Committer(store, self._snapshot, settings.commit_seconds, workers, crew)
        if windows:
            callbacks = self._committer.ask, workers.notices.setdefault
            self._windows = Windows(
                windows, settings.host_memory, self._streams, self._staging, crew, *callbacks
            )

        self._early_commit: Callable[[], bool] | None = None
        self._drain_seconds = 0.0
        self._notices_issued = 0
        self._committer.start(Standstill(self._last_steps) if ranks.world_size > 1 else None)
        self._guard = ExitGuard(lambda: self.close(failed=True), self._disown)

    @property
    def stats(self) -> Stats:
        """What recording has cost so far."""
        held = self._windows.blocks.peak if self._windows else 0
        return Stats(
            sum(stream.recorded_bytes for stream in list(self._streams.by_name.values())),
            self._workers.bytes_written,
            max(0.0, self._crew.waited - self._drain_seconds),
            self._drain_seconds,
            self._budget.chunks.peak + self._budget.pinned.peak + held,
            self._budget.device.peak,
            self._workers.backlog,
        )

    def expect_streams(self, count: int) -> None:
        """Say how many streams there will be, so that their open chunks fit the budget."""
        self._budget.expect_parts(count)

    def expect_bytes(self, count: int) -> None:
        """Say how much the run will record in all, for a warning if the disk can't hold it."""
        self._committer.projected_bytes = count
        self._committer.ask()

    def begin_step(
        self, stage: str, step: int, position: Position, in_window: bool = False
    ) -> None:
        """Begin a step. Raises if a write has failed since the last."""
        self.end_step(partial=True)
        self._guarded(self._keep_index_small)
        if self._wants_lock:  # a loop that only saves would otherwise never let a commit have it
            self._guarded(lambda: self._crew.wait(lambda: not self._wants_lock))
        self._issue_notices()
        self._check_window()
        super().begin_step(stage, step, position, in_window)

    def flush(self) -> None:
        """Return once all that was put is committed."""
        if self._is_interrupted():
            self._committer.ask()
            return
        self._guarded(lambda: self._settle_window(last=False))
        self._guarded(lambda: self._crew.wait(self._committer.ask()))
        self._issue_notices()

    def close(self, failed: bool = False) -> None:
        """Commit, and end the threads. `failed` says that an exception is on its way."""
        if not self.is_open:
            return
        if self._is_interrupted():  # the exit guard closes it, at the latest
            return self.flush()
        if failed:
            self._crew.hurry()
            self.trigger("exception")
        self.end_step(partial=True)
        waited = self._crew.waited
        try:
            with sigterm_postponed(failed):
                self._drain("failed" if failed else "closed")
        except WriteError as error:
            self._stop(error, may_raise=not failed)
        except BaseException:  # a first Ctrl-C or SIGTERM must not cost the backlog; a second does
            if not failed:
                self.close(failed=True)
            raise
        finally:
            self._drain_seconds = self._crew.waited - waited
            self._shut_down()
        self._issue_notices()
        if not failed:
            self._check_window(last=True)

    def _drain(self, state: str) -> None:
        self._settle_window(last=True)
        with self._lock:
            self._marker = replace(self._marker, state=state)
        total, workers = self.stats.bytes_recorded, self._workers
        bar = bar_if_slow(
            "Writing the backlog", lambda: total - workers.bytes_encoded, self.verbose
        )
        with bar as tick:
            self._crew.wait(self._committer.ask(), tick)

    def _is_interrupted(self) -> bool:
        """Say whether this is a signal handler, run in the middle of a record. SLURM's is one.

        A commit needs the locks that the interrupted code holds, so waiting for one would not end.
        """
        return any(lock._is_owned() for lock in (self._lock, self._crew.lock))  # type: ignore[attr-defined]

    def _settle_window(self, last: bool) -> None:
        if self._windows:
            self._hand_over()
            self._crew.wait(self._windows.settle(last))

    def _check_window(self, last: bool = False) -> None:
        if self._windows and (complaint := self._windows.complaint(last)):
            if self._settings.on_error == "raise":
                raise ConfigError(complaint)
            warn(f"{complaint}. Until then it holds as many steps as fit")

    def _disown(self) -> None:
        # A forked child has none of the threads, and a lock may have been held at the fork.
        self._lock, self.is_open, self._is_inherited = threading.RLock(), False, True

    def _keep_index_small(self) -> None:
        # Half of the share is for rows that are being committed, and half for new ones.
        self._crew.check()
        limit = self._budget.index_bytes // 2
        if self._index_bytes > limit and self._early_commit:
            self._crew.wait(self._early_commit)
        if self._index_bytes > limit // 2 and (not self._early_commit or self._early_commit()):
            self._early_commit = self._committer.ask()

    def _issue_notices(self) -> None:
        while self._notices_issued < len(self._workers.notices):
            self._notices_issued += 1
            warn(list(self._workers.notices)[self._notices_issued - 1])

    def _guarded(self, action: Callable[[], None]) -> None:
        if self.is_open:
            try:
                action()
            except WriteError as error:
                self._stop(error)
        elif self._is_inherited:
            raise TapError(f"{self.path} was opened before this process was forked: open it here")
        elif self.has_failed and self._settings.on_error == "raise":
            self._crew.check()

    def _stop(self, error: WriteError, may_raise: bool = True) -> None:
        with self._lock:
            first, self.has_failed = not self.has_failed, True
        self._shut_down()
        message = f"{error}. Recording has stopped; what was committed can be read"
        if may_raise and self._settings.on_error == "raise":
            raise TapError(f"{message}. To train on regardless, write on_error='warn'") from (
                error.__cause__
            )
        if first:
            warn(message)

    def _shut_down(self) -> None:
        with self._lock:
            if not self.is_open:
                return
            self.is_open = False
        self._crew.dismiss()
        self._guard.cancel()
        self._store.unlock()
        self._pending = {}
        self._streams.clear()
        if self._windows:
            self._windows.clear()
        for pool in (self._budget.chunks, self._budget.pinned, self._budget.device):
            pool.clear()
        self._staging.clear()
