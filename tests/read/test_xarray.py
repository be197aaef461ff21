"""`Stream.to_xarray`, compared with arrays that NumPy stacks and pads."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_tap import DataSaver, Recorder, TapError, open_run
from tests.support.handmade import count_decoded_chunks, write_run


def stacked(arrays):
    out = np.full((len(arrays), *np.max([each.shape for each in arrays], 0)), np.nan)
    for row, array in zip(out, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return out


def saved(path, arrays):
    with DataSaver(path) as saver:
        for array in arrays:
            saver.save({"x": array})
    return open_run(path)["x"]


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """Three ranks, whose numbers of samples and of tokens change between steps."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("ragged") / "run.zarr"
    ranks = [
        [random.normal(size=(*random.integers(1, 5, 2), 6)) for _ in range(7)] for _ in range(3)
    ]
    write_run(path, [{"x": arrays} for arrays in ranks], 200, folded=2, steps=range(0, 70, 10))
    steps = [[sample for rank in ranks for sample in rank[step]] for step in range(7)]
    return open_run(path)["x"].to_xarray(), stacked([stacked(step) for step in steps])


@settings(max_examples=80)
@given(data=st.data())
def test_any_selection_of_ragged_ranks_is_that_of_the_padded_array(ragged, data):
    array, expected = ragged
    assert array.dims == ("step", "sample", "axis1", "axis2")
    assert array.step.values.tolist() == list(range(0, 70, 10))
    key = {}
    for axis, (dim, length) in reversed(list(enumerate(array.sizes.items()))):
        number = st.integers(-length, length - 1)
        bounds = st.none() | number
        slices = st.builds(slice, bounds, bounds, st.sampled_from([1, 2]))
        lists = st.lists(number, min_size=1, max_size=4)
        key[dim] = data.draw(number | slices | lists | st.just(slice(None, None, -1)))
        expected = expected.take(np.arange(length)[key[dim]], axis)
    np.testing.assert_array_equal(array.isel(key).values, expected, strict=True)


def test_axes_keep_their_meaning_when_the_last_ones_change_too(path):
    arrays = [np.random.default_rng(n).normal(size=(2, 3, n, n)) for n in (4, 4, 6, 0, 5)]
    array = saved(path, arrays).to_xarray()
    np.testing.assert_array_equal(array, stacked(arrays))
    np.testing.assert_array_equal(array[:, 1, 2, :, 4], stacked(arrays)[:, 1, 2, :, 4])


def test_only_the_chunks_of_the_selection_are_read(path, monkeypatch):
    arrays = [np.full((4, 8), step, np.float32) for step in range(50)]
    write_run(path, [{"x": arrays}], chunk_bytes=32)  # a chunk for each sample
    counts = count_decoded_chunks(monkeypatch)
    chosen = open_run(path)["x"].to_xarray().sel(step=[40, 3]).isel(sample=2)
    repr(chosen)
    assert not counts
    assert chosen.values.tolist() == [[40] * 8, [3] * 8]
    assert sorted(number for _, number in counts) == [3 * 4 + 2, 40 * 4 + 2]


def test_a_recording_has_calls_ids_fields_and_positions(path):
    model = nn.ModuleDict({"once": nn.Linear(3, 2), "twice": nn.Tanh()})
    rules = [
        {"layers": ["once", "twice"]},
        {"layers": "once", "reduce": "moments"},
        {"layers": "once", "record": "state_dict"},
    ]
    names, outputs = [["a", "b"], ["c", "d"], ["e"]], []
    with Recorder(model, path, rules=rules, sample_id="id") as recorder:
        for step, ids in enumerate(names):
            batch = {"id": ids, "x": torch.randn(len(ids), 3)}
            with recorder.step(batch, epoch=step // 2), torch.no_grad():
                values = [model.once(batch["x"])]
                for _ in range(1 + step % 2):
                    values.append(model.twice(values[-1]))
            outputs.append([value.numpy() for value in values])
    run = open_run(path)

    once = run["train/output/once"].to_xarray()
    assert once.dims == ("step", "sample", "axis1")
    assert once.dtype == np.float32
    assert once.epoch.values.tolist() == [0, 0, 1]
    assert once.global_step.values.tolist() == run[once.name].index["global_step"].tolist()
    assert once.sample_id.fillna("-").values.tolist() == [["a", "b"], ["c", "d"], ["e", "-"]]
    np.testing.assert_array_equal(once, stacked([step[0] for step in outputs]))

    twice = run["train/output/twice"].to_xarray()
    assert twice.dims == ("step", "call", "sample", "axis1")
    np.testing.assert_array_equal(twice, stacked([stacked(step[1:]) for step in outputs]))
    assert twice.sample_id.dims == ("step", "sample")
    assert "call" not in run["train/output/twice"].select(call=1).to_xarray().dims

    moments = run["train/output/once@moments"].to_xarray()
    assert moments.dims == ("step", "field")
    assert moments.sel(field="max").values.tolist() == [step[0].max() for step in outputs]
    weight = run["train/state_dict/once.weight"].to_xarray()
    assert weight.dims == ("step", "axis0", "axis1")
    np.testing.assert_array_equal(weight[-1], model.once.weight.detach())


def test_scalars_of_several_ranks_lie_along_rank(path):
    ranks = [{"x": [np.array(10.0 * rank + step) for step in range(3)]} for rank in range(2)]
    write_run(path, ranks, folded=0)
    array = open_run(path)["x"].to_xarray()
    assert array.dims == ("step", "rank")
    assert array.sel(rank=1).values.tolist() == [10, 11, 12]


def test_shards_are_assembled(path):
    whole = np.arange(3 * 5 * 4.0).reshape(3, 5, 4)
    ranks = [{"x": list(whole[:, :2])}, {"x": list(whole[:, 2:])}]
    write_run(path, ranks, folded=0, offsets=[(0, 0), (2, 0)])
    array = open_run(path)["x"].to_xarray()
    assert array.dims == ("step", "axis0", "axis1")
    np.testing.assert_array_equal(array, whole)
    np.testing.assert_array_equal(array[1:, [4, 0, 1], 2], whole[1:, [4, 0, 1], 2])


def test_dask_computes_on_it_in_blocks(ragged):
    array, expected = ragged
    total = array.chunk(step=2).sum(["sample", "axis1"]).compute()
    np.testing.assert_allclose(total, np.nansum(expected, (1, 2)))


def test_integers_are_never_rounded(tmp_path):
    large = 2**60 + 1
    even = saved(tmp_path / "a", [np.array([large, 1])] * 2).to_xarray()
    assert even.values.tolist() == [[large, 1]] * 2
    padded = saved(tmp_path / "b", [np.array([1, 2]), np.array([large])]).to_xarray()
    assert padded[0].values.tolist() == [1, 2]
    with pytest.raises(TapError, match="can't hold its integers"):
        padded.load()


def test_what_makes_no_array_is_refused(tmp_path, monkeypatch):
    stream = saved(tmp_path / "a", [np.ones((2, 3)), np.ones((2, 3, 4))])
    with pytest.raises(TapError, match=r"shape \(2, 3\) at step 0.* but \(2, 3, 4\) at step 1"):
        stream.to_xarray()
    assert stream.select(step=1).to_xarray().values.shape == (1, 2, 3, 4)
    with pytest.raises(TapError, match="no records of x are selected"):
        stream.select(step=5).to_xarray()
    with pytest.raises(TapError, match="not arrays"):
        saved(tmp_path / "b", ["text"]).to_xarray()
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(TapError, match=r"pip install '.\[xarray\]'"):
        stream.to_xarray()
