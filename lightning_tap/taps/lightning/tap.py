"""The Lightning callback."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import lightning.pytorch

from lightning_tap._compat import lightning_api
from lightning_tap._compat.patching import patch_method
from lightning_tap._compat.signals import signals_held
from lightning_tap.capture.progress import Progress
from lightning_tap.errors import ConfigError, warn
from lightning_tap.format.index import UNKNOWN, Position
from lightning_tap.taps.callback import TrainerTap
from lightning_tap.taps.lightning import trainers
from lightning_tap.taps.lightning.metrics import Metrics
from lightning_tap.taps.lightning.ordering import reorder_callbacks
from lightning_tap.taps.lightning.plan import TrainerDryRun

if TYPE_CHECKING:
    _Callback = lightning.pytorch.Callback
else:
    import pytorch_lightning

    class _Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback to both packages, whose Trainers each check for their own class."""


class ActivationTap(TrainerTap, _Callback):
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
        stages: The stages to record: `train`, `val`, `test`, `predict` or `probe`. By default that
            of the loop that was called, which is `train` for a fit.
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
        mask: The path in the batch of a tensor that is nonzero where a position is real, such as
            `attention_mask`. Reductions and analyses then leave out the padding.
        dtype: Store floating-point tensors as `bfloat16` or `float16`. By default they keep their
            dtype.
        reduce: Store a reduction in place of each tensor, such as `moments`, `stats`,
            `fingerprint`, `mean:2,3`, `index:1=0`, or a function. A list gives a stream for each.
        log: Also send the reduced numbers to the trainer's loggers. It needs `reduce`.
        window: Make the rule a flight recorder, as in `{"before": 8, "after": 2}`. Its steps stay
            in memory, and are written only around a trigger, such as a NaN or a loss spike.
        sample_id: The path in the batch that holds each sample's id, such as `idx`.
        snapshot_every: Keep all that `run.rerun` needs to give any tensor of any step later, with
            a snapshot once in this many updates. A `parameters` beside it applies to the snapshots.
        probe: A function that takes the model and runs it on a fixed batch, or its import path.
            Rules with the stage `probe` record it before each due update, and after the last.
        name: A name that tells two taps apart, in checkpoints, logs and the default path.
        mode: What to do if the run exists: `create` refuses it unless training resumes, `append`
            continues after its last step, and `overwrite` deletes it.
        compression: `auto`, `fast`, `small` or `none`. All are lossless.
        host_memory: The most host memory for the buffers of one process, in bytes or as text
            such as `1GiB`.
        device_memory: The most GPU memory for buffers, on all GPUs of one process.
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
    _NOT_COPIED = (*TrainerTap._NOT_COPIED, "_trainer", "_batch")

    _trainer: Any = None
    _loaded: Progress | None = None
    """The position from a checkpoint, until the loop that it was loaded for has ended."""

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
        progress = self._loaded or self._progress
        if self._recording:
            progress = self._recording.checkpoint(self._step_is_done())
        return progress.as_dict() if progress.run_id else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the position to continue from. Lightning calls this when it loads a checkpoint.

        Args:
            state_dict: What `state_dict` returned.
        """
        self._loaded = Progress.from_dict(state_dict)

    def on_init_end(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse transformers' Trainer, which is the only one to call this."""
        raise ConfigError(
            "ActivationTap is for Lightning's Trainer. For transformers' Trainer, use TapCallback "
            "with the same keys: from lightning_tap.huggingface import TapCallback"
        )

    on_train_begin = on_prediction_step = on_init_end

    def _is_paused(self) -> bool:
        return super()._is_paused() or bool(self._trainer and self._trainer.sanity_checking)

    def _default_path(self) -> str:
        folder = str(self._trainer.log_dir or self._trainer.default_root_dir)  # a collective
        return f"{folder.rstrip('/')}/{self._settings.name}.zarr"

    def _checkpoint_path(self) -> str | None:
        return str(self._trainer.ckpt_path or "") or None

    def _begin(self, trainer: Any, pl_module: Any) -> None:
        """Start at the first loop: only then are the model and the checkpoint in place."""
        if self._in_loop:
            return
        self._trainer, loop, ranks = trainer, trainers.loop(trainer), trainers.ranks(trainer)
        if not (rule_set := self._begin_loop(pl_module, loop.stages, ranks)):
            return
        rule_set.refuse_hidden_kinds(pl_module, trainer.strategy)
        self._batch: list[Any] = []
        self._batches_done = self._total_updates = 0
        self._started: set[str] = set()
        self._fetching = trainers.fetching_stages(trainer, loop.stages)
        self._metrics = Metrics(self._settings.name)
        progress, resuming = trainers.starting_point(trainer, self._progress, self._loaded)
        recording = self._open(rule_set, loop, ranks, progress, resuming)
        with signals_held():
            # Around the step itself: other callbacks may still change weights or batch after this
            # one's on_train_batch_start, and the loss that callbacks get is already divided.
            for stage in loop.stages:
                method = trainers.STEP_METHODS[stage]
                patch_method(recording.undo, trainer.strategy, method, self._around_step)
            reorder_callbacks(trainer, self, recording)
        if not trainer.loggers and any(rule.log for rule in self._settings.rules):
            warn("log: true has no effect, since the Trainer has no logger: give it one")

    def _close(self, failed: bool) -> None:
        try:
            if self._recording and self._step_is_done():
                self._recording.session.end_step()
        except BaseException:
            failed = True
            raise
        finally:
            self._loaded, self._batch = None, []
            try:
                super()._close(failed)
            finally:
                self._trainer = None

    def _step_is_done(self) -> bool:
        # A callback before this one may save or raise after the batch, in its on_train_batch_end.
        if not (self._trainer and self._recording and self._recording.session.stage == "train"):
            return False
        return lightning_api.batches_done(self._trainer) > self._batches_done

    def _begin_step(self, stage: str, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        if not self._recording or self._is_paused():
            return
        trainer, session = self._trainer, self._recording.session
        if stage not in self._started:
            self._started.add(stage)
            trainers.warn_of_shuffling(trainer, self._recording.rule_set, stage)
            if stage == "train":
                self._total_updates = trainers.total_updates(trainer)
        session.end_step()  # a module can skip the rest of an epoch, and on_train_batch_end with it
        if stage == "train":
            self._batches_done = lightning_api.batches_done(trainer)
        position = Position(trainer.current_epoch, batch_idx, dataloader_idx, trainer.global_step)
        if stage in self._fetching:  # the callbacks then get the previous step's batch
            position = position._replace(batch_idx=UNKNOWN, dataloader_idx=UNKNOWN)
            batch, batch_idx = None, lightning_api.steps_in_pass(trainer)
        session.begin_step(stage, position, batch_idx)
        session.watch_layers(False)  # until the other callbacks have had their turn
        self._batch = [batch]

    def _around_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._recording and (session := self._recording.session).in_step):
            return step(*args, **kwargs)
        if self._batch:  # only the first time, since LBFGS runs the step again and again
            session.watch_layers(True)
            session.before_forward(self._batch.pop())
        outputs = step(*args, **kwargs)
        if session.stage != "predict" and (loss := trainers.loss_of(outputs)) is not None:
            session.record_loss(loss)
        return outputs

    def _end_step(self, *args: Any, **kwargs: Any) -> None:
        self._batch = []
        if (recording := self._recording) and recording.session.in_step:
            recording.session.end_step()
            if recording.session.stage == "train":
                recording.expect_updates(self._total_updates)
                self._metrics.log(self._trainer, recording)

    def _end_pass(self, trainer: Any, stage: str) -> None:
        if self._recording and not self._is_paused():
            self._recording.session.end_pass(stage)
        if trainer.state.fn.value != "fit":
            self._close(failed=False)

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

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._recording:  # a step of manual optimization may have replaced an optimizer
            self._recording.session.watcher.follow()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._recording and self._recording.session.watcher.loop.announces_updates:
            self._recording.session.watcher.announce(optimizer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_pass(trainer, "val")

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_pass(trainer, "test")

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_pass(trainer, "predict")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(failed=False)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(failed=False)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(failed=True)
