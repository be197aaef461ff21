"""What the callbacks for Lightning's and for transformers' Trainer have in common."""

import os
from collections.abc import Callable
from typing import Any, Literal, Self

import torch

from lightning_tap.capture.dry_run.preview import Preview
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.config.keys import TAP_KEYS, given_settings
from lightning_tap.config.values import (
    CastName,
    CompressionName,
    KindName,
    ModeName,
    OnErrorName,
    ParametersName,
    StageName,
)
from lightning_tap.config.yaml_file import load_keys
from lightning_tap.errors import warn
from lightning_tap.store import without_credentials
from lightning_tap.taps.base import BaseTap
from lightning_tap.taps.copied_runs import find_run
from lightning_tap.write.ranks import Ranks

Names = str | int | list[str | int] | None
_Reduction = str | Callable[[torch.Tensor], Any]


class TrainerTap(BaseTap):
    """A tap that a trainer calls. It opens its run anew for each of the trainer's loops."""

    # LightningCLI checks a config against these annotations. Each `Literal` therefore comes with
    # `str`, so that other spellings, such as "Overwrite" or "bf16", reach our own check.
    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        rules: list[dict[str, Any]] | None = None,
        layers: Names = None,
        exclude: Names = None,
        record: KindName | str | list[KindName | str] | None = None,
        tensors: Names = None,
        parameters: ParametersName | str | None = None,
        stages: StageName | str | list[StageName | str] | None = None,
        every: int | None = None,
        start: int | None = None,
        stop: int | None = None,
        at: int | list[int] | Literal["log"] | str | None = None,
        first_batches: int | None = None,
        ranks: int | list[int] | None = None,
        row_axes: int | None = None,
        batch_axis: int | None = None,
        mask: str | int | None = None,
        dtype: CastName | str | None = None,
        reduce: _Reduction | list[_Reduction] | None = None,
        log: bool | None = None,
        window: dict[str, Any] | None = None,
        sample_id: str | int | None = None,
        snapshot_every: int | None = None,
        probe: str | Callable[[Any], Any] | None = None,
        name: str = "tap",
        mode: ModeName | str = "create",
        compression: CompressionName | str = "auto",
        host_memory: int | str = "1GiB",
        device_memory: int | str = "256MiB",
        workers: int | None = None,
        commit_seconds: float = 30,
        stall_seconds: float = 120,
        on_error: OnErrorName | str = "raise",
        quiet: bool = False,
        storage_options: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        settings = given_settings(TrainerTap.__init__, locals(), TAP_KEYS)
        super().__init__({"path": path, **settings, **unknown})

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
        return self._preview(model, batch, steps)

    def _begin_loop(
        self, model: torch.nn.Module, stages: tuple[str, ...], ranks: Ranks
    ) -> RuleSet | None:
        """Apply the rules to the model. Return None if none of them holds in this loop."""
        self._in_loop = True
        rule_set = RuleSet(model, self._settings.rules, stages[:1], ranks.rank, ranks.world_size)
        return rule_set if rule_set.holds_in(stages) else None

    def _close(self, failed: bool) -> None:
        recording = self._recording
        super()._close(failed)
        if recording and not failed:  # so that the run is whole when the loop ends, on any rank
            recording.ranks.barrier()

    def _on_no_step(self, call: str) -> None:
        if self._in_loop and not self._recording:
            self._warn_once(f"{call} is not recorded: no rule has this loop among its stages")
        elif self._in_loop:
            self._warn_once(f"{call} is not recorded: it came before the first step")
        elif call == "trigger()":
            self._warn_once("trigger() writes nothing: this tap is not recording now")

    def _run_path(self, progress: Progress, ranks: Ranks) -> str:
        if self._settings.path:
            return self._settings.path
        path = self._default_path()
        if progress.path and ranks.rank == 0:
            places = filter(None, (path, self._checkpoint_path()))
            if earlier := find_run(progress, places, self._settings.storage_options or {}):
                path = earlier
            else:
                shown = without_credentials(path)
                warn(f"The run at {progress.path} is gone, so recording goes on in {shown}")
        return str(ranks.broadcast(path))

    def _default_path(self) -> str:
        raise NotImplementedError

    def _checkpoint_path(self) -> str | None:
        """Return where the loop's checkpoint was loaded from, if that is known."""
        raise NotImplementedError
