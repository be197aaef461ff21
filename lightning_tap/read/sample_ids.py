"""Which sample each row of a batch is, by the ids that the setting `sample_id` recorded."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_tap.errors import ConfigError, NotRecordedError, TapError
from lightning_tap.format import tagged
from lightning_tap.format.names import STRUCTURE
from lightning_tap.format.scalars import SampleId
from lightning_tap.read.records import Records

NO_IDS = "add the run setting sample_id, with the path in the batch that holds the ids"


@dataclass(frozen=True)
class SampleIds:
    """The ids of one stage. There is a record for each step and rank."""

    records: Records

    @classmethod
    def of(cls, records_of: Callable[[str], Records], stage: str) -> "SampleIds | None":
        """Return a stage's ids, or None if the run has none."""
        try:
            return cls(records_of(f"{stage}/{STRUCTURE}/sample_id"))
        except NotRecordedError:
            return None

    def ranks(self, step: int) -> list[int]:
        """Return the ranks that have ids at a step."""
        return list(self.records.at(step).table["rank"].tolist())

    def at(self, step: int, rank: int) -> list[SampleId] | None:
        """Return the ids of a rank's batch, in its order."""
        records = self.records.at(step)
        indexes = np.flatnonzero(records.table["rank"] == rank)
        return _ids(records, int(indexes[0])) if len(indexes) else None

    def earlier_in_pass(self, step: int) -> set[SampleId]:
        """Return the ids that any rank had before a step, in the same pass over its loader.

        A pass is known by its epoch and its rising `batch_idx`. Without an epoch there is none.
        """
        table, seen = self.records.table, set[SampleId]()
        index = int(self.records.step_column.searchsorted(step))
        if index == len(table) or table["step"][index] != step or table["epoch"][index] < 0:
            return seen
        for earlier in range(index - 1, -1, -1):
            row, following = table[earlier], table[earlier + 1]
            is_same_loader = all(row[key] == following[key] for key in ("epoch", "dataloader_idx"))
            restarts = 0 <= following["batch_idx"] <= row["batch_idx"]
            if row["step"] != following["step"] and (restarts or not is_same_loader):
                break
            seen.update(_ids(self.records, earlier))
        return seen


def _ids(records: Records, index: int) -> list[SampleId]:
    array = records.array(index)
    is_json = not records.part(index).info.torch_dtype
    return list(tagged.loads(array.tobytes()) if is_json else array.tolist())


def rows_of_sample(
    records: Records, records_of: Callable[[str], Records], wanted: object
) -> dict[int, Any]:
    """Return one sample's row of each step of a stream. See `Stream.sample`."""
    if not isinstance(wanted, SampleId) and hasattr(wanted, "item") and not np.ndim(wanted):  # type: ignore[arg-type]
        wanted = wanted.item()
    if not isinstance(wanted, SampleId):
        raise ConfigError(f"{wanted!r:.40} is not a sample id: give one integer or one string")
    if not (ids := SampleIds.of(records_of, records.parts[0].stream.stage)):
        raise NotRecordedError(f"{records.name} has no sample ids: {NO_IDS}")
    found = defaultdict(list)
    example: list[SampleId] = []
    for step in np.unique(records.step_column).tolist():
        at_step = records.at(step)
        for rank in np.unique(at_step.table["rank"]).tolist():
            batch = ids.at(step, rank) or []
            example = example or batch[:1]
            for position in (position for position, own in enumerate(batch) if own == wanted):
                own_records = at_step[at_step.table["rank"] == rank]
                found[step].append(_row(own_records, position, len(batch)))
    if not found:
        hint = f"its ids are such as {example[0]!r}" if example else "its steps have no ids"
        raise NotRecordedError(f"the sample {wanted!r} is in no step of {records.name}: {hint}")
    return {step: rows[0] if len(rows) == 1 else _stacked(rows) for step, rows in found.items()}


def _stacked(rows: list[Any]) -> Any:
    is_alike = all(isinstance(row, np.ndarray) and row.shape == rows[0].shape for row in rows)
    return np.stack(rows) if is_alike else rows


def _row(records: Records, position: int, batch_size: int) -> Any:
    if len(records) > 1:
        column = "call" if len(np.unique(records.table["call"])) > 1 else "repeat"
        raise TapError(
            f"{records.name} has several {column}s at step {records.table['step'][0]}: choose one, "
            f"as in stream.select({column}={records.table[column][0]}).sample(...)"
        )
    info, shape = records.part(0).info, records.shape(0)
    if not info.torch_dtype:
        values = tagged.loads(records.array(0).tobytes())
        if isinstance(values, list | tuple) and len(values) == batch_size:
            return values[position]
    elif info.layout == "batch" and shape[:1] == (batch_size,) and (info.folded or not info.reduce):
        size = math.prod(shape[1:])
        return records.elements(0, position * size, (position + 1) * size).reshape(shape[1:])
    raise TapError(
        f"{records.name} has no row for each of the {batch_size} samples at {records.where(0)}: "
        "record a tensor whose first axis is the batch, with batch_axis if need be, and reduce "
        "only its other axes"
    )
