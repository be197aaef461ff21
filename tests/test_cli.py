"""The demo, `info`, and what all commands have in common."""

import json
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from lightning_tap import DataSaver, demo, open_run
from lightning_tap.cli import commands, main
from lightning_tap.cli.arguments import parser
from lightning_tap.viewer.server import Viewer
from tests.support.checks import ROOT, start_python


@pytest.mark.slow
def test_the_demo_learns_and_can_be_run_twice_and_its_hints_run_as_typed(capsys, monkeypatch):
    code = "import runpy; runpy.run_module('lightning_tap', run_name='__main__')"
    for _ in range(2):
        with start_python(code, "demo") as process:
            out, err = process.communicate()
        assert process.returncode == 0 and "warning" not in err.lower(), err
        assert "Epoch" not in out + err
        assert "state_dict, param_grad of the whole model" in err
        run = open_run("demo.zarr")
        losses = run["train/loss/loss"][:]
        assert len(losses) == 101
        assert losses[-1] < losses[0] / 2
        assert f"{losses[-1]:.3f}" in out
        assert f"{len(run.streams)} streams" in out
        report = Path("demo-report.html").absolute()
        assert f"{report.as_uri()}\n" in out
        for name in ("loss", "output", "output_grad", "dead_units", "updates"):
            assert f'id="train/{name}"' in report.read_text("utf-8")
        report.unlink()

    view, info, importing, reading = re.findall(r"(?m)^  (\S.*)", out.partition(".html")[2])
    monkeypatch.setattr(Viewer, "open_browser", lambda _: None)
    monkeypatch.setattr(Viewer, "wait", lambda _: None)
    for command, answer in ((view, "http://127.0.0.1:"), (info, f"{run.path}: ")):
        program, *arguments = shlex.split(command)
        assert program == "lightning-tap" and main(arguments) == 0
        assert capsys.readouterr().out.startswith(answer)
    exec(importing, names := {})
    assert eval(reading, names).shape == (16, 64, 64)

    monkeypatch.setitem(sys.modules, "bokeh", None)
    demo.suggest()
    install = re.search(r"pip install (.*)\n  lightning-tap view", capsys.readouterr().out)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert shlex.split(install[1]) == project["optional-dependencies"]["view"]


def test_info_writes_shapes_as_python_does(path, capsys):
    with DataSaver(path) as saver:
        saver.save({"vector": torch.ones(32), "number": torch.tensor(1.0)})
    assert main(["info", str(path)]) == 0
    printed = capsys.readouterr().out
    assert " (32,) " in printed and " () " in printed


def test_info_lists_streams_steps_shapes_and_sizes(path, capsys):
    with pytest.raises(ValueError), DataSaver(path) as saver:
        for length in (5, 7):
            saver.save({"[bold]x": torch.ones(2, length, 3).bfloat16(), "note": "hi"}, step=length)
        raise ValueError
    assert main(["info", str(path)]) == 0
    total, state, _, _, _, x, note = (
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines()
    )
    assert total.startswith(f"{path}: 2 streams, 152 bytes recorded")
    assert state == "Attempt 0 ended in an exception."
    assert x.startswith("[bold]x 2 (5-7) (2, *, 3) bfloat16 144 bytes")
    assert note.startswith("note 2 (5-7) json 8 bytes")
    assert main(["info", str(path), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)["streams"][0]
    on_disk = sum(file.stat().st_size for file in path.glob("*x/*/data/c.*"))
    assert (facts["shape"], facts["stored_bytes"]) == ([2, None, 3], on_disk)


@pytest.mark.parametrize("command", ["info", "verify", "report", "export acts x=x"])
def test_an_error_is_one_line_and_a_status(path, capsys, command):
    assert main([command.split()[0], str(path), *command.split()[1:]]) == 1
    assert capsys.readouterr() == (
        "",
        f"lightning-tap: There is no run at {path}: it is empty or doesn't exist\n",
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("report run.zarr -o missing/x.html", "name a local file in a folder that exists"),
        ("report run.zarr -o .", "name a local file in a folder that exists"),
        ("report run.zarr --attempt 3", "write one from 0 to 0"),
        ("export run.zarr acts y=y", "has no stream 'y': the nearest are 'x'"),
        ("export run.zarr run.zarr x=x", "is not an empty folder"),
        ("info run.zarr/zarr.json", "is a file"),
        ("info nosuch://run.zarr", "nosuch"),
    ],
)
def test_bad_input_is_one_line_and_status_1(path, capsys, words, message):
    with DataSaver(path) as saver:
        saver.save({"x": torch.ones(2)})
    assert main(words.split()) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(f"lightning-tap: .*{message}.*\n", err)
    assert "traceback" not in err


@pytest.mark.parametrize("words", ["nope", "info", "info x --attempt last", "verify x y", "plan"])
def test_a_wrong_command_line_is_one_line_and_status_2(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert re.fullmatch("lightning-tap: .*--help\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (RuntimeError("two\n  lines"), "RuntimeError: two lines (--traceback shows where)"),
        (
            ModuleNotFoundError(name="torch.nn"),
            "this needs torch, which is not installed: pip install torch",
        ),
    ],
)
def test_any_other_error_has_a_traceback_only_on_request(monkeypatch, capsys, error, line):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(commands, "open_reader", fail)
    assert main(["info", "x"]) == 1
    assert capsys.readouterr().err == f"lightning-tap: {line}\n"
    with pytest.raises(type(error)):
        main(["info", "x", "--traceback"])


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "plan",
        "info",
        "verify",
        "report",
        "view",
        "explain",
        "diff",
        "export",
        "copy",
        "remove",
    ],
)
def test_help_has_an_example_that_parses_and_the_manual_has_each_option(capsys, command):
    assert main([]) == 2
    assert re.search(f"(?m)^ +{command} +[A-Z]", capsys.readouterr().err)
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    example = text.splitlines()[-1].split()[1:]
    assert parser().parse_args(example).command.__name__ == command
    manual = (ROOT / "docs/cli.md").read_text("utf-8")
    assert f"lightning-tap {command}" in manual
    assert not [option for option in re.findall(r"--[a-z-]+", text) if option not in manual]
