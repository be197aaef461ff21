"""`Writer`: the sink that stores its records. It starts the threads, and ends them."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_tap._compat.locks import is_held
from lightning_tap._compat.signals import is_signal_waiting, signals_held
from lightning_tap._compat.undo import UndoStack
from lightning_tap.config.settings import RunSettings, Window
from lightning_tap.errors import ConfigError, TapError, warn
from lightning_tap.format.index import Position
from lightning_tap.format.markers import NAMES, Marker
from lightning_tap.format.names import Folders, StreamName
from lightning_tap.read.progress_bar import bar_if_slow
from lightning_tap.store import open_store
from lightning_tap.write import transfer
from lightning_tap.write.budget import WINDOW_SHARE, Budget, Buffer, power_of_two
from lightning_tap.write.commit import Committer, IdleDetector
from lightning_tap.write.download import STALL_SECONDS_ON_EXIT, Downloader
from lightning_tap.write.exit_guard import ExitGuard
from lightning_tap.write.files import RunFiles
from lightning_tap.write.lineage import ResumeInfo
from lightning_tap.write.opening import AttemptInfo, open_attempt
from lightning_tap.write.packer import Packer
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.segments import Segment, StreamSpec
from lightning_tap.write.sink import RecordSink, StreamSink
from lightning_tap.write.slabs import GpuSlabs, HostSlabs, Slabs
from lightning_tap.write.stats import Stats
from lightning_tap.write.streams import Streams
from lightning_tap.write.threads import (
    Condition,
    DeviceError,
    ThreadGroup,
    WriteError,
    device_error,
)
from lightning_tap.write.window import DEVICE_FAILURE, FlightRecorder
from lightning_tap.write.workers import WorkerConfig, Workers

_SYNC_THREADS = 4  # a file system merges the syncs that reach it at once

_log = logging.getLogger(__name__)


class Writer(RecordSink):
    """One rank's side of one attempt. It takes records between `open` and `close`."""

    opening: AttemptInfo

    def __init__(
        self,
        path: str,
        settings: RunSettings,
        ranks: Ranks,
        resume: ResumeInfo,
        windows: Sequence[Window] = (),
    ) -> None:
        super().__init__()
        self._store = open_store(path, settings.storage_options, settings.stall_seconds)
        self.path = self._store.path
        self.verbose = ranks.rank == 0 and not settings.quiet
        self.has_failed = False
        self._settings, self._ranks, self._resume, self._windows = settings, ranks, resume, windows
        self._state = "open"
        self._undo = UndoStack()
        self._stopping = threading.RLock()
        self._guard = ExitGuard(partial(self.close, failed=True), self._rescue, self._disown)
        self._threads = ThreadGroup(self.path, settings.stall_seconds)
        self._gpus: dict[transfer.Cuda, GpuSlabs] = {}
        self._downloader: Downloader | None = None
        self._flight: FlightRecorder | None = None
        self._notices: dict[str, str] = {}
        """Messages from the threads. Those that are errors come with what happens if ignored."""
        self._issued: set[str] = set()
        self._waits_before_close: tuple[float, float] | None = None
        self._has_opened = self._is_inherited = False

    def open(self) -> None:
        """Start the attempt and the threads, or undo it all on an error. All ranks call this."""
        try:
            with signals_held():
                self._undo.push(self._store.unlock)
                self.opening = open_attempt(self._store, self._settings, self._ranks, self._resume)
                self.next_steps = dict(self.opening.next_steps)
                self._start_pipeline()
                self._guard.install()
                self.is_open = self._has_opened = True
        except BaseException:
            self._shut_down()
            raise

    def _start_pipeline(self) -> None:
        settings, opening, threads = self._settings, self.opening, self._threads
        store, rank = self._store, self._ranks.rank
        memory = settings.host_memory
        memory -= int(memory * WINDOW_SHARE) if self._windows else 0
        config = WorkerConfig.choose(settings.workers, opening.cores, store.requests, memory)
        _log.debug("Writing %s on %g cores with %s", self.path, opening.cores, config)
        self._budget = budget = Budget(memory, settings.device_memory, config.threads, threads)
        self._undo.push(self._guard.cancel)
        self._undo.push(threads.shutdown)
        self._workers = workers = Workers(config, threads)
        requests = threads.start("request", max(store.requests, _SYNC_THREADS))
        far_behind = min(32 << 20, memory // 16)
        self._files = files = RunFiles(
            store,
            settings.compression,
            storing=threads.storing,
            for_each=partial(threads.map, requests),
            encoding=workers.encoding,
            is_behind=lambda: workers.backlog_bytes > far_behind,
            notify=self._notify,
        )
        self._folders = Folders(opening.streams)
        streams = Streams(rank, opening.attempt, self._folders, files, budget, workers)
        marker = Marker(opening.run_id, opening.attempt, rank)
        self._committer = committer = Committer(
            marker, self._describe, store, files, workers, threads, self._notify
        )
        if self._windows:
            self._flight = FlightRecorder(
                self._windows, settings.host_memory, streams, committer.ask, self._notify
            )
        self._packer = Packer(streams, self._flight, budget, threads)
        self._host = HostSlabs(budget.slab_size, budget.slabs, self._on_full_slab)
        self._undo.push(self._end_pipeline)
        idle = IdleDetector() if self._ranks.world_size > 1 else None
        committer.start(self._packer, settings.commit_seconds, idle)
        threads.start_watchdog()

    @property
    def stats(self) -> Stats:
        """What recording has cost so far."""
        if not self._has_opened:
            return Stats()
        budget, flight = self._budget, self._flight
        now = self._threads.storage_wait_seconds, self._threads.device_wait_seconds
        for_storage, for_device = self._waits_before_close or now
        direct = [stream for (_, window), stream in self._streams.copy().items() if not window]
        recorded = sum(stream.recorded_bytes for stream in direct)
        on_host = budget.slabs.peak + budget.pinned.peak + budget.chunks.peak
        return Stats(
            bytes_recorded=recorded + (flight.dumped_bytes if flight else 0),
            bytes_written=self._files.bytes_written,
            wait_seconds=for_storage + for_device,
            drain_seconds=max(0.0, sum(now) - for_storage - for_device),
            peak_host_bytes=on_host + (flight.peak_bytes if flight else 0),
            peak_device_bytes=budget.device.peak,
            backlog_bytes=self._packer.backlog_bytes + self._workers.backlog_bytes,
            storage_wait_seconds=for_storage,
            device_wait_seconds=for_device,
        )

    @property
    def triggers(self) -> Sequence[Mapping[str, Any]]:
        """The flight recorder's triggers, as far as they are committed."""
        return self._committer.marker.triggers if self._has_opened else ()

    def stream(self, name: StreamName, spec: StreamSpec) -> StreamSink:
        with self.lock:
            if not (stored := self._folders.assign(name)).is_spelled_out:
                # A new mapping, since the commit thread may be writing the old one.
                self.note(NAMES, {**self.notes.get(NAMES, {}), stored.path: name.name})
            return super().stream(name, spec)

    def expect_streams(self, count: int) -> None:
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
        self._guarded(self._keep_pace)
        self._issue_notices(may_raise=True)
        super().begin_step(stage, step, position, in_window)

    def is_interrupted(self) -> bool:
        """Say whether this is a signal handler, such as SLURM's, in the middle of a record."""
        return any(map(is_held, (self.lock, self._threads.lock, self._stopping)))

    def flush(self) -> None:
        """Return once all finished steps are committed."""
        # A signal handler can interrupt the few lines that hold this lock, which a commit needs.
        if self.is_open and is_held(self._threads.lock):
            self._committer.ask()
            return
        self._guarded(self._flush)
        self._issue_notices()

    def close(self, failed: bool = False) -> None:
        """Commit, and end the threads. `failed` says that an exception is on its way.

        A first Ctrl-C or SIGTERM takes effect afterwards, and a second abandons the backlog. When a
        rank dies, the others get an exception and, while they commit, their launcher's SIGTERM.
        """
        with signals_held():
            if self.is_interrupted():
                self.flush()  # the exit guard closes it, at the latest
                return
            with self._stopping:  # another thread may be saving what it can
                self._undo.push(self._guard.cancel)  # only the main thread can restore SIGTERM
            try:
                if self.is_open:
                    self._finish(failed)
            finally:
                self._shut_down()
        self._issue_notices(may_raise=not failed)

    def fail(self, error: BaseException, may_raise: bool = True) -> None:
        threads = self._threads
        with signals_held():
            error = error if isinstance(error, WriteError) else device_error(error)
            with threads.lock:
                is_first, self.has_failed = not self.has_failed, True
            if is_first and threads.is_exiting:  # the exception that ends the process matters more
                may_raise = False
            if is_first:  # another thread may meet the same error, and must not cut this one short
                self._stop(error)
        message = f"{threads.error(error)}. Recording has stopped; what was committed can be read"
        if may_raise and self._settings.on_error == "raise":
            hint = "To train on regardless, write on_error='warn'"
            raise TapError(f"{message}. {hint}") from error.__cause__
        if is_first:
            warn(message)

    # From training to the packer.

    def _new_slabs(self, device: torch.device) -> Slabs:
        if not (cuda := transfer.runtime_for(device)):
            return self._host
        if cuda not in self._gpus:
            # The slabs of one segment must fit in one pinned slab, so from the next on they shrink.
            if self._gpus and self._segment:
                self._segment.is_sealed = True
            budget = self._budget
            self._downloader = self._downloader or Downloader(
                budget, self._packer, self._threads, self._on_device_problem
            )
            self._gpus[cuda] = GpuSlabs(0, budget.device, cuda)
            for slabs in self._gpus.values():
                slabs.full_size = power_of_two(budget.gpu_slab_size // len(self._gpus))
        return self._gpus[cuda]

    def _send(self, segment: Segment) -> None:
        self._packer.expect(segment)
        if self._downloader:
            self._downloader.submit(partial(self._downloader.download, segment))
        else:
            self._packer.put(segment)

    def _on_full_slab(self, slab: Buffer) -> None:
        if self._downloader:  # its last segments may still wait for a GPU
            self._downloader.submit(partial(self._packer.retire, slab))
        else:
            self._packer.retire(slab)

    def _arrival(self) -> Condition:
        return self._downloader.arrival() if self._downloader else lambda: True

    def _keep_pace(self) -> None:
        """Wait for the threads where they are further behind than the budget allows."""
        threads, packer = self._threads, self._packer
        threads.check()
        if threads.device_failure:
            raise threads.device_failure
        if packer.is_behind():
            threads.wait_for_device(lambda: not packer.is_behind())
        # The rest of this share is for the log, and for entries that are being committed.
        if packer.index_bytes > self._budget.index_bytes // 2:
            threads.wait(self._committer.ask(until_taken=True))

    # Committing and ending.

    def _describe(self, marker: Marker) -> Marker:
        notes = self.notes.copy()
        return replace(marker, state=self._state, loss_is_scaled=self.loss_is_scaled, extra=notes)

    def _flush(self) -> None:
        self._threads.wait_for_device(self._arrival())
        self._threads.wait(self._committer.ask())

    def _finish(self, failed: bool) -> None:
        if failed:
            self._threads.shorten_timeout()
            self.trigger("exception")
        self.end_step(partial=True)
        try:
            if self.is_open:
                self._drain("failed" if failed else "closed")
        except WriteError as error:
            self.fail(error, may_raise=not failed)

    def _drain(self, state: str) -> None:
        threads, files = self._threads, self._files
        waits = threads.storage_wait_seconds, threads.device_wait_seconds
        self._waits_before_close = self._waits_before_close or waits
        total = self.stats.bytes_recorded
        bar = bar_if_slow("Writing the backlog", lambda: total - files.bytes_encoded, self.verbose)
        with bar as draw:

            def tick() -> None:
                draw()
                if is_signal_waiting():
                    threads.shorten_timeout()

            if not self.has_failed:
                threads.wait_for_device(self._arrival(), tick)
            if self._flight:
                self._packer.after_packing(self._flight.finish)
            self._state = state
            threads.wait(self._committer.ask(), tick)

    def _on_device_problem(self, reason: str) -> None:
        """Save what has reached the host at once, since the process may not live much longer."""
        if self._flight:
            self._packer.after_packing(partial(self._flight.dump_now, reason))
        self._committer.ask()

    def _stop(self, error: WriteError) -> None:
        with self._stopping:
            try:
                if isinstance(error, DeviceError) and self.is_open:
                    self._save_finished_steps()
            finally:
                self._threads.fail(TapError(str(error)))  # its traceback would keep tensors alive
                self._shut_down()

    def _save_finished_steps(self) -> None:
        with suppress(WriteError):
            self._threads.shorten_timeout()
            self._refuse_records()
            self._threads.wait(self._arrival())
            self._on_device_problem(DEVICE_FAILURE)
            self._drain("failed")

    def _rescue(self) -> None:
        """Commit the finished steps and the window from another thread, while training hangs."""
        with suppress(WriteError):
            self._threads.shorten_timeout()
            self._threads.wait(self._arrival(), until=time.monotonic() + STALL_SECONDS_ON_EXIT)
            self._on_device_problem("exception")
            self._threads.wait(self._committer.ask())

    def _shut_down(self) -> None:
        self._refuse_records()
        self._undo.close()

    def _end_pipeline(self) -> None:
        self._threads.shutdown()
        self._files.close()
        budget, is_unsure = self._budget, self.has_failed or self._threads.is_exiting
        if not all(map(transfer.is_alive, self._gpus)):
            is_unsure = True
            transfer.never_free([b.memory for b in budget.device.buffers | budget.pinned.buffers])
        self._packer.clear()
        if not self._is_busy:  # or this is a signal handler, and the copy will go on
            for pool in (budget.slabs, budget.pinned, budget.chunks, budget.device):
                pool.clear()
        if self._gpus and not is_unsure:  # it waits for the device, which may hang
            next(iter(self._gpus)).release_pinned()

    def _disown(self) -> None:
        # A forked child has none of the threads, and a lock may have been held at the fork.
        self.lock, self._stopping = threading.RLock(), threading.RLock()
        self._undo, self._is_busy, self._is_inherited = UndoStack(), False, True
        self._refuse_records()

    # Telling training.

    def _notify(self, message: str, if_ignored: str = "") -> None:
        self._notices.setdefault(message, if_ignored)

    def _issue_notices(self, may_raise: bool = False) -> None:
        if self._has_opened and self._budget.is_exceeded:
            self._notify(
                f"host_memory={self._settings.host_memory} is too little for so many streams: "
                "give 1MiB a stream if you can, or record fewer",
                "Until then each further stream takes a little more, and makes many small files",
            )
        for message, if_ignored in self._notices.copy().items():
            is_error = if_ignored and self._settings.on_error == "raise"
            if message in self._issued or (is_error and not may_raise):
                continue
            self._issued.add(message)
            if is_error:
                raise ConfigError(message)
            warn(f"{message}. {if_ignored}" if if_ignored else message)

    def _guarded(self, action: Callable[[], None]) -> None:
        if self.is_open:
            try:
                action()
            except WriteError as error:
                self.fail(error)
        elif self._is_inherited:
            raise TapError(f"{self.path} was opened before this process was forked: open it here")
        elif self.has_failed and self._settings.on_error == "raise":
            self._threads.check()
