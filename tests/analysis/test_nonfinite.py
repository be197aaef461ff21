"""`first_nonfinite`, with a bad value planted in a known place."""

import math

import pytest
import torch
from torch import nn

from lightning_tap import DataSaver, Recorder, open_run


class Mask(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.arange(x.shape[-1]) > 2, -math.inf)


def record(path, side=None, layer=None, bad=math.nan, scaler=None, **rule):
    # Named against the order of execution.
    model = nn.Sequential()
    layers = (nn.Linear(4, 4), Mask(), nn.Softmax(-1), nn.Linear(4, 4), nn.Tanh())
    for name, module in zip("zyxwv", layers, strict=True):
        model.add_module(name, module)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def plant(module, inputs, output):
        if step == 3 and side == "output":
            return output + torch.tensor([bad, 0, 0, 0])
        if step == 3:
            output.register_hook(lambda gradient: gradient + bad)

    if layer:
        model.get_submodule(layer).register_forward_hook(plant)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    kinds = ["output", "output_grad", "param_grad", "state_dict", "loss"]
    rules = [{"layers": "*", "record": kinds, "reduce": how} for how in rule.get("reduce", [None])]
    with Recorder(model, path, rules=rules, optimizers=optimizer) as recorder:
        for step in range(6):  # noqa: B007 (the hook reads it)
            with recorder.step():
                optimizer.zero_grad()
                recorder.loss(loss := model(torch.randn(5, 4)).sum())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    return open_run(path).first_nonfinite()


FORMS = pytest.mark.parametrize(
    ("reduce", "ending"), [([None], ""), (["stats"], "@stats"), ([None, "stats"], "")]
)


@FORMS
@pytest.mark.parametrize(
    ("side", "layer", "bad"),
    [
        ("output", "z", math.nan),
        ("output", "y", math.nan),
        ("output", "w", math.inf),
        ("output", "w", -math.inf),
        ("output_grad", "w", math.nan),
        ("output_grad", "x", -math.inf),
    ],
)
def test_it_finds_the_first_in_the_order_of_execution(path, side, layer, bad, reduce, ending):
    found = record(path, side, layer, bad, reduce=reduce)
    assert (found.stream, found.step) == (f"train/{side}/{layer}{ending}", 3)


@FORMS
def test_a_mask_alone_is_no_find(path, reduce, ending):
    assert record(path, reduce=reduce) is None


def test_it_reads_the_stats_in_place_of_the_tensors(path):
    record(path, "output", "w", reduce=[None, "stats"])
    for chunk in path.glob("train/output/?/*/data/c*"):
        chunk.unlink()
    assert open_run(path).first_nonfinite()[:2] == ("train/output/w", 3)


def test_a_skipped_overflow_does_not_hide_a_later_nan(path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    found = record(path, "output", "w", scaler=scaler)
    assert not torch.isfinite(open_run(path)["train/param_grad/w.bias"].tensor(0)).all()
    assert found[:2] == ("train/output/w", 3)


def test_large_records_and_plain_numbers(path):
    with DataSaver(path) as saver:
        for step in range(4):
            large = torch.zeros(3, 1 << 20, dtype=torch.bfloat16)
            large[-1, -1] = math.nan if step >= 2 else 0
            saver.save(
                {"ids": torch.arange(3), "large": large, "number": [1.0, math.nan][step > 2]}
            )
    assert open_run(path).first_nonfinite()[:2] == ("large", 2)
