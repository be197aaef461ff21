"""A stream is indexed as NumPy would, and reads just the chunks that hold the result."""

import tracemalloc

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from lightning_tap import TapError, open_run
from lightning_tap.read import rows
from lightning_tap.read.cache import SHARED_CACHE
from tests.support.handmade import count_decoded_chunks, write_run

ROW = (6, 5, 24)


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def write_ranks(path, chunk_bytes):
    """Three ranks take turns, with batches of several sizes."""
    sizes = np.array([[2, 1, 3], [0, 2, 2], [1, 1, 1], [4, 0, 2]])
    whole = numbered(sizes.sum(), *ROW)
    records = np.split(whole, sizes.cumsum()[:-1])
    write_run(path, [{"x": records[rank::3]} for rank in range(3)], chunk_bytes)
    return whole


def write_shards(path, chunk_bytes, folded=0):
    """A mesh of 2 by 2, of which one block is held twice."""
    whole = numbered(4, *ROW)
    blocks = [np.s_[:, i, :, j] for i in np.s_[:4, 4:] for j in np.s_[:7, 7:]]
    offsets = [(block[1].start or 0, 0, block[3].start or 0) for block in blocks]
    ranks = [{"x": list(whole[block])} for block in blocks]
    write_run(path, [*ranks, ranks[1]], chunk_bytes, folded, [*offsets, offsets[1]])
    return whole.reshape(-1, *ROW[folded:])


WRITERS = {
    "rows in a chunk": lambda path: write_ranks(path, 8192),
    "a row in 3 chunks": lambda path: write_ranks(path, 1024),
    "cut on axis 2": lambda path: write_ranks(path, 256),
    "cut on the last axis": lambda path: write_ranks(path, 64),
    "shards": lambda path: write_shards(path, 512),
    "folded shards": lambda path: write_shards(path, 512, folded=2),
}


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("slicing") / "run.zarr"
    return path, WRITERS[request.param](path)


@st.composite
def keys(draw, shape):
    """Draw a key with any mix of numbers, slices, index arrays, masks, None and an ellipsis."""
    points, key = draw(st.sampled_from([(3,), (1,), (2, 2), (0,)])), []
    for length in shape:
        numbers = st.integers(-length, length - 1)
        options = [st.slices(length), st.slices(length), numbers]
        options.append(hnp.arrays(np.int16, st.sampled_from([points, (1,)]), elements=numbers))
        if len(points) == 1:
            mask = st.permutations(np.arange(length) < points[0])
            options.append(mask.map(np.array))
        key.append(draw(st.one_of(options)))
    start = draw(st.integers(0, len(key)))
    if draw(st.booleans()):  # the axes that the ellipsis stands for are taken whole
        key[start : draw(st.integers(start, len(key)))] = [...]
    else:
        key = key[: start + 1]
    if draw(st.integers(0, 3)) == 0:
        key.insert(draw(st.integers(0, len(key))), None)
    return tuple(key)


@settings(max_examples=30)
@given(data=st.data())
def test_any_key_gives_what_numpy_gives(written, data):
    path, whole = written
    key = data.draw(keys(whole.shape))
    with pytest.MonkeyPatch.context() as patch:
        if data.draw(st.booleans()):
            patch.setattr(rows, "_BATCH_ROWS", 4)
            patch.setattr(rows, "_BATCH_BYTES", 9000)
        got = open_run(path)["x"][key]
    assert type(got) is type(whole[key])
    np.testing.assert_array_equal(got, whole[key], strict=True)


def test_masks_of_several_axes_and_a_run_that_is_read_through_zarr(written):
    path, whole = written
    stream = open_run(path, strict=False)["x"]
    for key in (whole[..., 0] % 7 == 0, np.s_[1:3, whole[0] % 11 == 0], np.s_[::-2, 3:], ()):
        np.testing.assert_array_equal(stream[key], whole[key], strict=True)


@pytest.mark.parametrize(
    "key", [20, -21, [0, 20], np.s_[0, 6], np.s_[0, 0, 0, 0, 0], 1.5, ([0, 1], [0, 1, 2]), [True]]
)
def test_a_key_that_numpy_refuses(path, key):
    whole = write_ranks(path, 8192)
    for array in (whole, open_run(path)["x"]):
        with pytest.raises(IndexError):
            array[key]


@pytest.mark.parametrize("chunk_bytes", [8192, 1024, 64])
def test_only_the_chunks_that_hold_the_result_are_read_and_each_once(
    path, monkeypatch, chunk_bytes
):
    whole = numbered(12, *ROW)
    write_run(path, [{"x": list(whole.reshape(4, 3, *ROW))}], chunk_bytes)
    chunk_shape = zarr.open_array(path / "x/rank0/data").chunks
    places = [axis // n for axis, n in zip(np.indices(whole.shape), chunk_shape, strict=True)]
    chunk_numbers = np.ravel_multi_index(places, [axis.max() + 1 for axis in places])
    counts = count_decoded_chunks(monkeypatch)
    for key in np.s_[(0, 5, 1, slice(4)), ::5, [7, 5, 7], (..., 23), ([1, 9], [0, 5], 2, [3, 20])]:
        counts.clear()
        np.testing.assert_array_equal(open_run(path)["x"][key], whole[key])
        assert counts == {("x/rank0", number): 1 for number in np.unique(chunk_numbers[key])}


def test_a_slice_of_a_sharded_tensor_reads_only_the_ranks_that_hold_it(path, monkeypatch):
    whole, counts = write_shards(path, 512), count_decoded_chunks(monkeypatch)
    assert open_run(path)["x"][2, 5, 0, :4].tolist() == whole[2, 5, 0, :4].tolist()
    assert [part for part, _ in counts.elements()] == ["x/rank2"]


def test_blocks_at_one_offset_that_differ_are_not_mixed(path):
    ranks = [{"x": [np.full((2, 3), rank, np.float32)]} for rank in range(2)]
    write_run(path, ranks, folded=0, offsets=[(0, 0), (0, 0)])
    with pytest.raises(TapError, match=r"hold several tensors.*select\(rank=\[0\]\)"):
        open_run(path)["x"][0, 1]


def test_a_slice_takes_the_memory_of_its_result_and_keeps_nothing_else_alive(path):
    write_run(path, [{"x": [np.zeros((1 << 17, 16), np.float32)] * 4}], 1 << 15)  # 32 MiB
    stream = open_run(path)["x"]
    stream[0]
    for key in np.s_[(slice(None), 7), [5, 7], ::1000, (slice(None, 1000), [1, 2])]:
        SHARED_CACHE.clear()
        tracemalloc.start()
        try:
            result = stream[key]
            kept, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < result.nbytes + (4 << 20)
        assert kept < result.nbytes + (1 << 20)
