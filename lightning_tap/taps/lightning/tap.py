"""The Lightning callback."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import lightning.pytorch
import torch

from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.config.values import (
    CastName,
    CompressionName,
    KindName,
    ModeName,
    OnErrorName,
    ParametersName,
    StageName,
)
from lightning_tap.errors import ConfigError
from lightning_tap.store import resolve_path
from lightning_tap.taps.base import BaseTap
from lightning_tap.taps.lightning import trainers
from lightning_tap.taps.lightning.call import TrainerCall
from lightning_tap.taps.lightning.plan import TrainerDryRun
from lightning_tap.taps.recording import resume_info

if TYPE_CHECKING:
    _Callback = lightning.pytorch.Callback
else:
    import pytorch_lightning

    class _Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback to both packages, whose Trainers each check for their own class."""


Names = str | int | list[str | int] | None
_Reduction = str | Callable[[torch.Tensor], Any]


class ActivationTap(BaseTap, _Callback):
    """A Lightning callback that records activations, gradients and states to a Zarr run.

    A rule says what to record and when. The keywords from `layers` to `window` make one rule,
    and `rules` takes several. Wherever a list is allowed, one value will do.

    Args:
        path: A folder or an fsspec URL. By default `<name>.zarr` in the trainer's log directory.
        rules: A list of rules. Each is a mapping with the keys from `layers` to `window`.
        layers: The layers to record: dotted names, globs such as `blocks.*`, `re:REGEX`,
            `type:ClassName`, or `self` for the whole model.
        exclude: The layers to leave out, in the same forms as `layers`.
        record: The kinds to record: `output` (the default), `input`, `input_grad`, `output_grad`,
            `param_grad`, `sample_grad_norm`, `update`, `state_dict`, `optimizer`, `rng`, `batch`,
            `loss` or `custom`.
        tensors: Which tensors of a nested value to record: `first`, `all`, or paths such as
            `logits`. By default `first`, or `all` for a batch.
        parameters: `all` (the default), or `trainable` to leave frozen parameters out of states,
            gradients and updates.
        stages: The stages to record: `train`, `val`, `test` or `predict`. By default that of the
            loop that was called, which is `train` for a fit.
        every: Record once in this many optimizer updates. Outside training, it counts passes over
            the data. By default 1.
        start: The first update or pass to record. By default 0.
        stop: The update or pass at which recording stops. It is not recorded itself.
        at: A list of the updates or passes to record, or `log` for 0, 1, 2, 4, 8 and so on. It
            replaces `every`, `start` and `stop`.
        first_batches: Record only this many batches from the start of each loader.
        ranks: The global ranks that record. By default all.
        row_axes: How many leading axes are flattened into rows. By default 1. With 2, each token
            is a row.
        batch_axis: The axis to move to the front before storing, for time-first layers.
        dtype: Store floating-point tensors as `bfloat16` or `float16`. By default they keep their
            dtype.
        reduce: Store a reduction in place of each tensor, such as `moments`, `stats`,
            `fingerprint`, `mean:2,3`, `index:1=0`, or a function. A list gives a stream for each.
        log: Also send the reduced numbers to the trainer's loggers. It needs `reduce`.
        window: Make the rule a flight recorder, as in `{"before": 8, "after": 2}`. Its steps stay
            in memory, and are written only around a trigger, such as a NaN or a loss spike.
        sample_id: The path in the batch that holds each sample's id, such as `idx`.
        name: A name that tells two taps apart, in checkpoints, logs and the default path.
        mode: What to do if the run exists: `create` refuses it unless training resumes, `append`
            continues after its last step, and `overwrite` deletes it.
        compression: `auto`, `fast`, `small` or `none`. All are lossless.
        host_memory: The most host memory that recording uses in one process, in bytes or as text
            such as `1GiB`.
        device_memory: The most GPU memory that staging buffers use, on all GPUs of one process.
        workers: How many chunks are compressed at once. By default it follows the number of cores.
        commit_seconds: How often new steps are committed. A committed step is visible to readers,
            and survives if the job is killed.
        stall_seconds: How long a request to the storage may hang before that is an error.
        on_error: What to do when a write fails: `raise` an error, or `warn`, stop recording and
            continue training.
        quiet: Print no summary and no progress bar.
        storage_options: Passed to fsspec, if `path` is a URL.
        **unknown: Any other key is an error that names the nearest setting.

    Raises:
        ConfigError: A setting is wrong. A rule that does not fit the model raises it when the
            trainer's first loop starts.

    Examples:
        >>> tap = ActivationTap("new.zarr", layers="blocks.*.mlp", record=["output", "output_grad"])
        >>> lightning.Trainer(max_steps=2, callbacks=[tap]).fit(model, loader)
    """

    _dry_run_class = TrainerDryRun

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
        dtype: CastName | str | None = None,
        reduce: _Reduction | list[_Reduction] | None = None,
        log: bool | None = None,
        window: dict[str, Any] | None = None,
        sample_id: str | int | None = None,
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
        given = {k: v for k, v in locals().items() if k not in ("self", "unknown", "__class__")}
        super().__init__({**given, **unknown})
        self._call: TrainerCall | None = None
        self._loaded: Progress | None = None

    @property
    def state_key(self) -> str:
        """The key of the tap's state in a checkpoint. It includes `name`."""
        return f"{type(self).__qualname__}{ {'name': self._settings.name}!r}"

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the tap's position. Lightning calls this when it saves a checkpoint.

        Returns:
            What a resumed fit needs in order to continue the same run. It is empty until recording
            has started.
        """
        progress = self._call.checkpoint() if self._call else self._loaded or self._progress
        return progress.as_dict() if progress.run_id else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the position to continue from. Lightning calls this when it loads a checkpoint.

        Args:
            state_dict: What `state_dict` returned.
        """
        self._loaded = Progress.from_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_call": None}

    def on_init_end(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse transformers' Trainer, which is the only one to call this."""
        raise ConfigError(
            "ActivationTap is for Lightning's Trainer. For transformers' Trainer, use TapCallback "
            "with the same keys: from lightning_tap.huggingface import TapCallback"
        )

    on_train_begin = on_prediction_step = on_init_end

    def _is_sanity_check(self) -> bool:
        return bool(self._call and self._call.is_sanity_check)

    def _begin(self, trainer: Any, pl_module: Any) -> None:
        """Start at the first loop: only then are the model and the checkpoint in place."""
        if self._in_loop:
            return
        self._in_loop = True
        stages = trainers.STAGES_OF_CALL[trainer.state.fn.value]
        rules = self._settings.rules
        rule_set = RuleSet(pl_module, rules, stages[:1], trainer.global_rank, trainer.world_size)
        if not rule_set.holds_in(stages):
            return
        rule_set.refuse_hidden_kinds(pl_module, trainer.strategy)
        if path := self._settings.path:  # resolved now, so that a later chdir changes nothing
            self._settings = self._settings.model_copy(update={"path": resolve_path(path)})
        progress, resuming = trainers.starting_point(trainer, self._progress, self._loaded)
        resume_from = resume_info(progress, resuming, self._new_id)
        # If opening raises, the trainer calls on_exception, which undoes what was done by then.
        self._call = TrainerCall(trainer, self, rule_set, self._settings, progress, resume_from)
        self._recording, self._progress = self._call.recording, progress
        self._call.open()
        self._handle = self._call.session.save_handle

    def _finish(self, failed: bool = False) -> None:
        # The call is kept until it has closed, so that on_exception can finish closing it.
        if call := self._call:
            try:
                call.close(failed)
            finally:
                if failed:
                    self._forget_call()
        self._forget_call()

    def _forget_call(self) -> None:
        self._leave_loop()
        self._call = self._loaded = None

    def _begin_step(self, stage: str, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        if self._call:
            self._call.begin_step(stage, batch, batch_idx, dataloader_idx)

    def _end_step(self, *args: Any, **kwargs: Any) -> None:
        if self._call:
            self._call.end_step()

    def _end_pass(self, trainer: Any, stage: str) -> None:
        if self._call:
            self._call.end_pass(stage)
        if trainer.state.fn.value != "fit":
            self._finish()

    on_train_start = on_test_start = on_predict_start = _begin
    on_train_batch_end = on_validation_batch_end = _end_step
    on_test_batch_end = on_predict_batch_end = _end_step

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        # A mistake should show before the sanity check, but a resume needs the training loader.
        if not (trainer.sanity_checking and trainer.ckpt_path):
            self._begin(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._begin_step("train", batch, batch_idx, 0)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_step("val", batch, batch_idx, dataloader_idx)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_step("test", batch, batch_idx, dataloader_idx)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_step("predict", batch, batch_idx, dataloader_idx)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._call:
            self._call.before_update(optimizer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_pass(trainer, "val")

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_pass(trainer, "test")

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_pass(trainer, "predict")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(failed=True)
