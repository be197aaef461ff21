"""How much a process grows while 2 GB go through `host_memory="64MiB"`.

    python benchmarks memory [CASE ...]

Each case runs in a fresh process, and saves as fast as it can, so the budget is always used up.
A thread samples the resident size every millisecond. Afterwards the run is read back and deleted.
The exit status is 1 if a case misses the target.
"""

import argparse
import multiprocessing
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import psutil
import torch
from rich.console import Console
from rich.table import Table

from lightning_tap import DataSaver, open_run

TOTAL, BUDGET, TARGET = 2e9, 64 << 20, 96 << 20


def mixed():
    """Tensors of 1 to 10 MB, one of them bfloat16 and transposed."""
    step = {f"x{n}": torch.randn(n, 256, 1024) for n in (1, 2, 3, 4)}
    return step | {"turned": torch.randn(1024, 5, 1024).bfloat16().transpose(0, 2)}


def huge():
    """One transposed tensor of twice the budget."""
    return {"x": torch.randn(4096, 2, 4096).transpose(0, 2)}


def many():
    """500 streams of 64 kB."""
    return {f"x{n}": torch.randn(4, 16, 256) for n in range(500)}


CASES = {case.__name__: case for case in (mixed, huge, many)}


@contextmanager
def resident_sizes():
    """Yield a list that holds the first size, and the largest so far."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss] * 2

    def sample():
        while not done.wait(0.001):
            sizes[1] = max(sizes[1], process.memory_info().rss)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def measure(case):
    """Return the bytes recorded, and the growth of the process."""
    torch.set_num_threads(1)
    step = CASES[case]()
    steps = int(TOTAL // sum(tensor.nbytes for tensor in step.values())) + 1
    name, stamped = next(iter(step.items()))
    with tempfile.TemporaryDirectory() as folder:
        with resident_sizes() as sizes, DataSaver(folder, host_memory=BUDGET) as saver:
            for number in range(steps):
                stamped[0, 0, 0] = number
                saver.save(step)
        run = open_run(folder)
        assert [run[name].read(number)[0, 0, 0] for number in range(steps)] == list(range(steps))
        assert all(torch.equal(run[key].tensor(steps - 1), step[key]) for key in step)
    return saver.stats.bytes_recorded, sizes[1] - sizes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}: choose from {', '.join(CASES)}")
    table, missed = Table("case", "recorded", "growth", f"under {TARGET >> 20} MiB"), False
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as one:
        for case, (recorded, growth) in zip(cases, one.map(measure, cases), strict=True):
            missed |= growth >= TARGET
            figures = f"{recorded / 1e9:.2f} GB", f"{growth / 2**20:.0f} MiB"
            table.add_row(CASES[case].__doc__, *figures, "yes" if growth < TARGET else "NO")
    Console().print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
