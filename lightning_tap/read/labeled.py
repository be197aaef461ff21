"""A stream as a lazy `xarray.DataArray`."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from lightning_tap.read.chunk_reads import groups
from lightning_tap.read.records import Records
from lightning_tap.read.sample_ids import SampleIds
from lightning_tap.read.step_array import StepArray


class _Backend(BackendArray):
    """Lets xarray put off reading until the values of a selection are needed."""

    def __init__(self, array: StepArray) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._array.__getitem__)


def to_xarray(records: Records, records_of: Callable[[str], Records]) -> xarray.DataArray:
    """Label the axes of some records. See `Stream.to_xarray`."""
    array = StepArray(records)
    part, coords = records.part(0), dict[str, Any](array.labels)
    firsts = records.table[records.step_column.searchsorted(array.labels["step"])]
    coords |= {column: ("step", firsts[column]) for column in ("epoch", "global_step")}
    if part.info.fields:
        coords["field"] = list(part.info.fields)
    if "sample" in array.dims and (ids := SampleIds.of(records_of, part.stream.stage)):
        coords |= _sample_ids(array, ids)
    values = xarray.Variable(array.dims, indexing.LazilyIndexedArray(_Backend(array)))
    return xarray.DataArray(values, coords, name=records.name)


def _sample_ids(array: StepArray, ids: SampleIds) -> dict[str, Any]:
    """Return the coordinate of the ids. A step has none unless all its calls have their samples."""
    steps = array.labels["step"].tolist()
    found: NDArray[Any] = np.full((len(steps), array.shape[len(array.labels)]), np.nan, object)
    boxes = np.column_stack([array.records.table["rank"], array.first_samples, array.shapes[:, 0]])
    for row, step, own in zip(found, steps, groups(array.places[:, 0]), strict=True):
        ranks = sorted(set(map(tuple, boxes[own].tolist())))
        batches = [ids.at(step, rank) or [] for rank, _, _ in ranks]
        ends = list(accumulate(map(len, batches), initial=0))
        if [(first, first + count) for _, first, count in ranks] == list(pairwise(ends)):
            row[: ends[-1]] = [each for batch in batches for each in batch]
    types = set(map(type, found.flat))
    if types <= {float}:
        return {}
    return {
        "sample_id": (("step", "sample"), np.array(found.tolist()) if types == {int} else found)
    }
