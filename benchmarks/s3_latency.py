"""How much 50 ms of latency slows writing to S3, and reading from it.

    python benchmarks s3_latency

It starts SeaweedFS (`weed` must be on PATH) on loopback, behind a proxy that delays each request.
The clock runs from the first tensor to the end of the last commit. The data is random float32.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from lightning_tap import DataSaver, open_run
from tests.support import s3

LATENCIES, STEPS, ROUNDS = (0.0, 0.05), 32, 3


def serve(target, latency, pipe):
    with s3.Proxy(target) as proxy:
        proxy.latency = latency
        pipe.send(proxy.options)
        pipe.recv()


@contextmanager
def delayed(target, latency):
    """Yield the options for a proxy in a process of its own, where it holds no GIL of ours."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(target, latency, theirs))
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        process.join()


def rates(url, options, x):
    """Return the MB/s of writing a run, and of reading it."""
    with DataSaver(url, storage_options=options) as saver:
        start = time.perf_counter()
        for _ in range(STEPS):
            saver.save({"x": x})
        saver.flush()
        writing = time.perf_counter() - start
    start = time.perf_counter()
    rows = open_run(url, storage_options=options)["x"][:]
    reading = time.perf_counter() - start
    assert np.array_equal(rows, x.repeat(STEPS, 1))
    return rows.nbytes / writing / 1e6, rows.nbytes / reading / 1e6


def main():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    x, found = torch.randn(2048, 1024), {latency: [] for latency in LATENCIES}
    with (
        tempfile.TemporaryDirectory() as folder,
        s3.seaweedfs(Path(folder)) as port,
        delayed(port, LATENCIES[0]) as near,
        delayed(port, LATENCIES[1]) as far,
    ):
        for number in range(ROUNDS):
            for latency, options in zip(LATENCIES, (near, far), strict=True):
                found[latency].append(rates(f"s3://{s3.BUCKET}/{number}-{latency}", options, x))
    table = Table("latency, ms", "writing, MB/s", "reading, MB/s", box=None)
    for latency, rounds in found.items():
        cells = [
            f"{statistics.median(each):.0f} ({min(each):.0f} to {max(each):.0f})"
            for each in zip(*rounds, strict=True)
        ]
        table.add_row(f"{1e3 * latency:.0f}", *cells)
    Console().print(table)


if __name__ == "__main__":
    main()
