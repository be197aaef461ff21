"""A writer that dies at any moment leaves a run whose steps are whole and true."""

import os
import random
import shutil
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from lightning_tap import DataSaver, Recorder, TapError, TapWarning, open_run
from lightning_tap.cli import main
from tests.support.checks import assert_same, start_python
from tests.support.steps import assert_whole, step_of
from tests.support.storage import eventually


def copy_at_each_file_operation(monkeypatch, path, note):
    """Return a list that gets (copy of the run, note()) before and after each change on disk."""
    copies, lock = [], threading.RLock()

    def snapshot():
        place = path.parent / "copies" / str(len(copies))
        shutil.copytree(path, place)
        copies.append((place, note()))

    def watch(name, place):
        operation = getattr(os, name)

        def watched(*args, **kwargs):
            # rmtree names files relative to a folder's descriptor.
            if not (str(args[place]).startswith(str(path)) or "dir_fd" in kwargs):
                return operation(*args, **kwargs)
            with lock:
                if name == "replace":  # the new content is half written
                    content = Path(args[0]).read_bytes()
                    Path(args[0]).write_bytes(content[: len(content) // 2])
                    snapshot()
                    Path(args[0]).write_bytes(content)
                operation(*args, **kwargs)
                snapshot()

        monkeypatch.setattr(os, name, watched)

    for name, place in (("replace", 1), ("mkdir", 0), ("unlink", 0), ("rmdir", 0)):
        watch(name, place)
    return copies


def test_a_kill_at_every_file_operation(monkeypatch, path, capsys, sweep):
    flushed = [0]
    with monkeypatch.context() as patch:
        copies = copy_at_each_file_operation(patch, path, lambda: flushed[0])
        for mode, steps in (("create", range(3)), ("append", range(3, 5)), ("overwrite", range(1))):
            flushed[0] = steps[0]
            with DataSaver(path, mode=mode, host_memory="512KiB", workers=1) as saver:
                for number in steps:
                    saver.save(step_of(number))
                    if number % 2 == 0:
                        saver.flush()
                        flushed[0] = number + 1
    assert len(copies) > 300
    shown = set()
    # The first copy after each flush is always tried, since it has the most to lose.
    flushes = [n for n in range(1, len(copies)) if copies[n][1] != copies[n - 1][1]]
    for place, promised in sweep(copies, one_in=6, always=flushes):
        if (place / "zarr.json").exists():
            count = assert_whole(open_run(place))
            assert main(["verify", str(place)]) == 0, capsys.readouterr().err
        else:
            count = 0
            with pytest.raises(TapError, match="no run at|not a lightning-tap run"):
                open_run(place)
        assert count >= promised
        shown.add(count)
        with DataSaver(place, mode="append", host_memory="512KiB") as saver:
            saver.save(step_of(count))
        assert assert_whole(open_run(place)) == count + 1
        shutil.rmtree(place)
    assert shown == {0, 1, 3, 5}


WRITER = """
    import itertools, sys, time
    from lightning_tap import DataSaver, open_run
    from tests.support.steps import assert_whole, step_of

    path, stall_at = sys.argv[1], int(sys.argv[2])
    with DataSaver(path, mode="append", commit_seconds=0.01, host_memory="1MiB") as saver:
        for number in itertools.count(assert_whole(open_run(path))):
            saver.save(step_of(number))
            print(number, flush=True)
            time.sleep(100 if number == stall_at else 0.002)
"""


@pytest.mark.slow
def test_real_kills_under_a_live_reader(path):
    choose, count = random.Random(0), 0
    for _ in range(5):
        with start_python(WRITER, path, -1) as writer:
            try:
                assert int(writer.stdout.readline()) == count, writer.stderr.read()
                run, before = open_run(path), count
                while count < before + 20:
                    run.refresh()
                    count, earlier = assert_whole(run, since=count), count
                    assert count >= earlier
                time.sleep(choose.random() * 0.05)
            finally:
                writer.kill()
        count, live = assert_whole(open_run(path)), count
        assert count >= live
    assert main(["verify", str(path)]) == 0


@pytest.mark.slow
def test_a_stalled_loop_loses_nothing_to_a_kill(path):
    with start_python(WRITER, path, 2) as writer:
        try:
            assert [writer.stdout.readline() for _ in range(3)][-1] == "2\n"
            eventually(lambda: assert_whole(open_run(path)) == 3)
        finally:
            writer.kill()
    assert assert_whole(open_run(path)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGINT", "forgotten close"])
def test_all_is_committed_when_the_process_is_asked_to_end(path, ending):
    code = """
        import sys, time
        from lightning_tap import DataSaver
        from tests.support.steps import step_of

        saver = DataSaver(sys.argv[1], commit_seconds=1000)
        for number in range(4):
            saver.save(step_of(number))
        print("saved", flush=True)
        sys.stdin.readline()
    """
    with start_python(code, path, stdin=-1) as writer:
        assert writer.stdout.readline() == "saved\n"
        if ending.startswith("SIG"):
            writer.send_signal(getattr(signal, ending))
        else:
            writer.stdin.close()
        assert (writer.wait(60) != 0) == ending.startswith("SIG")
    assert assert_whole(open_run(path)) == 4


def test_sigterm_is_left_as_it_was_found(path):
    with DataSaver(path):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    signal.signal(signal.SIGTERM, print)
    try:
        with DataSaver(path, mode="append"):
            assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Life(RuleBasedStateMachine):
    """A recorder against a list of tensors. A kill is a copy of the folder as it is on disk."""

    def __init__(self, folder):
        super().__init__()
        self.places = (folder / str(number) for number in range(10**6))
        self.path = next(self.places)
        self.saved, self.committed, self.checkpoints, self.ended = [], [], [], []
        self.job, self.jobs = 0, {}  # for each tensor, the job that saved it
        self.start()

    def start(self, resume=None):
        options = {"mode": "append", "commit_seconds": 1000, "host_memory": "1MiB", "quiet": True}
        self.recorder = Recorder(torch.nn.Identity(), self.path, resume=resume, **options)

    @rule(rows=st.integers(0, 40), width=st.sampled_from([3, 700]), half=st.booleans())
    def save(self, rows, width, half):
        self.saved.append(torch.randn(rows, width, dtype=torch.bfloat16 if half else None))
        self.jobs[self.saved[-1]] = self.job
        with self.recorder.step():
            self.recorder.save("x", self.saved[-1])
            self.recorder.save("minus", -self.saved[-1])

    @rule(keep=st.booleans())
    def flush(self, keep):
        if keep:
            self.checkpoints.append((self.recorder.state_dict(), list(self.saved), self.job))
        else:
            self.recorder.flush()
        self.committed = list(self.saved)

    @rule(killed=st.booleans(), checkpoint=st.none() | st.integers(0, 9))
    def end_and_start_again(self, killed, checkpoint):
        if killed:
            vanishing = shutil.ignore_patterns("*.partial")
            self.path = shutil.copytree(self.path, next(self.places), ignore=vanishing)
            self.saved = self.committed
        self.recorder.close()
        self.ended.append(list(self.saved))
        state, self.job, warning = None, len(self.ended), nullcontext()
        if checkpoint is not None and self.checkpoints:
            state, earlier, self.job = self.checkpoints[checkpoint % len(self.checkpoints)]
            if all(self.jobs[tensor] == self.job for tensor in set(self.saved) - set(earlier)):
                self.saved = earlier
            else:  # a job supersedes only its own steps
                warning = pytest.warns(TapWarning, match="that another job recorded")
        self.saved, self.committed = list(self.saved), list(self.saved)
        with warning:
            self.start(state)

    @invariant()
    def shows_what_was_committed(self):
        self.compare(open_run(self.path), self.committed)

    def compare(self, run, tensors):
        assert len(run.streams) == (2 if tensors else 0)
        for name in run.streams:
            assert run[name].index["step"].tolist() == list(range(len(tensors)))
            for step, tensor in enumerate(tensors):
                assert_same(run[name].tensor(step), tensor if name.endswith("x") else -tensor)

    def teardown(self):
        self.recorder.close()
        for attempt, tensors in enumerate([*self.ended, self.saved]):
            self.compare(open_run(self.path, attempt=attempt), tensors)


def test_any_life_of_saves_flushes_kills_and_resumes(tmp_path_factory):
    run_state_machine_as_test(
        lambda: Life(tmp_path_factory.mktemp("life")),
        settings=settings(max_examples=30, stateful_step_count=25),
    )


def test_commits_go_on_while_training_is_in_the_middle_of_a_record(path):
    class Slow(torch.Tensor):
        def detach(self):  # the copy begins with this
            if copied:  # the first call is before the step
                eventually(lambda: assert_whole(open_run(path)) == 2)
            copied.append(True)
            return super().detach()

    copied = []
    with DataSaver(path, commit_seconds=0.3) as saver:
        for number in range(2):
            saver.save(step_of(number))
        saver.save({**step_of(2), "wide": step_of(2)["wide"].as_subclass(Slow)})
    assert len(copied) > 1
    assert assert_whole(open_run(path)) == 3
