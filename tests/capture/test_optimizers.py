"""Optimizers that wrap another or take no hooks, and training that does without `step`."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from lightning_tap import Recorder, TapWarning, open_run
from tests.support.checks import assert_same, assert_same_tree
from tests.support.gpu import World


class Lookahead(torch.optim.Optimizer):
    """Never calls `Optimizer.__init__`, and has a state_dict of its own form."""

    def __init__(self, inner):
        self.optimizer, self.param_groups, self.steps = inner, inner.param_groups, 0
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self, closure=None):
        self.optimizer.step(closure)
        self.steps += 1
        if self.steps % 2 == 0:
            for fast, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
                fast.data.copy_(slow.lerp_(fast.data, 0.5))

    def state_dict(self):
        return {"fast": self.optimizer.state_dict(), "slow": self.slow}


class Bare(torch.optim.Optimizer):
    """Never calls `Optimizer.__init__`, and wraps nothing."""

    def __init__(self, parameters):
        self.param_groups = [{"params": list(parameters), "lr": 0.1}]

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad

    def state_dict(self):
        return {"state": {}, "param_groups": [{"lr": 0.1}]}


def scheduled(optimizer):
    torch.optim.lr_scheduler.StepLR(optimizer, 100)  # which gives the instance a step of its own
    return optimizer


class Nesting(torch.optim.Optimizer):
    """Takes hooks, and so does the one inside. Sharpness-aware ones are driven by `descend`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1)

    def step(self):
        self.inner.step()

    def descend(self):
        self.inner.step()


OPTIMIZERS = {
    "Lookahead": (lambda p: Lookahead(torch.optim.SGD(p, lr=0.1, momentum=0.9)), "step"),
    "no __init__": (Bare, "step"),
    "no __init__, scheduled": (lambda p: scheduled(Bare(p)), "step"),
    "nesting": (Nesting, "step"),
    "sharpness-aware": (Nesting, "descend"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_update_is_seen_once(path, name):
    model, (make, method), account = nn.Linear(3, 1), OPTIMIZERS[name], {}
    optimizer = make(model.parameters())
    before = dict(vars(type(optimizer))), dict(vars(optimizer))
    kinds = ["param_grad", "update", "optimizer"]
    with Recorder(model, path, layers="self", record=kinds, every=3, optimizers=optimizer) as rec:
        for step in range(14):  # two steps make an update
            state = copy.deepcopy(optimizer.state_dict())
            with rec.step():
                model(torch.randn(2, 3)).square().sum().backward()
                if step % 2:
                    gradient, weight = model.weight.grad.clone(), model.weight.detach().clone()
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    getattr(optimizer, method)()
                    model.zero_grad()
                    account[step] = gradient, model.weight.detach() - weight, state
    assert vars(type(optimizer))["step"] is before[0]["step"]
    assert vars(optimizer).get("step") is before[1].get("step")
    run = open_run(path)
    assert run["train/param_grad/weight"].index["step"].tolist() == [1, 7, 13]
    for step in (1, 7, 13):
        assert_same(run["train/param_grad/weight"].tensor(step), account[step][0])
        assert_same(run["train/update/weight"].tensor(step), account[step][1])
        assert_same_tree(run.optimizer_state_dict(step - 1), account[step][2])


def test_opacus_gives_the_private_gradient_that_the_update_uses(path):
    opacus = pytest.importorskip("opacus")
    model = opacus.GradSampleModule(nn.Linear(3, 1))
    inner, gradients = torch.optim.SGD(model.parameters(), lr=0.1), []
    options = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 2}
    optimizer = opacus.optimizers.DPOptimizer(inner, **options)
    with Recorder(model, path, layers="self", record="param_grad", optimizers=optimizer) as rec:
        for _ in range(2):
            with rec.step():
                optimizer.zero_grad()
                model(torch.randn(2, 3, requires_grad=True)).sum().backward()
                optimizer.step()
            gradients.append(next(model.parameters()).grad.clone())
    stream = open_run(path)["train/param_grad/_module.weight"]
    assert_same_tree([stream.tensor(step) for step in range(2)], gradients)


@pytest.mark.parametrize("stepped_first", [0, 2])
@pytest.mark.parametrize("device", ["cpu", "simulated gpu"])
def test_updates_by_hand_move_the_schedule_and_warn_once(monkeypatch, path, stepped_first, device):
    if device != "cpu":
        World(monkeypatch, 0)
    model = nn.Linear(3, 1)
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=0.1), []
    settings = {"layers": "self", "record": ["output", "param_grad"], "start": 6, "every": 3}
    with pytest.warns(TapWarning, match="weights change without a step.*count steps") as told:
        with Recorder(model, path, optimizers=optimizer, **settings) as recorder:
            for step in range(13):
                with recorder.step():
                    model.zero_grad()
                    model(torch.randn(2, 3)).sum().backward()
                    gradients.append(model.weight.grad.clone())
                    if step < stepped_first:
                        optimizer.step()
                    else:
                        for parameter in model.parameters():
                            parameter.data -= 0.1 * parameter.grad
                recorder.flush()  # so that the probe arrives within a step
    assert len(told) == 1
    run = open_run(path)
    assert run["train/output/self"].steps == [6, 9, 12]
    assert_same(run["train/param_grad/weight"].tensor(9), gradients[9])


