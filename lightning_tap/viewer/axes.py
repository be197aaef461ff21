"""Axes and color bars that stay readable when a few values dwarf the others."""

import math
from typing import Any, NamedTuple

import numpy as np
from bokeh.models import ColorBar, FixedTicker, LinearColorMapper
from bokeh.palettes import PuOr11, Viridis256, interp_palette
from numpy.typing import NDArray

from lightning_tap.analysis.report.scales import GRAY, INK, RED, ZERO

_WIDE = 30  # the ratio of magnitudes from which a linear scale shows too little
_SIZES, _SIGNED = Viridis256[::-1], interp_palette(PuOr11, 255)


class Warp(NamedTuple):
    """A scale that is linear up to about `unit`, and logarithmic beyond it, for either sign.

    Bokeh has no such scale, so values are warped before they are drawn, and ticks get their labels
    from here. Without a unit, it is linear throughout.
    """

    unit: float | None = None

    @classmethod
    def for_curves(cls, values: NDArray[Any]) -> "Warp":
        """Choose a scale that is linear, unless the values span a wide range."""
        sizes = np.abs(values[np.isfinite(values) & (values != 0)])
        if not len(sizes):
            return cls()
        small = np.median(sizes) if (values < 0).any() else sizes.min()
        return cls(float(small) if sizes.max() > _WIDE * small else None)

    def __call__(self, values: Any) -> Any:
        return values if self.unit is None else np.arcsinh(np.divide(values, self.unit))

    def undo(self, positions: Any) -> Any:
        """Return the values at some positions."""
        return positions if self.unit is None else np.sinh(positions) * self.unit

    def ticks(self, low: float, high: float) -> dict[float, str]:
        """Return the positions and labels of round values, between two positions."""
        first, last = self.undo(low), self.undo(high)
        # The roundest come first, and each is taken if it has room.
        if self.unit is None or high - low < 2:
            tenth = 10.0 ** math.floor(math.log10((last - first) / 5))
            each = min(n * tenth for n in (1, 2, 5, 10) if n * tenth >= (last - first) / 5)
            wanted = [n * each for n in range(math.ceil(first / each), math.floor(last / each) + 1)]
        else:
            top = math.ceil(math.log10(max(-first, last)))
            powers = range(top, math.floor(math.log10(self.unit)) - 1, -1)
            wanted = [0, *(s * n * 10.0**p for n in (1, 3, 2, 5) for p in powers for s in (1, -1))]
        ticks: dict[float, str] = {}
        for value in wanted:
            at = float(self(value))
            if low <= at <= high and all(abs(at - other) > (high - low) / 6.5 for other in ticks):
                ticks[at] = f"{value:.8g}"
        return ticks


def set_ticks(axis: Any, ticks: dict[float, str]) -> None:
    """Give an axis or a color bar its labels, by position."""
    axis.ticker.ticks, axis.major_label_overrides = sorted(ticks), ticks


class Colors:
    """A color bar. NaN is drawn gray, what lies below it white, and what lies above it red."""

    def __init__(self, **placement: Any) -> None:
        self.mapper = LinearColorMapper(
            palette=_SIZES, low=0, high=1, nan_color=GRAY, low_color=ZERO, high_color=RED
        )
        self.bar = ColorBar(
            color_mapper=self.mapper,
            ticker=FixedTicker(),
            major_label_text_font_size="10px",
            major_label_text_color=INK,
            label_standoff=3,
            padding=4,
            **placement,
        )

    def fit(self, values: NDArray[Any], warp: Warp, low: float, high: float) -> NDArray[Any]:
        """Span the bar from `low` to `high`, and return where values lie on it, from 0 to 1."""
        start, stop = float(warp(low)), float(warp(high))
        self.mapper.palette = _SIGNED if low < 0 else _SIZES
        ticks = warp.ticks(start, stop).items()
        set_ticks(self.bar, {(at - start) / (stop - start): text for at, text in ticks})
        return ((warp(values) - start) / (stop - start)).clip(0, 1).astype(np.float32)


BELOW, ABOVE = -1, 2
"""Positions off the ends of a color bar."""
