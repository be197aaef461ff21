"""`Comparison`: what `compare` returns."""

import math
import os
from collections import defaultdict
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_tap.analysis.report.document import checked_target
from lightning_tap.comparison.database import COLUMNS, ErrorTable
from lightning_tap.comparison.pairing import Unpaired
from lightning_tap.comparison.wording import Cause
from lightning_tap.errors import NotRecordedError, nearest
from lightning_tap.read.html import printable

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

Verdict = Literal["identical", "rounding", "incomplete", "diverged"]

_NAMES_SHOWN = 3
_STYLES = {"diverged": "bad", "incomplete": "note"}


@dataclass(frozen=True)
class Divergence:
    """The first record whose error is more than rounding explains.

    Attributes:
        step: Its step.
        stream: Its stream's name in run A.
        call: Which of the layer's calls in that step it is.
        error: ‖A - B‖ / ‖A‖, or for integers the share of elements that differ. It is infinite
            if the shapes or the numbers of calls differ, or only one of the runs has a NaN.
        expected: The error that its inputs, its past and its dtypes explain.
        cause: "data", "weights", "forward", "backward" or "optimizer".
        meaning: What that means, and where to look.
    """

    step: int
    stream: str
    call: int
    error: float
    expected: float
    cause: Cause
    meaning: str


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`. Printing it gives the finding in a few lines.

    Attributes:
        paths: Where A and B are.
        verdict: "identical" if all records are equal, "rounding" if rounding explains every
            difference, and "diverged" if it does not. It is "incomplete" if nothing diverged, but
            one run lacks layers or steps of a kind that both have recorded.
        first: The first divergence, or None.
        incomparable_from: The step from which training has amplified rounding so much that only
            the data can still be checked, or None.
        records: The number of records that were paired.
        unpaired: The streams, steps and shapes that only one of the runs has.
        notes: What else to know when reading the verdict.
    """

    paths: tuple[str, str]
    verdict: Verdict
    first: Divergence | None
    incomparable_from: int | None
    records: int
    unpaired: list[Unpaired]
    notes: list[str]
    _table: ErrorTable
    _horizons: dict[str, int]
    """`incomparable_from`, under the name of its stage."""

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the error of every paired record.

        Returns:
            A row for each record, in the order of execution. The columns are `stream`, `stage`,
            `kind`, `name`, `step`, `call`, `repeat`, `error` and `expected`.

        Examples:
            >>> compare("before.zarr", "after.zarr").to_pandas().nlargest(5, "error")
        """
        import pandas

        return pandas.DataFrame.from_records(self._table.rows(), columns=COLUMNS)

    def plot(self, *, stage: str | None = None, streams: str | None = None) -> "Figure":
        """Draw the error by stream and step, with the first divergence marked.

        Args:
            stage: By default that of the first divergence, or else "train".
            streams: A glob, such as "train/output/*". By default all.

        Returns:
            A matplotlib figure.

        Raises:
            NotRecordedError: Nothing was compared in that stage, or the glob matches nothing.
        """
        from lightning_tap.comparison.plot import ErrorGrid, draw  # loads matplotlib

        by_stage = {own: self._table.streams(own) for own in self._table.stages()}
        chosen = {
            own: [name for name in names if fnmatchcase(name, streams or "*")]
            for own, names in by_stage.items()
            if stage in (None, own)
        }
        if not chosen:
            raise NotRecordedError(f"nothing was compared in {stage!r}: write one of {[*by_stage]}")
        if not (stages := [own for own, names in chosen.items() if names]):
            near = nearest(streams or "", (name for names in by_stage.values() for name in names))
            raise NotRecordedError(
                f"no compared stream matches {streams!r}: the nearest are {near}"
            )
        first = self.first.stream if self.first else None
        stage = next((own for own in stages if first in chosen[own]), stages[0])
        grid = ErrorGrid.of(self._table, stage).select(chosen[stage])
        picture = draw(grid, self._mark(), self._horizons.get(stage))
        picture.add_title(printable(self._finding()[0]))
        return picture

    def report(self, path: str | os.PathLike[str] = "diff.html") -> Path:
        """Write the finding, the plots and the unpaired records to one HTML file.

        Args:
            path: A local file.

        Returns:
            The file's path.

        Raises:
            ConfigError: `path` is not a local file in a folder that exists.

        Examples:
            >>> compare("before.zarr", "after.zarr").report("diff.html")
        """
        from lightning_tap.comparison.page import write_page  # loads matplotlib
        from lightning_tap.comparison.plot import ErrorGrid

        target = checked_target(path)
        lines = [(_STYLES.get(self.verdict, "good"), line) for line in self._finding()]
        lines += [("note", line) for line in [*self.notes, *_unpaired_lines(self.unpaired)]]
        grids = {stage: ErrorGrid.of(self._table, stage) for stage in self._table.stages()}
        write_page(target, self.paths, lines, grids, self._mark(), self._horizons, self.unpaired)
        return target

    def to_dict(self) -> dict[str, Any]:
        """Return the result in a form that `json.dumps` takes.

        Returns:
            The attributes, as strict JSON. An infinite error becomes None.
        """
        first = asdict(self.first) if self.first else None
        if first and not math.isfinite(first["error"]):
            first["error"] = None
        return {
            "paths": list(self.paths),
            "verdict": self.verdict,
            "first": first,
            "incomparable_from": self.incomparable_from,
            "records": self.records,
            "unpaired": [asdict(each) for each in self.unpaired],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        lines = [*self._finding(), *self.notes, *_unpaired_lines(self.unpaired)]
        return "\n".join(map(printable, lines))

    def _mark(self) -> tuple[str, int] | None:
        return (self.first.stream, self.first.step) if self.first else None

    def _finding(self) -> list[str]:
        """Put the verdict in words."""
        if first := self.first:
            call = f", call {first.call}" if first.call else ""
            lines = [f"diverged at step {first.step}, in {first.stream}{call}", first.meaning]
            if math.isfinite(first.error):
                size = f"{first.error:.2g}, where rounding explains {first.expected:.2g}"
                lines.insert(1, f"The error is {size}.")
        elif self.verdict == "incomplete":
            lines = [f"incomplete: {self.records:,} paired records agree, but others have no pair"]
        elif self.verdict == "identical":
            lines = [f"identical: all {self.records:,} paired records are equal"]
        else:
            lines = [f"rounding: it explains the differences in {self.records:,} paired records"]
        for stage, step in self._horizons.items():
            where = f"{stage} step" if stage not in ("train", "") else "step"
            lines.append(
                f"From {where} {step} on, the runs can no longer be compared: training has "
                "amplified rounding so much that it would hide a bug."
            )
        return lines


def _unpaired_lines(unpaired: list[Unpaired]) -> list[str]:
    groups: dict[tuple[str, str], list[Unpaired]] = defaultdict(list)
    for each in unpaired:
        groups[each.reason, each.run].append(each)
    lines = []
    for (reason, run), group in groups.items():
        names = [f"{e.stream} ({e.detail})" if e.detail else e.stream for e in group[:_NAMES_SHOWN]]
        more = f" and {len(group) - len(names)} more" if len(group) > len(names) else ""
        low, high = min(e.first_step for e in group), max(e.last_step for e in group)
        steps = f"step {low}" if low == high else f"steps {low} to {high}"
        head = {
            "stream": f"Only in {run}",
            "steps": f"Only in {run}, at {steps}",
            "calls": f"More calls in {run}, at {steps}",
            "shape": f"Other shapes, at {steps}",
            "layout": f"Not comparable as recorded, at {steps}",
        }[reason]
        lines.append(f"{head}: {', '.join(names)}{more}")
    return lines
