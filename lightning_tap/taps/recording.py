"""A session and the writer that it records to: opened and closed together, by every adapter."""

import os
import time
from collections.abc import Sequence

from rich.console import Console
from rich.filesize import decimal

from lightning_tap.capture.logs import LogFunction
from lightning_tap.capture.optimizers import Optimization
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.capture.session import Session
from lightning_tap.config.settings import TapSettings
from lightning_tap.config.values import STAGES
from lightning_tap.errors import warn
from lightning_tap.format.attempts import SUPERSEDED_STAGES, read_root
from lightning_tap.store import open_store, without_credentials
from lightning_tap.write.opening import ResumeInfo
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.writer import Writer

_LONG_WAIT_SECONDS, _LONG_WAIT_SHARE = 1.0, 0.05
_TRIGGERS_SHOWN = 10
_PROJECT_AFTER_UPDATES = (3, 100, 3000)
_RESTART_COUNTERS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")

SAVED_IN_A_WORKER = (
    "is not recorded: it was called in another process, such as a DataLoader's worker. Put the "
    "value into the batch, and record that"
)


def was_requeued() -> bool:
    """Say whether a scheduler has started this job again, perhaps before its first checkpoint."""
    return any(os.environ.get(counter, "0") not in ("", "0") for counter in _RESTART_COUNTERS)


def default_path(folder: str, settings: TapSettings, progress: Progress, ranks: Ranks) -> str:
    """Choose the path of a tap that was given none. Every rank must call this."""
    path = f"{str(folder).rstrip('/')}/{settings.name}.zarr"
    if progress.path and ranks.rank == 0:
        # A checkpoint keeps the path without the login that the folder's URL may have.
        shown = without_credentials(path)
        earlier = path if progress.path == shown else progress.path
        if read_root(open_store(earlier, settings.storage_options)):
            path = earlier
        else:
            warn(f"The run at {progress.path} is gone, so recording goes on in {shown}")
    return str(ranks.broadcast(path))


def resume_info(progress: Progress, resuming: bool, new_id: str) -> ResumeInfo:
    """Say which run is ours and, for a resumed fit, from which steps it starts over."""
    steps = {stage: progress.steps.get(stage, 0) for stage in SUPERSEDED_STAGES}
    return ResumeInfo(progress.run_id, progress.attempt, steps if resuming else None, new_id)


