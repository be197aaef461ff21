"""Taking a state never ends training, and a recorded state loads as the model's own does."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC

from lightning_tap import ConfigError, NotRecordedError, Recorder, TapWarning, open_run
from tests.format.reader import Reader
from tests.support.checks import assert_same, assert_same_tree

X = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|Deprecation|quantiz)")


def recorded(path, model, **settings):
    settings = {"layers": "self", "record": ["state_dict", "rng"], **settings}
    with Recorder(model, path, **settings) as recorder, recorder.step():
        pass
    return open_run(path)


def test_an_override_without_arguments_keeps_its_ties(path):
    class Partial(nn.Sequential):
        def state_dict(self):
            return {k: v for k, v in super().state_dict().items() if not k.startswith("0.")}

    model = Partial(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    model[2].weight = model[1].weight
    run = recorded(path, model, record="state_dict")
    assert run.streams == ["train/state_dict/1.weight"]
    assert_same_tree(run.state_dict(0), model.state_dict())


def test_a_persistent_metric(path):
    def make():
        model = nn.ModuleDict({"head": nn.Linear(8, 1), "auroc": BinaryAUROC()})
        model.auroc.persistent(True)
        return model

    model, states = make(), []
    with Recorder(model, path, layers="self", record="state_dict") as recorder:
        for _ in range(3):
            states.append(model.state_dict())
            with recorder.step():
                model.auroc.update(model.head(X)[:, 0].sigmoid(), torch.arange(5) % 2)
    for step, state in enumerate(states):
        assert_same_tree(open_run(path).state_dict(step), state)
    (fresh := make()).load_state_dict(open_run(path).state_dict(2))
    assert_same_tree(fresh.auroc.preds, model.auroc.preds[:2])


@pytest.mark.parametrize("result", [lambda: 1 / 0, lambda: [1], lambda: {1: 2}])
def test_a_state_that_cant_be_had_is_a_warning(path, result):
    model = nn.Linear(8, 2)
    model.state_dict = lambda **_: result()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scheduler.state_dict = lambda: 1 / 0
    given = {"optimizers": optimizer, "schedulers": scheduler}
    with pytest.warns(TapWarning, match=r"(Linear|StepLR)\.state_dict\(\) raised") as warned:
        run = recorded(path, model, record=["state_dict", "optimizer"], **given)
    assert len(warned) == 2
    assert_same_tree(run.optimizer_state_dict(0), optimizer.state_dict())


class Versioned(nn.Linear):
    """Its first version stored the weight negated."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = -state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, metadata, *args)


def test_a_state_keeps_the_versions_of_its_modules(tmp_path):
    model, loaded, restored = (nn.Sequential(Versioned(8, 2), nn.ReLU()) for _ in range(3))
    run = recorded(tmp_path / "run", nn.DataParallel(model))
    assert run.state_dict(0)._metadata == model.state_dict()._metadata
    loaded.load_state_dict(run.state_dict(0))
    run.restore(0, restored)
    assert_same_tree([loaded[0].weight, restored[0].weight], [model[0].weight] * 2)
    part = recorded(tmp_path / "part", model, layers="0").state_dict(0)
    assert part._metadata == {"": {"version": 1}, "0": {"version": 2}}


class Extra(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def reloaded(path, extra):
    model, fresh = Extra(8, 2), Extra(8, 2)
    model.extra = extra
    fresh.load_state_dict(recorded(path, model).state_dict(0))
    return fresh.extra


def test_extra_state_comes_back_as_it_was(path):
    extra = {
        "types": [torch.bfloat16, torch.device("cuda:1"), b"\0", SimpleNamespace(a=1)],
        1: X,
        "1": X + 1,
    }
    got = reloaded(path, {**extra, "file": io.BytesIO(b"scales"), "array": np.arange(3)})
    other = Reader(path).read("train/state_dict/_extra_state", (0, 0, 0))
    assert other["types"] == ["bfloat16", "cuda:1", b"\0", SimpleNamespace(a=1)]
    assert got.pop("file").read() == other["file"].read() == b"scales"
    assert repr(got.pop("array")) == "array([0, 1, 2])"
    assert_same_tree(got, extra)


@pytest.mark.parametrize("array", [np.arange(3.0), np.array(["a"]), np.ma.masked_equal([1, 2], 1)])
def test_extra_state_that_is_an_array(path, array):
    got = reloaded(path, array)
    assert (type(got), got.dtype, got.tolist()) == (type(array), array.dtype, array.tolist())


def test_a_placeholder_is_never_handed_to_a_module(path):
    model, fresh = Extra(8, 2), Extra(8, 2)
    model.extra = {"inside": [object()]}
    with pytest.warns(TapWarning, match="holds a object"):
        run = recorded(path, model)
    with pytest.warns(TapWarning, match="leaves out '_extra_state'"):
        assert fresh.load_state_dict(run.state_dict(0), False).missing_keys == ["_extra_state"]
        with pytest.raises(NotRecordedError, match="lacks '_extra_state'"):
            run.restore(0, fresh)
    assert fresh.extra is None
    assert_same(fresh.weight, model.weight)


def test_nor_to_an_optimizer_or_a_scheduler(path):
    model = nn.Linear(8, 2)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "clip": abs}])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    scheduler.shape = abs
    given = {"optimizers": optimizer, "schedulers": scheduler}
    with pytest.warns(TapWarning, match="holds a builtin_function"):
        run = recorded(path, model, record=["optimizer", "rng"], **given)
    with pytest.raises(NotRecordedError, match="held a builtin_function"):
        run.restore(0, optimizer=optimizer)
    scheduler.step_size = 9
    with pytest.warns(TapWarning, match="keeps its own 'shape'"):
        run.restore(0, scheduler=scheduler)
    assert (scheduler.shape, scheduler.step_size, optimizer.param_groups[0]["clip"]) == (
        abs,
        3,
        abs,
    )


