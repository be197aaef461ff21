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
from lightning_tap.dry_run import DryRun
from lightning_tap.errors import warn
from lightning_tap.recording import SAVED_IN_A_WORKER, Recording
from lightning_tap.store import resolve_path
from lightning_tap.write.opening import new_run_id
from lightning_tap.write.stats import Stats


class BaseTap:
    """A tap's settings, and the methods that a user calls. It makes one recording for each loop."""

    _dry_run_class = DryRun

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = tap_settings(settings)
        if path := self._settings.path:  # for good, so that a later chdir starts no second run
            self._settings = self._settings.model_copy(update={"path": resolve_path(path)})
        self._recording: Recording | None = None
        self._dry_run: DryRun | None = None
        self._in_loop = False
        """Whether a loop has begun. It has no recording if no rule holds in it."""
        self._new_id = new_run_id()
        self._progress = Progress()
        self._stats = Stats()
        self._handle: torch.Tensor | None = None
        self._warned: set[str] = set()

    @classmethod
    def from_yaml(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Make a tap from a file whose keys are this class's arguments. Keywords override them."""
        return cls(**load_keys(file, overrides))

    @property
    def path(self) -> str | None:
        """Where the run is; None while that is still for the trainer to say."""
        return self._progress.path or self._settings.path

    @property
    def stats(self) -> Stats:
        """Bytes recorded and written, seconds waited, and peak memory, of the latest call."""
        return self._recording.writer.stats if self._recording else self._stats

    def plan(self, model: torch.nn.Module, batch: Any = None, *, steps: int = 1000) -> Preview:
        """Print and return what would be recorded, from a dry run on a copy of the model.

        Without rules, it lists the model's layers. Nothing is written.

        Args:
            model: A LightningModule, whose steps are run, or any module, whose `forward` is.
            batch: One batch, as the DataLoader makes it. Without one there are no shapes.
            steps: How many training batches to give the total for.

        Raises:
            ConfigError: A rule does not fit the model, or the model does not take the batch.
        """
        self._dry_run = self._dry_run_class(self._settings, self)
        try:
            return self._dry_run.preview(model, batch, steps)
        finally:
            self._dry_run = None

    def save(self, name: str, value: Any, *, grad: bool = False) -> None:
        """Record a tensor, or any other value, in the stream `<stage>/custom/<name>`.

        Args:
            name: The last part of the stream's name.
            value: A tensor, an array, a number, text, or lists and mappings of them.
            grad: Record the gradient too, in `<stage>/custom_grad/<name>`.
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
        """Have the flight recorder write the steps around the one under way, or else the last."""
        if self._dry_run or self._is_sanity_check():
            return
        if self._recording:
            self._recording.session.trigger(reason)
        else:
            self._warn_once("trigger() writes nothing: this tap is not recording now")

    def flush(self) -> None:
        """Return once all finished steps are committed, so that readers see them."""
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
