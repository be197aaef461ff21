"""Rerunning a LightningModule gives, bit for bit, what the module itself saw in training."""

import copy
import dataclasses
import random
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_tap import (
    ActivationTap,
    ConfigError,
    NotRecordedError,
    TapError,
    TapWarning,
    open_run,
)
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree, files_of

DETAIL = [
    {"layers": ["blocks.*", "head"], "record": ["output", "output_grad"]},
    {"record": ["batch", "loss"]},
]
POSITION = ["step", "epoch", "batch_idx", "global_step"]


class Noisy(models.Model):
    """Draws from every global generator, and depends on where in training it is."""

    def forward(self, x):
        noise = random.gauss() + np.random.randn() + self.current_epoch - self.global_step
        return super().forward(x + noise / 100)


def drawing(batch):
    """A collate function, which draws between any two steps."""
    random.random(), np.random.rand(), torch.rand(1)
    return torch.utils.data.default_collate(batch)


def record(path, model, *callbacks, loader=None, settings=None, fit=None, **options):
    tap = ActivationTap(path, **settings or {"snapshot_every": 3})
    if loader is None:
        loader = models.loader(20, shuffle=True, collate_fn=drawing)
    options = {"max_epochs": 3, "limit_val_batches": 0, **options}
    models.trainer(tap, *callbacks, **options).fit(model, loader, models.loader(4), **fit or {})
    return open_run(path)


def assert_rerun(run, seen, model, steps, **options):
    path = f"detail{len(list(Path().glob('detail*')))}.zarr"
    detail = run.rerun(model, steps, path=path, rules=DETAIL, **options)
    assert detail.rerun_of["approximate"] is False
    for name in ("output/blocks.0", "output/head", "output_grad/blocks.1", "loss/loss"):
        stream = detail[f"train/{name}"]
        assert stream.steps == list(steps)
        expected = run["train/loss/loss"].select(step=steps).index
        assert stream.index[POSITION].tolist() == expected[POSITION].tolist()
        for step in steps if stream.name in seen else ():
            assert_same(stream.tensor(step), seen[stream.name][step], f"{name} at {step}")
    for step in steps:
        assert_same_tree(detail.batch(step), seen["train/batch"][step])
    return detail


def test_every_kind_of_any_step_across_epochs_and_validation(path):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "val_check_interval": 3}
    run = record(path, source := Noisy(), limit_val_batches=1, **options)
    assert run["train/state_dict/head.bias"].steps == [0, 5, 10]
    for steps in (range(3, 13), [1, 13], [14]):
        assert_rerun(run, source.seen, Noisy(), steps)

    kinds = ["state_dict", "optimizer", "param_grad"]
    detail = run.rerun(Noisy(), range(2, 8), path="all.zarr", layers="self", record=kinds)
    assert detail["train/param_grad/head.bias"].steps == [3, 4, 6]
    for step, update in [(3, 1), (4, 2), (6, 3)]:
        expected = source.seen["train/param_grad"][update]["head.bias"]
        assert_same(detail["train/param_grad/head.bias"].tensor(step), expected)
    for step in (2, 4, 5, 7):
        assert_same_tree(detail.state_dict(step), source.seen["train/state_dict"][step])
        assert_same_tree(detail.optimizer_state_dict(step), source.seen["train/optimizer"][step])
    every = run.rerun(Noisy(), path="every.zarr", layers="head", every=4)
    assert every["train/output/head"].steps == [0, 1, 7, 8, 14]


def test_snapshots_do_not_change_training(path):
    def fit(*taps):
        random.seed(0), np.random.seed(0)
        models.trainer(*taps).fit(model := Noisy(), models.loader(shuffle=True))
        return dict(model.seen)

    assert_same_tree(fit(ActivationTap(path, snapshot_every=2)), fit())


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(models.loader(20).dataset)


