"""A run with shards and coded exponents: as it was first written, and as it is now."""

import shutil

import numpy as np
import pytest
import torch
import zarr

from lightning_tap import DataSaver, open_run
from lightning_tap.cli import main
from tests.fixtures import make_shards as made
from tests.format.reader import Reader
from tests.support.checks import ROOT, assert_same


@pytest.fixture(params=["kept", "new"])
def folder(request, tmp_path):
    archive = ROOT / "tests/fixtures/shards.tar.xz"
    if request.param == "new":
        made.make(archive := tmp_path / archive.name)
    shutil.unpack_archive(archive, tmp_path, filter="data")
    return tmp_path / "run.zarr"


def test_both_readers_give_every_value_despite_the_torn_index(folder):
    run, reader = open_run(folder), Reader(folder)
    for step in range(6):
        for name, tensor in (made.rows_of if step < 3 else made.state_of)(step).items():
            assert_same(run[name].tensor(step), tensor, name)
            np.testing.assert_array_equal(reader.read(name, (step, 0, 0)), tensor.float())
    assert main(["verify", str(folder)]) == 0
    reader.check_integrity()


def test_it_has_what_it_is_kept_for(folder):
    offsets = zarr.open_array(folder / "weight/rank0-attempt1/chunks")[:, 1].reshape(3, 2)
    assert [len(set(slab)) for slab in offsets.T] == [1, 2]
    assert Reader(folder).markers[0][0]["parts"]["ragged/rank0"][12] > 0
    for name in ("float32", "bfloat16"):
        assert (folder / name / "rank0/data/c.0").read_bytes()[2] == 0x81  # zstd, byte shuffle


def test_appending_rebuilds_the_index_for_stock_zarr(folder):
    data = zarr.open_array(folder / "weight/rank0-attempt1/data", mode="r")
    with pytest.raises(ValueError, match="checksum"):
        data[:]
    DataSaver(folder, mode="append").close()
    expected = torch.stack([made.state_of(step)["weight"] for step in range(3, 6)])
    assert np.array_equal(data[:], expected)
