"""Removing streams leaves a sound run, whenever it is stopped."""

import errno
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

from lightning_tap import DataSaver, NotRecordedError, Recorder, open_run
from lightning_tap.cli import main
from lightning_tap.store import LocalStore, syscalls
from tests.format.reader import Reader
from tests.support.checks import assert_same_tree, files_of
from tests.support.handmade import write_run


def remove(path, *patterns, options=("--yes",)):
    return main(["remove", str(path), *(f"--streams={each}" for each in patterns), *options])


def assert_sound(path):
    assert main(["verify", str(path)]) == main(["info", str(path)]) == 0
    Reader(path).check_integrity()


def test_a_stream_goes_from_all_ranks_and_attempts_with_its_companions(released, capsys):
    (released / "nested/notes.txt").write_text("mine")
    streams, before = open_run(released).streams, files_of(released)
    assert remove(released, "train/output/table", "nested", "*/param_grad/table.weight") == 0
    gone = {"train/output/table", "nested", "nested@sizes"}
    gone |= {f"train/param_grad/table.weight{suffix}" for suffix in ("", "@indices", "@values")}
    shown = capsys.readouterr().out
    assert gone <= set(shown.split()) and f"these 6 of {len(streams)} streams" in shown
    assert_sound(released)
    assert set(streams) - set(open_run(released).streams) == gone
    assert gone.isdisjoint([*open_run(released, attempt=0), *Reader(released).streams])
    assert "param_grad" not in zarr.open_group(released / "train", mode="r")

    after = files_of(released)
    assert [file.name for file in (released / "nested").iterdir() if file.name != "zarr.json"] == [
        "notes.txt"
    ]
    assert not (released / "train/output/table").exists()
    changed = {file.parent.name for file in after if after[file] != before.get(file)}
    assert all(name.startswith("attempt") for name in changed)
    with pytest.raises(NotRecordedError, match="nested was removed"):
        open_run(released)["nested"]


def test_states_and_batches_come_without_what_was_removed(path, trained):
    assert remove(path, "*/state_dict/2.*", "*/batch/y", "*/optimizer/0.weight*") == 0
    assert_sound(path)
    run, seen = open_run(path), trained[3]
    kept = {key: value for key, value in seen["state"].items() if key[0] != "2"}
    assert_same_tree(run.state_dict(3), kept)
    assert_same_tree(run.batch(3), {"x": seen["batch"]["x"], "y": None})
    assert Reader(path).read("train/structure/batch", (3, 0, 0))["y"] is None
    with pytest.raises(NotRecordedError, match="needs train/optimizer/0.weight.*was removed"):
        run.optimizer_state_dict(3)
    assert remove(path, "*/batch/*") == 0
    assert not (path / "_tap/train/batch").exists()
    with pytest.raises(NotRecordedError, match="has no batch"):
        open_run(path).batch(3)


def test_a_stream_whose_folder_was_deleted_by_hand_can_be_removed(path, trained):
    shutil.rmtree(path / "train/output/0")
    assert main(["verify", str(path)]) == main(["report", str(path)]) == 1
    assert remove(path, "train/output/0") == 0
    assert_sound(path)
    assert main(["report", str(path)]) == 0


def test_a_tied_weight_is_named_with_its_other_names(released, capsys):
    assert remove(released, "*/tied.weight") == 1
    assert "tied.weight is tied to train/state_dict/table.weight" in capsys.readouterr().err
    assert remove(released, "train/state_dict/table.weight", options=["-y", "--json"]) == 0
    tied = json.loads(capsys.readouterr().out)["tied"]
    assert tied == {"train/state_dict/tied.weight": "train/state_dict/table.weight"}
    with pytest.raises(NotRecordedError, match="state_dict of step 0 was removed"):
        open_run(released).state_dict(0)


