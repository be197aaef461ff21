"""The base class of `ActivationTap`, `TapCallback` and `Recorder`."""

from collections.abc import Mapping
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import get_worker_info

from lightning_tap._compat.signals import signals_held
from lightning_tap.capture import compiled
from lightning_tap.capture.dry_run.preview import Preview
from lightning_tap.capture.optimizers import Loop
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.capture.session import Session
from lightning_tap.capture.snapshots import Guide
from lightning_tap.config.settings import tap_settings
from lightning_tap.errors import ConfigError, warn
from lightning_tap.format.attempts import SUPERSEDED_STAGES
from lightning_tap.store import resolve_path
from lightning_tap.taps.plan import DryRun
from lightning_tap.taps.recording import Recording
from lightning_tap.taps.writing import WritesRun
from lightning_tap.write.lineage import ResumeInfo, new_run_id
from lightning_tap.write.ranks import Ranks

_open_taps: "WeakKeyDictionary[BaseTap, int]" = WeakKeyDictionary()
"""Those that record now, with their threads. The user's own must not see a rerun's steps."""


class BaseTap(WritesRun):
    """Records from a model. A subclass opens and closes the run, and says where steps begin."""

    _dry_run_class = DryRun
    _NOT_COPIED: tuple[str, ...] = ("_recording", "_writer", "_handle", "_in_loop", "_dry_run")
    """A copy, such as one inside a copy of the model, has these at the defaults of its class."""

    _recording: Recording | None = None
    _handle: torch.Tensor | None = None
    _dry_run: DryRun | None = None
    _guide: Guide | None = None
    """Set by a rerun, whose tap this is."""
    _in_loop = False
    """Whether a loop has begun. It has no recording if no rule applies to its stages."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = tap_settings(settings)
        if path := self._settings.path:  # resolved now, so that a later chdir changes nothing
            self._settings = self._settings.model_copy(update={"path": resolve_path(path)})
        self._new_id = new_run_id()
        self._progress = Progress()
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in self._NOT_COPIED}

    def save(self, name: str, value: Any, *, grad: bool = False) -> None:
        """Record a tensor, or any other value, in the stream `<stage>/custom/<name>`.

        Call it during a step, such as from `training_step`. Outside a trainer's loops it does
        nothing.

        Args:
            name: The last part of the stream's name.
            value: A tensor, an array, a number, text, or lists and mappings of them.
            grad: Also record the gradient, in `<stage>/custom_grad/<name>`.

        Raises:
            ConfigError: `name` is not text.
            TapError: A `Recorder` has had no step yet, or is closed.

        Examples:
            >>> tap.save("inputs", inputs)
        """
        if torch.compiler.is_compiling():
            compiled.trace_save(self._handle, name, value, grad)
        elif self._dry_run and self._dry_run.session:
            self._dry_run.session.save(name, value, grad)
        elif rerun := _rerun_under_way():  # the model calls the tap that it was trained with
            if rerun._recording and rerun._guide and rerun._guide.next_step()[2]:
                rerun._recording.session.save(name, value, grad)
        elif session := self._session_for(f"save({name!r})"):
            session.save(name, value, grad)

    def trigger(self, reason: str = "manual") -> None:
        """Make the flight recorder write the steps around the current step.

        Between steps, it applies to the last step.

        Args:
            reason: Text to store with the trigger, for `run.triggers`.

        Raises:
            ConfigError: No rule has a `window`.
            TapError: A `Recorder` has had no step yet, or is closed.
        """
        if session := self._session_for("trigger()"):
            session.trigger(reason)

    def _session_for(self, call: str) -> Session | None:
        """Return the session that takes a call of the user's, or else say why there is none."""
        recording = self._recording
        if get_worker_info() or (recording and recording.is_inherited):
            self._warn_once(
                f"{call} is not recorded: it was called in another process, such as a "
                "DataLoader's worker. Put the value into the batch, and record that"
            )
        elif not self._is_paused():
            if recording and recording.session.stage:
                return recording.session
            self._on_no_step(call)
        return None

    def _is_paused(self) -> bool:
        """Say whether the model is running steps that are not meant to be recorded."""
        return self._dry_run is not None or _rerun_under_way() not in (None, self)

    def _on_no_step(self, call: str) -> None:
        """Deal with a call that has no step to belong to."""
        raise NotImplementedError

    def _is_new_fit(self, loop: Loop) -> bool:
        """Say whether a loop that has no checkpoint trains from the start."""
        return "train" in loop.stages

    def _run_path(self, progress: Progress, ranks: Ranks) -> str:
        """Choose the run's path. Every rank calls this."""
        raise NotImplementedError

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _preview(self, model: torch.nn.Module, batch: Any, steps: int) -> Preview:
        self._dry_run = self._dry_run_class(self._settings, self)
        try:
            return self._dry_run.preview(model, batch, steps)
        finally:
            self._dry_run = None

    def _open(
        self, rule_set: RuleSet, loop: Loop, ranks: Ranks, progress: Progress, resuming: bool
    ) -> Recording:
        """Open the run and hook the model, or else leave nothing behind. All ranks call this."""
        steps = {stage: progress.steps.get(stage, 0) for stage in SUPERSEDED_STAGES}
        resume = ResumeInfo(
            progress.run_id,
            progress.attempt,
            steps if resuming else None,
            self._new_id,
            is_tap=True,
            is_new_fit=self._is_new_fit(loop),
        )
        path = self._run_path(progress, ranks)
        if self._guide:
            _refuse_if_recorded(rule_set.layers.root)
            loop = self._guide.take_over(loop, rule_set.layers, ranks)
        recording = Recording(
            path, self._settings, rule_set, loop, ranks, progress, resume, self._guide
        )
        try:
            self._recording, self._writer, self._progress = recording, recording.writer, progress
            _open_taps[self] = get_ident()
            recording.open()
            self._handle = recording.session.save_handle
        except BaseException:
            self._close(failed=True)
            raise
        return recording

    def _close(self, failed: bool) -> None:
        with signals_held():
            try:
                if self._recording:
                    self._recording.close(failed)
            finally:
                self._recording, self._handle, self._in_loop = None, None, False
                self._warned = set()
                _open_taps.pop(self, None)


def _rerun_under_way() -> BaseTap | None:
    return next(
        (tap for tap, at in [*_open_taps.items()] if tap._guide and at == get_ident()), None
    )


def _refuse_if_recorded(model: torch.nn.Module) -> None:
    for tap in [*_open_taps]:
        if tap._recording and tap._recording.rule_set.layers.root is model:
            raise ConfigError(
                f"this model is being recorded to {tap._progress.path}, which would get the "
                "rerun's steps too: give rerun a new model, or wait until that recording has ended"
            )
