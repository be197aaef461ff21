"""What goes into a DataSaver comes out of the run."""

import math
import os
import time
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from lightning_tap import ConfigError, DataSaver, TapError, open_run
from lightning_tap.format.dtypes import DTYPES
from lightning_tap.write.budget import Buffer
from lightning_tap.write.encoder import ChunkEncoder
from lightning_tap.write.workers import Workers
from tests.support.checks import ROOT, assert_same, run_python
from tests.support.storage import before_each_write, eventually, slow_down


def save_all(path, tensors, **options):
    with DataSaver(path, **options) as saver:
        for tensor in tensors:
            saver.save({"x": tensor})
    return open_run(path)["x"]


def parts_of(path, stream="x"):
    return dict(zarr.open_group(path, mode="r")[stream].groups())


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_bit_pattern_of_every_dtype_comes_back(path, name):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.uint8)
    tensor = (patterns % 2 if name == "bool" else patterns).view(getattr(torch, name))
    stream = save_all(path, [tensor, tensor[:0], tensor[::3]])
    assert_same(stream.tensor(0), tensor)
    assert_same(stream.tensor(1), tensor[:0])
    assert_same(stream.tensor(2), tensor[::3])
    wide = torch.from_numpy(parts_of(path)["rank0"]["data"][: len(tensor)])
    torch.testing.assert_close(wide, tensor.to(wide.dtype), rtol=0, atol=0, equal_nan=True)


VIEWS = {
    "contiguous": lambda x: x,
    "reversed axes": lambda x: x.permute(tuple(reversed(range(x.ndim)))),
    "strided": lambda x: x[..., ::2] if x.ndim else x,
    "expanded": lambda x: x.expand(3, *x.shape),
    "negated lazily": lambda x: torch.complex(x.float(), x.float()).conj().imag,
    "conjugated lazily": lambda x: torch.complex(x.float(), x.float()).conj(),
}


@settings(max_examples=120)
@given(
    records=st.lists(
        st.tuples(
            st.lists(st.sampled_from([0, 1, 2, 5, 33]), max_size=3),
            st.sampled_from([torch.float32, torch.bfloat16, torch.int8]),
            st.sampled_from(list(VIEWS)),
            st.booleans(),
        ),
        min_size=1,
        max_size=6,
    ),
    row_axes=st.integers(0, 3),
    compression=st.sampled_from(["auto", "fast", "small", "none"]),
)
def test_any_shapes_come_back_from_both_readers(tmp_path_factory, records, row_axes, compression):
    path, tensors = tmp_path_factory.mktemp("run"), []
    with DataSaver(path, host_memory="256KiB", row_axes=row_axes, compression=compression) as saver:
        for shape, dtype, view, flush in records:
            tensors.append(VIEWS[view]((torch.randn(shape) * 50).to(dtype)))
            saver.save({"x": tensors[-1]})
            if flush:
                saver.flush()
    stream, by_stock_zarr = open_run(path)["x"], {}
    for part in parts_of(path).values():
        for row in part["index"][:]:
            record = dict(zip(part["index"].attrs["columns"], row, strict=True))
            dims = [value for column, value in record.items() if column.startswith("dim")]
            rows = part["data"][record["start"] : record["stop"]]
            by_stock_zarr[record["step"]] = torch.from_numpy(rows.reshape((*dims, *rows.shape[1:])))
    for step, tensor in enumerate(tensors):
        assert_same(stream.tensor(step), tensor)
        assert_same(by_stock_zarr[step].to(tensor.dtype), tensor)


def test_a_tensor_may_change_as_soon_as_save_returns(monkeypatch, path):
    slow_down(monkeypatch, 0.01)
    x = torch.zeros(100, 1000, requires_grad=True)
    with DataSaver(path, host_memory="4MiB") as saver, torch.no_grad():
        for _ in range(5):
            saver.save({"x": x})
            x += 1
    assert np.array_equal(open_run(path)["x"][:], np.arange(5).repeat(100_000).reshape(500, 1000))


def test_padded_text_settles_on_tokens_by_width(path):
    tensors = [torch.randn(4, length, 8) for length in (5, 5, 7, 3, 5, 9)]
    stream = save_all(path, tensors)
    shapes = {name: part["data"].shape for name, part in parts_of(path).items()}
    assert shapes == {"rank0": (8, 5, 8), "rank0-1": (4 * (7 + 3 + 5 + 9), 8)}
    assert np.array_equal(stream[:], torch.cat([tensor.flatten(0, 1) for tensor in tensors]))
    assert stream.index["dim1"].tolist() == [-1, -1, 7, 3, 5, 9]


