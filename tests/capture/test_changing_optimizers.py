"""Optimizers that are replaced in mid-fit, or whose step raises and is tried again."""

import contextlib
import copy

import lightning
import pytest
import torch
from torch import nn

from lightning_tap import ActivationTap, Recorder, TapWarning, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree

KINDS = ["param_grad", "update", "state_dict", "optimizer"]


def records(run, name):
    return [run[name].tensor(step) for step in run[name].steps]


class Replacing(lightning.LightningModule):
    """Gets a new optimizer in step 3, and clamps its weight after each update."""

    def __init__(self, automatic, moment):
        super().__init__()
        self.net, self.automatic_optimization, self.moment = nn.Linear(4, 2), automatic, moment
        self.gradients, self.updates, self.states = [], [], []

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)

    def replace(self, moment, batch_idx):
        if (moment, batch_idx) == (self.moment, 3):
            self.first = self.trainer.optimizers[0]
            self.trainer.strategy.setup_optimizers(self.trainer)

    def on_train_batch_start(self, batch, batch_idx):
        self.replace("before the step", batch_idx)
        self.states.append(copy.deepcopy(self.trainer.optimizers[0].state_dict()))

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch[0]) - 1).square().mean()
        if not self.automatic_optimization:
            self.replace("in the step", batch_idx)
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizer_step(0, 0, self.optimizers(), None)
        return loss

    def on_after_backward(self):
        self.gradients.append(self.net.weight.grad.clone())

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        before = self.net.weight.detach().clone()
        optimizer.step(closure=closure)
        self.updates.append(self.net.weight.detach() - before)
        self.net.weight.data.clamp_(-0.05, 0.05)


@pytest.mark.parametrize(
    ("automatic", "moment"),
    [(True, "before the step"), (False, "before the step"), (False, "in the step")],
)
def test_a_trainers_new_optimizer_is_followed(path, automatic, moment):
    model, tap = Replacing(automatic, moment), ActivationTap(path, layers="self", record=KINDS)
    models.trainer(tap).fit(model, models.loader())
    run = open_run(path)
    assert_same_tree(records(run, "train/update/net.weight"), model.updates)
    assert_same_tree(records(run, "train/param_grad/net.weight"), model.gradients)
    assert_same_tree([run.optimizer_state_dict(step) for step in range(6)], model.states)
    assert not model.first._optimizer_step_post_hooks


@pytest.mark.parametrize("is_too_late", [False, True])
def test_a_recorder_follows_its_list_of_optimizers(path, is_too_late):
    model = nn.Linear(2, 1)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1)]
    told = pytest.warns(TapWarning, match="replaced in the middle of a step")
    with told if is_too_late else contextlib.nullcontext():
        with Recorder(model, path, layers="self", record="update", optimizers=optimizers) as tap:
            for step in range(3):
                if step == 1 and not is_too_late:
                    optimizers[0] = torch.optim.SGD(model.parameters(), lr=2)
                with tap.step():
                    model.zero_grad()
                    model(torch.ones(2)).backward()
                    if step == 1 and is_too_late:
                        optimizers[0] = torch.optim.SGD(model.parameters(), lr=2)
                    optimizers[0].step()
    changes = [each.item() for each in records(open_run(path), "train/update/bias")]
    assert changes == pytest.approx([-1, -2] if is_too_late else [-1, -2, -2])


class Failing(torch.optim.SGD):
    fails = False

    def step(self, closure=None):
        if self.fails:
            self.fails = False
            raise torch.OutOfMemoryError
        return super().step(closure)


class FailingWithoutHooks(torch.optim.Optimizer):
    fails = False

    def __init__(self, parameters, lr):
        self.param_groups = [{"params": list(parameters), "lr": lr}]

    def step(self):
        if self.fails:
            self.fails = False
            raise torch.OutOfMemoryError
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.param_groups[0]["lr"] * parameter.grad


@pytest.mark.parametrize("make", [Failing, FailingWithoutHooks])
def test_a_step_that_is_tried_again_gives_its_own_update_and_unclipped_gradients(path, make):
    model = nn.Linear(3, 1)
    optimizer, settings = make(model.parameters(), lr=0.5), {"record": ["param_grad", "update"]}
    with Recorder(model, path, layers="self", optimizers=optimizer, **settings) as recorder:
        with recorder.step():
            (100 * model(torch.randn(3))).backward()
            gradient, optimizer.fails = model.weight.grad.clone(), True
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            try:
                optimizer.step()
            except torch.OutOfMemoryError:
                before = model.weight.data.mul_(0.5).clone()
                optimizer.step()
            change = model.weight.detach() - before
            model.weight.data.zero_()
    run = open_run(path)
    assert run["train/update/weight"].index["repeat"].tolist() == [0]
    assert_same(run["train/update/weight"].tensor(0), change)
    for attempt in range(2):
        assert_same(run["train/param_grad/weight"].tensor(0, repeat=attempt), gradient)


@pytest.mark.parametrize("ends_the_step", [False, True])
def test_a_step_that_raises_is_no_update(path, ends_the_step):
    model = nn.Linear(3, 1)
    optimizer, settings = Failing(model.parameters(), lr=0.5), {"record": ["output", "update"]}
    with Recorder(model, path, layers="self", optimizers=optimizer, **settings) as recorder:
        for step in range(4):
            optimizer.fails = step == 1
            with contextlib.suppress(torch.OutOfMemoryError), recorder.step():
                model(torch.randn(3)).backward()
                with contextlib.suppress(() if ends_the_step else torch.OutOfMemoryError):
                    optimizer.step()
    run = open_run(path)
    assert run["train/output/self"].index["global_step"].tolist() == [0, 1, 1, 2]
    assert run["train/update/weight"].steps == [0, 2, 3]


def test_a_module_may_try_its_optimizers_step_again(path):
    class Retrying(Replacing):
        def configure_optimizers(self):
            return Failing(self.parameters(), lr=0.5)

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.optimizer.fails = batch_idx == 1
            try:
                super().optimizer_step(epoch, batch_idx, optimizer, closure)
            except torch.OutOfMemoryError:
                super().optimizer_step(epoch, batch_idx, optimizer, closure)

    model, tap = Retrying(True, None), ActivationTap(path, layers="self", record="update")
    models.trainer(tap).fit(model, models.loader(12))
    assert_same_tree(records(open_run(path), "train/update/net.weight"), model.updates)


@pytest.mark.slow
def test_a_compiled_step_is_one_update(path):
    model, changes = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    step = torch.compile(optimizer.step, backend="eager")
    with Recorder(model, path, layers="self", record="update", optimizers=optimizer) as recorder:
        for _ in range(2):
            with recorder.step():
                model(torch.randn(3)).backward()
                before = model.weight.detach().clone()
                step()
                changes.append(model.weight.detach() - before)
                model.weight.data.zero_()
    assert_same_tree(records(open_run(path), "train/update/weight"), changes)
