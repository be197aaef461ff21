"""The notebooks run from top to bottom in a real kernel, and are saved with readable outputs."""

import re

import nbformat
import pytest
import torch

from lightning_tap import DataSaver
from tests.support.notebooks import NOTEBOOKS, kernel

SAYS = {
    "1-plain-zarr": "step 70: (8, ",
    "2-training-dynamics": "train/output_grad/blocks.5@stats",
    "3-flight-recorder": "NonFinite(stream='train/output/log_variance'",
    "4-sparse-autoencoder": ">(64, 64, 64)</td>",
    "5-loss-spike": "The corrupted sample is first: True",
    "6-compare-two-runs": "diverged at step 0, in train/output/1.act@fingerprint",
    "7-rerun": "The loss jumps at step 67. Bit for bit: True",
}
each_notebook = pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)


@pytest.fixture(scope="module")
def execute():
    with kernel() as execute:
        yield execute


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def text_of(notebook):
    texts = [output.get("text", "") for output in outputs_of(notebook)]
    for output in outputs_of(notebook):
        texts += [text for kind, text in output.get("data", {}).items() if kind != "image/png"]
    return "\n".join(texts)


def pictures_in(notebook):
    return [
        sum("image/png" in o.get("data", {}) for o in c.get("outputs", ())) for c in notebook.cells
    ]


def of_code(code):
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])


@each_notebook
def test_a_notebook_is_saved_with_clean_outputs(file):
    notebook = nbformat.read(file, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert file.stat().st_size < 1_000_000
    assert SAYS[file.stem] in text_of(notebook)
    assert sum(pictures_in(notebook)) >= 2
    assert not [output for output in outputs_of(notebook) if output.get("name") == "stderr"]
    paths_warnings_or_bars = r"(?<![\w<'\"|])/\w+/|Warning|<progress|\x1b|\\x1b\["
    assert not re.findall(paths_warnings_or_bars, text_of(notebook))


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_leaves_no_files(execute, file):
    notebook = execute(nbformat.read(file, 4))
    assert SAYS[file.stem] in text_of(notebook)
    assert "TapWarning" not in text_of(notebook)
    assert r"\x1b[" not in text_of(notebook)  # a kernel sets FORCE_COLOR for its commands
    assert pictures_in(notebook) == pictures_in(nbformat.read(file, 4))


@pytest.mark.slow
def test_a_plan_is_plain_text_in_a_notebook(execute):
    code = """
import torch
from lightning_tap import ActivationTap
tap = ActivationTap(layers="self", quiet=True)
text = str(tap.plan(torch.nn.Linear(2, 3), torch.ones(4, 2)))
assert "Rule 1: " in text and chr(27) not in text, text
"""
    assert outputs_of(execute(of_code(code))) == []


@pytest.mark.slow
def test_plots_and_progress_show_without_pyplot_widgets_or_torch(path):
    with DataSaver(path) as saver:
        for _ in range(3):
            saver.save({"x": torch.ones(4), "y": torch.ones(4)})
    code = f"""
import sys
sys.modules["ipywidgets"] = None
import IPython.display
from lightning_tap import open_run
from lightning_tap.read import progress_bar as drawing
drawing._REDRAW_SECONDS = 0
bars, update = [], IPython.display.DisplayHandle.update
IPython.display.DisplayHandle.update = lambda *a, **k: (bars.append(a[1]), update(*a, **k))
figure = open_run({str(path)!r}).plot("custom")
assert "<progress" in bars[-2]["text/html"] and bars[-1] == {{"text/plain": ""}}
assert not {{"torch", "matplotlib.pyplot"}} & sys.modules.keys()
figure
"""
    with kernel() as execute:
        (output,) = outputs_of(execute(of_code(code)))
    assert output.output_type == "execute_result" and "image/png" in output.data
