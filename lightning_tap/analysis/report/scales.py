"""The colors and the scales of the plots. Dark means large, here and in `diff`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RED, GRAY, INK, ZERO = "#d7263d", "#dfe2e7", "#30343b", "white"
_REACH = 30  # how many times the usual value a scale goes to


class Scale(NamedTuple):
    """The values at the two ends of a heat map's colors, and the ends that some values pass."""

    low: float
    high: float
    passed: str = "neither"
    limits: tuple[float, float] | None = None
    """For a logarithmic scale, what values are clipped to."""

    @property
    def is_signed(self) -> bool:
        """Whether zero lies in the middle."""
        return self.low < 0

    def fit(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Bring values onto the scale. On a logarithmic one, zero goes below the low end."""
        if not self.limits:
            return values
        return np.where(values == 0, self.low / 2, values.clip(*self.limits))


def scale_of(rows: Iterable[NDArray[np.float64]], is_share: bool) -> Scale:
    """Choose the scale of a heat map.

    The scale stays near what is usual for the rows, or a blow-up would make all else one color.
    """
    # Row by row, since a median of them all would take several copies of the values.
    reach, is_signed, facts = 0.0, False, []
    for row in rows:
        reach = max(reach, np.abs(row[np.isfinite(row)]).max(initial=1e-100))
        is_signed |= bool((row < 0).any())
        if len(positive := row[row > 0].clip(1e-100, 1e100)):
            facts.append((positive.min(), np.median(positive), positive.max()))
    if is_share:
        return Scale(0, max(0.01, reach))
    if is_signed:
        return Scale(-reach, reach)
    facts = facts or [(1, 1, 1)]
    (least, least_usual, _), (_, most_usual, most) = np.min(facts, 0), np.max(facts, 0)
    low, high = max(least, least_usual / _REACH), min(most, most_usual * _REACH)
    if least < low:
        passed = "both" if most > high else "min"
    else:
        passed = "max" if most > high else "neither"
    margin = np.sqrt(max(1.01, 2 * low / high))
    return Scale(low / margin, high * margin, passed, (low, high))


def curve_scale(values: NDArray[np.float64]) -> tuple[bool, tuple[float, float] | None]:
    """Say whether curves need a logarithmic axis, and its ends if a blow-up should leave it."""
    finite = values[np.isfinite(values)]
    if not (len(finite) and finite.min() > 0 and finite.max() > _REACH * finite.min()):
        return False, None
    top = _REACH**2 * max(np.median(finite), finite[0])
    return True, (finite.min() / 2, top) if finite.max() > top else None
