"""Gradients under loss scaling, manual optimization and unusual optimizers."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from lightning_tap import ActivationTap, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree

GRADIENTS = {"layers": "head", "record": ["output_grad", "param_grad"]}


def fp16(**options):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **options))]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scale_that_overflows_and_grows_is_taken_out(path, fused, accumulate):
    def fit(*callbacks):
        model, plugins = models.Scaled(fused), fp16(init_scale=2.0**19, growth_interval=2)
        options = {"max_epochs": 4, "accumulate_grad_batches": accumulate, "plugins": plugins}
        models.trainer(*callbacks, **options).fit(model, models.loader())
        return model

    model = fit(ActivationTap(path, rules=[GRADIENTS, {"layers": "self", "record": "optimizer"}]))
    assert_same_tree(model.state_dict(), fit().state_dict())
    run, seen = open_run(path), model.seen
    changes = torch.tensor(seen["scale"]).diff()
    assert changes.min() < 0 < changes.max()
    assert not seen["output_grad"][0].isfinite().all()
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    for step in range(24):
        assert_same(run["train/output_grad/head"].tensor(step), seen["output_grad"][step])
    for step in range(accumulate - 1, 24, accumulate):
        got = run["train/param_grad/head.bias"].tensor(step)
        torch.testing.assert_close(got, seen["param_grad"][step], **exact)
        first = step - accumulate + 1
        assert run["train/optimizer/@scaler"].read(first)["scale"] == seen["scale"][step]


def test_a_gradient_penalty_is_unscaled_beside_a_scaled_backward(path):
    class Penalized(models.Model):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            (slope,) = torch.autograd.grad(output.float().square().sum(), output, create_graph=True)
            loss = slope.float().square().mean()
            self.note("first", slope.detach())
            self.note("second", torch.autograd.grad(loss * 256, output, retain_graph=True)[0])
            return loss

        def on_after_backward(self):
            pass

    model = Penalized()
    tap = ActivationTap(path, layers="head", record="output_grad")
    models.trainer(tap, plugins=fp16(init_scale=256.0)).fit(model, models.loader())
    stream = open_run(path)["train/output_grad/head"]
    for step in range(6):
        assert_same(stream.tensor(step, repeat=0), model.seen["first"][step])
        assert_same(stream.tensor(step, repeat=1), model.seen["second"][step])
        assert_same(stream.tensor(step, repeat=2), model.seen["second"][step].float() / 256)


def test_a_scaler_that_the_trainer_does_not_know_of_is_taken_out(path):
    class Scaling(models.Model):
        def backward(self, loss):
            torch.amp.GradScaler("cpu", init_scale=8.0).scale(loss).backward()

    tap = ActivationTap(path, layers="head", record="output_grad")
    models.trainer(tap).fit(model := Scaling(), models.loader(4))
    expected = model.seen["train/output_grad/head"][0] / 8
    assert_same(open_run(path)["train/output_grad/head"].tensor(0), expected)


CLIPS = {
    "none": lambda model, optimizer, layer: None,
    "lightning": lambda model, optimizer, layer: model.clip_gradients(optimizer, 1e-3, "norm"),
    "norm": lambda model, optimizer, layer: clip_grad_norm_(layer.parameters(), 1e-3),
    "value": lambda model, optimizer, layer: clip_grad_value_(layer.parameters(), 1e-3),
}


class Adversaries(lightning.LightningModule):
    def __init__(self, clip, raw):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.critic = nn.Linear(4, 2), nn.Linear(2, 1)
        self.clip, self.raw, self.gradients, self.states = clip, raw, [], []

    def training_step(self, batch):
        optimizers = self.optimizers(use_pl_optimizer=not self.raw)
        self.states.append(copy.deepcopy([optimizer.state_dict() for optimizer in optimizers]))
        self.gradients.append({})
        for name, optimizer, sign in zip(("maker", "critic"), optimizers, (1, -1), strict=True):
            self.zero_grad()
            self.manual_backward(sign * self.critic(self.maker(batch[0])).square().mean())
            self.gradients[-1][name] = getattr(self, name).weight.grad.clone()
            CLIPS[self.clip](self, optimizer, getattr(self, name))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters()) for layer in (self.maker, self.critic)]


@pytest.mark.parametrize(("clip", "raw"), [*((clip, False) for clip in CLIPS), ("norm", True)])
def test_two_optimizers_under_manual_optimization(path, clip, raw):
    model, plain = Adversaries(clip, raw), Adversaries(clip, raw)
    tap = ActivationTap(path, layers="self", record=["param_grad", "optimizer"], every=2)
    models.trainer(tap).fit(model, models.loader())
    models.trainer().fit(plain, models.loader())
    assert_same_tree(model.state_dict(), plain.state_dict())
    run = open_run(path)
    for number, name in enumerate(("maker", "critic")):
        stream = run[f"train/param_grad/{name}.weight"]
        assert stream.index["step"].tolist() == [0, 2, 4]
        for step in stream.steps:
            assert_same(stream.tensor(step), model.gradients[step][name])
            assert_same_tree(run.optimizer_state_dict(step, number), model.states[step][number])


def test_lbfgs_gives_a_record_for_each_evaluation(path):
    class Searching(models.Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    model = Searching()
    models.trainer(ActivationTap(path, rules=models.EVERYTHING), max_steps=3).fit(
        model, models.loader()
    )
    run, seen = open_run(path), model.seen
    evaluations = run["train/output/head"].index[["step", "call"]].tolist()
    assert len(evaluations) == len(seen["train/output/head"]) > 6
    for place, (step, number) in enumerate(evaluations):
        for name in ("output/head", "output_grad/head", "loss/loss"):
            assert_same(
                run[f"train/{name}"].tensor(step, call=number), seen[f"train/{name}"][place]
            )
        bias = run["train/param_grad/head.bias"].tensor(step, repeat=number)
        assert_same(bias, seen["train/param_grad"][place]["head.bias"])
        if number == 0:
            assert_same_tree(run.optimizer_state_dict(step), seen["train/optimizer"][place])
            assert_same_tree(run.state_dict(step), seen["train/state_dict"][place])


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_that_returns_none_has_outputs_and_no_gradients(path, scaled):
    class Skipping(models.Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx in (2, 3, 5) else loss

        def on_after_backward(self):
            self.note("bias", self.head.bias.grad / (8 if scaled else 1))

    model, plugins = Skipping(), fp16(init_scale=8.0) if scaled else []
    tap = ActivationTap(path, layers="head", record=["output", "output_grad", "param_grad", "loss"])
    models.trainer(tap, plugins=plugins, accumulate_grad_batches=2).fit(model, models.loader())
    run = open_run(path)
    assert run["train/output/head"].steps == list(range(6))
    assert run["train/output_grad/head"].steps == run["train/loss/loss"].steps == [0, 1, 4]
    assert run["train/param_grad/head.bias"].steps == [1, 5]
    assert_same(run["train/param_grad/head.bias"].tensor(5), model.seen["bias"][-1])


def test_layers_frozen_and_thawed_during_the_fit(path):
    class Thawing(models.Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.stem.requires_grad_(batch_idx in (2, 3))

    model = Thawing()
    tap = ActivationTap(path, layers="stem", record=["output", "output_grad", "param_grad"])
    models.trainer(tap).fit(model, models.loader())
    run = open_run(path)
    assert run["train/output/stem"].steps == list(range(6))
    assert (
        run["train/output_grad/stem"].steps == run["train/param_grad/stem.0.bias"].steps == [2, 3]
    )
    assert_same(run["train/output_grad/stem"].tensor(3), model.seen["train/output_grad/stem"][3])
