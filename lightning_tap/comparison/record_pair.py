"""Measuring one record of run A against its counterpart in run B, on all ranks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.comparison import difference
from lightning_tap.comparison.alignment import RankScale
from lightning_tap.comparison.difference import Difference
from lightning_tap.comparison.matrix import JoinedTensor, Matrix
from lightning_tap.comparison.measurement import Measurement
from lightning_tap.comparison.rounding import RunPrecision
from lightning_tap.config.reductions import FINGERPRINT
from lightning_tap.format import tagged
from lightning_tap.format.fingerprint import SIZE
from lightning_tap.format.precision import rounding_of
from lightning_tap.read.records import Records

Masks = list[NDArray[np.bool_]]
"""One for each rank's record."""


class ShapeError(Exception):
    """The two runs computed tensors of different shapes."""


class LayoutError(Exception):
    """The two records can't be compared as they were stored, which says nothing of the runs."""


class RecordPair:
    """The records of one stream, step and call. `ours` are A's, one for each rank.

    Args:
        ranks: The number of ranks that each run had.
        order: B's position of each of A's samples, or None if they are in the same order.

    Raises:
        LayoutError: Only some ranks have recorded, and they had other samples.
    """

    def __init__(
        self, ours: Records, theirs: Records, ranks: list[int], order: list[int] | None
    ) -> None:
        self._stream, self._ranks = ours.part(0).stream, ranks
        has_samples = ours.part(0).info.layout == theirs.part(0).info.layout == "batch"
        self._order = order if has_samples and self._stream.kind != "rng" else None
        self._records = _same_ranks(ours, theirs, ranks) if has_samples else (ours, theirs)
        if ranks[0] != ranks[1]:
            self._records = self._records[0].without_copies(), self._records[1].without_copies()
        self._is_pooled = ranks[0] != ranks[1] or self._order is not None
        self._has_groups = any(len(own) > 1 and own.part(0).info.group for own in self._records)
        self._values: tuple[Matrix, Matrix] | None = None

    def measure(
        self,
        precisions: Sequence[RunPrecision],
        scale: RankScale,
        checks_padding: bool,
        previous: "RecordPair | None",
    ) -> Measurement:
        """Measure the real positions and, if `checks_padding`, the padding apart from them.

        For weights, `previous` is the stream's pair before this one.

        Raises:
            ShapeError: The shapes differ.
            LayoutError: The values can't be compared.
        """
        ours, theirs = self._records
        info, row = ours.part(0).info, ours.table[0]
        dtypes = [records.part(0).info.torch_dtype for records in self._records]
        if not any(dtypes):
            a, b = (_json_value(records, self._is_pooled) for records in self._records)
            if self._order and isinstance(b, list) and len(b) == len(self._order):
                b = [b[index] for index in self._order]
            found = difference.of_values(a, b, self._stream.kind == "optimizer")
            return Measurement.of(self._stream, row, found, rounding=rounding_of("float32"))
        if not all(dtypes):
            raise LayoutError("a tensor in only one of the runs")

        source, other = precisions[0].source(ours.name), precisions[1].source(theirs.name)
        dtypes += [each[0] for each in (source, other) if each]
        rounding = max(rounding_of(dtype or "") for dtype in dtypes)
        masks, change, padding = self._masks(), None, 0.0
        found, self._values = self._difference(masks, scale, rounding)
        a, b = self._values
        if masks and checks_padding:
            try:
                inverted = [[~mask for mask in own] for own in masks]
                padding = self._difference(inverted, scale, rounding)[0].error
            except ShapeError:
                padding = math.inf
        if rounding and previous and previous._values and previous._values[0].shape == a.shape:
            change = difference.of_updates(a - previous._values[0], b - previous._values[1])
        if source:
            found, change = _of_source(found, source[1]), change and _of_source(change, source[1])
        return Measurement.of(
            self._stream,
            row,
            found,
            rounding=rounding,
            sample_size=(source and source[1]) or a.shape[1],
            is_reduced=info.reduce not in (None, FINGERPRINT),
            change=change,
            padding_error=padding,
        )

    def _masks(self) -> list[Masks] | None:
        """Return the masks of both runs, if there is padding. One run's may serve for both."""
        if self._is_pooled and self._has_groups:  # A mask describes a rank's own record.
            return None
        ours, theirs = map(_masks_of, self._records)
        if not (ours or theirs):
            return None
        if not self._order and self._records[0].shapes() == self._records[1].shapes():
            ours, theirs = ours or theirs, theirs or ours
        is_padded = ours and theirs and not all(mask.all() for mask in ours + theirs)
        return [ours, theirs] if is_padded else None

    def _difference(
        self, masks: list[Masks] | None, scale: RankScale, rounding: float
    ) -> tuple[Difference, tuple[Matrix, Matrix]]:
        ours, theirs = (JoinedTensor.of(records, self._is_pooled) for records in self._records)
        if masks:
            ours = ours.where(self._records[0], masks[0])
            theirs = theirs.where(self._records[1], masks[1])
        if ours.shape != theirs.shape:
            raise self._mismatch(ours.shape, theirs.shape, bool(masks))
        measure = difference.of_updates if self._stream.kind == "update" else difference.of_samples
        measure = measure if rounding else difference.of_integers
        theirs = theirs.shaped_as(ours)
        a, b = ours.matrix(), theirs.matrix()
        if self._order:
            # The first axis may have the batch's length only by chance.
            in_order = theirs.reordered(self._order).matrix()
            b = b if measure(a, b).error < measure(a, in_order).error / 10 else in_order
        if (factor := scale.of(self._stream.kind, self._ranks[1] / self._ranks[0], a, b)) != 1:
            b = b / factor
        return measure(a, b), (a, b)

    def _mismatch(self, a: tuple[Any, ...], b: tuple[Any, ...], is_masked: bool) -> Exception:
        detail = f"{a} in A and {b} in B" + (", without the padding" if is_masked else "")
        infos = [records.part(0).info for records in self._records]
        # More ranks give more statistics, more copies of a tensor that has no samples, and batches
        # that are each padded to a length of their own.
        are_apart = self._has_groups or not all(isinstance(length, int) for length in a + b)
        has_more_rows = a[1:] == b[1:] and any(info.layout == "batch" for info in infos)
        is_listed = any(info.layout == "batch" and not info.folded for info in infos)
        if self._ranks[0] != self._ranks[1] and (are_apart or has_more_rows or is_listed):
            return LayoutError(detail)
        return ShapeError(detail)


