"""Timing ways in turns, and checking what each has stored."""

import gc
import math
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from crc32c import crc32c
from rich.console import Console
from rich.table import Table

from rig.ways import Hooks


class Timing(NamedTuple):
    loop: float
    """Seconds for the steps after the job's warm-up, which leaves out opening and allocating."""
    total: float
    """Seconds from before the way is made until all its bytes are synced to the disk."""
    stored_bytes: int
    waited: float
    """Of the seconds of `loop`, those for which a tap made training wait for storage."""


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def sync_files(folder):
    """Sync the files and folders of a way that leaves its bytes in the page cache."""
    for path in folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def train_step(way, model, optimizer, text):
    with way.step():
        optimizer.zero_grad()
        way.note(loss := model(text))
        loss.backward()
        optimizer.step()


def train(job, make_way, folder):
    """Return the closed way, and its timing."""
    model, optimizer, batches = job.build()
    gc.collect()
    job.synchronize()
    start = time.perf_counter()
    way = make_way(job, model, folder)
    for text in batches[: job.warm_up]:
        train_step(way, model, optimizer, text)
    job.synchronize()
    steady, waited = time.perf_counter(), way.storage_wait_seconds()
    for text in batches[job.warm_up :]:
        train_step(way, model, optimizer, text)
    job.synchronize()
    loop, waited = time.perf_counter() - steady, way.storage_wait_seconds() - waited
    way.close()
    if folder and not way.syncs:
        sync_files(folder)
    total = time.perf_counter() - start
    return way, Timing(loop, total, bytes_in(folder) if folder else 0, waited)


class Witness(Hooks):
    """Notes a fingerprint of each tensor, in a run of its own that is not timed."""

    def __init__(self, *given):
        super().__init__(*given)
        self.fingerprints, self.size = {}, 0

    def take(self, name, tensor):
        self.fingerprints[name, self.number] = self._fingerprint(tensor)
        self.size += tensor.nbytes

    def check(self, label, way):
        """Raise unless a way has stored every tensor."""
        for (name, number), expected in self.fingerprints.items():
            if not self._agree(self._fingerprint(way.read(name, number)), expected):
                raise SystemExit(f"{label} has a wrong {name} at step {self.job.due[number]}")

    def _fingerprint(self, tensor):
        if self.job.device == "cpu":
            return tensor.shape, crc32c(tensor.contiguous().view(torch.uint8).numpy())
        return tensor.shape, tensor.flatten()[::997].float().cpu()

    def _agree(self, found, expected):
        if self.job.device == "cpu" or found[0] != expected[0]:
            return found == expected
        # No two backward passes on a GPU give the same bits, so a sample has to come close.
        return (found[1] - expected[1]).norm() <= 0.05 * expected[1].norm()


def wait_until_idle():
    """Return once the other threads of this process have had nothing to do for a moment."""
    while True:
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def let_memory_cool(folder, size):
    """Give every way the start that a long recording has, which never gets freed memory back.

    A virtual machine hands free memory to its host within seconds, and then writes several times as
    slowly into that. So a way would gain by running just after another's files were deleted.
    """
    time.sleep(min(3, size / 1e8))


def warm_the_cache(folder, size):
    """The other even start, which makes storage seem fast: write and delete twice so many bytes."""
    piece = bytes(1 << 21)
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(2 * size // len(piece)):
            file.write(piece)


def compare(job, ways, rounds, where=None, deadline=math.inf, seldom=(), level=None):
    """Return each way's timings by round, and the bytes recorded. `level` precedes each turn.

    Each round starts with another way. The ways in `seldom` take part in every sixth, and get no
    turn after the deadline. No further round begins that would end after it.
    """
    witness, _ = train(job, Witness, None)  # which warms up, too
    timings = {label: {} for label in ways}
    for number in range(rounds):
        usual_seconds = 0.0
        labels = [label for label in ways if label not in seldom or not number % 6]
        for label in labels[number % len(labels) :] + labels[: number % len(labels)]:
            start = time.monotonic()
            if label in seldom and start > deadline:
                continue
            with tempfile.TemporaryDirectory(dir=where) as folder:
                if level:
                    level(folder, witness.size)
                way, timings[label][number] = train(job, ways[label], Path(folder))
                if way.read:
                    witness.check(label, way)
                del way
            usual_seconds += (time.monotonic() - start) * (label not in seldom)
        if time.monotonic() + usual_seconds > deadline:
            break
    return timings, witness.size


def spread(values, digits=2):
    """Put the median and the quartiles in words."""
    values = list(values)
    if len(values) < 2:
        return f"{values[0]:.{digits}f}"
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratios(timings, others, field="total"):
    """Divide round by round."""
    return [getattr(timings[number], field) / getattr(others[number], field) for number in timings]


def show(title, columns, rows, file=None):
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*row)
    Console(width=120, file=file, markup=False, highlight=False).print(f"\n{title}", table)


class Verdicts:
    """Prints figures beside their targets, and counts the misses."""

    def __init__(self):
        self.missed = 0

    def note(self, what, values, at_most=math.inf, at_least=-math.inf, digits=2):
        values = list(values)
        is_met = at_least <= statistics.median(values) <= at_most
        self.missed += not is_met
        target = f"at most {at_most:g}" if at_most < math.inf else f"at least {at_least:g}"
        print(f"{what}: {spread(values, digits)}; {target}: {'met' if is_met else 'MISSED'}")
