"""How well `compare` tells planted bugs from harmless changes.

    python benchmarks divergence [bugs] [harmless] [unstable] [--seeds START STOP]

The trainings and the bugs are those of tests/compare. The judgement was tuned on seeds below 1000.
The results don't depend on the machine's speed, so more seeds can run beside other work. The exit
status is 1 if a bug is missed, or if there is a false alarm.
"""

import argparse
import tempfile
from collections import Counter
from contextlib import chdir
from functools import partial

import torch
from rig import rounds

from lightning_tap import compare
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


def scratch():
    return tempfile.TemporaryDirectory(dir=".")


def bugs(seeds, arguments, verdicts):
    found = Counter()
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


def harmless(seeds, arguments, verdicts):
    counts = {
        (change, label): Counter() for change in arguments.changes for label in arguments.rules
    }
    for seed in seeds:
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


def unstable(seeds, arguments, verdicts):
    optimizer, counts = partial(torch.optim.SGD, momentum=0.9), Counter()
    for seed in seeds:
        for lr in (0.25, 0.4):
            run = partial(train, seed=seed, rules=BLOCKS, optimizer=optimizer, lr=lr, steps=50)
            with scratch() as folder:
                result = compare(run(f"{folder}/a"), run(f"{folder}/b", pieces=2))
            counts[result.verdict] += 1
            counts["cut short"] += result.incomparable_from is not None
    what = f"False alarms, unstable training ({dict(+counts)})"
    verdicts.note(what, [counts["diverged"]], at_most=0, digits=0)


PARTS = {"bugs": (bugs, 1), "harmless": (harmless, 2), "unstable": (unstable, 5)}
"""Each with its number of seeds, unless others are given."""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--seeds", type=int, nargs=2, help="start and stop")
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--model", choices=MODELS, default="gelu")
    parser.add_argument("--steps", type=int, default=8)
    arguments, verdicts = parser.parse_args(), rounds.Verdicts()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for part, count in map(PARTS.get, arguments.parts or PARTS):
            part(range(*arguments.seeds or (1000, 1000 + count)), arguments, verdicts)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
