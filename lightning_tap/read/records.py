"""A stream's records in one table, and their values."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import ConfigError, TapError
from lightning_tap.format.index import COLUMNS, UNKNOWN, columns
from lightning_tap.format.masks import fits
from lightning_tap.read.chunk_reads import ReadPlan
from lightning_tap.read.distributed import ShardedTensor
from lightning_tap.read.part import StoredPart, load_each
from lightning_tap.read.selection import Indices, Ints

_ORDER = ("step", "rank", "call", "repeat")
_LARGEST = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Records:
    """Records in the order (step, rank, call, repeat). `owners` says which part holds each."""

    name: str
    parts: Sequence[StoredPart]
    table: NDArray[Any]
    owners: NDArray[np.intp]
    partial_steps: Sequence[int] = ()
    withheld_steps: Sequence[int] = ()
    """Those that are hidden since some ranks lack them."""
    removed: Mapping[str, int] = field(default_factory=dict)
    """As `View.removed`."""
    masks: Mapping[int, "MaskStream"] = field(default_factory=dict)
    """By attempt, the masks that the stream's rule named."""

    @classmethod
    def of(
        cls,
        name: str,
        parts: Sequence[StoredPart],
        partial_steps: Sequence[int] = (),
        withheld_steps: Sequence[int] = (),
        removed: Mapping[str, int] | None = None,
    ) -> "Records":
        """Gather the parts' indexes."""
        load_each(parts, "committed")
        names = columns(max((part.info.folded for part in parts), default=0))
        dtype = np.dtype([(column, np.int64) for column in (*names, "rank", "attempt")])
        counts = [len(part.records) for part in parts]
        plain = np.full((sum(counts), len(names) + 2), UNKNOWN, np.int64)
        for part, rows in zip(parts, np.split(plain, np.cumsum(counts)[:-1]), strict=False):
            rows[:, : part.records.shape[1]] = part.records
            rows[:, -2:] = part.info.rank, part.info.attempt
        table = plain.view(dtype).reshape(-1)
        owners = np.repeat(np.arange(len(parts)), counts)
        order = np.lexsort([table[key] for key in _ORDER[::-1]])
        table = plain[order].view(dtype).reshape(-1)  # structured arrays are slow to reorder
        return cls(name, parts, table, owners[order], partial_steps, withheld_steps, removed or {})

    def __getitem__(self, which: Any) -> "Records":
        table, owners = self.table[which], self.owners[which]
        return Records(
            self.name,
            self.parts,
            table,
            owners,
            self.partial_steps,
            self.withheld_steps,
            self.removed,
            self.masks,
        )

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def step_column(self) -> NDArray[np.int64]:
        """The steps as a contiguous array. Each search would copy a strided one."""
        return np.ascontiguousarray(self.table["step"])

    def at(self, step: int) -> "Records":
        """Return one step's records."""
        steps = self.step_column
        return self[steps.searchsorted(step, "left") : steps.searchsorted(step, "right")]

    def select(self, /, **wanted: int | Iterable[int]) -> "Records":
        """Return the records whose index has these values, or one of several."""
        names, records = self.table.dtype.names or (), self
        for column, values in wanted.items():
            if column not in names:
                raise ConfigError(
                    f"the index has no column {column!r}: write one of {', '.join(names)}"
                )
            if column == "step" and isinstance(values, int | np.integer):
                records = records.at(int(values))
            else:
                records = records[is_among(records.table[column], values)]
        return records

    def part(self, index: int) -> StoredPart:
        """Return the part that holds a record."""
        return self.parts[int(self.owners[index])]

    def shape(self, index: int) -> tuple[int, ...]:
        """Return a record's shape."""
        part, first = self.part(index), len(COLUMNS)
        return (*self.table[index].item()[first : first + part.info.folded], *part.row_shape)

    def shapes(self) -> list[tuple[int, ...]]:
        """Return every record's shape."""
        layouts = {
            owner: (self.parts[owner].info.folded, self.parts[owner].row_shape)
            for owner in set(self.owners.tolist())
        }
        first = len(COLUMNS)
        return [
            (*row[first : first + layouts[owner][0]], *layouts[owner][1])
            for row, owner in zip(self.table.tolist(), self.owners.tolist(), strict=True)
        ]

    def offset(self, index: int) -> int:
        """Return the element of its part at which a record starts."""
        return int(self.table["start"][index]) * math.prod(self.part(index).row_shape)

    def refers_to_removed(self, index: int, name: str) -> bool:
        """Say whether a stream that a record names has been removed since, or was not copied."""
        return name in self.removed and bool(self.table["attempt"][index] < self.removed[name])

    def where(self, index: int) -> str:
        """Name a record, for a message."""
        return ", ".join(f"{key} {self.table[index][key]}" for key in _ORDER[:3])

    def array(self, index: int) -> NDArray[Any]:
        """Return a record's values as they are stored."""
        shape = self.shape(index)
        return self.elements(index, 0, math.prod(shape)).reshape(shape)

    def elements(self, index: int, start: int, stop: int) -> NDArray[Any]:
        """Return a range of a record's elements, in C order. This suits a record of any size."""
        first = self.offset(index)
        return self.part(index).read(first + start, first + stop)

    def mask(self, index: int) -> NDArray[np.bool_] | None:
        """Return which positions of a record's leading axes are real, if a mask applies to it."""
        masks = self.masks.get(int(self.table["attempt"][index])) if self.masks else None
        return masks.of(self, index) if masks else None

    def joined(self) -> NDArray[Any]:
        """Make one array of the ranks' records of one tensor."""
        info = self.part(0).info
        if info.shard:
            return self._sharded_tensor().read()
        if info.group and info.group.axis is not None:
            return np.concatenate([each._slices_joined() for each in self._by_group()])
        if len(self) == 1 or (info.layout == "replica" and not info.group):
            return self.array(0)
        if self.needs_equal_ranks and len(copies := self.one_of_each_group()) < len(self):
            return copies.joined()
        shapes, is_stacked = self.shapes(), self.is_stacked
        if len({(len(shape), shape if is_stacked else shape[1:]) for shape in shapes}) > 1:
            raise TapError(
                f"{self.name} has the shapes {shapes} on its ranks at step {self.step_column[0]}, "
                "which can't be joined: read one at a time, with rank="
            )
        parts, sizes = [self.part(i) for i in range(len(self))], list(map(math.prod, shapes))
        flat = np.empty(sum(sizes), np.result_type(*{part.data.dtype for part in parts}))
        plan, done = ReadPlan(), 0
        for index, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            plan.add_range(part, self.offset(index), flat[done : done + size])
            done += size
        plan.run()
        if is_stacked:
            return flat.reshape(len(self), *shapes[0])
        return flat.reshape(sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def needs_equal_ranks(self) -> bool:
        """Whether the ranks of a group give one value together, and not an entry each."""
        info = self.part(0).info
        is_listed = info.layout == "batch" and info.torch_dtype and self.is_stacked
        return bool(info.group) and not (info.shard or is_listed)

    def without_copies(self, content: Callable[[int], Hashable] | None = None) -> "Records":
        """Drop the records of one tensor that equal a lower rank's in the same group.

        `content` gives what to compare of a record. By default, that is its stored bytes.
        """
        first: dict[Hashable, int] = {}
        for index in range(len(self)):
            group = self.part(index).info.group
            may_be_copy = group and group.axis is None
            first.setdefault(
                (group, (content or self._digest)(index)) if may_be_copy else index, index
            )
        return self[list(first.values())]

    def one_of_each_group(self, content: Callable[[int], Hashable] | None = None) -> "Records":
        """As `without_copies`, but raise if the ranks of a group differ."""
        distinct = self.without_copies(content)
        for each in distinct._by_group():
            if len(each) > 1:
                raise TapError(
                    f"{self.name} differs between the ranks {each.table['rank'].tolist()} at step "
                    f"{self.step_column[0]}, as under tensor or pipeline parallelism, and how they "
                    "fit together is unknown: read one at a time, with rank="
                )
        return distinct

    def refuse_rows_of_groups(self) -> None:
        """Raise if laying the records end to end would take a group's ranks for batches."""
        if not (len(self) and any(part.info.group for part in self.parts)):
            return
        groups = [part.info.group for part in self.parts]
        labels = np.array([group.first_rank if group else -1 for group in groups])[self.owners]
        keys = np.column_stack([labels, *(self.table[key] for key in ("step", "call", "repeat"))])
        keys = keys[labels >= 0]
        if self.needs_equal_ranks and len(np.unique(keys, axis=0)) < len(keys):
            raise TapError(
                f"{self.name} has records of several ranks that are not separate batches, so they "
                "don't make one array of rows: use read(step), or choose ranks, as in "
                f"stream.select(rank={np.unique(keys[:, 0]).tolist()})"
            )

    @property
    def is_stacked(self) -> bool:
        """Whether the records lack a batch axis, along which the ranks' could be joined."""
        info = self.part(0).info
        has_batch_axis = info.folded or not (info.reduce or self.part(0).stream.kind == "rng")
        return not (self.shape(0) and has_batch_axis)

    def _digest(self, index: int) -> Hashable:
        dtype = self.part(index).info.torch_dtype
        return dtype, self.shape(index), hashlib.sha256(self.array(index).tobytes()).digest()

    def _by_group(self) -> list["Records"]:
        members: dict[Hashable, list[int]] = {}
        for index in range(len(self)):
            members.setdefault(self.part(index).info.group or index, []).append(index)
        return [self[indexes] for indexes in members.values()]

    def _slices_joined(self) -> NDArray[Any]:
        group = self.part(0).info.group
        if not group or len(self) < group.size:
            raise TapError(
                f"{self.name} is split over a group of ranks, and at step {self.step_column[0]} "
                f"only {self.table['rank'].tolist()} are there: read their slices, with rank="
            )
        return np.concatenate([self.array(index) for index in range(len(self))], group.axis)

    def gather_shards(
        self, rows: Ints, key: Sequence[Indices], out: NDArray[Any], targets: Ints
    ) -> None:
        """Read some rows of the tensor that these are the shards of. See `ShardedTensor.gather`."""
        self._sharded_tensor().gather(rows, key, out, targets)

    def _sharded_tensor(self) -> ShardedTensor:
        pieces = [(self.part(i), self.offset(i), shape) for i, shape in enumerate(self.shapes())]
        return ShardedTensor(self.name, int(self.step_column[0]), pieces)


class MaskStream:
    """A stream with a mask for each step and rank. Its files are read when they are needed."""

    def __init__(self, parts: Sequence[StoredPart]) -> None:
        self._parts = parts

    @cached_property
    def _records(self) -> Records:
        return Records.of(str(self._parts[0].stream), self._parts)

    def of(self, records: Records, index: int) -> NDArray[np.bool_] | None:
        """Return the mask of a record's step and rank, if there is one and it fits the record."""
        masks = self._records.at(records.table["step"][index])
        for own in np.flatnonzero(masks.table["rank"] == records.table["rank"][index]).tolist():
            if masks.part(own).info.torch_dtype and fits(masks.shape(own), records.shape(index)):
                return masks.array(own).astype(bool)
        return None


def is_among(numbers: Ints, wanted: int | Iterable[int]) -> NDArray[np.bool_]:
    """Say which numbers are among the wanted ones. A range is never expanded to a list."""
    if not isinstance(wanted, range):
        return np.isin(numbers, list(wanted) if isinstance(wanted, Iterable) else wanted)
    rising = wanted if wanted.step > 0 else wanted[::-1]
    # No column of an index is below -1, and leaving those numbers out keeps the rest in int64.
    rising = rising[max(0, -((rising.start + 1) // rising.step)) :]
    if not rising or rising[0] > _LARGEST:
        return np.zeros(len(numbers), bool)
    first, last, step = rising[0], min(rising[-1], _LARGEST), min(rising.step, _LARGEST)
    return (first <= numbers) & (numbers <= last) & (numbers % step == first % step)
