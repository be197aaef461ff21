"""Who may write to a path, and what is never deleted."""

import os
import signal

import pytest
import torch

from lightning_tap import ConfigError, DataSaver, open_run, store
from tests.support.checks import files_of, start_python


def save(path, value, **options):
    with DataSaver(path, **options) as saver:
        saver.save({"x": torch.tensor([value])})


def test_an_existing_run_is_refused_untouched(path):
    save(path, 1)
    before = files_of(path.parent)
    with pytest.raises(ConfigError, match=r"holds a run already.*mode='append'.*mode='overwrite'"):
        DataSaver(path)
    assert files_of(path.parent) == before


def test_overwrite_deletes_the_run_and_nothing_else(path):
    with DataSaver(path) as saver:
        saver.save({"old": torch.ones(1), "x": torch.ones(5, 5)})
    (path / "notes").mkdir()
    (path / "notes" / "todo.txt").write_text("mine")
    save(path, 2, mode="overwrite")
    run = open_run(path)
    assert (run.streams, run["x"][:].tolist(), len(run.attempts)) == (["x"], [2], 1)
    assert sorted(child.name for child in path.iterdir()) == ["_tap", "notes", "x", "zarr.json"]
    assert (path / "notes" / "todo.txt").read_text() == "mine"


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
@pytest.mark.parametrize("name", ["thesis.tex", "zarr.json"])
def test_a_folder_that_is_no_run_is_refused_by_name(path, mode, name):
    path.mkdir()
    (path / name).write_text('{"zarr_format": 3, "node_type": "group", "attributes": {}}')
    with pytest.raises(ConfigError, match=f"{path} is not a lightning-tap run.*{name}"):
        DataSaver(path, mode=mode)
    assert list(path.parent.rglob("*")) == [path, path / name]


def test_a_file_is_refused(path):
    path.write_text("mine")
    for place in (path, path / "inner.zarr"):
        with pytest.raises(ConfigError, match="is a file, or lies in one"):
            DataSaver(place, mode="overwrite")
    assert path.read_text() == "mine"


def test_an_empty_folder_and_missing_parents_are_fine(path):
    path.mkdir()
    for place in (path, path.parent / "a" / "b" / "run.zarr"):
        save(place, 3)
        assert open_run(place)["x"][:].tolist() == [3]


def test_a_second_saver_in_the_same_process_is_refused(path):
    with DataSaver(path) as saver:
        with pytest.raises(ConfigError, match="being written by another job"):
            DataSaver(path, mode="overwrite")
        saver.save({"x": torch.tensor([1])})
    assert open_run(path)["x"][:].tolist() == [1]


def test_a_run_that_a_rival_makes_during_the_opening_is_named_as_one(monkeypatch, path):
    get = store.LocalStore.get

    def overtaken(self, key):
        content = get(self, key)
        monkeypatch.setattr(store.LocalStore, "get", get)
        save(path, 1)
        return content

    monkeypatch.setattr(store.LocalStore, "get", overtaken)
    with pytest.raises(ConfigError, match="holds a run already"):
        DataSaver(path)
    assert open_run(path)["x"][:].tolist() == [1]


@pytest.mark.slow
def test_a_second_job_is_refused_until_the_first_has_died(path):
    code = """
        import os, sys, time, torch
        from lightning_tap import DataSaver

        saver = DataSaver(sys.argv[1])
        saver.save({"x": torch.tensor([1])})
        saver.flush()
        if os.fork() == 0:  # as a DataLoader's worker, which outlives the job
            print(os.getpid(), flush=True)
        time.sleep(60)
    """
    with start_python(code, path) as job:
        worker = int(job.stdout.readline())
        try:
            before = files_of(path)
            for mode in ("append", "overwrite"):
                with pytest.raises(ConfigError, match="being written by another job"):
                    DataSaver(path, mode=mode)
            assert files_of(path) == before
            job.kill()
            job.wait()
            save(path, 2, mode="append")
        finally:
            job.kill()
            os.kill(worker, signal.SIGKILL)
    assert open_run(path)["x"][:].tolist() == [1, 2]


def test_a_url_works_and_its_options_stay_out_of_the_run(tmp_path):
    url = f"memory://{tmp_path.name}/run.zarr"
    save(url, 1, storage_options={"secret": "hunter2"})
    save(url, 2, mode="append")
    run = open_run(url)
    assert run["x"][:].tolist() == [1, 2]
    assert "hunter2" not in str(run.attempts)
    save(url, 3, mode="overwrite")
    assert open_run(url)["x"][:].tolist() == [3]
