"""Which records are paired, what is listed as unpaired, and odd values."""

import shutil
import tracemalloc
from collections import OrderedDict
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from torch import nn

from lightning_tap import ConfigError, DataSaver, NotRecordedError, Recorder, TapError, compare
from lightning_tap.comparison import matrix
from lightning_tap.format.parts import Group, PartInfo
from tests.compare.training import train
from tests.support import handmade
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


def test_streams_and_steps_that_only_one_run_has_leave_it_incomplete():
    x = torch.ones(2, 3)
    a = saved("a", {0: {"x": x, "old": x}, 1: {"x": x}, 2: {"x": x}})
    b = saved("b", {0: {"x": x, "new": x}, 1: {"x": x}, 5: {"x": x}})
    result = compare(a, b)
    assert (result.verdict, result.first, result.records) == ("incomplete", None, 2)
    assert list(map(astuple, result.unpaired)) == [
        ("old", "stream", "A", 1, 0, 0, ""),
        ("new", "stream", "B", 1, 0, 0, ""),
        ("x", "steps", "A", 1, 2, 2, ""),
        ("x", "steps", "B", 1, 5, 5, ""),
    ]
    assert "Only in B: new\nOnly in A, at step 2: x" in str(result)
    assert "rename=" in result.notes[0] and "give steps" in result.notes[1]
    assert compare(a, b, rename={"old": "new"}).verdict == "incomplete"
    assert compare(a, b, steps=range(2)).verdict == "incomplete"
    for choice in ({"rename": {"old": "new"}}, {"streams": "x"}, {"ignore": ["old", "n*"]}):
        result = compare(a, b, steps=range(2), **choice)
        assert (result.verdict, result.unpaired) == ("identical", [])
    with pytest.raises(NotRecordedError, match="matches 'nwe'"):
        compare(a, b, ignore="nwe")
    with pytest.raises(ConfigError, match="give a range"):
        compare(a, b, steps="0:2")
    with pytest.raises(TapError, match="leave no record"):
        compare(a, b, steps=range(7, 9))


def test_unrelated_models_on_the_same_batches_are_incomplete():
    batches, settings = [{"x": torch.randn(2, 4)}], {"record": ["output", "batch"]}
    a, b = (recorded(name, network(name), batches, **settings) for name in "ab")
    assert compare(a, b).verdict == "incomplete"


def test_a_kind_or_a_reduction_that_only_one_run_has_changes_no_verdict():
    batches = [{"x": torch.randn(2, 4)}]
    a = recorded("a", network("fc"), batches, record="output")
    b = recorded("b", network("fc"), batches, rules=[{"layers": "fc", "reduce": "moments"}])
    result = compare(a, b)
    assert (result.verdict, len(result.unpaired)) == ("identical", 3)


def test_another_shape_is_a_divergence_that_ignore_goes_past():
    batches, model, port = [{"x": torch.randn(2, 4)}], network("fc", "out"), network("fc", "out")
    model.fc.register_buffer("table", torch.ones(2, 3))
    port.fc.register_buffer("table", torch.ones(3, 2))
    port.out.register_forward_hook(lambda module, inputs, output: 2 * output)
    result = compare(recorded("a", model, batches), recorded("b", port, batches))
    assert (result.first.stream, result.first.cause) == ("train/state_dict/fc.table", "weights")
    assert "(2, 3) in A and (3, 2) in B" in result.first.meaning
    assert "ignore='*/fc.table'" in result.first.meaning
    assert compare("a", "b", ignore="*/fc.table").first.stream == "train/output/out"


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({0: {"y": torch.ones(2)}}, "no stream in common"),
        ({}, "no stream in common"),
        ({1: {"x": torch.ones(2)}}, "no step in common"),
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


def test_another_number_of_calls_is_a_divergence_unless_an_exception_ended_the_step():
    batches, model = [{"x": torch.randn(2, 4)}], network("fc")
    a, b = recorded("a", model, batches, calls=2), recorded("b", model, batches, calls=3)
    for first in (compare(a, b).first, compare(b, a).first):
        assert (first.stream, first.call) == ("train/output/fc", 2)
    assert "calls in this step is 3 in A and 2 in B" in first.meaning
    with pytest.raises(KeyError), Recorder(model, "c", layers="fc", quiet=True) as c, c.step():
        model(batches[0]["x"]), batches[0]["y"]
    assert compare(a, "c").verdict == "incomplete"


