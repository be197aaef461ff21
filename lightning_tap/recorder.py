"""`Recorder`: rules on any PyTorch model, in a loop of your own."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap.capture import compiled
from lightning_tap.capture.logs import LogFunction
from lightning_tap.capture.plan import Plan
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.updates import Optimization
from lightning_tap.config.arguments import several
from lightning_tap.config.settings import TapSettings, tap_settings
from lightning_tap.config.values import STAGES
from lightning_tap.config.yaml_file import load_keys
from lightning_tap.errors import ConfigError, TapError
from lightning_tap.format.index import UNKNOWN, Position
from lightning_tap.recording import Recording, resume_info
from lightning_tap.write.opening import new_run_id
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.stats import Stats


class Recorder:
    """Records from a model while a `step` block is open.

        with Recorder(model, "run.zarr", layers="blocks.*", optimizers=[optimizer]) as recorder:
            for batch in loader:
                with recorder.step(batch):
                    ...

    The other keywords are the rule keys and run keys of docs/settings.md.

    Args:
        optimizers: Schedules count their updates; without any, they count steps.
        schedulers: Stored with the `optimizer` kind.
        scaler: Stored with the `optimizer` kind. Gradients are unscaled with or without it.
        resume: What `state_dict()` returned at the checkpoint that training goes on from.
        distributed: Under torch.distributed all ranks make a recorder together and write one
            run. False writes a run of one's own.
        log: A function that takes a dictionary of numbers and their step, such as `wandb.log`. It
            gets those of the rules with `log: true`, and of a rule that is given as keywords.
    """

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
        **settings: Any,
    ) -> None:
        if log and (settings.get("reduce") or not settings.get("rules")):
            settings["log"] = True  # for the rule that the keywords make
        checked = tap_settings({"path": path, **settings})
        _check_log(log, checked)
        progress = Progress() if resume is None else Progress.from_dict(resume)
        if not (path := checked.path or progress.path):
            raise ConfigError("path is missing: write Recorder(model, 'run.zarr', ...)")
        self._given = Optimization(
            tuple(map(_unwrapped, several(optimizers))), several(schedulers), scaler
        )
        ranks = Ranks.detect() if distributed else Ranks()
        plan = Plan(model, checked.rules, STAGES, ranks.rank, ranks.world_size)
        plan.refuse_hidden_kinds(model)
        if not all(isinstance(optimizer, Optimizer) for optimizer in self._given.optimizers):
            raise ConfigError(f"optimizers={optimizers!r:.60}: give a list of torch optimizers")
        if not self._given.optimizers and (
            needy := sorted(plan.kinds & {"param_grad", "update", "optimizer"})
        ):
            raise ConfigError(f"recording {needy[0]!r} needs the optimizer: add optimizers=[...]")
        origin = resume_info(progress, resume is not None, new_run_id())
        self._recording = Recording(
            path, checked, plan, ranks, progress, origin, STAGES, log or None
        )
        self._session = self._recording.session
        self._batches: dict[str, tuple[tuple[int | None, ...], int]] = {}
        self._closed = False
        try:
            self._recording.open(self._given, own_loop=True)
            self._handle = self._session.save_handle
        except BaseException:
            self._recording.close(failed=True)
            raise

    @classmethod
    def from_yaml(cls, model: nn.Module, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Make a recorder from a settings file. Keywords override it, and give the optimizers."""
        own = ("optimizers", "schedulers", "scaler", "resume", "distributed")
        objects = {key: overrides.pop(key) for key in own if key in overrides}
        function = {"log": overrides.pop("log")} if callable(overrides.get("log")) else {}
        return cls(model, **objects, **{**load_keys(file, overrides), **function})

    @property
    def path(self) -> str:
        """Where the run is."""
        return self._recording.writer.path

    @property
    def stats(self) -> Stats:
        """Bytes recorded and written, seconds waited, and peak memory."""
        return self._recording.writer.stats

    @contextmanager
    def step(
        self,
        batch: Any = None,
        stage: str = "train",
        *,
        epoch: int | None = None,
        batch_idx: int | None = None,
        dataloader_idx: int | None = None,
    ) -> Iterator[None]:
        """Make the block one step: the forward pass, and any backward pass and update.

        The keywords go into the index. A pass over the data ends when `stage` or `epoch` changes,
        or when `batch_idx` starts again at 0 in the first loader.
        """
        session = self._session
        if stage not in STAGES:
            raise ConfigError(f"stage={stage!r}: write one of {', '.join(STAGES)}")
        if self._closed or session.in_step:
            problem = "is closed" if self._closed else "is in a step already"
            raise TapError(f"this Recorder {problem}: open one step at a time, inside its block")
        given = (epoch, batch_idx, dataloader_idx)
        in_pass = self._count_batch(stage, *given)
        columns = [UNKNOWN if value is None else int(value) for value in given]
        try:
            session.begin_step(stage, Position._make([*columns, session.count("train")]), in_pass)
            session.before_forward(batch, self._given)
            yield
            session.end_step()
        except BaseException:
            session.end_step(partial=True)
            raise

    def _count_batch(
        self, stage: str, epoch: int | None, batch_idx: int | None, loader: int | None
    ) -> int:
        """Move on to the next pass if one begins, and return the batch's number in its loader."""
        previous, number = self._batches.get(stage, ((epoch, loader), -1))
        interrupted = stage not in ("train", self._session.stage)
        restarts = previous[0] != epoch or interrupted or (batch_idx == 0 and not loader)
        if restarts and number >= 0 and stage != "train":
            self._session.set_count(stage, self._session.count(stage) + 1)
        number = 0 if restarts or previous[1] != loader else number + 1
        self._batches[stage] = (epoch, loader), number
        return number if batch_idx is None else batch_idx

    def loss(self, loss: Any) -> None:
        """Give the step's loss, for the `loss` kind and for a flight recorder's triggers."""
        self._require_step("loss")
        self._session.record_loss(loss)

    def save(self, name: str, value: Any) -> None:
        """Record a tensor, or any other value, in the stream `<stage>/custom/<name>`."""
        if torch.compiler.is_compiling():
            return compiled.trace_save(self._handle, name, value, False)
        self._require_step("save")
        self._session.save(name, value)

    def trigger(self, reason: str = "manual") -> None:
        """Have the flight recorder write the steps around the one under way, or else the last."""
        self._require_step("trigger")
        self._session.trigger(reason)

    def _require_step(self, method: str) -> None:
        if self._closed or not self._session.stage:
            raise TapError(f"{method}() needs a step: call it inside `with recorder.step():`")

    def flush(self) -> None:
        """Return once all finished steps are committed, so that readers see them."""
        self._recording.writer.flush()

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return what to keep in a checkpoint and to give as `resume`."""
        if self._session.in_step:
            raise TapError("state_dict() is called inside a step: call it after the step's block")
        progress = self._recording.checkpoint()
        for stage in self._batches.keys() - {"train"}:  # the latest pass is over
            progress.counts[stage] = progress.counts.get(stage, 0) + 1
        return progress.as_dict()

    def close(self) -> None:
        """Remove the hooks, flush, and end the background threads. Closing twice does nothing."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        try:
            self._closed = True
            self._recording.close(failed=exception_type is not None)
        except BaseException:  # Ctrl-C may have come before closing began
            self._recording.close(failed=True)
            raise


def _check_log(log: object, settings: TapSettings) -> None:
    is_wanted = any(rule.log for rule in settings.rules)
    if (is_wanted or log) and not callable(log):
        raise ConfigError(
            "log needs a function of the numbers and their step: write Recorder(..., log=wandb.log)"
        )
    if log and not is_wanted:
        raise ConfigError("log would get no numbers: add log: true to a rule that has reduce")


def _unwrapped(optimizer: Any) -> Any:
    """Return the optimizer inside Fabric's or Lightning's, which is the one that hooks get."""
    classes = {cls.__name__ for cls in type(optimizer).__mro__}
    return (
        optimizer.optimizer if classes & {"_FabricOptimizer", "LightningOptimizer"} else optimizer
    )
