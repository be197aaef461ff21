"""A run stays locked until its last rank has closed or died, on a file system and on S3."""

import json

import pytest

from lightning_tap import open_run
from tests.support import s3
from tests.support.checks import run_python

JOB = """
    import json, os, sys, time, torch, torch.distributed as dist
    from lightning_tap import ConfigError, DataSaver, TapError, open_run
    from lightning_tap.housekeeping.remove import locked
    from lightning_tap.run import reader_of
    from lightning_tap.store import lease
    from tests.support import ranks

    path, options = sys.argv[1], json.loads(sys.argv[2])
    lease.BEAT_SECONDS = 0.5
    alone = {"storage_options": options, "distributed": False}

    def refuses(action, message):
        try:
            action()
        except TapError as error:
            assert message in str(error), error
        else:
            raise AssertionError("it was let in")

    def remove():
        with locked(reader_of(open_run(path, storage_options=options))):
            pass

    def work(rank):
        saver = DataSaver(path, storage_options=options)
        saver.save({"x": torch.tensor([rank])})
        if rank == 0:
            saver.close()
        dist.barrier()
        if rank == 0:
            refuses(lambda: DataSaver(path, mode="overwrite", **alone), "being written")
            refuses(remove, "being written")
        dist.barrier()
        if rank == 1:
            saver.save({"x": torch.tensor([2])})
            saver.flush()
        dist.barrier()
        os._exit(0)  # rank 1 dies with its lock

    ranks.fork_ranks(work, 2)
    with DataSaver(path, mode="append", **alone) as saver:
        saver.save({"x": torch.tensor([3])})
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_second_job_is_refused_until_the_last_rank_has_gone(request, path, url, place):
    options = None
    if place == "s3":
        path, options = url, s3.options(server := request.getfixturevalue("server"))
    run_python(JOB, path, json.dumps(options))
    assert open_run(path, storage_options=options)["x"][:].tolist() == [0, 1, 2, 3]
    left = s3.client(server).glob(f"{url}/_tap/*.lease") if options else path.rglob("*.lock")
    assert not list(left)
