"""Tensors that our own ops must not touch: on other devices, freed, or in a CUDA graph."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_tap import ConfigError, DataSaver, Recorder, TapWarning, open_run
from lightning_tap.capture.reduce import fingerprint
from tests.support import gpu
from tests.support.checks import assert_same, assert_same_tree
from tests.support.other_device import OtherDevice

ACTIVATIONS = {"layers": "*", "record": ["input", "output", "output_grad"]}
STATES = {"layers": "self", "record": ["state_dict", "optimizer", "param_grad", "update"]}
RULES = {
    "whole": [ACTIVATIONS, STATES, {"record": ["batch", "loss"]}],
    "cast": [{**ACTIVATIONS, "dtype": "bfloat16"}, {**STATES, "dtype": "bfloat16"}],
    "transposed": [{**ACTIVATIONS, "batch_axis": 1}],
    "window": [{**ACTIVATIONS, "window": {"before": 3}}],
    "sample norms": [{"layers": "*", "record": "sample_grad_norm"}],
} | {
    getattr(reduce, "__name__", reduce): [
        {**ACTIVATIONS, "reduce": reduce},
        {**STATES, "reduce": reduce},
    ]
    for reduce in ("stats", "moments", "fingerprint", "mean", torch.sign)
}


def train(path, rules, device=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 300), nn.LayerNorm(300), nn.Linear(300, 300))
    optimizer = torch.optim.Adam(model.parameters())
    recorder = Recorder(model, path, rules=rules, optimizers=optimizer, quiet=True)
    with recorder, device or nullcontext():
        for _ in range(2):
            with recorder.step(batch := torch.randn(4, 8)):
                optimizer.zero_grad()
                recorder.loss(loss := model(batch).square().sum())
                device.backward(loss) if device else loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
                optimizer.step()
        if "window" in rules[0]:
            recorder.trigger()
    return model.state_dict()


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_another_device_gives_a_copy_to_the_host_and_nothing_else(tmp_path, rules):
    weights, device = train(tmp_path / "cpu", rules), OtherDevice()
    fingerprint._weights_on.cache_clear()  # or the stand-in would take them for the user's
    assert_same_tree(train(tmp_path / "other", rules, device), weights)
    assert device.copies and not device.ops
    ours, expected = open_run(tmp_path / "other"), open_run(tmp_path / "cpu")
    assert ours.streams == expected.streams != []
    for name in expected.streams:
        for step in expected[name].steps:
            assert_same_tree(ours[name].tensor(step), expected[name].tensor(step), name)


def test_a_saver_only_copies_from_another_device(path):
    tensors = {"x": torch.randn(5, 3).T, "large": torch.randn(1 << 16)}
    with DataSaver(path, host_memory="256KiB") as saver, OtherDevice() as device:
        saver.save(tensors)
        saver.save(tensors)
    assert (device.copies, device.ops) == (4, set())
    assert_same_tree({name: open_run(path)[name].tensor(1) for name in tensors}, tensors)


@pytest.mark.parametrize("left", [0, 100])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    "rule", [{}, {"dtype": "bfloat16"}, {"reduce": "stats"}, {"reduce": "mean"}]
)
def test_a_view_of_storage_that_was_freed_is_left_out_with_a_warning(path, rule, turned, left):
    flat, model = torch.arange(80.0), nn.Module()
    view = flat[16:].view(8, 8)
    model.weight = nn.Parameter(view.T if turned else view)
    with pytest.warns(TapWarning, match="weight.* is not recorded: its storage was freed"):
        with Recorder(model, path, layers="self", record="state_dict", **rule) as recorder:
            for step in range(4):
                flat.untyped_storage().resize_(left if step == 2 else 320)
                with recorder.step():
                    pass
    (name,) = open_run(path).streams
    assert open_run(path)[name].steps == [0, 1, 3]


def test_an_update_of_weights_that_are_offloaded_is_left_out(path):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())  # which skips those without a gradient
    model.weight.untyped_storage().resize_(0)
    with pytest.warns(TapWarning, match="update/weight is not recorded: its storage was freed"):
        with Recorder(model, path, layers="self", record="update", optimizers=optimizer) as tap:
            with tap.step():
                optimizer.step()
    assert_same(open_run(path)["train/update/bias"].tensor(0), torch.zeros(4))


def test_a_saver_refuses_freed_storage_and_takes_zeros_that_have_none(path):
    freed = torch.ones(9)[1:]
    freed.untyped_storage().resize_(0)
    with DataSaver(path) as saver:
        saver.save({"x": torch.ones(8)})
        with pytest.raises(ConfigError, match="'x': its storage was freed"):
            saver.save({"x": freed})
        saver.save({"x": torch._efficientzerotensor(8)})
    assert open_run(path)["x"][:].tolist() == [1] * 8 + [0] * 8


class Kernels(TorchFunctionMode):
    """Lists the calls that make a new tensor, which a CUDA graph would take in."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.numel():
            self.names += [function.__name__] * (function.__name__ not in ("detach", "__get__"))
        return result


@pytest.mark.parametrize("reduce", ["stats", "moments", "mean"])
def test_no_reduction_is_captured_into_a_cuda_graph(monkeypatch, path, reduce):
    gpu.World(monkeypatch, 0)
    model, logged, x = nn.Identity(), [], torch.ones(2, 3)
    rules = [{"layers": "self", "reduce": reduce, "log": True}]
    rules += [{"record": "loss", "window": {}}]
    options = {"rules": rules, "log": lambda numbers, step: logged.append(step)}
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with Recorder(model, path, **options) as recorder:
            for step in range(3):
                with recorder.step(), monkeypatch.context() as patch, Kernels() as kernels:
                    patch.setattr(gpu.Gpu, "is_capturing", lambda _, step=step: step == 1)
                    recorder.loss(model(x))
                assert bool(kernels.names) == (step != 1), kernels.names
    assert f"self@{reduce} is not recorded: a CUDA graph is being captured" in str(told[0].message)
    run = open_run(path)
    assert (run[f"train/output/self@{reduce}"].steps, run.triggers) == ([0, 2], [])
    assert len(logged) == 2
