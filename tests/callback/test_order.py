"""What a tap records depends neither on its place among the callbacks nor on how weights move."""

import lightning
import pytest
import torch

from lightning_tap import ActivationTap, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree


class Meddler(lightning.Callback):
    """Runs the model, saves values and changes the gradients, in every hook that it can."""

    def __init__(self, tap):
        self.tap = tap

    def probe(self, hook, module, value):
        with torch.no_grad():
            module.head(torch.ones(1, 8))
        self.tap.save(hook, value)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.probe("start", module, batch_idx)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.probe("start", module, batch_idx)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.probe("end", module, batch_idx)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.probe("end", module, batch_idx)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.note("bias_grad", module.head.bias.grad)
        module.head.bias.grad.mul_(2)

    def on_train_end(self, trainer, module):
        self.steps_found = open_run(self.tap.path)["train/output/head"].steps
        self.probe("last", module, -1)


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_the_callbacks_is_no_matter(path, order):
    rules = [
        {"layers": "head", "stages": ["train", "val"]},
        {"layers": "head", "record": "param_grad"},
    ]
    tap, model = ActivationTap(path, rules=rules), models.Model()
    meddler = Meddler(tap)
    if order == -1:
        meddler.on_train_end = lambda _, module: meddler.probe("last", module, -1)
    trainer = models.trainer(*[tap, meddler][::order])
    trainer.fit(model, models.loader(12), models.loader(8))
    assert trainer.callbacks == [tap, meddler][::order]
    assert order == -1 or meddler.steps_found == [0, 1, 2]
    run = open_run(path)
    for stage, steps in (("train", range(3)), ("val", range(2))):
        outputs = [run[f"{stage}/output/head"].tensor(step) for step in steps]
        assert_same_tree(outputs, model.seen[f"{stage}/output/head"])
        for hook in ("start", "end"):
            assert [run[f"{stage}/custom/{hook}"].read(step) for step in steps] == list(steps)
    assert_same(run["train/param_grad/head.bias"].tensor(2), model.seen["bias_grad"][2])
    assert run["val/custom/last"].read(1) == -1


class ByHand(models.Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return None

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.step("train", batch))
        self.note("gradient", self.head.bias.grad)
        for parameter in self.parameters():
            parameter.data -= 0.1 * parameter.grad


@pytest.mark.filterwarnings("ignore:.*configure_optimizers.* returned `None`")
def test_a_module_without_an_optimizer_counts_its_steps(path):
    tap = ActivationTap(path, layers="head", record=["state_dict", "param_grad"], every=2)
    models.trainer(tap).fit(model := ByHand(), models.loader())
    run = open_run(path)
    assert run["train/state_dict/head.bias"].steps == [0, 2, 4]
    assert_same(run["train/param_grad/head.bias"].tensor(4), model.seen["gradient"][4])


def test_gradients_that_an_optimizer_uses_up_within_backward(path):
    model, gradients = models.Model(), []
    optimizer = torch.optim.SGD([model.head.bias], lr=0.1)

    def step_now(parameter):
        gradients.append(parameter.grad.clone())
        optimizer.step()
        optimizer.zero_grad()

    model.head.bias.register_post_accumulate_grad_hook(step_now)
    models.trainer(ActivationTap(path, layers="head", record="param_grad")).fit(
        model, models.loader()
    )
    run = open_run(path)
    assert_same_tree([run["train/param_grad/head.bias"].tensor(n) for n in range(6)], gradients)
    assert len(run["train/param_grad/head.weight"].index) == 6


def test_backward_in_a_test_step(path):
    class Fisher(models.Model):
        @torch.enable_grad()
        def test_step(self, batch):
            self.step("test", batch).backward()
            self.note("gradient", self.head.bias.grad)
            self.zero_grad()

    tap = ActivationTap(path, layers="head", record="param_grad")
    models.trainer(tap, inference_mode=False).test(
        model := Fisher(), models.loader(8), verbose=False
    )
    stream = open_run(path)["test/param_grad/head.bias"]
    assert_same_tree([stream.tensor(step) for step in range(2)], model.seen["gradient"])
