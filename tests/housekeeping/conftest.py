import shutil

import pytest
import torch
from torch import nn

from lightning_tap import Recorder
from tests.support.checks import ROOT


@pytest.fixture
def released(tmp_path):
    """The run of the first release that has every kind of part: see fixtures/make_format1.py."""
    archive = ROOT / "tests/fixtures/format1.tar.xz"
    shutil.unpack_archive(archive, tmp_path / "released", filter="data")
    return tmp_path / "released/run.zarr"


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("trained") / "run.zarr"
    model = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 64), nn.Linear(64, 2))
    model[1].requires_grad_(False)
    optimizer, seen = torch.optim.SGD(model.parameters(), torch.tensor(0.01), momentum=0.9), []
    rules = [
        {"layers": ["0", "2"], "record": "output", "dtype": "bfloat16"},
        {"layers": "self", "record": ["state_dict", "optimizer", "batch"]},
    ]
    with Recorder(model, path, rules=rules, optimizers=optimizer) as recorder:
        for step in range(6):
            batch = {"x": torch.randn(3 + step % 2, 90, 8), "y": torch.tensor([step])}
            state = {key: value.clone() for key, value in model.state_dict().items()}
            seen.append({"batch": batch, "state": state, "0": model[0](batch["x"]).detach()})
            with recorder.step(batch, epoch=step // 4, batch_idx=step % 4):
                optimizer.zero_grad()
                model(batch["x"]).square().mean().backward()
                optimizer.step()
    return path, seen


@pytest.fixture
def trained(_trained, path):
    """What each step of a small training saw. Its run is at `path`."""
    shutil.copytree(_trained[0], path)
    return _trained[1]