class Recording:
    """One attempt of one rank. Making it acquires nothing, and `close` is always safe to call."""

    def __init__(
        self,
        path: str,
        settings: TapSettings,
        rule_set: RuleSet,
        ranks: Ranks,
        progress: Progress,
        resume: ResumeInfo,
        stages: Sequence[str],
        log: LogFunction | None,
    ) -> None:
        self.writer = Writer(path, settings, ranks, resume, rule_set.windows())
        self.session = Session(
            rule_set, self.writer, progress, stages, settings.sample_id, settings.name, log
        )
        self._rule_set, self._progress, self._stages = rule_set, progress, stages
        self._has_other_ranks = ranks.world_size > 1
        self._first_update = self.session.count("train")
        self._projections = list(_PROJECT_AFTER_UPDATES)
        self._opened_at: float | None = None
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that records."""
        return os.getpid() != self._process

    def open(self, given: Optimization, own_loop: bool, counts_updates: bool = True) -> None:
        """Open the run and hook the model. If this raises, the caller must still call `close`."""
        writer, progress = self.writer, self._progress
        writer.open()
        progress.path, progress.steps = writer.path, dict(writer.next_steps)
        progress.run_id, progress.attempt = writer.opening.run_id, writer.opening.attempt
        self.session.attach()
        self.session.watch_training(given, own_loop, counts_updates)
        if writer.verbose:
            self._print_start()
        self._opened_at = time.monotonic()

    def checkpoint(self, step_is_done: bool = False) -> Progress:
        """Commit all that a resume from here would not run again, and return where it starts.

        A signal handler may call this at any moment. `step_is_done` says that the step under way
        counts as finished, although the session has not ended it yet.
        """
        progress = self.session.progress(step_is_done)
        if (step_is_done or not self.session.in_step) and not self.writer.is_interrupted():
            self.session.end_step()
        self.writer.flush()
        return progress

    def expect_updates(self, total: int) -> None:
        """Say after a step how many updates the run will have, to warn if the disk is too small."""
        updates = self.session.count("train")
        if self._projections and updates - self._first_update >= self._projections[0]:
            del self._projections[0]
            if size := self.session.coverage.projected_bytes(self._first_update, updates, total):
                self.writer.expect_bytes(size)

    def close(self, failed: bool = False, expects_records: bool = True) -> None:
        """Unhook the model and commit. `failed` says that an exception is on its way."""
        try:
            self.session.close(failed)
            self.writer.close(failed)
        except BaseException:  # perhaps Ctrl-C, anywhere in those two
            try:
                self.session.close(failed=True)
            finally:
                self.writer.close(failed=True)
            raise
        opened_at, self._opened_at = self._opened_at, None
        if opened_at is not None:
            self.session.report_arrivals(is_last=True)
        if opened_at is None or self.writer.has_failed:
            return
        if self.writer.verbose:
            self._print_end(time.monotonic() - opened_at)
        if expects_records and not failed:
            self.session.warn_of_missing(resumed=self.writer.opening.attempt > 0)

    def _print_start(self) -> None:
        attempt = f" (attempt {self._progress.attempt})" if self._progress.attempt else ""
        lines = [f"lightning-tap: recording to {self.writer.path}{attempt}"]
        for rule in self._rule_set.rules:
            if not (stages := [stage for stage in rule.stages if stage in self._stages]):
                continue
            what, names = ", ".join(rule.settings.record), rule.layer_names
            if len(names) > 3:
                what += f" of {len(names)} layers ({names[0]} … {names[-1]})"
            elif names:
                what += f" of {', '.join(names)}"
            where = "any stage" if len(stages) == len(STAGES) else ", ".join(stages)
            lines.append(f"  {what}: {where}, {rule.describe()}")
        _print(lines)

    def _print_end(self, seconds: float) -> None:
        """Say what recording has cost, and what to do if that was much."""
        writer, stats = self.writer, self.writer.stats
        written = decimal(stats.bytes_written)
        if stats.bytes_written:
            written += f" (compression {stats.bytes_recorded / stats.bytes_written:.2f}x)"
        waited = f"{stats.storage_wait_seconds:.1f} s for storage"
        if stats.device_wait_seconds:
            waited += f", {stats.device_wait_seconds:.1f} s for a busy GPU"
        who = "rank 0 " if self._has_other_ranks else ""
        lines = [
            f"lightning-tap: {who}recorded {decimal(stats.bytes_recorded)} and wrote {written} to "
            f"{writer.path}",
            f"  training waited {waited}, and {stats.drain_seconds:.1f} s at the end",
        ]
        for trigger in writer.triggers[:_TRIGGERS_SHOWN]:
            first, last = trigger["first_step"], trigger["last_step"]
            dump = "nothing is written" if first is None else f"steps {first} to {last} are written"
            where = f"{trigger['stage']} step {trigger['step']}"
            lines.append(f"  {trigger['reason']} at {where}: {dump}")
        # A CPU that has only run ahead of the GPU would have waited for it anyway.
        if stats.storage_wait_seconds > max(_LONG_WAIT_SECONDS, _LONG_WAIT_SHARE * seconds):
            lines.append(
                f"  That is {stats.storage_wait_seconds / seconds:.0%} of the time: writing could "
                "not keep up. Record less (every, fewer layers, dtype: bfloat16), add workers if "
                "cores are free, write to a faster disk, or raise host_memory if the data comes in "
                "bursts."
            )
        _print(lines)


def _print(lines: list[str]) -> None:
    Console(stderr=True).print("\n".join(lines), markup=False, highlight=False, soft_wrap=True)
