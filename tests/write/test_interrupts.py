"""Ctrl-C, signals and forks, at the worst moments."""

import inspect
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_tap import DataSaver, Recorder, TapError, TapWarning, open_run
from lightning_tap.write import slabs
from tests.support.checks import assert_same, start_python
from tests.support.gpu import World
from tests.support.steps import assert_whole, step_of
from tests.support.storage import before_each_write, eventually, slow_down


def signal_at_call(number, action):
    """Run `action`, with SIGINT at the given call inside the package; say if it came to that.

    Python runs a handler where a function begins, and where one that is written in C returns.
    """
    calls, sent = itertools.count(), []

    def profile(frame, event, argument):
        if event not in ("call", "c_return") or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # a generator may be being finalized, which drops any exception
        caller = frame.f_back if event == "call" else frame
        if frame.f_back.f_globals.get("__name__") == World.__module__:
            return  # a kernel, on the device
        if (
            caller.f_globals.get("__name__", "").startswith("lightning_tap")
            and next(calls) == number
        ):
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return bool(sent)


def assert_nothing_is_left(path):
    eventually(lambda: not [t for t in threading.enumerate() if t.name.startswith("tap-")], 5)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    DataSaver(path, mode="append").close()  # which needs the lock


@pytest.mark.slow
def test_ctrl_c_at_any_call_of_an_opening_leaves_nothing_behind(tmp_path, sweep):
    DataSaver(tmp_path / "first").close()  # imports what is imported on first use
    for call in sweep(itertools.count(), one_in=8, always=[100]):
        path, opened = tmp_path / str(call), []
        was_sent = signal_at_call(call, lambda: opened.append(DataSaver(path)))  # noqa: B023
        for saver in opened:
            saver.close()
        assert_nothing_is_left(path)
        if not was_sent:
            break
    assert call > 100


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "simulated gpu"])
def test_ctrl_c_at_any_call_of_a_closing_loses_and_leaves_nothing(
    monkeypatch, tmp_path, sweep, device
):
    for call in sweep(itertools.count(), one_in=4, always=[30]):
        if device != "cpu":
            World(monkeypatch, call)
        saver = DataSaver(path := tmp_path / str(call), host_memory="1MiB", device_memory="1MiB")
        saver.save({"x": torch.arange(3)})
        was_sent = signal_at_call(call, saver.close)
        assert open_run(path)["x"].read(0).tolist() == [0, 1, 2], call
        assert_nothing_is_left(path)
        if not was_sent:
            break
    assert call > 30


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "simulated gpu"])
def test_ctrl_c_at_any_call_of_a_save_spoils_no_record(monkeypatch, tmp_path, sweep, device):
    def step(number):  # "turning" opens a new part in step 1, and buffers and chunks fill up
        generator = torch.Generator().manual_seed(number)
        return {
            "turning": torch.randn(2, 4 + min(number, 1), 16, generator=generator),
            "large": torch.randn(3, 700, generator=generator),
            "grouped": torch.randn(2, 3, generator=generator).double(),
        }

    for call in sweep(itertools.count(), one_in=10, always=[100]):
        if device != "cpu":
            World(monkeypatch, call)
        path = tmp_path / str(call)
        with DataSaver(path, host_memory="256KiB", device_memory="64KiB", workers=1) as saver:
            saver.save(step(0))
            interrupted = signal_at_call(call, lambda: saver.save(step(1), step=1))
            for number in (2, 3):
                saver.save(step(number), step=number)
        run = open_run(path)
        for name in step(0):
            assert run[name].steps in ([0, 1, 2, 3], [0, 2, 3]), call
            for number in run[name].steps:
                assert_same(run[name].tensor(number), step(number)[name], call)
        assert len({len(run[name].steps) for name in run}) == 1 or run.partial_steps == {"": [1]}
        if not interrupted:
            break
    assert call > 100


def test_threads_that_save_at_once_get_whole_steps(path):
    with DataSaver(path) as saver, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: saver.save({"x": torch.full((50_000,), n), "n": n}), range(60)))
    run = open_run(path)
    assert sorted(run["n"].read(step) for step in range(60)) == list(range(60))
    assert run["x"][::50_000].tolist() == [run["n"].read(step) for step in range(60)]


