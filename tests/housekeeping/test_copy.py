"""A copy is a sound run that holds exactly what was chosen, and never half of it."""

import json
import os
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

from lightning_tap import (
    ConfigError,
    DamageError,
    DataSaver,
    NotRecordedError,
    TapError,
    open_run,
)
from lightning_tap.cli import main
from lightning_tap.housekeeping import copy as copying
from lightning_tap.run import reader_of
from tests.fixtures import make_format1 as made
from tests.format.reader import Reader
from tests.support.checks import assert_same, assert_same_tree, files_of, run_python
from tests.support.handmade import write_run


def contents(path, attempt=None, steps=None):
    """Every record with its index row, as the reader that follows the specification sees them."""
    reader, found = Reader(path, attempt), {}
    for name, records in list(reader.streams.items()):
        for key, ranks in records.items():
            for rank, record in ranks.items() if steps is None or key[0] in steps else ():
                value = reader.read(name, key, rank)
                if isinstance(value, np.ndarray):  # as bytes, so that a NaN's payload counts
                    value = value.dtype.name, value.shape, value.tobytes()
                row = {k: v for k, v in record.row.items() if k not in ("start", "stop")}
                found[name, *key, rank] = value, row, record.part.attrs["torch_dtype"]
    return found


def assert_sound(path):
    assert main(["verify", str(path)]) == 0
    Reader(path).check_integrity()
    assert not list(Path(path).rglob("*.partial"))


@pytest.mark.slow
def test_a_whole_copy_of_a_released_run_is_made_without_torch(released):
    code = """
        import sys
        from lightning_tap.cli import main
        sys.modules["torch"] = sys.modules["lightning"] = None
        assert main(["copy", sys.argv[1], "copy.zarr"]) == 0
        assert main(["copy", "copy.zarr", "pruned.zarr"]) == 0
        assert main(["remove", "pruned.zarr", "--streams", "*8", "--yes"]) == 0
    """
    before = files_of(released)
    run_python(code, released, fresh=True)
    assert files_of(released) == before
    assert_sound("copy.zarr")
    np.testing.assert_equal(contents("copy.zarr"), contents(released))
    superseded = [
        open_run(path, attempt=0)["train/output/table"] for path in ("copy.zarr", released)
    ]
    assert np.array_equal(*(stream.read(2) for stream in superseded))
    run, copy = open_run(released), open_run("copy.zarr")
    assert (copy.triggers, copy.partial_steps) == (run.triggers, run.partial_steps)
    assert copy.attempts == [*run.attempts[:5], {**run.attempts[5], "states": ["closed"]}]
    assert set(copy.streams) - set(open_run("pruned.zarr").streams) == {"float8"}
    # The step that a kill ended is on disk in the source alone.
    assert zarr.open_array("copy.zarr/test/custom/number/rank0-attempt5/data")[:].tolist() == [0]


def test_some_steps_with_their_triggers_and_partial_steps(released):
    steps = [1, 3, 7, 8]
    copy = open_run(released).copy("copy.zarr", steps=steps)
    assert_sound("copy.zarr")
    np.testing.assert_equal(contents("copy.zarr"), contents(released, steps=steps))
    assert [(t["step"], t["first_step"], t["last_step"]) for t in copy.triggers] == [(7, 7, 8)]
    assert copy.partial_steps == {"train": [3]}
    assert open_run(released).copy("other.zarr", steps=2).partial_steps == {}
    assert_same_tree(copy.batch(7), {"ids": made.ids_of(3, 0)})


@pytest.mark.parametrize(
    ("pattern", "suffixes"),
    [("nested", ["@sizes"]), ("train/param_grad/table.weight", ["@indices", "@values"])],
)
def test_a_stream_brings_its_companions(released, pattern, suffixes):
    copy = open_run(released).copy("copy.zarr", streams=pattern)
    assert copy.streams == [pattern + suffix for suffix in ["", *suffixes]]
    assert contents("copy.zarr").items() <= contents(released).items()


def test_a_tensor_inside_a_list_is_a_companion_but_a_reduction_is_none(released, path, trained):
    name = "train/optimizer/@param_groups"
    copy = open_run(path).copy("copy.zarr", streams=name)
    assert copy.streams == [name, f"{name}.0.lr"]
    assert_same(copy[name].tensor(0)[0]["lr"], torch.tensor(0.01))
    name = "train/output/table"
    assert open_run(released).copy("other.zarr", streams=name).streams == [name]


