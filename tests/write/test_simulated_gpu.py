"""The CUDA path on a simulated GPU: it is right as it stands, and wrong without any one wait."""

import random
import threading
import warnings

import pytest
import torch

from lightning_tap import ActivationTap, DataSaver, Recorder, TapError, open_run
from lightning_tap.write import transfer
from lightning_tap.write.budget import Buffer
from lightning_tap.write.download import Downloader
from lightning_tap.write.packer import Packer
from lightning_tap.write.part import PartWriter
from tests.support import gpu as simulated
from tests.support import models
from tests.support.checks import assert_same, same_bits
from tests.support.gpu import World, pretend_on
from tests.support.storage import eventually, slow_down

TIGHT = {"host_memory": "256KiB", "device_memory": "64KiB"}


def record_on_two_streams(monkeypatch, path, seed):
    """Return the simulation, and whether everything read back as it was saved."""
    world, choose = World(monkeypatch, seed), random.Random(seed)
    gpu = world.gpu()
    streams, saved = [gpu.default, gpu.new_stream()], []
    with Recorder(torch.nn.Identity(), path, quiet=True, **TIGHT) as recorder:
        for _ in range(30):
            step = {
                "odd": torch.randint(0, 99, (choose.randrange(1, 9),), dtype=torch.uint8),
                "wide": torch.randn(choose.choice([1, 3, 40]), 100, dtype=torch.float64),
                "turned": torch.randn(50, 7).bfloat16().T,
            }
            with recorder.step():
                for name, tensor in step.items():
                    with gpu.on(choose.choice(streams)):
                        recorder.save(name, tensor)
            saved.append({name: tensor.clone() for name, tensor in step.items()})
            for tensor in step.values():
                tensor.zero_()
    run = open_run(path)
    pairs = (
        (run[f"train/custom/{n}"].tensor(i), t)
        for i, step in enumerate(saved)
        for n, t in step.items()
    )
    return world, all(same_bits(*pair) for pair in pairs)


@pytest.mark.parametrize("seed", range(25))
def test_values_are_exact_in_any_order_that_events_allow(monkeypatch, path, seed):
    world, exact = record_on_two_streams(monkeypatch, path, seed)
    assert exact
    assert world.synchronizing_threads
    assert threading.main_thread() not in world.synchronizing_threads
    # About 400 kB went through, so the buffers were reused.
    assert 0 < sum(world.allocations["device"]) <= 64 << 10
    assert 0 < sum(world.allocations["pinned"]) <= 128 << 10
    assert world.calling_threads == {"MainThread", "tap-download"}


SEAL, DOWNLOAD = transfer.DeviceBuffer.seal, transfer.DeviceBuffer.download


def download_and_pretend(buffer, *given):
    return simulated.Event(DOWNLOAD(buffer, *given).world)  # unrecorded, so it counts as passed


def release_and_copy(downloader, place, copy=Downloader._copy):
    place.slab.release()
    arrived = copy(downloader, place)
    place.slab = Buffer(None, 0, None, place.slab.pool)  # so that it is released only once
    return arrived