def _masks_of(records: Records) -> Masks:
    if not records.masks or records.part(0).info.shard:
        return []
    masks = [mask for n in range(len(records)) if (mask := records.mask(n)) is not None]
    trailing = {shape[masks[0].ndim :] for shape in records.shapes()} if masks else ()
    return masks if len(masks) == len(records) and len(trailing) == 1 else []


def _of_source(found: Difference, size: int) -> Difference:
    """Turn what was measured on fingerprints into facts about samples of `size` elements."""
    return found._replace(size=found.size * math.sqrt(SIZE / max(1, size)), changes_sign=False)


def _same_ranks(ours: Records, theirs: Records, world_sizes: list[int]) -> tuple[Records, Records]:
    """Keep the records that are of the same samples, where not every rank has recorded."""
    if [len(ours), len(theirs)] == world_sizes:
        return ours, theirs
    ranks_a, ranks_b = ours.table["rank"], theirs.table["rank"]
    common = np.intersect1d(ranks_a, ranks_b)
    if world_sizes[0] != world_sizes[1] or not len(common):
        raise LayoutError(
            f"{len(ours)} of {world_sizes[0]} ranks in A and {len(theirs)} of {world_sizes[1]} in B"
        )
    return ours[np.isin(ranks_a, common)], theirs[np.isin(ranks_b, common)]


def _json_value(records: Records, is_pooled: bool) -> Any:
    each = [tagged.loads(records.array(n).tobytes()) for n in range(len(records))]
    if records.part(0).info.layout == "replica":
        return each if len(each) > 1 and records.part(0).info.group else each[0]
    if all(isinstance(value, list | tuple) for value in each):
        return [item for value in each for item in value]
    if len(each) == 1 or (is_pooled and all(value == each[0] for value in each)):
        return each[0]
    if is_pooled and all(isinstance(value, float) for value in each):
        return sum(each) / len(each)
    if is_pooled:
        raise LayoutError("a value for each rank")
    return each
