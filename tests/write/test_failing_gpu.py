"""A simulated GPU that dies, hangs or runs out of memory: what has reached the host is kept."""

import gc
import os
import signal
import threading
import time
import warnings
import weakref

import pytest
import torch
from torch import nn

from lightning_tap import DataSaver, Recorder, TapError, TapWarning, open_run
from lightning_tap.write import download, threads, transfer
from tests.support.checks import assert_same
from tests.support.gpu import World, pretend_on
from tests.support.steps import assert_whole, step_of
from tests.support.storage import before_each_write, eventually, slow_down

RULES = [{"layers": "0"}, {"layers": "1", "window": {"before": 3}}]


def value(step):
    return torch.arange(200.0).reshape(2, 100) + step


def steps_of(path, layer):
    run, name = open_run(path), f"train/output/{layer}"
    steps = run[name].index["step"].tolist() if name in run else []
    for step in steps:
        assert_same(run[name].tensor(step), value(step))
    return steps


def start(path, **settings):
    """Record 20 steps, and return once they have left the GPU. None of them is committed."""
    model = nn.Sequential(nn.Identity(), nn.Identity())
    recorder = Recorder(model, path, rules=RULES, **{"commit_seconds": 1000, **settings})
    for step in range(20):
        with recorder.step():
            model(value(step))
    eventually(recorder._recording.writer._arrival())
    return model, recorder


def assert_no_thread_stays():
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tap-")]


@pytest.mark.parametrize("moment", ["before a record", "after a record", "between steps"])
def test_when_training_meets_a_fatal_error_the_finished_steps_are_kept(monkeypatch, path, moment):
    world = World(monkeypatch, 0)
    model, recorder = start(path)
    with warnings.catch_warnings(action="ignore"), pytest.raises(torch.AcceleratorError), recorder:
        if moment == "between steps":
            world.is_dead = True
            world.note_call()
        with recorder.step():
            if moment == "after a record":
                model(value(20))
            world.is_dead = True
            world.note_call()
    assert_no_thread_stays()
    assert steps_of(path, 0) == list(range(20))
    assert steps_of(path, 1)[-3:] == [17, 18, 19]
    assert open_run(path).attempts[0]["states"] == ["failed"]


@pytest.mark.parametrize("finder", ["a copy", "the end of the step", "the download"])
def test_when_the_tap_meets_a_fatal_error_it_raises_and_keeps_them(monkeypatch, path, finder):
    world = World(monkeypatch, 1)
    model, recorder = start(path)
    with pytest.raises(TapError, match="device-side assert.*what was committed"), recorder:
        with recorder.step():
            world.is_dead = finder == "a copy"
            if finder == "the download":
                world.gpu().hang()
            model(value(20))
            world.is_dead = finder != "the download"
        world.is_dead = True
    assert_no_thread_stays()
    assert (steps_of(path, 0), steps_of(path, 1)) == (list(range(20)), [16, 17, 18, 19])
    assert [(t["step"], t["reason"]) for t in open_run(path).triggers] == [(19, "device failure")]


@pytest.mark.parametrize("meanwhile", ["another thread fails", "SIGTERM", "SIGINT"])
def test_nothing_cuts_the_saving_of_the_finished_steps_short(monkeypatch, path, meanwhile):
    world, once = World(monkeypatch, 0), iter([True])
    model, recorder = start(path)

    def fail_too():
        with pytest.raises(TapError, match="device-side assert"):
            recorder._recording.writer.fail(torch.AcceleratorError("device-side assert"))

    def disturb(key):
        if next(once, False):
            if meanwhile.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, meanwhile))
            else:
                fail_too()
            time.sleep(0.2)

    before_each_write(monkeypatch, disturb)
    world.is_dead = True
    with pytest.raises((TapError, SystemExit, KeyboardInterrupt)), recorder, recorder.step():
        model(value(20))
    assert_no_thread_stays()
    assert (steps_of(path, 0), steps_of(path, 1)) == (list(range(20)), [16, 17, 18, 19])


def test_the_buffers_of_a_dead_gpu_are_never_freed(monkeypatch, path):
    world, kept = World(monkeypatch, 0), []
    monkeypatch.setattr(transfer, "never_free", kept.append)
    monkeypatch.setattr(type(world.gpu()), "release_pinned", None)
    _, recorder = start(path)
    world.is_dead = True
    recorder.close()
    assert len(kept) == 1 and steps_of(path, 0) == list(range(20))