BUGS = {
    "a new buffer is written before its last owner is done": (
        simulated.Stream,
        "wait_event",
        lambda *_: None,
    ),
    "the download waits for nothing": (transfer.DeviceBuffer, "seal", lambda _: []),
    "the download misses a second stream": (transfer.DeviceBuffer, "seal", lambda b: SEAL(b)[:1]),
    "the host reads before the copy has arrived": (
        transfer.DeviceBuffer,
        "download",
        download_and_pretend,
    ),
    "the device buffer is refilled too early": (Downloader, "_copy", release_and_copy),
    "the pinned buffer is reused before it is packed": (
        Packer,
        "retire",
        lambda _, slab: slab.release(),
    ),
    "the pinned buffer is reused before its chunks are written": (
        Buffer,
        "borrow",
        lambda slab: Buffer(None, 0, None, slab.pool),
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_each_wait_is_needed(monkeypatch, tmp_path, bug):
    slow_down(monkeypatch, 0.002)
    assert record_on_two_streams(monkeypatch, tmp_path / "control", 0)[1]
    monkeypatch.setattr(*BUGS[bug])

    def goes_wrong(seed):
        try:
            return not record_on_two_streams(monkeypatch, tmp_path / str(seed), seed)[1]
        except TapError:
            return True

    assert any(goes_wrong(seed) for seed in range(60))


def test_more_gpus_than_buffers_share_a_run_with_the_cpu_and_another_accelerator(monkeypatch, path):
    world = World(monkeypatch, 0, for_cpu=False)
    devices = ["cpu", "mps", *(f"cuda:{number}" for number in range(10))]
    saved = [{device: torch.randn(3, 200) for device in devices} for _ in range(8)]
    with DataSaver(path, host_memory="1MiB", device_memory="64KiB") as saver:
        for number, step in enumerate(saved):
            placed = {d: t if d == "cpu" else pretend_on(d, t) for d, t in step.items()}
            saver.save({**placed, "moving": placed[devices[number % 4]]})
    assert len(world.gpus) == 10
    assert saver.stats.peak_device_bytes <= 64 << 10
    run = open_run(path)
    for number, step in enumerate(saved):
        assert_same(run["moving"].tensor(number), step[devices[number % 4]])
        for device, tensor in step.items():
            assert_same(run[device].tensor(number), tensor)


def test_a_tensor_larger_than_both_budgets_goes_through_in_pieces(monkeypatch, path):
    World(monkeypatch, 1)
    large = torch.randn(30, 70, 110).permute(2, 0, 1)
    with DataSaver(path, **TIGHT) as saver:
        saver.save({"large": large})
    assert_same(open_run(path)["large"].tensor(0), large)
    assert saver.stats.peak_host_bytes <= 256 << 10


def test_whole_chunks_are_encoded_where_they_arrive(monkeypatch, path):
    World(monkeypatch, 0)
    moved, fill = [], PartWriter._fill

    def counted(part, chunk, count):
        moved.append(count * (chunk.buffer.size <= 2 << 20))  # a chunk's own buffer, and no slab
        fill(part, chunk, count)

    monkeypatch.setattr(PartWriter, "_fill", counted)
    steps = torch.randn(6, 3000, 1024)
    with DataSaver(path, compression="none") as saver:
        for step in steps:
            saver.save({"large": step, "small": step[0]})
    assert_same(torch.from_numpy(open_run(path)["large"][:]), steps.flatten(0, 1))
    assert 6 * 4096 <= sum(moved) < steps.nbytes / 8


def test_the_tensors_of_a_step_go_in_one_launch_for_each_dtype(monkeypatch, path):
    World(monkeypatch, 0)
    launches, copy_many = [], simulated.Gpu.copy_many
    monkeypatch.setattr(
        simulated.Gpu, "copy_many", lambda *a: (launches.append(len(a[1])), copy_many(*a))
    )
    step = {**{f"w{n}": torch.randn(n, 3).T for n in range(1, 9)}, "count": torch.tensor(7)}
    with DataSaver(path) as saver:
        saver.save(step)
        monkeypatch.setattr(simulated.Gpu, "launch", None)
        saver.save({name: -tensor for name, tensor in step.items()})
    assert launches == [8, 1]
    for name, tensor in step.items():
        assert_same(open_run(path)[name].tensor(1), -tensor)


@pytest.mark.parametrize("seed", range(8))
def test_a_group_notices_any_change_of_a_tensor(monkeypatch, path, seed):
    World(monkeypatch, seed)
    choose, saved = random.Random(seed), []
    changes = [torch.t, torch.Tensor.double, torch.Tensor._neg_view, torch.nn.Parameter]
    changes += [lambda x: x[:0], lambda x: x[:, :5], lambda x: x.T.contiguous().T]
    with DataSaver(path, host_memory="4MiB", device_memory="64KiB") as saver:
        for _ in range(25):
            saved.append({f"w{n}": torch.randn(n, 30) for n in range(1, 20)})
            if choose.random() < 0.4:
                name = choose.choice(list(saved[-1]))
                saved[-1][name] = choose.choice(changes)(saved[-1][name])
            saver.save(saved[-1])
    run = open_run(path)
    for order, name in enumerate(saved[0]):
        assert run[name].index["order"].tolist() == [order] * 25
        for number, step in enumerate(saved):
            assert_same(run[name].tensor(number), step[name], name)


def test_small_steps_behind_a_busy_gpu_take_little_memory_and_never_wait(monkeypatch, path):
    end_the_hang = World(monkeypatch, 0).gpu().hang()
    with DataSaver(path) as saver:
        for step in range(20):
            saver.save({"x": torch.tensor(step)})
        end_the_hang()
    assert (saver.stats.peak_device_bytes, saver.stats.wait_seconds) == (20 << 20, 0)
    assert open_run(path)["x"][:].tolist() == list(range(20))


@pytest.mark.filterwarnings("error")
def test_the_scaled_gradient_of_a_scalar(monkeypatch, path):
    World(monkeypatch, 0)
    model, scaler = torch.nn.Tanh(), torch.amp.GradScaler("cpu")
    with Recorder(model, path, layers="self", record="output_grad") as recorder:
        for factor in range(3):
            with recorder.step():
                scaler.scale(factor * model(torch.ones((), requires_grad=True))).backward()
    assert open_run(path)["train/output_grad/self"][:].tolist() == [0, 1, 2]


def test_an_update_inside_a_cuda_graph_gives_a_warning_and_no_trigger(monkeypatch, path):
    World(monkeypatch, 0)
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    rules = [{"layers": "self", "record": "param_grad"}, {"record": "loss", "window": {}}]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Recorder(model, path, rules=rules, optimizers=optimizer) as recorder:
            for step in range(4):
                with recorder.step(), monkeypatch.context() as patch:
                    model(torch.ones(2)).backward()
                    patch.setattr(simulated.Gpu, "is_capturing", lambda _, step=step: step == 2)
                    optimizer.step()
    assert "CUDA graph is being captured" in str(caught[0].message)
    assert open_run(path)["train/param_grad/weight"].steps == [0, 1, 3]
    assert not open_run(path).triggers


def test_a_half_full_buffer_is_committed_while_training_stalls(monkeypatch, path):
    World(monkeypatch, 2)
    with DataSaver(path, commit_seconds=0.05) as saver:
        saver.save({"x": torch.arange(5)})
        eventually(lambda: open_run(path).streams)
        assert open_run(path)["x"].read(0).tolist() == [0, 1, 2, 3, 4]


def test_a_buffer_made_in_inference_mode_serves_outside_it(monkeypatch, path):
    World(monkeypatch, 3)
    with DataSaver(path) as saver:
        with torch.inference_mode():
            saver.save({"x": torch.ones(3)})
        saver.save({"x": torch.zeros(3)})
    assert open_run(path)["x"][:].tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_a_whole_fit_goes_through_the_simulated_gpu(monkeypatch, path, seed):
    world, model = World(monkeypatch, seed), models.Model()
    tap = ActivationTap(path, rules=models.EVERYTHING, host_memory="2MiB", device_memory="64KiB")
    models.trainer(tap).fit(model, models.loader())
    models.assert_run_matches(open_run(path), model.seen)
    assert len(world.allocations["device"]) > 1
