"""A probe follows a fixed batch through training, which can't tell."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_tap import ActivationTap, ConfigError, Recorder, TapWarning, open_run
from tests.format import reader
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree

FIXED = torch.linspace(-1, 1, 12).reshape(3, 4)
HEAD = {"stages": "probe", "layers": "head"}
WEIGHTS = {"stages": "probe", "layers": "self", "record": "state_dict"}


def probe(model):
    random.random(), np.random.rand(), torch.rand(1)
    return model(FIXED.to(next(model.parameters()).dtype))


def output_with(state):
    network = models.network().eval()
    network.load_state_dict(state)
    return network(FIXED)


def assert_probes(run, states):
    assert run["probe/output/head"].steps == list(states)
    for step, state in states.items():
        assert_same(run["probe/output/head"].tensor(step), output_with(state), step)


def test_before_each_due_update_and_after_the_last(path):
    def fit(*taps):
        random.seed(0), np.random.seed(0)
        model = models.Model()
        trainer = models.trainer(*taps, accumulate_grad_batches=2, max_epochs=2)
        trainer.fit(model, models.loader(20, shuffle=True), models.loader(4))
        return model, (random.random(), np.random.rand(), torch.rand(1))

    rules = [{**HEAD, "every": 2}, {**WEIGHTS, "at": 1}, {"layers": "stem"}]
    (plain, plain_draws), (model, draws) = fit(), fit(ActivationTap(path, probe=probe, rules=rules))
    assert_same_tree((dict(model.seen), draws), (dict(plain.seen), plain_draws))

    run, states = open_run(path), [*model.seen["train/state_dict"], dict(model.state_dict())]
    assert_probes(run, {step: states[step] for step in (0, 4, 7, 10)})
    assert run["probe/output/head"].index["global_step"].tolist() == [0, 2, 4, 6]
    assert run["probe/state_dict/head.bias"].steps == [2, 10]
    assert_same_tree(run.state_dict(10, "probe"), states[10])
    assert [name for name in run if "/output/" in name] == [
        "probe/output/head",
        "train/output/stem",
    ]
    assert run["train/output/stem"].steps == list(range(10))


class Restless(nn.Module):
    """Changes itself in any mode, as a quantization observer does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.layer, self.drop = 0, nn.Linear(4, 2), nn.Dropout()

    def forward(self, x):
        self.calls += 1
        self.total += x.sum().detach() + 1
        return self.drop(self.layer(x)) * self.calls + self.total


def train_in_a_loop(path, steps=3, model=None, **settings):
    torch.manual_seed(0)
    model = model or Restless()
    optimizer, states = torch.optim.SGD(model.parameters(), 0.01), []
    with Recorder(model, path, optimizers=optimizer, **settings) as recorder:
        for _ in range(steps):
            states.append({key: value.clone() for key, value in model.state_dict().items()})
            with torch.autocast("cpu", enabled=isinstance(model, Restless)), recorder.step():
                model(torch.randn(5, 4)).float().square().mean().backward()
                optimizer.step()
    return [*states, dict(model.state_dict())]


def test_a_model_that_changes_itself_in_eval_mode_trains_the_same():
    rule = {"stages": "probe", "layers": "layer", "record": ["output", "loss"]}
    states = train_in_a_loop("probed.zarr", probe=lambda model: probe(model).sum(), **rule)
    assert_same_tree(states, train_in_a_loop("plain.zarr"))
    assert not torch.equal(states[0]["layer.weight"], states[1]["layer.weight"])
    assert open_run("probed.zarr")["probe/loss/loss"].steps == [0, 1, 2, 3]


def test_a_later_attempt_replaces_a_probe_only_where_it_has_one(path):
    model, settings = models.network(), {"probe": probe, "mode": "append", **HEAD}
    first = train_in_a_loop(path, 2, model, **settings)[:2]
    nn.init.ones_(model.head.bias)
    second = train_in_a_loop(path, 2, model, **settings)
    second[-1] = {key: value.clone() for key, value in second[-1].items()}
    third = train_in_a_loop(path, 2, model, **settings, start=1)
    assert_probes(open_run(path), dict(enumerate([*first, *second, *third[1:]])))
    assert open_run(path)["probe/output/head"].index["attempt"].tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert len(reader.Reader(path).streams["probe/output/head"]) == 7


def test_a_resume_supersedes_probes(path):
    def fit(steps, **options):
        model, saving = models.Model(), ModelCheckpoint(".", "{step}", save_top_k=-1)
        trainer = models.trainer(ActivationTap(path, probe=probe, **HEAD), saving, max_steps=steps)
        trainer.fit(model, models.loader(8, seed=steps), **options)
        return [*model.seen["train/state_dict"], dict(model.state_dict())]

    first, second = fit(6), fit(4, ckpt_path="step=2.ckpt")
    assert_probes(open_run(path), dict(enumerate([*first[:2], *second])))
    assert_probes(open_run(path, attempt=0), dict(enumerate(first)))


def test_a_lazy_model_is_not_made_by_the_probe():
    def lazy():
        return nn.Sequential(nn.LazyLinear(2))

    def train(path, **settings):
        torch.manual_seed(0)
        with Recorder(model := lazy(), path, **settings) as recorder, recorder.step():
            model(torch.randn(5, 4))
        return dict(model.state_dict())

    with pytest.warns(TapWarning, match="lazy"):
        state = train("probed.zarr", probe=probe, stages="probe", layers="0")
    assert_same_tree(state, train("plain.zarr"))
    assert open_run("probed.zarr")["probe/output/0"].steps == [1]


def test_plan_shows_the_probe_and_its_size():
    tap = ActivationTap(probe=probe, every=10, quiet=True, **HEAD)
    plan = tap.plan(models.Model(), next(iter(models.loader())), steps=100)
    assert [(s.name, s.shape) for s in plan.rules[0].streams] == [("probe/output/head", (3, 2))]
    assert plan.bytes_for_run == 11 * 3 * 2 * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (HEAD, "has no probe: add probe="),
        ({"probe": probe, "layers": "head"}, "add stages: probe"),
        ({"probe": FIXED, **HEAD}, "write a function"),
        ({"probe": probe, **HEAD, "record": "output_grad"}, "a probe has no output_grad"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(ConfigError, match=message):
        ActivationTap(**settings)
