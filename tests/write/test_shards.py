"""Large records go into few files, unchanged state is stored once, and other readers agree."""

import errno
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import torch
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_tap import DamageError, DataSaver, Recorder, open_run
from lightning_tap.cli import main
from lightning_tap.format.chunks import Grid
from lightning_tap.format.shards import ShardGrid
from tests.format.reader import Reader
from tests.support.checks import assert_same


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def chunk_files(path, name):
    return sorted((path / name).glob("rank0/data/c.*"))


def assert_all_readers_give(path, name, expected):
    data, wide = path / name / "rank0/data", expected.float().numpy()
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(data)}}
    assert np.array_equal(open_run(path)[name][:], wide)
    assert np.array_equal(zarr.open_array(data, mode="r")[:], wide)
    assert np.array_equal(tensorstore.open(spec).result().read().result(), wide)
    assert np.array_equal(xarray.open_zarr(data.parent, consolidated=False)["data"].values, wide)
    assert main(["verify", str(path)]) == 0
    Reader(path).check_integrity()


def save_all(path, records, flush=False, **options):
    with DataSaver(path, **options) as saver:
        for record in records:
            saver.save({"x": record})
            if flush:
                saver.flush()
    return saver


@settings(max_examples=60)
@given(
    row_shape=st.lists(st.integers(1, 24), max_size=3),
    elements=st.integers(1, 40),
    layout=st.sampled_from([ShardGrid.in_order, ShardGrid.by_slab]),
)
def test_chunks_are_found_where_the_specification_puts_them(row_shape, elements, layout):
    grid = Grid.fit(tuple(row_shape), elements)
    shards = layout(grid)
    assert shards.index_bytes <= 4096
    for number in range(0, 3000, 37):
        first = np.unravel_index(grid.span(number)[0], (10**6, *row_shape))
        shard, within = np.divmod(first, shards.shape)
        slot = np.ravel_multi_index(tuple(within // grid.chunk_shape), shards.counts)
        assert shards.locate(number) == (".".join(["c", *map(str, shard)]), slot)


@pytest.mark.parametrize(
    ("shape", "dtype", "host_memory", "files"),
    [
        ((4, 256, 256), torch.float32, "1GiB", 1),
        ((3, 500, 768), torch.bfloat16, "1GiB", 1),
        ((1, 7, 40_001), torch.float8_e4m3fn, "16MiB", 1),
        ((1, 300, 300), torch.float32, "256KiB", 6),  # more chunks in a row than in a shard
    ],
)
def test_large_records_share_files(path, shape, dtype, host_memory, files):
    records = torch.randn(3, *shape).to(dtype)
    saver = save_all(path, records, host_memory=host_memory)
    assert len(chunk_files(path, "x")) == files
    assert saver.stats.bytes_written == sum(file.stat().st_size for file in chunk_files(path, "x"))
    assert zarr.open_group(path / "x/rank0").attrs["requires"] == ["sharding_indexed"]
    assert_all_readers_give(path, "x", records.flatten(0, 1))


def test_an_object_store_keeps_a_file_for_each_chunk_and_gets_the_codec(tmp_path):
    url, x = f"memory://{tmp_path.name}/run.zarr", torch.randn(1024, 1024)
    saver = save_all(url, [x], compression="fast")
    data = zarr.open_array(f"{url}/x/rank0/data", mode="r")
    assert data.shards is None and np.array_equal(data[:], x)
    assert saver.stats.bytes_written < 0.85 * x.nbytes


def test_flushing_small_records_leaves_a_run_of_the_same_size(tmp_path):
    records = torch.randn(40, 16, 1024)
    for flush in (False, True):
        save_all(tmp_path / str(flush), records, flush, compression="fast")
    assert size_of(tmp_path / "True") < 1.01 * size_of(tmp_path / "False")


def test_old_copies_of_an_unfinished_chunk_do_not_pile_up_in_a_shard(path):
    records = [torch.randn(64, 1024), *torch.randn(100, 3, 1024)]  # 256 KiB, and then 12 KiB each
    with DataSaver(path, host_memory="16MiB", compression="fast") as saver:
        runs = []
        for record in records:
            saver.save({"x": record})
            saver.flush()
            runs.append(open_run(path))
    whole = torch.cat(records)
    # Kept, the copies would take 11 MB. They get a few slots of at most a chunk each.
    assert size_of(path) < 0.85 * whole.nbytes + 4 * (256 << 10)
    assert_all_readers_give(path, "x", whole)
    for step, run in enumerate(runs):  # the copy that its marker points at is long gone
        assert_same(run["x"].tensor(step), records[step])


def test_a_live_reader_follows_the_unfinished_chunk(path):
    records, problems = [torch.randn(64, 1024), *torch.randn(60, 3, 1024)], []
    has_ended = threading.Event()

    def read():
        while not has_ended.is_set():
            try:
                stream = open_run(path)["x"]
                assert_same(stream.tensor(stream.steps[-1]), records[stream.steps[-1]])
            except Exception as error:
                problems.append(error)

    with DataSaver(path, host_memory="16MiB") as saver:
        reader = threading.Thread(target=read)
        try:
            for record in records:
                saver.save({"x": record})
                saver.flush()
                if not reader.ident:
                    reader.start()
        finally:
            has_ended.set()
            reader.join()
    assert not problems


def test_frozen_weights_are_stored_once_whatever_changes_them(path):
    model = torch.nn.Sequential(torch.nn.Linear(1100, 500), torch.nn.Linear(500, 20))
    model.requires_grad_(False)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    before = model[0].weight.clone()
    with Recorder(model, path, layers="self", record="state_dict", quiet=True) as recorder:
        for step in range(100):
            if step == 60:
                model[0].weight.data[-1, -1] += 1  # which leaves its version counter as it is
            with recorder.step():
                pass
    assert size_of(path) < 1.5 * weights
    stream = open_run(path)["train/state_dict/0.weight"]
    for step in (0, 59, 60, 99):
        assert_same(stream.tensor(step), before if step < 60 else model[0].weight.data)
    assert main(["verify", str(path)]) == 0


def test_a_state_that_goes_back_and_forth_is_stored_once_for_each_value(path):
    values = torch.randn(2, 64, 64).repeat(10, 1, 1)
    save_all(path, values, row_axes=0)
    (shard,) = chunk_files(path, "x")
    assert shard.stat().st_size < 4096 + 2 * values[0].nbytes
    assert_all_readers_give(path, "x", values)


def test_other_readers_accept_shared_bytes_and_sharing_starts_afresh_in_each_shard(path):
    x = torch.randn(64, 64)
    save_all(path, [x] * 260, row_axes=0)
    first, second = (file.stat().st_size for file in chunk_files(path, "x"))
    assert first == second < 4096 + x.nbytes
    assert_all_readers_give(path, "x", x.expand(260, -1, -1))


@pytest.fixture
def shard(path):
    """Three steps of one chunk each, and a fourth whose chunk is unfinished."""
    save_all(path, torch.randn(200, 1024).split(64), flush=True, host_memory="16MiB")
    (shard,) = chunk_files(path, "x")
    return shard


@pytest.mark.parametrize(("fraction", "step"), [(0.1, 0), (0.5, 1), (0.999, 3)])
def test_damage_in_a_shard_names_its_step(path, shard, fraction, step):
    content = bytearray(shard.read_bytes())
    content[int(fraction * len(content))] ^= 1
    shard.write_bytes(content)
    with pytest.raises(DamageError, match=f"x is damaged at step {step}.*fails its checksum"):
        open_run(path)["x"][:]
    assert open_run(path)["x"].read(2).shape == (64, 1024)
    assert main(["verify", str(path)]) == 1


def test_verify_reports_the_damaged_index_of_a_closed_run_which_still_reads(path, shard, capsys):
    values = open_run(path)["x"][:]
    with shard.open("r+b") as file:
        file.write(b"\xff")
    assert np.array_equal(open_run(path)["x"][:], values)
    assert main(["verify", str(path)]) == 1
    assert "c.0.0 has a damaged index" in capsys.readouterr().err


def test_verify_misses_no_file_of_a_sharded_part(path, shard):
    for file in [file for file in (path / "x").rglob("*") if file.is_file()]:
        content = file.read_bytes()
        for damaged in (content[:-9], b""):
            file.write_bytes(damaged)
            assert main(["verify", str(path)]) == 1, file
        file.write_bytes(content)


@pytest.mark.parametrize("system", ["has direct writes", "refuses them", "lacks them"])
def test_large_chunks_bypass_the_page_cache_or_else_are_dropped_from_it(monkeypatch, path, system):
    flag, real_open, advise = os.O_DIRECT, os.open, os.posix_fadvise
    direct, dropped = [], []

    def watched_open(name, flags, *args):
        if flags & flag:
            direct.append(name)
            if system == "refuses them":
                raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(name, flags & ~flag, *args)  # the test's own folder may refuse them

    monkeypatch.setattr(os, "open", watched_open)
    monkeypatch.setattr(os, "posix_fadvise", lambda *a: dropped.append(advise(*a)))
    if system == "lacks them":
        monkeypatch.delattr(os, "O_DIRECT")
    x = torch.randn(12 * 512, 1024)
    save_all(path, [x])
    assert (len(direct) == 12) == (system == "has direct writes")
    assert (len(dropped) >= 12) == (system != "has direct writes")
    assert_same(open_run(path)["x"].tensor(0), x)


def test_no_file_stays_open_however_many_streams_there_are(path):
    with DataSaver(path, row_axes=0) as saver:
        before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        saver.save({f"x{number}": torch.randn(8192) for number in range(50)})
        saver.flush()
        assert len(os.listdir("/proc/self/fd")) == before  # noqa: PTH208
    assert len(list(path.glob("*/rank0/chunks"))) == 50