def test_an_epoch_of_unknown_length_still_ends_accumulation(path):
    settings, loader = {"snapshot_every": 100}, DataLoader(Endless(), 4)
    options = {"accumulate_grad_batches": 3, "max_epochs": 2}
    run = record(path, source := Noisy(), loader=loader, settings=settings, **options)
    assert_rerun(run, source.seen, Noisy(), range(3, 10))


class Plateau(models.Model):
    def validation_step(self, batch, batch_idx):
        self.log("never_better", float(self.current_epoch))

    def configure_optimizers(self):
        rate = 1 / self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=rate, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "never_better"}]


def test_a_scheduler_that_waits_for_validation(path):
    run = record(path, source := Plateau(), settings={"snapshot_every": 99}, limit_val_batches=1)
    rates = [state["param_groups"][0]["lr"] for state in source.seen["train/optimizer"]]
    assert rates[12] < rates[0]
    assert_rerun(run, source.seen, Plateau(), [13])
    detail = run.rerun(Plateau(), [2, 12], path="state.zarr", layers="self", record="optimizer")
    assert_same_tree(detail.optimizer_state_dict(12), source.seen["train/optimizer"][12])
    assert detail["train/optimizer/@schedulers"].steps == [2]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "64-true"])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_precision_and_a_loss_scaler_that_skips_steps(path, precision):
    options = {"precision": precision}
    if precision == "16-mixed":
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=3)
        options = {"plugins": [MixedPrecision(precision, "cpu", scaler)]}
    run = record(path, source := models.Model(), max_epochs=2, **options)
    if precision == "16-mixed":
        assert not source.seen["train/param_grad"][0]["head.weight"].isfinite().all()
        del source.seen["train/output_grad/blocks.1"]  # the module saw it scaled
    assert_rerun(run, source.seen, models.Model(), range(1, 9))


class TwoOptimizers(Noisy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.step("train", batch))
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
            optimizer.step()
        self.zero_grad()
        return loss

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = (
            torch.optim.Adam(self.blocks.parameters()),
            torch.optim.RMSprop([self.head.bias]),
        )
        return list(optimizers), [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


def test_several_optimizers(path):
    run = record(path, source := TwoOptimizers(), settings={"snapshot_every": 4})
    assert_rerun(run, source.seen, TwoOptimizers(), range(6, 12))
    detail = run.rerun(TwoOptimizers(), path="every.zarr", layers="head", every=7)
    assert detail["train/output/head"].steps == [0, 7, 14]


def test_a_resumed_source(path):
    saving, settings = ModelCheckpoint(".", "{epoch}", save_top_k=-1), {"snapshot_every": 4}
    record(path, first := Noisy(), saving, settings=settings, max_epochs=2)
    fit = {"ckpt_path": "epoch=0.ckpt"}
    run = record(path, second := Noisy(), copy.deepcopy(saving), settings=settings, fit=fit)
    assert run["train/state_dict/head.bias"].steps == [0, 4, 5, 8, 12]
    seen = {name: values[:5] + second.seen[name] for name, values in first.seen.items()}
    assert_rerun(run, seen, Noisy(), range(2, 12))
    assert_rerun(open_run(path, attempt=0), first.seen, Noisy(), [7])


def test_frozen_weights_are_left_out_and_must_be_the_same(path):
    def tuned():
        model = models.Model()
        model.blocks[0].requires_grad_(False).eval()
        return model

    run = record(path, source := tuned(), settings={"snapshot_every": 3, "parameters": "trainable"})
    assert not [name for name in run if "blocks.0" in name]
    assert_rerun(run, source.seen, tuned().train(), [4, 8])
    nn.init.zeros_((other := tuned()).blocks[0].mlp[0].bias)
    with pytest.raises(TapError, match="at step 3: its loss is .* frozen weights"):
        run.rerun(other, 4, path="wrong.zarr", layers="head")


class Augmenting(models.Model):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + torch.randn(4), batch[1]]


def disturb(trainer, model, batch, batch_idx):
    batch[0] *= 2
    model.head.bias.data += torch.randn(2)


