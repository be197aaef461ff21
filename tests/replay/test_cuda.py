"""Uploads on real hardware."""

import threading

import pytest
import torch

from lightning_tap import ReplayLoader
from lightning_tap.write import transfer
from tests.support.checks import assert_same_tree

pytestmark = pytest.mark.cuda

STALL_CYCLES = 20_000_000  # about 10 ms
GIVEN = {"batch_size": 100, "shuffle": True, "memory": "256KiB"}


def assert_same_epoch(batches, data):
    for batch, expected in zip(batches, ReplayLoader(data, **GIVEN), strict=True):
        assert batch["x"].is_cuda
        assert_same_tree(batch.cpu().to_dict(), expected.to_dict())


def test_batches_are_exact_with_a_stalled_side_stream(monkeypatch, data):
    copy_to_device = transfer.Cuda.copy_to_device

    def stalled(self, target, source, stream):
        assert source.is_pinned()
        assert stream != torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(STALL_CYCLES)
        copy_to_device(self, target, source, stream)

    monkeypatch.setattr(transfer.Cuda, "copy_to_device", stalled)
    assert_same_epoch([b.clone() for b in ReplayLoader(data, device="cuda", **GIVEN)], data)


def test_batches_are_exact_when_training_lags_and_drops_them(data):
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in ReplayLoader(data, device="cuda", **GIVEN):
            torch.cuda._sleep(STALL_CYCLES)
            copies.append(batch.clone())
    torch.cuda.synchronize()
    assert_same_epoch(copies, data)


def test_kept_batches_are_never_overwritten(data):
    loader = ReplayLoader(data, device="cuda", **GIVEN)
    kept = list(loader)
    list(loader)
    assert_same_epoch(kept, data)


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_training_never_synchronizes(monkeypatch, rows, home):
    waiting_threads, synchronize = set(), torch.cuda.Event.synchronize

    def noted(event):  # the debug mode doesn't cover events
        waiting_threads.add(threading.current_thread())
        synchronize(event)

    loader = ReplayLoader(rows.to(home), device="cuda", **GIVEN)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", noted)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waiting_threads
    assert threading.current_thread() not in waiting_threads
    assert_same_epoch(batches, rows)


def test_data_on_the_gpu_is_shuffled_without_a_second_copy():
    data = {"x": torch.randn(1 << 16, 768, device="cuda")}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert sum(len(batch) for batch in ReplayLoader(data, 1024, shuffle=True)) == 1 << 16
    assert torch.cuda.max_memory_allocated() - before < 0.1 * data["x"].nbytes


def test_cuda_means_the_gpu_that_is_current_when_the_epoch_starts(rows):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    loader = ReplayLoader(rows, device="cuda", **GIVEN)
    with torch.cuda.device(1):
        batches = list(loader)
    assert {batch["x"].device.index for batch in batches} == {1}
    assert_same_epoch(batches, rows)
