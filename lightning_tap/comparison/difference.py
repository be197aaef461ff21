"""How two values differ: by how much, and in what pattern."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BLOCK_ELEMENTS = 1 << 20  # converted to float64 at a time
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
    """For a value that is no tensor, what differs."""


@np.errstate(invalid="ignore")  # casting a signalling NaN
def of_samples(a: NDArray[Any], b: NDArray[Any]) -> Difference:
    """Measure two float arrays of the shape (samples, elements)."""
    count, length = a.shape
    # For each sample, the sums of a², b², d², a·d and (d - mean of d)², where d = b - a.
    sums, changes_sign, finite = np.zeros((5, count)), False, 0
    unit = _unit(a, b)
    for x, y in _blocks(a, b, unit):
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            bad = ~(np.isfinite(x) & np.isfinite(y))
            if not np.array_equal(x[bad], y[bad], equal_nan=True):
                return Difference(math.inf, 0.0, math.inf, math.inf, math.inf, samples=count)
            x[bad] = y[bad] = 0  # such as the -inf of a mask
            finite -= int(bad.sum())
        finite += x.size
        d = y - x
        own = d - d.mean(axis=0)
        sums += [np.vecdot(p, q) for p, q in ((x, x), (y, y), (d, d), (x, d), (own, own))]
        changes_sign = changes_sign or bool(((x > 0) != (y > 0)).any())
    squares, squares_b, errors, along, unshifted = sums
    size = unit * math.sqrt(squares.sum() / max(1, a.size))
    if not errors.any():
        return Difference(size=size, samples=count, is_blank=a.size > 0 and not finite)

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
def of_updates(a: NDArray[Any], b: NDArray[Any]) -> Difference:
    """Measure two changes of a parameter, element by element."""
    whole = of_samples(a.reshape(1, -1), b.reshape(1, -1))
    if not 0 < whole.error < math.inf:
        return whole
    stride = (a.size // _MEDIAN_ELEMENTS) | 1
    x, y = (np.asarray(v.reshape(-1)[::stride], np.float64) for v in (a, b))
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


def of_integers(a: NDArray[Any], b: NDArray[Any]) -> Difference:
    """Measure two arrays of the shape (samples, elements), whose elements are equal or not."""
    counts = np.count_nonzero(a != b, axis=1)
    error, outliers = float(counts.sum() / max(1, a.size)), np.flatnonzero(counts)
    return Difference(
        error,
        worst=error,
        typical=error,
        unshifted=error,
        samples=len(a),
        outliers=tuple(outliers.tolist()) if len(outliers) <= min(4, len(a) // 2) else (),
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


def _unit(a: NDArray[Any], b: NDArray[Any]) -> float:
    """Return a power of two to divide by, so that squares of float64 values stay in range."""
    if np.result_type(a, b) != np.float64:
        return 1.0
    largest = max(float(abs(v).max(where=np.isfinite(v), initial=0)) for v in (a, b))
    return 2.0 ** (math.frexp(largest)[1] - 1)


def _blocks(a: NDArray[Any], b: NDArray[Any], unit: float) -> Iterator[list[NDArray[np.float64]]]:
    if not len(a):
        return
    width = max(1, _BLOCK_ELEMENTS // len(a))
    for start in range(0, a.shape[1], width):
        yield [np.divide(v[:, start : start + width], unit, dtype=np.float64) for v in (a, b)]