def test_hooks_and_callbacks_that_change_batches_and_weights(path):
    callback = LambdaCallback(on_train_batch_start=disturb)
    run = record(path, source := Augmenting(), callback)
    assert_rerun(run, source.seen, Augmenting(), range(3, 8), callbacks=[callback])
    with pytest.raises(TapError, match="at step 4: its loss is .* a callback"):
        run.rerun(Augmenting(), range(3, 8), path="wrong.zarr", layers="head")
    assert not Path("wrong.zarr").exists()


def test_a_schedule_of_accumulation(path):
    schedule = GradientAccumulationScheduler({0: 2, 1: 3})
    run = record(path, source := Noisy(), schedule, max_epochs=2)
    assert_rerun(run, source.seen, Noisy(), range(3, 9), callbacks=schedule)


class Convolution(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyConv2d(16, 3), nn.BatchNorm2d(16), nn.Dropout())
        self.outputs = []

    def training_step(self, images):
        self.outputs.append(self.net(images))
        return self.outputs[-1].relu().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_lazy_layers_and_channels_last(path):
    def stack(images):
        return torch.stack(images).to(memory_format=torch.channels_last)

    loader = DataLoader(torch.randn(20, 8, 12, 12), 4, collate_fn=stack)
    run = record(path, source := Convolution(), loader=loader, max_epochs=1)
    for step in (2, 4):
        detail = run.rerun(Convolution(), step, f"{step}.zarr", layers="net")
        assert_same(detail["train/output/net"].tensor(step), source.outputs[step])


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor

    def both(self):
        return [self.x, self.y]


class OfPairs(models.Model):
    def training_step(self, batch, batch_idx):
        return self.step("train", batch.both())


def test_collate_rebuilds_a_class(path):
    loader = models.loader(collate_fn=lambda samples: Pair(*drawing(samples)))
    run = record(path, source := OfPairs(), loader=loader, max_epochs=1)
    with pytest.raises(AttributeError, match="collate="):
        run.rerun(OfPairs(), 4, path="detail.zarr", layers="head")
    detail = run.rerun(OfPairs(), 4, path="detail.zarr", layers="head", collate=lambda b: Pair(*b))
    assert_same(detail["train/output/head"].tensor(4), source.seen["train/output/head"][4])


def test_a_flight_recorders_dump_of_a_nan(path):
    window, loader = {"before": 3, "after": 1, "spike": "off"}, models.loader(48)
    loader.dataset.tensors[0][33] = torch.nan
    rules = [{"layers": "self", "record": ["state_dict", "optimizer", "batch", "loss"]}]
    settings = {"rules": [{**rule, "window": {**window, "max_dumps": 1}} for rule in rules]}
    options = {"accumulate_grad_batches": 2, "precision": "bf16-mixed", "max_epochs": 1}
    run = record(path, source := Noisy(), loader=loader, settings=settings, **options)
    assert run["train/loss/loss"].steps == [5, 6, 7, 8, 9]
    detail = assert_rerun(run, source.seen, Noisy(), range(6, 10))
    assert detail.first_nonfinite().step == 8
    with pytest.raises(NotRecordedError, match="step 5 can't .* can be rerun are 6 to 9"):
        run.rerun(Noisy(), range(5, 7), path="early.zarr", layers="head")


class Keeping(Noisy):
    """Saves, logs and records in all the ways that a module can."""

    def configure_callbacks(self):
        return [ActivationTap("run.zarr", snapshot_every=3), ModelCheckpoint("checkpoints")]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("loss", outputs["loss"])
        self.logger.log_metrics({"batch": batch_idx})
        self.trainer.save_checkpoint("by_hand.ckpt")

    def on_train_end(self):
        torch.save(self.state_dict(), "final.pt")


