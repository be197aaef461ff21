"""A run with every kind of part: as the first version wrote it, and as this one does."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_tap import DataSaver, Recorder, open_run
from lightning_tap.cli import main
from tests.fixtures import make_format1 as made
from tests.format.reader import Reader
from tests.support.checks import ROOT, assert_same, assert_same_tree, run_python


@pytest.fixture(scope="module", params=["kept", pytest.param("new", marks=pytest.mark.slow)])
def folder(request, tmp_path_factory):
    folder, archive = tmp_path_factory.mktemp("format"), ROOT / "tests/fixtures/format1.tar.xz"
    if request.param == "new":
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            archive = folder / archive.name
            run_python(Path(made.__file__).read_text(), archive)
    shutil.unpack_archive(archive, folder, filter="data")
    return folder / "run.zarr"


def test_training_on_two_ranks_that_was_superseded(folder):
    run, weights = open_run(folder, attempt=0), made.WHOLE.clone()
    assert run["train/output/table"].steps == [0, 1, 2]
    for step in range(3):
        ids = torch.cat([made.ids_of(step, rank) for rank in range(2)])
        assert_same(run["train/output/table"].tensor(step), weights[ids])
        weights[ids[0]] -= 1
    assert_same_tree(run.state_dict(0), {"table.weight": made.WHOLE, "tied.weight": made.WHOLE})
    assert run.optimizer_state_dict(0)["param_groups"][0]["lr"] == 1
    assert run["train/param_grad/table.weight"].tensor(0).is_sparse
    assert run["train/param_grad/table.weight"].read(0).tolist() == [[1, 1], [1, 1], [0, 0]]
    assert_same_tree(run.batch(0), {"ids": made.ids_of(0, 1), "names": ["sample 1"]})


def test_reductions_and_random_state(folder):
    run = open_run(folder)
    summed, stats = run["train/output/table@sum"], run["train/output/table@stats"]
    assert (summed.reduction, summed.read(0).tolist()) == ("sum:1", [[2, 4], [2, 4]])
    assert stats.read(0).shape == (2, len(stats.fields))
    named = dict(zip(stats.fields, stats.read(0, rank=1), strict=True))  # of 0, 1, 2 and 3
    expected = {"count": 4, "mean": 1.5, "max": 3, "zero": 0.25, "below_2^0": 0, "below_2^2": 3}
    assert {field: named[field] for field in expected} == expected
    assert run["train/state_dict/table.weight@stats"].read(0, rank=0)[0] == made.WHOLE.numel()
    torch.manual_seed(1)
    run.restore(0)
    assert_same(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(0)))


def test_the_flight_recorders_dump_beside_a_rule_that_writes_directly(folder):
    run, keys = open_run(folder), ("step", "reason", "first_step", "last_step")
    triggers = [tuple(trigger[key] for key in keys) for trigger in run.triggers]
    assert triggers == [(7, "non-finite loss", 6, 8), (10, "too many", None, None)]
    losses = run["train/loss/loss"]
    assert losses.steps == [4, 6, 7, 8, 9]
    assert losses[:].tolist() == [made.LOSSES[step - 4] for step in losses.steps]
    assert_same_tree(run.batch(7), {"ids": made.ids_of(3, 0)})


def test_the_resume_and_its_partial_step(folder):
    run = open_run(folder)
    stream = run["train/output/table"]
    first = [(step, rank, 0, 0) for step in range(2) for rank in range(2)]
    resumed = [(2, 0, 0, 2), (2, 0, 1, 2), (3, 0, 0, 2)]
    assert stream.index[["step", "rank", "call", "attempt"]].tolist() == first + resumed
    assert_same(stream.tensor(2, call=1), made.WHOLE[made.ids_of(0, 1)])
    assert_same(stream.tensor(3), made.WHOLE[made.ids_of(2, 0)])
    assert run.partial_steps == {"train": [3]}


def test_saved_values(folder):
    run, values = open_run(folder), made.saved_values()
    assert_same(run["sharded"].tensor(0), made.WHOLE)
    assert_same(run["nested"].tensor(1), values.pop("nested").to_padded_tensor(0.0))
    assert run["nested@sizes"].read(1).tolist() == [[3, 2], [1, 2]]
    assert_same_tree({name: run[name].tensor(1) for name in values}, values)


def test_narrow_types_come_back_as_the_specification_says(folder):
    reader, codes = Reader(folder), np.arange(256, dtype=np.uint8)
    wide, small = (reader.read(name, (1, 0, 0)) for name in ("bfloat16", "float8"))
    assert np.isnan(wide).any() and np.isnan(small).any()
    assert np.array_equal(wide.view(np.uint32) >> 16, codes.view(np.uint16))
    cast = torch.from_numpy(small).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert np.array_equal(np.where(np.isnan(small), small.view(np.uint32) & 0xFF, cast), codes)


def test_the_step_that_a_kill_ended_is_hidden(folder, request):
    assert open_run(folder)["test/custom/number"][:].tolist() == [0]
    assert open_run(folder).attempts[5]["states"] == ["open"]
    # Today's writer commits nothing of an unfinished step. The first release's did.
    on_disk = [0] if request.node.callspec.params["folder"] == "new" else [0, 1]
    assert Reader(folder).group["test/custom/number/rank0-attempt5/data"][:].tolist() == on_disk


def test_it_is_whole_by_both_accounts(folder):
    assert main(["verify", str(folder)]) == 0
    Reader(folder).check_integrity()


@pytest.mark.parametrize("folder", ["kept"], indirect=True)
def test_it_can_be_resumed_and_appended_to(folder, path):
    """The first release didn't note that attempt 4 is another job's, so the resume hides it."""
    shutil.copytree(folder, path)
    run_id, large = Reader(path).root["run_id"], torch.randn(512, 512)
    state = {"run_id": run_id, "path": "", "attempt": 0, "steps": {"train": 3}, "counts": {}}
    model = made.Tiny()
    with Recorder(model, path, rules=made.RULES[:1], resume=state, quiet=True) as recorder:
        with recorder.step():
            model(made.ids_of(1, 0))
    with DataSaver(path, mode="append") as saver:
        saver.save({"sharded": large})
    run = open_run(path)
    assert run["train/output/table"].steps == [0, 1, 2, 3]
    assert_same(run["train/output/table"].tensor(3), made.WHOLE[made.ids_of(1, 0)])
    assert_same(run["sharded"].tensor(0), made.WHOLE)
    assert_same(run["sharded"].tensor(2), large)
    assert main(["verify", str(path)]) == 0
    Reader(path).check_integrity()


@pytest.mark.parametrize("attempt", [0, 1, 2, None])
def test_a_reader_written_from_the_specification_agrees(folder, attempt):
    run, reader = open_run(folder, attempt=attempt), Reader(folder, attempt)
    assert sorted(run.streams) == sorted(n for n in reader.streams if "/structure/" not in n)
    assert run.partial_steps == {k: sorted(steps) for k, steps in reader.partial_steps.items()}
    assert run.triggers == reader.triggers
    for name, records in list(reader.streams.items()):
        index = run[name].index[["step", "call", "repeat", "rank"]].tolist()
        assert sorted(index) == sorted((*key, rank) for key in records for rank in records[key])
        for (step, call, repeat), ranks in records.items():
            # Made anew, it has each rank's own sparse gradient, whose indices are in another order.
            differs = name.endswith("@indices") and len(ranks) > 1
            for rank in ranks if differs else (None, *ranks):
                ours = reader.read(name, (step, call, repeat), rank)
                theirs = run[name].read(step, rank, call, repeat)
                np.testing.assert_equal(ours, theirs, err_msg=name)
                assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
