"""How much training time statistics and per-sample gradient norms add, in one run.

    python benchmarks summaries

A small transformer trains on one thread. Statistics are taken of the outputs of its layers and of
their gradients, at every step. The methods are interleaved. Steps are timed after a few to warm up,
and the time to open the run, warm up and close it is shown by itself.
The exit status is 1 if a target is missed.
"""

import argparse
import math
import statistics
import warnings
from dataclasses import replace

import torch
from rig import jobs, ways
from rig.rounds import Verdicts, compare, ratios, show, spread

JOBS = {
    "large": replace(jobs.LARGE, steps=22, warm_up=2),
    "small": replace(jobs.SMALL, steps=160, warm_up=10),
}
HAND, MOMENTS, STATS = "four statistics by hand", "reduce: moments", "reduce: stats"
NORM_LAYERS, ALL_LAYERS = "sample_grad_norm, norm layers", "sample_grad_norm, all layers"
MOMENTS_TARGETS = {"large": 2 / 3, "small": 1}  # of the time that the hooks by hand add
NORM_TARGETS = {NORM_LAYERS: 0.03, ALL_LAYERS: 0.35}  # of a step with large tensors


class ByHand(ways.Hooks):
    """The hooks that people write, which keep their numbers in memory."""

    def __init__(self, *given):
        super().__init__(*given)
        self.rows = []

    def take(self, name, tensor):
        numbers = tensor.mean(), tensor.std(), tensor.abs().max(), tensor.norm()
        self.rows.append((name, self.number, *(number.item() for number in numbers)))


def tap(**settings):
    return type("Tap", (ways.Tap,), {"settings": settings, "read": None})


WAYS = {
    ways.NO_RECORDING: ways.NoRecording,
    HAND: ByHand,
    MOMENTS: tap(reduce="moments"),
    STATS: tap(reduce="stats"),
    NORM_LAYERS: tap(layers="type:LayerNorm", record="sample_grad_norm"),
    ALL_LAYERS: tap(layers="**", record="sample_grad_norm"),
}


def report(size, job, timings, verdicts):
    plain = timings[ways.NO_RECORDING]
    times = {label: ratios(own, plain, "loop") for label, own in timings.items()}
    steps = job.steps - job.warm_up
    step = statistics.median(timing.loop for timing in plain.values()) / steps
    title = f"{size}: {steps} steps of {1000 * step:.1f} ms; median (quartiles)"
    rows = [
        (label, spread(times[label]), spread(timing.total - timing.loop for timing in own.values()))
        for label, own in timings.items()
    ]
    show(title, ["method", "time against no recording", "seconds outside those steps"], rows)
    by_hand = statistics.median(times[HAND]) - 1  # In a short, noisy run it may seem to be free.
    shares = [(ratio - 1) / by_hand if by_hand > 0 else math.inf for ratio in times[MOMENTS]]
    verdicts.note("What moments add, over what the hooks add", shares, MOMENTS_TARGETS[size])
    if size == "large":
        for label, target in NORM_TARGETS.items():
            added = [ratio - 1 for ratio in times[label]]
            verdicts.note(f"What {label} adds to a step", added, target, digits=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, help="by default 20 large ones, or 150 small ones")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)  # A parameter that is left out would cost nothing.
    verdicts = Verdicts()
    for size in arguments.sizes:
        job = JOBS[size]
        job = replace(job, steps=job.warm_up + arguments.steps) if arguments.steps else job
        report(size, job, compare(job, WAYS, arguments.rounds)[0], verdicts)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