def test_a_rerun_keeps_nothing_and_leaves_the_model_as_it_was(path):
    logger = lightning.pytorch.loggers.CSVLogger("logs")
    trainer = models.trainer(logger=logger, enable_checkpointing=True, limit_val_batches=0)
    trainer.fit(model := Keeping(), models.loader())
    model.eval()
    files, state, draws = files_of("."), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    rule = {"layers": "head", "reduce": "moments", "log": True}
    detail = open_run(path).rerun(model, range(1, 3), path="detail.zarr", **rule)
    assert detail["train/output/head@moments"].steps == [1, 2]
    assert {f: c for f, c in files_of(".").items() if f.parts[0] != "detail.zarr"} == files
    assert_same_tree((model.state_dict(), torch.get_rng_state()), (state, draws))
    assert model.trainer is trainer and not model.training


def test_a_run_that_is_still_being_written(path):
    def look(trainer, model, *args):
        if trainer.global_step == 5:
            trainer.callbacks[0].flush()
            with torch.random.fork_rng():
                fresh = Noisy()
            details.append(assert_rerun(open_run(path), model.seen, fresh, range(2, 5)))
            with pytest.raises(NotRecordedError, match="step 5 can't .* 0 to 4"):
                open_run(path).rerun(fresh, range(4, 10**12), path="late.zarr", layers="head")

    details = []
    run = record(path, source := Noisy(), LambdaCallback(on_train_batch_end=look))
    assert len(details) == 1
    assert_rerun(run, source.seen, Noisy(), [5])


def test_a_probe_can_be_chosen_after_the_run(path):
    settings = {"probe": lambda model: model(torch.ones(2, 4)), "stages": "probe", "layers": "head"}
    run = record(path, models.Model(), settings={"snapshot_every": 3, **settings})
    detail = run.rerun(models.Model(), range(3, 8), path="detail.zarr", **settings)
    assert detail["probe/output/head"].steps == list(range(3, 9))
    assert np.array_equal(detail["probe/output/head"][:], run["probe/output/head"][6:18])


class Nudged(models.Model):
    factor = 1 + 2e-6

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.factor


def test_rounding_is_allowed_only_where_it_can_happen(path):
    run = record(path, models.Model())
    with pytest.raises(TapError, match="differs from .* at step 3"):
        run.rerun(Nudged(), 4, path="detail.zarr", layers="head")
    with pytest.warns(TapWarning, match="approximate"):
        run.rerun(Nudged(), 4, path="allowed.zarr", layers="head", tolerance=1e-3)

    torch.set_num_threads(2)
    with pytest.warns(TapWarning, match=r"by \d.\de-06 .* threads was 1, and is 2") as caught:
        detail = run.rerun(Nudged(), range(4, 9), path="detail.zarr", layers="head")
    assert len([each for each in caught if each.category is TapWarning]) == 1
    assert open_run("detail.zarr").rerun_of["approximate"] and "approximate" in repr(detail)
    assert "an approximate rerun" in detail._repr_html_()
    (wrong := Nudged()).factor = 1.01
    with pytest.raises(TapError, match="Rounding does not explain that"):
        run.rerun(wrong, 4, path="wrong.zarr", layers="head")


def test_a_gradient_that_differs_is_caught_in_its_own_step(path):
    run, model = record(path, models.Model()), models.Model()
    model.stem[0].weight.register_hook(lambda gradient: gradient * 2)
    with pytest.raises(TapError, match="at step 3: its gradient norm is"):
        run.rerun(model, 3, path="detail.zarr", layers="head")


