"""The definition of a fingerprint: a few fixed random projections of a sample.

With the sample's elements x[i] in C order, entry k of its fingerprint is the sum of
weights[i % PERIOD] * x[i] over all i with i % SIZE == k. The weights have random signs and a mean
square of 1, so the norm of a fingerprint estimates the norm of the sample. The map is linear, so
the same holds for the difference of two samples.

A complex element counts as two: its real and its imaginary part.

Runs can only be compared if they use the same definition. It must never change.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

SIZE = 61
"""The number of entries. It is prime, so a column of a tensor is spread over all of them."""

PERIOD = 262_147
"""The number of weights. It is prime too, so a weight's next use is in another entry."""


def weights() -> NDArray[np.float32]:
    """Return the weights, which come from a hash function and not from a random generator."""
    digest = hashlib.shake_128(b"lightning-tap fingerprint").digest(PERIOD)
    codes = np.frombuffer(digest, np.uint8).astype(np.int64)
    # The magnitudes vary, so that swapping two elements of the same entry changes it.
    magnitudes = (190 + codes % 128) / 256
    return np.where(codes < 128, magnitudes, -magnitudes).astype(np.float32)
