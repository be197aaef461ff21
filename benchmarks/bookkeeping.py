"""What a small tensor, a layer that is not due, and thousands of streams cost.

    python benchmarks bookkeeping

The tensors have 1 KiB, so that moving their bytes hides nothing. The exit status is 1 if a target
is missed.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from rig.rounds import Verdicts, ratios, spread
from torch import nn

from lightning_tap import DataSaver, Recorder, open_run

LAYERS, STEPS, REPEATS = 100, 40, 1
X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))


def microseconds_per_layer(folder, rounds):
    """Time the training thread alone, in short turns, and return each way's figure per turn."""
    buffer = torch.empty_like(X)

    def copy(tensor):
        buffer.copy_(tensor)

    def hook_both(module, inputs, output):
        copy(output.detach())
        output.register_hook(copy)

    def run(name, backward=False, hook=None, **rule):
        model = nn.Sequential(*(nn.Tanh() for _ in range(LAYERS)))
        x = X.clone().requires_grad_(backward)
        for layer in model if hook else ():
            layer.register_forward_hook(hook)
        if rule:
            recorder = Recorder(model, folder / name, layers="*", quiet=True, **rule)
        block = stack.enter_context(recorder).step if rule else nullcontext

        def action():
            with block():
                output = model(x)
                if backward:
                    output.backward(X)

        return action

    with ExitStack() as stack:
        tensors = {str(number): X.clone() for number in range(LAYERS)}
        saver = stack.enter_context(DataSaver(folder / "saver", quiet=True))
        actions = {
            "copy": lambda: [copy(tensor) for tensor in tensors.values()],
            "saver": lambda: saver.save(tensors),
            "empty hook": run("", hook=lambda module, inputs, output: None),
            "not due": run("idle", at=0),
            "hook that copies": run("", hook=lambda module, inputs, output: copy(output.detach())),
            "output": run("output", record="output"),
            "hooks that copy": run("", True, hook_both),
            "both": run("both", True, record=["output", "output_grad"]),
        }
        figures = {label: [] for label in actions}
        for label in actions:
            # Long enough to fill each stream's first chunk, whose pages are touched only once.
            for _ in range(60 * rounds if label in ("saver", "output", "both") else STEPS):
                actions[label]()
        for _ in range(rounds):
            for label, action in actions.items():
                start = time.thread_time()
                for _ in range(STEPS):
                    action()
                figures[label].append((time.thread_time() - start) * 1e6 / STEPS / LAYERS)
    return figures


class Outcome(NamedTuple):
    seconds: float
    closing: float
    """Of those seconds, the ones after the last step."""
    growth: int
    """Of the process, at its highest."""
    late_growth: int
    """Of the buffers, in the second half of the steps."""
    files: int
    recorded: int
    open_seconds: float


def save_many(where, streams, steps, rows=4, gib=1):
    torch.set_num_threads(1)
    tensors = {f"layer{number}": torch.randn(rows, 64) for number in range(streams)}
    process = psutil.Process()
    with tempfile.TemporaryDirectory(dir=where) as folder:
        before, peak, start = process.memory_info().rss, 0, time.perf_counter()
        with DataSaver(folder, host_memory=gib << 30, quiet=True) as saver:
            for step in range(steps):
                saver.save(tensors)
                peak = max(peak, process.memory_info().rss)
                if step == steps // 2:
                    buffers = saver.stats.peak_host_bytes
            steps_took = time.perf_counter() - start
        seconds, start = time.perf_counter() - start, time.perf_counter()
        run = open_run(folder)
        assert len(run.streams) == streams
        opening = time.perf_counter() - start
        assert run["layer0"].steps == list(range(steps))
        files = sum(file.is_file() for file in Path(folder).rglob("*"))
    late = saver.stats.peak_host_bytes - buffers
    closing, recorded = seconds - steps_took, saver.stats.bytes_recorded
    return Outcome(seconds, closing, peak - before, late, files, recorded, opening)


