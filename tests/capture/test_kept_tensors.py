"""Tensors that the tap keeps on one CUDA stream and uses on another, on the simulated GPU."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from lightning_tap import Recorder, TapWarning, open_run
from lightning_tap.capture.kept_tensors import KeptTensors
from lightning_tap.write import transfer
from tests.support.gpu import World
from tests.support.races import RaceFinder


def norms_under_ddp(finder, path):
    model, side = (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)),
        finder.gpu.new_stream(),
    )
    backward = finder.accumulate_on(side, model)
    with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
        for x in torch.randn(3, 3, 6, 4):
            with recorder.step(x):
                backward(model(x).square().mean())
    return "train/sample_grad_norm/self"


def clipping_on_a_side_stream(finder, path):
    model, side = nn.Linear(4, 2), finder.gpu.new_stream()
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder(
        model, path, layers="self", record="param_grad", optimizers=optimizer
    ) as recorder:
        for x in torch.randn(3, 3, 4):
            with recorder.step(x):
                model(x).square().mean().backward()
                with finder.on_side_stream(side):
                    nn.utils.clip_grad_value_(model.parameters(), 0.1)
                finder.wait(finder.gpu.default, side)
                optimizer.step()
            with finder.gpu.on(side):  # such as the next batch, which needs no wait
                torch.ones(2, 4)
    return "train/param_grad/weight"


class Wrapper(torch.optim.Optimizer):
    """No hook tells of the end of its update, so the tap takes that at the end of the step."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


def update_on_a_side_stream(finder, path):
    model, side = nn.Linear(4, 2), finder.gpu.new_stream()
    optimizer = Wrapper(torch.optim.SGD(model.parameters()))
    with Recorder(model, path, layers="self", record="update", optimizers=optimizer) as recorder:
        for x in torch.randn(3, 3, 4):
            with recorder.step(x):
                model(x).square().mean().backward()
                with finder.on_side_stream(side):
                    optimizer.step()
            finder.wait(finder.gpu.default, side)
    return "train/update/weight"


@pytest.mark.parametrize(
    "loop", [norms_under_ddp, clipping_on_a_side_stream, update_on_a_side_stream]
)
@pytest.mark.parametrize("is_guarded", [True, False])
def test_no_kernel_of_the_tap_races_with_training(monkeypatch, path, loop, is_guarded):
    finder = RaceFinder(monkeypatch, World(monkeypatch, seed=0).gpu())
    if not is_guarded:  # which shows that the loop has the hazard, and that it would be found
        monkeypatch.setattr(KeptTensors, "in_use", lambda _: nullcontext())
    with finder:
        stream = loop(finder, path)
    assert open_run(path)[stream].steps == [0, 1, 2]
    assert bool(finder.races) != is_guarded, set(finder.races)


def test_no_norm_is_computed_into_a_cuda_graph(monkeypatch, path):
    model, gpu = nn.Linear(4, 2), World(monkeypatch, seed=0).gpu()
    with pytest.warns(TapWarning) as caught:
        with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
            with recorder.step(), monkeypatch.context() as capture:
                capture.setattr(gpu, "is_capturing", lambda: True)
                capture.setattr(torch, "bmm", lambda *_: pytest.fail("it was captured"))
                model(torch.ones(3, 4)).sum().backward()
    assert f"leaves out bias, weight: {transfer.CAPTURING}" in str(caught[0].message)


@pytest.mark.parametrize(("capability", "takes_bfloat16"), [((7, 5), False), ((8, 0), True)])
def test_an_older_gpu_is_not_asked_to_widen_bfloat16(monkeypatch, capability, takes_bfloat16):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    widens = transfer.Cuda(torch.device("cuda", 0)).multiplies_into_float32
    dtypes = torch.bfloat16, torch.float16, torch.float32
    assert list(map(widens, dtypes)) == [takes_bfloat16, True, False]
