"""`reduce` and `dtype`, against NumPy in float64."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

from lightning_tap import ActivationTap, ConfigError, Recorder, TapWarning, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree
from tests.support.stats import assert_stats, expected_stats


def recorded(path, x, **rule):
    model = nn.Identity()
    with Recorder(model, path, layers="self", mode="overwrite", **rule) as recorder:
        for _ in range(2):
            with recorder.step():
                model(x)
    run = open_run(path)
    return run[run.streams[0]] if run.streams else None


X = torch.randn(3, 4, 5, 6, generator=torch.Generator().manual_seed(0))
ODD = {
    "a mean far from 0": X + 1e4,
    "bfloat16": X.bfloat16(),
    "float16 whose sum overflows": torch.full((100,), 6e4, dtype=torch.float16),
    "float8": X.to(torch.float8_e4m3fn),
    "float64": X.double(),
    "integers": (X * 3).long(),
    "bool": X > 0,
    "turned": X.permute(3, 1, 0, 2)[::2],
    "expanded": X[:1].expand(7, -1, -1, -1),
    "a scalar": X[0, 0, 0, 0],
    "no rows": X[:0],
    "sparse": X.relu().to_sparse(),
}


@pytest.mark.parametrize("x", ODD.values(), ids=ODD)
def test_stats_are_named_and_in_float32(path, x):
    stream = recorded(path, x, reduce="stats", dtype="bfloat16")
    assert (stream.name, stream.reduction) == ("train/output/self@stats", "stats")
    assert stream.fields[:8] == ("count", "mean", "std", "min", "max", "norm", "zero", "nonfinite")
    assert (stream.shape, stream.tensor(1).dtype) == ((2, len(stream.fields)), torch.float32)
    assert_stats(stream.read(1), x.to_dense().double().numpy())


@pytest.mark.parametrize(
    ("how", "options", "expected", "rows"),
    [
        ("mean:2,3", {}, lambda x: x.mean((2, 3)), (6, 4)),
        ("MAX: 1", {}, lambda x: x.max(1), (6, 5, 6)),
        ("min:0", {}, lambda x: x.min(0), (2, 4, 5, 6)),
        ("sum", {}, lambda x: x.sum(), (2,)),
        ("std:1", {"row_axes": 2}, lambda x: x.std(1), (6, 5, 6)),
        ("norm:-1", {"row_axes": 2}, lambda x: np.linalg.norm(x, axis=-1), (24, 5)),
        ("index:1=0", {}, lambda x: x[:, 0], (6, 5, 6)),
        ("index:-2=-2:", {}, lambda x: x[:, :, -2:], (6, 4, 2, 6)),
        ("index:1=::3", {}, lambda x: x[:, ::3], (6, 2, 5, 6)),
        ("mean:0", {"batch_axis": 2}, lambda x: x.mean(0).transpose(1, 0, 2), (10, 4, 6)),
        ("torch.tanh", {}, np.tanh, (6, 4, 5, 6)),
    ],
)
def test_a_reduction_drops_its_axes(path, how, options, expected, rows):
    stream = recorded(path, X, reduce=how, **options)
    np.testing.assert_allclose(stream.read(1), expected(X.double().numpy()), rtol=1e-5, atol=1e-6)
    assert stream.shape == rows
    assert stream.reduction == how.lower().replace(" ", "")


def test_reading_never_imports_the_function(path, tmp_path, monkeypatch):
    (tmp_path / "own_pooling.py").write_text("def last(x):\n    return x[:, -1]\n")
    monkeypatch.syspath_prepend(tmp_path)
    recorded(path, X, reduce="own_pooling.last")
    del sys.modules["own_pooling"]
    stream = open_run(path)["train/output/self@last"]
    assert_same(stream.tensor(0), X[:, -1])
    assert stream.reduction == "own_pooling.last" and "own_pooling" not in sys.modules


def test_reductions_change_no_training_and_stand_beside_the_tensor(path):
    def rude(x):
        return x.add_(torch.randint_like(x, 1, 9)).sum()

    kinds = ["output", "output_grad", "param_grad", "state_dict"]
    rules = [{"layers": "*", "record": kinds, "reduce": how} for how in (rude, "stats", "norm")]
    plain = models.Model()
    models.trainer().fit(plain, models.loader())
    model = models.Model()
    tap = ActivationTap(path, rules=[{**r, "exclude": "blocks"} for r in rules] + models.EVERYTHING)
    models.trainer(tap).fit(model, models.loader())
    run = open_run(path)
    models.assert_run_matches(run, plain.seen)
    assert_same_tree(dict(model.state_dict()), dict(plain.state_dict()))
    for step, gradients in enumerate(plain.seen["train/param_grad"]):
        assert_stats(run["train/param_grad/head.weight@stats"].read(step), gradients["head.weight"])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("how", ["stats", "max:0", "norm:-1", "index:0=1", "torch.square"])
def test_gradients_are_reduced_as_if_unscaled(path, how, fused):
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    output = model(x)
    loss = output.square().mean()
    truth = torch.autograd.grad(loss, [output, model.weight])
    rule = {"layers": "self", "record": ["output_grad", "param_grad"], "reduce": how}
    with Recorder(model, path, optimizers=optimizer, **rule) as recorder, recorder.step():
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
    oracle = {
        "stats": expected_stats,
        "max:0": lambda g: g.max(0),
        "norm:-1": lambda g: np.linalg.norm(g, axis=-1),
        "index:0=1": lambda g: g[1],
        "torch.square": np.square,
    }[how]
    run = open_run(path)
    for start, gradient in zip(("output_grad/self@", "param_grad/weight@"), truth, strict=True):
        (name,) = [name for name in run.streams if start in name]
        np.testing.assert_allclose(run[name].read(0), oracle(gradient.numpy()), rtol=1e-4)


@pytest.mark.parametrize(("dtype", "large"), [("float16", 7e4), ("bfloat16", 3.4e38)])
def test_a_cast_that_overflows_is_reported(path, dtype, large):
    assert_same(recorded(path, X, dtype=dtype).tensor(1), X.to(getattr(torch, dtype)))
    with pytest.warns(TapWarning, match=f"output/self holds infinities after its cast to {dtype}"):
        recorded(path, torch.tensor([1, large]), dtype=dtype)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("mean:4", r"names axis 4, but its shape is \(3, 4, 5, 6\)"),
        ("index:1=4", "reducing it raised IndexError"),
        (lambda x: 1 / 0, "reducing it raised ZeroDivisionError"),
    ],
)
def test_a_reduction_that_fails_is_a_warning(path, how, reason):
    with pytest.warns(TapWarning, match=f"train/output/self@.* is not recorded: .*{reason}"):
        assert recorded(path, X, reduce=how) is None


@pytest.mark.parametrize("how", ["median", "mean:", "mean:a", "index:1", "stats:1", "no.such", 3])
def test_a_wrong_reduction_lists_the_forms(how):
    with pytest.raises(ConfigError, match="reduce=.*write 'stats'.*'mean:2,3'"):
        ActivationTap(layers="head", reduce=how)


BATCH = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))


def reduced(path, **settings):
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    with Recorder(model, path, **settings) as recorder, recorder.step():
        model(BATCH)
    run = open_run(path)
    return {name.removeprefix("train/"): run[name].tensor(0) for name in run}


def test_reduce_takes_a_list_and_names_only_what_collides_by_its_axes(path):
    hows = ["mean:1", "mean:-1", "mean", "MEAN:1", "max:1,2", "index:1=0", "index:1=0:"]
    expected = {
        "mean_1": BATCH.mean(1),
        "mean_-1": BATCH.mean(-1),
        "mean": BATCH.mean(),
        "max": BATCH.amax((1, 2)),
        "index_1_0": BATCH[:, 0],
        "index_1_0_": BATCH,
    }
    got = reduced(path, layers="0", reduce=hows)
    torch.testing.assert_close(got, {f"output/0@{name}": x for name, x in expected.items()})
    assert open_run(path).attempts[0]["settings"]["rules"][0]["reduce"][:2] == hows[:2]


def test_rules_keep_the_short_name_for_each_layer_and_kind_that_they_dont_share(path):
    rules = [
        {"layers": "*", "record": ["input", "output"], "reduce": "mean:1"},
        {"layers": "1", "reduce": "mean:2"},
    ]
    by_rows = ["input/0@mean", "input/1@mean", "output/0@mean", "output/1@mean_1"]
    expected = {**dict.fromkeys(by_rows, BATCH.mean(1)), "output/1@mean_2": BATCH.mean(2)}
    torch.testing.assert_close(reduced(path, rules=rules), expected)
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    preview = ActivationTap(rules=rules).plan(model, BATCH)
    planned = [stream.name for rule in preview.rules for stream in rule.streams]
    assert sorted(planned) == sorted(f"train/{name}" for name in expected)


def test_two_functions_with_one_name_are_numbered(path):
    got = reduced(path, layers="0", reduce=[lambda x: x + 1, lambda x: x + 2])
    torch.testing.assert_close(
        got, {"output/0@lambda_f1": BATCH + 1, "output/0@lambda_f2": BATCH + 2}
    )


@pytest.mark.parametrize("hows", [[], ["mean", "median"], [["mean"]]])
def test_a_wrong_list_of_reductions(hows):
    with pytest.raises(ConfigError, match="reduce=.*(at least one|write 'stats')"):
        ActivationTap(layers="head", reduce=hows)
