"""Every way to encode a chunk gives a small frame that Blosc's own decoder reads."""

import numpy as np
import pytest
import torch
from numcodecs import CRC32C, Blosc, blosc

from lightning_tap.format.dtypes import DTYPES
from lightning_tap.write.encoder import ChunkEncoder

FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
COUNT = 1 << 17


def normal(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(count))


def with_padding_rows(count):
    rows = normal(count).reshape(-1, 256)
    rows[torch.arange(len(rows)) % 64 > 44] = rows[0].clone()
    return rows.flatten()


STRUCTURED = {
    "zeros": torch.zeros,
    "ones": torch.ones,
    "half zeros": lambda count: normal(count).relu(),
    "a tenth zeros": lambda count: normal(count).masked_fill(normal(count + 1)[1:] > 1.3, 0),
    "mostly zeros": lambda count: (normal(count) - 2).relu(),
    "one row again and again": lambda count: normal(512).repeat(count // 512),
    "padding rows": with_padding_rows,
    "a mask": lambda count: (normal(count) > 0).float(),
    "whole numbers": lambda count: torch.arange(count).float() % 200,
}


def raw_of(tensor, name):
    return tensor.to(getattr(torch, name)).view(torch.uint8).numpy()


def encode(encoder, raw, name, elements, save_cpu=False):
    """Return a chunk's length, after checking that it decodes to the widened and padded values."""
    buffer = np.full(encoder.buffer_bytes, 0xAA, np.uint8)
    length = encoder.encode(raw, buffer, len(raw) == elements * DTYPES[name].itemsize, save_cpu)
    expected = (
        DTYPES[name].widen(raw).tobytes().ljust(elements * DTYPES[name].stored.itemsize, b"\0")
    )
    decoded = Blosc().decode(CRC32C().decode(buffer[:length].tobytes()))
    assert np.array_equal(np.frombuffer(decoded, np.uint8), np.frombuffer(expected, np.uint8))
    return length


@pytest.mark.parametrize("compression", ["auto", "fast", "small", "none"])
@pytest.mark.parametrize("name", DTYPES)
def test_any_bits_at_any_length_and_alignment(name, compression):
    itemsize, random = DTYPES[name].itemsize, np.random.default_rng(0)
    for elements, count in [(1, 1), (127, 127), (128, 128), (129, 1), (5001, 5001), (5001, 777)]:
        encoder = ChunkEncoder(DTYPES[name], elements, compression, may_repeat=False)
        for top in (256, 256, 4, 4, 1):  # the second of a kind is not compared with LZ
            raw = random.integers(top, size=count * itemsize + 1, dtype=np.uint8)[1:]
            encode(encoder, raw, name, elements)


@pytest.mark.parametrize(
    ("name", "most"),
    [("float32", 0.85), ("bfloat16", 0.70), ("float8_e4m3fn", 1), ("float16", 0.9)],
)
def test_dense_values_take_little_more_than_their_entropy(name, most):
    raw = raw_of(normal(COUNT), name)
    for compression in ("auto", "fast", "small"):
        encoder = ChunkEncoder(DTYPES[name], COUNT, compression, may_repeat=False)
        assert encode(encoder, raw, name, COUNT) < most * len(raw)


@pytest.mark.parametrize("compression", ["auto", "fast"])
@pytest.mark.parametrize("name", FLOATS)
def test_zeros_and_repeats_take_no_more_than_with_lz4(name, compression):
    """One encoder gets them all in turn, so it must notice each change."""
    encoder, dtype = ChunkEncoder(DTYPES[name], COUNT, compression, may_repeat=False), DTYPES[name]
    for kind, make in STRUCTURED.items():
        encode(encoder, raw_of(normal(COUNT), name), name, COUNT)
        raw = raw_of(make(COUNT), name)
        is_sparse = compression == "auto" and kind in ("zeros", "mostly zeros")
        shuffle = blosc.NOSHUFFLE if is_sparse else blosc.BITSHUFFLE
        frame = blosc.compress(dtype.widen(raw), b"lz4", 5, shuffle, typesize=dtype.stored.itemsize)
        for _ in range(2):
            assert encode(encoder, raw, name, COUNT) <= 1.002 * len(frame) + 4, kind


def test_float32_that_came_from_bfloat16_takes_no_more_than_that():
    encoder = ChunkEncoder(DTYPES["float32"], COUNT, "fast", may_repeat=False)
    for values, most in ((normal(COUNT), 0.85), (normal(COUNT).bfloat16(), 0.35)):
        raw = raw_of(values, "float32")
        assert encode(encoder, raw, "float32", COUNT) < most * len(raw)


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_only_auto_hurries_and_only_with_dense_values(name):
    dense, sparse = (raw_of(values, name) for values in (normal(COUNT), normal(COUNT).relu()))
    ratios = {}
    for compression in ("auto", "fast", "none"):
        for kind, raw in (("dense", dense), ("half zeros", sparse)):
            encoder = ChunkEncoder(DTYPES[name], COUNT, compression, may_repeat=False)
            encode(encoder, raw, name, COUNT)
            ratios[compression, kind] = encode(encoder, raw, name, COUNT, save_cpu=True) / len(raw)
    uncompressed = {key for key, ratio in ratios.items() if ratio > 0.9}
    assert uncompressed == {("auto", "dense"), ("none", "dense"), ("none", "half zeros")}
    assert max(ratios.values()) < 1.001  # bfloat16 is not widened on disk
