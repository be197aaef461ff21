"""What the user gets: the text, the table, the plot, the page and the command."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_tap import ConfigError, DataSaver, NotRecordedError, compare, open_run
from lightning_tap.cli import main
from tests.compare.training import LATE
from tests.support.checks import run_python

STREAM = "train/output/blocks.0.act"


@pytest.fixture(scope="module")
def result(reference, buggy):
    return compare(reference, open_run(buggy))


def saved(path, *steps):
    with DataSaver(path, quiet=True) as saver:
        for step in steps:
            saver.save(step)
    return str(path)


def test_the_table_has_each_records_true_error_in_the_order_of_execution(result, reference, buggy):
    table, a, b = result.to_pandas(), open_run(reference), open_run(buggy)
    assert len(table) == result.records == sum(len(a[name].index) for name in a.streams)
    assert table.step.is_monotonic_increasing
    kinds = list(dict.fromkeys(table[table.step == 1].kind))
    assert kinds == ["batch", "state_dict", "output", "loss", "output_grad", "param_grad"]
    for row in table[(table.step == LATE) & (table.kind != "batch")].itertuples():
        x, y = (run[row.stream].tensor(LATE).double() for run in (a, b))
        assert row.error == pytest.approx(float((x - y).norm() / x.norm()))
    first = table[table.error > 10 * table.expected].iloc[0]
    assert (first.stream, first.step, first.error, first.expected) == (
        (STREAM, LATE, result.first.error, result.first.expected)
    )


def test_the_text_is_a_few_lines(result):
    lines = str(result).splitlines()
    assert lines[0] == f"diverged at step {LATE}, in {STREAM}"
    assert f"{result.first.error:.2g}" in lines[1] and f"{result.first.expected:.2g}" in lines[1]
    assert lines[2].startswith("The output of blocks.0.act") and len(lines) <= 4


def test_the_plot_marks_the_first_divergence(result):
    axes = result.plot(streams="train/output/*").axes[0]
    rows = [text.get_text() for text in axes.texts]
    row = rows.index("output/blocks.0.act")
    assert axes.lines[0].get_xydata().tolist() == [[LATE, row]]
    assert axes.images[0].get_array()[row, LATE] == result.first.error
    assert "output/blocks.0.act" in [text.get_text() for text in result.plot().axes[0].texts]
    with pytest.raises(NotRecordedError, match=r"write one of \['train'\]"):
        result.plot(stage="val")
    with pytest.raises(NotRecordedError, match="nearest are 'train/output/head'"):
        result.plot(streams="train/output/hed")


def test_many_steps_are_pooled_and_keep_their_largest_error():
    ones = [{"x": torch.ones(2)}] * 700
    result = compare(saved("a", *ones), saved("b", *ones[:650], {"x": torch.zeros(2)}, *ones[:49]))
    axes = result.plot().axes[0]
    (errors,) = axes.images[0].get_array()
    assert len(errors) == 300 and np.argmax(errors) == axes.lines[0].get_xdata()[0]
    assert result.first.step == 650


def test_the_page_escapes_names_and_lists_what_is_unpaired():
    name = "<script>$x$"
    a = saved("a", {name: torch.ones(2), "extra": torch.ones(1)})
    result = compare(a, saved("b", {name: torch.tensor([1, torch.nan])}))
    page = result.report("diff.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert "first divergence" in page and ">extra</td>" in page and "<svg" in page
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["first"]["error"] is None
    with pytest.raises(ConfigError, match="folder that exists"):
        result.report("nowhere/diff.html")


def test_the_command_has_a_status_for_each_verdict(capsys):
    x = torch.randn(4, 8)
    a, b, c = saved("a", {"x": x}), saved("b", {"x": x * 1.5}), saved("c", {"y": x * (1 + 2e-7)})
    assert main(["diff", a, a]) == 0
    assert capsys.readouterr().out == "identical: all 1 paired records are equal\n"
    assert main(["diff", a, c, "--rename", "x=y", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "rounding"
    assert main(["diff", a, b, "--json", "-o", "diff.html"]) == 3
    facts = json.loads(capsys.readouterr().out)
    assert facts["first"]["stream"] == "x" and facts["first"]["error"] == pytest.approx(0.5)
    assert Path(facts["report"]).exists()
    assert main(["diff", a, b, "--noise", b]) == 0
    longer = saved("longer", {"x": x, "y": x}, {"x": x})
    assert main(["diff", a, longer]) == main(["diff", a, longer, "--steps", "0:1"]) == 4
    assert "\nincomplete: 1 paired records agree" in capsys.readouterr().out
    assert main(["diff", a, longer, "--steps", ":1", "--ignore", "y"]) == 0
    assert main(["diff", a, longer, "--steps", "0", "--streams", "x"]) == 0
    assert main(["diff", a, c]) == main(["diff", a, b, "--rename", "x"]) == 1
    errors = capsys.readouterr().err
    assert "no stream in common" in errors and "--rename fc=head" in errors


def test_a_terminal_shows_a_progress_bar_that_fills(reference, buggy, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    compare(reference, buggy, progress=False)
    assert capsys.readouterr().err == ""
    compare(reference, buggy)
    bar = capsys.readouterr().err
    assert "Comparing" in bar and "100%" in bar


@pytest.mark.slow
def test_it_needs_no_torch(reference, buggy):
    code = """
        import sys
        sys.modules["torch"] = sys.modules["lightning"] = None
        from lightning_tap.cli import main
        sys.exit(main(["diff", *sys.argv[1:], "-o", "diff.html"]))
    """
    assert STREAM in run_python(code, reference, buggy, status=3, fresh=True)
    assert Path("diff.html").read_text().count("first divergence</text>") == 2