@pytest.mark.parametrize(
    ("pattern", "answer", "message"),
    [
        ("nested", "\n", "Nothing was removed"),
        ("nested", "no\n", "Nothing was removed"),
        ("nested", "", "add --yes"),
        ("nestde", "y\n", "the nearest are 'nested'"),
        ("*@values", "y\n", "remove train/param_grad/table.weight, or keep both"),
    ],
)
def test_nothing_changes_without_a_yes_to_something_that_can_go(
    released, monkeypatch, capsys, pattern, answer, message
):
    before = files_of(released)
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    assert remove(released, pattern, options=()) == 1
    assert message in "".join(capsys.readouterr())
    assert files_of(released) == before


def test_a_run_that_is_being_written_is_refused_and_the_name_can_be_used_again(
    path, monkeypatch, capsys
):
    with DataSaver(path) as saver:
        saver.save({"x": torch.zeros(1), "y": torch.zeros(1)})
        saver.flush()
        assert remove(path, "x") == 1
        assert "is being written" in capsys.readouterr().err
        saver.save({"x": torch.ones(1)})
    assert open_run(path)["x"][:].tolist() == [0, 1]
    monkeypatch.setattr(sys, "stdin", io.StringIO("Y\n"))
    assert remove(path, "x", options=()) == 0
    with DataSaver(path, mode="append") as saver:
        saver.save({"x": torch.full((1,), 2)})
    assert_sound(path)
    assert (open_run(path)["x"].steps, open_run(path)["x"][:].tolist()) == ([2], [2])


def test_names_that_differ_by_case_or_are_long_are_copied_and_removed(path):
    names = ["x", "X", "y" * 300]
    with DataSaver(path) as saver:
        saver.save({name: torch.tensor([number]) for number, name in enumerate(names)})
    copy = open_run(path).copy("copy.zarr", names[1:])
    assert {name: copy[name][0] for name in copy} == {"X": 1, names[2]: 2}
    assert remove(path, "X", "y*") == 0
    assert sorted(each.name for each in path.iterdir()) == ["_tap", "x", "zarr.json"]
    for each in (path, "copy.zarr"):
        assert_sound(each)


@pytest.mark.parametrize("pattern", ["*/output/0", "*/output/*", "*"])
@pytest.mark.parametrize(
    "link", ["train", "train/output", "train/output/0", "train/output/0/rank0"]
)
def test_a_run_behind_a_link_is_left_whole(path, trained, capsys, link, pattern):
    shutil.copytree(path, "other.zarr")
    shutil.rmtree(path / link)
    (path / link).symlink_to(Path("other.zarr", link).absolute())
    before = files_of("other.zarr")
    assert remove(path, pattern) == 0
    assert "lie behind a link" in capsys.readouterr().out
    assert files_of("other.zarr") == before
    assert "train/output/0" not in open_run(path)
    assert main(["verify", str(path)]) == 0
    # The link goes with the last stream that needs it, so that no later job writes through it.
    is_needed = any(name.startswith(f"{link}/") for name in open_run(path))
    assert (path / link).is_symlink() == is_needed


def test_a_run_whose_markers_are_another_runs_is_not_changed(path, trained, capsys):
    Path("alias.zarr").mkdir()
    for child in path.iterdir():
        Path("alias.zarr", child.name).symlink_to(child)
    before = files_of(path)
    assert remove("alias.zarr", "*/output/0") == 1
    assert "_tap is a link" in capsys.readouterr().err
    with pytest.raises(ValueError, match="_tap is a link"):
        DataSaver("alias.zarr", mode="overwrite")
    assert files_of(path) == before