def test_tensordicts_and_nested_keys(path):
    inner = {"label": torch.arange(3), "source": "wiki"}
    data = TensorDict({"hidden": torch.randn(3, 4), "meta": inner}, batch_size=[3])
    with DataSaver(path) as saver:
        saver.save(data)
        saver.save({"meta": {"label": np.arange(2)[::-1]}, ("a", "b"): [torch.ones(1)]})
    run = open_run(path)
    assert run.streams == ["a.b.0", "hidden", "meta.label", "meta.source"]
    assert_same(run["hidden"].tensor(0), data["hidden"])
    assert run["meta.label"][:].tolist() == [0, 1, 2, 1, 0]
    assert run["meta.source"].read(0) == "wiki"


def test_values_that_are_no_tensors_keep_their_types(path):
    value = [(1, 2), {3: "a", "$tuple": -math.inf}, Counter([4, 4]), {5}, b"\xff", 1j, None, 2**70]
    stream = save_all(path, [value, "text", math.nan])
    assert stream.read(0) == value
    assert [type(item) for item in stream.read(0)] == [type(item) for item in value]
    assert stream.read(1) == "text"
    assert math.isnan(stream.read(2))


def test_step_moves_the_counter_on_and_never_back(path):
    with DataSaver(path) as saver:
        for step in (None, 10, None):
            saver.save({"x": torch.ones(1)}, step=step)
        with pytest.raises(ConfigError, match=r"step=11.*from 12 up"):
            saver.save({"x": torch.ones(1)}, step=11)
    with DataSaver(path, mode="append") as saver:
        saver.save({"x": torch.ones(1)})
    index = open_run(path)["x"].index
    assert index[["step", "attempt"]].tolist() == [(0, 0), (10, 0), (11, 0), (12, 1)]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"y": object()}, "'y': a object can't be stored"),
        ({"y": torch.ones(2, device="meta")}, "meta device"),
        ({"y": torch.ones(2, dtype=torch.uint8).view(torch.bits8)}, "no type that holds"),
        ({"a.b": 1, "a": {"b": 2}}, "two keys both give the stream 'a.b'"),
        ({"": torch.ones(1)}, "can't be empty"),
    ],
)
def test_bad_input_is_refused_whole_and_saving_goes_on(path, bad, message):
    with DataSaver(path) as saver:
        saver.save({"x": torch.tensor([0])})
        with pytest.raises(ConfigError, match=message):
            saver.save({"x": torch.tensor([99]), **bad})
        saver.save({"x": torch.tensor([1])})
    run = open_run(path)
    assert (run.streams, run["x"].steps, run["x"][:].tolist()) == (["x"], [0, 1], [0, 1])


def test_misuse_says_what_to_do(path):
    with DataSaver(path) as saver, pytest.raises(ConfigError, match="write saver.save"):
        saver.save(torch.ones(1))
    saver.close()
    with pytest.raises(TapError, match="closed: make another, with mode='append'"):
        saver.save({"x": 1})


def test_training_waits_for_slow_storage_within_the_cap(monkeypatch, path):
    slow_down(monkeypatch, 0.005)
    x = torch.randn(40, 64, 1024)
    with DataSaver(path, host_memory="2MiB") as saver:
        for step in x:
            saver.save({"x": step})
    stats = saver.stats
    assert stats.wait_seconds > 0
    assert 0 < stats.peak_host_bytes <= 2 << 20
    assert stats.bytes_recorded == x.nbytes
    assert stats.bytes_written == sum(file.stat().st_size for file in path.glob("x/*/data/c.*"))
    assert np.array_equal(open_run(path)["x"][:], x.flatten(0, 1))


def test_a_full_backlog_reuses_its_buffers_though_they_differ_in_size(monkeypatch, path):
    """The pages of a new buffer cost the training thread more than the copy into them."""
    slow_down(monkeypatch, 0.002)
    made, make = [], Buffer.__init__
    monkeypatch.setattr(Buffer, "__init__", lambda *given: made.append(given[2]) or make(*given))
    step = {f"wide{n}": torch.randn(64, 1024) for n in range(3)}
    step |= {f"narrow{n}": torch.randn(24, 1024) for n in range(3)}
    with DataSaver(path, host_memory="32MiB", workers=1) as saver:
        for _ in range(200):
            saver.save(step)
    assert len(set(made)) > 1 and saver.stats.wait_seconds > 0
    assert sum(made) < 1.5 * saver.stats.peak_host_bytes
    for name, tensor in step.items():
        assert np.array_equal(open_run(path)[name][:], tensor.repeat(200, 1))


