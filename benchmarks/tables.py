"""What a table of `moments` of 5,000 streams takes: memory, files, and the reading of one curve.

    python benchmarks tables [--streams 5000] [--steps 100]

The streams are saved as fast as they can be, with `host_memory="64MiB"`. The exit status is 1 if
the process grows by more than that, or a curve reads over a tenth of the table.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from memory import BUDGET, resident_sizes

from lightning_tap import Recorder, open_run


def record(path, streams, steps):
    """Return by how much the process grows."""
    rule = {"record": "custom", "reduce": "moments", "host_memory": BUDGET, "quiet": True}
    names = [f"layer{number}" for number in range(streams)]
    with resident_sizes() as sizes, Recorder(torch.nn.Identity(), path, **rule) as recorder:
        for _ in range(steps):
            with recorder.step():
                for name, tensor in zip(names, torch.randn(streams, 16), strict=True):
                    recorder.save(name, tensor)
    return sizes[1] - sizes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=5000)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        growth = record(folder, options.streams, options.steps)
        sizes = [file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()]
        stream, process = open_run(folder)["train/custom/layer7@moments"], psutil.Process()
        before = process.io_counters().read_chars
        assert len(stream[:]) == options.steps
        share = (process.io_counters().read_chars - before) / sum(sizes)
    print(f"{len(sizes)} files hold {sum(sizes) / 1e6:.0f} MB")
    print(f"Growth of the process: {growth / 2**20:.0f} MiB; at most {BUDGET >> 20}")
    print(f"Share of the table that one curve reads: {share:.3f}; at most 0.1")
    return int(growth > BUDGET or share > 0.1)


if __name__ == "__main__":
    sys.exit(main())
