"""Pairing streams into rows, and exporting them."""

import json
import shutil
import tracemalloc
from contextlib import suppress

import pytest
import torch
from tensordict import MemoryMappedTensor, TensorDict
from torch import nn

from lightning_tap import (
    ConfigError,
    DamageError,
    DataSaver,
    Recorder,
    ReplayLoader,
    TapError,
    TapWarning,
    cli,
    open_run,
)
from lightning_tap.format.dtypes import DTYPES
from lightning_tap.replay import export
from lightning_tap.store import open_store
from tests.support.checks import assert_same, assert_same_tree, files_of, run_python

SHAPES = [(4, 6), (4, 6), (4, 9), (0, 3), (3, 0), (2, 1), (4, 30)]


def saved(path, steps, **settings):
    with DataSaver(path, **settings) as saver:
        for step in steps:
            saver.save(step)
    return open_run(path)


def padded_step(samples, time):
    return {
        "x": torch.randn(samples, time, 300).bfloat16(),
        "token": torch.randint(999, (samples, time)),
        "mask": (torch.rand(samples, time) < 0.7).long(),
        "label": torch.randint(9, (samples,), dtype=torch.int16),
        "onehot": torch.rand(samples, 6) < 0.5,
        "rate": torch.rand(()),
    }


def tokens_of(steps):
    """The oracle: a loop over every token."""
    rows = [
        {
            **{key: step[key][sample, position] for key in ("x", "token")},
            **{key: step[key][sample] for key in ("label", "onehot")},
            "rate": step["rate"],
            **{"step": number, "rank": 0, "call": 0, "sample": sample, "position": position},
        }
        for number, step in enumerate(steps)
        for sample, position in step["mask"].nonzero().tolist()
    ]
    return {key: torch.stack([torch.as_tensor(row[key]) for row in rows]) for key in rows[0]}


COLUMNS = {key: key for key in ("x", "token", "label", "onehot", "rate")}
TOKENS = {"row_axes": 2, "where": "mask", "per_sample": "onehot", "coordinates": True}


@pytest.mark.parametrize("row_axes", [0, 1, 2, 3])
def test_padded_text_of_two_attempts_becomes_its_tokens(path, row_axes):
    steps = [padded_step(*shape) for shape in SHAPES * 2]
    settings = {"host_memory": "512KiB", "row_axes": row_axes}
    saved(path, steps[:8], **settings)
    run = saved(path, steps[8:], mode="append", **settings)
    expected = tokens_of(steps)
    assert_same_tree(run.to_memmap("acts", COLUMNS, **TOKENS).to_dict(), expected)
    stock = TensorDict.load_memmap("acts")
    assert stock.batch_size == (len(expected["x"]),)
    assert {type(tensor) for tensor in stock.values()} == {MemoryMappedTensor}
    assert_same_tree(stock.to_dict(), expected)

    streams = {key: run[key] for key in COLUMNS}
    assert_same_tree(torch.cat(list(ReplayLoader(streams, 50, **TOKENS))).to_dict(), expected)
    got = torch.cat(list(ReplayLoader(streams, 50, shuffle=True, memory="192KiB", **TOKENS)))
    order = (got["step"] * 10_000 + got["sample"] * 100 + got["position"]).argsort()
    assert_same_tree(got[order].to_dict(), expected)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_comes_bit_for_bit(path):
    step = {}
    for name in DTYPES:
        top = {"bool": 2, "complex32": 120}.get(name, 256)
        step[name] = torch.randint(top, (40, 32), dtype=torch.uint8).view(getattr(torch, name))
    run = saved(path, [step])
    assert_same_tree(run.to_memmap("acts", {name: name for name in step}).to_dict(), step)
    (batch,) = ReplayLoader({name: run[name] for name in step}, 40)
    assert_same_tree(batch.to_dict(), step)


def test_rows_may_be_samples_or_whole_records(path):
    x = torch.randn(5, 3, 4, 700)
    steps = [{"x": step, "a/b c": step[..., :0], "keep": step[:, 0, 0] > 0} for step in x]
    run = saved(path, steps, row_axes=2, host_memory="256KiB")
    samples = run.to_memmap("samples", {"x.y/z": "x", "none": "a/b c"}, where="keep")
    assert_same(samples["x.y/z"], x[x[:, :, 0, 0] > 0])
    assert samples["none"].shape == (len(samples), 4, 0)
    records = run.to_memmap("records", {"x": run["x"].select(step=[1, 4])}, row_axes=0)
    assert_same(records["x"], x[[1, 4]])


