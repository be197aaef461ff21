"""The kind `update`, against weights that the test itself copies around each optimizer step."""

import pytest
import torch
from torch import nn

from lightning_tap import ActivationTap, ConfigError, Recorder, open_run
from tests.analysis.test_report import cells
from tests.support import models
from tests.support.checks import assert_same


def test_update_to_weight_ratios_need_no_stored_weights(path):
    rules = [
        {"layers": "head", "record": "update"},
        {"layers": "self", "record": ["update", "state_dict"], "reduce": "moments"},
    ]
    model = models.Model()
    tap = ActivationTap(path, rules=rules)
    models.trainer(tap, accumulate_grad_batches=2).fit(model, models.loader())
    run = open_run(path)
    states = [*model.seen["train/state_dict"][::2], model.state_dict()]
    assert run["train/update/head.weight"].steps == [1, 3, 5]
    ratios = cells(run.plot("updates"))
    assert list(ratios) == [name for name, p in model.named_parameters()]
    for update in range(3):
        before, after = (states[update + n]["head.weight"] for n in (0, 1))
        assert_same(run["train/update/head.weight"].tensor(2 * update + 1), after - before)
        expected = (after - before).norm() / before.norm()
        assert ratios["head.weight"][update] == pytest.approx(expected.item(), rel=1e-5)


class Shrinking(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.5)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(torch.optim.AdamW, torch.bfloat16), (torch.optim.LBFGS, None), (Shrinking, None)],
)
def test_only_the_optimizers_own_step_counts(path, make, dtype):
    torch.optim.SGD([torch.zeros(1)])  # From now on, SGD's own step runs the hooks too.
    model, x = nn.Linear(4, 3, dtype=dtype), torch.randn(5, 4, dtype=dtype)
    optimizer, expected = make(model.parameters(), lr=0.3), []

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    with Recorder(model, path, optimizers=optimizer, layers="self", record="update") as recorder:
        with recorder.step():
            for _ in range(2):
                before = model.weight.detach().float().clone()
                optimizer.step(closure)
                expected.append(model.weight.detach().float() - before)
                model.weight.data.clamp_(-0.1, 0.1)
    for repeat, change in enumerate(expected):
        assert change.any()
        assert_same(open_run(path)["train/update/weight"].tensor(0, repeat=repeat), change)


def test_an_update_that_the_scaler_skips_is_zero(path):
    model, scaler = nn.Linear(4, 3), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with Recorder(model, path, optimizers=optimizer, layers="self", record="update") as recorder:
        for factor in (torch.inf, 1):
            with recorder.step():
                optimizer.zero_grad()
                scaler.scale(model(torch.ones(4)).sum() * factor).backward()
                scaler.step(optimizer)
                scaler.update()
    stream = open_run(path)["train/update/bias"]
    assert [*stream.read(0), *stream.read(1)] == pytest.approx([0, 0, 0, -1, -1, -1])


def test_the_plan_says_what_memory_it_takes():
    tap = ActivationTap(layers="head", record="update", reduce="moments", quiet=True)
    preview = tap.plan(models.Model(), next(iter(models.loader())))
    assert f"update takes {(8 * 2 + 2) * 4} bytes of memory" in str(preview)
    with pytest.raises(ConfigError, match="'update' needs the optimizer"):
        Recorder(models.network(), "run.zarr", layers="head", record="update")
