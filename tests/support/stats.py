"""The `stats` and `moments` of values, by NumPy in float64."""

import math

import numpy as np

from lightning_tap.format.summary_fields import STATS_FIELDS


def expected_stats(values):
    values = np.asarray(values, np.float64).reshape(-1)
    finite, count = values[np.isfinite(values)], max(1, len(values))
    moments = [math.nan] * 5
    if len(finite):
        moments = [finite.mean(), finite.std(), finite.min(), finite.max(), np.linalg.norm(finite)]
    fractions = [(values == 0).sum(), len(values) - len(finite), np.isneginf(values).sum()]
    edges = [0, *(float(2.0 ** int(f[8:])) for f in STATS_FIELDS[9:-1]), math.inf]
    bins, _ = np.histogram(np.abs(finite[finite != 0]), edges)
    return np.array([len(values), *moments, *(f / count for f in fractions), *bins])


def assert_stats(got, values):
    expected = expected_stats(values)
    size = np.nan_to_num(np.abs(expected[3:5])).max()
    np.testing.assert_allclose(got[1:3], expected[1:3], rtol=1e-5, atol=1e-6 * size + 1e-44)
    np.testing.assert_allclose(got[3:9], expected[3:9], rtol=1e-5, atol=1e-44)
    assert (got[0], got[9:].tolist()) == (expected[0], expected[9:].tolist())


def expected_moments(values):
    values = np.asarray(values, np.float64).reshape(-1)
    if not len(values):
        return np.array([0, *[math.nan] * 6])
    low, high = values.min(), values.max()
    if not np.isfinite(values).all():
        return np.array([len(values), math.nan, math.nan, math.nan, low, high, math.nan])
    rms, norm = np.sqrt(np.mean(values**2)), np.linalg.norm(values)
    return np.array([len(values), values.mean(), values.std(), rms, low, high, norm])


def assert_moments(got, values):
    expected = expected_moments(values)
    floor = 1e-6 * np.nan_to_num(expected[3]) + 1e-44  # A mean near 0 has only absolute accuracy.
    np.testing.assert_allclose(got[1], expected[1], rtol=1e-5, atol=floor)
    np.testing.assert_allclose(got[2:], expected[2:], rtol=1e-5, atol=1e-44)
    assert got[0] == expected[0]