def test_refusals_come_before_any_work(path):
    run = record(path, models.Model(), max_epochs=1)
    run.rerun(models.Model(), 1, path="kept.zarr", layers="head")
    files, rule = files_of("."), {"path": "kept.zarr", "mode": "overwrite", "layers": "head"}
    other, wider, kept = models.Model(), models.Model(), models.Model()
    other.blocks[1].mlp[1], wider.head = nn.ReLU(), nn.Linear(8, 3)
    for model, options, message in [
        (other, {}, "'blocks.1.mlp.1' is a ReLU, but was a GELU"),
        (wider, {}, r"head.weight has the shape \(3, 8\)"),
        (Plateau(), {}, r"optimizers are \['SGD'\], but were \['AdamW'\]"),
        (models.network(), {}, "has no training step"),
        (kept, {"steps": 9}, "step 9 can't be rerun.* 0 to 4"),
        (kept, {"steps": "3"}, "write step numbers"),
        (kept, {"steps": []}, "steps is empty"),
        (kept, {"path": path}, "overlaps the run"),
        (kept, {"path": path / "inner"}, "overlaps the run"),
        (kept, {"mode": "append"}, "a run of its own"),
        (kept, {"mode": "create"}, "holds a run already"),
        (kept, {"layers": None}, "nothing to record"),
        (kept, {"layers": "tail"}, "matches no layer"),
        (kept, {"scaler": torch.amp.GradScaler("cpu")}, "scaler does not go with"),
        (kept, {"trainer_options": {"logger": True}}, "sets logger itself"),
        (kept, {"tolerance": "1%"}, "write a relative difference"),
    ]:
        with pytest.raises(TapError, match=message):
            run.rerun(model, **{"steps": 2, **rule, **options})
        assert not getattr(model, "seen", None)
        assert files_of(".") == files


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"record": ["state_dict", "optimizer", "batch"]}, "has no losses"),
        ({"record": ["state_dict", "optimizer", "loss"]}, "has no training batches"),
        ({"record": ["state_dict", "batch", "loss"]}, "has no step with the state"),
        ({"record": ["state_dict", "optimizer", "batch", "loss"], "dtype": "bf16"}, "own dtypes"),
    ],
)
def test_a_source_that_lacks_something(path, settings, message):
    run = record(path, models.Model(), settings={"layers": "self", **settings}, max_epochs=1)
    with pytest.raises(NotRecordedError, match=message):
        run.rerun(models.Model(), 1, path="detail.zarr", layers="head")


def test_a_source_from_a_release_that_noted_nothing(path, monkeypatch):
    rule = {"layers": "self", "record": ["state_dict", "optimizer", "rng", "batch", "loss"]}
    options = {"accumulate_grad_batches": 2}
    with monkeypatch.context() as patch:
        patch.setattr("lightning_tap.capture.session.may_be_rerun", lambda rules: False)
        run = record(
            path,
            source := models.Model(),
            loader=models.loader(),
            settings=rule,
            max_epochs=1,
            **options,
        )
    root = path / "zarr.json"
    root.write_text(root.read_text().replace("snapshot_every", "unknown"))
    run.refresh()
    with pytest.raises(ConfigError, match="does not say how a Lightning Trainer"):
        run.rerun(models.Model(), 2, path="guess.zarr", layers="head")
    assert_rerun(run, source.seen, models.Model(), range(1, 5), trainer_options=options)


def test_snapshots_beside_rules(path):
    rules = [
        {"layers": "head", "record": ["state_dict", "optimizer"]},
        {"record": "batch", "row_axes": 2, "start": 1},
    ]
    run = record(path, source := Noisy(), settings={"snapshot_every": 4, "rules": rules})
    assert run["train/batch/0"].shape == (15 * 16,)
    assert_rerun(run, source.seen, Noisy(), [6])
    with pytest.raises(ConfigError, match="rule 1 and snapshot_every both record"):
        record(
            "cast.zarr", Noisy(), settings={"snapshot_every": 4, "record": "batch", "dtype": "bf16"}
        )


def test_plan_gives_the_size_and_the_longest_rerun(path, capsys):
    loader, model = models.loader(80), models.Model()
    model.register_buffer("bulk", torch.zeros(100_000))
    plan = ActivationTap(snapshot_every=5).plan(model, next(iter(loader)), steps=20)
    assert plan.longest_rerun == 5 and "at most 5 steps" in capsys.readouterr().out
    models.trainer(tap := ActivationTap(path, snapshot_every=5)).fit(model, loader)
    assert plan.bytes_for_run == pytest.approx(tap.stats.bytes_recorded, rel=0.05)
