import pytest
import torch

from tests.compare.bugs import BUGS
from tests.compare.training import LATE, train


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The training that the others are compared with."""
    torch.set_num_threads(1)
    return train(tmp_path_factory.mktemp("compare") / "reference.zarr", steps=LATE + 2)


@pytest.fixture(scope="session")
def buggy(reference):
    """The same with sums in another order, and a tanh GELU in blocks.0 from step LATE on."""
    bug = BUGS["tanh GELU, late"].plant
    return train(reference.with_name("buggy.zarr"), steps=LATE + 2, pieces=2, bug=bug)
