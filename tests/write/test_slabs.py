"""Records of many steps share slabs, and the packer sorts them into streams."""

import random
import threading

import pytest
import torch
import zarr
from torch import nn

from lightning_tap import ConfigError, DataSaver, Recorder, TapWarning, open_run
from lightning_tap.write.packer import Packer
from tests.support.checks import assert_same
from tests.support.gpu import World, pretend_on
from tests.support.storage import eventually


@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_runs_of_equal_steps_and_odd_ones_between_them(monkeypatch, path, seed, simulated):
    """A step may repeat a stream, skip one, change a shape, span slabs or get a late record."""
    if simulated:
        World(monkeypatch, seed)
    choose, expected = random.Random(seed), {}
    shapes = [("twice", (3, 5)), ("once", (2, 9)), ("twice", (3, 5)), ("scalar", ())]

    def save(step, order, name, shape):
        tensor = torch.randn(shape)
        recorder.save(name, tensor)
        expected.setdefault(name, []).append((step, order, tensor.clone()))
        tensor.zero_()

    memory = {"host_memory": "1MiB", "device_memory": "128KiB"}
    with Recorder(nn.Identity(), path, quiet=True, **memory) as recorder:
        for step in range(120):
            if choose.random() < 0.1:
                name = choose.choice(["twice", "once", "other"])
                shapes[choose.randrange(3)] = name, (choose.choice([0, 1, 3, 5000]), 5)
            with recorder.step():
                for order, (name, shape) in enumerate(shapes):
                    save(step, order, name, shape)
            if choose.random() < 0.05:
                save(step, len(shapes), "once", (1, 9))
            if choose.random() < 0.02:
                recorder.flush()
                assert open_run(path)["train/custom/scalar"].steps == list(range(step + 1))
    assert recorder.stats.peak_host_bytes <= 1 << 20
    run = open_run(path)
    for name, records in expected.items():
        stream = run[f"train/custom/{name}"]
        assert stream.index[["step", "order"]].tolist() == [record[:2] for record in records]
        for call, (step, _, tensor) in zip(stream.index["call"].tolist(), records, strict=True):
            assert_same(stream.tensor(step, call=call), tensor, (name, step))


@pytest.mark.parametrize("flushed", [False, True])
def test_an_empty_first_record_does_not_choose_the_chunks(tmp_path, flushed):
    tokens = torch.randn(1024, 256)

    def parts(name, records):
        with DataSaver(tmp_path / name) as saver:
            for record in records:
                saver.save({"x": record})
                if flushed:
                    saver.flush()
        assert open_run(tmp_path / name)["x"].steps == list(range(len(records)))
        arrays = [p["data"] for _, p in zarr.open_group(tmp_path / name, mode="r")["x"].groups()]
        return {data.shape[0]: (data.chunks, data.shards) for data in arrays}

    found = parts("empty first", [tokens[:0], tokens, tokens[:0], tokens])
    assert found.pop(2048) == parts("plain", [tokens, tokens])[2048]
    assert list(found) == [0] * flushed


def test_a_commit_that_waits_for_the_packer_knows_the_names_of_all_that_it_takes(monkeypatch, path):
    is_waiting, may_go_on, take = threading.Event(), threading.Event(), Packer.take
    monkeypatch.setattr(Packer, "take", lambda p: (is_waiting.set(), may_go_on.wait(), take(p))[2])
    with DataSaver(path, commit_seconds=0.01) as saver:
        is_waiting.wait()
        saver.save({"long" * 100: torch.ones(1)})  # whose folder is a hash
        may_go_on.set()
        assert eventually(lambda: open_run(path).streams) == ["long" * 100]


def test_steps_without_records_do_not_pile_up_behind_a_busy_gpu(monkeypatch, path):
    world = World(monkeypatch, 0, for_cpu=False)
    with DataSaver(path, host_memory="1MiB") as saver:
        threading.Timer(0.5, end_the_hang := world.gpu("cuda:0").hang()).start()
        saver.save({"x": pretend_on("cuda:0", torch.ones(1))})
        for _ in range(100):
            saver.save({})
        has_ended = not world.gpu("cuda:0").default.queue
        end_the_hang()
    assert has_ended


def save_too_many_streams(path, **settings):
    with DataSaver(path, host_memory="64KiB", **settings) as saver:
        for step in range(3):
            saver.save({f"x{number}": torch.tensor([step, number]) for number in range(100)})
            saver.flush()


def test_too_many_streams_for_the_memory_are_an_error_that_loses_nothing(path):
    with pytest.raises(ConfigError, match="host_memory=65536 is too little.*record fewer"):
        save_too_many_streams(path)
    assert open_run(path)["x99"][:].tolist() == [0, 99]


def test_with_on_error_warn_too_many_streams_are_all_recorded(path):
    with pytest.warns(TapWarning, match="too little for so many streams") as told:
        save_too_many_streams(path, on_error="warn")
    assert len(told) == 1
    assert open_run(path)["x99"][:].tolist() == [0, 99, 1, 99, 2, 99]
