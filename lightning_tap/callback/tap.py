"""The Lightning callback."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import lightning.pytorch
import torch

from lightning_tap.base_tap import BaseTap
from lightning_tap.callback import trainers
from lightning_tap.callback.call import TrainerCall
from lightning_tap.callback.dry_run import TrainerDryRun
from lightning_tap.capture.plan import Plan
from lightning_tap.capture.progress import Progress
from lightning_tap.errors import ConfigError
from lightning_tap.recording import resume_info
from lightning_tap.store import resolve_path

if TYPE_CHECKING:
    _Callback = lightning.pytorch.Callback
else:
    import pytorch_lightning

    class _Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback to both packages, whose Trainers each check for their own class."""


Names = str | int | list[str | int] | None


class ActivationTap(BaseTap, _Callback):
    """Records activations, gradients and states from a Trainer's batches to a Zarr run.

        Trainer(callbacks=[ActivationTap("run.zarr", layers="blocks.*.mlp")]).fit(model, loader)

    The keys from `layers` to `window` make one rule, and `rules` takes several. docs/settings.md
    has the details, and the default that None stands for.

    Args:
        path: A folder or fsspec URL; by default `<name>.zarr` in the log directory.
        rules: Rules, each a mapping of rule keys.
        layers: Dotted names, globs, `re:REGEX`, `type:ClassName`, or `self` for the whole model.
        exclude: Layers to leave out, in the same forms.
        record: Kinds: input, output, input_grad, output_grad, param_grad, sample_grad_norm,
            update, state_dict, optimizer, rng, batch, loss, custom.
        tensors: Which tensors of a nested value: `first`, `all`, or paths.
        parameters: all, or trainable to leave frozen parameters out of states and gradients.
        stages: Of train, val, test and predict; by default the loop that was called.
        every: Record every so many optimizer updates, or passes outside training.
        start: The first update or pass to record.
        stop: The update or pass before which to stop.
        at: The updates or passes to record, or `log` for 0, 1, 2, 4, 8 and so on.
        first_batches: Record only so many batches from the start of each loader.
        ranks: The global ranks that record.
        row_axes: How many leading axes fold into rows.
        batch_axis: The axis to move to the front before storing.
        dtype: Cast floating-point tensors to bfloat16 or float16.
        reduce: Store less of each tensor: `moments`, `stats`, `mean:2,3`, `index:1=0`, or a
            function.
        log: Send the reduced numbers to the trainer's loggers as well.
        window: A flight recorder, such as `{"before": 8, "after": 2}`: steps stay in memory, and
            are written only around a trigger.
        sample_id: The path in the batch that says which sample each row is, such as `idx`.
        name: Tells two taps apart.
        mode: What to do with a run that exists: create refuses it; append; overwrite.
        compression: auto, fast, small or none.
        host_memory: The cap on host memory, in bytes or as text such as `1GiB`.
        device_memory: The cap on GPU memory.
        workers: How many threads compress and write.
        commit_seconds: How often readers, and a killed job, get to see new steps.
        stall_seconds: How long storage may hang before that is an error.
        on_error: When a write fails: raise, or warn and train on.
        quiet: Print no summary and no progress bar.
        storage_options: Passed to fsspec, for a URL.
    """

    _dry_run_class = TrainerDryRun

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        rules: list[dict[str, Any]] | None = None,
        layers: Names = None,
        exclude: Names = None,
        record: str | list[str] | None = None,
        tensors: Names = None,
        parameters: str | None = None,
        stages: str | list[str] | None = None,
        every: int | None = None,
        start: int | None = None,
        stop: int | None = None,
        at: int | list[int] | str | None = None,
        first_batches: int | None = None,
        ranks: int | list[int] | None = None,
        row_axes: int | None = None,
        batch_axis: int | None = None,
        dtype: str | None = None,
        reduce: str | Callable[[torch.Tensor], Any] | None = None,
        log: bool | None = None,
        window: dict[str, Any] | None = None,
        sample_id: str | int | None = None,
        name: str = "tap",
        mode: str = "create",
        compression: str = "auto",
        host_memory: int | str = "1GiB",
        device_memory: int | str = "256MiB",
        workers: int | None = None,
        commit_seconds: float = 30,
        stall_seconds: float = 120,
        on_error: str = "raise",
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
        return f"{type(self).__qualname__}{ {'name': self._settings.name}!r}"

    def state_dict(self) -> dict[str, Any]:
        progress = self._call.checkpoint() if self._call else self._loaded or self._progress
        return progress.as_dict() if progress.run_id else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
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
        plan = Plan(pl_module, rules, stages[:1], trainer.global_rank, trainer.world_size)
        if not plan.holds_in(stages):
            return
        plan.refuse_hidden_kinds(pl_module, trainer.strategy)
        if path := self._settings.path:  # for good, so that a later chdir starts no second run
            self._settings = self._settings.model_copy(update={"path": resolve_path(path)})
        progress, resuming = trainers.starting_point(trainer, self._progress, self._loaded)
        origin = resume_info(progress, resuming, self._new_id)
        # If opening raises, the trainer calls on_exception, which undoes what was done by then.
        self._call = TrainerCall(trainer, self, plan, self._settings, progress, origin)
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
