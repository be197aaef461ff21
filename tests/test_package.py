"""Installations that lack something: an extra, or all that only recording needs."""

import re
import tomllib

import pytest
import torch

from lightning_tap import ActivationTap, DataSaver
from tests.support import models
from tests.support.checks import ROOT, run_python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

WITHOUT_TORCH = """
    import sys
    sys.modules.update(dict.fromkeys(sys.argv[2:]))  # importing one of these now fails
    from lightning_tap import TapError, open_run
    from lightning_tap.cli import main

    for command in ("info", "verify", "report"):
        assert main([command, sys.argv[1]]) == 0
    assert main(["demo"]) == 1
    run = open_run(sys.argv[1])
    head = run["train/output/head"]
    for action in (
        lambda: head.tensor(0),
        lambda: run.state_dict(0),
        lambda: run.optimizer_state_dict(0),
        lambda: run.batch(0),
        lambda: run.restore(0),
        lambda: run.to_memmap("rows", {"x": head}),
    ):
        try:
            sys.exit(f"it gave {action()}")
        except TapError as error:
            assert "needs torch" in str(error) and "pip install" in str(error), error
    assert run.first_nonfinite() is None
    print(head.read(5).tolist())
"""


@pytest.mark.slow
def test_reading_needs_only_what_the_manual_says_to_install(path):
    model, tap = models.Model(), ActivationTap(path, rules=models.EVERYTHING)
    models.trainer(tap, precision="bf16-mixed").fit(model, models.loader())
    (command,) = re.findall(
        r"--no-deps \. && pip install ([^`]*)", (ROOT / "docs/reading.md").read_text()
    )
    required = {re.match(r"[\w-]+", line)[0] for line in PROJECT["dependencies"]}
    left_out = required - {*re.findall(r"[\w-]+", command), "pyyaml"}  # zarr brings that one
    assert "torch" in left_out
    modules = [name.replace("-", "_") for name in left_out]
    out = run_python(WITHOUT_TORCH, path, *modules, fresh=True)
    assert out.splitlines()[-1] == str(model.seen["train/output/head"][5].tolist())


def test_a_missing_extra_gives_the_command_that_installs_it(path):
    with DataSaver(path) as saver:
        saver.save({"x": torch.ones(1)})
    code = """
        import sys
        sys.modules["dask"] = sys.modules["s3fs"] = None
        from lightning_tap import TapError, open_run

        for use in (open_run(sys.argv[1])["x"].to_dask, lambda: open_run("s3://bucket/run.zarr")):
            try:
                use()
            except TapError as error:
                print(error)
    """
    extras = re.findall(r"pip install '\.\[(\w+)\]'", run_python(code, path, fresh=True))
    assert extras == ["dask", "s3"]
    assert set(extras) < PROJECT["optional-dependencies"].keys()
