"""What common ways of reading a run cost, beside stock zarr.

    python benchmarks reading

Each time includes opening the run or the arrays, and stock zarr is told where the rows lie. Files
are read once before they are timed, so they come from the page cache. The values are random
float32. The exit status is 1 if a value is wrong or a target is missed.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import psutil
import torch
import zarr
from rich.filesize import decimal
from rig.rounds import Verdicts, show
from torch import nn

from lightning_tap import DataSaver, Recorder, open_run

STREAMS, RECORD = 40, (8, 256)
MOST_READ = 2  # bytes read for each one that a sweep returns
ENOUGH_SECONDS = 2  # after which a way is not timed again


def write_streams(path, steps, streams=STREAMS, shape=RECORD):
    with DataSaver(path, quiet=True) as saver:
        for _ in range(steps):
            saver.save({f"x{n}": x for n, x in enumerate(torch.randn(streams, *shape))})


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


def data(path, stream="x0"):
    return zarr.open_array(f"{path}/{stream}/rank0/data", mode="r")


def rows_of_steps(array):
    return [slice(row, row + RECORD[0]) for row in range(0, array.shape[0], RECORD[0])]


def sweep(path):
    run = open_run(path)
    return [run[name].read(step) for step in run["x0"].steps for name in run]


def sweep_streams_with_zarr(path):
    arrays = [data(path, f"x{n}") for n in range(STREAMS)]
    return [array[rows] for rows in rows_of_steps(arrays[0]) for array in arrays]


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
    Pattern("read(step), 40 streams", write_streams, 100, sweep, sweep_streams_with_zarr, True),
    Pattern("state_dict(step)", write_states, 100, states, states_with_zarr, True),
    sliced("stream[:]", write_activations, 120, np.s_[:]),
    sliced("stream[:, :, 7] of 2 GB", write_activations, 480, np.s_[:, :, 7]),
    sliced("weight[0, 5, :4] of 2 GB", write_weight, 61040, np.s_[0, 5, :4]),
]


def measure(pattern, path, rounds):
    """Return the best times of both ways, and the bytes that ours returns and reads."""
    pattern.ours(path)  # loads the modules and the files
    process = psutil.Process()
    before = process.io_counters().read_chars
    values = pattern.ours(path)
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
    return *map(min, times.values()), sum(value.nbytes for value in values), read


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments, verdicts, rows = parser.parse_args(), Verdicts(), []
    torch.set_num_threads(1)
    for pattern in PATTERNS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as path:
            pattern.write(path, max(6, round(pattern.size * arguments.scale)))
            ours, stock, returned, read = measure(pattern, path, arguments.rounds)
        times = f"{1e3 * ours:.1f} ms", f"{1e3 * stock:.1f} ms"
        rows.append((pattern.name, decimal(returned), decimal(read), *times))
        verdicts.note(f"{pattern.name}: speed over stock zarr's", [stock / ours], at_least=1)
        if pattern.is_sweep:
            verdicts.note(f"{pattern.name}: read over returned", [read / returned], MOST_READ)
    columns = ["pattern", "returned", "read", "lightning-tap", "stock zarr"]
    show(f"The best of up to {arguments.rounds} rounds", columns, rows)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