def afresh(*arguments):
    """Call `save_many` in a new process, whose memory holds nothing from before."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(save_many, *arguments).result()


def measure_growth(where, streams, steps, repeats, verdicts):
    """Compare runs that differ tenfold in their steps, or in their streams."""
    sizes = {
        "long": (streams, steps),
        "short": (streams, steps // 10),
        "short, with ten times the host_memory": (streams, steps // 10, 4, 10),
        "few": (streams // 10, steps // 10),
    }
    rounds = [[afresh(where, *size) for size in sizes.values()] for _ in range(repeats)]
    long, short, roomy, few = by_size = list(zip(*rounds, strict=True))
    for (label, size), outcomes in zip(sizes.items(), by_size, strict=True):
        print(
            f"{size[0]} streams, {size[1]} steps ({label}): "
            f"{spread(one.seconds - one.closing for one in outcomes)} s of steps, "
            f"{spread(one.closing for one in outcomes)} s to close, {outcomes[0].files} files, "
            f"{spread((one.growth / 2**20 for one in outcomes), 0)} MiB"
        )

    def times(more, less, field="seconds"):
        return ratios(dict(enumerate(more)), less, field)

    growth = max(one.growth for one in long)
    verdicts.note("Growth of the process, over host_memory", [growth / 2**30], 1)
    verdicts.note("Time for ten times the steps", times(long, short), 10)
    verdicts.note("Time for ten times the streams", times(short, few), 10)
    print(f"The same, with ten times the host_memory: {spread(times(roomy, few))}")
    print(f"Growth for ten times the steps: {spread(times(long, short, 'growth'))}")
    print(f"Buffers made in the second half: {max(one.late_growth for one in long) / 1e6:.0f} MB")
    verdicts.note("Seconds to open the run", [one.open_seconds for one in long], 0.5)


def steps_beside_commits(folder, streams, commits):
    """Time steps with some arithmetic in them: those with no commit, and those beside one."""
    tensors = {f"layer{number}": X for number in range(streams)}
    matrix, quiet, busy = torch.randn(256, 256), [], []

    def step():
        start = time.perf_counter()
        for _ in range(200):
            matrix @ matrix
        saver.save(tensors)
        return time.perf_counter() - start

    with DataSaver(folder, commit_seconds=1e6, quiet=True) as saver, ThreadPoolExecutor() as pool:
        step()
        saver.flush()
        for _ in range(commits):
            quiet += [step() for _ in range(10)]
            commit = pool.submit(saver.flush)
            while not commit.done():
                busy.append(step())
    return quiet, busy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--short", action="store_true", help="only the costs in microseconds")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    where, streams, steps = arguments.folder, arguments.streams, arguments.steps
    torch.set_num_threads(1)
    verdicts = Verdicts()

    with tempfile.TemporaryDirectory(dir=where) as folder:
        figures = microseconds_per_layer(Path(folder), arguments.rounds)
    for what, ours, theirs, tensors, limit in [
        ("a saved tensor, beyond its copy", "saver", "copy", 1, 5),
        ("an output, beyond a hook that copies", "output", "hook that copies", 1, 5),
        ("an output or gradient, beyond hooks that copy", "both", "hooks that copy", 2, 5),
        ("a layer that is not due, beyond an empty hook", "not due", "empty hook", 1, 1),
    ]:
        pairs = zip(figures[ours], figures[theirs], strict=True)
        verdicts.note(f"Microseconds for {what}", [(a - b) / tensors for a, b in pairs], limit)

    if arguments.short:
        return int(verdicts.missed > 0)

    measure_growth(where, streams, steps, min(REPEATS, arguments.rounds), verdicts)

    single, wide = (afresh(where, streams // 20, count, 64) for count in (1, steps // 3))
    more_files = (wide.files - single.files) / (wide.recorded / 1e6)
    print(f"{streams // 20} streams have {single.files / (streams // 20):.1f} files each at first")
    verdicts.note("Further files for each MB", [more_files], 1)

    with tempfile.TemporaryDirectory(dir=where) as folder:
        quiet, busy = steps_beside_commits(folder, streams, 3)
    usual = statistics.median(quiet)
    print(
        f"A step of {1000 * usual:.0f} ms takes {spread(step / usual for step in busy)} times as "
        f"long beside a commit of {streams} streams, and at worst {max(busy) / usual:.2f} times; "
        f"the commit takes {sum(busy) / 3:.1f} s"
    )
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
