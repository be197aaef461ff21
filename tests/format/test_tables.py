"""`stats` and `moments` in tables: written by a real recorder, and read in every way."""

import json
import shutil
import sys
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
import xarray
import zarr
from matplotlib.figure import Figure

from lightning_tap import (
    DamageError,
    DataSaver,
    NotRecordedError,
    Recorder,
    compare,
    open_run,
    store,
)
from lightning_tap.cli import main
from lightning_tap.read.cache import SHARED_CACHE
from tests.format.reader import Reader
from tests.support.stats import assert_moments, assert_stats

CHECK = {"stats": assert_stats, "moments": assert_moments}
SMALL_BLOCKS = {"host_memory": "256KiB", "workers": 1, "commit_seconds": 1000, "quiet": True}
TABLE = "train/custom/@moments/rank0"


def recorder_of(path, how="moments", window=None, **settings):
    rules = [{"record": "custom", "reduce": how, "window": window}]
    return Recorder(torch.nn.Identity(), path, rules=rules, **SMALL_BLOCKS | settings)


def record_irregular(path, how="moments", steps=40, **settings):
    """Return what was saved: `saved[stream][step, call]` is the order and the tensor."""
    saved, generator = defaultdict(dict), torch.Generator().manual_seed(0)
    with recorder_of(path, how, **settings) as recorder:
        for step in range(steps):
            names = ["always", *["twice"] * 2, *["third"] * (step % 3 == 0)]
            names += [f"late.{n}" for n in range(40) if step >= 21 and (n > 5 or step < 23)]
            calls, order = Counter(), iter(range(100))

            def save(name, size=5, step=step, calls=calls, order=order):
                tensor = torch.randn(size, generator=generator)
                recorder.save(name, tensor)
                saved[f"train/custom/{name}@{how}"][step, calls[name]] = next(order), tensor
                calls[name] += 1

            with recorder.step(epoch=step // 10):
                for name in names:
                    save(name)
                save("varies", [0, 3, 9000, 70_000][step % 4])  # some span slabs
            if step % 7 == 6:
                recorder.flush()
            if step in (5, 6):
                save("after the end")
    return saved


def assert_holds(run, saved, how="moments", steps=range(40)):
    kept = {
        name: {key: v for key, v in own.items() if key[0] in steps} for name, own in saved.items()
    }
    assert set(run.streams) == {name for name, own in kept.items() if own}
    for name in run.streams:
        stream, own = run[name], dict(sorted(kept[name].items()))
        expected = [(*key, order, key[0] // 10) for key, (order, _) in own.items()]
        assert stream.index[["step", "call", "order", "epoch"]].tolist() == expected
        for row, (_, tensor) in zip(stream[:], own.values(), strict=True):
            CHECK[how](row, tensor.numpy())
        step, call = next(reversed(own))
        np.testing.assert_array_equal(stream.read(step, call=call), stream[-1])


@pytest.fixture(scope="module")
def irregular(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "run.zarr"
    return path, record_irregular(path)


@pytest.fixture
def copied(irregular, path):
    shutil.copytree(irregular[0], path)
    return irregular[1]


def files_in(path):
    return {file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("how", CHECK)
def test_names_come_late_skip_steps_and_are_called_twice(path, how):
    saved = record_irregular(path, how)
    run, reader = open_run(path), Reader(path)
    assert_holds(run, saved, how)
    assert {file.split("/")[2] for file in files_in(path) if file.count("/") > 3} == {f"@{how}"}
    assert main(["verify", str(path)]) == 0
    reader.check_integrity()
    assert sorted(reader.streams) == sorted(run.streams)
    for name in run.streams:
        theirs = [reader.read(name, key) for key in sorted(reader.streams[name])]
        np.testing.assert_array_equal(run[name][:], theirs)
    twice = run[f"train/custom/twice@{how}"]
    np.testing.assert_array_equal(twice.select(call=1, step=range(8, 12))[:], twice[17:24:2])
    np.testing.assert_array_equal(twice.to_dask().compute(), twice[:])


def test_xarray_labels_a_table_and_plots_it(irregular):
    path, saved = irregular
    table = xarray.open_zarr(path, group=TABLE, consolidated=False)["data"]
    assert table.dims == ("step", "name", "field")
    assert table.step.values.tolist() == list(range(40))
    for name in ("always", "third", "late.2", "late.39"):
        own = saved[f"train/custom/{name}@moments"]
        expected = [own[step, 0][1].max() if (step, 0) in own else np.nan for step in range(40)]
        np.testing.assert_array_equal(table.sel(name=name, field="max"), expected)
    mesh = table.sel(field="rms").plot(x="step", ax=Figure().subplots())
    assert mesh.get_array().shape == (len(saved), 40)


def test_a_reader_keeps_its_steps_while_the_table_grows(path):
    with recorder_of(path) as recorder:
        runs = []
        for step in range(12):
            with recorder.step():
                for name in range(step + 1):
                    recorder.save(f"n{name}", torch.tensor([step + name / 100]))
            recorder.flush()
            runs.append(open_run(path))
    for last, run in enumerate(runs):
        assert len(run.streams) == last + 1
        for name in range(last + 1):
            expected = np.arange(name, last + 1) + name / 100
            np.testing.assert_allclose(run[f"train/custom/n{name}@moments"][:, 1], expected, 1e-6)


def test_a_dump_has_a_table_of_its_own(path):
    rules = [
        {"layers": "0", "reduce": "stats"},
        {"layers": "1", "reduce": "stats", "window": {"before": 2, "after": 1}},
    ]
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    with Recorder(model, path, rules=rules, quiet=True) as recorder:
        for step in range(20):
            with recorder.step():
                model(torch.full((3,), float(step)))
                if step in (5, 15):
                    recorder.trigger("look")
            recorder.flush()
    run, dumped = open_run(path), [3, 4, 5, 6, 13, 14, 15, 16]
    assert run["train/output/0@stats"][:, 1].tolist() == list(range(20))
    assert run["train/output/1@stats"][:, 1].tolist() == run["train/output/1@stats"].steps == dumped
    assert zarr.open_array(path / "train/output/@stats/rank0-1/step")[:].tolist() == dumped
    assert recorder.stats.bytes_recorded == 28 * 43 * 4


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """600 names, in three blocks of names and three of rows."""
    path = tmp_path_factory.mktemp("wide") / "run.zarr"
    with recorder_of(path, host_memory="4MiB") as recorder:
        for step in range(40):
            with recorder.step():
                for name, value in enumerate(torch.arange(600.0) + step / 64):
                    recorder.save(f"n{name}", value)
    return path


@pytest.fixture
def reads(monkeypatch):
    """How often each file of a table is read."""
    counts, get = Counter(), store.LocalStore.get

    def counted(self, key):
        if key.startswith(f"{TABLE}/") and self.path.endswith(".zarr"):
            counts[self.path, key] += 1
        return get(self, key)

    monkeypatch.setattr(store.LocalStore, "get", counted)
    return counts


def test_one_curve_reads_one_block_of_names(wide, reads):
    curve = open_run(wide)["train/custom/n300@moments"][:, 1]
    assert curve.tolist() == [300 + step / 64 for step in range(40)]
    assert {key.split(".")[2] for _, key in reads if "/data/c." in key} == {"1"}


@pytest.mark.parametrize("name", ["to_pandas", "first_nonfinite", "report", "copy", "compare"])
def test_a_pass_over_all_names_reads_each_file_once(wide, reads, tmp_path, name):
    run = open_run(wide)
    if name == "compare":
        other = shutil.copytree(wide, tmp_path / "other.zarr")
        assert compare(run, other, steps=range(1)).verdict == "identical"
    else:
        getattr(run, name)(*[tmp_path / "out"] * (name in ("report", "copy")))
    assert sum("/data/c." in key for _, key in reads) >= 3
    assert set(reads.values()) == {1}


def test_a_table_that_exceeds_the_cache_is_still_right(wide, reads, monkeypatch):
    monkeypatch.setattr(SHARED_CACHE, "max_bytes", 100_000)  # a block of names takes 330 kB
    SHARED_CACHE.clear()
    frame = open_run(wide).to_pandas()
    assert frame["mean"].tolist() == [name + step / 64 for name in range(600) for step in range(40)]
    assert 1 < max(reads.values()) < 20


def test_files_and_syncs_dont_grow_with_the_names(path, monkeypatch):
    syncs = []
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(sys.modules["os"], name, syncs.append)
    with recorder_of(path, host_memory="1GiB") as recorder:
        for _ in range(2):
            with recorder.step():
                for name in range(250):
                    recorder.save(f"n{name}", torch.ones(1))
            syncs.clear()
            recorder.flush()
            count = len(syncs)
    assert count == 14 and len(files_in(path)) <= 20


def test_a_copy_has_only_the_chosen_names_and_steps(irregular, path, tmp_path):
    source, saved = irregular
    assert_holds(open_run(source).copy(tmp_path / "all"), saved)
    steps = [*range(4, 9), 21, 22, 30]
    part = open_run(source).copy(path, ["*/t*", "*/late.[27]@*", "*/after*"], steps)
    assert len(part.streams) == 5
    assert_holds(part, {name: saved[name] for name in part.streams}, steps=steps)
    assert len(zarr.open_array(path / TABLE / "name")[:]) == 5
    assert main(["verify", str(path)]) == 0
    Reader(path).check_integrity()


def test_removing_hides_a_name_and_frees_a_table_once_it_is_empty(copied, path, capsys):
    before = files_in(path)
    assert main(["remove", str(path), "--streams", "*/[at][lw]*", "--yes"]) == 0
    assert files_in(path) == before
    kept = {
        name: own for name, own in copied.items() if "always" not in name and "twice" not in name
    }
    assert_holds(open_run(path), kept)
    assert sorted(Reader(path).streams) == sorted(kept)
    with pytest.raises(NotRecordedError, match="was removed"):
        open_run(path)["train/custom/twice@moments"]

    assert (
        main(["remove", str(path), "--streams", "*/after*", "--yes"]) == 0
    )  # the last of the second table
    assert files_in(path) == {file for file in before if "/rank0-1/" not in file} != before
    assert main(["verify", str(path)]) == 0
    with recorder_of(path, mode="append") as recorder, recorder.step():
        recorder.save("always", torch.ones(2))
    assert open_run(path)["train/custom/always@moments"].steps == [40]
    assert main(["remove", str(path), "--streams", "*", "--yes"]) == 0
    assert not (path / "train").exists() and not open_run(path).streams


def test_overwriting_deletes_a_table(copied, path):
    DataSaver(path, mode="overwrite").close()
    assert not (path / "train").exists()


def test_damage_to_any_file_is_found_and_gives_no_wrong_value(copied, path, capsys):
    whole = {name: open_run(path)[name][:] for name in ("train/custom/always@moments",)}
    whole["train/custom/late.39@moments"] = open_run(path)["train/custom/late.39@moments"][:]
    for number, key in enumerate(sorted(files_in(path / TABLE))):
        file = path / TABLE / key
        content = file.read_bytes()
        file.write_bytes(content[:-1]) if number % 2 else file.unlink()
        assert main(["verify", str(path)]) == 1
        assert f"{TABLE}/{key}" in capsys.readouterr().err
        run = open_run(path)
        for name, values in whole.items():
            try:
                np.testing.assert_array_equal(run[name][:], values)
            except DamageError as error:
                assert f"{name} is damaged at step" in str(error)
        file.write_bytes(content)


def test_damage_reaches_the_names_and_the_steps_of_one_block(copied, path, capsys):
    data = path / TABLE / "data"
    rows = zarr.open_array(data).chunks[0]
    shutil.copy(data / "c.0.0.0", data / "c.1.0.0")  # a whole chunk, but not the committed one
    run = open_run(path)
    with pytest.raises(DamageError, match=f"always@moments .* steps {rows} to {2 * rows - 1},"):
        run["train/custom/always@moments"].read(rows)
    for name, step in (("always", 0), ("always", 39), ("late.39", 22)):
        stream = f"train/custom/{name}@moments"
        assert_moments(run[stream].read(step), copied[stream][step, 0][1].numpy())
    assert main(["verify", str(path)]) == 1
    assert "The table of train/custom/" in capsys.readouterr().err
    with pytest.raises(DamageError, match="c.1.0.0 is not the version that was committed"):
        run.copy(path.with_name("copy"))


def test_a_table_that_another_tool_has_rewritten(copied, path):
    for name in ("data", "order"):
        old = zarr.open_array(path / TABLE / name)
        zarr.create_array(path / TABLE / name, data=old[:], overwrite=True)
    with pytest.raises(DamageError):
        open_run(path)["train/custom/always@moments"][:]
    assert_holds(open_run(path, strict=False), copied)


def test_appending_repairs_the_shapes_that_a_kill_left(path, tmp_path):
    marker, dead = "_tap/attempt0-rank0/zarr.json", tmp_path / "dead"
    with recorder_of(path) as recorder:
        for step in range(2):
            with recorder.step():
                recorder.save("n" * (step + 1), torch.ones(1))
            recorder.flush()
            shutil.copytree(path, dead / str(step))
    for key in (marker, f"{TABLE}/step/zarr.json", f"{TABLE}/name/zarr.json"):
        shutil.copy(dead / "0" / key, dead / "1" / key)
    path = dead / "1"
    assert json.loads((path / marker).read_text())["attributes"]["state"] == "open"
    assert open_run(path).streams == ["train/custom/n@moments"]
    assert main(["verify", str(path)]) == 0
    with pytest.raises(ValueError):
        xarray.open_zarr(path, group=TABLE, consolidated=False)
    DataSaver(path, mode="append").close()
    table = xarray.open_zarr(path, group=TABLE, consolidated=False)["data"]
    assert table.sel(field="mean").to_series().to_dict() == {(0, "n"): 1}


def test_a_stream_may_have_the_name_of_a_table(path):
    rules = [{"record": "custom"}, {"record": "custom", "reduce": "moments"}]
    with Recorder(torch.nn.Identity(), path, rules=rules) as recorder, recorder.step():
        recorder.save("@moments", torch.tensor([2.0]))
    assert main(["remove", str(path), "--streams", "train/custom/@moments", "--yes"]) == 0
    assert open_run(path)["train/custom/@moments@moments"].read(0)[1] == 2
