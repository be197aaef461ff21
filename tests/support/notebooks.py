"""Running the notebooks. `python -m tests.support.notebooks [FILE...]` saves their outputs anew."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import nbformat
from ipykernel.kernelspec import install
from nbclient import NotebookClient

from tests.support.checks import PYTHONPATH, ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
ERASED_BAR = {"text/plain": ""}


@contextmanager
def kernel():
    """Start a kernel of this Python, and yield a function that runs a notebook in it.

    Notebooks share the kernel, which saves importing torch for each. One sees no variables of
    another, and starts in an empty folder that it must leave empty.
    """
    with TemporaryDirectory() as home, TemporaryDirectory() as empty:
        install(kernel_name="test", prefix=home)
        environment = {
            "JUPYTER_PATH": f"{home}/share/jupyter",
            "IPYTHONDIR": f"{home}/ipython",
            "PYTHONPATH": PYTHONPATH,
            "OMP_NUM_THREADS": "1",
            "MPLBACKEND": "",
            "PYTHONWARNINGS": "ignore:IProgress not found",  # tqdm's, where ipywidgets is missing
        }
        client = NotebookClient(
            nbformat.v4.new_notebook(), timeout=300, kernel_name="test", record_timing=False
        )

        def execute(notebook):
            client.wait_for_reply(client.kc.execute(f"%cd -q {empty}\n%reset -f", silent=True))
            client.nb = notebook
            client.reset_execution_trackers()
            for index, cell in enumerate(notebook.cells):
                client.execute_cell(cell, index, execution_count=client.code_cells_executed + 1)
                if cell.cell_type == "code":
                    cell.outputs = [each for each in cell.outputs if each.get("data") != ERASED_BAR]
            assert not list(Path(empty).iterdir())
            return notebook

        with patch.dict(os.environ, environment):
            client.km = client.create_kernel_manager()
            client.start_new_kernel(cwd=empty)
        client.start_new_kernel_client()
        with client.setup_kernel():
            yield execute


if __name__ == "__main__":
    for file in sys.argv[1:] or NOTEBOOKS:
        with kernel() as execute:  # a new one, as a reader would have
            nbformat.write(execute(nbformat.read(file, 4)), file)
