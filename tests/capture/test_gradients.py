"""Activations and their gradients, against an out-of-place twin with `retain_grad`."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_tap import Recorder, TapWarning, open_run
from tests.support import twins
from tests.support.checks import assert_same
from tests.support.gpu import World


@pytest.mark.parametrize("case", twins.CASES)
def test_each_record_equals_the_twins(path, case):
    twins.record_and_compare(path, twins.CASES[case]())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("seed", range(60))
def test_random_models(monkeypatch, path, seed):
    if seed % 4 == 0:
        World(monkeypatch, seed)
    model = twins.random_model(random.Random(seed), twins.linear())
    # Checkpoints add a tensor's gradients up in another order than the twin does.
    reordered = any(isinstance(module, twins.Checkpoint) for module in model.modules())
    twins.record_and_compare(path, model, compare=twins.assert_close if reordered else assert_same)


def test_selective_checkpointing(path):
    class Selective(twins.Checkpoint):
        def forward(self, x):
            if not self.tricky:
                return self.inner(x)
            saved = [torch.ops.aten.addmm.default, torch.ops.aten.copy_.default]
            contexts = partial(create_selective_checkpoint_contexts, saved)
            return checkpoint(self.inner, x, use_reentrant=False, context_fn=contexts)

    inner = nn.Sequential(twins.Turn(), twins.linear(), nn.Tanh(), twins.linear())
    twins.record_and_compare(path, nn.Sequential(Selective(inner, False)))


def test_names_have_no_wrappers_in_them(path):
    model = nn.Sequential(
        checkpoint_wrapper(nn.Sequential(twins.linear())), nn.DataParallel(twins.linear())
    )
    optimizer = torch.optim.SGD(model.parameters())
    kinds = ["output", "state_dict", "param_grad"]
    with Recorder(
        model, path, layers="type:Linear", record=kinds, optimizers=optimizer
    ) as recorder:
        with recorder.step():
            model(torch.randn(2, 6)).sum().backward()
            optimizer.step()
    keys = ["0.0.bias", "0.0.weight", "1.bias", "1.weight"]
    names = [f"train/{kind}/{key}" for kind in ("param_grad", "state_dict") for key in keys]
    assert open_run(path).streams == ["train/output/0.0", "train/output/1", *names]


class View(nn.Module):
    def forward(self, x):
        return x[:2]


def used_before_the_change(layer, x):
    view = layer(x)
    early = (view * 3).sum()
    return early + view.mul_(2).sum(), torch.full((2,), 5.0)


def base_changed_after_the_last_use(layer, x):
    early = (layer(x) * 3).sum()
    return early + x.mul_(2).sum(), torch.full((2,), 3.0)


def changed_without_grad(layer, x):
    view = layer(x)
    loss = (view + 1).sum() + x.sum()
    with torch.no_grad():
        view.zero_()
    return loss, torch.ones(2)


def base_has_another_consumer(layer, x):
    return (x + 1).sum() + layer(x).mul_(2).sum(), None


def base_is_added_to_the_view(layer, x):
    return layer(x).add_(x[2:]).sum(), None


def used_before_and_after_its_base_changed(layer, x):
    view = layer(x)
    early = (view * 3).sum()
    x.mul_(2)
    return early + view.sum(), None


@pytest.mark.parametrize(
    "use",
    [
        used_before_the_change,
        base_changed_after_the_last_use,
        changed_without_grad,
        base_has_another_consumer,
        base_is_added_to_the_view,
        used_before_and_after_its_base_changed,
    ],
)
def test_a_view_gets_its_own_gradient_or_a_warning(path, use, recwarn):
    model = nn.ModuleDict({"view": View()})
    with Recorder(model, path, layers="view", record="output_grad") as recorder, recorder.step():
        loss, expected = use(model["view"], torch.ones(4, requires_grad=True) * 1)
        loss.backward()
    messages = [str(warning.message) for warning in recwarn if warning.category is TapWarning]
    if expected is None:
        (message,) = messages
        assert "train/output_grad/view is not recorded: it is a view that is changed in" in message
        assert open_run(path).streams == []
    else:
        assert not messages
        assert_same(open_run(path)["train/output_grad/view"].tensor(0), expected)


def test_a_layer_that_returns_a_parameter_leaves_no_hook_on_it(path):
    class Constant(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = nn.Parameter(torch.ones(3))

        def forward(self):
            return self.value

    model = Constant()
    with Recorder(model, path, layers="self", record=["output", "output_grad"]) as recorder:
        for step in range(3):
            with recorder.step():
                (model() * step).sum().backward()
                model.value.data += 1
            assert not model.value._backward_hooks
    run = open_run(path)
    assert run["train/output/self"][::3].tolist() == [1, 2, 3]
    assert run["train/output_grad/self"][::3].tolist() == [0, 1, 2]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_two_backward_passes_give_two_repeats(path, reentrant):
    inner = nn.Sequential(twins.linear(), twins.Relu())
    model = twins.Checkpoint(nn.Sequential(inner, inner), reentrant)
    model.tricky = reentrant is not None
    x = torch.randn(2, 3, 6, requires_grad=True)
    expected = twins.oracle(model, ["inner.0.0"], x)["train/output_grad/inner.0.0"]
    with (
        Recorder(model, path, layers="inner.0.0", record="output_grad") as recorder,
        recorder.step(),
    ):
        loss = model(x).square().sum()
        loss.backward(retain_graph=True)
        (-2 * loss).backward()
    stream = open_run(path)["train/output_grad/inner.0.0"]
    assert len(stream.index) == 4
    for call, gradient in enumerate(expected):
        assert torch.equal(stream.tensor(0, call=call, repeat=0), gradient)
        assert torch.equal(stream.tensor(0, call=call, repeat=1), -2 * gradient)


def test_input_and_output_of_a_layer_that_calls_itself_have_the_same_call(path):
    class Countdown(nn.Module):
        def forward(self, x):
            return self(x - 1) + 10 if x else x

    model = Countdown()
    with (
        Recorder(model, path, layers="self", record=["input", "output"]) as recorder,
        recorder.step(),
    ):
        model(torch.tensor(2))
    run = open_run(path)
    assert run["train/input/self"][:].tolist() == [2, 1, 0]
    assert run["train/output/self"][:].tolist() == [20, 10, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_call_without_grad_gets_no_checkpointed_calls_gradient(path, reentrant):
    model, x = twins.linear(), torch.randn(2, 6, requires_grad=True)
    with Recorder(model, path, layers="self", record="input_grad") as recorder, recorder.step():
        loss = checkpoint(lambda x: model(x).sin(), x, use_reentrant=reentrant).sum()
        with torch.no_grad():
            model(-x)
        loss.backward()
    stream = open_run(path)["train/input_grad/self"]
    assert stream.index["call"].tolist() == [0]
    assert_same(stream.tensor(0), x.grad)


@pytest.mark.parametrize("way", ["plain", "checkpoint", "reentrant", "compiled"])
@pytest.mark.parametrize("taps", [1, 2])
def test_the_gradient_of_an_earlier_steps_call_is_not_taken_for_this_steps(way, taps):
    model, x = nn.Sequential(twins.linear()), torch.ones(1, 6, requires_grad=True)
    forward = partial(checkpoint, model, use_reentrant=way == "reentrant")
    if way in ("plain", "compiled"):
        forward = torch.compile(model, backend="aot_eager", disable=way == "plain")
    paths = [f"{number}.zarr" for number in range(taps)]
    with ExitStack() as stack:
        recorders = [
            stack.enter_context(Recorder(model, path, layers="0", record="output_grad"))
            for path in paths
        ]
        with steps(recorders):
            earlier = forward(x).sum()
        with steps(recorders):
            later = 2 * forward(x).sum()
            with pytest.warns(TapWarning, match="reached tensors of an earlier step"):
                earlier.backward()
            later.backward()
    for path in paths:
        stream = open_run(path)["train/output_grad/0"]
        assert (stream.steps, stream[:].tolist()) == ([1], [[2] * 6])


@contextmanager
def steps(recorders):
    with ExitStack() as stack:
        for recorder in recorders:
            stack.enter_context(recorder.step())
        yield


def test_calls_that_overlap_on_several_threads_keep_their_inputs_and_outputs_together(path):
    entered, finished = [threading.Event() for _ in range(3)], [threading.Event() for _ in range(3)]

    class Waiting(nn.Module):
        """All calls begin before the first ends, and they end in the order that they began."""

        def forward(self, x):
            number = int(x)
            entered[number].set()
            (finished[number - 1] if number else entered[-1]).wait(10)
            return x * 10

    def call(number):
        if number:
            entered[number - 1].wait(10)
        loss = model(torch.tensor([float(number)], requires_grad=True)) * (number + 1)
        finished[number].set()
        return loss

    model = Waiting()
    with Recorder(model, path, layers="self", record=twins.KINDS) as recorder, recorder.step():
        with ThreadPoolExecutor(3) as pool:
            sum(pool.map(call, range(3))).backward()
    run = open_run(path)
    for number in range(3):
        records = [run[f"train/{kind}/self"].read(0, call=number).item() for kind in twins.KINDS]
        assert records == [number, 10 * number, 10 * (number + 1), number + 1]


def test_watching_a_view_keeps_neither_its_memory_nor_its_graph(path):
    model = nn.Sequential(nn.Tanh(), twins.linear())
    with Recorder(model, path, layers="1", record="output_grad") as recorder, recorder.step():
        x = torch.randn(2, 3, 6, requires_grad=True) * 1
        model(x).sum().backward()
        saved = []
        with saved_tensors_hooks(lambda t: saved.append(t.detach()) or saved[-1], lambda t: t):
            output = model(x)
        assert output._is_view()
        memory = [StorageWeakRef(tensor.untyped_storage()) for tensor in (output, saved[0])]
        del output, saved[:]
        assert [each.expired() for each in memory] == [True, True]
