"""How two values differ: by how much, and in what pattern."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.comparison.matrix import Matrix

_MEDIAN_ELEMENTS = 1 << 16  # a median is taken of at most so many, evenly spaced
_LEAST_FOR_A_FACTOR = 8  # fewer elements than this are often multiples of each other by chance


class Difference(NamedTuple):
    """The difference of B from A. All errors are relative to the size of A."""

    error: float = 0.0
    """‖A - B‖ / ‖A‖. For integers it is the share of elements that differ."""
    size: float = 0.0
    """The root mean square of A."""
    worst: float = 0.0
    """The error of the sample that differs most."""
    typical: float = 0.0
    """The lower quartile of the samples' errors. For an update, the median of the elements'."""
    unshifted: float = 0.0
    """As `worst`, without the part of the difference that all samples have in common."""
    factor: float | None = None
    """Set if the worst sample, or the update, is that of A times this factor and little else."""
    samples: int = 1
    outliers: tuple[int, ...] = ()
    """The samples that differ, if they are few and the others hardly do."""
    changes_sign: bool = False
    """Whether some element is above zero in only one of the two."""
    is_blank: bool = False
    """Whether both hold nothing but the same NaNs and infinities."""
    detail: str = ""
    """For a mismatch, or a value that is no tensor, what differs."""
    is_mismatch: bool = False
    """Whether the shapes or the numbers of calls differ, so that no values were compared."""


@np.errstate(invalid="ignore")  # casting a signalling NaN
def of_samples(a: Matrix, b: Matrix) -> Difference:
    """Measure two matrices of floats."""
    count, length = a.shape
    # For each sample, the sums of a², b², d², a·d and (d - mean of d)², where d = b - a.
    sums, changes_sign, finite = np.zeros((5, count)), False, 0
    unit = _unit(a, b)
    for groups, columns in a.strips():
        shift = np.zeros(1)
        for rows in groups:
            if not (block := _finite_block(a, b, rows, columns, unit)):
                return Difference(math.inf, 0.0, math.inf, math.inf, math.inf, samples=count)
            x, y, own_finite = block
            d, finite = y - x, finite + own_finite
            sums[:4, rows] += [np.vecdot(p, q) for p, q in ((x, x), (y, y), (d, d), (x, d))]
            changes_sign = changes_sign or bool(((x > 0) != (y > 0)).any())
            shift = shift + d.sum(axis=0) / count if count > 1 else shift
        # The mean is known only now, so all blocks but the last have to be read again.
        for rows in reversed(groups if count > 1 and sums[2].any() else []):
            if rows is not groups[-1] and (block := _finite_block(a, b, rows, columns, unit)):
                d = block[1] - block[0]
            d -= shift
            sums[4, rows] += np.vecdot(d, d)
    squares, squares_b, errors, along, unshifted = sums
    size = unit * math.sqrt(squares.sum() / max(1, count * length))
    if not errors.any():
        return Difference(size=size, samples=count, is_blank=count * length > 0 and not finite)

    reference = squares if squares.any() else squares_b
    # A sample that is nearly zero is measured against the average one.
    scales = np.maximum(reference, reference.mean())
    each = np.sqrt(errors / scales)
    worst = int(each.argmax())
    factor = None
    if length >= _LEAST_FOR_A_FACTOR and along[worst] ** 2 > 0.9 * errors[worst] * squares[worst]:
        factor = float(1 + along[worst] / squares[worst]) if squares[worst] else None
    present = np.sort(each[(squares > 0) | (errors > 0)])
    outliers = np.flatnonzero(each > each[worst] / 10)
    return Difference(
        error=math.sqrt(errors.sum() / reference.sum()),
        size=size,
        worst=float(each[worst]),
        typical=float(present[len(present) // 4]),
        unshifted=math.sqrt((unshifted / scales).max()),
        factor=factor,
        samples=count,
        outliers=tuple(outliers.tolist()) if len(outliers) <= min(4, count // 2) else (),
        changes_sign=changes_sign,
    )


@np.errstate(invalid="ignore", over="ignore")
def of_updates(a: Matrix, b: Matrix) -> Difference:
    """Measure two changes of a parameter, element by element."""
    whole = of_samples(a, b)
    if not 0 < whole.error < math.inf:
        return whole
    stride = (math.prod(a.shape) // _MEDIAN_ELEMENTS) | 1
    x, y = np.hstack([[v.flat[::stride] for v in both] for _, *both in a.blocks(b)], dtype=float)
    moved = (x != 0) & np.isfinite(x)
    if not moved.any():
        return whole._replace(typical=0.0)
    ratios = y[moved] / x[moved]
    middle = float(np.median(ratios))
    spread = np.median(abs(ratios - middle))
    is_multiple = len(ratios) >= _LEAST_FOR_A_FACTOR and abs(middle - 1) > 4 * spread
    return whole._replace(
        typical=float(np.median(abs(ratios - 1))), factor=middle if is_multiple else None
    )


def of_integers(a: Matrix, b: Matrix) -> Difference:
    """Measure two matrices whose elements are either equal or not."""
    counts = np.zeros(a.shape[0], np.int64)
    for rows, x, y in a.blocks(b):
        counts[rows] += np.count_nonzero(x != y, axis=1)
    error, outliers = float(counts.sum() / max(1, math.prod(a.shape))), np.flatnonzero(counts)
    return Difference(
        error,
        worst=error,
        typical=error,
        unshifted=error,
        samples=len(counts),
        outliers=tuple(outliers.tolist()) if len(outliers) <= min(4, len(counts) // 2) else (),
    )


def of_values(a: Any, b: Any, only_numbers: bool = False) -> Difference:
    """Measure two values that are no tensors, by the entry that differs most.

    With `only_numbers`, all is ignored but the numbers that both have.
    """
    ours, theirs = dict(_leaves(a)), dict(_leaves(b))
    error, detail = 0.0, ""
    for path in ours | theirs:
        x, y = ours.get(path), theirs.get(path)
        are_numbers = type(x) in (int, float) and type(y) in (int, float)
        if repr(x) == repr(y) or x == y or (only_numbers and not are_numbers):
            continue
        own = abs(x - y) / abs(x or y) if are_numbers else 1.0  # type: ignore[operator, arg-type]
        own = own if math.isfinite(own) else math.inf
        if own > error:
            error, detail = own, f"{path or 'it'} is {x!r:.40} in A and {y!r:.40} in B"
    return Difference(error, worst=error, typical=error, unshifted=error, detail=detail)


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list | tuple):
        yield path, value
        return
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield from _leaves(item, f"{path}[{key!r}]")


def _unit(a: Matrix, b: Matrix) -> float:
    """Return a power of two to divide by, so that squares of float64 values stay in range."""
    if np.result_type(a.dtype, b.dtype) != np.float64:
        return 1.0
    blocks = (block for _, *both in a.blocks(b) for block in both)
    largest = max((float(abs(v).max(where=np.isfinite(v), initial=0)) for v in blocks), default=0)
    return 2.0 ** (math.frexp(largest)[1] - 1)


def _finite_block(
    a: Matrix, b: Matrix, rows: slice, columns: slice, unit: float
) -> tuple[NDArray[np.float64], NDArray[np.float64], int] | None:
    """Return a block of each, and its number of finite values. None if the others differ."""
    x, y = (np.divide(v.block(rows, columns), unit, dtype=np.float64) for v in (a, b))
    if np.isfinite(x).all() and np.isfinite(y).all():
        return x, y, x.size
    bad = ~(np.isfinite(x) & np.isfinite(y))
    if not np.array_equal(x[bad], y[bad], equal_nan=True):
        return None
    x[bad] = y[bad] = 0  # such as the -inf of a mask
    return x, y, x.size - int(bad.sum())
