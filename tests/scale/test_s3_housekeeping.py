"""Copying to and from a real S3 server, and removing a stream there."""

import numpy as np
import pytest

from lightning_tap import open_run
from lightning_tap.housekeeping.remove import locked, plan_removal, remove_streams
from lightning_tap.read import verify
from lightning_tap.run import reader_of
from tests.support import s3
from tests.support.handmade import write_run


@pytest.mark.slow
def test_a_run_goes_to_s3_is_pruned_there_and_comes_back(path, url, server):
    values = np.random.default_rng(0).random((2, 4, 64, 4096), np.float32)
    write_run(path, [{"x": own, "y": own[:, :1]} for own in values])
    options = s3.options(server)
    remote = open_run(path).copy(url, steps=range(1, 4), storage_options=options)
    with locked(reader := reader_of(open_run(url, storage_options=options))):
        remove_streams(reader, plan_removal(reader, "y"))
    assert reader.store.files_under("x") and not reader.store.files_under("y")
    remote.refresh()
    assert not list(verify.problems(reader_of(remote), lambda count: None))
    back = remote.copy("back.zarr")
    assert back.streams == ["x"]
    assert np.array_equal(back["x"][:], values[:, 1:].swapaxes(0, 1).reshape(-1, 4096))