def test_a_bug_between_two_layers_is_placed_by_their_inputs():
    batches, model, buggy = [{"x": torch.randn(2, 4)}], network("fc", "out"), network("fc", "out")
    buggy.forward = lambda x: buggy.out(buggy.fc(x) + 1)
    a = recorded("a", model, batches, record=["input", "output"])
    first = compare(a, recorded("b", buggy, batches)).first
    assert first.stream == "train/output/out" and "may lie before that layer" in first.meaning
    first = compare(a, recorded("c", buggy, batches, record=["input", "output"])).first
    assert first.stream == "train/input/out" and "after train/output/fc" in first.meaning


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
    assert compare(a, saved("b", {0: {"x": x * (1 + 2e-7)}}), streams="x").verdict == "rounding"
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


@pytest.mark.parametrize("shape", [(3, 700_001), (2, 1_100_003)])
def test_a_tensor_of_many_blocks_gives_the_error_of_the_whole(shape):
    x = torch.randn(shape)
    y = x.clone()
    y[-1, -5:] += 1
    first = compare(saved("a", {0: {"x": x}}), saved("b", {0: {"x": y}})).first
    assert first.error == pytest.approx(float((x - y).double().norm() / x.double().norm()))
    assert f"sample {shape[0] - 1} of {shape[0]}" in first.meaning


@pytest.mark.parametrize("block", [100, 600])
def test_the_size_of_a_block_changes_no_error_and_no_tolerance(block, monkeypatch):
    rule = {"layers": "blocks.0.attention.*", "record": ["output", "state_dict", "update"]}
    a, b = (train(f"{pieces}", rules=[rule], steps=3, pieces=pieces) for pieces in (1, 2))
    whole = compare(a, b).to_pandas()
    monkeypatch.setattr(matrix, "BLOCK", block)
    pandas.testing.assert_frame_equal(compare(a, b).to_pandas(), whole, rtol=1e-6, atol=0)


@pytest.mark.parametrize("how", ["shards", "slices of a group"])
def test_a_tensor_that_is_split_over_ranks_is_compared_with_the_whole(how, monkeypatch):
    monkeypatch.setattr(matrix, "BLOCK", 8)
    x = np.arange(30.0).reshape(5, 6)
    handmade.write_run("whole", [{"x": [x, x]}])
    changed, offsets = x + (x == 29), [(0, 0), (0, 4)]
    if how != "shards":
        offsets = None
        monkeypatch.setattr(handmade, "PartInfo", partial(PartInfo, group=Group(0, 2, axis=1)))
    ranks = [{"x": [x[:, own], changed[:, own]]} for own in (slice(4), slice(4, 6))]
    handmade.write_run("split", ranks, offsets=offsets)
    first = compare("whole", "split").first
    assert (first.step, first.error) == (1, pytest.approx(1 / np.linalg.norm(x)))


def test_batches_that_each_rank_pads_to_its_own_length_are_no_divergence():
    handmade.write_run("one", [{"x": [np.ones((4, 5))], "y": [np.ones(4)]}])
    handmade.write_run("two", [{"x": [np.ones((2, n))], "y": [np.ones(2)]} for n in (5, 3)])
    result = compare("one", "two")
    assert (result.verdict, [each.reason for each in result.unpaired]) == ("incomplete", ["layout"])


def peak_memory(a, b):
    tracemalloc.start()
    try:
        compare(a, b)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_a_tensor():
    def peak(rows):
        model = nn.Sequential(nn.Embedding(rows, 4096, _weight=torch.ones(rows, 4096)))
        a = recorded(f"a{rows}", model, [{}, {}], calls=0, record="state_dict")
        return peak_memory(a, a)

    assert peak(2048) < peak(768) + 5e6  # the tensor is 21 MB larger


def test_memory_does_not_grow_with_the_runs():
    def peak(steps):
        a = saved(f"a{steps}", {step: {"x": torch.randn(16, 4096)} for step in range(steps)})
        return peak_memory(a, a)

    assert peak(100) < peak(20) + 2e6  # each run holds 21 MB more