def test_python_numbers_are_repeated_and_text_is_refused(path):
    ids = [[2**60 + 1, 7], [8, 9]]
    run = saved(path, [{"x": torch.ones(2, 2), "id": i, "text": ["a", "b"]} for i in ids])
    got = run.to_memmap("acts", {"x": "x", "id": "id"}, row_axes=2)
    assert_same(got["id"], torch.tensor(ids).flatten().repeat_interleave(2))
    with pytest.raises(ConfigError, match="text holds a str at step 0.*coordinates=True"):
        run.to_memmap("other", {"x": "x", "text": "text"})


def test_records_are_paired_by_step_and_never_by_row(path):
    x = torch.randn(3, 2)
    run = saved(path, [{"x": x[0]}, {"x": x[1], "y": -x[1]}, {"y": -x[2]}])
    with pytest.raises(TapError, match="step 0, rank 0, call 0: x has a record.*y has none"):
        run.to_memmap("acts", {"x": "x", "y": "y"})
    got = run.to_memmap("acts", {key: run[key].select(step=1) for key in "xy"})
    assert_same_tree(got.to_dict(), {"x": x[1], "y": -x[1]})


def test_a_layer_called_twice_is_paired_call_by_call(path):
    model, x = nn.Tanh(), torch.randn(2, 2, 3, requires_grad=True)
    record = ["input", "output", "output_grad", "batch"]
    with Recorder(model, path, layers="self", record=record) as recorder:
        for step in x:
            with recorder.step({"label": step[:, 0]}):
                loss = model(model(step)).sum()
                loss.backward(retain_graph=True)
                loss.backward()
    run = open_run(path)
    got = run.to_memmap("acts", {"in": "train/input/self", "out": "train/output/self"})
    assert len(got) == 8
    assert_same(got["out"], got["in"].tanh())
    with pytest.raises(TapError, match="step 0, rank 0, call 1.*label has none"):
        run.to_memmap("both", {"out": "train/output/self", "label": "train/batch/label"})
    second = run["train/output/self"].select(call=1)
    got = run.to_memmap("second", {"out": second, "label": "train/batch/label"})
    assert_same(got["out"], x.tanh().tanh().flatten(0, 1))
    assert_same(got["label"], x[:, :, 0].flatten())
    with pytest.raises(TapError, match="several records at step 0.*repeat=0"):
        run.to_memmap("grad", {"grad": "train/output_grad/self"})


def test_half_of_a_step_that_an_exception_ended_is_left_out(path):
    model, x = nn.Sequential(nn.Tanh(), nn.ReLU()), torch.randn(2, 3)
    with suppress(ZeroDivisionError), Recorder(model, path, layers=["0", "1"]) as recorder:
        with recorder.step():
            model(x)
        with recorder.step():
            model[0](x)
            raise ZeroDivisionError
    with pytest.warns(TapWarning, match="step 1 was ended by an exception"):
        got = open_run(path).to_memmap("acts", {"a": "train/output/0", "b": "train/output/1"})
    assert_same_tree(got.to_dict(), {"a": x.tanh(), "b": x.tanh().relu()})


@pytest.mark.parametrize(
    ("columns", "given", "message"),
    [
        ({"x": "x", "y": "short"}, {"row_axes": 2}, r"at step 1.*short has the shape \(3, 2\)"),
        ({"x": "x", "y": "vector"}, {"row_axes": 2}, "at step 0.*per_sample"),
        ({"x": "x"}, {}, r"\(2, 4, 5\) at step 0.*\(2, 3, 5\) at step 1.*Raise row_axes"),
        ({"x": "x"}, {"row_axes": 4}, "write row_axes=3"),
        ({"x": "x"}, {"row_axes": -1}, "row_axes=-1"),
        ({"x": "drifts"}, {}, "float32 at step 0.*float16 at step 1"),
        ({"x": "vector"}, {"where": "vector"}, "write row_axes=2"),
        ({"x": "vector"}, {"where": "additive"}, "holds -inf at step 0"),
        ({"x": "vector"}, {"where": "never"}, "no rows to export"),
        ({"x": "vector"}, {"per_sample": "y"}, "per_sample='y' is not a column"),
        ({"step": "vector"}, {"coordinates": True}, "adds a column 'step'"),
        ({"shape": "vector"}, {}, "rename the column"),
        ({"x": "vector", "X": "vector"}, {}, "letter case"),
        ({"x": "vectors"}, {}, "nearest are 'vector'"),
        ({"x": 3}, {}, "is not a stream"),
        (["x"], {}, "a name each"),
        ({}, {}, "a name"),
    ],
)
def test_what_makes_no_table_is_an_error_that_says_where(path, tmp_path, columns, given, message):
    same = {"vector": torch.ones(2, 7), "additive": torch.tensor([0, -torch.inf])}
    steps = [
        {"x": torch.ones(2, 4, 5), "short": torch.ones(2, 4), "drifts": torch.ones(2)},
        {"x": torch.ones(2, 3, 5), "short": torch.ones(3, 2), "drifts": torch.ones(2).half()},
    ]
    run = saved(path, [{**step, **same, "never": torch.zeros(2)} for step in steps])
    with pytest.raises(TapError, match=message):
        run.to_memmap("acts", columns, **given)
    assert not (tmp_path / "acts").exists()


