"""A run says what precision it was computed in, and what its fingerprints are of."""

import pytest
import torch
from torch import nn

from lightning_tap import Recorder, open_run
from lightning_tap.read.reader import open_reader
from tests.capture.test_fingerprint import by_definition


def facts(path):
    return open_reader(path).view.markers[0][0].extra


class InnerAutocast(nn.Linear):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return super().forward(x).float()


def record(path, model, x, forward=None, **settings):
    with Recorder(model, path, quiet=True, **settings) as recorder:
        for _ in range(2):
            with recorder.step():
                recorder.loss((model if forward is None else forward)(x).sum())
    return path


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_is_seen_inside_a_layer_that_has_no_hook(path, is_compiled):
    model, enter = InnerAutocast(2, 2), torch.autocast.__enter__
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    record(path, model, torch.ones(1, 2), forward, record="loss")
    assert facts(path)["precision"] == {
        "weights": ["float32"],
        "autocast": ["bfloat16"],
        "matmul": ["float32"],
        "convolution": [],
    }
    assert torch.autocast.__enter__ is enter


def test_autocast_around_the_step_and_the_matmul_precision(path):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.float16):
            record(path, nn.Conv1d(1, 1, 1), torch.ones(1, 1, 2), record="loss")
    finally:
        torch.set_float32_matmul_precision("highest")
    found = facts(path)["precision"]
    assert (found["autocast"], found["matmul"]) == (["float16"], ["bfloat16"])
    assert found["convolution"] == ["float32"]


def test_a_fingerprint_has_a_row_for_each_sample_and_its_source_is_noted(path):
    model, x = nn.Sequential(nn.Linear(3, 7)).bfloat16(), torch.randn(5, 2, 3).bfloat16()
    settings = {"layers": "0", "batch_axis": 1, "reduce": "fingerprint", "dtype": "float16"}
    run = open_run(record(path, model, x, record=["output", "state_dict"], **settings))
    outputs = run["train/output/0@fingerprint"]
    assert (outputs.shape, outputs.dtype, outputs.reduction) == ((4, 61), "float32", "fingerprint")
    assert outputs.read(1)[1] == pytest.approx(by_definition(model(x).detach()[:, 1]), abs=1e-6)
    weights = run["train/state_dict/0.weight@fingerprint"].read(0)
    assert weights == pytest.approx(by_definition(model[0].weight.detach()), abs=1e-6)
    assert facts(path)["fingerprints"] == {
        "train/output/0@fingerprint": ["bfloat16", 35],
        "train/state_dict/0.weight@fingerprint": ["bfloat16", 21],
        "train/state_dict/0.bias@fingerprint": ["bfloat16", 7],
    }
