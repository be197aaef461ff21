"""Fingerprints follow their definition, and estimate the relative error of two tensors."""

import hashlib

import numpy as np
import pytest
import torch

from lightning_tap.capture.reduce import fingerprint as computing
from lightning_tap.capture.reduce.fingerprint import fingerprint


def by_definition(sample):
    """As docs/format.md words it, in float64."""
    x = np.asarray(sample.double()).reshape(-1)
    codes = np.array(list(hashlib.shake_128(b"lightning-tap fingerprint").digest(262147)))
    weights = np.where(codes < 128, 1, -1) * (190 + codes % 128) / 256
    i = np.arange(len(x))
    return np.bincount(i % 61, weights[i % 262147] * x, minlength=61)


def relative(a, b):
    return float((a - b).norm() / a.norm())


@pytest.mark.parametrize("block", ["_CPU_BLOCK", "_GPU_BLOCK"])
@pytest.mark.parametrize("shape", [(3,), (2, 0), (2, 5), (2, 61), (2, 7, 4099), (1, 600_000)])
def test_it_follows_its_definition_with_the_blocks_of_any_device(shape, block, monkeypatch):
    monkeypatch.setattr(computing, "_CPU_BLOCK", getattr(computing, block))
    x = torch.randn(shape)
    expected = np.stack([by_definition(sample) for sample in x])
    assert np.allclose(fingerprint(x, 0), expected, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.bool],
)
def test_every_dtype_is_summed_in_at_least_float32(dtype):
    x = (torch.randn(2, 3000) * 50).to(dtype)
    found = fingerprint(x, 0)
    assert found.dtype == (torch.float64 if dtype is torch.float64 else torch.float32)
    assert np.allclose(found[1], by_definition(x[1]), atol=1e-3)


def test_axes_strides_and_complex_numbers():
    x = torch.randn(4, 3, 5, 6)
    assert torch.equal(fingerprint(x, 1), fingerprint(x.transpose(0, 1).contiguous(), 0))
    assert torch.equal(fingerprint(x.to(memory_format=torch.channels_last), 0), fingerprint(x, 0))
    assert np.allclose(fingerprint(x, None), by_definition(x), atol=1e-5)
    assert fingerprint(x[:0], 0).shape == (0, 61)
    assert fingerprint(x[0, 0, 0, 0], 0).shape == (61,)
    pairs = torch.randn(2, 40, 2)
    assert torch.equal(fingerprint(torch.view_as_complex(pairs), 0), fingerprint(pairs, 0))


@pytest.mark.parametrize(
    "where",
    [np.s_[:], np.s_[:, 7], np.s_[:, :, 5], np.s_[:, :, ::64], np.s_[0, 3, 9]],
    ids=["everywhere", "one token", "one channel", "every 64th channel", "one element"],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_it_estimates_the_relative_error(where, is_constant):
    a = torch.randn(1, 128, 256) + 3
    b = a.clone()
    b[where] += 0.01 if is_constant else 0.01 * torch.randn_like(b[where])
    estimate = relative(fingerprint(a, 0), fingerprint(b, 0))
    assert 0.6 < estimate / relative(a, b) < 1.6


def test_it_sees_two_elements_swapped_even_within_one_entry():
    a = torch.randn(1, 1000)
    for other in (1, 61, 122, 999):
        b = a.clone()
        b[0, [0, other]] = a[0, [other, 0]]
        assert not torch.allclose(fingerprint(a, 0), fingerprint(b, 0), atol=1e-4)


def test_it_draws_no_random_numbers():
    computing._weights_on.cache_clear()
    x, before = torch.ones(2, 9), (torch.get_rng_state(), np.random.get_state()[1].copy())
    fingerprint(x, 0)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


@pytest.mark.cuda
def test_it_is_the_same_on_a_gpu():
    x = torch.randn(4, 600_000)
    assert relative(fingerprint(x, 0), fingerprint(x.cuda(), 0).cpu()) < 1e-6
