"""Reading costs what is asked for: in any order, with any step numbers, and from an archive."""

import gc
import json
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_tap import DamageError, DataSaver, Recorder, open_run
from lightning_tap.cli import main
from lightning_tap.read.cache import SHARED_CACHE
from tests.support.checks import ROOT, assert_same_tree
from tests.support.handmade import count_decoded_chunks, write_run

RANKS, NAMES, STEPS, CHUNK_BYTES = 17, "ab", 24, 4096
VALUES = np.random.default_rng(0).random((RANKS, len(NAMES), STEPS, 2, 50), np.float32)


@pytest.fixture(scope="module")
def many_parts(tmp_path_factory):
    """34 parts, in whose chunks there are about ten records."""
    path = tmp_path_factory.mktemp("sweeps") / "run.zarr"
    write_run(path, [dict(zip(NAMES, own, strict=True)) for own in VALUES], CHUNK_BYTES)
    return path


def sweep(run, order, steps):
    axes = {"rank": range(RANKS), "stream": range(len(NAMES)), "step": steps}
    for numbers in product(*(axes[name] for name in order)):
        at = dict(zip(order, numbers, strict=True))
        got = run[NAMES[at["stream"]]].read(at["step"], rank=at["rank"])
        assert np.array_equal(got, VALUES[at["rank"], at["stream"], at["step"]])


@pytest.mark.parametrize("order", list(permutations(["step", "rank", "stream"])), ids="-".join)
def test_a_sweep_in_any_order_reads_each_chunk_once(many_parts, monkeypatch, order):
    counts = count_decoded_chunks(monkeypatch)
    for steps in (range(STEPS), range(STEPS)[::-1], np.random.default_rng(0).permutation(STEPS)):
        counts.clear()
        sweep(open_run(many_parts), order, steps)
        assert len(counts) > 2 * RANKS * len(NAMES)
        assert set(counts.values()) == {1}


def test_joined_ranks_and_batches_of_rows_read_each_chunk_once(many_parts, monkeypatch):
    counts, run = count_decoded_chunks(monkeypatch), open_run(many_parts)
    for step in range(STEPS):
        assert np.array_equal(run["a"].read(step), VALUES[:, 0, step].reshape(-1, 50))
    rows = VALUES[:, 1].swapaxes(0, 1).reshape(-1, 50)
    for first in range(0, len(rows), 45):
        assert np.array_equal(run["b"][first : first + 45], rows[first : first + 45])
    assert set(counts.values()) == {1}


@pytest.mark.parametrize("steps", [range(STEPS), range(STEPS)[::-1]], ids=["forward", "backward"])
def test_a_cache_that_is_too_small_costs_in_proportion(many_parts, monkeypatch, steps):
    """One that dropped the least recently used chunk would read a chunk for every record."""
    SHARED_CACHE.clear()
    monkeypatch.setattr(SHARED_CACHE, "max_bytes", RANKS * len(NAMES) * CHUNK_BYTES * 2 // 3)
    counts = count_decoded_chunks(monkeypatch)
    sweep(open_run(many_parts), ["step", "stream", "rank"], steps)
    assert len(counts) < counts.total() <= 2 * len(counts)


def test_threads_share_a_cache_that_is_too_small(many_parts, monkeypatch):
    monkeypatch.setattr(SHARED_CACHE, "max_bytes", 5 * CHUNK_BYTES)
    run, orders = open_run(many_parts), list(permutations(["step", "rank", "stream"]))[::2]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda order: sweep(run, order, range(0, STEPS, 3)), orders))


def test_the_cache_stays_within_its_limits_and_is_freed_with_the_run(path, monkeypatch):
    write_run(path, [{name: np.ones((64, 4, 4096), np.float32) for name in "abcd"}], 1 << 18)
    monkeypatch.setattr(SHARED_CACHE, "max_bytes", 3 << 20)
    monkeypatch.setattr(SHARED_CACHE, "max_part_bytes", 1 << 20)
    tracemalloc.start()
    try:
        run, held = open_run(path), []
        for name in "abcd":  # 4 MiB each, and no chunk is read to its end
            assert sum(run[name][row, 0] for row in range(0, 256, 8)) == 32
            held.append(tracemalloc.get_traced_memory()[0] / 2**20)
        del run
        gc.collect()
        left = tracemalloc.get_traced_memory()[0] / 2**20
    finally:
        tracemalloc.stop()
    assert 0.7 < held[0] < 1.3 and 2 < max(held) < 3.3 and left < 0.3


def test_the_states_of_every_step_read_each_chunk_once(path, monkeypatch):
    model, states = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12))), []
    with Recorder(model, path, layers="self", record="state_dict") as recorder:
        for _ in range(10):
            states.append({key: value.clone() for key, value in model.state_dict().items()})
            with recorder.step():
                model(torch.ones(4))
            nn.utils.vector_to_parameters(torch.randn(12 * 20), model.parameters())
    counts, run = count_decoded_chunks(monkeypatch), open_run(path)
    for step, state in enumerate(states):
        assert_same_tree(run.state_dict(step), state)
    assert len(counts) > 24 and set(counts.values()) == {1}
    assert_same_tree(pickle.loads(pickle.dumps(run)).state_dict(3), states[3])


