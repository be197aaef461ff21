"""`Recorder`: rules on any PyTorch model, in a loop of your own."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap.capture.dry_run.preview import Preview
from lightning_tap.capture.logs import LogFunction, for_wandb
from lightning_tap.capture.optimizers import Loop, Optimization
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.capture.session import Session
from lightning_tap.config.arguments import several
from lightning_tap.config.keys import TAP_KEYS, given_settings
from lightning_tap.config.settings import TapSettings
from lightning_tap.config.values import (
    LOOP_STAGES,
    CastName,
    CompressionName,
    KindName,
    ModeName,
    OnErrorName,
    ParametersName,
    StageName,
)
from lightning_tap.config.yaml_file import load_keys
from lightning_tap.errors import ConfigError, TapError, warn
from lightning_tap.format.index import UNKNOWN, Position
from lightning_tap.taps.base import BaseTap
from lightning_tap.taps.writing import ClosedByUser
from lightning_tap.write.ranks import Ranks

Names = str | int | Sequence[str | int]
_Reduction = str | Callable[[torch.Tensor], Any]
_OBJECTS = ("optimizers", "schedulers", "scaler", "resume", "distributed")
"""The arguments that are no settings."""


class Recorder(BaseTap, ClosedByUser):
    """Records from any PyTorch model, in a training loop of your own.

    Put each batch's work inside `with recorder.step(batch):`. Use the recorder in a `with` block,
    or call `close` at the end.

    The keywords from `rules` to `storage_options` are the settings of `ActivationTap`, where each
    is explained. The one difference is that a rule without `stages` applies to all but `probe`.

    Args:
        model: The model to record from.
        path: A folder or an fsspec URL. It may be left out if `resume` is given.
        optimizers: The optimizer, or a list of them. Schedules such as `every` count their
            updates, or steps if there are none. The kinds `optimizer` and `update` need them, and
            so does `param_grad` in training. To replace an optimizer later, change the list.
        schedulers: The learning rate schedulers, which are stored with the kind `optimizer`.
        scaler: The loss scaler, which is stored with the kind `optimizer`. Gradients are unscaled
            whether or not it is given.
        resume: What `state_dict` returned at the checkpoint that training continues from.
        distributed: Under `torch.distributed`, all ranks make a recorder together and write one
            run. Set this to False to write a separate run from this process.
        log: A function that takes a dictionary of numbers and their step, such as `wandb.log`. It
            gets the numbers of the rules with `log: true`, and of a rule given as keywords.
        **unknown: Other spellings of the settings, such as upper case. Any other key is an error.

    Raises:
        ConfigError: A setting is wrong, or a rule does not fit the model.
        TapError: The run can't be opened for writing.

    Examples:
        >>> with Recorder(model, "new.zarr", layers="blocks.*", optimizers=optimizer) as recorder:
        ...     for inputs, targets in loader:
        ...         with recorder.step((inputs, targets)):
        ...             loss = torch.nn.functional.mse_loss(model(inputs), targets)
        ...             loss.backward()
        ...             optimizer.step()
        ...             optimizer.zero_grad()
    """

    _NOT_COPIED = (*BaseTap._NOT_COPIED, "_model")
    _has_planned = False

    def __init__(
        self,
        model: nn.Module,
        path: str | os.PathLike[str] | None = None,
        *,
        optimizers: Optimizer | Sequence[Optimizer] = (),
        schedulers: Any = (),
        scaler: GradScaler | None = None,
        resume: Mapping[str, Any] | None = None,
        distributed: bool = True,
        log: LogFunction | None = None,
        rules: Sequence[Mapping[str, Any]] | None = None,
        layers: Names | None = None,
        exclude: Names | None = None,
        record: KindName | Sequence[KindName] | None = None,
        tensors: Names | None = None,
        parameters: ParametersName | None = None,
        stages: StageName | Sequence[StageName] | None = None,
        every: int | None = None,
        start: int | None = None,
        stop: int | None = None,
        at: int | Sequence[int] | Literal["log"] | None = None,
        first_batches: int | None = None,
        ranks: int | Sequence[int] | None = None,
        row_axes: int | None = None,
        batch_axis: int | None = None,
        mask: str | int | None = None,
        dtype: CastName | torch.dtype | None = None,
        reduce: _Reduction | Sequence[_Reduction] | None = None,
        window: Mapping[str, Any] | None = None,
        sample_id: str | int | None = None,
        snapshot_every: int | None = None,
        probe: str | Callable[[Any], Any] | None = None,
        name: str = "tap",
        mode: ModeName = "create",
        compression: CompressionName = "auto",
        host_memory: int | str = "1GiB",
        device_memory: int | str = "256MiB",
        workers: int | None = None,
        commit_seconds: float = 30,
        stall_seconds: float = 120,
        on_error: OnErrorName = "raise",
        quiet: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        settings = given_settings(Recorder.__init__, locals(), TAP_KEYS - {"log"}) | unknown
        if log and (settings.get("reduce") or not settings.get("rules")):
            settings["log"] = True  # for the rule that the keywords make
        super().__init__({"path": path, **settings})
        _check_log(log, self._settings)
        group = Ranks.detect() if distributed else Ranks()
        rule_set = RuleSet(model, self._settings.rules, LOOP_STAGES, group.rank, group.world_size)
        rule_set.refuse_hidden_kinds(model)
        _check_optimizers(several(optimizers), self._settings)
        self._model = model
        self._batches: dict[str, tuple[tuple[int | None, ...], int]] = {}
        loop = Loop(
            LOOP_STAGES,
            lambda: Optimization(several(optimizers), several(schedulers), scaler),
            log=for_wandb(log, self._settings.name) if log else None,
        )
        progress = Progress() if resume is None else Progress.from_dict(resume)
        recording = self._open(rule_set, loop, group, progress, resume is not None)
        self._path, recording.expects_records = recording.writer.path, False

    @classmethod
    def from_yaml(cls, model: nn.Module, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Make a recorder from a YAML file of settings.

        Args:
            model: The model to record from.
            file: The path of the file.
            **overrides: Settings that replace those of the file, and the arguments that a file
                can't hold, such as `optimizers`. A rule key applies to every rule.

        Returns:
            The recorder, ready for its first step.

        Raises:
            ConfigError: The file can't be read, or a setting is wrong. The message gives the line.

        Examples:
            >>> with Recorder.from_yaml(model, "tap.yaml", optimizers=optimizer) as recorder:
            ...     with recorder.step():
            ...         model(inputs)
        """
        objects = {key: overrides.pop(key) for key in _OBJECTS if key in overrides}
        function = {"log": overrides.pop("log")} if callable(overrides.get("log")) else {}
        return cls(model, **objects, **{**load_keys(file, overrides), **function})

    def plan(self, batch: Any = None, *, steps: int = 1000) -> Preview:
        """Print and return what would be recorded, from a dry run on a copy of the model.

        Nothing is added to the run, and the model and the random state stay as they are.

        Args:
            batch: What the model's `forward` takes: a tensor, a tuple of arguments or a mapping
                of keyword arguments. Without one there are no shapes.
            steps: The number of training batches to give the total size for.

        Returns:
            The streams of each rule, with their shapes and sizes. Without rules, all layers.

        Raises:
            ConfigError: The model can't be copied, or does not take the batch.

        Examples:
            >>> recorder.plan(inputs).bytes_per_step
        """
        self._has_planned = True
        return self._preview(self._model, batch, steps)

    @contextmanager
    def step(
        self,
        batch: Any = None,
        stage: StageName = "train",
        *,
        epoch: int | None = None,
        batch_idx: int | None = None,
        dataloader_idx: int | None = None,
    ) -> Iterator[None]:
        """Make a `with` block one step: the forward pass, and any backward pass and update.

        The keywords are stored in the index of each stream. A pass over the data ends when `stage`
        or `epoch` changes, or when `batch_idx` starts again at 0 in the first loader.

        Args:
            batch: The batch, for the kind `batch` and for `sample_id`.
            stage: The stage that the step belongs to.
            epoch: The number of the epoch.
            batch_idx: The number of the batch in its loader.
            dataloader_idx: The number of the loader, if there are several.

        Raises:
            ConfigError: There is no such stage.
            TapError: The recorder is closed or already in a step, or a write has failed.

        Examples:
            >>> with recorder.step(inputs, "val", epoch=3), torch.no_grad():
            ...     model(inputs)
        """
        recording = self._recording
        if stage not in LOOP_STAGES:
            raise ConfigError(f"stage={stage!r}: write one of {', '.join(LOOP_STAGES)}")
        if not recording or recording.session.in_step:
            problem = "is in a step already" if recording else "is closed"
            raise TapError(f"this Recorder {problem}: open one step at a time, inside its block")
        session, recording.expects_records = recording.session, True
        given = (epoch, batch_idx, dataloader_idx)
        in_pass = self._count_batch(session, stage, *given)
        columns = [UNKNOWN if value is None else int(value) for value in given]
        try:
            session.begin_step(stage, Position._make([*columns, session.count("train")]), in_pass)
            session.before_forward(batch)
            yield
            session.end_step()
        except BaseException:
            session.end_step(partial=True)
            raise

    def _count_batch(
        self,
        session: Session,
        stage: str,
        epoch: int | None,
        batch_idx: int | None,
        loader: int | None,
    ) -> int:
        """Move on to the next pass if one begins, and return the batch's number in its loader."""
        previous, number = self._batches.get(stage, ((epoch, loader), -1))
        interrupted = stage not in ("train", session.stage)
        restarts = previous[0] != epoch or interrupted or (batch_idx == 0 and not loader)
        if restarts and number >= 0 and stage != "train":
            session.end_pass(stage)
        number = 0 if restarts or previous[1] != loader else number + 1
        self._batches[stage] = (epoch, loader), number
        return number if batch_idx is None else batch_idx

    def loss(self, loss: Any) -> None:
        """Report the step's loss, for the kind `loss` and for a flight recorder's triggers.

        Args:
            loss: The loss, as a tensor or a number.

        Raises:
            TapError: No step has begun yet, or the recorder is closed.

        Examples:
            >>> with recorder.step():
            ...     loss = torch.nn.functional.mse_loss(model(inputs), targets)
            ...     recorder.loss(loss)
        """
        if session := self._session_for("loss()"):
            session.record_loss(loss)

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the recorder's position, to keep in a checkpoint.

        Returns:
            The value to give as `resume` when training continues from that checkpoint.

        Raises:
            TapError: It is called inside a step.

        Examples:
            >>> checkpoint = {"model": model.state_dict(), "recorder": recorder.state_dict()}
        """
        if self._recording and self._recording.session.in_step:
            raise TapError("state_dict() is called inside a step: call it after the step's block")
        state = (self._recording.checkpoint() if self._recording else self._progress).as_dict()
        for stage in self._batches.keys() - {"train"}:  # the latest pass is over
            state["counts"][stage] = state["counts"].get(stage, 0) + 1
        return state

    def _on_no_step(self, call: str) -> None:
        if self._writer:  # a copy has none, and ignores all calls
            raise TapError(f"{call} needs a step: call it inside `with recorder.step():`")

    def _is_new_fit(self, loop: Loop) -> bool:
        # A loop that appends may have loaded a checkpoint of which the recorder knows nothing.
        return self._settings.mode != "append"

    def _run_path(self, progress: Progress, ranks: Ranks) -> str:
        if not (path := self._settings.path or progress.path):
            raise ConfigError("path is missing: write Recorder(model, 'run.zarr', ...)")
        return path

    def _close(self, failed: bool) -> None:
        was_open = self._recording is not None
        super()._close(failed)
        if was_open and self._settings.rules and not (failed or self._batches or self._has_planned):
            warn(
                "Nothing was recorded, since no step was entered: put each batch's forward pass, "
                "backward pass and update inside `with recorder.step(batch):`"
            )


def _check_log(log: object, settings: TapSettings) -> None:
    is_wanted = any(rule.log for rule in settings.rules)
    if (is_wanted or log) and not callable(log):
        raise ConfigError(
            "log needs a function of the numbers and their step: write Recorder(..., log=wandb.log)"
        )
    if log and not is_wanted:
        raise ConfigError("log would get no numbers: add log: true to a rule that has reduce")


def _check_optimizers(optimizers: Sequence[Any], settings: TapSettings) -> None:
    if not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise ConfigError(f"optimizers={list(optimizers)!r:.60}: give a list of torch optimizers")
    if settings.snapshot_every and not optimizers:
        raise ConfigError("snapshot_every needs the optimizer: add optimizers=[...]")
    for rule in () if optimizers else settings.rules:
        kinds = ["optimizer", "update"]
        if "train" in (
            rule.stages or LOOP_STAGES
        ):  # in other stages, backward alone gives gradients
            kinds.append("param_grad")
        if needing_optimizer := sorted(set(rule.record).intersection(kinds)):
            raise ConfigError(
                f"recording {needing_optimizer[0]!r} needs the optimizer: add optimizers=[...]"
            )
