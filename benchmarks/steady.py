"""What each step costs once a run is under way: small tensors, statistics and per-sample norms.

    python benchmarks steady

Each way has its own copy of a small transformer, and records every layer at every step. The ways
take short turns on one thread, so that the machine's drift falls on all alike. The first quarter of
the turns is left out, and so are opening, commits and closing, which `overhead` counts. The CPU
time includes what a way's threads do after its turn. The exit status is 1 if a target is missed.
"""

import argparse
import math
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from rig import jobs, ways
from rig.rounds import Verdicts, Witness, show, spread, train, train_step, wait_until_idle

from lightning_tap import TapWarning

HAND, MOMENTS, STATS = "four statistics by hand", "reduce: moments", "reduce: stats"
NORM_LAYERS, ALL_LAYERS = "sample_grad_norm, norm layers", "sample_grad_norm, all layers"


class ByHand(ways.Hooks):
    """The hooks that people write, which keep their numbers in memory."""

    def __init__(self, *given):
        super().__init__(*given)
        self.rows = []

    def take(self, name, tensor):
        numbers = tensor.mean(), tensor.std(), tensor.abs().max(), tensor.norm()
        self.rows.append((name, self.number, *(number.item() for number in numbers)))


class Tap(ways.Tap):
    settings = (("commit_seconds", 1e6),)  # a commit would fall into the turns of other ways


def reducing(**rule):
    return type("Reducing", (Tap,), {"settings": dict(Tap.settings, **rule), "read": None})


REDUCTIONS = {
    HAND: ByHand,
    MOMENTS: reducing(reduce="moments"),
    STATS: reducing(reduce="stats"),
    "reduce: fingerprint": reducing(reduce="fingerprint"),
    NORM_LAYERS: reducing(layers="type:LayerNorm", record="sample_grad_norm"),
    ALL_LAYERS: reducing(layers="**", record="sample_grad_norm"),
}
SIZES = {  # the job, the steps of a turn, and the ways
    "small": (jobs.SMALL, 10, {ways.BLOCKING: ways.BlockingSave, ways.TAP: Tap, **REDUCTIONS}),
    "large": (jobs.LARGE, 1, REDUCTIONS),
}
TARGETS = {  # the most that a way may add: as a share of what another adds, or of the step
    "small": [(ways.TAP, ways.BLOCKING, 0.4), (MOMENTS, HAND, 0.75)],
    "large": [(MOMENTS, HAND, 0.67), (NORM_LAYERS, None, 0.03), (ALL_LAYERS, None, 0.35)],
}


class Trainee:
    """One copy of the model with one way of recording, and the seconds of each of its turns."""

    def __init__(self, job, make_way, folder):
        folder.mkdir()
        self.model, self.optimizer, self.batches = job.build()
        self.way = make_way(job, self.model, folder)
        self.seconds, self.cpu_seconds = [], []

    def take_turn(self, steps):
        start, cpu_start = time.perf_counter(), time.process_time()
        for step in steps:
            train_step(self.way, self.model, self.optimizer, self.batches[step])
        self.seconds.append(time.perf_counter() - start)
        wait_until_idle()
        self.cpu_seconds.append(time.process_time() - cpu_start)


def measure(job, turn_steps, chosen, where):
    """Train all ways in turns, check what each has stored, and return them by label."""
    witness, _ = train(job, Witness, None)
    chosen = {ways.NO_RECORDING: ways.NoRecording, **chosen}
    with tempfile.TemporaryDirectory(dir=where) as folder:
        trainees = {
            label: Trainee(job, way, Path(folder, str(number)))
            for number, (label, way) in enumerate(chosen.items())
        }
        order = list(trainees.values())
        for start in range(0, job.steps, turn_steps):
            for trainee in order:
                trainee.take_turn(range(start, start + turn_steps))
            order.append(order.pop(0))
        for label, trainee in trainees.items():
            trainee.way.close()
            if trainee.way.read:
                witness.check(label, trainee.way)
            elif isinstance(trainee.way, Tap) and not trainee.way.has_every_step():
                raise SystemExit(f"{label} has not recorded every step")
    return trainees


def report(size, job, turn_steps, trainees, verdicts):
    plain = trainees.pop(ways.NO_RECORDING)
    steady = slice(len(plain.seconds) // 4, None)

    def added(label, clock="seconds"):
        """Divide sums, because a median would leave out work that falls into only some turns."""
        return sum(getattr(trainees[label], clock)[steady]) / sum(getattr(plain, clock)[steady]) - 1

    def added_by_turn(label):
        pairs = zip(trainees[label].seconds[steady], plain.seconds[steady], strict=True)
        return [100 * (ours / bare - 1) for ours, bare in pairs]

    steps = turn_steps * len(plain.seconds[steady])
    title = (
        f"{size}: {2 * len(job.layers)} tensors in a step of "
        f"{1000 * sum(plain.seconds[steady]) / steps:.1f} ms; {steps} steps"
    )
    rows = []
    for label in trainees:
        slower, more_cpu = f"{added(label):.0%}", f"{added(label, 'cpu_seconds'):.0%}"
        rows.append((label, slower, spread(added_by_turn(label), 0), more_cpu))
    show(title, ["way", "slower by", "by turn, %: median (quartiles)", "more CPU time"], rows)
    for label, other, target in TARGETS[size]:
        base = added(other) if other else 1
        share = added(label) / base if base > 0 else math.inf  # noise can make a way seem free
        against = f"what {other} adds" if other else "a step"
        verdicts.note(f"What {label} adds, over {against}", [share], target, digits=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--turns", type=int, default=36, help="of 10 small steps, or a large one")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments, verdicts = parser.parse_args(), Verdicts()
    torch.set_num_threads(1)
    warnings.simplefilter("error", TapWarning)  # a tensor that is left out would cost nothing
    for size in arguments.sizes:
        job, turn_steps, chosen = SIZES[size]
        job = replace(job, steps=arguments.turns * turn_steps)
        report(size, job, turn_steps, measure(job, turn_steps, chosen, arguments.folder), verdicts)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
