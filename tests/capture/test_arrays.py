"""NumPy arrays of every layout are recorded piece by piece, never copied whole."""

import tracemalloc
import warnings

import numpy as np
import pytest

from lightning_tap import DataSaver, open_run


def read_only(array):
    array.flags.writeable = False
    return array


def field_of_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "plain": lambda array: array,
    "read-only": read_only,
    "transposed": lambda array: array.T,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "reversed": lambda array: array[::-1, ::-1],
    "big-endian": lambda array: array.astype(">f4").T,
    "unaligned": field_of_records,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_is_not_copied_whole(path, layout):
    large = LAYOUTS[layout](np.arange(3 << 20, dtype=np.float32).reshape(-1, 768))
    with DataSaver(path, host_memory="4MiB", compression="none", workers=1) as saver:
        with warnings.catch_warnings(action="error"):
            saver.save({"small": large[:3, :5], "empty": large[:0], "one": large[1, 1, ...]})
            tracemalloc.start()
            saver.save({"large": large})
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert peak < large.nbytes / 2
    run = open_run(path)
    np.testing.assert_array_equal(run["large"].read(1), large)
    np.testing.assert_array_equal(run["small"].read(0), large[:3, :5])
    assert (run["empty"].read(0).shape, run["one"].read(0)) == (large[:0].shape, large[1, 1])
