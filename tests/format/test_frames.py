"""How chunks are compressed. Frames that we put together are checked by Blosc's own decoder."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from numcodecs import CRC32C, Blosc, blosc

from lightning_tap import DataSaver, open_run
from lightning_tap.format import frames
from lightning_tap.format.dtypes import DType
from tests.support.checks import assert_same

VALUES = {
    "normal": lambda count: torch.randn(count).bfloat16(),
    "mostly zero": lambda count: (torch.randn(count) - 2).relu().bfloat16(),
    "every pattern": lambda count: torch.arange(count).to(torch.int16).view(torch.bfloat16),
}


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("count", [1 << 15, 40_008, 1 << 17, 768 * 853, 1000 * 1000, 1 << 20])
@pytest.mark.parametrize("values", VALUES)
def test_a_frame_of_bfloat16_decodes_as_float32(monkeypatch, values, count, threads):
    monkeypatch.setattr(blosc, "use_threads", threads)
    tensor = VALUES[values](count)
    file = b"".join(frames.encode_bfloat16(tensor.view(torch.uint8).numpy()))
    decoded = np.frombuffer(Blosc().decode(CRC32C().decode(file)), np.uint16).reshape(-1, 2)
    assert not decoded[:, 0].any()
    assert np.array_equal(decoded[:, 1], tensor.view(torch.uint16).numpy())


def test_dense_bfloat16_is_widened_only_for_the_first_comparison_with_lz(monkeypatch, path):
    widened, widen = Counter(), DType.widen
    monkeypatch.setattr(DType, "widen", lambda s, raw: widened.update([len(raw)]) or widen(s, raw))
    tensors = {
        "usual": torch.randn(1024, 768).bfloat16(),
        "odd": torch.randn(5, 100_003).bfloat16(),
    }
    with DataSaver(path) as saver:
        for _ in range(3):
            saver.save(tensors)
            saver.flush()
    assert widened == {tensors["odd"].nbytes: 1}
    for name, tensor in tensors.items():
        assert_same(open_run(path)[name].tensor(0), tensor, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_auto_stores_sparse_values_smaller_than_fast_and_dense_ones_alike(dtype):
    dense = torch.randn(1024, 1024).to(dtype)
    tensors = {"sparse": (dense - 1.5).relu(), "dense": dense[:128]}
    sizes = {}
    for compression in ("auto", "fast"):
        with DataSaver(compression, compression=compression) as saver:
            saver.save(tensors)
        for name, tensor in tensors.items():
            assert_same(open_run(compression)[name].tensor(0), tensor)
            files = Path(compression, name).glob("*/data/c.*")
            sizes[compression, name] = sum(file.stat().st_size for file in files)
    wide = (tensors["sparse"].float() if dtype == torch.bfloat16 else tensors["sparse"]).numpy()
    bit_shuffled = len(Blosc("lz4", 5, Blosc.BITSHUFFLE).encode(wide))
    assert sizes["auto", "sparse"] < sizes["fast", "sparse"]
    assert 0 < sizes["auto", "sparse"] < 0.6 * bit_shuffled
    assert sizes["auto", "dense"] == sizes["fast", "dense"]
