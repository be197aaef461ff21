"""Which records are paired, what is listed as unpaired, and odd values."""

import shutil
import tracemalloc
from collections import OrderedDict
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_tap import ConfigError, DataSaver, Recorder, TapError, compare
from tests.support.checks import ROOT


def saved(path, steps):
    with DataSaver(path, quiet=True) as saver:
        for step, data in steps.items():
            saver.save(data, step=step)
    return path


def recorded(path, model, batches, calls=1, **settings):
    settings = {"layers": "*", "record": ["output", "state_dict"], **settings}
    with Recorder(model, path, quiet=True, **settings) as recorder:
        for batch in batches:
            with recorder.step(batch):
                for _ in range(calls):
                    model(batch["x"])
    return path


def network(*names):
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names))


def test_streams_steps_and_shapes_that_only_one_run_has_are_listed():
    x = torch.ones(2, 3)
    a = saved("a", {0: {"x": x, "y": x, "old": x}, 1: {"x": x, "y": x}, 2: {"x": x}})
    b = saved("b", {0: {"x": x, "y": x, "new": x}, 1: {"x": x, "y": x[:1]}, 5: {"x": x}})
    result = compare(a, b)
    assert (result.verdict, result.records) == ("identical", 3)
    assert list(map(astuple, result.unpaired)) == [
        ("old", "stream", "A", 1, 0, 0, ""),
        ("new", "stream", "B", 1, 0, 0, ""),
        ("x", "steps", "A", 1, 2, 2, ""),
        ("x", "steps", "B", 1, 5, 5, ""),
        ("y", "shape", "both", 1, 1, 1, "(2, 3) in A and (1, 3) in B"),
    ]
    assert "Only in B: new\nOnly in A, at step 2: x" in str(result)


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({0: {"y": torch.ones(2)}}, "no stream in common"),
        ({}, "no stream in common"),
        ({1: {"x": torch.ones(2)}}, "no step in common"),
        ({0: {"x": torch.ones(3)}}, r"x has \(2,\) in A and \(3,\) in B"),
    ],
)
def test_nothing_to_pair_is_an_error(other, why):
    a, b = saved("a", {0: {"x": torch.ones(2)}}), saved("b", other)
    with pytest.raises(TapError, match=why):
        compare(a, b)
    with pytest.raises(TapError, match=why):
        compare(a, a, noise=b)


def test_rename_maps_a_layer_and_its_parameters_but_no_longer_name():
    batches = [{"x": torch.randn(2, 4)}]
    a, b = (
        recorded("a", network("fc", "fc2"), batches),
        recorded("b", network("in", "fc2"), batches),
    )
    for rename in ({"fc": "in"}, {"in": "fc"}):
        result = compare(a, b, rename=rename)
        assert (result.verdict, result.records, result.unpaired) == ("identical", 6, [])
    wrapped = nn.Sequential(OrderedDict(net=network("fc", "fc2")))
    c = recorded("c", wrapped, batches, layers="net.*")
    assert (
        compare(a, c, rename={"": "net"}).records == compare(c, a, rename={"net": ""}).records == 6
    )
    with pytest.raises(ConfigError, match="'fx', which is not a layer.*'fc'"):
        compare(a, b, rename={"fx": "in"})
    with pytest.raises(ConfigError, match="the same name"):
        compare(a, b, rename={"fc": "fc2"})
    with pytest.raises(ConfigError, match="layer in A"):
        compare(a, b, rename=["fc"])


def test_calls_are_paired_one_by_one():
    batches, model = [{"x": torch.randn(2, 4)}], network("fc")
    a, calls = recorded("a", model, batches, calls=2), iter([0, 1, 0])
    model.fc.register_forward_hook(lambda module, inputs, output: output + next(calls))
    result = compare(a, recorded("b", model, batches, calls=3))
    assert (result.first.stream, result.first.call) == ("train/output/fc", 1)
    assert "More calls in B, at step 0: train/output/fc" in str(result)


