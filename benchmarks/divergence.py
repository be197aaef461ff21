"""How well `compare` tells bugs from rounding, and what fingerprints and comparing cost.

    python benchmarks/divergence.py bugs --seeds 1000 1005
    python benchmarks/divergence.py harmless --seeds 1000 1020
    python benchmarks/divergence.py unstable --seeds 1000 1100
    python benchmarks/divergence.py cost
    python benchmarks/divergence.py memory

The trainings and the bugs are those of tests/compare. The judgement was tuned on seeds below 1000.
The exit status is 1 if a bug or a target is missed, or if there is a false alarm.
"""

import argparse
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from rig import jobs, rounds, ways

from lightning_tap import DataSaver, compare

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.compare.bugs import BUGS
from tests.compare.training import BLOCKS, FINGERPRINTS, LATE, MODELS, WHOLE, train
from tests.support.ranks import fork_ranks

RULES = {"whole": WHOLE, "fingerprints": FINGERPRINTS}
CHANGES = {
    "sums": {"pieces": 2},
    "bfloat16": {"autocast": True},
    "compiled": {"compiled": True},
    "ranks": {"interleaved": True, "sample_id": "idx"},
    "resumed": {"resume_at": 4, "pieces": 2},
}


class TapFingerprints(ways.Tap):
    settings = (("reduce", "fingerprint"),)
    read = None


def scratch():
    return tempfile.TemporaryDirectory(dir=".")


def bugs(arguments, verdicts):
    found, seeds = Counter(), range(*arguments.seeds)
    for seed in seeds:
        for label in arguments.rules:
            rules = RULES[label]
            with scratch() as folder:
                a = train(f"{folder}/a", seed, rules=rules, steps=LATE + 2)
                for number, (name, bug) in enumerate(BUGS.items()):
                    if rules is WHOLE or bug.is_in_a_layer:
                        options = {"pieces": 2, "bug": bug.plant, "steps": bug.step + 1}
                        first = compare(
                            a, train(f"{folder}/{number}", seed, rules=rules, **options)
                        ).first
                        place = first and (first.step, first.stream.removesuffix("@fingerprint"))
                        found[name, label] += place == (bug.step, bug.stream)
                        if place != (bug.step, bug.stream):
                            print(f"{name}, {label}, seed {seed}: {first}")
    for (name, label), count in found.items():
        verdicts.note(f"Seeds that find {name} ({label})", [count], at_least=len(seeds), digits=0)


def harmless(arguments, verdicts):
    counts = {
        (change, label): Counter() for change in arguments.changes for label in arguments.rules
    }
    for seed in range(*arguments.seeds):
        for label in arguments.rules:
            rules = RULES[label]
            with scratch() as folder:
                run = partial(
                    train, seed=seed, rules=rules, model=arguments.model, steps=arguments.steps
                )
                a = run(f"{folder}/a", sample_id="idx")
                for change in arguments.changes:
                    changed = partial(run, b := f"{folder}/{change}", **CHANGES[change])
                    if change == "ranks":
                        fork_ranks(lambda rank, changed=changed: changed(), 2)
                    else:
                        torch.compiler.reset()  # or torch stops compiling after a few models
                        changed()
                    result = compare(a, b)
                    counts[change, label][result.verdict] += 1
                    counts[change, label]["cut short"] += result.incomparable_from is not None
                    if result.first:
                        print(f"{change}, {label}, seed {seed}: {result}")
    for (change, label), own in counts.items():
        what = f"False alarms, {change} ({label}; {dict(+own)})"
        verdicts.note(what, [own["diverged"]], at_most=0, digits=0)


def unstable(arguments, verdicts):
    optimizer, counts = partial(torch.optim.SGD, momentum=0.9), Counter()
    for seed in range(*arguments.seeds):
        for lr in (0.25, 0.4):
            run = partial(train, seed=seed, rules=BLOCKS, optimizer=optimizer, lr=lr, steps=50)
            with scratch() as folder:
                result = compare(run(f"{folder}/a"), run(f"{folder}/b", pieces=2))
            counts[result.verdict] += 1
            counts["cut short"] += result.incomparable_from is not None
    what = f"False alarms, unstable training ({dict(+counts)})"
    verdicts.note(what, [counts["diverged"]], at_most=0, digits=0)


def cost(arguments, verdicts):
    job = replace(jobs.LARGE, steps=arguments.steps)
    chosen = {"plain": ways.NoRecording, "fingerprints": TapFingerprints}
    timings, size = rounds.compare(job, chosen, arguments.rounds)
    print(f"{2 * len(job.layers)} tensors and {size / job.steps / 1e6:.0f} MB in a step")
    ratios = rounds.ratios(timings["fingerprints"], timings["plain"])
    verdicts.note("Time with fingerprints against no recording", ratios, at_most=1.15)


def memory(arguments, verdicts):
    peaks = []
    for streams, steps in ((1, 2), (5, 200), (5, 2000)):
        for name in "ab":
            with DataSaver(name, mode="overwrite", quiet=True) as saver:
                for step in range(steps):
                    x = torch.randn(8, 61, generator=torch.Generator().manual_seed(step))
                    saver.save({f"x{n}": x * (1 + 2e-7 * (name == "b")) for n in range(streams)})
        start = time.process_time()
        records = compare("a", "b").records
        seconds = time.process_time() - start
        tracemalloc.start()
        compare("a", "b")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        if steps > 2:  # the first is a warm-up
            print(
                f"{streams} streams, {steps} steps: {peaks[-1] / 1e6:.1f} MB at most, and "
                f"{records / seconds:.0f} records a CPU second"
            )
    verdicts.note("Memory for 10 times the steps, in times", [peaks[2] / peaks[1]], at_most=2)


def main():
    parts = {part.__name__: part for part in (bugs, harmless, unstable, cost, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs=2, default=(1000, 1020), help="start and stop")
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--model", choices=MODELS, default="gelu")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=12)
    arguments, verdicts = parser.parse_args(), rounds.Verdicts()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        parts[arguments.part](arguments, verdicts)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
