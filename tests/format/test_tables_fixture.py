"""A run with tables of statistics: as it was first written, and as it is now."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from lightning_tap import Recorder, open_run
from lightning_tap.cli import main
from tests.fixtures import make_tables as made
from tests.format.reader import Reader
from tests.support.checks import ROOT
from tests.support.stats import assert_moments, assert_stats


@pytest.mark.parametrize("which", ["kept", "new"])
def test_both_readers_give_every_value_and_it_can_be_appended_to(which, tmp_path):
    archive, path = ROOT / "tests/fixtures/tables.tar.xz", tmp_path / "run.zarr"
    if which == "new":
        made.make(archive := tmp_path / archive.name)
    shutil.unpack_archive(archive, tmp_path, filter="data")
    rule = {"record": "custom", "reduce": "moments"}
    with Recorder(torch.nn.Identity(), path, mode="append", **rule) as recorder, recorder.step():
        for order, name in enumerate(made.saved_at(made.STEPS)):
            recorder.save(name, made.value_of(made.STEPS, order))
    run, reader = open_run(path), Reader(path)

    def read(name, step, call=0):
        row = run[name].read(step, call=call)
        np.testing.assert_array_equal(reader.read(name, (step, call, 0)), row)
        return row

    counts = Counter()
    for step in range(made.STEPS + 1):
        names = made.saved_at(step)
        for order, name in enumerate(names):
            if name != "removed" or step >= made.STEPS - 2:
                counts[stream := f"train/custom/{name}@moments"] += 1
                row = read(stream, step, call=names[:order].count(name))
                assert_moments(row, made.value_of(step, order))
    assert {name: len(run[name]) for name in run if "/custom/" in name} == counts
    assert_stats(read("train/state_dict/weight@stats", made.STEPS - 1), made.WEIGHT)
    assert run["train/output/self@stats"].steps == [made.TRIGGER - 1, made.TRIGGER]
    assert_stats(read("train/output/self@stats", made.TRIGGER), made.value_of(made.TRIGGER, 100))
    assert main(["verify", str(path)]) == 0
    reader.check_integrity()
