"""How fast `DataSaver` writes and `open_run` reads, beside TensorStore and stock zarr.

    python benchmarks/throughput.py

Nothing trains, so all cores are free. The tensors are the outputs and gradients of one step of a
small transformer, saved again and again. The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import zarr
from rig import jobs, rounds, ways

from lightning_tap import DataSaver, open_run

TARGETS = {"fast": 1.0, "auto": 1.3}  # times TensorStore's rate


def real_tensors():
    class Keep(ways.BlockingSave):
        def save(self, tensors, file):
            self.kept = {name.replace("/", "."): tensor for name, tensor in tensors.items()}

    return rounds.train(replace(jobs.LARGE, steps=2), Keep, Path("unused"))[0].kept


def with_saver(compression, tensors, steps, folder):
    with DataSaver(folder, compression=compression, quiet=True) as saver:
        for _ in range(steps):
            saver.save(tensors)
    return lambda name: stock(folder, name)


def with_tensorstore(chunks, tensors, steps, folder):
    arrays, writes = {}, deque()
    for name, tensor in tensors.items():
        shape = (steps * len(tensor), *tensor.shape[1:])
        arrays[name] = ways.tensorstore_array(folder / name, shape, chunks[name], np.float32, True)
    for step in range(steps):
        for name, tensor in tensors.items():
            rows = slice(step * len(tensor), (step + 1) * len(tensor))
            writes.append(arrays[name][rows].write(tensor.numpy()))
            writes[-1].copy.result()
        while len(writes) > ways.STEPS_IN_FLIGHT * len(arrays):
            writes.popleft().result()
    for write in writes:
        write.result()
    return lambda name: zarr.open_array(folder / name, mode="r")


def stock(folder, name):
    return zarr.open_array(folder / name / "rank0" / "data", mode="r")


def timed(action):
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tensors, steps = real_tensors(), arguments.steps
    size = steps * sum(tensor.nbytes for tensor in tensors.values())
    widest = max(tensors, key=lambda name: tensors[name].nbytes)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        array = with_saver("fast", tensors, 1, Path(folder))
        chunks = {name: array(name).chunks for name in tensors}
    writers = {c: partial(with_saver, c) for c in ("auto", "fast", "small", "none")}
    writers["TensorStore"] = partial(with_tensorstore, chunks)

    seconds, stored, reading = defaultdict(list), defaultdict(list), []
    for _ in range(arguments.rounds):
        for label, write in writers.items():
            with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
                folder = Path(name)
                rounds.warm_the_cache(folder, size)
                took, array = timed(partial(write, tensors, steps, folder))
                seconds[label].append(took)
                stored[label].append(rounds.bytes_in(folder))
                for key, tensor in tensors.items():
                    assert (array(key)[:].reshape(steps, *tensor.shape) == tensor.numpy()).all()
                if label == "fast":
                    theirs, _ = timed(lambda: stock(folder, widest)[:].shape)  # noqa: B023
                    ours, _ = timed(lambda: open_run(folder)[widest][:].shape)  # noqa: B023
                    reading.append(theirs / ours)
        writers = dict(reversed(writers.items()))

    def speeds(label):
        return [a / b for a, b in zip(seconds["TensorStore"], seconds[label], strict=True)]

    rows = [
        (
            label,
            f"{size / statistics.median(times) / 1e9:.2f}",
            rounds.spread(speeds(label)),
            f"{statistics.median(stored[label]) / size:.2f}",
        )
        for label, times in seconds.items()
    ]
    columns = ["writer", "GB/s", "against TensorStore: median (quartiles)", "size on disk"]
    rounds.show(f"{size / 1e9:.1f} GB of float32, {arguments.rounds} rounds", columns, rows)
    verdicts = rounds.Verdicts()
    for label, target in TARGETS.items():
        verdicts.note(f"Rate of {label}, over TensorStore's", speeds(label), at_least=target)
    verdicts.note("Rate of reading a whole stream, over stock zarr's", reading, at_least=1)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
