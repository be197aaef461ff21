"""Lightning's precisions and strategies on real hardware. The strategies have one rank, on NCCL."""

import pytest
import torch
from torch import nn

from lightning_tap import ActivationTap, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree, run_python

pytestmark = pytest.mark.cuda

GPU = {"accelerator": "gpu", "devices": 1}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_fit_is_recorded_and_unchanged(path, precision):
    def fit(*callbacks):
        model = models.Model()
        models.trainer(*callbacks, precision=precision, **GPU).fit(model, models.loader())
        return model

    tap = ActivationTap(path, rules=models.EVERYTHING)
    model = fit(tap)
    models.assert_run_matches(open_run(path), model.seen)
    assert_same_tree(model.state_dict(), fit().state_dict())
    assert tap.stats.peak_device_bytes > 0


@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scale_is_taken_out(path, fused):
    model = models.Scaled(fused)
    tap = ActivationTap(path, layers="head", record=["output_grad", "param_grad"])
    models.trainer(tap, precision="16-mixed", max_epochs=2, **GPU).fit(model, models.loader())
    run, seen = open_run(path), model.seen
    assert min(seen["scale"]) > 1
    for step in range(12):
        assert_same(run["train/output_grad/head"].tensor(step), seen["output_grad"][step])
        got, expected = run["train/param_grad/head.bias"].tensor(step), seen["param_grad"][step]
        torch.testing.assert_close(got, expected.cpu(), rtol=0, atol=0, equal_nan=True)


def test_a_step_is_repeated_from_its_state_and_generator(path):
    model = models.Model()
    rule = {"layers": "self", "record": ["state_dict", "rng", "batch", "loss"]}
    models.trainer(ActivationTap(path, **rule), **GPU).fit(model, models.loader())
    run, again = open_run(path), models.network().cuda()
    again.load_state_dict(run.state_dict(3))
    torch.cuda.set_rng_state(run["train/rng/cuda:0"].tensor(3))  # for the dropout
    x, y = (tensor.cuda() for tensor in run.batch(3))
    assert_same(run["train/loss/loss"].tensor(3), nn.functional.mse_loss(again(x), y))


@pytest.mark.slow
def test_ddp():
    run_python(
        """
        import torch
        from lightning_tap import ActivationTap, open_run
        from tests.support import models

        model, tap = models.Model(), ActivationTap("run", rules=models.EVERYTHING)
        trainer = models.trainer(tap, accelerator="gpu", devices=1, strategy="ddp")
        trainer.fit(model, models.loader())
        assert torch.distributed.get_backend() == "nccl"
        models.assert_run_matches(open_run("run"), model.seen)
        """
    )


@pytest.mark.slow
def test_fsdp2():
    run_python(
        """
        from lightning.pytorch.strategies import ModelParallelStrategy
        from torch.distributed.fsdp import fully_shard
        from lightning_tap import ActivationTap, open_run
        from tests.support import models, sharded
        from tests.support.checks import assert_same_tree

        class Model(sharded.Model):
            def configure_model(self):
                for module in (self.net.mlp, self.net):
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

        model, strategy = Model(), ModelParallelStrategy(1, 1)
        tap = ActivationTap("run", layers="self", record=["state_dict", "optimizer", "param_grad"])
        trainer = models.trainer(tap, accelerator="gpu", devices=1, strategy=strategy, max_steps=4)
        trainer.fit(model, models.loader())
        run, seen = open_run("run"), model.seen
        for step in range(4):
            assert_same_tree(run.state_dict(step), seen["state_dict"][step])
            assert_same_tree(run.optimizer_state_dict(step), seen["optimizer"][step])
            gradient = run["train/param_grad/net.mlp.0.weight"].tensor(step)
            assert_same_tree(gradient, seen["param_grad"][step]["net.mlp.0.weight"])
        """
    )
