"""Names that a file system would mistake for each other, or refuse for their length."""

import pytest
import torch
from torch import nn

from lightning_tap import ConfigError, DataSaver, Recorder, open_run
from lightning_tap.cli import main
from tests.format.reader import Reader
from tests.support.checks import assert_same, assert_same_tree

LONG = "слой" * 40
NAMES = ["q", "Q", "NUL", "Nul", f"{LONG}a", f"{LONG}b", "x" * 5000]


def save(path, names, **settings):
    with DataSaver(path, **settings) as saver:
        saver.save({name: torch.tensor([NAMES.index(name)]) for name in names})


def assert_no_clash(path):
    files = [str(file).lower() for file in path.rglob("*")]
    assert len(set(files)) == len(files)


def test_layers_and_weights_with_such_names_are_recorded(path):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in NAMES})
    x, kinds = torch.ones(1, 2), ["output", "state_dict", "batch"]
    with Recorder(model, path, layers="*", record=kinds, start=1) as recorder:
        for _ in range(2):
            with recorder.step({"x": x, "X": x + 1}):
                outputs = {name: layer(x) for name, layer in model.items()}
    run, other = open_run(path), Reader(path)
    for name, output in outputs.items():
        assert_same(run[f"train/output/{name}"].tensor(1), output)
        assert other.read(f"train/output/{name}", (1, 0, 0)).tolist() == output.tolist()
    assert_same_tree(run.state_dict(1), model.state_dict())
    assert_same_tree(run.batch(1), {"x": x, "X": x + 1})
    assert (path / "train/output/q/rank0").is_dir()
    other.check_integrity()
    assert_no_clash(path)


def test_they_keep_their_folders_through_an_append_a_copy_and_a_removal(path, tmp_path):
    save(path, NAMES)
    folders = set(path.iterdir())
    save(path, NAMES[::-1], mode="append")
    assert set(path.iterdir()) == folders
    open_run(path).copy(tmp_path / "copy.zarr", streams=NAMES[1:])
    assert main(["remove", str(path), "--streams", "Q", "--yes"]) == 0
    assert len(folders - set(path.iterdir())) == 1
    for run, gone in ((open_run(path), "Q"), (open_run(tmp_path / "copy.zarr"), "q")):
        got = {name: run[name][:].tolist() for name in run}
        assert got == {name: [n, n] for n, name in enumerate(NAMES) if name != gone}


def test_a_later_attempt_may_bring_the_second_name(path):
    save(path, ["Q"])
    save(path, ["q"], mode="append")
    assert [open_run(path)[name][:].tolist() for name in "qQ"] == [[0], [1]]
    assert_no_clash(path)


def test_two_streams_with_the_very_same_name_are_still_refused(path):
    with Recorder(nn.Identity(), path) as recorder, recorder.step():
        recorder.save("x", 1)
    with DataSaver(path, mode="append") as saver, pytest.raises(ConfigError, match="has a stream"):
        saver.save({"train/custom/x": 1})
