"""Whether rate and memory hold while 100 GB go from real training through the default settings.

    python benchmarks/long_run.py [--gigabytes 100] [--disk 75] [--folder .]

A byte-level language model with one wide layer trains in bfloat16 on one thread. That layer's
output and the gradient of its activation are recorded, and both are dense. Afterwards every chunk
is verified, sampled steps are trained again and compared bit for bit, and the run is deleted.
The exit status is 1 if anything is wrong or misses its target.
"""

import argparse
import logging
import os
import random
import shutil
import sys
import tempfile
import time
from collections import OrderedDict
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import lightning
import psutil
import torch
from rich.console import Console
from rich.table import Table
from rig import rounds
from torch import nn
from torch.utils.data import DataLoader

from lightning_tap import ActivationTap, open_run
from lightning_tap.read import verify
from lightning_tap.run import reader_of

BATCH, CONTEXT, WIDTH, HIDDEN = 512, 8, 32, 4096
STEP_BYTES = 2 * BATCH * HIDDEN * 2
STATE_EVERY, SAMPLES = 50, 20
LEAST_RATE, MOST_GROWTH = 0.95, 1.05  # of the last tenth, against the first
TEXT = torch.tensor(list("\n".join(topics.values()).encode()))
RULES = [
    {"layers": "net.up", "record": "output"},
    {"layers": "net.relu", "record": "output_grad"},
    {"layers": "self", "record": ["state_dict", "optimizer"], "every": STATE_EVERY},
    {"record": ["batch", "loss"]},
]


