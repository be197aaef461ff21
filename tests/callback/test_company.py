"""The tap among Lightning's other parts, and what it leaves behind."""

import copy
import gc
import io
import weakref

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn

from lightning_tap import ActivationTap, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree, run_python


def fit_and_compare(path, model, *callbacks, **options):
    tap = ActivationTap(path, rules=models.EVERYTHING)
    models.trainer(tap, *callbacks, **options).fit(model, models.loader(), models.loader(4))
    models.assert_run_matches(open_run(path), model.seen)


def test_the_pytorch_lightning_package(path):
    class Model(models.Steps, pytorch_lightning.LightningModule):
        pass

    fit_and_compare(path, Model(), package=pytorch_lightning)


def test_two_taps_at_once(path):
    model, other = (
        models.Model(),
        ActivationTap("other.zarr", name="other", rules=models.EVERYTHING),
    )
    fit_and_compare(path, model, other)
    models.assert_run_matches(open_run("other.zarr"), model.seen)
    assert "training_step" not in vars(model.trainer.strategy)


class Tunable(models.Model):
    lr, batch_size = 0.01, 4

    def train_dataloader(self):
        return models.loader(64, self.batch_size)

    def val_dataloader(self):
        return models.loader(4)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


@pytest.mark.parametrize("way", ["tuner", "callback"])
def test_tuner_trials_are_not_recorded(path, way):
    class Forget(lightning.Callback):
        def on_train_start(self, trainer, model):
            model.seen.clear()

    model, tap = Tunable(), ActivationTap(path, rules=models.EVERYTHING)
    finder = [LearningRateFinder(1e-4, 1e-2, 15)] * (way == "callback")
    trainer = models.trainer(tap, Forget(), *finder, limit_val_batches=0)
    if way == "tuner":
        Tuner(trainer).lr_find(model, min_lr=1e-4, max_lr=1e-2, num_training=15)
        Tuner(trainer).scale_batch_size(model, max_trials=2)
        assert not path.exists()
    trainer.fit(model)
    models.assert_run_matches(open_run(path), model.seen)


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
def test_stochastic_weight_averaging(path):
    model, swa = models.Model(), StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)
    tap = ActivationTap(path, layers="head", record=["output", "state_dict"])
    models.trainer(swa, tap, max_epochs=3).fit(model, models.loader())
    run, outputs = open_run(path), model.seen["train/output/head"]
    assert len(outputs) == 4 * 6  # with the epoch that updates batch norm
    assert_same_tree([run["train/output/head"].tensor(step) for step in range(24)], outputs)
    for step in run["train/state_dict/head.bias"].steps:
        assert_same(
            run.state_dict(step)["head.bias"], model.seen["train/state_dict"][step]["head.bias"]
        )


def test_validation_under_ema_records_the_averaged_weights(path):
    model, tap = (
        models.Model(),
        ActivationTap(path, layers="self", record="state_dict", stages="val"),
    )
    ema = WeightAveraging(avg_fn=get_ema_avg_fn(0.9))
    models.trainer(tap, ema, max_epochs=2).fit(model, models.loader(), models.loader(4))
    assert_same_tree(open_run(path).state_dict(0, "val"), model.seen["val/state_dict"][0])
    averaged, trained = model.seen["val/state_dict"][0], model.seen["train/state_dict"][6]
    assert not torch.equal(averaged["head.bias"], trained["head.bias"])


def test_a_copy_of_the_hooked_model_runs_and_records_nothing(path):
    class Copying(models.Model):
        def training_step(self, batch, batch_idx):
            file = io.BytesIO()
            torch.save(self.blocks, file)
            for twin in (
                copy.deepcopy(self.blocks),
                torch.load(io.BytesIO(file.getvalue()), weights_only=False),
            ):
                twin.eval()(torch.ones(1, 8))
            assert b"lightning_tap" not in file.getvalue()
            copy.deepcopy(self.trainer.callbacks[0]).save("lost", batch[0])
            return super().training_step(batch, batch_idx)

    fit_and_compare(path, Copying())
    assert not [name for name in open_run(path).streams if "custom" in name]


def test_layers_built_in_configure_model(path):
    class Late(models.Model):
        def __init__(self):
            super().__init__()
            del self.head

        def configure_model(self):
            self.head = nn.Linear(8, 2)

    fit_and_compare(path, Late())


def test_a_change_by_a_later_callback_is_in_the_steps_state_and_batch(path):
    class Meddler(lightning.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            batch[0].mul_(2)
            model.head.bias.data.add_(1)

    fit_and_compare(path, models.Model(), Meddler())


def test_an_epoch_cut_short_by_the_module(path):
    class Skipping(models.Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    tap = ActivationTap(path, layers="head")
    models.trainer(tap, max_epochs=2).fit(Skipping(), models.loader())
    run = open_run(path)
    assert (run["train/output/head"].steps, run.partial_steps) == ([0, 1, 3, 4], {})


def test_no_tensor_outlives_its_step_and_nothing_outlives_the_run(path):
    class Watching(models.Model):
        watched = ()

        def training_step(self, batch, batch_idx):
            assert not [reference for reference in self.watched if reference() is not None]
            hidden = self.blocks(self.stem(batch[0])[None])
            output = self.head(hidden)
            base = output if output._base is None else output._base  # no view in newer versions
            self.watched = [weakref.ref(t) for t in (hidden, output, base)]
            self.watched += [weakref.ref(t.untyped_storage()) for t in (hidden, output, batch[0])]
            return output.square().mean()

    patched = (torch.amp.GradScaler.scale, torch.amp.GradScaler.step)
    model, tap = Watching(), ActivationTap(path, rules=models.EVERYTHING)
    gc.disable()
    try:
        models.trainer(tap).fit(model, models.loader())
    finally:
        gc.enable()
    assert not [m for m in model.modules() if m._forward_hooks or m._forward_pre_hooks]
    assert (torch.amp.GradScaler.scale, torch.amp.GradScaler.step) == patched
    gone = weakref.ref(model.head)
    assert tap.stats.bytes_recorded > 0
    del model, tap  # Lightning ties each callback to the model
    gc.collect()
    assert gone() is None


@pytest.mark.slow
def test_lightning_cli(tmp_path):
    (tmp_path / "fit.yaml").write_text(
        """
trainer:
  max_epochs: 1
  accelerator: cpu
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_tap.ActivationTap
      init_args:
        path: run.zarr
        host_memory: 0.5 gb
        layers: blocks.*.mlp
        at: log
        rules:
          - {layers: head, record: [output_grad, state_dict], every: 2}
"""
    )
    code = """
        from lightning.pytorch.cli import LightningCLI
        from tests.support import models

        class Model(models.Model):
            def train_dataloader(self):
                return models.loader()

        LightningCLI(Model)
    """
    # The second time from the config that the first one saved, with every default spelt out.
    run_python(code, "fit", "--config", "fit.yaml")
    (tmp_path / "run.zarr").rename("first.zarr")
    run_python(code, "fit", "--config", "lightning_logs/version_0/config.yaml")
    for run in open_run("first.zarr"), open_run("run.zarr"):
        assert run["train/output/blocks.1.mlp"].steps == [0, 1, 2, 4]
        assert run["train/output_grad/head"].steps == [0, 2, 4]
        assert run.attempts[0]["settings"]["host_memory"] == 500_000_000