def test_a_tied_weight_is_copied_by_either_name(released):
    copy = open_run(released).copy("copy.zarr", streams="*/tied.weight")
    assert_same_tree(copy.state_dict(0), {"table.weight": made.WHOLE, "tied.weight": made.WHOLE})


def test_states_batches_and_epochs_survive_as_far_as_their_streams_do(path, trained):
    streams = ["train/output/0", "train/state_dict/[01].*", "train/batch/x"]
    copy = open_run(path).copy("copy.zarr", streams, range(3, 10**18))
    assert_sound("copy.zarr")
    assert copy["train/output/0"].index[["step", "epoch"]].tolist() == [(3, 0), (4, 1), (5, 1)]
    for step, seen in list(enumerate(trained))[3:]:
        assert_same(copy["train/output/0"].tensor(step), seen["0"].bfloat16())
        assert_same_tree(copy.batch(step), {"x": seen["batch"]["x"], "y": None})
        kept = {key: value for key, value in seen["state"].items() if key[0] != "2"}
        assert_same_tree(copy.state_dict(step), kept)
    with pytest.raises(NotRecordedError, match="no optimizer"):
        copy.optimizer_state_dict(4)
    # The frozen weight is still stored once.
    assert reader_of(copy).parts("train/state_dict/1.weight")[0].entry.stored_bytes < 256 * 64 * 4

    whole = open_run(path).copy("whole.zarr")
    assert_same_tree(whole.optimizer_state_dict(4), open_run(path).optimizer_state_dict(4))
    again = copy.copy("again.zarr", steps=4)
    assert_same_tree(again.state_dict(4), copy.state_dict(4))


def test_a_snapshot_of_a_live_run_ends_with_a_whole_step_and_can_be_added_to(path):
    values = torch.randn(40, 1, 300)
    with DataSaver(path) as saver:
        for step, value in enumerate(values):
            saver.save({"x": value, "y": value[0, 0]})
            if step in (9, 29):  # the second commit replaces the chunk that the snapshot reads
                saver.flush()
            if step == 9:
                run = open_run(path)
        copy = run.copy("copy.zarr")
    assert_sound("copy.zarr")
    assert copy.attempts[0]["states"] == ["closed"]
    with DataSaver("copy.zarr", mode="append") as saver:
        saver.save({"x": values[10]})
    assert np.array_equal(open_run("copy.zarr")["x"][:], values[:11, 0])


def test_steps_that_only_some_ranks_have_are_copied_only_on_request(path):
    values = np.arange(6, dtype=np.float32).reshape(3, 1, 2)
    write_run(path, [{"x": values}, {"x": values[:2]}], state="open")
    copy = open_run(path).copy("copy.zarr")
    assert (copy["x"].steps, copy.incomplete_steps) == ([0, 1], {})
    copy = open_run(path, incomplete=True).copy("all.zarr")
    assert (copy["x"].steps, copy.incomplete_steps) == ([0, 1, 2], {"": [2]})
    assert open_run("all.zarr")["x"].steps == [0, 1]


def test_to_and_from_a_url(path, trained, monkeypatch):
    monkeypatch.setattr(copying, "_PARTS_PER_COMMIT", 3)
    url = f"memory://{os.urandom(4).hex()}/run.zarr"
    open_run(path).copy(url).copy("back.zarr")
    assert main(["verify", url]) == 0
    assert_same_tree(open_run("back.zarr").state_dict(5), trained[5]["state"])
    assert open_run("back.zarr").streams == open_run(path).streams
    assert main(["remove", url, "--streams", "*/output/*", "-y"]) == main(["verify", url]) == 0
    assert "train/output/0" not in open_run(url)


def test_memory_does_not_grow_with_the_copy_and_a_bar_shows(path, monkeypatch, capsys):
    write_run(path, [{"x": [np.ones((1 << 12, 1 << 12), np.float32)] * 2}])  # 64 MiB each
    monkeypatch.setenv("FORCE_COLOR", "1")  # as in a terminal
    tracemalloc.start()
    try:
        copy = open_run(path).copy("copy.zarr")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 48 << 20
    assert copy["x"][::999, -1].tolist() == [1] * 9
    bar = capsys.readouterr().err
    assert "Copying" in bar and "134.2/134.2 MB" in bar