@pytest.mark.parametrize("reduce", [None, "max:1"])
def test_a_quantized_activation_is_stored_as_its_values(path, reduce):
    model, x = nn.Identity(), torch.quantize_per_tensor(X, 0.1, 128, torch.quint8)
    with Recorder(model, path, layers="self", reduce=reduce) as recorder, recorder.step():
        model(x)
    run = open_run(path)
    assert_same(run[run.streams[0]].tensor(0), x.dequantize().amax(1) if reduce else x.dequantize())


@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_model_quantized_by_torch_loads_its_state(path, config):
    quantization = torch.ao.quantization
    spec = {nn.Linear: getattr(quantization, config)}
    model, fresh = (
        quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 3)), spec) for _ in range(2)
    )
    run = recorded(path, model)
    fresh.load_state_dict(run.state_dict(0))
    assert torch.equal(fresh[0].weight(), model[0].weight())
    assert_same(fresh(X), model(X))
    name = "train/state_dict/0._packed_params._packed_params"
    for weight, _ in (run[name].read(0), Reader(path).read(name, (0, 0, 0))):
        np.testing.assert_allclose(weight, model[0].weight().dequantize(), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_a_model_quantized_by_torchao(tmp_path, config):
    from torchao import quantization

    model, fresh, plain = (nn.Sequential(nn.Linear(16, 16)) for _ in range(3))
    for each in (model, fresh):
        quantization.quantize_(each, getattr(quantization, config)())
    weight, x = model[0].weight, X.repeat(1, 2)
    assert type(weight) not in (torch.Tensor, nn.Parameter)
    rules = [{"layers": "self", "record": "state_dict", "reduce": "max"}]
    run = recorded(tmp_path / "run", model, rules=rules)
    assert_same(run["train/state_dict/0.weight@max"].tensor(0), weight.dequantize().max())
    run.restore(0, fresh)
    assert_same_tree([fresh[0].weight.qdata, fresh(x)], [weight.qdata, model(x)])
    plain.load_state_dict(run.state_dict(0))
    assert_same(plain[0].weight, weight.dequantize())
    with pytest.raises(ConfigError, match="quantized as the recorded one was"):
        recorded(tmp_path / "plain", plain).restore(0, fresh)


@pytest.mark.slow
def test_an_nf4_weight(path):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    model, fresh = nn.Module(), nn.Module()
    for each in (model, fresh):
        each.weight = nn.Parameter(to_nf4(torch.randn(16, 16).bfloat16(), 16, 4), False)
    run = recorded(path, model)
    assert_same(run.state_dict(0)["weight"], model.weight.get_original_weight())
    run.restore(0, fresh)
    assert_same(fresh.weight.get_original_weight(), model.weight.get_original_weight())


class Opaque(torch.Tensor):
    """It supports no op at all, and can't give its values."""

    def __new__(cls, codes):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        self.codes = codes
        return self

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        raise NotImplementedError(op)


def test_a_subclass_without_values_is_stored_as_its_parts(path):
    model = nn.Identity()
    with Recorder(model, path, layers="self") as recorder, recorder.step():
        model(Opaque(torch.arange(3)))
    assert_same_tree(open_run(path)["train/output/self"].tensor(0), {"codes": torch.arange(3)})
