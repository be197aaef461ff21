"""`mode="overwrite"` deletes all that the tap wrote, and nothing else."""

import shutil

import fsspec
import numpy as np
import pytest
import torch
import zarr

from lightning_tap import DataSaver, Recorder, TapError, open_run

LEFT = ["_tap/attempt0-rank0/zarr.json", "_tap/zarr.json", "zarr.json"]


def old_run(path):
    model, rules = torch.nn.Linear(128, 128), [{"layers": "self", "record": "state_dict"}]
    with Recorder(model, path, rules=rules, quiet=True) as recorder, recorder.step():
        recorder.save("score", torch.ones(3))
    with DataSaver(path, mode="append") as saver:
        saver.save({"x": torch.ones(3), "large": torch.ones(512, 512)})


def files_in(path):
    files, root = fsspec.url_to_fs(str(path))
    return sorted(name.removeprefix(f"{root}/") for name in files.find(root))


@pytest.mark.parametrize("place", ["folder", "object store"])
def test_a_users_arrays_groups_and_notes_stay(path, place):
    if place == "object store":
        path = f"memory://{path}"
    old_run(path)
    before = set(files_in(path))
    zarr.create_array(f"{path}/labels", data=np.arange(3))
    zarr.create_array(f"{path}/x/mean", data=np.arange(3))
    zarr.open_group(f"{path}/empty", mode="w")
    zarr.open_group(f"{path}/mine/rank0", mode="w").create_array("data", data=np.arange(3))
    notes = ["train/custom/score/notes.md", "large/rank0-attempt1/data/c.txt", "_tap/todo"]
    for name in notes:
        with fsspec.open(f"{path}/{name}", "w") as file:
            file.write("mine")
    mine = set(files_in(path)) - before
    DataSaver(path, mode="overwrite").close()
    assert files_in(path) == sorted([*LEFT, *mine, "x/zarr.json"])  # which is the mean's group
    assert open_run(path).streams == []


def test_what_a_killed_writer_left_and_what_is_damaged_goes_too(path):
    old_run(path)
    shutil.copytree(path / "x/rank0-attempt1/data", path / "val/output/new/rank3-1/data")
    (path / "x/rank0-attempt1/data/c.0.24.partial").write_text("half")
    (path / "x/zarr.json.0a1b2c3d.partial").write_text("half")
    for file in ("zarr.json", "large/zarr.json", "large/rank0-attempt1/zarr.json"):
        (path / file).write_text("{")
    DataSaver(path, mode="overwrite").close()
    assert files_in(path) == LEFT
    assert sorted(child.name for child in path.iterdir()) == ["_tap", "zarr.json"]


@pytest.mark.parametrize("linked", ["train", "train/custom/score", "x", "x/rank0-attempt1"])
def test_a_link_is_removed_and_not_followed(path, tmp_path, linked):
    old_run(path)
    (path / linked).rename(tmp_path / "moved")
    (path / linked).symlink_to(tmp_path / "moved")
    (path / "my link").symlink_to(tmp_path / "disk")
    before = files_in(tmp_path / "moved")
    DataSaver(path, mode="overwrite").close()
    assert files_in(tmp_path / "moved") == before
    assert sorted(child.name for child in path.iterdir()) == ["_tap", "my link", "zarr.json"]


def test_a_stream_never_replaces_a_users_array(path):
    old_run(path)
    zarr.create_array(path / "labels", data=np.arange(3))
    refusal = pytest.raises(TapError, match="labels is an array that lightning-tap did not write")
    with refusal, DataSaver(path, mode="overwrite") as saver:
        saver.save({"labels": torch.ones(1)})
    assert zarr.open_array(path / "labels")[:].tolist() == [0, 1, 2]