def test_a_failure_keeps_no_tensor_of_its_step_alive(monkeypatch, path):
    World(monkeypatch, 0).free_bytes = 0
    with pytest.warns(TapWarning, match="out of memory"), DataSaver(path, on_error="warn") as saver:
        reference = weakref.ref(x := torch.ones(3))
        saver.save({"x": x})
        del x
        gc.collect()
        assert reference() is None


def test_sigterm_ends_a_wait_for_a_staging_buffer_of_a_gpu_that_hangs(monkeypatch, path):
    monkeypatch.setattr(threads, "_SHORT_TIMEOUT_SECONDS", 0.5)
    world, model = World(monkeypatch, 0), nn.Identity()
    recorder = Recorder(model, path, layers="self", reduce="stats", device_memory="64KiB")
    world.gpu().hang()
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGTERM]).start()
    with pytest.warns(TapWarning, match="has not answered"), pytest.raises(SystemExit), recorder:
        for _ in range(300):
            with recorder.step():
                model(value(0))
                recorder.save("x", torch.ones(2000))
    assert_no_thread_stays()


def test_while_a_collective_hangs_the_steps_before_it_are_committed(monkeypatch, path):
    world = World(monkeypatch, 2)
    model, recorder = start(path, commit_seconds=0.05, stall_seconds=1)
    with recorder:
        with recorder.step():
            end_the_hang = world.gpu().hang()
            model(value(20))
        eventually(lambda: steps_of(path, 1))
        assert (steps_of(path, 0), steps_of(path, 1)) == (list(range(20)), [16, 17, 18, 19])
        end_the_hang()  # a slow rank is no error
    assert steps_of(path, 0) == list(range(21))
    assert [t["reason"] for t in open_run(path).triggers] == ["device stalled"]
    assert "tap-commit" not in world.calling_threads


def test_an_exception_ends_the_wait_for_a_gpu_that_hangs(monkeypatch, path):
    monkeypatch.setattr(threads, "_SHORT_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(download, "STALL_SECONDS_ON_EXIT", 0.1)
    world = World(monkeypatch, 3)
    model, recorder = start(path)
    with pytest.warns(TapWarning, match="the GPU has not answered"), pytest.raises(SystemExit):
        with recorder, recorder.step():
            world.gpu().hang()
            model(value(20))
            raise SystemExit  # as the launcher's SIGTERM does
    assert_no_thread_stays()
    assert (steps_of(path, 0), steps_of(path, 1)) == (list(range(20)), [16, 17, 18, 19])


@pytest.mark.parametrize("buffers", [0, 1, 3])
@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_running_out_of_device_memory_is_a_failure_between_whole_steps(
    monkeypatch, path, buffers, on_error
):
    world = World(monkeypatch, buffers, for_cpu=False)
    world.free_bytes = buffers * (64 << 10)
    end_the_hang = world.gpu("cuda:0").hang()  # so that no buffer comes back
    allocate_on = type(world.gpu("cuda:0")).allocate_on

    def allocate(gpu, size, stream):
        if size > world.free_bytes:
            end_the_hang()
        return allocate_on(gpu, size, stream)

    monkeypatch.setattr(type(world.gpu("cuda:0")), "allocate_on", allocate)
    caught = pytest.raises(TapError) if on_error == "raise" else pytest.warns(TapWarning)
    with caught as told, DataSaver(path, device_memory="512KiB", on_error=on_error) as saver:
        for number in range(20):
            step = step_of(number)
            saver.save({"note": step["note"], **step, "wide": pretend_on("cuda:0", step["wide"])})
    (message,) = [told.value] if on_error == "raise" else [each.message for each in told]
    assert "OutOfMemoryError" in str(message) and "Lower device_memory" in str(message)
    assert assert_whole(open_run(path)) == buffers  # each step takes one


@pytest.mark.parametrize("cause", ["storage", "device"])
def test_the_time_that_training_waited_is_told_apart_by_cause(monkeypatch, path, cause):
    world = World(monkeypatch, 0)
    if cause == "storage":
        slow_down(monkeypatch, 0.1)
    else:
        threading.Timer(1.5, world.gpu().hang()).start()
    memory = "1MiB" if cause == "storage" else "64MiB"
    with DataSaver(path, host_memory=memory, device_memory="256KiB", workers=8) as saver:
        for _ in range(9):
            saver.save({"x": torch.ones(32, 1024)})
    stats = saver.stats
    waits = {"storage": stats.storage_wait_seconds, "device": stats.device_wait_seconds}
    assert max(waits, key=waits.get) == cause
    assert stats.wait_seconds == sum(waits.values())
