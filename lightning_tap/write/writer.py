"""`Writer`: opening an attempt, its steps, handling failures, and closing."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap._compat.locks import is_held
from lightning_tap._compat.undo import UndoStack
from lightning_tap.config.settings import RunSettings, Window
from lightning_tap.errors import ConfigError, TapError, warn
from lightning_tap.format.dtypes import DTYPES
from lightning_tap.format.index import Position
from lightning_tap.format.markers import NAMES, Marker
from lightning_tap.format.names import Folders, StreamName
from lightning_tap.read.progress_bar import bar_if_slow
from lightning_tap.store import open_store
from lightning_tap.write.buffers import WINDOW_SHARE, HostBuffer, MemoryBudget
from lightning_tap.write.commit import Committer, IdleDetector
from lightning_tap.write.copying import BufferedTensor, BufferSlice, CopySpec, Signature
from lightning_tap.write.exit_guard import ExitGuard, sigterm_postponed
from lightning_tap.write.files import RunFiles
from lightning_tap.write.flight.dumps import Dumps
from lightning_tap.write.flight.recorder import FlightRecorder
from lightning_tap.write.groups import BulkAppender
from lightning_tap.write.opening import AttemptInfo, ResumeInfo, open_attempt
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.sink import Download, StreamSink, StreamSpec
from lightning_tap.write.staging import DEVICE_FAILURE, FAILURES, Staging, device_error
from lightning_tap.write.stats import Stats
from lightning_tap.write.steps import Step, StepLog, Trigger
from lightning_tap.write.stream import PartFactory, StreamWriter
from lightning_tap.write.threads import DeviceError, ThreadGroup, WriteError
from lightning_tap.write.workers import WorkerConfig, Workers

T = TypeVar("T")

_log = logging.getLogger(__name__)


class _NotANumber(NamedTuple):
    """Stands for a download that could not be made."""

    size: int

    def result(self) -> NDArray[np.float32]:
        return np.full(self.size, np.nan, np.float32)


class Writer:
    """One rank's side of one attempt. It is a `RecordSink`, between `open` and `close`."""

    opening: AttemptInfo

    def __init__(
        self,
        path: str,
        settings: RunSettings,
        ranks: Ranks,
        resume: ResumeInfo,
        windows: Sequence[Window] = (),
    ) -> None:
        self._store = open_store(path, settings.storage_options, settings.stall_seconds)
        self.path = self._store.path
        self.verbose = ranks.rank == 0 and not settings.quiet
        self.is_open = self.has_failed = False
        self.next_steps: dict[str, int] = {}
        self._settings, self._ranks, self._resume, self._windows = settings, ranks, resume, windows
        self._undo = UndoStack()
        self._stopping = threading.RLock()
        self._guard = ExitGuard(partial(self.close, failed=True), self._disown)
        self._threads = ThreadGroup(self.path, settings.stall_seconds)
        self._steps = StepLog(self._publish)
        self._step: tuple[str, int] | None = None
        self._streams: dict[tuple[StreamName, Window | None], StreamSink] = {}
        self._flight: FlightRecorder | None = None
        self._notices: dict[str, bool] = {}
        """Warnings from the threads, and whether training has issued each."""
        self._waits_before_close: tuple[float, float] | None = None
        self._has_opened = self._is_inherited = False

    def open(self) -> None:
        """Start the attempt and the threads, or undo it all on an error. All ranks call this."""
        try:
            self._open()
        except BaseException:
            self._shut_down()
            raise

    def _open(self) -> None:
        settings, ranks, store, threads = self._settings, self._ranks, self._store, self._threads
        self._undo.push(store.unlock)
        self.opening = opening = open_attempt(store, settings, ranks, self._resume)
        self.next_steps = dict(opening.next_steps)

        window = int(settings.host_memory * WINDOW_SHARE) if self._windows else 0
        memory = settings.host_memory - window
        config = WorkerConfig.choose(settings.workers, opening.cores, store.requests, memory)
        _log.debug("Writing %s on %g cores with %s", self.path, opening.cores, config)
        budget = MemoryBudget(memory, window, settings.device_memory, config.threads, threads)
        self._budget, self._staging = budget, Staging(budget, threads, self._on_device_trouble)
        self._bulk = BulkAppender(self._steps, self._staging)
        self._undo.push(self._guard.cancel)
        self._undo.push(self._release_memory)
        self._workers = workers = Workers(config, threads)
        far_behind = min(32 << 20, budget.chunks.limit // 8)
        self._files = files = RunFiles(
            store,
            settings.compression,
            storing=threads.storing,
            encoding=workers.encoding,
            is_behind=lambda: workers.backlog_bytes > far_behind,
            notify=self._notify,
        )
        self._undo.push(files.close)
        self._undo.push(threads.shutdown)
        workers.start()
        self._folders = Folders(opening.streams)
        self._hashed_names: dict[str, str] = {}
        self._parts = PartFactory(
            ranks.rank, opening.attempt, self._folders, files, budget, workers, threads
        )
        marker = Marker(opening.run_id, opening.attempt, ranks.rank)
        self._committer = committer = Committer(
            marker, store, files, workers, threads, self._notify
        )
        dumps = None
        if self._windows:
            dumps = Dumps(self._windows, budget, self._parts, threads, committer.ask, self._notify)
            self._flight = FlightRecorder(
                self._windows, settings.host_memory, dumps, self._steps, self._staging, threads
            )
        idle = IdleDetector() if ranks.world_size > 1 else None
        committer.start(self._steps, dumps.log if dumps else None, settings.commit_seconds, idle)
        threads.start_watchdog()
        self._guard.install()
        self.is_open = self._has_opened = True

    @property
    def stats(self) -> Stats:
        """What recording has cost so far."""
        if not self._has_opened:
            return Stats()
        now = self._threads.storage_wait_seconds, self._threads.device_wait_seconds
        for_storage, for_device = self._waits_before_close or now
        return Stats(
            bytes_recorded=sum(stream.recorded_bytes for stream in self._streams.copy().values()),
            bytes_written=self._files.bytes_written,
            wait_seconds=for_storage + for_device,
            drain_seconds=max(0.0, sum(now) - for_storage - for_device),
            peak_host_bytes=self._budget.peak_host_bytes,
            peak_device_bytes=self._budget.peak_device_bytes,
            backlog_bytes=self._workers.backlog_bytes,
            storage_wait_seconds=for_storage,
            device_wait_seconds=for_device,
        )

    @property
    def triggers(self) -> Sequence[Trigger]:
        """The flight recorder's triggers, as far as they are committed."""
        return self._committer.marker.triggers if self._has_opened else ()

    def stream(self, name: StreamName, spec: StreamSpec) -> StreamSink:
        """Return a stream, which is made on first use."""
        with self._steps.lock:
            if (key := (name, spec.window)) not in self._streams:
                if not (stored := self._folders.assign(name)).is_spelled_out:
                    # A new mapping, since the commit thread may be writing the old one.
                    self._hashed_names = {**self._hashed_names, stored.path: name.name}
                    self.note(NAMES, self._hashed_names)
                if self._flight and spec.window:
                    self._streams[key] = self._flight.stream(name, spec, self.fail)
                else:
                    self._streams[key] = StreamWriter(
                        name, spec, self._steps, self._staging, self._parts, self.fail
                    )
            return self._streams[key]

    def expect_streams(self, count: int) -> None:
        """Say how many streams there will be, so that their open chunks fit the budget."""
        self._budget.expect_parts(count)

    def expect_bytes(self, count: int) -> None:
        """Say how much the run will record in all, for a warning if the disk can't hold it."""
        self._committer.projected_bytes = count
        self._committer.ask()

    def next_step(self, stage: str) -> int:
        """Return the number that the stage's next step gets."""
        return self.next_steps.get(stage, 0)

    def begin_step(
        self, stage: str, step: int, position: Position, in_window: bool = False
    ) -> None:
        """Begin a step. Raises if a write has failed since the last."""
        self.end_step(partial=True)
        self._guarded(self._keep_pace)
        self._issue_notices()
        self._check_window()
        with self._steps.lock:
            if in_window and self._flight:
                self._flight.begin_step(stage, step, position)
            self._step = stage, step
            self._steps.begin(stage, step, position)

    def end_step(self, partial: bool = False) -> None:
        """End the step, if one is under way. A commit shows it once it has reached the host."""
        try:
            with self._steps.lock:
                try:
                    self._steps.end(partial)
                finally:  # last, so that a signal handler never counts a step that it can't flush
                    if step := self._step:
                        self.next_steps[step[0]], self._step = step[1] + 1, None
        except WriteError as error:
            self._stop(error, may_raise=not partial)  # the user's own exception matters more

    def _publish(self, step: Step) -> None:
        self._staging.after_arrival(partial(self._steps.publish, [step]))
        if self._flight:
            self._flight.hand_over()

    def append_many(
        self, streams: Sequence[StreamSink], values: Sequence[Any], repeat: int = 0
    ) -> list[int]:
        """Append a value to each stream, with few kernels. Return the indices of those refused."""
        steps = self._steps

        def append() -> list[int]:
            first, steps.order = steps.order, steps.order + len(streams)
            numbers = [(0, repeat, order) for order in range(first, steps.order)]
            return self._bulk.append(streams, values, numbers)

        return self._in_a_step(append) or []

    def reserve_order(self) -> int:
        """Reserve the step's next order number, for a record that `append_rows` adds later."""
        with self._steps.lock:
            self._steps.order += 1
            return self._steps.order - 1

    def append_rows(
        self, streams: Sequence[StreamSink], rows: Tensor, numbers: Sequence[tuple[int, int, int]]
    ) -> None:
        """Append a row to each stream, with its call, its repeat and its reserved order."""
        self._in_a_step(lambda: self._bulk.append(streams, rows.unbind(), numbers))

    def download(self, numbers: Tensor) -> Download:
        """Start to copy a small tensor to the host as float32, without waiting for its device."""
        return self._download(numbers) or _NotANumber(numbers.numel())

    def _download(self, numbers: Tensor) -> Download | None:
        """Return None if the tensor can't be copied now, as while a CUDA graph is captured."""
        buffer = HostBuffer(4 * numbers.numel())
        memory = BufferSlice(buffer.bytes, buffer.address, len(buffer.bytes), 0)
        result = BufferedTensor(DTYPES["float32"], [memory])
        spec, staging = CopySpec.of(Signature.of(numbers, None), result.dtype), self._staging
        with suppress(RuntimeError):
            self._in_a_step(lambda: staging.copy_from(numbers.device)(result, numbers, None, spec))
            return result
        return None

    def watch(self, number: Tensor, is_loss: bool) -> None:
        """Show the flight recorder a loss, or a number that is finite if the gradients are."""

        def watch() -> None:
            if self._flight and (download := self._download(number)):
                self._flight.watch(download, is_loss)

        self._in_a_step(watch)

    def trigger(self, reason: str) -> bool:
        """Have the flight recorder dump the steps around the latest; False if it has none."""
        if not (self.is_open and self._flight and self._flight.has_begun):
            return False
        self._in_a_step(partial(self._flight.trigger, reason))
        return True

    def _in_a_step(self, action: Callable[[], T]) -> T | None:
        """Do something as part of the step under way, or else of the last."""
        try:
            return self._steps.in_a_step(action)
        except FAILURES as error:
            self.fail(error)
            return None

    def note(self, key: str, value: object) -> None:
        """Put a fact, which must be strict JSON, in the marker from the next commit on."""
        self._committer.extra[key] = value

    def note_loss_scale(self) -> None:
        """Note that a loss scaler is in use, so that overflowing gradients are normal."""
        self._committer.loss_is_scaled = True
        if self._flight:
            self._flight.loss_is_scaled = True

    def exclusive(self) -> AbstractContextManager[object]:
        """Keep other threads and signal handlers from recording within the block."""
        return self._steps.lock

    def is_interrupted(self) -> bool:
        """Say whether this is a signal handler, such as SLURM's, in the middle of a record."""
        return any(map(is_held, (self._steps.lock, self._threads.lock, self._stopping)))

    def flush(self) -> None:
        """Return once all finished steps are committed."""
        # A signal handler can interrupt the few lines that hold this lock, which a commit needs.
        if self.is_open and is_held(self._threads.lock):
            self._committer.ask()
            return
        self._guarded(self._flush)
        self._issue_notices()

    def _flush(self) -> None:
        self._threads.wait_for_device(self._staging.arrival())
        if self._flight:
            self._threads.wait(self._flight.settled())
        self._threads.wait(self._committer.ask())

    def close(self, failed: bool = False) -> None:
        """Commit, and end the threads. `failed` says that an exception is on its way."""
        is_interrupted = False
        try:
            is_interrupted = self.is_interrupted()
            if is_interrupted:
                self.flush()  # the exit guard closes it, at the latest
                return
            with self._stopping:  # another thread may be saving what it can
                self._undo.push(self._guard.cancel)  # only the main thread can restore SIGTERM
            if self.is_open:
                self._close(failed)
        except BaseException:  # a first Ctrl-C or SIGTERM must not cost the backlog; a second does
            if self.is_open and not (failed or is_interrupted):
                self._close(failed=True)
            raise
        finally:
            if not is_interrupted:
                try:
                    self._shut_down()
                except BaseException:
                    self._shut_down()
                    raise

    def _close(self, failed: bool) -> None:
        try:
            with sigterm_postponed(failed):
                if failed:
                    self._threads.shorten_timeout()
                    if self._flight and self._flight.has_begun:
                        self._steps.in_a_step(partial(self._flight.trigger, "exception"))
                self.end_step(partial=True)
                if self.is_open:
                    self._drain("failed" if failed else "closed")
        except WriteError as error:
            self._stop(error, may_raise=not failed)
        self._shut_down()
        self._issue_notices()
        if not failed:
            self._check_window(last=True)

    def _drain(self, state: str) -> None:
        threads, files = self._threads, self._files
        self._waits_before_close = self._waits_before_close or (
            threads.storage_wait_seconds,
            threads.device_wait_seconds,
        )
        total = self.stats.bytes_recorded
        bar = bar_if_slow("Writing the backlog", lambda: total - files.bytes_encoded, self.verbose)
        with bar as tick:
            if not self.has_failed:
                threads.wait_for_device(self._staging.arrival(), tick)
            if self._flight:
                threads.wait(self._flight.settled(last=True), tick)
            self._committer.state = state
            threads.wait(self._committer.ask(), tick)

    def fail(self, error: BaseException) -> None:
        """Stop recording, because of the storage or a device. Raises or warns, by `on_error`."""
        self._stop(error if isinstance(error, WriteError) else device_error(error))

    def _on_device_trouble(self, reason: str) -> None:
        """Save what has reached the host at once, since the process may not live much longer."""
        if self._flight:
            self._flight.dump_now(reason)
        self._committer.ask()

    def _stop(self, error: WriteError, may_raise: bool = True) -> None:
        threads = self._threads
        with threads.lock:
            is_first, self.has_failed = not self.has_failed, True
        if is_first and threads.is_exiting:  # the exception that ends the process matters more
            may_raise = False
        if is_first:  # another thread may meet the same error, and must not cut this one short
            with self._stopping:
                try:
                    if isinstance(error, DeviceError) and self.is_open:
                        self._save_finished_steps()
                except BaseException:  # as in `close`, it takes a second Ctrl-C to give them up
                    self._save_finished_steps()
                    raise
                finally:
                    threads.fail(TapError(str(error)))  # its traceback would keep tensors alive
                    self._shut_down()
        message = f"{threads.error(error)}. Recording has stopped; what was committed can be read"
        if may_raise and self._settings.on_error == "raise":
            hint = "To train on regardless, write on_error='warn'"
            raise TapError(f"{message}. {hint}") from error.__cause__
        if is_first:
            warn(message)

    def _save_finished_steps(self) -> None:
        with suppress(WriteError), sigterm_postponed(True):
            self._threads.shorten_timeout()
            with self._steps.lock:
                self._steps.close()
            self._threads.wait(self._staging.arrival())
            self._on_device_trouble(DEVICE_FAILURE)
            self._drain("failed")

    def _keep_pace(self) -> None:
        """Wait for the threads where they are further behind than the budget allows."""
        self._threads.check()
        if self._threads.device_failure:
            raise self._threads.device_failure
        if self._flight:
            self._flight.keep_pace()
        # Half of the index's share is for entries that are being committed, and half for new ones.
        if self._steps.pending_bytes > self._budget.index_bytes // 2:
            self._threads.wait(self._committer.ask(until_taken=True))

    def _check_window(self, last: bool = False) -> None:
        if self._flight and (problem := self._flight.size_problem(last)):
            if self._settings.on_error == "raise":
                raise ConfigError(problem)
            warn(f"{problem}. Until then it holds as many steps as fit")

    def _notify(self, message: str) -> None:
        self._notices.setdefault(message, False)

    def _issue_notices(self) -> None:
        for message, is_issued in self._notices.copy().items():
            if not is_issued:
                self._notices[message] = True
                warn(message)

    def _guarded(self, action: Callable[[], None]) -> None:
        if self.is_open:
            try:
                action()
            except WriteError as error:
                self._stop(error)
        elif self._is_inherited:
            raise TapError(f"{self.path} was opened before this process was forked: open it here")
        elif self.has_failed and self._settings.on_error == "raise":
            self._threads.check()

    def _disown(self) -> None:
        # A forked child has none of the threads, and a lock may have been held at the fork.
        self._steps.lock, self._stopping = threading.RLock(), threading.RLock()
        self._undo = UndoStack()
        self._steps.close()
        self.is_open, self._is_inherited = False, True

    def _shut_down(self) -> None:
        self.is_open = False
        self._steps.close()
        self._undo.close()

    def _release_memory(self) -> None:
        with self._steps.lock:  # a record on another thread may be under way
            for part in self._steps.parts:
                part.clear()
            if self._flight:
                self._flight.clear()
            self._staging.close(self.has_failed or self._threads.is_exiting)
