"""A damaged file is an error that names stream and steps, and never a wrong value."""

import json
import shutil

import numpy as np
import pytest
import torch
import zarr

from lightning_tap import DamageError, DataSaver, TapError, open_run
from lightning_tap.cli import main
from lightning_tap.format.markers import read_marker
from lightning_tap.store import open_store

X = torch.randn(7, 4, 900, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def run_path(path):
    """Two steps to a chunk, so the last chunk is half full."""
    with DataSaver(path, host_memory="2MiB", workers=1) as saver:
        for step, x in enumerate(X):
            saver.save({"x": x, "other": x[0]})
            if step == 2:
                saver.flush()
                shutil.copy(path / "x/rank0/data/c.1.0", path.parent / "half-full")
    assert zarr.open_array(path / "x/rank0/data").chunks == (8, 900)
    return path


def flip(file):
    raw = bytearray(file.read_bytes())
    raw[len(raw) // 2] ^= 0x80
    file.write_bytes(raw)


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "altered": flip,
}


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def assert_found(path, capsys, message):
    with pytest.raises(DamageError, match=message):
        open_run(path)["x"][:]
    assert np.array_equal(open_run(path)["other"][:], X[:, 0].flatten())
    assert main(["verify", str(path)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("file", "steps"),
    [
        ("data/c.1.0", "steps 2 to 3"),
        ("data/c.3.0", "step 6"),
        ("data/zarr.json", "steps 0 to 6"),
        ("checksums/c.0", "steps 0 to 6"),
        ("index/c.0.0", "steps 0 to 6"),
        ("index/zarr.json", "steps 0 to 6"),
        ("zarr.json", "steps 0 to 6"),
    ],
)
def test_a_damaged_file_of_a_part(run_path, capsys, file, steps, damage):
    DAMAGE[damage](run_path / "x/rank0" / file)
    assert_found(run_path, capsys, f"x is damaged at {steps}")
    if file.startswith("data/c"):
        assert np.array_equal(open_run(run_path)["x"].read(5), X[5])


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("data/zarr.json", '"float32"', '"int32"'),
        ("data/zarr.json", "[28, 900]", "[27, 900]"),
        ("data/zarr.json", "900]", "450]"),
        ("data/zarr.json", "[8, 900]", "[4, 900]"),
        ("data/zarr.json", "little", "big"),
        ("index/zarr.json", '"step", "call"', '"call", "step"'),
        ("index/zarr.json", "[7, 11]", "[6, 11]"),
        ("zarr.json", '"float32"', '"bfloat16"'),
        ("zarr.json", '"rank": 0', '"rank": 1'),
    ],
)
def test_metadata_that_is_altered_but_valid(run_path, capsys, file, old, new):
    edit(run_path / "x/rank0" / file, old, new)
    assert_found(run_path, capsys, "x is damaged at steps 0 to 6")


def test_a_missing_stream(run_path, capsys):
    shutil.rmtree(run_path / "x")
    assert_found(run_path, capsys, "x is damaged at steps 0 to 6")
    assert main(["info", str(run_path)]) == 1
    assert "unreadable" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "target"),
    [("../half-full", "c.1.0"), ("x/rank0/data/c.0.0", "c.1.0"), ("../half-full", "c.3.0")],
)
def test_a_whole_chunk_that_is_stale_or_misplaced(run_path, capsys, source, target):
    shutil.copy(run_path / source, run_path / "x/rank0/data" / target)
    assert_found(run_path, capsys, "x is damaged at step")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["zarr.json", "_tap/attempt0-rank0/zarr.json"])
def test_a_damaged_root_or_marker(run_path, file, damage):
    DAMAGE[damage](run_path / file)
    with pytest.raises(DamageError, match=f"{run_path / file} is (missing|damaged).*plain zarr"):
        open_run(run_path)
    assert main(["verify", str(run_path)]) == 1


def test_verify_misses_no_file(run_path, capsys):
    assert main(["verify", str(run_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["problems"] == []
    for file in [file for file in run_path.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        flip(file)
        assert main(["verify", str(run_path)]) == 1, file
        file.write_bytes(content)


def test_a_newer_format_and_an_unknown_requirement_ask_for_an_upgrade(run_path):
    zarr.open_group(run_path / "x/rank0").attrs["requires"] = ["teleport"]
    with pytest.raises(TapError, match="x requires 'teleport'.*upgrade"):
        open_run(run_path)["x"].read(0)
    assert open_run(run_path)["other"].steps == list(range(7))
    edit(run_path / "zarr.json", '"format": 1', '"format": 2')
    for action in (open_run, lambda path: DataSaver(path, mode="overwrite")):
        with pytest.raises(TapError, match="format 2, which is newer.*upgrade"):
            action(run_path)


def test_unknown_attributes_columns_and_arrays_are_ignored(run_path):
    root = zarr.open_group(run_path)
    root.attrs["lightning_tap"] = {**root.attrs["lightning_tap"], "mood": "good"}
    root["_tap/attempt0-rank0"].attrs["mood"] = "good"
    part = root["x/rank0"]
    part.attrs["mood"] = "good"
    part.create_array("extra", data=np.arange(3))
    columns, table = part["index"].attrs["columns"], part["index"][:]
    wider = np.concatenate([np.ones((len(table), 1), np.int64), table], 1)
    part.create_array(
        "index", data=wider, attributes={"columns": ["mood", *columns]}, overwrite=True
    )
    assert np.array_equal(open_run(run_path)["x"].read(3), X[3])


def test_a_store_that_another_tool_rewrote_needs_strict_false(run_path):
    part = zarr.open_group(run_path / "x/rank0")
    part.create_array("data", data=part["data"][:], chunks=(5, 100), overwrite=True)
    with pytest.raises(DamageError, match="strict=False"):
        open_run(run_path)["x"].read(3)
    assert np.array_equal(open_run(run_path, strict=False)["x"].read(3), X[3])


def test_what_is_no_run_gets_a_plain_message(run_path):
    with pytest.raises(TapError, match=f"not a lightning-tap run: did you mean {run_path}"):
        open_run(run_path.parent)
    with pytest.raises(TapError, match="no run at .*nothing"):
        open_run(run_path.parent / "nothing")
    with pytest.raises(TapError, match="is a file"):
        open_run(run_path / "zarr.json")


@pytest.mark.parametrize("outside", ["../elsewhere/rank0", "/etc/x/y", "x/..", "a/../../rank0"])
def test_a_strangers_marker_cannot_lead_out_of_the_run(run_path, outside):
    store, run_id = open_store(run_path), zarr.open(run_path).attrs["lightning_tap"]["run_id"]
    marker = read_marker(store, run_id, 0, 0)
    marker.parts[outside] = marker.parts["x/rank0"]
    marker.write(store)
    with pytest.raises(DamageError, match="is not the path of a (stream|part)"):
        open_run(run_path)
