"""Stock zarr, xarray and TensorStore read a whole run, with no torch and no plug-in."""

import numpy as np
import pytest
import torch

from lightning_tap import ActivationTap, DataSaver
from tests.support import models
from tests.support.checks import run_python

READERS = """
    import sys, warnings
    sys.modules["torch"] = sys.modules["lightning"] = None  # importing either now fails
    import numpy as np, tensorstore, xarray, zarr

    warnings.simplefilter("error")
    path, expected = sys.argv[1], np.load(sys.argv[2])
    tree = xarray.open_datatree(path, engine="zarr", consolidated=False)
    members = zarr.open_group(path, mode="r").members(max_depth=None)
    arrays = {key: node[...] for key, node in members if isinstance(node, zarr.Array)}
    for key, array in arrays.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/{key}"}}
        if array.dtype.kind != "U":  # TensorStore has no type for a table's labels
            np.testing.assert_array_equal(tensorstore.open(spec).result().read().result(), array)
        np.testing.assert_array_equal(tree[key].values, array, strict=True)
    for key in expected:
        np.testing.assert_array_equal(arrays[key], expected[key], strict=True)
    assert "lightning_tap" not in sys.modules

    from lightning_tap import open_run
    head = open_run(path)["train/output/head"][:]
    np.testing.assert_array_equal(head, expected["train/output/head/rank0/data"])
    print(len(arrays))
"""


@pytest.mark.slow
def test_a_bfloat16_run_with_every_kind_and_codec(path):
    model = models.Model()
    tap = ActivationTap(path, rules=[*models.EVERYTHING, {"layers": "head", "reduce": "stats"}])
    models.trainer(tap, precision="bf16-mixed").fit(model, models.loader())
    head = torch.cat(model.seen["train/output/head"])
    assert head.dtype == torch.bfloat16
    weights = torch.stack([state["head.weight"] for state in model.seen["train/state_dict"]])
    expected = {
        "train/output/head/rank0/data": head.float(),
        "train/state_dict/head.weight/rank0/data": weights,
    }
    tensors = {
        "split": torch.randn(2, 7, 9001),
        "mask": torch.rand(300, 300) > 0.5,
        "complex": torch.randn(3, 3, dtype=torch.complex64),
        "half": torch.tensor([1.5, torch.inf, torch.nan], dtype=torch.float16),
        "hollow": torch.ones(3, 0),
    }
    for attempt, compression in enumerate(["none", "small", "fast"], 1):
        with DataSaver(path, mode="append", compression=compression, host_memory="1MiB") as saver:
            saver.save({**tensors, "text": ["a", "b"]})
        expected |= {f"{name}/rank0-attempt{attempt}/data": t for name, t in tensors.items()}
    wide = torch.randn(2, 600, 768).bfloat16()  # whole chunks, which are never widened in memory
    with DataSaver(path, mode="append") as saver:
        for step in wide:
            saver.save({"wide": step.repeat(4, 1)})
    expected["wide/rank0-attempt4/data"] = wide.repeat(1, 4, 1).flatten(0, 1).float()
    np.savez("expected.npz", **{key: tensor.numpy() for key, tensor in expected.items()})
    arrays = [file for file in path.rglob("zarr.json") if '"array"' in file.read_text()]
    assert int(run_python(READERS, path, "expected.npz", fresh=True)) == len(arrays)
