"""The CUDA path on real hardware."""

import gc
import math
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from lightning_tap import DataSaver, Recorder, TapError, open_run
from lightning_tap.write import transfer
from tests.support import models
from tests.support.checks import assert_same, run_python
from tests.support.stats import assert_stats
from tests.support.storage import eventually

pytestmark = pytest.mark.cuda

STALL_CYCLES = 20_000_000  # about 10 ms


@contextmanager
def synchronizing_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_values_are_exact_with_a_stalled_side_stream(monkeypatch, path):
    copy_to_host = transfer.Cuda.copy_to_host

    def stalled(self, target, source, stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(STALL_CYCLES)
        copy_to_host(self, target, source, stream)

    monkeypatch.setattr(transfer.Cuda, "copy_to_host", stalled)
    start = torch.arange(300_000, dtype=torch.float32).reshape(300, 1000)
    x = start.cuda()
    with DataSaver(path, device_memory="4MiB", host_memory="16MiB") as saver:
        for _ in range(20):
            saver.save({"x": x, "turned": x.T, "on_the_cpu": start})
            x += 1
    run = open_run(path)
    for step in range(20):
        assert_same(run["x"].tensor(step), start + step)
        assert_same(run["turned"].tensor(step), (start + step).T)
        assert_same(run["on_the_cpu"].tensor(step), start)


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(256, 256), nn.Linear(256, 256)
        self.side = torch.cuda.Stream()

    def forward(self, x):
        current = torch.cuda.current_stream()
        self.side.wait_stream(current)
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(STALL_CYCLES)
            right = self.right(x)
        left = self.left(x)
        current.wait_stream(self.side)
        return left, right


def test_values_are_exact_with_a_model_on_two_streams(path):
    model, kept = TwoStreams().cuda(), []
    batches = torch.randn(10, 64, 256, device="cuda")
    rule = {"layers": ["left", "right"], "record": ["output", "output_grad"]}
    with Recorder(model, path, device_memory="1MiB", **rule) as recorder:
        for x in batches:
            with recorder.step():
                left, right = model(x)
                left.retain_grad()
                right.retain_grad()
                (left * right).sum().backward()
            kept.append({"left": left, "right": right})
    torch.cuda.synchronize()
    run = open_run(path)
    for step, outputs in enumerate(kept):
        for name, output in outputs.items():
            assert_same(run[f"train/output/{name}"].tensor(step), output.cpu())
            assert_same(run[f"train/output_grad/{name}"].tensor(step), output.grad.cpu())


def test_training_never_synchronizes(monkeypatch, path):
    waiting_threads, query = set(), torch.cuda.Event.query

    def noted(event):  # the debug mode doesn't cover events
        waiting_threads.add(threading.current_thread().name)
        return query(event)

    monkeypatch.setattr(torch.cuda.Event, "query", noted)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", None)
    model = models.network().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=64.0)
    batches = [[tensor.cuda() for tensor in batch] for batch in models.loader()]
    given = {"rules": models.EVERYTHING, "optimizers": [optimizer], "scaler": scaler}
    with Recorder(model, path, device_memory="64KiB", **given) as recorder:
        with synchronizing_is_an_error():
            with pytest.raises(RuntimeError, match="synchroniz"):
                batches[0][0].sum().item()
            for batch in batches:
                with recorder.step(batch):
                    with torch.autocast("cuda", torch.float16):
                        loss = nn.functional.mse_loss(model(batch[0]), batch[1])
                    recorder.loss(loss)
                    optimizer.zero_grad()
                    scaler.scale(loss).backward()
                    scaler.step(optimizer)
                    scaler.update()
        recorder.flush()
    assert waiting_threads == {"tap-download"}
    last = open_run(path)["train/param_grad/head.bias"].tensor(len(batches) - 1)
    assert_same(last, model.head.bias.grad.cpu())  # a fused step leaves it unscaled