def test_a_copy_that_fails_leaves_nothing(path, trained):
    for chunk in (path / "train/state_dict/2.bias/rank0/data").glob("c.*"):
        chunk.unlink()
    with pytest.raises(DamageError, match="2.bias is damaged"):
        open_run(path).copy("copy.zarr")
    assert not Path("copy.zarr").exists()
    assert open_run(path).copy("copy.zarr", "*/output/*").streams == [
        "train/output/0",
        "train/output/2",
    ]


@pytest.mark.slow
def test_a_copy_that_is_killed_at_any_point_does_not_open_and_can_be_repeated(path):
    write_run(path, [{"x": np.full((3, 1, 2), rank, np.float32)} for rank in range(2)])
    code = """
        import itertools, os, signal, sys
        import pytest
        from lightning_tap import open_run
        import lightning_tap.housekeeping.copy
        from tests.support.storage import before_each_write

        for last in itertools.count():
            if not os.fork():
                calls = itertools.count()

                def fatal(key):
                    if next(calls) == last:
                        os.kill(os.getpid(), signal.SIGKILL)

                before_each_write(pytest.MonkeyPatch(), fatal)
                open_run(sys.argv[1]).copy(f"killed{last}.zarr")
                os._exit(0)
            if not (status := os.wait()[1]):
                break
            print(status)
    """
    statuses = run_python(code, path).split()
    assert len(statuses) > 10 and set(statuses) == {str(int(signal.SIGKILL))}
    for number in range(len(statuses)):
        with pytest.raises(TapError, match="copy that was interrupted" if number else "no run"):
            open_run(f"killed{number}.zarr")
        copy = open_run(path).copy(f"killed{number}.zarr", steps=[1])
        assert copy["x"][:].tolist() == [[0, 0], [1, 1]]
        assert main(["verify", copy.path]) == 0


def test_what_cannot_be_copied_is_refused_before_anything_is_written(path, trained):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("keep")
    Path("link").symlink_to(path)
    run, before = open_run(path), files_of(".")
    for arguments, error, message in [
        (["new", "train/outpt/*"], NotRecordedError, "nearest are 'train/output/"),
        (["new", []], ConfigError, "a name or a glob"),
        (["new", None, range(6, 9)], NotRecordedError, r"no records at steps=range\(6, 9\)"),
        (["new", None, "20:30"], ConfigError, r"as in range\(20, 30\)"),
        (["notes"], ConfigError, "is not empty"),
        (["notes/mine.txt"], ConfigError, "is a file"),
        ([path], ConfigError, "is in the run"),
        (["link/inner.zarr"], ConfigError, "is in the run"),
    ]:
        with pytest.raises(error, match=message):
            run.copy(*arguments)
    assert files_of(".") == before and not Path("new").exists()


@pytest.mark.parametrize(
    ("text", "steps"),
    [("2:4", [2, 3]), ("4", [4]), ("4:", [4, 5]), (":2", [0, 1]), ("::3", [0, 3])],
)
def test_the_command(path, trained, capsys, text, steps):
    options = ["--streams", "*/output/0", "--streams", "*/y", "--steps", text, "--json"]
    assert main(["copy", str(path), "copy.zarr", *options]) == 0
    assert json.loads(capsys.readouterr().out)["streams"] == ["train/batch/y", "train/output/0"]
    assert open_run("copy.zarr")["train/batch/y"][:].tolist() == steps


@pytest.mark.parametrize("text", ["20-30", "1:2:3:4", "::0", "3:-1", ""])
def test_the_command_refuses_what_is_no_range(capsys, text):
    with pytest.raises(SystemExit):
        main(["copy", "a", "b", "--steps", text])
    assert "write 20:30" in capsys.readouterr().err


def test_info_lists_the_streams_that_match(path, trained, capsys):
    shutil.rmtree(path / "train/batch/x")
    assert main(["info", str(path), "--streams", "train/output/*"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"2 of {len(open_run(path).streams)} streams" in lines[0]
    assert [line.split()[0] for line in lines[4:]] == ["train/output/0", "train/output/2"]
    assert main(["info", str(path), "--streams", "train/outputs/*"]) == 1
    assert "the nearest are 'train/output/" in capsys.readouterr().err
