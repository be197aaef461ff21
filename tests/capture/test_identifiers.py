"""What says which sample a row is comes back as itself, and NumPy arrays as arrays."""

import datetime
import enum
import json
import sys
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from uuid import UUID

import numpy as np
import pandas
import pytest
import torch
from torch import nn

from lightning_tap import Recorder, TapWarning, open_run
from lightning_tap.format import tagged
from lightning_tap.read.decoding import decode
from tests.format.reader import Reader
from tests.support.checks import assert_same_tree

Key = enum.Enum("Key", ["IMAGE", "LABEL"])
ZONE = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
IDENTIFIERS = {
    "paths": [Path("images/cat.png"), PurePosixPath("/a b"), PureWindowsPath(r"C:\x")],
    "uuid": UUID(int=0xABCDEF),
    "times": (datetime.datetime(2031, 5, 6, 7, 8, 9, 10, ZONE), datetime.date(1, 2, 3)),
    "more": [datetime.time(1, 2), datetime.timedelta(-1, 2, 3), Decimal("0.10"), bytearray(b"a")],
    "numpy": [np.datetime64("2031-05-06T00:00:00.000000001"), np.timedelta64(3, "D")],
    "keys": {Path("a"): 1, UUID(int=1): 2, datetime.date(2031, 5, 6): 3},
}


def recorded(path, batch, **settings):
    with Recorder(nn.Identity(), path, record="batch", **settings) as recorder:
        with recorder.step(batch):
            pass
    return open_run(path)


def test_identifiers_come_back_as_themselves(path):
    assert_same_tree(recorded(path, IDENTIFIERS).batch(0), IDENTIFIERS)
    assert_same_tree(Reader(path).read("train/structure/batch", (0, 0, 0)), IDENTIFIERS)


def test_the_times_of_pandas_keep_their_nanoseconds(path):
    times = [pandas.Timestamp("2031-05-06 00:00:00.000000001"), pandas.Timestamp("2031-05-06")]
    got = recorded(path, [*times, pandas.Timedelta(1), pandas.NaT]).batch(0)
    assert got[:3] == [*times, pandas.Timedelta(1)]
    assert np.isnat(got[3])


def test_enum_keys_and_values(path):
    batch = {Key.IMAGE: torch.ones(2), Key.LABEL: [Key.IMAGE, Key.LABEL]}
    run = recorded(path, batch)
    assert run.streams == ["train/batch/Key.IMAGE", "train/batch/Key.LABEL"]
    assert_same_tree(run.batch(0), batch)
    assert list(map(id, run.batch(0))) == list(map(id, batch))


def test_an_enum_that_is_defined_only_later_still_finds_its_entry():
    raw = json.dumps({"$dict": [[{"$enum": [__name__, "Late", "A"]}, 1]]}).encode()
    value = tagged.loads(raw)
    late = enum.Enum("Late", ["A", "B"])
    assert (value[late.A], late.B in value, repr(value)) == (1, False, "{Late.A: 1}")


def test_two_keys_that_cant_be_stored_stay_two(path):
    with pytest.warns(TapWarning, match="holds a range"):
        got = recorded(path, {range(1): torch.ones(1), range(2): torch.ones(2)}).batch(0)
    assert list(map(len, got.values())) == [1, 2]


def test_paths_as_sample_ids(path):
    batch = {"file": [Path("a.png"), Path("b.png")], "x": torch.tensor([[1], [2]])}
    run = recorded(path, batch, sample_id="file")
    assert run.samples(0)["id"].tolist() == batch["file"]
    assert run["train/batch/x"].sample(Path("b.png")) == {0: 2}


ARRAYS = {
    "numbers": np.arange(6, dtype=np.int16).reshape(2, 3),
    "scalar": np.array(0.5),
    "masked": np.ma.masked_array([[1.0, 2.0]], [[False, True]]),
    "nanoseconds": np.array([["2031-05-06T00:00:00.000000001", "NaT"]], "datetime64[ns]"),
    "masked days": np.ma.masked_array(np.array([1, 2], "timedelta64[D]"), [True, False]),
    "text": np.array(["a", "bcd"]),
    "no text": np.empty((0, 2), "U3"),
    "any text": np.array(["a", "bcd"], "T"),
    "objects": np.array([[1, 2], Path("a")], object),
    "fields": np.array([(1, "a", 5)], [("n", "i4"), ("s", "U2"), ("t", "datetime64[ns]")]),
}


def test_numpy_arrays_come_back_as_arrays_on_request(path):
    run = recorded(path, {**ARRAYS, "tensor": torch.ones(2)})
    got, other = run.batch(0, numpy=True), Reader(path).read("train/structure/batch", (0, 0, 0))
    assert_same_tree(got["tensor"], torch.ones(2))
    for name, array in ARRAYS.items():
        for ours in (got[name], other[name]):
            assert (type(ours), ours.dtype, ours.shape) == (type(array), array.dtype, array.shape)
            assert np.asarray(ours).tolist() == np.asarray(array).tolist(), name
            assert np.array_equal(np.ma.getmask(ours), np.ma.getmask(array)), name
    default = run.batch(0)
    assert_same_tree(default["numbers"], torch.from_numpy(ARRAYS["numbers"]))
    assert_same_tree(default["masked"], torch.tensor([[1.0, 2.0]], dtype=torch.float64))
    assert_same_tree(default["text"], ["a", "bcd"])
    assert default["nanoseconds"].tobytes() == ARRAYS["nanoseconds"].tobytes()


def test_decoding_imports_nothing_that_a_record_names():
    named = [
        {"$enum": ["this", "Enum", "A"]},
        {"$enum": ["os", "system", "true"]},
        {"$torch": ["dtype", "onnx"]},
        {"$torch": ["dtype", "load"]},
        {"$torch": ["device", "this"]},
    ]
    before = set(sys.modules)
    values = decode(json.dumps(named).encode(), None, as_torch=True, keep_arrays=True)
    assert all(map(tagged.placeholder_in, values))
    assert set(sys.modules) == before
