"""How much CPU time the host spends on recording from a GPU, measured on the simulated device.

    python benchmarks gpu_path [CHECKOUT ...]

It needs no GPU. The time inside the simulated device is taken out, so what is left is the package's
own work and PyTorch's cost for hooks. Each checkout runs in a process of its own, with its own
tests/support/gpu.py, and they take turns. By default it measures this checkout.
"""

import argparse
import functools
import inspect
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from multiprocessing import get_context
from pathlib import Path

LAYERS, STEPS = 100, 20
RECORD, STATES = "an output or a gradient", "a step's state_dict and optimizer"
COUNTS = {RECORD: 2 * LAYERS, STATES: 1}  # in each step

_jobs = {}
_device_seconds, _device_calls = Counter(), Counter()  # by thread


def time_the_device(module):
    """Have each call into a class of the simulated device add up its CPU time."""
    inside = set()

    def timed(method):
        @functools.wraps(method)
        def call(*args, **kwargs):
            if (thread := threading.get_ident()) in inside:
                return method(*args, **kwargs)
            inside.add(thread)
            start = time.thread_time()
            try:
                return method(*args, **kwargs)
            finally:
                _device_seconds[thread] += time.thread_time() - start
                _device_calls[thread] += 1
                inside.remove(thread)

        return call

    for _, kind in inspect.getmembers(module, inspect.isclass):
        if kind.__module__ == module.__name__:
            for name, member in list(vars(kind).items()):
                if inspect.isfunction(member):
                    setattr(kind, name, timed(member))


def prepare(checkout, folder):
    """In a new process, import one checkout and make each job with and without a recorder."""
    sys.path.insert(0, str(checkout))
    import pytest
    import torch
    from torch import nn

    import lightning_tap
    from tests.support import gpu

    for module in (lightning_tap, gpu):
        if not Path(module.__file__).is_relative_to(checkout):
            raise SystemExit(f"{checkout} is not a checkout of lightning-tap")
    torch.set_num_threads(1)
    time_the_device(gpu)
    gpu.World(pytest.MonkeyPatch(), seed=0)
    x = torch.randn(4, 16)

    def job(name, trains, **rule):
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(LAYERS)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model(x).sum().backward()
        optimizer.step()
        block = nullcontext
        if rule:
            # With little device memory, every turn includes its copies to the host.
            settings = {"device_memory": "8MiB", "commit_seconds": 1e6, "quiet": True, **rule}
            path = f"{folder}/{name}"
            block = lightning_tap.Recorder(model, path, optimizers=optimizer, **settings).step

        def step():
            with block():
                model(x).sum().backward() if trains else optimizer.step()

        return step

    _jobs[RECORD] = job("", True), job("a", True, layers="*", record=["output", "output_grad"])
    _jobs[STATES] = (
        job("", False),
        job("b", False, layers="self", record=["state_dict", "optimizer"]),
    )


def take_turn(name):
    """Return what recording adds: µs on the training thread, µs on all threads, device calls."""
    from rig.rounds import wait_until_idle

    def readings():
        own = time.thread_time() - _device_seconds[threading.get_ident()]
        everything = time.process_time() - _device_seconds.total()
        return 1e6 * own, 1e6 * everything, _device_calls.total()

    costs = []
    for step in _jobs[name]:
        before = readings()
        for _ in range(STEPS):
            step()
        wait_until_idle()
        costs.append([end - start for start, end in zip(before, readings(), strict=True)])
    return [(ours - bare) / STEPS / COUNTS[name] for bare, ours in zip(*costs, strict=True)]


def main():
    from rig.rounds import show, spread  # not at the top, where it would import this checkout

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path(__file__).parents[1]])
    parser.add_argument("--rounds", type=int, default=15)
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes = {}
        for checkout in map(Path.resolve, arguments.checkouts):
            processes[checkout] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            processes[checkout].submit(prepare, checkout, f"{folder}/{len(processes)}").result()
        for name in COUNTS:
            rounds = [
                [process.submit(take_turn, name).result() for process in processes.values()]
                for _ in range(1 + arguments.rounds)
            ]
            del rounds[0]  # it opened the streams
            for checkout, turns in zip(processes, zip(*rounds, strict=True), strict=True):
                columns = [spread(column, 1) for column in zip(*turns, strict=True)]
                rows.append((name, checkout.name, *columns))
    title = f"What recording adds, with {LAYERS} linear layers under AdamW; median (quartiles)"
    show(title, ["for", "checkout", "µs, training thread", "µs, all threads", "device calls"], rows)


if __name__ == "__main__":
    main()
