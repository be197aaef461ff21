"""The flight recorder, on values that tell their step."""

import itertools
import math
import random
import re
import signal

import pytest
import torch
from torch import nn

from lightning_tap import ConfigError, Recorder, TapWarning, open_run
from tests.support import gpu
from tests.support.checks import assert_same, files_of, run_python
from tests.support.signals import signal_at_call

NAME = "train/output/self"


def value(step, width=1000):
    return torch.arange((2 + step % 3) * width, dtype=torch.float32).reshape(-1, width) + step


def fly(path, losses, manual=(), width=1000, each=None, window=None, **settings):
    model, window = nn.Identity(), {"before": 3, "after": 2, **(window or {})}
    with Recorder(model, path, layers="self", window=window, **settings) as recorder:
        for step, loss in enumerate(losses):
            with recorder.step():
                model(x := value(step, width))
                x.zero_()
                recorder.loss(torch.tensor(loss))
                if step in manual:
                    recorder.trigger()
                if each:
                    each(recorder, step)
    return recorder


def dumped(path, width=1000):
    """Return the steps that the run shows, having checked their values."""
    run = open_run(path)
    steps = run[NAME].index["step"].tolist() if NAME in run else []
    for step in steps:
        assert_same(run[NAME].tensor(step), value(step, width))
    return steps


def reasons(path):
    return [(trigger["step"], trigger["reason"]) for trigger in open_run(path).triggers]


def test_nothing_touches_the_disk_until_a_trigger(path):
    recorder = fly(path, [1.0] * 30, each=lambda recorder, _: recorder.flush())
    assert all(file.name == "zarr.json" and "train" not in file.parts for file in files_of(path))
    assert (recorder.stats.bytes_written, reasons(path)) == (0, [])


@pytest.mark.parametrize("simulated", [False, True])
def test_a_small_window_takes_little_memory(monkeypatch, path, simulated):
    if simulated:
        gpu.World(monkeypatch, 0)
    window, device_memory = {"before": 1, "after": 0}, 64 << 10
    recorder = fly(path, [1.0] * 1000, width=1, window=window, device_memory=device_memory)
    slab = 0 if simulated else 512 << 10  # the smallest, through which the CPU's records pass
    assert 0 < recorder.stats.peak_host_bytes - slab < (100 << 10 if simulated else 2 << 10)


def test_a_trigger_writes_the_steps_around_it(path):
    fly(path, [1.0] * 30, manual=[10])
    assert dumped(path) == [7, 8, 9, 10, 11, 12]
    assert open_run(path).triggers == [
        {"stage": "train", "step": 10, "rank": 0, "attempt": 0, "reason": "manual"}
        | {"first_step": 7, "last_step": 12}
    ]


@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_any_triggers_give_the_union_of_their_windows(path, monkeypatch, seed, simulated):
    if simulated:
        world = gpu.World(monkeypatch, seed)
    chance = random.Random(seed)
    before, after, width = chance.randrange(5), chance.randrange(4), chance.choice([1, 37, 4000])
    manual = chance.sample(range(40), chance.randint(1, 6))
    window, memory = {"before": before, "after": after}, 1 << 20

    def each(recorder, step):
        if chance.random() < 0.1:
            recorder.flush()

    recorder = fly(
        path, [1.0] * 40, manual, width, each, window, host_memory=memory, device_memory="64KiB"
    )
    wanted = [s for s in range(40) if any(-before <= s - m <= after for m in manual)]
    assert dumped(path, width) == wanted
    assert reasons(path) == [(step, "manual") for step in sorted(manual)]
    assert recorder.stats.peak_host_bytes <= memory
    if simulated:
        assert {thread.name for thread in world.synchronizing_threads} == {"tap-download"}


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_run_that_stays_bad_triggers_once(path, bad):
    fly(path, [1.0] * 10 + [bad] * 20 + [1.0] * 5 + [bad])
    assert reasons(path) == [(10, "non-finite loss"), (35, "non-finite loss")]
    assert dumped(path) == [*range(7, 13), *range(32, 36)]


@pytest.mark.parametrize(("spike", "steps"), [(10, [60]), (4, [40, 60]), (100, []), ("off", [])])
def test_what_is_a_spike_can_be_adjusted(path, spike, steps):
    chance = random.Random(0)
    losses = [5 - step / 100 + chance.gauss(0, 0.1) for step in range(80)]
    losses[20], losses[40], losses[60] = 0.1, 6.5, 12
    fly(path, losses, window={"spike": spike})
    assert reasons(path) == [(step, "loss spike") for step in steps]


def test_dumps_are_capped_and_spikes_leave_the_last_for_the_end(path):
    losses = [100.0 if step % 10 == 9 else 1.0 for step in range(45)] + [math.nan]
    with pytest.warns(TapWarning, match="used up its 3 dumps.*raise max_dumps"):
        fly(path, losses, window={"before": 1, "after": 0, "max_dumps": 3})
    assert dumped(path) == [8, 9, 18, 19, 44, 45]
    assert [t["first_step"] for t in open_run(path).triggers] == [8, 18, None, None, 44]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_is_a_trigger(path, error):
    def each(recorder, step):
        if step == 9:
            raise error

    with pytest.raises(error):
        fly(path, [1.0] * 20, each=each)
    assert (dumped(path), reasons(path)) == ([6, 7, 8, 9], [(9, "exception")])
    assert open_run(path).partial_steps == {"train": [9]}


