"""How much training time each way of recording adds, in one run.

    python benchmarks overhead [--sizes large small]

A small transformer trains on one thread. Every way stores the same tensors: the outputs of its
layers and their gradients. The ways take turns in each round, and a way's clock stops when its last
byte is synced to the disk. Then every tensor that it stored is checked. The exit status is 1 if a
target is missed.
"""

import argparse
import math
import statistics
from dataclasses import replace

import torch
from rig import jobs, ways
from rig.rounds import Verdicts, compare, let_memory_cool, ratios, show, spread, warm_the_cache

JOBS = {"large": jobs.LARGE, "small": jobs.SMALL}
TARGETS = {"large": 0.75, "small": 0.5}  # of the time that the best torch.save way adds
LARGE_AGAINST_BLOCKING = 0.25
IN_EVERY_ROUND = (ways.NO_RECORDING, ways.TAP, ways.THREADED, ways.BLOCKING)


def added(timings, label, other):
    """Return, for each round, what one way adds over what another adds in the median round."""
    ours, theirs = (ratios(timings[way], timings[ways.NO_RECORDING]) for way in (label, other))
    cost = statistics.median(theirs) - 1  # in a short, noisy run it may seem to cost nothing
    return [(ratio - 1) / cost if cost > 0 else math.inf for ratio in ours]


def report(size, job, timings, recorded, verdicts):
    plain = timings[ways.NO_RECORDING]
    step = statistics.median(timing.total for timing in plain.values()) / job.steps
    title = (
        f"{size}: {2 * len(job.layers)} tensors and {recorded / job.steps / 1e6:.1f} MB in a step "
        f"of {1000 * step:.1f} ms; {job.steps} steps; median (quartiles)"
    )
    rows = []
    for label, own in timings.items():
        # Over all rounds, since `auto` compresses less in those where the worker falls behind.
        on_disk = spread(timing.stored_bytes / recorded for timing in own.values())
        rows.append((label, spread(ratios(own, plain)), on_disk, str(len(own))))
    show(title, ["way", "time against no recording", "size on disk", "rounds"], rows)
    saves = (ways.THREADED, ways.BLOCKING)
    best = min(saves, key=lambda label: statistics.median(ratios(timings[label], plain)))
    what = "What the tap adds, over what {} adds".format
    verdicts.note(what(best), added(timings, ways.TAP, best), TARGETS[size])
    if size == "large":
        shares = added(timings, ways.TAP, ways.BLOCKING)
        verdicts.note(what(ways.BLOCKING), shares, LARGE_AGAINST_BLOCKING)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=JOBS, default=["large"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="by default 20 large ones, or 200 small ones")
    parser.add_argument("--warm", action="store_true", help="warm the page cache for each turn")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    verdicts, others = Verdicts(), ways.WAYS.keys() - IN_EVERY_ROUND
    level = warm_the_cache if arguments.warm else let_memory_cool
    for size in arguments.sizes:
        job = replace(JOBS[size], steps=arguments.steps or JOBS[size].steps)
        measured = compare(
            job, ways.WAYS, arguments.rounds, arguments.folder, seldom=others, level=level
        )
        report(size, job, *measured, verdicts)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
