"""`sample_grad_norm`, `update` and `log` on real hardware."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_tap import Recorder, open_run

pytestmark = pytest.mark.cuda
DEVICE = "cuda"


def network(width=16):
    layers = nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, width)
    return nn.Sequential(*layers).to(DEVICE)


def loss_of(model, x):
    return model(x).float().sin().sum()


def norms_by_sample(model, x):
    gradients = (torch.autograd.grad(loss_of(model, row), [*model.parameters()]) for row in x)
    return torch.stack([torch.cat([g.flatten() for g in each]).norm() for each in gradients]).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [2, 40])  # for each of the two ways to compute a norm
def test_sample_grad_norm(path, dtype, tokens):
    model, x = network(), torch.randn(3, tokens, 16, device=DEVICE)
    expected, scaler = norms_by_sample(model, x), torch.amp.GradScaler(DEVICE, init_scale=8)
    with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
        with recorder.step(x):
            with torch.autocast(DEVICE, dtype, enabled=dtype is not torch.float32):
                loss = loss_of(model, x)
            scaler.scale(loss).backward()
    norms = open_run(path)["train/sample_grad_norm/self"].tensor(0)
    assert_close(norms, expected, rtol=1e-3 if dtype is torch.float32 else 0.05, atol=0)


def test_sample_grad_norm_with_the_parameters_hooks_on_a_side_stream(path):
    model, batches = network(1024), torch.randn(6, 4, 512, 1024, device=DEVICE)
    expected = torch.cat([norms_by_sample(copy.deepcopy(model), x) for x in batches])
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # As Lightning's DDP does, make and keep the accumulators here.
        accumulators = [torch.autograd.graph.get_gradient_edge(p) for p in model.parameters()]
    for parameter in model.parameters():  # The side CUDA stream falls behind the layers.
        parameter.register_hook(lambda _: torch.cuda._sleep(5_000_000))
    with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
        for x in batches:
            with recorder.step(x):
                loss_of(model, x).backward()
    del accumulators
    norms = torch.from_numpy(open_run(path)["train/sample_grad_norm/self"][:])
    assert_close(norms, expected, rtol=1e-2, atol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_update(path, fused):
    model, expected = network(), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with Recorder(model, path, layers="0", record="update", optimizers=optimizer) as recorder:
        for x in torch.randn(4, 3, 16, device=DEVICE):
            before = model[0].weight.detach().clone()
            with recorder.step(x):
                loss_of(model, x).backward()
                optimizer.step()
            expected.append((model[0].weight.detach() - before).cpu())
    stream = open_run(path)["train/update/0.weight"]
    assert_close([stream.tensor(step) for step in stream.steps], expected, rtol=0, atol=0)


def test_log(path):
    model, expected, logged = network(), [], []

    def log(metrics, step):
        logged.append(metrics["tap/train/output/self/mean"])

    rule = {"layers": "self", "reduce": "moments", "log": True}
    with Recorder(model, path, rules=[rule], log=log) as recorder:
        for x in torch.randn(6, 3, 16, device=DEVICE):
            with recorder.step(x):
                expected.append(model(x).detach().mean())
    assert logged == pytest.approx(torch.stack(expected).tolist(), abs=1e-5)
