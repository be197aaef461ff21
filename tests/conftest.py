import gc
import logging
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")
# Inductor then writes C++ without vector instructions, which compiles faster.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# The tests make thousands of runs, and each commit waits for the disk. So they write to memory
# where there is room, unless --basetemp names a folder.
if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 8e9:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")
# A shell starts a background job with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--full-sweeps",
        action="store_true",
        help="try every call, line and file operation of a sweep, and not a seeded sample",
    )


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and there is none"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all that the tests have imported


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.zarr"


@pytest.fixture
def sweep(request):
    """Return a function that thins out a sweep's cases, unless `--full-sweeps` is given.

    `sweep(cases, one_in=8)` yields one case out of each eight in a row, the same ones in every
    run, and also those at the positions in `always`. The cases may be endless. A sweep that ends
    with `assert call > 100` needs `always=[100]`, or it could jump over that bound.
    """
    dice = random.Random(request.node.name)
    is_full = request.config.getoption("--full-sweeps")

    def sample(cases, one_in, always=()):
        for position, case in enumerate(cases):
            if position % one_in == 0:
                chosen = position + dice.randrange(one_in)
            if is_full or position == chosen or position in always:
                yield case

    return sample


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    """Each test is seeded, runs in a folder of its own, and must leave no thread of ours behind."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(package).setLevel(logging.WARNING)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    before = set(threading.enumerate())
    yield
    left = [t for t in threading.enumerate() if t.name.startswith("tap-") and t not in before]
    for thread in left:
        thread.join(5)
    assert not [thread.name for thread in left if thread.is_alive()]
