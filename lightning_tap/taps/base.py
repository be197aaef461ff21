"""What the callbacks for Lightning's and for transformers' Trainer have in common."""

import os
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch.utils.data import get_worker_info

from lightning_tap.capture import compiled
from lightning_tap.capture.dry_run.preview import Preview
from lightning_tap.capture.progress import Progress
from lightning_tap.config.settings import tap_settings
from lightning_tap.config.yaml_file import load_keys
from lightning_tap.errors import warn
from lightning_tap.store import resolve_path
from lightning_tap.taps.plan import DryRun
from lightning_tap.taps.recording import SAVED_IN_A_WORKER, Recording
from lightning_tap.write.opening import new_run_id
from lightning_tap.write.stats import Stats


class BaseTap:
    """The settings and methods that all taps share. A tap makes one recording for each loop."""

    _dry_run_class = DryRun

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = tap_settings(settings)
        if path := self._settings.path:  # resolved now, so that a later chdir changes nothing
            self._settings = self._settings.model_copy(update={"path": resolve_path(path)})
        self._recording: Recording | None = None
        self._dry_run: DryRun | None = None
        self._in_loop = False
        """Whether a loop has begun. It has no recording if no rule applies to its stages."""
        self._new_id = new_run_id()
        self._progress = Progress()
        self._stats = Stats()
        self._handle: torch.Tensor | None = None
        self._warned: set[str] = set()

    @classmethod
    def from_yaml(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Make a tap from a YAML file whose keys are the arguments of this class.

        Args:
            file: The path of the file.
            **overrides: Settings that replace those of the file. A rule key applies to every rule.

        Returns:
            The tap.

        Raises:
            ConfigError: The file can't be read, or a setting is wrong. The message gives the line.

        Examples:
            >>> tap = ActivationTap.from_yaml("tap.yaml", every=100)
        """
        return cls(**load_keys(file, overrides))

    @property
    def path(self) -> str | None:
        """The run's folder or URL. Without a `path` argument, it is None until recording starts."""
        return self._progress.path or self._settings.path

    @property
    def stats(self) -> Stats:
        """Bytes recorded and written, seconds waited, and peak memory, in the latest loop."""
        return self._recording.writer.stats if self._recording else self._stats

    def plan(self, model: torch.nn.Module, batch: Any = None, *, steps: int = 1000) -> Preview:
        """Print what would be recorded, from a dry run on a copy of the model.

        Nothing is written. Without rules, it lists the model's layers.

        Args:
            model: A LightningModule, whose steps are run, or another module, whose `forward` is.
            batch: One batch, as the DataLoader makes it. Without one, there are no shapes.
            steps: The number of training batches to give the total size for.

        Returns:
            The streams of each rule, with their shapes and sizes.

        Raises:
            ConfigError: A rule does not fit the model, or the model does not take the batch.

        Examples:
            >>> preview = ActivationTap(layers="blocks.*").plan(model, next(iter(loader)))
            >>> preview.bytes_per_step
        """
        self._dry_run = self._dry_run_class(self._settings, self)
        try:
            return self._dry_run.preview(model, batch, steps)
        finally:
            self._dry_run = None

    def save(self, name: str, value: Any, *, grad: bool = False) -> None:
        """Record a tensor, or any other value, in the stream `<stage>/custom/<name>`.

        Call it during a step, such as from `training_step`. Outside the trainer's loops it does
        nothing.

        Args:
            name: The last part of the stream's name.
            value: A tensor, an array, a number, text, or lists and mappings of them.
            grad: Also record the gradient, in `<stage>/custom_grad/<name>`.

        Raises:
            ConfigError: `name` is not text.

        Examples:
            >>> tap.save("inputs", inputs)
        """
        if torch.compiler.is_compiling():
            compiled.trace_save(self._handle, name, value, grad)
        elif self._dry_run and self._dry_run.session:
            self._dry_run.session.save(name, value, grad)
        elif get_worker_info() or (self._recording and self._recording.is_inherited):
            self._warn_once(f"save({name!r}) {SAVED_IN_A_WORKER}")
        elif self._recording and self._recording.session.stage:
            self._recording.session.save(name, value, grad)
        elif self._in_loop and not self._is_sanity_check():
            reason = "it came before the first step"
            if not self._recording:
                reason = "no rule has this loop among its stages"
            self._warn_once(f"save({name!r}) is not recorded: {reason}")

    def trigger(self, reason: str = "manual") -> None:
        """Make the flight recorder write the steps around the current step.

        Between steps, it applies to the last step.

        Args:
            reason: Text to store with the trigger, for `run.triggers`.

        Raises:
            ConfigError: No rule has a `window`.
        """
        if self._dry_run or self._is_sanity_check():
            return
        if self._recording:
            self._recording.session.trigger(reason)
        else:
            self._warn_once("trigger() writes nothing: this tap is not recording now")

    def flush(self) -> None:
        """Wait until all finished steps are committed, so that readers see them.

        Raises:
            TapError: A write has failed, and `on_error` is "raise".
        """
        if self._recording:
            self._recording.writer.flush()

    def __getstate__(self) -> dict[str, Any]:
        # A copy, such as one inside a copy of the model, records nothing into this call's run.
        return {**vars(self), "_recording": None, "_in_loop": False, "_handle": None}

    def _is_sanity_check(self) -> bool:
        return False

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _leave_loop(self) -> None:
        if self._recording:
            self._stats = self._recording.writer.stats
        self._recording, self._handle, self._in_loop, self._warned = None, None, False, set()
