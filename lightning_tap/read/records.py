"""A stream's records in one table, and their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import TapError
from lightning_tap.format import index
from lightning_tap.read.part import StoredPart, load_each

_ORDER = ("step", "rank", "call", "repeat")


@dataclass(frozen=True)
class Records:
    """Records in the order (step, rank, call, repeat). `owners` says which part holds each."""

    name: str
    parts: Sequence[StoredPart]
    table: NDArray[Any]
    owners: NDArray[np.intp]
    partial_steps: Sequence[int] = ()
    withheld_steps: Sequence[int] = ()
    """Those that are hidden since some ranks lack them."""

    @classmethod
    def of(
        cls,
        name: str,
        parts: Sequence[StoredPart],
        partial_steps: Sequence[int] = (),
        withheld_steps: Sequence[int] = (),
    ) -> "Records":
        """Gather the parts' indexes."""
        load_each(parts, "committed")
        columns = index.columns(max((part.info.folded for part in parts), default=0))
        dtype = np.dtype([(column, np.int64) for column in (*columns, "rank", "attempt")])
        counts = [len(part.records) for part in parts]
        plain = np.full((sum(counts), len(columns) + 2), index.UNKNOWN, np.int64)
        for part, rows in zip(parts, np.split(plain, np.cumsum(counts)[:-1]), strict=False):
            rows[:, : part.records.shape[1]] = part.records
            rows[:, -2:] = part.info.rank, part.info.attempt
        table = plain.view(dtype).reshape(-1)
        owners = np.repeat(np.arange(len(parts)), counts)
        order = np.lexsort([table[key] for key in _ORDER[::-1]])
        return cls(name, parts, table, owners, partial_steps, withheld_steps)[order]

    def __getitem__(self, which: Any) -> "Records":
        return replace(self, table=self.table[which], owners=self.owners[which])

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def step_column(self) -> NDArray[np.int64]:
        """The steps, contiguous, or a search would copy them each time."""
        return np.ascontiguousarray(self.table["step"])

    def at(self, step: int) -> "Records":
        """Return one step's records."""
        steps = self.step_column
        return self[steps.searchsorted(step, "left") : steps.searchsorted(step, "right")]

    def part(self, place: int) -> StoredPart:
        """Return the part that holds a record."""
        return self.parts[int(self.owners[place])]

    def shape(self, place: int) -> tuple[int, ...]:
        """Return a record's shape."""
        part, row = self.part(place), self.table[place]
        return (*(int(row[f"dim{axis}"]) for axis in range(part.info.folded)), *part.row_shape)

    def shapes(self) -> list[tuple[int, ...]]:
        """Return every record's shape."""
        forms = {
            owner: (self.parts[owner].info.folded, self.parts[owner].row_shape)
            for owner in np.unique(self.owners).tolist()
        }
        first = len(index.COLUMNS)
        return [
            (*row[first : first + forms[owner][0]], *forms[owner][1])
            for row, owner in zip(self.table.tolist(), self.owners.tolist(), strict=True)
        ]

    def where(self, place: int) -> str:
        """Name a record, for a message."""
        return ", ".join(f"{key} {self.table[place][key]}" for key in _ORDER[:3])

    def array(self, place: int) -> NDArray[Any]:
        """Return a record's values as they are stored."""
        part, row = self.part(place), self.table[place]
        size = math.prod(part.row_shape)
        return part.read(int(row["start"]) * size, int(row["stop"]) * size).reshape(
            self.shape(place)
        )

    def elements(self, place: int, start: int, stop: int) -> NDArray[Any]:
        """Return a range of a record's elements, in C order. This suits a record of any size."""
        part = self.part(place)
        first = int(self.table["start"][place]) * math.prod(part.row_shape)
        return part.read(first + start, first + stop)

    def joined(self) -> NDArray[Any]:
        """Make one array of the ranks' records of one tensor."""
        info, step = self.part(0).info, self.table["step"][0]
        if info.shard:
            return self._assembled(info.shard.global_shape)
        if len(self) == 1 or info.layout == "replica":
            return self.array(0)
        shapes = [self.shape(place) for place in range(len(self))]
        if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
            raise TapError(
                f"{self.name} has the shapes {shapes} on its ranks at step {step}, which can't be "
                "joined: read one at a time, with rank="
            )
        arrays = [self.array(place) for place in range(len(self))]
        has_batch_axis = info.folded or not (info.reduce or self.part(0).stream.kind == "rng")
        return np.concatenate(arrays) if shapes[0] and has_batch_axis else np.stack(arrays)

    def _assembled(self, shape: tuple[int, ...]) -> NDArray[Any]:
        step, ranks = self.table["step"][0], self.table["rank"].tolist()
        whole = np.empty(shape, self.part(0).data.dtype)
        filled: dict[tuple[int, ...], int] = {}
        for place, piece in enumerate(self.part(0).store.map(self.array, range(len(self)))):
            shard = self.part(place).info.shard
            fits = shard is not None and shard.global_shape == shape
            if shard and fits and piece.size:
                ends = zip(shard.offset, piece.shape, strict=True)
                where: Any = (*(slice(start, start + length) for start, length in ends), ...)
                block = whole[where]
                if shard.offset in filled:  # from a replica, or from a mesh with another batch
                    fits = block.tobytes() == piece.tobytes()
                else:
                    block[...], filled[shard.offset] = piece, piece.size
            if not fits:
                raise TapError(
                    f"{self.name} is sharded, and at step {step} the ranks {ranks} hold several "
                    "tensors, as data-parallel groups do: read one group's, as in "
                    f"stream.select(rank={ranks[:place]}).read({step})"
                )
        if sum(filled.values()) != whole.size:
            raise TapError(
                f"{self.name} is sharded, and at step {step} only the ranks {ranks} are there: "
                "read their shards, with rank="
            )
        return whole