def test_samples_are_paired_by_id_and_other_ids_are_other_data():
    x, model = torch.randn(4, 4), network("fc")
    names, order = ["a", "b", "b", "c"], [3, 1, 0, 2]
    settings = {"record": ["output", "batch"], "sample_id": "name"}
    a = recorded("a", model, [{"x": x, "name": names}], **settings)
    b = recorded("b", model, [{"x": x[order], "name": [names[n] for n in order]}], **settings)
    assert compare(a, b).verdict != "diverged"
    c = recorded("c", model, [{"x": x, "name": list("abbz")}], sample_id="name")
    first = compare(a, c).first
    assert first.cause == "data" and "'c' is only in A's batch" in first.meaning


def test_other_text_is_other_data():
    batches = [[{"x": torch.ones(1, 4), "text": ["one", word]}] for word in ("two", "too")]
    a, b = (
        recorded(n, network("fc"), own, record="batch", layers=None)
        for n, own in zip("ab", batches, strict=True)
    )
    assert "[1] is 'two' in A and 'too' in B" in compare(a, b).first.meaning


def test_the_same_infinities_are_equal_and_a_new_nan_diverges():
    x = torch.tensor([[1.0, -torch.inf, torch.nan], [2, 3, 4]])
    a = saved("a", {0: {"x": x, "empty": x[:0], "z": torch.tensor([1j]), "nan": x[:1, 2]}})
    result = compare(a, a)
    assert result.verdict == "identical" and "nan has only NaNs" in result.notes[0]
    assert compare(a, saved("b", {0: {"x": x * (1 + 2e-7)}})).verdict == "rounding"
    first = compare(a, saved("c", {0: {"x": x.nan_to_num(neginf=-torch.inf)}})).first
    assert first.error == torch.inf and "NaN" in first.meaning
    assert compare(a, saved("d", {0: {"z": torch.tensor([-1j])}})).first.error == 2


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_float64_values_whose_squares_are_out_of_range(size):
    x = torch.full((2, 2), size, dtype=torch.float64)
    first = compare(saved("a", {0: {"x": x}}), saved("b", {0: {"x": x * (1 + 1e-9)}})).first
    assert first.error == pytest.approx(1e-9, rel=1e-3)


def test_a_random_state_counts_only_if_it_changes_a_value():
    def run(path, seed, rate):
        model = nn.Sequential(nn.Dropout(rate))
        torch.manual_seed(seed)
        return recorded(path, model, [{"x": torch.ones(4, 16)}], record=["output", "rng"])

    result = compare(run("a", 1, 0.0), run("b", 2, 0.0))
    assert result.verdict == "identical" and "random states differ" in result.notes[0]
    assert "dropout" in compare(run("c", 1, 0.5), run("d", 2, 0.5)).first.meaning


@pytest.mark.parametrize("reduce", ["stats", "moments", "mean:1"])
def test_statistics_miss_the_permutation_that_a_fingerprint_sees(reduce):
    x, model = torch.randn(4, 64), nn.Sequential(nn.Identity())
    verdicts = [
        compare(
            recorded(f"a{n}", model, [{"x": x}], record="output", reduce=how),
            recorded(f"b{n}", model, [{"x": x.flip(1)}], record="output", reduce=how),
        ).verdict
        for n, how in enumerate([reduce, "fingerprint"])
    ]
    assert verdicts[0] != "diverged" and verdicts[1] == "diverged"


def test_a_run_of_the_first_release_compares():
    shutil.unpack_archive(ROOT / "tests/fixtures/format1.tar.xz", filter="data")
    results = [compare(run, run) for run in Path().glob("*.zarr")]
    assert {result.verdict for result in results} == {"identical"}
    assert sum(result.records for result in results) > 30


def test_memory_does_not_grow_with_the_runs():
    def peak(steps):
        a = saved(f"a{steps}", {step: {"x": torch.randn(16, 4096)} for step in range(steps)})
        tracemalloc.start()
        try:
            compare(a, a)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < peak(20) + 2e6  # each run holds 21 MB more
