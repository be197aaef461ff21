"""Models built from pieces that can run in place or out of place. The second way is the oracle."""

import copy
from collections import defaultdict
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_tap import Recorder, open_run
from tests.support.checks import assert_same

KINDS = ["input", "output", "input_grad", "output_grad"]


class Piece(nn.Module):
    """A piece whose `tricky` way works in place or checkpoints, and whose plain way does not."""

    tricky = True


class Relu(Piece):
    def forward(self, x):
        return x.relu_() if self.tricky else x.relu()


class Double(Piece):
    def forward(self, x):
        return x.mul_(2) if self.tricky else x * 2


class Residual(Piece):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).add_(x) if self.tricky else self.inner(x) + x


class Checkpoint(Piece):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        if self.tricky:
            return checkpoint(self.inner, x, use_reentrant=self.reentrant) * 1
        return self.inner(x) * 1


class Turn(nn.Module):
    """Returns a view, of a tensor that nothing else uses."""

    def forward(self, x):
        return (x + 1).transpose(0, 1)


class Crop(nn.Module):
    """Returns a view of a part of its base."""

    def forward(self, x):
        return torch.cat([x + 1, x, x + 2], -1)[..., 6:12]


class Linear(nn.Linear):
    """Rounds alike in both twins: on some CPUs a strided input takes another kernel."""

    def forward(self, x):
        return super().forward(x.contiguous())


def linear():
    return Linear(6, 6)


def oracle(model, layers, x):
    """Run the plain twin, and return its tensors by stream, in the order of their calls."""
    twin, kept = copy.deepcopy(model), defaultdict(list)
    for module in twin.modules():
        module.tricky = False

    def keep(stream, tensor):
        kept[stream].append(tensor)
        tensor.retain_grad()

    for name in layers:
        layer = twin.get_submodule(name)
        layer.register_forward_pre_hook(lambda _, a, name=name: keep(("input", name), a[0]))
        layer.register_forward_hook(lambda _, a, out, name=name: keep(("output", name), out))
    torch.manual_seed(1)
    twin(x * 1).square().sum().backward()
    values = {f"train/{side}/{name}": tensors for (side, name), tensors in kept.items()}
    gradients = {
        f"train/{side}_grad/{name}": [t.grad for t in ts] for (side, name), ts in kept.items()
    }
    return values | gradients


def assert_close(got, expected, what):
    torch.testing.assert_close(
        got.cpu(), expected.detach().cpu(), msg=lambda text: f"{what}: {text}"
    )


def record_and_compare(
    path, model, run_as=lambda model: model, compare=assert_same, layers=None, device="cpu"
):
    """Record two steps of every layer, and compare each record with the oracle's."""
    x = torch.randn(3, 3, 6, requires_grad=True, device=device)
    layers = layers or [name for name, _ in model.named_modules() if name]
    expected, running = oracle(model, layers, x), run_as(model)

    def gradients(running):
        model.zero_grad()
        torch.manual_seed(1)
        running(x * 1).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    untapped = gradients(running)
    with Recorder(running, path, layers=layers, record=KINDS, quiet=True) as recorder:
        for _ in range(2):
            with recorder.step():
                for tapped, plain in zip(gradients(running), untapped, strict=True):
                    compare(tapped, plain, "a parameter's gradient")
    run = open_run(path)
    assert sorted(run.streams) == sorted(expected)
    for name, tensors in expected.items():
        records = [(step, call, 0) for step in range(2) for call in range(len(tensors))]
        assert run[name].index[["step", "call", "repeat"]].tolist() == records, name
        for step, call, _ in records:
            compare(run[name].tensor(step, call=call), tensors[call], f"{name}, call {call}")


def random_model(choose, shared, depth=0, nests_reentrant=True):
    """A sequence that starts with a new tensor, so that a change in place harms no caller."""
    fresh = [linear, Turn, Crop, partial(nn.LayerNorm, 6), lambda: shared]

    def inner():
        return random_model(choose, shared, depth + 1, nests_reentrant)

    others = [Relu, Double, nn.Identity, nn.Tanh, partial(nn.Dropout, 0.3)]
    if depth < 2:
        others += [
            lambda: Residual(nn.Sequential(inner(), linear())),
            lambda: Checkpoint(inner(), choose.random() < 0.5 and (nests_reentrant or not depth)),
        ] * 2
    pieces = [choose.choice(fresh)()]
    for _ in range(choose.randrange(1, 5)):
        piece = choose.choice(fresh + others)()
        # Backward needs the outputs of these two as they are.
        if any(isinstance(p, nn.Tanh | Relu) for p in pieces[-1:]):
            pieces.append(choose.choice(fresh)())
        pieces.append(piece)
    return nn.Sequential(*pieces)


def shared(wrap=lambda inner: inner):
    layer = linear()
    once, twice = nn.Sequential(layer, Relu()), nn.Sequential(layer, nn.Tanh(), layer)
    return nn.Sequential(layer, wrap(twice), layer, wrap(once))


CASES = {
    "linear and in-place relu": lambda: nn.Sequential(linear(), Relu(), linear(), Relu()),
    "two changes in place": lambda: nn.Sequential(linear(), Double(), Relu(), linear()),
    "in place on a tensor that is no view": lambda: nn.Sequential(nn.LayerNorm(6), Relu()),
    "a transposed view": lambda: nn.Sequential(Turn(), Relu(), linear()),
    "a view of a part": lambda: nn.Sequential(Crop(), Double(), linear()),
    "a view of a view": lambda: nn.Sequential(linear(), nn.Flatten(0, 1), Relu(), linear()),
    "residual add in place": lambda: nn.Sequential(
        linear(), Residual(linear()), Residual(linear())
    ),
    "a layer that returns its input": lambda: nn.Sequential(linear(), nn.Identity(), Relu()),
    "a layer called several times": shared,
    "checkpoint": lambda: shared(lambda inner: Checkpoint(inner, False)),
    "reentrant checkpoint": lambda: shared(lambda inner: Checkpoint(inner, True)),
}