def batch_of(step):
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=generator)
    return TEXT[starts + torch.arange(CONTEXT + 1)]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        embedding = nn.Embedding(256, WIDTH // CONTEXT)
        layers = OrderedDict(
            embed=nn.Sequential(embedding, nn.Flatten(), nn.LayerNorm(WIDTH, 1e-5, False)),
            up=nn.Linear(WIDTH, HIDDEN),
            relu=nn.ReLU(),
            down=nn.Sequential(nn.Linear(HIDDEN, WIDTH), nn.Linear(WIDTH, 256)),
        )
        self.net = nn.Sequential(layers).bfloat16()

    def training_step(self, text):
        return nn.functional.cross_entropy(self.net(text[:, :-1]).float(), text[:, -1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.005, momentum=0.9)


class Reading(NamedTuple):
    """The state of things after a step."""

    time: float
    recorded: int
    written: int
    waited: float
    resident: int


class Meter(lightning.Callback):
    """Takes a reading after each step, and ends the fit when the disk allowance is used up."""

    def __init__(self, tap, disk):
        self.tap, self.disk, self.process, self.readings = tap, disk, psutil.Process(), []

    def on_train_start(self, trainer, model):
        self.on_train_batch_end(trainer)

    def on_train_batch_end(self, trainer, *_):
        stats, resident = self.tap.stats, self.process.memory_info().rss
        counts = stats.bytes_recorded, stats.bytes_written, stats.wait_seconds
        self.readings.append(Reading(time.perf_counter(), *counts, resident))
        trainer.should_stop = stats.bytes_written > self.disk


def record(path, steps, disk):
    """Return the readings, and the seconds from the first step until the run was synced."""
    tap = ActivationTap(path, rules=RULES)
    meter = Meter(tap, disk)
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[tap, meter], **dict.fromkeys(off, False)
    )
    trainer.fit(Model(), DataLoader(range(steps), batch_size=None, collate_fn=batch_of))
    return meter.readings, time.perf_counter() - meter.readings[0].time


def report_tenths(readings):
    """Print each tenth, and return the last one's rate and memory against the first's."""
    table = Table("tenth", "MB/s", "size on disk", "waited, s", "peak memory, MiB", box=None)
    steps, rates, peaks = len(readings) - 1, [], []
    for tenth in range(10):
        own = readings[steps * tenth // 10 : steps * (tenth + 1) // 10 + 1]
        seconds, recorded, written, waited, _ = (
            b - a for a, b in zip(own[0], own[-1], strict=True)
        )
        rates.append(recorded / seconds / 1e6)
        peaks.append(max(reading.resident for reading in own) / 2**20)
        cells = f"{rates[-1]:.0f}", f"{written / recorded:.2f}", f"{waited:.1f}"
        table.add_row(str(tenth + 1), *cells, f"{peaks[-1]:.0f}")
    Console().print(table)
    return rates[-1] / rates[0], peaks[-1] / peaks[0]


def is_reproduced(run, step):
    """Train up to a step from the state before it, with no hook, and compare its records."""
    model, start = Model(), step - step % STATE_EVERY
    optimizer = model.configure_optimizers()
    model.load_state_dict(run.state_dict(start))
    optimizer.load_state_dict(run.optimizer_state_dict(start))
    for earlier in range(start, step):
        model.training_step(batch_of(earlier)).backward()
        optimizer.step()
        optimizer.zero_grad()
    net, text = model.net, batch_of(step)
    before = net.up(net.embed(text[:, :-1]))
    after = net.relu(before)
    loss = nn.functional.cross_entropy(net.down(after).float(), text[:, -1])
    expected = {
        "output/net.up": before,
        "output_grad/net.relu": torch.autograd.grad(loss, after)[0],
        "loss/loss": loss,
        "batch/0": text,
    }
    return all(bits(run[f"train/{name}"].tensor(step)) == bits(x) for name, x in expected.items())


def bits(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes()


def check(path, steps):
    """Print what reading finds, and return whether all is there and right."""
    start = time.perf_counter()
    run = open_run(path)
    opened = time.perf_counter()
    stream = run["train/output/net.up"]
    stream.read(steps - 1)
    read = time.perf_counter()
    problems = list(verify.problems(reader_of(run), lambda count: None))
    verified = time.perf_counter()
    sampled = sorted({0, steps - 1, *random.Random(0).sample(range(steps), SAMPLES)})
    wrong = [step for step in sampled if not is_reproduced(run, step)]
    losses = run["train/loss/loss"][:]
    print(
        f"files: {sum(len(files) for _, _, files in os.walk(path))}",
        f"open: {1e3 * (opened - start):.1f} ms; first record: {1e3 * (read - opened):.1f} ms",
        f"verify: {verified - read:.0f} s, {len(problems)} problems",
        *problems,
        f"trained again: {len(sampled)} steps, of which these differ: {wrong}",
        f"loss: {losses[0]:.2f} at first, {losses[-1]:.2f} at last",
        sep="\n",
    )
    return not problems and not wrong and stream.steps == list(range(steps))


def measure(path, gigabytes, disk):
    """Record and print the run. Return its number of steps, and whether it met its targets."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.manual_seed(0)
    steps = max(SAMPLES, int(gigabytes * 1e9 // STEP_BYTES) + 1)
    readings, seconds = record(path, steps, disk)
    done, on_disk = len(readings) - 1, rounds.bytes_in(Path(path))
    print(f"{readings[-1].recorded / 1e9:.1f} GB in {done} steps and {seconds:.0f} s,", end=" ")
    print(f"{on_disk / 1e9:.1f} GB on disk")
    if done < steps:
        print(f"That is all that fits {disk / 1e9:.1f} GB of disk")
    rate, growth = report_tenths(readings)
    print(f"last tenth against first: rate {rate:.2f} (target: {LEAST_RATE} or more),", end=" ")
    print(f"memory {growth:.2f} (target: {MOST_GROWTH} or less)", flush=True)
    return done, done == steps and rate >= LEAST_RATE and growth <= MOST_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=100, help="how much to record")
    parser.add_argument("--disk", type=float, default=75, help="stop at so many GB on disk")
    parser.add_argument("--folder", default=".", help="where the run is kept meanwhile")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    disk = min(arguments.disk * 1e9, 0.8 * shutil.disk_usage(arguments.folder).free)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        done, is_met = measure(f"{folder}/run.zarr", arguments.gigabytes, disk)
        is_right = check(f"{folder}/run.zarr", done)
    return int(not (is_right and is_met))


if __name__ == "__main__":
    sys.exit(main())
