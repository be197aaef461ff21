"""The notebooks run from top to bottom in a real kernel, with nothing prepared, and draw plots."""

from pathlib import Path

import nbformat
import pytest
import torch
from ipykernel.kernelspec import install
from nbclient import NotebookClient

from lightning_tap import DataSaver
from tests.support.checks import PYTHONPATH, ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SAYS = {
    "1-plain-zarr": "step 70: (8, ",
    "2-training-dynamics": ">train/output_grad/blocks.5@stats</td>",
    "3-flight-recorder": "NonFinite(stream='train/output/log_variance'",
    "4-sparse-autoencoder": ">(64, 64, 64)</td>",
    "5-loss-spike": "The corrupted sample is first: True",
    "6-compare-two-runs": "diverged at step 0, in train/output/1.act@fingerprint",
    "7-rerun": "The loss jumps at step 67. Bit for bit: True",
}


@pytest.fixture
def execute(monkeypatch, tmp_path):
    """Run a notebook in the folder `empty`, with this Python whatever kernels the user has."""
    install(kernel_name="test", prefix=str(tmp_path))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "share" / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    Path("empty").mkdir()

    def outputs_of(notebook):
        NotebookClient(notebook, timeout=300, kernel_name="test").execute(cwd="empty")
        return [output for cell in notebook.cells for output in cell.get("outputs", ())]

    return outputs_of


def test_all_notebooks_are_known_and_stored_without_outputs():
    assert [file.stem for file in NOTEBOOKS] == list(SAYS)
    for file in NOTEBOOKS:
        assert not any(cell.get("outputs") for cell in nbformat.read(file, 4).cells), file.name


@pytest.mark.slow
@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_notebook_runs_and_leaves_no_files(execute, file):
    outputs = execute(nbformat.read(file, 4))
    shown = [output.get("data", {}) for output in outputs]
    text = "".join(
        [*(o.get("text", "") for o in outputs), *(s.get("text/html", "") for s in shown)]
    )
    assert SAYS[file.stem] in text
    assert "TapWarning" not in text
    assert sum("image/png" in each for each in shown) >= 2
    assert not list(Path("empty").iterdir())


@pytest.mark.slow
def test_plots_and_progress_show_without_pyplot_widgets_or_torch(execute, path):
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
    outputs = execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]))
    assert [output.output_type for output in outputs] == ["display_data", "execute_result"]
    assert "image/png" in outputs[1].data
