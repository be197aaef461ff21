"""Reading a tensor of which each rank has recorded one block."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import TapError
from lightning_tap.read.chunk_reads import ReadPlan
from lightning_tap.read.part import StoredPart
from lightning_tap.read.selection import Indices, Ints, between, shifted


class _Block(NamedTuple):
    """One rank's record. `offset` counts elements of its part, `corner` lies in the tensor."""

    part: StoredPart
    offset: int
    shape: tuple[int, ...]
    corner: tuple[int, ...]


class ShardedTensor:
    """The ranks' records of one tensor, each as (part, first element in the part, shape)."""

    def __init__(
        self, name: str, step: int, records: Sequence[tuple[StoredPart, int, tuple[int, ...]]]
    ) -> None:
        self._name, self._step = name, step
        self._parts = [part for part, _, _ in records]
        assert self._parts[0].info.shard
        self.shape = self._parts[0].info.shard.global_shape
        self._blocks: dict[tuple[int, ...], _Block] = {}
        self._repeats: list[_Block] = []  # from a replica, or from a mesh with another batch
        for part, offset, shape in records:
            shard = part.info.shard
            if shard is None or shard.global_shape != self.shape:
                raise self._several_tensors(part)
            if math.prod(shape):
                block = _Block(part, offset, shape, shard.offset)
                first = self._blocks.setdefault(block.corner, block)
                if first.shape != shape:
                    raise self._several_tensors(part)
                if first is not block:
                    self._repeats.append(block)
        if sum(math.prod(block.shape) for block in self._blocks.values()) != math.prod(self.shape):
            raise TapError(
                f"{name} is sharded, and at step {step} only the ranks {self._ranks()} are there: "
                "read their shards, with rank="
            )

    def read(self) -> NDArray[Any]:
        """Return the whole tensor."""
        folded = max(part.info.folded for part in self._parts)
        rows = np.arange(math.prod(self.shape[:folded]))
        out = np.empty((len(rows), *self.shape[folded:]), self._parts[0].data.dtype)
        self.gather(rows, [range(length) for length in self.shape[folded:]], out, rows)
        return out.reshape(self.shape)

    def gather(self, rows: Ints, key: Sequence[Indices], out: NDArray[Any], targets: Ints) -> None:
        """Copy what `key` chooses of some rows to `out[targets]`, as `ReadPlan.add_rows` does.

        The axes before those of `key` are folded into rows.
        """
        plan = ReadPlan()
        for block in self._blocks.values():
            if found := self._intersect(block, rows, key, out):
                offsets, shape, own_key, view, inside = found
                plan.add_rows(block.part, offsets, shape, own_key, view, targets[inside])
        plan.run()
        for block in self._repeats:
            if found := self._intersect(block, rows, key, out):
                offsets, shape, own_key, view, inside = found
                repeat, plan = np.empty((len(offsets), *view.shape[1:]), out.dtype), ReadPlan()
                plan.add_rows(block.part, offsets, shape, own_key, repeat, range(len(repeat)))
                plan.run()
                if repeat.tobytes() != view[targets[inside]].tobytes():
                    raise self._several_tensors(block.part)

    def _intersect(
        self, block: _Block, rows: Ints, key: Sequence[Indices], out: NDArray[Any]
    ) -> tuple[Ints, tuple[int, ...], list[Indices], NDArray[Any], NDArray[np.bool_]] | None:
        """Return the part of a request that lies in a block, in the block's coordinates."""
        folded = len(self.shape) - len(key)
        leading = np.unravel_index(rows, self.shape[:folded]) if folded else ()
        inside, slices = np.ones(len(rows), bool), [slice(None)]
        local: list[Indices] = []
        for indices, low, length in zip([*leading, *key], block.corner, block.shape, strict=True):
            if isinstance(indices, range):
                slices.append(between(indices, low, low + length))
                local.append(shifted(indices[slices[-1]], -low))
            else:
                inside &= (low <= indices) & (indices < low + length)
                local.append(indices - low)
        if not (inside.any() and all(map(len, local))):
            return None
        local = [each if isinstance(each, range) else each[inside] for each in local]
        offsets = np.full(inside.sum(), block.offset)
        for axis in range(folded):
            offsets += np.multiply(local[axis], math.prod(block.shape[axis + 1 :]))
        return offsets, block.shape[folded:], local[folded:], out[tuple(slices)], inside

    def _ranks(self) -> list[int]:
        return [part.info.rank for part in self._parts]

    def _several_tensors(self, mismatch: StoredPart) -> TapError:
        ranks, step = self._ranks(), self._step
        return TapError(
            f"{self._name} is sharded, and at step {step} the ranks {ranks} hold several "
            "tensors, as data-parallel groups do: read one group's, as in "
            f"stream.select(rank={ranks[: self._parts.index(mismatch)]}).read({step})"
        )
