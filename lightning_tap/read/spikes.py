"""Telling a spike in the training loss from its trend and its ordinary noise.

A loss is compared with the level that the losses before it lead one to expect. The level follows a
falling loss closely, since a median over many steps would lag so far above it that a real jump
stays below the threshold. It follows a rising loss slowly, so that a divergence which takes several
steps is a spike too.
"""

import math
from collections import deque
from itertools import pairwise
from statistics import median

_HISTORY, _LEAST_HISTORY = 100, 8
_LEVEL_STEPS, _SLOPE_STEPS, _SCATTER_STEPS = 5, 15, 50
_DELAY = 4
_BEND_TO_DEVIATION = 1.4826 / math.sqrt(6)  # This holds for the median bend of normal noise.
LEAST_DEVIATION = 0.045  # As a share of the level. Without it, a flat loss's wobbles are spikes.


class SpikeDetector:
    """Is given each finite training loss, and says whether a spike begins with it.

    `deviations` is how far above the expected level a loss must be. A spike lasts until the loss
    is back within half of that, so one spike that takes a while to fade is reported once.
    """

    def __init__(self, deviations: float) -> None:
        self._deviations = deviations
        self._losses: deque[float] = deque(maxlen=_HISTORY)
        self._errors: deque[float] = deque(maxlen=_HISTORY)
        """By how much each loss outside a spike was above its level."""
        self.is_spiking = False
        self.expected: tuple[float, float] | None = None
        """The level that the latest loss was compared with, and one deviation from it."""

    def update(self, loss: float) -> bool:
        """Take the next loss, and return True if it is the first of a spike."""
        was_spiking = self.is_spiking
        if self._losses:
            level = self._level()
            if len(self._losses) >= _LEAST_HISTORY:
                self.expected = level, self._deviation(level)
                margin = self._deviations * self.expected[1]
                self.is_spiking = loss - level > (margin / 2 if was_spiking else margin)
            if not self.is_spiking:
                self._errors.append(loss - level)
        self._losses.append(loss)
        return self.is_spiking and not was_spiking

    def _level(self) -> float:
        losses = list(self._losses)
        recent = losses[-_LEVEL_STEPS:]
        changes = [after - before for before, after in pairwise(losses[-_SLOPE_STEPS:])] or [0.0]
        lag = (len(recent) + 1) / 2
        trend = median(recent) + lag * min(0.0, median(changes))
        # A steep fall flattens out, so the trend is not followed below what has been seen.
        return min(max(trend, min(recent)), median(losses))

    def _deviation(self, level: float) -> float:
        return max(self._scatter(), self._tail(), LEAST_DEVIATION * abs(level), math.ulp(0.0))

    def _scatter(self) -> float:
        """Estimate the noise from how the curve bends at each step, which no trend adds to."""
        losses = _settled(self._losses)[-_SCATTER_STEPS:]
        bends = [
            abs(a - 2 * b + c) for a, b, c in zip(losses, losses[1:], losses[2:], strict=False)
        ]
        caution = 1 + 5 / len(bends)  # An estimate from few steps may be far too low.
        return caution * _BEND_TO_DEVIATION * median(bends)

    def _tail(self) -> float:
        """Estimate the noise from the second largest error: of 100 normal ones, 2 deviations.

        Small batches give skewed noise, in which a hard batch is far above the typical scatter.
        """
        return sorted(_settled(self._errors))[-2] / 2


def _settled(values: deque[float]) -> list[float]:
    """Leave out the latest values: the start of a divergence must not pass for noise."""
    return list(values)[: max(_LEAST_HISTORY, len(values) - _DELAY)]
