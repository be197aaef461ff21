"""How much Python the GPU path runs, against another commit, on a device that does nothing.

    python benchmarks gpu_path

It needs no GPU. CPU tensors go the way of a GPU's, but every call into CUDA returns at once, so
what is left is the time that the host spends on recording. Each version runs in a process of its
own, and the two take turns. The exit status is 1 if a target is missed.
"""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from multiprocessing import get_context
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "92a6f06"
LAYERS, STEPS = 100, 20
TARGETS = {"a record": 0.5, "a step's states": 0.25}  # of what the other commit takes

_jobs = {}


class IdleDevice:
    """Stands for `transfer.Cuda`, and for its CUDA streams and events."""

    def itself(self, *given):
        return self

    def nothing(self, *given):
        return False

    def allocate(self, size, stream=None):
        import torch

        return torch.zeros(size, dtype=torch.uint8)

    def query(self):
        return True

    current_stream = new_stream = side_stream = new_event = itself
    allocate_on = allocate_pinned = allocate
    enter_thread = is_capturing = release_pinned = keep_for = nothing
    launch = copy_many = copy_to_host = record = wait_event = synchronize = nothing


def prepare(source, folder):
    """In a new process, import one version and make a job with and without each recorder."""
    sys.path.insert(0, source)
    import torch
    from torch import nn

    from lightning_tap import Recorder
    from lightning_tap.write import transfer

    assert transfer.__file__.startswith(source)
    torch.set_num_threads(1)
    device, x = IdleDevice(), torch.randn(4, 16)
    transfer.runtime_for = lambda _: device

    def job(name, trains, **rule):
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(LAYERS)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model(x).sum().backward()
        optimizer.step()
        block = nullcontext
        if rule:
            given = {"optimizers": optimizer, "commit_seconds": 1e6, "quiet": True}
            # Small staging buffers, so that every version downloads them within each turn.
            block = Recorder(model, f"{folder}/{name}", device_memory="8MiB", **given, **rule).step

        def step():
            with block():
                model(x).sum().backward() if trains else optimizer.step()

        return step

    _jobs["a record"] = job("", True), job("a", True, layers="*", record=["output", "output_grad"])
    states = {"layers": "self", "record": ["state_dict", "optimizer"]}
    _jobs["a step's states"] = job("", False), job("b", False, **states)


def added_microseconds(name):
    """Return what recording adds to a step: on the training thread, and on all threads."""
    times = []
    for step in _jobs[name]:
        own, total = time.thread_time(), time.process_time()
        for _ in range(STEPS):
            step()
        own = time.thread_time() - own
        time.sleep(0.02)  # for the other threads to finish
        times.append((own, time.process_time() - total))
    return [(ours - bare) * 1e6 / STEPS for bare, ours in zip(*times, strict=True)]


def main():
    from rig.rounds import Verdicts, show, spread

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", default=FIRST_RELEASE, help="a commit of this repository")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    verdicts, rows, figures = Verdicts(), [], {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = ["git", "archive", arguments.against, "lightning_tap"]
        archive = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(f"{folder}/source", filter="data")
        processes = {}
        for label, source in (("now", str(ROOT)), (arguments.against, f"{folder}/source")):
            processes[label] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            processes[label].submit(prepare, source, f"{folder}/{len(processes)}").result()
        for name in TARGETS:
            for _ in range(1 + arguments.rounds):
                for label, process in processes.items():
                    added = process.submit(added_microseconds, name).result()
                    figures.setdefault((name, label), []).append(added)
    for (name, label), turns in figures.items():
        count = 2 * LAYERS if name == "a record" else 1
        del turns[0]  # it opened the streams
        columns = (spread((turn[column] / count for turn in turns), 1) for column in (0, 1))
        rows.append((name, label, *columns))
    title = f"Microseconds added, with {LAYERS} linear layers under AdamW; median (quartiles)"
    show(title, ["for", "version", "on the training thread", "on all threads"], rows)
    for name, target in TARGETS.items():
        pairs = zip(figures[name, "now"], figures[name, arguments.against], strict=True)
        shares = [ours[1] / theirs[1] for ours, theirs in pairs]
        verdicts.note(f"On all threads, {name} over that of {arguments.against}", shares, target)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