def test_outputs_that_are_only_named_like_companions_stand_alone(path):
    class Layer(torch.nn.Module):
        def forward(self, x):
            sizes = torch.tensor([[2], [1]])
            return {"x": x, "mask": x > 0, "sizes": sizes, "values": x + 1}

    model = torch.nn.Sequential(Layer())
    rules = [{"layers": "0"}, {"layers": "0", "tensors": ["mask", "sizes", "values"]}]
    with Recorder(model, path, rules=rules) as recorder, recorder.step():
        model(torch.ones(2, 3))
        recorder.save("array", np.ma.masked_array([1.0, 2.0], [True, False]))
    name = "train/output/0"
    assert open_run(path).copy("copy.zarr", name).streams == [name]
    assert remove(shutil.copytree(path, "masks.zarr"), f"{name}@mask") == 0
    shutil.rmtree(shutil.copytree(path, "damaged.zarr") / Path(name))
    for run in (path, "damaged.zarr"):
        assert remove(run, name, "*/array") == 0
        assert open_run(run).streams == [f"{name}@{key}" for key in ("mask", "sizes", "values")]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_remove_and_overwrite_free_a_full_disk(path, trained, monkeypatch, code):
    """The disk has room for exactly what it holds, so only a deletion lets a write succeed."""

    def used():
        return sum(map(len, files_of(path).values()))

    def write(file, offset, content, *flags, **options):
        if used() + len(content) > capacity:
            raise OSError(code, "No room")
        real_write(file, offset, content, *flags, **options)

    real_write, capacity = syscalls.write, used()
    monkeypatch.setattr(syscalls, "write", write)
    assert remove(path, "*/output/0") == 0
    assert "train/output/0" not in open_run(path) and used() < capacity
    assert_sound(path)
    assert_same_tree(open_run(path).state_dict(3), trained[3]["state"])
    capacity = used()
    with DataSaver(path, mode="overwrite") as saver:
        saver.save({"x": torch.ones(1)})
    assert open_run(path).streams == ["x"]
    assert_sound(path)


def test_a_removed_name_can_be_recorded_again_in_a_copy_of_an_early_attempt(path):
    def append(run):
        with DataSaver(run, mode="append") as saver:
            saver.save({"x": torch.ones(1), "y": torch.ones(1)})

    for _ in range(3):
        append(path)
    assert remove(path, "x") == 0
    open_run(path, attempt=0).copy("copy.zarr")
    append("copy.zarr")
    assert open_run("copy.zarr")["x"].steps == [1]
    assert list(Reader("copy.zarr").streams["x"]) == [(1, 0, 0)]


@pytest.mark.parametrize("is_appended_to", [False, True])
def test_a_kill_at_any_point_leaves_all_of_the_streams_or_none(path, monkeypatch, is_appended_to):
    """The run is copied before each change to it, which is what a kill at that moment leaves."""
    values = np.arange(3, dtype=np.float32).reshape(3, 1, 1, 1)
    write_run(path, [dict.fromkeys(["x1", "x2", "y"], values[rank]) for rank in range(3)])
    killed = []

    def copying_first(change):
        def call(self, *arguments):
            killed.append(Path(shutil.copytree(path, f"killed{len(killed)}.zarr")))
            change(self, *arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("put", "remove"):
            patch.setattr(LocalStore, name, copying_first(getattr(LocalStore, name)))
        assert remove(path, "x*") == 0

    outcomes = set()
    for folder in killed:
        assert main(["verify", str(folder)]) == 0
        run = open_run(folder)
        outcomes.add(tuple(run.streams))
        assert sorted(Reader(folder).streams) == run.streams
        assert all(run[name].read(0).tolist() == [[0], [1], [2]] for name in run)
        if is_appended_to and run.streams == ["y"]:
            with DataSaver(folder, mode="append") as saver:
                saver.save({"x1": torch.ones(1, 1)})
            assert remove(folder, "y") == 0
            assert [part.name for part in folder.glob("[xy]*/rank*")] == ["rank0-attempt1"]
            assert open_run(folder)["x1"][:].tolist() == [[1]]
        else:
            assert remove(folder, "x*") == 0
            assert sorted(each.name for each in folder.iterdir()) == ["_tap", "y", "zarr.json"]
        assert main(["verify", str(folder)]) == 0
    assert len(killed) > 10 and outcomes == {("x1", "x2", "y"), ("y",)}
