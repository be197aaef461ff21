"""Where the time goes that the tap adds to a step.

    python benchmarks breakdown

The models of overhead.py train side by side, a few steps at a time, so that the machine's drift
falls on all alike. Each has one more stage of the tap switched on than the one before. That finds
what a sampling profiler can't: caches gone cold, and time spent waiting for the GIL.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from rig import jobs, ways
from rig.rounds import show, spread, train_step

from lightning_tap import TapWarning
from lightning_tap.capture import activations, gradients, router
from lightning_tap.write import copying, files

JOBS = {"large": (replace(jobs.LARGE, steps=120), 2), "small": (replace(jobs.SMALL, steps=800), 4)}
"""Each with the steps of one turn."""


def nothing(*given):
    pass


def no_base(tensor):
    return None


STAGES = {  # each with the patches that switch it off
    "+ hooks on the layers": [],
    "+ numbering calls, hooking gradients": [(activations.Activations, "on_forward", nothing)],
    "+ guarding views": [(gradients, "view_base", no_base)],
    "+ checks, index and chunks": [(router.Route, "record", nothing)],
    "+ the copy": [(copying, "_move_with_gil", nothing), (copying, "_move_without_gil", nothing)],
    "+ a worker beside it": [(files.PartFiles, "write_chunk", nothing)],
}


class Trainee:
    """One model with one way of recording, and the milliseconds of its steps in each turn."""

    def __init__(self, job, make_way, folder, patches=()):
        folder.mkdir()
        self.model, self.optimizer, self.batches = job.build()
        self.way = make_way(job, self.model, folder)
        self.patches, self.on_core, self.in_all = patches, [], []
        if isinstance(self.way, ways.Tap):
            self.way.recorder._recording.writer._committer._commit = nothing  # parts have holes

    def take_turn(self, start, steps):
        with ExitStack() as stack:
            for owner, name, replacement in self.patches:
                stack.enter_context(patch.object(owner, name, replacement))
            clock, core = time.perf_counter(), time.thread_time()
            for text in self.batches[start : start + steps]:
                train_step(self.way, self.model, self.optimizer, text)
            self.on_core.append((time.thread_time() - core) * 1000 / steps)
            self.in_all.append((time.perf_counter() - clock) * 1000 / steps)
            while isinstance(self.way, ways.Tap) and self.way.recorder.stats.backlog_bytes:
                time.sleep(0.001)


def measure(size, steps, where):
    job, turn = JOBS[size]
    job = replace(job, steps=steps or job.steps)
    plain = (ways.NO_RECORDING, ways.FLOOR, ways.BLOCKING)
    with tempfile.TemporaryDirectory(dir=where) as folder:
        trainees = {label: Trainee(job, ways.WAYS[label], Path(folder, label)) for label in plain}
        for place, label in enumerate(STAGES, 1):
            later = [change for stage in list(STAGES.values())[place:] for change in stage]
            trainees[label] = Trainee(job, ways.Tap, Path(folder, label), later)
        for start in range(0, job.steps, turn):
            for trainee in trainees.values():
                trainee.take_turn(start, turn)
        for trainee in trainees.values():
            trainee.way.close()
    base = trainees.pop(ways.NO_RECORDING)
    rows = []
    for label, trainee in trainees.items():
        added = [ours - bare for ours, bare in zip(trainee.in_all, base.in_all, strict=True)]
        off = [wall - core for wall, core in zip(trainee.in_all, trainee.on_core, strict=True)]
        rows.append((label, spread(added, 1), spread(off, 1)))
    title = f"{size}: a step of {statistics.median(base.in_all):.1f} ms with no recording"
    show(title, ["way", "ms added to a step, so far", "ms off its core"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, help="by default 120 large ones, or 800 small ones")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", TapWarning)  # of the records that the patches leave out
    for size in arguments.sizes:
        measure(size, arguments.steps, arguments.folder)


if __name__ == "__main__":
    main()