def test_a_sweep_over_the_released_format_reads_each_chunk_once(monkeypatch):
    shutil.unpack_archive(ROOT / "tests/fixtures/format1.tar.xz", filter="data")
    counts, run = count_decoded_chunks(monkeypatch), open_run("run.zarr", attempt=0)
    stream = run["train/output/table"]
    records = [stream.read(step) for step in stream.steps]
    assert len(records) == 3 and set(counts.values()) == {1}
    assert np.array_equal(stream[::-1, 1], np.concatenate(records, None)[::-2])


@pytest.mark.parametrize("last", [10**9, 10**14, 2**62 - 1])
def test_large_step_numbers(path, capsys, last):
    ones, steps = np.ones((3, 2, 2), np.float32), [0, last - 7, last]
    write_run(path, [{"x": ones}, {"x": ones[:1]}], steps=steps, state="open")
    assert open_run(path).incomplete_steps == {"": steps[1:]}
    assert main(["info", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["incomplete_steps"] == {"": steps[1:]}
    assert main(["info", str(path)]) == 0
    assert f"Steps 1 to {last} are on only some ranks" in capsys.readouterr().out

    run = open_run(path, incomplete=True)
    assert run["x"].select(step=range(5, 10**30)).steps == steps[1:]
    assert run["x"].select(step=range(last, -(10**30), -last)).steps == [0, last]
    assert run.to_pandas()["step"].tolist() == [0, *steps]
    assert f">{last}</text>" in run.report().read_text(encoding="utf-8")
    assert run.plot("custom", steps=range(1, 10**30)).axes[0].images[0].get_array().shape == (1, 2)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("array", ["index", "data", "checksums"])
@pytest.mark.parametrize("edited", ["chunk rows", "chunk columns", "columns"])
def test_metadata_that_was_edited_to_huge_sizes(path, array, edited, strict):
    write_run(path, [{"x": VALUES[0, 0]}], CHUNK_BYTES)
    file = path / "x/rank0" / array / "zarr.json"
    document = json.loads(file.read_text())
    chunk_shape = document["chunk_grid"]["configuration"]["chunk_shape"]
    chunk_shape[0 if edited == "chunk rows" else -1] = 10**13
    if edited == "columns":
        document["shape"][-1] = 10**13
    file.write_text(json.dumps(document))
    if array == "checksums" and not strict:  # which are not looked at then
        assert np.array_equal(open_run(path, strict=False)["x"].read(3), VALUES[0, 0, 3])
        return
    for read in (lambda stream: stream.read(3), lambda stream: stream[:]):
        with pytest.raises(DamageError, match="x is damaged"):
            read(open_run(path, strict=strict)["x"])


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_a_run_in_an_archive(path, kind):
    tensors = {f"x{n}": torch.randn(6, 16, 1 << (4 + 3 * n)) for n in range(3)}
    with DataSaver(path, host_memory="1MiB") as saver:
        for step in range(6):
            saver.save({name: tensor[step] for name, tensor in tensors.items()})
    archive = Path(shutil.make_archive("archive", kind, path.parent, path.name)).absolute()
    url = f"{kind[-3:]}://{path.name}::{archive}"
    assert main(["verify", url]) == 0
    for strict in (True, False):
        run = open_run(url, strict=strict)
        with ThreadPoolExecutor(3) as pool:
            arrays = list(pool.map(lambda name, run=run: run[name][:], tensors))
        for array, tensor in zip(arrays, tensors.values(), strict=True):
            assert np.array_equal(array, tensor.flatten(0, 1))


def test_the_report_of_many_streams_draws_few_rows_at_once_on_one_scale(path, monkeypatch):
    from lightning_tap.analysis.report import drawing, page

    write_run(path, [{f"x{n}": np.full((2, 1, 2), n + 1, np.float32) for n in range(5)}])
    drawn, svg = [], drawing.Picture.svg

    def noted(picture):
        axes, norm = picture.axes[0], picture.axes[0].images[0].norm
        drawn.append(([text.get_text() for text in axes.texts], (norm.vmin, norm.vmax)))
        return svg(picture)

    monkeypatch.setattr(drawing.Picture, "svg", noted)
    monkeypatch.setattr(page, "_MOST_ROWS", 2)
    assert open_run(path).report().read_text(encoding="utf-8").count("<svg") == 3
    assert [names for names, _ in drawn] == [["x0", "x1"], ["x2", "x3"], ["x4"]]
    ((low, high),) = {limits for _, limits in drawn}
    assert low <= 1 and high >= 5
