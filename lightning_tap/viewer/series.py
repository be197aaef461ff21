"""Numbers over the steps, combined into as many columns as a plot has room for."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.report.survey import Formula, is_bad, pool, steps_a_column
from lightning_tap.read.selection import Ints
from lightning_tap.viewer.following import ByRecord

Floats = NDArray[np.float64]


class Columns:
    """Sorts the records that are in view into the columns that the report would give them.

    Attributes:
        at: The step of each record in view.
        values: What was computed from each of those.
        first, last: The steps with which each column begins and ends.
        left, right: The edges of each column. Where no step was recorded, there is a gap.
    """

    def __init__(self, kind: str, records: ByRecord, view: range) -> None:
        at, values = records
        recorded = np.unique(at)
        spacing = float(np.median(np.diff(recorded))) if len(recorded) > 1 else 1.0
        in_view = (at + spacing > view.start) & (at < view.stop)
        self.at, self.values = at[in_view], values[in_view]
        steps = np.unique(self.at)
        self.first = steps[:: steps_a_column(kind, len(steps))]
        self._numbers = self.first.searchsorted(self.at, "right") - 1
        self.last = self.reduce(np.fmax, self.at).astype(np.int64)
        self.left = self.first - 0.5
        self.right = np.minimum(self.last + spacing, np.append(self.first[1:], np.inf)) - 0.5

    def reduce(self, function: np.ufunc, values: NDArray[Any]) -> Floats:
        """Combine the records' values in each column."""
        order = np.argsort(self._numbers, kind="stable")
        starts = self._numbers[order].searchsorted(np.arange(len(self.first)))
        return function.reduceat(values[order].astype(float), starts)

    def peaks(self, scores: Floats) -> tuple[Ints, Floats]:
        """Return the step with the highest score in each column, and that score."""
        scores = np.where(np.isnan(scores), -np.inf, scores)
        order = np.lexsort([-self.at, scores, self._numbers])
        best = order[self._numbers[order].searchsorted(np.arange(len(self.first)), "right") - 1]
        return self.at[best], scores[best]


class Series(NamedTuple):
    """A curve in a band, or a row of a heat map."""

    name: str
    columns: Columns
    values: Floats
    band: tuple[Floats, Floats]
    bad: NDArray[np.bool_]
    """Where there is a NaN or an infinity."""
    scores: Floats
    """For each record, how much it stands out."""

    @classmethod
    def of(cls, name: str, kind: str, sums: ByRecord, formula: Formula, view: range) -> "Series":
        """Compute a plot's values from a layer's sums, as the report does."""
        columns = Columns(kind, sums, view)
        pooled = pool(kind, columns.at, columns.values, columns.first)
        with np.errstate(all="ignore"):
            values = formula(pooled.sums)
            scores = np.where(is_bad(kind, columns.values), np.inf, formula(columns.values))
        return cls(name, columns, values, (*pooled.extremes,), pooled.bad, scores)

    def step_at(self, x: float, reach: float) -> int | None:
        """Return the step that a click means: of those within reach, the one that stands out."""
        if not len(self.values):
            return None
        distances = np.maximum(self.columns.left - x, x - self.columns.right)
        is_near = distances <= distances.min()
        is_near |= np.abs((self.columns.first + self.columns.last) / 2 - x) <= reach
        steps, scores = self.columns.peaks(self.scores)
        return int(steps[is_near][scores[is_near].argmax()])
