"""SIGTERM ends a job that records, wherever its main thread is, and loses nothing."""

import asyncio
import os
import signal
import sys
import time

import pytest

from lightning_tap import DataSaver, open_run
from lightning_tap.write import exit_guard
from tests.support.checks import start_python

HANGS = """
    import sys, torch
    from lightning_tap import Recorder

    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    rules = [{"layers": "0"}, {"layers": "1", "window": {"before": 2}}]
    with Recorder(model, sys.argv[1], rules=rules, commit_seconds=1000) as recorder:
        for step in range(6):
            with recorder.step():
                model(torch.tensor([step]))
                if step == 5:
                    print("hangs", flush=True)
                    torch.futures.Future().wait()  # in C++, where no handler runs
"""


@pytest.mark.slow
def test_a_job_that_hangs_in_cpp_writes_its_window_and_ends(path):
    with start_python(HANGS, path) as job:
        try:
            assert job.stdout.readline() == "hangs\n"
            time.sleep(1)
            job.terminate()
            assert job.wait(60) == 128 + signal.SIGTERM
        finally:
            job.kill()
    run = open_run(path)
    assert run["train/output/0"][:].tolist() == [0, 1, 2, 3, 4]
    assert run["train/output/1"][:].tolist() == [2, 3, 4]
    assert [(each["step"], each["reason"]) for each in run.triggers] == [(4, "exception")]


@pytest.mark.parametrize("whose", ["ours", "the user's"])
def test_a_job_that_handles_sigterm_and_goes_on_is_not_ended(monkeypatch, path, whose):
    ended = []
    monkeypatch.setattr(exit_guard, "_HANDLER_SECONDS", 0.1)
    monkeypatch.setattr(os, "_exit", ended.append)
    with DataSaver(path):
        if whose != "ours":
            ours = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(1))
        with pytest.raises(SystemExit):
            signal.raise_signal(signal.SIGTERM)
        time.sleep(0.4)
        if whose != "ours":
            signal.signal(signal.SIGTERM, ours)
    assert (ended, signal.getsignal(signal.SIGTERM)) == ([], signal.SIG_DFL)


def test_an_event_loop_gets_its_signals_while_a_run_is_open_and_afterwards(path):
    async def main():
        arrived = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, arrived.put_nowait, True)
        with DataSaver(path):
            signal.raise_signal(signal.SIGUSR1)
            during = await asyncio.wait_for(arrived.get(), 30)
        signal.raise_signal(signal.SIGUSR1)
        return during, await asyncio.wait_for(arrived.get(), 30)

    assert asyncio.run(main()) == (True, True)
