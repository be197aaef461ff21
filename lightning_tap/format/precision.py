"""What a marker says about the precision that training computed in.

Both facts are optional, and runs of the first release have neither.
"""

PRECISION = "precision"
"""The key of a mapping from each of `SOURCES` to the list of formats that were seen."""

SOURCES = ("weights", "autocast", "matmul", "convolution")

FINGERPRINTS = "fingerprints"
"""The key of a mapping from each stream of fingerprints to [dtype, elements in a sample]."""

# The relative error that rounding leaves in a layer's output. For the short formats this is the
# error of one rounding, since sums are accumulated in float32. For the long ones it is 8 roundings.
_ROUNDING = {
    "float64": 2.0**-50,
    "complex128": 2.0**-50,
    "float32": 2.0**-21,
    "complex64": 2.0**-21,
    "tf32": 2.0**-11,
    "float16": 2.0**-11,
    "complex32": 2.0**-11,
    "bfloat16": 2.0**-8,
}
_FLOAT8 = 2.0**-4


def rounding_of(dtype: str) -> float:
    """Return the relative error to expect from computing in a format; 0 for integers."""
    return _FLOAT8 if dtype.startswith("float8") else _ROUNDING.get(dtype, 0.0)
