"""`to_dask`: lazy, aligned with the stored chunks, and fit for more data than memory."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import zarr

from lightning_tap import ConfigError, DataSaver, open_run
from lightning_tap.read.cache import SHARED_CACHE
from tests.support.checks import run_python
from tests.support.storage import before_each_chunk_read


@pytest.fixture
def chunk_reads(monkeypatch):
    reads = Counter()
    before_each_chunk_read(monkeypatch, lambda name: reads.update([name]))
    return reads


@pytest.mark.parametrize("rows", [7, 64, 1000], ids="{} rows a record".format)
def test_nothing_is_read_until_it_computes_and_then_each_chunk_once(path, chunk_reads, rows):
    records = torch.randn(4000 // rows, rows, 256)
    with DataSaver(path, host_memory="8MiB") as saver:
        for record in records:
            saver.save({"x": record})
    array = open_run(path)["x"].to_dask("600kB")
    assert not chunk_reads
    assert len(array.chunks[0]) > 5
    assert max(array.chunks[0]) * 256 * 4 <= 600_000
    blocks = []
    for block in array.blocks:
        SHARED_CACHE.clear()  # as if each ran on another worker
        blocks.append(block.compute(scheduler="sync"))
    assert np.array_equal(np.concatenate(blocks), records.flatten(0, 1))
    assert len(chunk_reads) == zarr.open(path / "x/rank0/data").nchunks
    assert set(chunk_reads.values()) == {1}


def test_ragged_records_selections_and_later_attempts(path):
    records = [torch.randn(2, 3 + step % 4, 8).bfloat16() for step in range(12)]
    for half in (records[:5], records[5:]):
        with DataSaver(path, mode="append") as saver:
            for record in half:
                saver.save({"x": record})
    stream, rows = open_run(path)["x"], [record.float().flatten(0, 1) for record in records]
    for size in (1, 500, None):
        assert np.array_equal(stream.to_dask(size).compute(), torch.cat(rows))
        selected = stream.select(step=[1, 7, 8]).to_dask(size).compute()
        assert np.array_equal(selected, torch.cat([rows[step] for step in (1, 7, 8)]))
    assert stream.select(step=99).to_dask().compute().shape == (0, 8)
    with pytest.raises(ConfigError, match="block_size='much': write a number of bytes"):
        stream.to_dask("much")


@pytest.mark.slow
def test_a_cluster_computes_a_covariance_over_more_data_than_its_memory(path, monkeypatch):
    limit, width, total, products = 400e6, 64, 0, 0
    pool = torch.randn(1 << 16, width).relu().round() @ torch.randint(2, (width, width)).float()
    with DataSaver(path) as saver:
        for x in (pool * (1 + shift) + shift for shift in range(4)):
            for _ in range(13):
                saver.save({"x": x})
            total += 13 * x.double().sum(0)
            products += 13 * x.double().T @ x.double()
    code = """
        import json, sys
        from distributed import Client, LocalCluster
        from lightning_tap import open_run

        if __name__ == "__main__":
            x = open_run(sys.argv[1])["x"].to_dask("8MiB")
            options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
            with LocalCluster(n_workers=2, memory_limit=float(sys.argv[2]), **options) as cluster:
                with Client(cluster) as client:
                    # In two passes: with the mean in one graph, Dask would keep every block.
                    mean = x.mean(0, dtype="float64").compute()
                    centered = x - mean
                    result = (centered.T @ centered / (len(x) - 1)).compute().tolist()
            print(json.dumps([result, x.nbytes]))
    """
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__MEMORY__TARGET", "False")  # nothing may spill
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__MEMORY__SPILL", "False")
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    covariance, size = json.loads(run_python(code, path, limit))
    assert size > 2 * limit
    count = 52 << 16
    expected = (products - torch.outer(total, total) / count) / (count - 1)
    np.testing.assert_allclose(covariance, expected, rtol=1e-9)
