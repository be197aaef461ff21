"""After a loss of power at any moment, the run opens with every step up to the last flush."""

import os
import random
import shutil
import threading
from functools import cache

import numpy as np
import pytest
import torch
import zarr

from lightning_tap import DataSaver, Recorder, TapError, open_run, store
from lightning_tap.read import verify
from lightning_tap.run import reader_of
from tests.support import power
from tests.support.storage import eventually

FROZEN = torch.randn(2048, generator=torch.Generator().manual_seed(0))
STATE = "train/state_dict/weight"
MOMENTS = "train/output/self@moments"
OPTIONS = {"host_memory": "16MiB", "workers": 1, "commit_seconds": 1000, "quiet": True}
ROWS = [40, 7, 3, 50, 2, 9]  # of 4 KiB: the first sets the chunks, and the others don't fill them


@cache
def values_of(seed, step):
    generator = torch.Generator().manual_seed(100 * seed + step)
    number = 100.0 * seed + step
    return {
        "train/custom/sharded": torch.randn(ROWS[step], 1024, generator=generator),
        "train/custom/small": torch.randn(3, generator=generator),
        MOMENTS: torch.tensor([[1, number, 0, number, number, number, number]]),
        STATE: (FROZEN + seed + step // 3)[None],
    }


def record(path, seed, steps, after_flush=lambda step: None, **options):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(FROZEN.clone())
    rules = [{"layers": "self", "record": "state_dict"}, {"layers": "self", "reduce": "moments"}]
    model.forward = lambda x: x
    with Recorder(model, path, rules=rules, **OPTIONS, **options) as recorder:
        for step in steps:
            values = values_of(seed, step)
            model.weight.data.copy_(values[STATE][0])
            with recorder.step():
                model(values[MOMENTS][0, 1])
                for name in ("sharded", "small"):
                    recorder.save(name, values[f"train/custom/{name}"])
            recorder.flush()
            after_flush(step)


def whole_steps(path, seeds):
    """Assert that a run is whole and true, and return its seed and its number of steps."""
    run = open_run(path)
    assert not list(verify.problems(reader_of(run), lambda count: None))
    if not run.streams:
        return seeds[-1], 0
    assert run.streams == sorted(values_of(0, 0))
    count = len(run[STATE].steps)
    seed = next(s for s in seeds if np.array_equal(run[STATE].read(0), values_of(s, 0)[STATE][0]))
    for name in run.streams:
        assert run[name].steps == list(range(count))
        expected = torch.cat([values_of(seed, step)[name] for step in range(count)])
        assert np.array_equal(run[name][:], expected), name
    return seed, count


def never():
    return False


def always():
    return True


def images_of_a_life(monkeypatch, top):
    """Create, append and overwrite. Map what a loss of power can leave to what was promised."""
    images, promise, dice = {}, {"seeds": [0], "steps": 0}, random.Random(0)

    def lose_power(disk):
        def coin():
            return dice.random() < 0.5

        # Nothing is kept; all names but no bytes; any mixture; and everything, as after a kill.
        for keeps_name, keeps_sector in (
            (never, never),
            (always, never),
            (coin, coin),
            (always, always),
        ):
            image = disk.image(keeps_name, keeps_sector)
            # No reader looks at temporary files, so images that differ only in those count as one.
            key = tuple(item for item in image if not item[0].endswith(store.TEMPORARY))
            images[key, *promise["seeds"], promise["steps"]] = image, dict(promise)

    def flushed(step):
        with disk.lock:
            promise.update(steps=step + 1, seeds=promise["seeds"][-1:])
            lose_power(disk)

    top.mkdir()
    with monkeypatch.context() as patch:
        disk, path = power.Disk(patch, top, lose_power), top / "logs/run.zarr"
        record(path, 0, range(4), flushed)
        record(path, 0, range(4, 5), flushed, mode="append")
        promise.update(seeds=[0, 1], steps=0)
        record(path, 1, range(1), flushed, mode="overwrite")
    return list(images.values())


def check(image, promise, folder):
    power.restore(image, folder)
    path = folder / "logs/run.zarr"
    if not (path / "zarr.json").exists():
        assert promise == {"seeds": [0], "steps": 0}
        with pytest.raises(TapError, match="no run at|not a lightning-tap run"):
            open_run(path)
        return path, 0, 0
    seed, count = whole_steps(path, promise["seeds"])
    assert count >= promise["steps"]
    return path, seed, count


def has_torn_index(path):
    try:
        for array in [*path.glob("train/*/*/*/data/zarr.json")]:
            zarr.open_array(array.parent, mode="r")[:]
    except ValueError:
        return True
    return False


@pytest.mark.slow
def test_a_loss_of_power_at_every_file_operation(monkeypatch, tmp_path, sweep):
    images, shown, folder = images_of_a_life(monkeypatch, tmp_path / "disk"), set(), tmp_path / "up"
    assert len(images) > 500
    monkeypatch.setattr(os, "fsync", lambda file: None)  # only to save time from here on
    monkeypatch.setattr(os, "fdatasync", lambda file: None)
    # The first image after each flush is always tried, since it has the most to lose.
    flushes = [n for n in range(1, len(images)) if images[n][1] != images[n - 1][1]]
    for number, (image, promise) in enumerate(sweep(images, one_in=6, always=flushes)):
        path, seed, count = check(image, promise, folder)
        shown.add((seed, count))
        if number % 16 == 0:
            record(path, seed, [count], mode="append")
            assert whole_steps(path, [seed]) == (seed, count + 1)
        shutil.rmtree(folder)
    assert shown == {*((0, count) for count in range(6)), (1, 0), (1, 1)}


@pytest.mark.parametrize("left_out", ["sync_file", "sync_folder"])
def test_the_simulated_disk_notices_a_missing_sync(monkeypatch, tmp_path, left_out):
    monkeypatch.setattr(store.LocalStore, left_out, lambda self, key: None)
    disk = power.Disk(monkeypatch, tmp_path, lambda disk: None)
    record(tmp_path / "logs/run.zarr", 0, range(1))
    with pytest.raises((AssertionError, TapError)):
        check(disk.image(never, never), {"seeds": [0], "steps": 1}, tmp_path / "up")


def test_a_torn_index_is_read_past_and_then_rebuilt(tmp_path, path):
    def die(step):
        if step == 2:
            shutil.copytree(path, tmp_path / "dead")

    record(path, 0, range(3), die)
    path = tmp_path / "dead"
    for shard in [*path.glob("train/*/sharded/*/data/c.*"), *path.glob(f"{STATE}/*/data/c.*")]:
        with shard.open("r+b") as file:
            file.write(bytes(power.SECTOR))
    assert has_torn_index(path)
    assert whole_steps(path, [0]) == (0, 3)
    DataSaver(path, mode="append").close()
    for name in ("train/custom/sharded", STATE):
        expected = torch.cat([values_of(0, step)[name] for step in range(3)])
        assert np.array_equal(zarr.open_array(path / name / "rank0/data", mode="r")[:], expected)


def test_training_goes_on_while_a_sync_hangs(monkeypatch, path):
    hanging, release, sync = threading.Event(), threading.Event(), os.fdatasync
    with DataSaver(path, host_memory="16MiB", commit_seconds=0.01) as saver:
        monkeypatch.setattr(os, "fdatasync", lambda f: (hanging.set(), release.wait(), sync(f)))
        try:
            step = {"large": torch.randn(256, 1024), "small": torch.randn(8, 1024)}
            saver.save(step)
            assert hanging.wait(30)
            for _ in range(50):  # three times the memory
                saver.save(step)
            eventually(lambda: saver.stats.bytes_written > 40e6)
            assert not open_run(path).streams
        finally:
            release.set()
    assert len(open_run(path)["large"].steps) == 51