def test_reductions_and_the_flight_recorder_never_synchronize(path):
    model = models.network().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches, outputs = [[tensor.cuda() for tensor in batch] for batch in models.loader()], []
    kinds = ["output", "output_grad", "param_grad"]
    reductions = ("stats", "mean:0", "max", "norm:-1", "index:0=1")
    rules = [{"layers": "head", "record": kinds, "reduce": how} for how in reductions]
    rules += [{"layers": "head", "record": [*kinds, "rng"], "window": {"before": 2, "after": 0}}]
    with Recorder(model, path, rules=rules, optimizers=optimizer) as recorder:
        with synchronizing_is_an_error():
            for step, (x, y) in enumerate(batches):
                with recorder.step():
                    outputs.append(model(x * (math.nan if step == 4 else 1)))
                    recorder.loss(loss := nn.functional.mse_loss(outputs[-1], y))
                    loss.backward()
                    optimizer.step()
    run = open_run(path)
    assert run["train/output/head"].steps == [2, 3, 4]
    assert "train/rng/cuda:0" in run
    for step in (2, 3):
        assert_same(run["train/output/head"].tensor(step), outputs[step].cpu())
        assert_stats(run["train/output/head@stats"].read(step), outputs[step].detach().cpu())


def test_memory_caps_hold(path):
    x = torch.randn(64, 1024, 512, device="cuda")  # 128 MiB
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with DataSaver(path, device_memory="16MiB", host_memory="64MiB") as saver:
        for _ in range(4):
            saver.save({"x": x, "turned": x.transpose(0, 2)})
    assert torch.cuda.max_memory_allocated() - before <= 16 << 20
    assert torch.cuda.memory_allocated() == before
    assert 0 < saver.stats.peak_host_bytes <= 64 << 20
    assert_same(open_run(path)["turned"].tensor(3), x.transpose(0, 2).cpu())


def test_after_a_device_side_assert_the_finished_steps_are_committed(path):
    code = """
        import os, sys, threading, torch
        from lightning_tap import DataSaver

        x = torch.arange(1000.0, device="cuda")
        try:
            with DataSaver(sys.argv[1], commit_seconds=1000) as saver:
                for step in range(20):
                    saver.save({"x": x + step})
                torch.cuda.synchronize()
                threading.Event().wait(1)  # for the last download
                x[torch.tensor([10**6], device="cuda")].cpu()
        except RuntimeError:
            print([t.name for t in threading.enumerate() if t.name.startswith("tap-")], flush=True)
        os._exit(0)
    """
    assert run_python(code, path) == "[]\n"
    assert open_run(path)["x"][::1000].tolist() == list(range(20))


def test_while_the_compute_stream_hangs_the_steps_before_it_are_committed(path):
    x = torch.arange(1000.0, device="cuda")
    with DataSaver(path, commit_seconds=0.1) as saver:
        for step in range(21):
            if step == 20:
                torch.cuda._sleep(500 * STALL_CYCLES)
            saver.save({"x": x + step})
        eventually(lambda: "x" in (run := open_run(path)) and len(run["x"].steps) == 20, 3)
        assert not torch.cuda.current_stream().query()
    assert open_run(path)["x"][::1000].tolist() == list(range(21))


def test_running_out_of_device_memory_is_a_failure(path):
    x = torch.ones(1000, device="cuda")
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / total)
    try:
        with pytest.raises(TapError, match="Lower device_memory"), DataSaver(path) as saver:
            saver.save({"on_the_cpu": torch.ones(3), "x": x})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not open_run(path).streams


def test_two_gpus_share_a_run(path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(20, 100, 1000)
    with DataSaver(path, device_memory="1MiB") as saver:
        for step in x:
            saver.save({"first": step.to("cuda:0"), "second": -step.to("cuda:1")})
    run = open_run(path)
    assert_same(torch.from_numpy(run["first"][:]), x.flatten(0, 1))
    assert_same(torch.from_numpy(run["second"][:]), -x.flatten(0, 1))
