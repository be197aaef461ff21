"""Replaying straight from Zarr."""

import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
import zarr

from lightning_tap import ConfigError, DamageError, DataSaver, ReplayLoader, open_run
from tests.support.checks import assert_same
from tests.support.storage import before_each_chunk_read


@pytest.fixture
def reads(monkeypatch):
    """How often each chunk's file was read."""
    keys = []
    before_each_chunk_read(monkeypatch, keys.append)
    return lambda stream: Counter(key for key in keys if key.startswith(stream))


def chunk_rows(path):
    return zarr.open(path, mode="r")["x/rank0/data"].chunks[0]


@pytest.mark.parametrize("ranks", [1, 3])
def test_each_chunk_of_the_widest_stream_is_decoded_once(streams, recording, reads, ranks):
    for rank in range(ranks):
        list(ReplayLoader(streams, 64, shuffle=True, memory="256KiB", rank=rank, world_size=ranks))
    chunks = -(-3000 // chunk_rows(recording))
    assert len(reads("x/")) == chunks > 50
    assert reads("x/").total() <= chunks + ranks - 1  # two ranks may share a chunk


def test_a_narrow_stream_is_not_decoded_for_each_wide_chunk(streams, reads):
    list(ReplayLoader(streams, 64, shuffle=True, memory="1MiB", threads=1))
    assert set(reads("id/").values()) == {1}


def test_rows_larger_than_a_chunk_are_decoded_once(path, reads):
    x = torch.randn(30, 7, 1000)
    with DataSaver(path, host_memory="256KiB") as saver:
        for numbers in torch.arange(30).split(4):
            saver.save({"x": x[numbers], "id": numbers})
    run = open_run(path)
    assert chunk_rows(path) == 1
    got = torch.cat(list(ReplayLoader({"x": run["x"], "id": run["id"]}, 4, shuffle=True)))
    assert_same(got["x"], x[got["id"]])
    assert sorted(got["id"].tolist()) == list(range(30))
    assert len(reads("x/")) > 30
    assert set(reads("x/").values()) == {1}


def test_a_batch_mixes_as_many_chunks_as_the_memory_holds(streams, recording):
    size = chunk_rows(recording)

    def mixing(batches):
        return np.mean([len(set((ids // size).tolist())) for ids in batches])

    def ours(memory):
        loader = ReplayLoader({k: streams[k] for k in ("x", "id")}, 50, shuffle=True, memory=memory)
        return mixing(batch["id"] for batch in loader)

    def ideal(rows):
        """A true permutation of as many rows as the memory could hold, and nothing else."""
        return mixing(ids for _ in range(20) for ids in torch.randperm(rows)[:500].split(50))

    assert ours("8MiB") == pytest.approx(ideal(3000), rel=0.05)
    assert ours("512KiB") > 0.8 * ideal((512 << 10) // 264)
    assert ours("512KiB") > ours("256KiB") > 0.7 * ideal((256 << 10) // 264)


def peak_of(loader, at_least):
    """Return the most that an epoch allocates, which must deliver so many bytes."""
    tracemalloc.start()  # it sees NumPy's arrays and the files, but not the batches
    try:
        assert sum(batch.bytes() for batch in loader) > at_least
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shuffle", [False, True])
def test_what_is_allocated_stays_under_the_cap(path, shuffle):
    with DataSaver(path, host_memory="4MiB") as saver:
        for _ in range(24):
            saver.save({"x": torch.randn(8, 128, 256).bfloat16(), "mask": torch.rand(8, 128) < 0.9})
    run, cap = open_run(path), 4 << 20
    given = {"row_axes": 2, "where": "mask", "shuffle": shuffle, "memory": cap, "threads": 8}
    loader = ReplayLoader({"x": run["x"]}, 256, **given)
    assert peak_of(loader, at_least=2 * cap) + 4 * 256 * 512 <= cap


@pytest.mark.parametrize(
    ("shuffle", "batch_size", "cap"),
    [(True, 1000, 2 << 20), (True, 20_000, 2 << 20), (False, 1000, 1 << 20)],
)
def test_the_cap_holds_where_a_row_is_smaller_than_its_numbers(path, shuffle, batch_size, cap):
    with DataSaver(path, host_memory="256KiB") as saver:
        for _ in range(200):
            saver.save({"x": torch.randn(1500, 4)})
    loader = ReplayLoader({"x": open_run(path)["x"]}, batch_size, shuffle=shuffle, memory=cap)
    assert peak_of(loader, at_least=2 * cap) + min(4 * batch_size * 16, cap // 4) <= cap


def test_too_little_memory_says_how_much_is_enough(path):
    with DataSaver(path) as saver:
        saver.save({"x": torch.randn(1000, 1000)})
    streams = {"x": open_run(path)["x"]}
    with pytest.raises(ConfigError, match=r"memory=1048576.*at least '\d+MiB'") as error:
        ReplayLoader(streams, 500, shuffle=True, memory="1MiB")
    enough = str(error.value).split("'")[1]
    assert len(list(ReplayLoader(streams, 500, shuffle=True, memory=enough))) == 2


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("damage", ["missing", "fails its checksum"])
def test_a_read_error_surfaces_in_the_loop(recording, rows, path, shuffle, damage):
    shutil.copytree(recording, path)
    chunk = path / "x/rank0/data/c.40.0"
    chunk.unlink() if damage == "missing" else chunk.write_bytes(chunk.read_bytes()[::-1])
    run = open_run(path)
    loader = ReplayLoader({"x": run["x"], "id": run["id"]}, 50, shuffle=shuffle, memory="128KiB")
    with pytest.raises(DamageError, match=f"x is damaged at step.*{damage}"):
        for batch in loader:
            assert_same(batch["x"], rows["x"][batch["id"]])


def test_a_loader_keeps_its_rows_while_the_run_grows(path):
    with DataSaver(path) as saver:
        saver.save({"x": torch.arange(5)})
        saver.flush()
        run = open_run(path)
        loader = ReplayLoader({"x": run["x"]}, 100)
        saver.save({"x": torch.arange(5, 9)})
    run.refresh()
    assert [batch["x"].tolist() for batch in loader] == [[0, 1, 2, 3, 4]]
