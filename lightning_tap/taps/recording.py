"""A session and the writer that it records to: opened and closed together, by every tap."""

import os
import sys
import time

from rich.filesize import decimal

from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture import compiled
from lightning_tap.capture.layers import ROOT
from lightning_tap.capture.optimizers import Loop
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.capture.session import Session
from lightning_tap.capture.snapshots import Guide
from lightning_tap.config.settings import TapSettings
from lightning_tap.config.values import LOOP_STAGES
from lightning_tap.errors import warn
from lightning_tap.write.lineage import ResumeInfo
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.writer import Writer

_LONG_WAIT_SECONDS, _LONG_WAIT_SHARE = 1.0, 0.05
_TRIGGERS_SHOWN = 10
_PROJECT_AFTER_UPDATES = (3, 100, 3000)


class Recording:
    """One attempt of one rank. Making it acquires nothing, and `close` is always safe to call."""

    def __init__(
        self,
        path: str,
        settings: TapSettings,
        rule_set: RuleSet,
        loop: Loop,
        ranks: Ranks,
        progress: Progress,
        resume: ResumeInfo,
        guide: Guide | None,
    ) -> None:
        self.writer = Writer(path, settings, ranks, resume, rule_set.windows())
        self.session = Session(rule_set, self.writer, progress, loop, settings, self.log, guide)
        self.rule_set, self.stages, self.ranks = rule_set, self.session.stages, ranks
        self.undo = UndoStack()
        """For what a tap has patched to see the steps."""
        self.expects_records = True
        self._settings, self._progress, self._log = settings, progress, loop.log
        self._has_logger_failed = False
        self._first_update = self.session.count("train")
        self._projections = [] if guide else list(_PROJECT_AFTER_UPDATES)
        self._opened_at: float | None = None
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that records."""
        return os.getpid() != self._process

    def open(self) -> None:
        """Open the run and hook the model. If this raises, the caller must still call `close`."""
        writer, progress = self.writer, self._progress
        writer.open()
        progress.path, progress.steps = writer.path, dict(writer.next_steps)
        progress.run_id, progress.attempt = writer.opening.run_id, writer.opening.attempt
        self.session.attach()
        if self.session.used.by_layer:
            compiled.forget_graphs()
        if writer.verbose:
            self._print_start()
            self.session.coverage.remark = lambda text: _print([f"lightning-tap: {text}"])
        self._opened_at = time.monotonic()

    def log(self, metrics: dict[str, float], step: int) -> None:
        """Hand numbers to the user's loggers, whose errors end training only if `on_error` says."""
        try:
            if self._log:
                self._log(metrics, step)
        except Exception as error:
            if self._settings.on_error == "raise":
                error.add_note(
                    "lightning-tap was logging its numbers. To train on regardless, write "
                    "on_error='warn'"
                )
                raise
            if not self._has_logger_failed:
                self._has_logger_failed = True
                warn(
                    f"Logging raised {type(error).__name__}: {error}. The logged curves may have "
                    "gaps, but recording goes on"
                )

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

    def close(self, failed: bool) -> None:
        """Unhook the model and commit. `failed` says that an exception is on its way."""
        has_ended = False
        try:
            try:
                if not failed:
                    self.session.probe_after_training()
            finally:
                self.undo.close()
                self.session.close(failed)
            has_ended = not failed
        finally:
            self.writer.close(failed=not has_ended)
        if self._opened_at is None:
            return
        self.session.report(is_last=True)
        if self.writer.has_failed:
            return
        if self.writer.verbose:
            self._print_end(time.monotonic() - self._opened_at)
        if self.expects_records and not failed:
            resumed = self.writer.opening.attempt > 0
            self.session.coverage.warn_of_missing(self.stages, resumed)

    def _print_start(self) -> None:
        attempt = f" (attempt {self._progress.attempt})" if self._progress.attempt else ""
        lines = [f"lightning-tap: recording to {self.writer.path}{attempt}"]
        for rule in self.rule_set.rules:
            if not (stages := [stage for stage in rule.stages if stage in self.stages]):
                continue
            what, names = ", ".join(rule.settings.record), rule.layer_names
            if len(names) > 3:
                what += f" of {len(names)} layers ({names[0]} … {names[-1]})"
            elif names == (ROOT,):
                what += " of the whole model"
            elif names:
                what += f" of {', '.join(names)}"
            where = "any stage" if tuple(stages) == LOOP_STAGES else ", ".join(stages)
            lines.append(f"  {what}: {where}, {rule.describe()}")
        if not self.rule_set.rules:
            lines.append(
                '  only what you save(). To record layers, give a rule such as layers="**"'
            )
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
        who = "rank 0 " if self.ranks.world_size > 1 else ""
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
    # A rich progress bar replaces sys.stderr, to keep text off its line. A Console bypasses that.
    print("\n".join(lines), file=sys.stderr, flush=True)
