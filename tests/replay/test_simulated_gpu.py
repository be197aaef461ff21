"""Uploads on a simulated GPU: they are right as they stand, and wrong without any one wait."""

import random
import threading

import pytest
import torch

from lightning_tap import ReplayLoader
from tests.support import gpu as simulated
from tests.support.checks import assert_same, same_bits
from tests.support.gpu import World

GIVEN = {"batch_size": 100, "shuffle": True, "memory": "256KiB"}


def train_on_two_streams(monkeypatch, data, seed):
    """Return the simulation, and whether queued kernels and kept batches saw the right rows."""
    expected = list(ReplayLoader(data, **GIVEN))
    world, choose = World(monkeypatch, seed, for_cpu=False), random.Random(seed)
    gpu = world.gpu("cuda")
    streams, seen = [gpu.default, gpu.new_stream()], []
    batches = iter(ReplayLoader(data, device="cuda", prefetch=1 + seed % 3, **GIVEN))
    for number, truth in enumerate(expected):
        with gpu.on(choose.choice(streams)):
            batch = next(batches)
            seen += [(gpu.read_later(batch[key]), truth[key]) for key in ("x", "half", "id")]
        if number % 10 == 0:
            seen.append((batch["x"], truth["x"]))
    gpu.synchronize()
    return world, all(same_bits(*pair) for pair in seen)


@pytest.mark.parametrize("seed", range(12))
def test_batches_are_exact_in_any_order_that_events_allow(monkeypatch, data, seed):
    world, exact = train_on_two_streams(monkeypatch, data, seed)
    assert exact
    assert world.synchronizing_threads
    assert threading.main_thread() not in world.synchronizing_threads
    # 30 batches of 3 entries went through, so memory on both sides was reused.
    assert 0 < len(world.allocations["pinned"]) <= 3 * 4
    assert 0 < len(world.allocations["device"]) < 3 * 30


def test_every_epoch_uploads_on_the_same_cuda_stream(monkeypatch, rows):
    """Torch caches memory for each CUDA stream, so a new one would leave the old memory unused."""
    world, used = World(monkeypatch, 0, for_cpu=False), set()
    gpu, copy = world.gpu("cuda"), simulated.Gpu.copy_to_device

    def noted(self, target, source, stream):
        used.add(stream)
        copy(self, target, source, stream)

    monkeypatch.setattr(simulated.Gpu, "copy_to_device", noted)
    for loader in [ReplayLoader(rows, device="cuda", **GIVEN) for _ in range(2)]:
        for _ in range(2):
            assert sum(len(batch) for batch in loader) == len(rows)
    assert len(used) == 1 and gpu.default not in used


BUGS = {  # each is a call that does nothing
    "a pinned buffer is refilled too early": (simulated.Event, "synchronize"),
    "training reads before the copy": (simulated.Stream, "wait_event"),
    "a dropped batch is reused too early": (simulated.Gpu, "keep_for"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_each_wait_is_needed(monkeypatch, rows, bug):
    assert train_on_two_streams(monkeypatch, rows, 0)[1]
    monkeypatch.setattr(*BUGS[bug], lambda *_: None)
    assert any(not train_on_two_streams(monkeypatch, rows, seed)[1] for seed in range(60))


def train_with_temporaries(monkeypatch, rows, seed):
    """Say whether the batches were right, while training's kernels write to memory it has freed."""
    gpu, seen = World(monkeypatch, seed, for_cpu=False).gpu("cuda"), []
    for batch in ReplayLoader(rows.select("x"), 100, device="cuda"):
        seen.append(gpu.read_later(batch["x"]))
        address = gpu.address_of(gpu.allocate_on(batch["x"].nbytes, gpu.default))
        gpu.default.enqueue(address.zero_)
    gpu.synchronize()
    return same_bits(torch.cat(seen), rows["x"])


def test_a_batch_must_be_allocated_on_the_side_stream(monkeypatch, rows):
    assert all(train_with_temporaries(monkeypatch, rows, seed) for seed in range(10))
    allocate_on = simulated.Gpu.allocate_on
    monkeypatch.setattr(
        simulated.Gpu, "allocate_on", lambda gpu, size, _: allocate_on(gpu, size, gpu.default)
    )
    assert not all(train_with_temporaries(monkeypatch, rows, seed) for seed in range(60))


@pytest.mark.parametrize("seed", range(6))
def test_of_data_on_the_gpu_only_row_numbers_are_uploaded(monkeypatch, rows, seed):
    expected = torch.cat(list(ReplayLoader(rows, **GIVEN)))
    world = World(monkeypatch, seed)
    batches = list(ReplayLoader(rows, **GIVEN))
    world.gpu().synchronize()
    for key, tensor in torch.cat(batches).items():
        assert_same(tensor, expected[key])
    assert set(world.allocations["pinned"]) == set(world.allocations["device"]) == {100 * 8}
    assert threading.main_thread() not in world.synchronizing_threads
