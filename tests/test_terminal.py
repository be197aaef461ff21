"""Text from a run never reaches a terminal as a control sequence."""

import enum
import gc
import shutil
import traceback

import pytest
import torch
from torch import nn

from lightning_tap import DataSaver, Recorder, TapError, TapWarning, open_run
from lightning_tap.analysis.explain import explain
from lightning_tap.cli import main
from lightning_tap.errors import warn
from lightning_tap.run import reader_of

CONTROLS = "\x1b]0;title\x07\x1b[2J\x9b8m\r\u202e"


def assert_harmless(text):
    assert "title" in text
    assert not set(text) & {"\x1b", "\x07", "\x9b", "\r", "\u202e"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs that differ, and a damaged one, with controls in every text that a user chooses."""
    folder, name = tmp_path_factory.mktemp("controls"), f"layer{CONTROLS}"
    for run, jump in (("a", 1.0), ("b", torch.inf)):
        model = nn.Sequential()
        model.add_module(name, nn.Identity())
        rules = [{"layers": "*"}, {"record": "batch", "window": {"before": 1}}]
        with Recorder(model, folder / run, rules=rules, sample_id="id", quiet=True) as recorder:
            for step in range(12):
                with recorder.step({"id": [name]}):
                    model(torch.ones(1, 2) * (jump if step == 11 else 1))
            recorder.trigger(name)
    shutil.copytree(folder / "a", folder / "damaged")
    for chunk in (folder / "damaged/train/output").glob("*/rank0/*/c.*"):
        chunk.unlink()
    return folder


@pytest.mark.parametrize(
    "words",
    [
        "info {}/a",
        "info {}/damaged",
        "verify {}/damaged",
        "explain {}/b",
        "diff {0}/a {0}/b",
        "copy {}/damaged new",
        "remove {}/a --streams */output/* --json",
    ],
)
def test_no_command_prints_them(runs, capsys, words):
    main(words.format(runs).split())
    assert_harmless("".join(capsys.readouterr()))


def test_a_progress_bar_is_still_drawn(runs, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as in a terminal
    assert main(["verify", str(runs / "a")]) == 0
    assert "\x1b[" in capsys.readouterr().err


def test_nor_do_errors_warnings_and_what_python_shows(runs, path):
    stream = open_run(runs / "a")[f"train/output/layer{CONTROLS}"]
    with pytest.raises(TapError) as error:
        stream.read(99)
    with pytest.warns(TapWarning) as warnings:
        warn(stream.name)
    with DataSaver(path) as saver:
        saver.save({"x": enum.Enum("Kind", [CONTROLS])(1)})
    gc.collect()  # or the reader would find the class, and return its own member
    for text in (
        repr(stream),
        "".join(traceback.format_exception(error.value)),
        str(warnings[0].message),
        str(explain(reader_of(open_run(runs / "b")), 11, "train")),
        repr(open_run(path)["x"].read(0)),
    ):
        assert_harmless(text)