def test_a_failure_on_another_thread_leaves_sigterm_as_it_was(monkeypatch, path):
    with DataSaver(path) as saver, ThreadPoolExecutor(1) as pool:
        saver.save(step_of(0))
        before_each_write(monkeypatch, lambda key: 1 / 0)
        assert "ZeroDivisionError" in str(pool.submit(saver.flush).exception())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_first_ctrl_c_while_closing_does_not_cost_the_backlog(monkeypatch, path):
    saver, signals = DataSaver(path), iter([signal.SIGINT])
    for number in range(5):
        saver.save(step_of(number))
    slow_down(monkeypatch, 0.05)
    before_each_write(monkeypatch, lambda key: [os.kill(os.getpid(), s) for s in signals])
    with pytest.raises(KeyboardInterrupt):
        saver.close()
    assert assert_whole(open_run(path)) == 5


def test_a_second_ctrl_c_while_closing_abandons_the_backlog(monkeypatch, path):
    saver, release, signals = DataSaver(path), threading.Event(), iter([signal.SIGINT] * 2)
    saver.save(step_of(0))

    def hang(key):
        for number in signals:
            os.kill(os.getpid(), number)
            time.sleep(0.5)
        release.wait()

    before_each_write(monkeypatch, lambda key: key.startswith("wide") and hang(key))
    try:
        with pytest.raises(KeyboardInterrupt):
            saver.close()
    finally:
        release.set()
    assert not open_run(path).streams
    assert_nothing_is_left(path)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_leaves_the_run_alone(path):
    with DataSaver(path) as saver:
        saver.save(step_of(0))
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(20)
                with pytest.raises(TapError, match="before this process was forked"):
                    saver.save({"note": "from the child"})
                saver.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        saver.save(step_of(1))
    assert assert_whole(open_run(path)) == 2


@pytest.mark.slow
def test_a_suspended_process_does_not_take_its_storage_for_hung(path):
    code = """
        import sys, time, pytest
        from lightning_tap import DataSaver
        from tests.support.steps import step_of
        from tests.support.storage import before_each_write

        def slow(key):
            if key.startswith("wide/rank0/data/c."):
                print("writing", flush=True)
                sys.stdin.readline()

        before_each_write(pytest.MonkeyPatch(), slow)
        with DataSaver(sys.argv[1], stall_seconds=3) as saver:
            saver.save(step_of(0))
    """
    with start_python(code, path, stdin=-1) as writer:
        assert writer.stdout.readline() == "writing\n"
        for number, seconds in ((signal.SIGSTOP, 3.5), (signal.SIGCONT, 0.3)):
            writer.send_signal(number)
            time.sleep(seconds)
        _, err = writer.communicate("\n")
    assert writer.returncode == 0, err
    assert assert_whole(open_run(path)) == 1


@pytest.mark.timeout(30)
@pytest.mark.parametrize("method", ["flush", "close"])
def test_a_signal_handler_that_flushes_in_the_middle_of_a_record_does_not_hang(
    monkeypatch, path, method
):
    move, signals = slabs._move_with_gil, iter([signal.SIGUSR1])

    def signalled_move(*arguments):
        for number in signals:
            signal.raise_signal(number)
        move(*arguments)

    with DataSaver(path, commit_seconds=1000) as saver:
        saver.save(step_of(0))
        monkeypatch.setattr(slabs, "_move_with_gil", signalled_move)
        earlier = signal.signal(signal.SIGUSR1, lambda *_: getattr(saver, method)())
        try:
            saver.save(step_of(1))
        finally:
            signal.signal(signal.SIGUSR1, earlier)
        assert not list(signals)
        eventually(lambda: assert_whole(open_run(path)))
    assert assert_whole(open_run(path)) == 2


def test_a_save_from_a_signal_handler_in_the_middle_of_a_record_is_left_out(monkeypatch, path):
    move, signals = slabs._move_with_gil, iter([signal.SIGUSR1])

    def signalled_move(*arguments):
        for number in signals:
            signal.raise_signal(number)
        move(*arguments)

    monkeypatch.setattr(slabs, "_move_with_gil", signalled_move)
    earlier = signal.signal(signal.SIGUSR1, lambda *_: recorder.save("inner", torch.zeros(9)))
    try:
        with pytest.warns(TapWarning, match="inner is not recorded.*middle of another record"):
            with Recorder(torch.nn.Identity(), path) as recorder, recorder.step():
                recorder.save("outer", torch.arange(9))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert open_run(path).streams == ["train/custom/outer"]
    assert open_run(path)["train/custom/outer"].read(0).tolist() == list(range(9))
