"""How fast `ReplayLoader` is, what memory it takes and how well it mixes, in one run.

    python benchmarks replay

The rows are 768 floats, in batches of 4,096. Each round runs the ways in random order, with the
files in the page cache. This needs Linux: memory is measured in new processes, from /proc.
"""

import argparse
import ctypes
import multiprocessing
import random
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import zarr
from rich.console import Console
from rich.table import Table
from tensordict import TensorDict
from torch.utils.data import DataLoader

from lightning_tap import DataSaver, ReplayLoader, open_run

WIDTH, BATCH, PROCESSES = 768, 4096, 4
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
PLAIN = "DataLoader, plain tensor"


def record(folder, batches):
    """Write the rows to a run, export them, and return their size."""
    torch.manual_seed(0)
    with DataSaver(folder / "run.zarr", compression="fast") as saver:
        for numbers in torch.arange(batches * BATCH).split(BATCH):
            saver.save({"x": torch.randn(BATCH, WIDTH), "id": numbers})
    return open_run(folder / "run.zarr").to_memmap(folder / "memmap", {"x": "x"}).bytes()


def rates(folder, memory, rounds):
    """Return each way's rows per second, in each round."""
    # Left to itself, glibc often gives each batch fresh pages, which slows index_select 3 times.
    for option, size in ((M_TRIM_THRESHOLD, 1 << 30), (M_MMAP_THRESHOLD, 32 << 20)):
        ctypes.CDLL(None).mallopt(option, size)
    memmap = TensorDict.load_memmap(folder / "memmap")
    x, rows = memmap["x"].as_subclass(torch.Tensor), len(memmap)
    stock = zarr.open(folder / "run.zarr", mode="r")["x/rank0/data"]
    streams = {"x": open_run(folder / "run.zarr")["x"]}
    # Whole chunks, or stock zarr would decode some twice.
    span = -(-BATCH // stock.chunks[0]) * stock.chunks[0]
    from_memmap = ReplayLoader(memmap, BATCH, shuffle=True)
    from_zarr = ReplayLoader(streams, BATCH, shuffle=True, memory=memory)

    ways = {
        "ReplayLoader, memmap": lambda: from_memmap,
        "index_select": lambda: (x.index_select(0, i) for i in torch.randperm(rows).split(BATCH)),
        # A few batches tell their rates.
        "DataLoader": lambda: islice(DataLoader(memmap["x"], BATCH, shuffle=True), 4),
        PLAIN: lambda: islice(DataLoader(x, BATCH, True), 16),
        "ReplayLoader, Zarr": lambda: from_zarr,
        "zarr, in order": lambda: (stock[row : row + span] for row in range(0, rows, span)),
    }
    found, order = {name: [] for name in ways}, random.Random(0)
    for number in range(1 + rounds):  # the first warms up
        for name in order.sample(list(ways), len(ways)):
            start, count = time.perf_counter(), 0
            for batch in ways[name]():  # holds each batch until it has the next, as training does
                count += len(batch)
            found[name] += [count / (time.perf_counter() - start)] * (number > 0)
    return found


def proc(file, key):
    """Return a size that Linux reports for this process, in bytes."""
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def warm_up():
    """Load the code that an epoch runs, which is no copy of the data."""
    torch.set_num_threads(1)
    list(ReplayLoader({"x": torch.ones(1000, 2)}, 500, shuffle=True))


def added_pss(folder, rank, barrier):
    """Return how far a rank's PSS has grown in the middle of its third epoch."""
    warm_up()
    barrier.wait()  # PSS divides shared pages, so all must be there
    before = proc("smaps_rollup", "Pss")
    barrier.wait()
    data = TensorDict.load_memmap(folder / "memmap")
    loader = ReplayLoader(data, BATCH, shuffle=True, rank=rank, world_size=PROCESSES)
    for epoch in range(3):
        for number, _batch in enumerate(loader):
            if (epoch, number) == (2, len(loader) // 2):
                barrier.wait()
                time.sleep(0.5)  # for the readers to get ahead
                added = proc("smaps_rollup", "Pss") - before
                barrier.wait()
    return added


def added_peak(rows):
    """Return how far shuffling rows that are in memory raises the peak of the process."""
    warm_up()
    data = {"x": torch.ones(rows, WIDTH)}
    before = proc("status", "VmRSS")
    loader = ReplayLoader(data, BATCH, shuffle=True)
    for _ in range(2):
        for _batch in loader:
            time.sleep(0.02)  # a training step, during which the readers get ahead
    return proc("status", "VmHWM") - before


def memories(folder, rows):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(PROCESSES) as pool:
        barrier = manager.Barrier(PROCESSES)
        pss = pool.starmap(added_pss, [(folder, rank, barrier) for rank in range(PROCESSES)], 1)
    with context.Pool(1) as pool:
        return sum(pss), pool.apply(added_peak, [rows])


def mixing(folder, size):
    """Tabulate from how many chunks a batch has rows, for some caps on memory."""
    run = open_run(folder / "run.zarr")
    chunk = zarr.open(folder / "run.zarr", mode="r")["x/rank0/data"].chunks[0]

    def chunks(batches):
        return np.mean([len((ids // chunk).unique()) for ids in batches])

    true = chunks(torch.randperm(len(run["id"])).split(BATCH))
    table = Table("memory", "of the data", "chunks in a batch", "of a true permutation", box=None)
    for mebibytes in (128, 256, 1024, 2048):
        streams, memory = {"x": run["x"], "id": run["id"]}, mebibytes << 20
        ours = chunks(b["id"] for b in ReplayLoader(streams, BATCH, shuffle=True, memory=memory))
        table.add_row(
            f"{mebibytes}MiB", f"{memory / size:.2f}", f"{ours:.0f}", f"{ours / true:.2f}"
        )
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=128, help="of 12.6 MB each")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", default="1GiB", help="for the rate from Zarr")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        size = record(folder := Path(name), arguments.batches)
        pss, peak = memories(folder, arguments.batches * BATCH)  # while this process maps nothing
        found = rates(folder, arguments.memory, arguments.rounds)
        mixed = mixing(folder, size)

    def ratio(ours, theirs):
        return statistics.median(np.divide(found[f"ReplayLoader, {ours}"], found[theirs]))

    speeds = Table("way", "thousand rows a second: median (range)", box=None)
    for way, values in found.items():
        low, middle, high = np.percentile(values, [0, 50, 100]) / 1000
        speeds.add_row(way, f"{middle:.0f} ({low:.0f} to {high:.0f})")
    targets = [
        ("memmap, against DataLoader", ratio("memmap", "DataLoader"), 10, np.inf),
        ("memmap, against index_select", ratio("memmap", "index_select"), 0.9, np.inf),
        ("shuffled Zarr, against zarr in order", ratio("Zarr", "zarr, in order"), 0.6, np.inf),
        (f"PSS of {PROCESSES} processes, against the data", pss / size, 0, 1.2),
        ("extra memory to shuffle, against the data", peak / size, 0, 0.1),
    ]
    verdicts = Table("ratio", "measured", "target", "holds", box=None)
    for what, value, low, high in targets:
        target = f"at least {low}" if low else f"at most {high}"
        verdicts.add_row(what, f"{value:.2f}", target, "yes" if low <= value <= high else "NO")
    verdicts.add_row(f"memmap, against {PLAIN}", f"{ratio('memmap', PLAIN):.2f}")
    print(f"{arguments.batches * BATCH} rows, {size / 1e9:.2f} GB")
    Console().print(speeds, "", mixed, "", verdicts)
    return int(not all(low <= value <= high for _, value, low, high in targets))


if __name__ == "__main__":
    raise SystemExit(main())
