"""Undoing what many ranks do to the same global batch: its order, and the gradients' scale."""

import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

import numpy as np

from lightning_tap.comparison.difference import Difference
from lightning_tap.comparison.matrix import Matrix
from lightning_tap.comparison.measurement import ROLES, Measurement
from lightning_tap.config.values import STAGES
from lightning_tap.format.names import STRUCTURE, StreamName
from lightning_tap.read.reader import RunReader
from lightning_tap.read.sample_ids import SampleId, SampleIds


class SampleOrder:
    """Finds where the samples of A's batches are in B's, if both runs record `sample_id`."""

    def __init__(self, a: RunReader, b: RunReader) -> None:
        self._ids: dict[str, tuple[SampleIds, SampleIds]] = {}
        for stage in STAGES:
            if (name := f"{stage}/{STRUCTURE}/sample_id") in a and name in b:
                self._ids[stage] = SampleIds(a.scan(name)), SampleIds(b.scan(name))
        self.is_shuffled = False
        """Whether any step has the same samples in another order, once `measure` is done."""

    def measure(self) -> Iterator[Measurement]:
        """Yield a measurement for each step whose batches hold other samples."""
        for stage, (ours, theirs) in self._ids.items():
            steps = np.intersect1d(ours.records.step_column, theirs.records.step_column)
            for step in map(int, steps):
                a, b = _batch(ours, step), _batch(theirs, step)
                missing = Counter(a) - Counter(b)
                self.is_shuffled |= a != b and len(a) == len(b) and not missing
                if missing and len(a) == len(b):
                    error = missing.total() / len(a)
                    detail = f"sample {next(iter(missing))!r:.40} is only in A's batch"
                    yield Measurement.of(
                        StreamName(stage, STRUCTURE, "sample_id"),
                        ours.records.at(step).table[0],
                        Difference(error, worst=error, samples=len(a), detail=detail),
                    )._replace(order=sys.maxsize)  # after the batch, which says more

    def at(self, stage: str, step: int) -> list[int] | None:
        """Return B's position of each of A's samples; None if they are in order, or are others."""
        if not self.is_shuffled or stage not in self._ids:
            return None
        a, b = (_batch(ids, step) for ids in self._ids[stage])
        if a == b or Counter(a) != Counter(b):
            return None
        positions: dict[SampleId, deque[int]] = defaultdict(deque)
        for position, sample in enumerate(b):
            positions[sample].append(position)
        return [positions[sample].popleft() for sample in a]


def _batch(ids: SampleIds, step: int) -> list[SampleId]:
    return [sample for rank in ids.ranks(step) for sample in ids.at(step, rank) or ()]


class RankScale:
    """The factors between the gradients and losses of runs with different numbers of ranks.

    Under DDP an activation's gradient is that of its rank's own mean loss. Each factor is taken
    once, from the first record that it applies to, so a later layer or step cannot change it.
    """

    def __init__(self) -> None:
        self.factors: dict[tuple[str, float], float] = {}
        """By family of kinds, and B's number of ranks divided by A's."""

    def of(self, kind: str, ranks_ratio: float, a: Matrix, b: Matrix) -> float:
        """Return what to divide B's record by."""
        family = scaled_family(kind)
        if not family or ranks_ratio == 1:
            return 1.0
        if (key := (family, ranks_ratio)) not in self.factors:
            with np.errstate(all="ignore"):
                products = np.zeros(3)
                for _, *blocks in a.blocks(b):
                    x, y = (np.asarray(block, np.float64).reshape(-1) for block in blocks)
                    products += x @ y, x @ x, y @ y
                xy, xx, yy = products
                factor, likeness = xy / xx, xy / np.sqrt(xx * yy)
            if not likeness > 0.9:
                return 1.0
            usual = (1.0, ranks_ratio, 1 / ranks_ratio)
            near = [value for value in usual if math.isclose(value, factor, rel_tol=0.05)]
            if near:
                self.factors[key] = near[0]
            else:
                self.factors[key] = float(factor) if ROLES.get(kind) == "backward" else 1.0
        return self.factors[key]


def scaled_family(kind: str) -> str | None:
    """Name the kinds that share a factor with this one, if it may have one."""
    if kind in ("loss", "param_grad", "sample_grad_norm"):
        return kind
    return "activation gradient" if ROLES.get(kind) == "backward" else None
