"""Layers that run during backward, and gradients that arrive after their step."""

import io
import warnings
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_tap import Recorder, TapWarning, open_run
from tests.support.in_backward import Dynamics, Reversible, cached_loss, contrastive, couple

KINDS = ["output", "output_grad"]


def outputs_of(layer):
    """Return a list that gets each output of a layer, with its gradient retained."""
    outputs = []

    def keep(_, __, output):
        outputs.append(output)
        if output.requires_grad:
            output.retain_grad()

    layer.register_forward_hook(keep)
    return outputs


def recorded_pairs(path, layer):
    """Return each recorded gradient after the output that has the same call."""
    values, gradients = (open_run(path)[f"train/{kind}/{layer}"] for kind in KINDS)
    calls = gradients.index["call"].tolist()
    return [(values.tensor(0, call=call), gradients.tensor(0, call=call)) for call in calls]


@pytest.mark.parametrize("depth", [1, 3])
def test_a_reversible_network_has_each_gradient_beside_its_output(path, depth):
    layer, a, b = nn.Linear(2, 2), torch.randn(3, 2, requires_grad=True), torch.randn(3, 2)
    outputs = outputs_of(layer)
    torch.cat(couple(layer, a, b, depth)).square().sum().backward()
    expected = [(output, output.grad) for output in reversed(outputs)]
    with Recorder(layer, path, layers="self", record=KINDS) as recorder, recorder.step():
        torch.cat(Reversible.apply(layer, a, b, depth)).square().sum().backward()
    assert_close(recorded_pairs(path, "self"), expected)


def test_a_rule_without_gradients_has_only_the_forward_calls(path):
    layer, a = nn.Linear(2, 2), torch.randn(3, 2, requires_grad=True)
    with Recorder(layer, path, layers="self") as recorder, recorder.step():
        torch.cat(Reversible.apply(layer, a, a * 2, 3)).sum().backward()
    assert open_run(path)["train/output/self"].index["call"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("method", ["euler", "dopri5"])  # The first calls the layer only once.
def test_an_adjoint_solver_has_each_gradient_beside_its_output(path, method):
    torchdiffeq = pytest.importorskip("torchdiffeq")
    dynamics, start, times = Dynamics(), torch.randn(3, 2), torch.tensor([0.0, 0.5])
    outputs, gradients = [], {}

    def keep(_, __, output):
        if output.requires_grad:
            output.register_hook(partial(gradients.__setitem__, len(outputs)))
        outputs.append(output.detach())

    dynamics.layer.register_forward_hook(keep)
    with Recorder(dynamics, path, layers="layer", record=KINDS) as recorder, recorder.step():
        solution = torchdiffeq.odeint_adjoint(dynamics, start, times, method=method, rtol=1e-3)
        solution[-1].square().sum().backward()
    assert gradients
    expected = [(outputs[call], gradient) for call, gradient in gradients.items()]
    assert_close(recorded_pairs(path, "layer"), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("way", ["plain", "checkpoint", "reentrant", "compiled"])
def test_gradient_caching_gives_the_gradients_of_the_whole_batch(path, way):
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    x = torch.randn(8, 4, requires_grad=True)
    hidden = net[0](x)
    (gradient,) = torch.autograd.grad(contrastive(net[1:](hidden)), hidden)
    embed = partial(checkpoint, net, use_reentrant=way == "reentrant")
    if way in ("plain", "compiled"):
        embed = torch.compile(net, backend="aot_eager", disable=way == "plain")
    pieces = [piece.detach().requires_grad_() for piece in x.split(4)]
    with Recorder(net, path, layers="0", record=KINDS) as recorder, recorder.step(x):
        cached_loss(embed, pieces).backward()
    expected = list(zip(hidden.split(4), gradient.split(4), strict=True))
    assert_close(recorded_pairs(path, "0"), expected)


def test_a_checkpoint_that_offloads_its_tensors_still_adds_no_records(path):
    layer, x = nn.Linear(2, 2), torch.randn(3, 2, requires_grad=True)

    def inner(x):
        with save_on_cpu():
            x = layer(x)
        return x.sin()

    def outer(x):
        return checkpoint(inner, x, use_reentrant=False).sin()

    with Recorder(layer, path, layers="self", record=KINDS) as recorder, recorder.step():
        checkpoint(outer, x, use_reentrant=False).sum().backward()
    assert [len(open_run(path)[f"train/{kind}/self"].index) for kind in KINDS] == [1, 1]


def test_save_is_recorded_in_a_backward_hook_and_not_in_a_recomputation(path):
    x = torch.ones(1, requires_grad=True)

    def inner(x):
        recorder.save("x", x)
        return x * 2

    def outer(x):
        return checkpoint(inner, x, use_reentrant=True)

    with Recorder(nn.Identity(), path) as recorder, recorder.step():
        y = checkpoint(outer, x, use_reentrant=True)
        y.register_hook(torch.enable_grad()(lambda gradient: recorder.save("x", gradient)))
        (3 * y).backward()
    assert open_run(path)["train/custom/x"][:].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("way", "kind"),
    [
        *product(["plain", "checkpoint", "reentrant"], ["output_grad", "sample_grad_norm"]),
        ("compiled", "output_grad"),
    ],
)
def test_gradients_that_arrive_in_a_later_step_give_one_warning(path, way, kind):
    model, state = nn.Sequential(nn.Linear(2, 2)), torch.ones(3, 2, requires_grad=True)
    cell = partial(checkpoint, model, use_reentrant=way == "reentrant")
    if way in ("plain", "compiled"):
        cell = torch.compile(model, backend="aot_eager", disable=way == "plain")
    with pytest.warns(TapWarning) as caught:
        with Recorder(model, path, layers="0", record=kind) as recorder:
            for step in range(4):  # backpropagation through time, cut after every second step
                with recorder.step():
                    state = cell(state)
                    if step % 2:
                        state.sum().backward()
                        state = state.detach().requires_grad_()
    assert sum("of an earlier step" in str(each.message) for each in caught) == 1
    assert open_run(path)[f"train/{kind}/0"].steps == [1, 3]


def test_a_tensor_that_outlives_the_recording_is_as_good_as_any(path):
    layer = nn.Linear(2, 2)
    with Recorder(layer, path, layers="self", record="output_grad") as recorder, recorder.step():
        output = layer(torch.ones(1, 2))
        output.sum().backward(retain_graph=True)
    with warnings.catch_warnings(action="error"):
        torch.save(output, io.BytesIO())
        output.sum().backward()
    assert layer.bias.grad.tolist() == [2, 2]


def test_a_pass_that_goes_on_from_a_scaled_one_is_a_warning(path):
    layer, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    with Recorder(layer, path, layers="self", record="output_grad") as recorder:
        with recorder.step():  # A penalty's pass has no scale, and needs no warning.
            hidden = layer(torch.ones(1, 2))
            scaler.scale(hidden.sum()).backward(retain_graph=True)
            torch.autograd.grad(hidden.sum(), layer.bias)
        with recorder.step():
            hidden = layer(torch.ones(1, 2))
            scaler.scale((chunk := hidden.detach().requires_grad_()).sum()).backward()
            with pytest.warns(TapWarning, match="still carry the scale"):
                hidden.backward(chunk.grad)
    assert open_run(path)["train/output_grad/self"][:2].tolist() == [[1, 1], [1, 1]]
