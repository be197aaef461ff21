"""What common ways of reading a run cost beside stock zarr, at one size and at ten times that.

    python benchmarks/reading.py [--scale 1] [--rounds 3] [--folder DIR] [--report]

Each time includes opening the run or the arrays, and stock zarr is told where the rows lie. Files
are read once before they are timed, so they come from the page cache. The runs take about 5 GB. In
`--folder` they are kept, and those that are there already are used, whichever version wrote them.
With `--report`, it measures the memory of `lightning-tap report` on many streams instead.
The exit status is 1 if a value is wrong or a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
import torch.distributed as dist
import zarr
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from torch import nn

from lightning_tap import DataSaver, Recorder, open_run

STREAMS, RANKS, RECORD = 40, 17, (8, 256)
MOST_GROWTH, MOST_READ = 12, 2  # in time for ten times the size; bytes read for each one returned
ENOUGH_SECONDS = 2  # after which a way is not timed again


def write_streams(path, steps, streams=STREAMS, shape=RECORD):
    with DataSaver(path, quiet=True) as saver:
        for _ in range(steps):
            saver.save({f"x{n}": x for n, x in enumerate(torch.randn(streams, *shape))})


def write_ranks(path, steps):
    def work(rank):
        dist.init_process_group("gloo", f"file://{path}.meet", rank=rank, world_size=RANKS)
        torch.manual_seed(rank)
        write_streams(path, steps, streams=1)
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(work, nprocs=RANKS, start_method="fork")


def write_states(path, steps):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12)))
    with Recorder(model, path, layers="self", record="state_dict", quiet=True) as recorder:
        for _ in range(steps):
            with recorder.step():
                model(torch.ones(32))
            for layer in model:
                layer.reset_parameters()


def write_activations(path, steps):
    write_streams(path, steps, streams=1, shape=(16, 128, 512))


def write_weight(path, rows):
    with DataSaver(path, row_axes=0, quiet=True) as saver:
        saver.save({"x0": torch.rand(rows, 8192)})


def write_tokens(path, steps):
    with DataSaver(path, quiet=True) as saver:
        for _ in range(steps):
            saver.save({"x0": torch.randint(50_000, (100_000,), dtype=torch.int32)})


def data(path, stream="x0", rank=0):
    return zarr.open_array(f"{path}/{stream}/rank{rank}/data", mode="r")


def rows_of_steps(array):
    return [slice(row, row + RECORD[0]) for row in range(0, array.shape[0], RECORD[0])]


def sweep(path):
    run = open_run(path)
    return [run[name].read(step) for step in run["x0"].steps for name in run]


def sweep_streams_with_zarr(path):
    arrays = [data(path, f"x{n}") for n in range(STREAMS)]
    return [array[rows] for rows in rows_of_steps(arrays[0]) for array in arrays]


def sweep_ranks_with_zarr(path):
    arrays = [data(path, rank=rank) for rank in range(RANKS)]
    return [np.concatenate([array[rows] for array in arrays]) for rows in rows_of_steps(arrays[0])]


def states(path):
    run = open_run(path)
    steps = run[run.streams[0]].steps
    return [value.numpy() for step in steps for value in run.state_dict(step).values()]


def states_with_zarr(path):
    keys = [f"{layer}.{name}" for layer in range(12) for name in ("weight", "bias")]
    arrays = [data(path, f"train/state_dict/{key}") for key in keys]
    return [array[step] for step in range(arrays[0].shape[0]) for array in arrays]


class Pattern(NamedTuple):
    name: str
    write: Callable
    size: int
    ours: Callable
    stock: Callable
    is_sweep: bool = False


def sliced(name, write, size, key):
    ours, stock = (lambda path: [open_run(path)["x0"][key]]), (lambda path: [data(path)[key]])
    return Pattern(name, write, size, ours, stock)


PATTERNS = [
    Pattern("read(step), 40 streams", write_streams, 20, sweep, sweep_streams_with_zarr, True),
    Pattern("read(step), 17 ranks", write_ranks, 20, sweep, sweep_ranks_with_zarr, True),
    Pattern("state_dict(step)", write_states, 20, states, states_with_zarr, True),
    sliced("stream[:, :, 7]", write_activations, 48, np.s_[:, :, 7]),
    sliced("weight[0, 5, :4]", write_weight, 6104, np.s_[0, 5, :4]),
    sliced("stream[[5, 7]]", write_tokens, 100, [5, 7]),
]


def measure(pattern, path, rounds):
    """Return the best times of both ways, and the bytes that ours returns, reads and allocates."""
    pattern.ours(path)  # loads the modules and the files
    process = psutil.Process()
    before = process.io_counters().read_chars
    tracemalloc.start()
    values = pattern.ours(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    read = process.io_counters().read_chars - before

    times = {pattern.ours: [], pattern.stock: []}
    for _ in range(rounds):
        for way, own in times.items():
            if sum(own) < ENOUGH_SECONDS:
                start = time.perf_counter()
                got = way(path)
                own.append(time.perf_counter() - start)
                if not all(np.array_equal(*pair) for pair in zip(got, values, strict=True)):
                    sys.exit(f"{pattern.name} gives other values than stock zarr")
    return *map(min, times.values()), sum(value.nbytes for value in values), read, peak


def written(folder, write, size):
    path = folder / f"{write.__name__.removeprefix('write_')}-{size}.zarr"
    if not path.exists():
        write(path, size)
    return path


def compare_with_zarr(folder, scale, rounds):
    heads = ("pattern", "size", "returned", "read", "memory", "ours", "zarr", "zarr / ours")
    table, verdicts = Table(*heads, box=None), {}
    for pattern in PATTERNS:
        times, is_faster, is_frugal = [], True, True
        for factor in (1, 10):
            path = written(folder, pattern.write, max(6, round(pattern.size * scale)) * factor)
            ours, stock, returned, read, peak = measure(pattern, path, rounds)
            sizes = map(decimal, (returned, read, peak))
            seconds = f"{1e3 * ours:.1f} ms", f"{1e3 * stock:.1f} ms", f"{stock / ours:.2f}"
            table.add_row(pattern.name, f"{factor}x", *sizes, *seconds)
            times.append(ours)
            is_faster &= ours <= stock
            is_frugal &= read <= MOST_READ * returned
        growth = times[1] / times[0]
        verdicts[f"{pattern.name} is as fast as stock zarr"] = is_faster
        claim = f"{pattern.name} takes {growth:.1f} times as long at ten times the size"
        verdicts[claim] = growth < MOST_GROWTH
        if pattern.is_sweep:
            verdicts[f"{pattern.name} reads at most twice what it returns"] = is_frugal
    Console(width=120).print(table)
    for claim, holds in verdicts.items():
        print(f"{claim}: {'met' if holds else 'MISSED'}")
    return all(verdicts.values())


def measure_report(folder, scale):
    """Run the command in a process of its own, on streams of 256 steps, the most that it draws."""
    peaks = {}
    for count in (max(2, round(count * scale)) for count in (1000, 10_000)):
        path = folder / f"report-{count}.zarr"
        if not path.exists():
            write_streams(path, 256, count, (1, 4))
        command = [sys.executable, "-m", "lightning_tap", "report", path, "-o", f"{path}.html"]
        start, peaks[count] = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
            while child.poll() is None:  # the kernel's own peak would count this process's memory
                peaks[count] = max(peaks[count], psutil.Process(child.pid).memory_info().rss)
                time.sleep(0.01)
        seconds = time.perf_counter() - start
        if child.returncode:
            sys.exit("the report failed")
        print(f"report of {count} streams: {peaks[count] / 2**20:.0f} MiB, {seconds:.0f} s")
    (few, least), (many, most) = peaks.items()
    each = (most - least) / (many - few)
    print(f"{each / 1e3:.1f} kB a stream, and 20 are allowed: {'met' if each < 2e4 else 'MISSED'}")
    return each < 2e4


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--report", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with ExitStack() as stack:
        folder = arguments.folder or stack.enter_context(tempfile.TemporaryDirectory(dir="."))
        folder = Path(folder).absolute()
        folder.mkdir(exist_ok=True)
        if arguments.report:
            return measure_report(folder, arguments.scale)
        return compare_with_zarr(folder, arguments.scale, arguments.rounds)


if __name__ == "__main__":
    sys.exit(not main())