@pytest.fixture
def run(path):
    return saved(path, [{"x": torch.full((64, 4096), float(n))} for n in range(48)])


def test_memory_does_not_grow_with_the_export(monkeypatch, run):
    monkeypatch.setattr(export, "THREADS", 1)
    tracemalloc.start()
    try:
        size = run.to_memmap("acts", {"x": "x"}).bytes()
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


def test_a_folder_in_use_is_left_alone(run, tmp_path):
    run.to_memmap("acts", {"x": run["x"].select(step=0)})
    assert sorted(file.name for file in (tmp_path / "acts").iterdir()) == ["meta.json", "x.memmap"]
    before = files_of(tmp_path)
    for target in ("acts", "acts/meta.json", run.path):
        with pytest.raises(ConfigError, match="not an empty folder"):
            run.to_memmap(target, {"x": "x"})
    with pytest.raises(ConfigError, match="not a URL"):
        run.to_memmap("memory://acts", {"x": "x"})
    assert files_of(tmp_path) == before

    other = open_store("busy/.partial")
    other.make_folder("")
    other.lock("lock")
    other.put("x.memmap", b"theirs")
    with pytest.raises(TapError, match="another process is exporting"):
        run.to_memmap("busy", {"x": "x"})
    assert other.get("x.memmap") == b"theirs"
    other.unlock()


def test_a_failed_export_leaves_nothing(monkeypatch, run, path, tmp_path):
    shard = path / "x/rank0/data/c.0.0"
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    with pytest.raises(DamageError, match="x is damaged at step"):
        run.to_memmap("acts", {"x": "x"})
    assert not (tmp_path / "acts").exists()
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(TapError, match="takes 50.3 MB.*1.0 kB free"):
        run.to_memmap("acts", {"x": "x"})


@pytest.mark.slow
def test_a_killed_export_never_opens_and_can_be_run_again(run, tmp_path):
    code = """
        import itertools, os, signal, pytest
        from lightning_tap import open_run
        from tests.support.storage import before_each_chunk_read
        reads = itertools.count()
        fatal = lambda name: next(reads) == 20 and os.kill(os.getpid(), signal.SIGKILL)
        before_each_chunk_read(pytest.MonkeyPatch(), fatal)
        open_run("run.zarr").to_memmap("acts", {"old": "x"})
    """
    run_python(code, status=-9)
    assert list(tmp_path.glob("acts/*/old.memmap"))
    for folder in ("acts", "acts/.partial"):
        with pytest.raises(FileNotFoundError):
            TensorDict.load_memmap(folder)
    assert_same(run.to_memmap("acts", {"x": "x"})["x"], torch.from_numpy(run["x"][:]))
    assert sorted(file.name for file in (tmp_path / "acts").iterdir()) == ["meta.json", "x.memmap"]


def test_the_command_exports_with_a_progress_bar(monkeypatch, capsys, path):
    steps = [padded_step(*shape) for shape in SHAPES]
    saved(path, steps)
    words = [f"{key}={key}" for key in COLUMNS]
    words += ["--row-axes=2", "--where=mask", "--per-sample=onehot", "--coordinates"]
    assert cli.main(["export", str(path), "acts", *words, "--json"]) == 0
    expected, (out, err) = tokens_of(steps), capsys.readouterr()
    assert_same_tree(TensorDict.load_memmap("acts").to_dict(), expected)
    assert json.loads(out)["columns"]["x"] == {"dtype": "bfloat16", "shape": [*expected["x"].shape]}
    assert err == ""

    monkeypatch.setenv("FORCE_COLOR", "1")  # as in a terminal
    assert cli.main(["export", str(path), "again", *words]) == 0
    out, err = capsys.readouterr()
    assert f"again: {len(expected['x'])} rows" in out
    assert "Exporting" in err and "100%" in err
    assert cli.main(["export", str(path), "third", "x"]) == 1
    assert "a key of its own" in capsys.readouterr().err