@pytest.mark.parametrize("limit", ["cores", "storage"])
def test_auto_leaves_dense_chunks_as_they_are_when_the_cores_are_behind(
    monkeypatch, tmp_path, limit
):
    if limit == "storage":
        slow_down(monkeypatch, 0.02)
    else:
        encode = ChunkEncoder.encode
        monkeypatch.setattr(ChunkEncoder, "encode", lambda *a: time.sleep(0.01) or encode(*a))
    step = {"noise": torch.randn(64, 1024), "sparse": torch.randn(64, 1024) * torch.eye(64, 1024)}
    sizes = {}
    for compression in ("auto", "fast"):
        with DataSaver(
            tmp_path / compression, host_memory="8MiB", compression=compression
        ) as saver:
            for _ in range(40):
                saver.save(step)
        for name, tensor in step.items():
            chunks = (tmp_path / compression).glob(f"{name}/rank0/data/c.*")
            sizes[compression, name] = sum(file.stat().st_size for file in chunks)
            assert np.array_equal(
                parts_of(tmp_path / compression, name)["rank0"]["data"][-64:], tensor
            )
    assert sizes["auto", "sparse"] == sizes["fast", "sparse"]
    assert (sizes["auto", "noise"] > 1.06 * sizes["fast", "noise"]) == (limit == "cores")


def test_a_long_index_spans_chunks_and_forces_early_commits(path):
    with DataSaver(path, host_memory="64KiB", commit_seconds=1000) as saver:
        for step in range(5000):
            saver.save({"x": torch.tensor(step)})
        assert len(open_run(path)["x"].steps) > 4000  # or the rows would outgrow their share
    assert open_run(path)["x"][:].tolist() == list(range(5000))
    assert parts_of(path)["rank0"]["index"][:, 0].tolist() == list(range(5000))


def test_streams_that_come_one_by_one_all_fit_the_budget(path):
    with DataSaver(path, host_memory="8MiB") as saver:
        for number in range(300):
            saver.save({f"x{number}": torch.full((3, 500), number)})
    assert saver.stats.peak_host_bytes <= 8 << 20
    run = open_run(path)
    assert [run[name].read(step)[2, 499] for step, name in enumerate(run.streams)] == [*range(300)]


def test_a_long_backlog_shows_a_progress_bar(monkeypatch, path, capsys):
    slow_down(monkeypatch, 0.3)
    save_all(path, torch.randn(12, 512, 1024), workers=1)
    assert "Writing the backlog" in capsys.readouterr().err


@pytest.mark.slow
def test_two_gigabytes_go_through_64_mib():
    table = run_python((ROOT / "benchmarks/memory.py").read_text(), "mixed")
    assert "2.01 GB" in table and "yes" in table


def test_the_index_of_many_small_records_is_compact_while_it_waits_for_its_commit(
    monkeypatch, path
):
    markers = []
    before_each_write(monkeypatch, lambda key: markers.append(key) if "attempt" in key else None)
    with DataSaver(path, host_memory="16MiB") as saver:  # whose share holds 3,000 plain rows
        for step in range(5000):
            saver.save({"x": torch.full((1 + step % 3,), step), "y": torch.tensor(-step)})
    assert len(markers) == 2  # at the start and at the end
    run = open_run(path)
    assert run["x"].index["dim0"].tolist() == [1 + step % 3 for step in range(5000)]
    assert (run["x"].read(4999).tolist(), run["y"].read(77)) == ([4999] * 2, -77)


def test_a_file_is_whole_when_the_system_takes_it_in_parts(monkeypatch, path):
    write = os.write
    monkeypatch.setattr(os, "writev", lambda file, pieces: write(file, pieces[0][:5]))
    monkeypatch.setattr(os, "write", lambda file, rest: write(file, rest[:1000]))
    x = torch.randn(50, 100)
    with DataSaver(path) as saver:
        saver.save({"x": x})
    assert_same(open_run(path)["x"].tensor(0), x)


@pytest.mark.parametrize(("workers", "most"), [(None, 2), (1, 1)])
def test_one_more_core_encodes_while_training_waits(monkeypatch, path, workers, most):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    encoding, busy, counts = Workers.encoding, [], set()

    @contextmanager
    def counted(self):
        with encoding(self):
            busy.append(True)
            counts.add(len(busy))
            time.sleep(0.01)
            yield
            busy.pop()

    monkeypatch.setattr(Workers, "encoding", counted)
    with DataSaver(path, workers=workers) as saver:
        for _ in range(20):  # more than a slab
            saver.save({"x": torch.zeros(512, 1024)})
        eventually(lambda: not saver.stats.backlog_bytes)
        assert counts == {1}
        for _ in range(20):  # more than a slab
            saver.save({"x": torch.zeros(512, 1024)})
    assert max(counts) == most