def test_a_long_accumulation_is_not_taken_for_updates_by_hand(path):
    model = nn.Sequential(nn.Embedding(8, 2, max_norm=0.1), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Recorder(model, path, layers="1", at=[1], optimizers=optimizer) as recorder:
        for step in range(16):
            with recorder.step():
                model(torch.tensor([step % 8])).sum().backward()  # which changes the embedding
            if step % 8 == 7:
                optimizer.step()
    assert open_run(path)["train/output/1"].steps == list(range(8, 16))


@pytest.mark.parametrize("scaled", [False, True])
def test_backward_outside_training_gives_param_grad_with_no_optimizer(path, scaled):
    model, x = nn.Sequential(nn.Linear(3, 1), nn.Linear(3, 1)), torch.randn(3, 1, 3)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    model[1](x[0]).backward()  # a gradient from before is no step's
    with pytest.warns(TapWarning, match="test/param_grad/1.weight, .*1.bias: .* unused"):
        with Recorder(model, path, layers="*", record="param_grad", stages="test") as recorder:
            for row in x:
                with recorder.step(stage="test"):
                    scaler.scale(model[0](row).sum()).backward()
                    model[0].zero_grad()
    stream = open_run(path)["test/param_grad/0.weight"]
    assert_same_tree([stream.tensor(step) for step in range(3)], list(x))


def test_frozen_parameters_are_left_out_without_a_warning_and_restored_around(path):
    def network():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        model[:2].requires_grad_(False)
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), states = network(), []
    kinds = ["state_dict", "optimizer", "param_grad", "update", "rng"]
    settings = {"layers": "self", "record": kinds, "parameters": "trainable"}
    with Recorder(model, path, optimizers=optimizer, **settings) as recorder:
        for step in range(3):
            model[1].weight.requires_grad_(step == 2)
            states.append(copy.deepcopy([dict(model.state_dict()), optimizer.state_dict()]))
            with recorder.step():
                model(torch.randn(4, 3)).square().sum().backward()
                optimizer.step()
    run = open_run(path)
    assert not [name for name in run.streams if "/0." in name or "1.bias" in name]
    assert set(run.state_dict(2)) - set(run.state_dict(1)) == {"1.weight"}
    assert run["train/param_grad/1.weight"].steps == [2]

    other, optimizer = network()
    frozen = {key: value.clone() for key, value in other[0].state_dict(prefix="0.").items()}
    run.restore(1, other, optimizer)
    assert_same_tree(dict(other.state_dict()), {**states[1][0], **frozen})
    assert_same_tree(optimizer.state_dict(), states[1][1])
    with pytest.raises(KeyError, match="lacks '0.weight'.*freeze"):
        run.restore(1, other.requires_grad_(True))


@pytest.mark.parametrize("all_frozen", [False, True])
def test_param_grad_warns_of_frozen_parameters_only_if_there_are_no_others(path, all_frozen):
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters())
    settings = {"layers": "0" if all_frozen else "self", "record": "param_grad"}
    told = pytest.warns(TapWarning, match="0.weight, .*: all parameters of the layers are frozen")
    with told if all_frozen else contextlib.nullcontext():
        with Recorder(model, path, optimizers=optimizer, **settings) as recorder, recorder.step():
            model(torch.randn(3)).backward()
            optimizer.step()
    assert len(open_run(path).streams) == (0 if all_frozen else 2)
