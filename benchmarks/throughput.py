"""How fast and how small `DataSaver` writes, beside TensorStore and the disk's own limit.

    python benchmarks throughput

Nothing trains, so all cores are free. The tensors are the outputs and gradients of every layer in
distilgpt2's blocks for one batch of text, saved again and again: in float32, and rounded to
bfloat16, in which many CPUs would take minutes to compute them. Each writer is timed until its
bytes are synced. It needs Linux, and the exit status is 1 if a target is missed.
"""

import argparse
import math
import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import psutil
import torch
import transformers
from rig import rounds, writers

MODEL, BATCH, TIME = "distilbert/distilgpt2", 8, 128
LIMIT, RIVAL = "bare direct writes", "TensorStore"
LARGEST_SIZE = {"float32": 0.85, "bfloat16": 0.70}
FILES_OF_A_RUN = 3  # the root, its own group and a marker
FILES_OF_A_STREAM = 8  # two groups, three arrays' metadata, two tables and a shard


class Turn(NamedTuple):
    """What one writer did in one round. All but the files are per byte of the tensors."""

    gigabytes_per_second: float
    cpu_seconds_per_gigabyte: float
    size: float
    cache_growth: float
    files: int


def load_model(blocks):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    del model.transformer.h[blocks:]
    return model


def real_tensors(model):
    tensors = {}

    def keep(name, module, inputs, output):
        tensors[f"{name}.output"] = output.detach()
        output.register_hook(lambda grad: tensors.update({f"{name}.grad": grad.contiguous()}))

    for name, module in model.transformer.h.named_modules():
        if not (list(module.children()) or isinstance(module, torch.nn.Dropout)):
            module.register_forward_hook(partial(keep, name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(" ".join(topics.values()).split()[: 2 * BATCH * TIME])
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids[: BATCH * TIME]).view(BATCH, TIME)
    model(ids, labels=ids).loss.backward()
    return tensors


def take_turn(write, tensors, steps, folder):
    size = steps * sum(tensor.nbytes for tensor in tensors.values())
    cached, has_ended = [psutil.virtual_memory().cached], threading.Event()

    def watch_cache():
        while not has_ended.wait(0.1):
            cached.append(psutil.virtual_memory().cached)

    watcher = threading.Thread(target=watch_cache, daemon=True)
    watcher.start()
    start, cpu_start = time.perf_counter(), time.process_time()
    read = write(tensors, steps, folder)
    os.sync()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    has_ended.set()
    watcher.join()
    growth = max(*cached, psutil.virtual_memory().cached) - cached[0]
    for number, name in enumerate(list(tensors)[::7] if read else []):
        if not read(name, -number % steps).view(torch.uint8).equal(tensors[name].view(torch.uint8)):
            raise SystemExit(f"{write} has a wrong {name}")
    files = sum(len(names) for _, _, names in os.walk(folder))
    stored = rounds.bytes_in(folder) / size
    return Turn(size / seconds / 1e9, cpu_seconds / size * 1e9, stored, growth / size, files)


def compare(dtype, tensors, ways, gigabytes, count, where):
    """Show and return each writer's turns, and the bytes of one."""
    step_bytes = sum(tensor.nbytes for tensor in tensors.values())
    steps, turns = math.ceil(gigabytes * 1e9 / step_bytes), defaultdict(list)
    for number in range(count):
        for label in list(ways)[:: -1 if number % 2 else 1]:
            with tempfile.TemporaryDirectory(dir=where) as folder:
                os.sync()
                turns[label].append(take_turn(ways[label], tensors, steps, Path(folder)))
    rows = []
    for label, own in turns.items():
        rates, *others = zip(*own, strict=True)
        cpu, size, growth, files = map(statistics.median, others)
        spread = f"{statistics.median(rates):.2f} ({min(rates):.2f} to {max(rates):.2f})"
        rows.append((label, spread, f"{cpu:.2f}", f"{size:.3f}", f"{growth:.2f}", f"{files:.0f}"))
    title = f"{steps * step_bytes / 1e9:.1f} GB of {dtype} in {len(tensors)} streams"
    columns = ["writer", "GB/s (range)", "CPU s/GB", "size", "page cache", "files"]
    rounds.show(f"{title}, {count} rounds", columns, rows)
    return turns, steps * step_bytes


def judge(verdicts, dtype, turns, size, streams):
    def speeds(label, other):
        pairs = zip(turns[label], turns[other], strict=True)
        return [ours.gigabytes_per_second / theirs.gigabytes_per_second for ours, theirs in pairs]

    fast = turns["fast"]
    sizes = [turn.size for turn in fast]
    verdicts.note(f"{dtype}: size with fast", sizes, at_most=LARGEST_SIZE[dtype], digits=3)
    verdicts.note(f"{dtype}: rate of fast over {RIVAL}", speeds("fast", RIVAL), at_least=2)
    if dtype == "float32" and "none" in turns:
        verdicts.note(f"{dtype}: rate of none over the limit", speeds("none", LIMIT), at_least=0.7)
    verdicts.note(f"{dtype}: growth of the page cache", [t.cache_growth for t in fast], at_most=0.1)
    fixed = FILES_OF_A_RUN + FILES_OF_A_STREAM * streams
    more_files = [max(0, turn.files - fixed) / (size / 1e8) for turn in fast]
    verdicts.note(f"{dtype}: further files for each 100 MB", more_files, at_most=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=4, help="the least for each turn")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--blocks", type=int, default=6, help="how many of the model's to keep")
    parser.add_argument("--also", nargs="+", choices=("none", "small"), default=[], help="codecs")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    verdicts, where, count = rounds.Verdicts(), arguments.folder, arguments.rounds
    ours = {name: partial(writers.with_tap, name) for name in ("auto", "fast", *arguments.also)}
    ways = {LIMIT: writers.with_direct_writes, **ours, RIVAL: writers.with_tensorstore}
    computed = real_tensors(load_model(arguments.blocks))
    for dtype in LARGEST_SIZE:
        tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in computed.items()}
        turns, size = compare(dtype, tensors, ways, arguments.gigabytes, count, where)
        judge(verdicts, dtype, turns, size, len(tensors))
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
