"""Narrow types are widened as torch widens them, and narrowed again bit for bit."""

import numpy as np
import pytest
import torch

from lightning_tap.format.dtypes import DTYPES


@pytest.mark.parametrize("name", [name for name in DTYPES if name.startswith("float8")])
def test_every_code_of_float8(name):
    codes = np.arange(256, dtype=np.uint8)
    expected = torch.from_numpy(codes).view(getattr(torch, name)).float().numpy()
    wide, is_nan = DTYPES[name].widen(codes).view(np.float32), np.isnan(expected)
    assert np.array_equal(np.isnan(wide), is_nan)
    assert wide[~is_nan].tobytes() == expected[~is_nan].tobytes()
    assert np.array_equal(DTYPES[name].narrow(wide), codes)