def test_a_dump_shows_whole_or_not_at_all(path):
    def each(recorder, step):
        recorder.flush()
        assert dumped(path) == ([7, 8, 9, 10, 11, 12] if step > 12 else [])

    fly(path, [1.0] * 15, manual=[10], each=each)


@pytest.mark.slow
def test_a_kill_within_a_dump_leaves_the_earlier_ones(path):
    code = """
        import os, sys
        from tests.write.test_window import fly

        def each(recorder, step):
            recorder.flush()
            if step == 22:
                os._exit(9)

        fly(sys.argv[1], [1.0] * 30, manual=[5, 20], each=each, host_memory="1MiB")
    """
    run_python(code, path, status=9)
    assert (dumped(path), reasons(path)) == ([2, 3, 4, 5, 6, 7], [(5, "manual")])


@pytest.mark.parametrize("width", [20_000, 200_000])
def test_a_window_that_does_not_fit_names_the_memory_that_it_needs(path, width):
    with pytest.raises(ConfigError, match="window doesn't fit") as error:
        fly(path, [1.0] * 12, width=width, host_memory="1MiB", window={"before": 8})
    needed = re.search("host_memory='(.*?)'", str(error.value))[1]
    steady = {"width": width, "window": {"before": 8}, "mode": "overwrite"}
    fly(path, [1.0] * 12, manual=[9], host_memory=needed, **steady)
    assert dumped(path, width) == list(range(1, 12))


def test_with_on_error_warn_a_window_holds_what_fits(path):
    with pytest.warns(TapWarning, match="holds as many steps as fit"):
        fly(
            path, [1.0] * 20, [15], 20_000, None, {"before": 8}, host_memory="1MiB", on_error="warn"
        )
    steps = dumped(path, 20_000)
    assert 7 < steps[0] < 15 and steps == list(range(steps[0], 18))


def test_other_rules_go_on_beside_it(path):
    rules = [{"layers": "self", "every": 4}, {"record": "loss"}]
    fly(path, [1.0] * 20, manual=[10], rules=rules)
    assert dumped(path) == [0, 4, 7, 8, 9, 10, 11, 12, 16]
    assert open_run(path)["train/loss/loss"].steps == list(range(20))


def train(path, poisoned, scaler, **rule):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    given = {"optimizers": optimizer, "layers": "self", "window": {"before": 1, "after": 0}}
    with Recorder(model, path, **given, **rule) as recorder:
        for step in range(8):
            with recorder.step():
                optimizer.zero_grad()
                output = model(torch.ones(2, 4))
                if step == poisoned:
                    output.register_hook(lambda gradient: gradient * math.inf)
                recorder.loss(torch.tensor(1.0))
                scaler.scale(output.sum()).backward()
                scaler.step(optimizer)
                scaler.update()


@pytest.mark.parametrize("record", ["output", "param_grad"])
def test_a_bad_gradient_is_a_trigger_whatever_is_recorded(path, record):
    train(path, 5, torch.amp.GradScaler("cpu", enabled=False), record=record)
    assert reasons(path) == [(5, "non-finite gradient")]


@pytest.mark.parametrize("record", ["output", "output_grad", "param_grad"])
def test_an_overflow_that_the_scaler_skips_is_no_trigger(path, record):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    train(path, 5, scaler, record=record)
    assert (scaler.get_scale(), reasons(path)) == (4, [])


@pytest.mark.slow
def test_a_signal_handler_can_trigger_at_any_call_of_a_step(tmp_path, sweep):
    rules = [{"layers": "self", "window": {"before": 9}}, {"layers": "self", "record": "input"}]
    earlier = signal.signal(signal.SIGUSR1, lambda *_: recorder.trigger())
    try:
        for call in sweep(itertools.count(), one_in=3, always=[20]):
            model, path, was_sent = nn.Identity(), tmp_path / str(call), []
            with Recorder(model, path, rules=rules, quiet=True) as recorder:
                for step in range(3):
                    at = call if step == 1 else -1
                    with signal_at_call(at, signal.SIGUSR1, "lightning_tap.write") as sent:
                        with recorder.step():
                            model(value(step))
                    was_sent += sent
            if not was_sent:
                break
            assert dumped(path) == [0, 1, 2], was_sent
            assert open_run(path)["train/input/self"].index["step"].tolist() == [0, 1, 2], was_sent
            assert reasons(path) in ([(0, "manual")], [(1, "manual")]), was_sent
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert call > 20


def test_a_trigger_needs_a_window(path):
    with Recorder(model := nn.Identity(), path, layers="self") as recorder, recorder.step():
        model(value(0))
        with pytest.raises(ConfigError, match="add window"):
            recorder.trigger()
