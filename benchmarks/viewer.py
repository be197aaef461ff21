"""The viewer on a large run: the time to its first screen and to a tensor, and its memory.

The run has 2,000 streams of whole tensors, which is the hardest case: every cell of a heat map has
to be computed from them. The first screen has the loss and the first cells of a heat map. The run
is read from the disk, not the page cache. This needs Linux, Chromium, 20 GB and several minutes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import expect
from rig.rounds import Verdicts

from tests.support.browser import Tab, chromium

STEPS = 100
FIRST_SCREEN, TENSOR = "from the URL to the first screen", "a tensor of 25 MB"
HAS_CELLS = "view?.model.renderers.at(-1).data_source.get_length() > 0"


def record(path, layers):
    """Record 150 kB for each layer and step, and twice 25 MB for the head."""
    import torch

    from lightning_tap import Recorder

    blocks = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(layers)))
    model = torch.nn.ModuleDict({"blocks": blocks, "head": torch.nn.Identity()})
    rules = [{"layers": ["blocks.*", "head"], "record": ["input", "output"]}, {"record": "loss"}]
    hidden, logits = torch.randn(4, 37, 128), torch.randn(1, 128, 50_000)
    with Recorder(model, path, rules=rules) as recorder:
        for step in range(STEPS):
            with recorder.step():
                model.blocks(hidden.mul_(1.01))
                model.head(logits.mul_(1.01))
                recorder.loss(torch.tensor(1 / (1 + step)))


def drop_from_page_cache(path):
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def visit(browser, path):
    """Start the command and click through the page. Return what that took, and the peak memory."""
    tab, seconds = Tab(browser, height=1000), {}

    def clocks():
        return np.array([time.perf_counter(), sum(server.cpu_times()[:2])])

    def wait_until(chart, expression):
        while not tab.ask(chart, expression):
            time.sleep(0.05)

    command = [sys.executable, "-m", "lightning_tap", "view", path, "--no-browser"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            start = clocks()
            url = server.stdout.readline().strip()
            seconds["from the command to its URL"] = clocks() - start
            start = clocks()
            tab.page.goto(url)
            wait_until("loss", HAS_CELLS)
            wait_until("output", HAS_CELLS)
            seconds[FIRST_SCREEN] = clocks() - start
            tab.settle()
            seconds["from the URL to two full heat maps"] = clocks() - start

            start = clocks()
            tab.page.locator(".stream select").select_option(label="head")
            wait_until("tensor", "view.model.renderers[0].data_source.get_length() > 0")
            seconds[TENSOR] = clocks() - start
            tab.click("tensor", 20_000, 50)
            tab.shows("Unit [")
            tab.click("loss", STEPS // 2)
            tab.shows("usual range")
            tab.settle()
            seconds["its curves, histogram and unit, and explain"] = clocks() - start
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            server.terminate()
    tab.page.close()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=999, help="999 make 2,000 streams and 20 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the run here, and use one that is there")
    options = parser.parse_args()
    expect.set_options(timeout=600_000)  # explain reads 29 steps of every stream
    with tempfile.TemporaryDirectory() as temporary, chromium() as browser:
        path = (options.folder or Path(temporary)) / "viewer.zarr"
        if not path.exists():
            record(path, options.layers)
        rounds = []
        for _ in range(options.rounds):
            drop_from_page_cache(path)
            rounds.append(visit(browser, path))
    seconds = {label: np.array([own[label] for own, _ in rounds]) for label in rounds[0][0]}
    print(f"{'Seconds':<46}{'elapsed':>9}{'server CPU':>12}")
    for label, each in seconds.items():
        print("{:<46}{:9.2f}{:12.2f}".format(label, *np.median(each, 0)))
    verdicts = Verdicts()
    verdicts.note(f"Seconds {FIRST_SCREEN}", seconds[FIRST_SCREEN][:, 0], at_most=3)
    verdicts.note(f"Seconds for {TENSOR}", seconds[TENSOR][:, 0], at_most=1)
    verdicts.note("The server's peak memory in GB", [peak / 1e9 for _, peak in rounds], at_most=1)
    return int(bool(verdicts.missed))


if __name__ == "__main__":
    raise SystemExit(main())
