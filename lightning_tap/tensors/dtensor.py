"""Where a rank's piece of a DTensor lies in the whole, computed without any collective."""

import math
import sys
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import torch.distributed as dist

from lightning_tap._compat.containers import STRIDED_SHARD, root_mesh
from lightning_tap.format.parts import Shard

_TENSOR_PARALLEL = "tensor_parallel"


def is_dtensor(value: object) -> bool:
    """Say whether a value is a DTensor, without importing its module, which takes a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_sharded(value: Any) -> bool:
    """Say whether each rank holds only part of a value."""
    return is_dtensor(value) and not all(p.is_replicate() for p in value.placements)


def is_first_copy(tensor: Any, among: Collection[int] | None) -> bool:
    """Say whether this is the first of the ranks that hold the same piece, as under HSDP."""
    mesh = tensor.device_mesh
    lower = [rank for rank in _replicas_outside(mesh) if rank < mesh.get_rank()]
    if any(among is None or rank in among for rank in lower):
        return False
    if among is None:
        pairs = zip(tensor.placements, mesh.get_coordinate() or (), strict=False)
        return not any(coordinate for placement, coordinate in pairs if placement.is_replicate())
    rank = mesh.get_rank()
    ours = next((ranks for ranks in _holders(mesh, tensor.placements) if rank in ranks), ())
    return not any(other < rank and other in among for other in ours)


def is_whole(tensor: Any, among: Collection[int]) -> bool:
    """Say whether some ranks, between them, hold all of a tensor."""
    holders = _holders(tensor.device_mesh, tensor.placements)
    return all(not set(ranks).isdisjoint(among) for ranks in holders)


def spans_all_ranks(value: Any) -> bool:
    """Say whether a value is a DTensor that all ranks hold together, as pieces or as copies."""
    if not is_dtensor(value):
        return False
    mesh = value.device_mesh
    return bool(mesh.size() * max(1, len(_replicas_outside(mesh))) == dist.get_world_size())


def is_cut_in_order(tensor: Any, mesh_axis: int, axis: int) -> bool:
    """Say whether an axis of the mesh cuts one of the tensor's into blocks, in the ranks' order."""
    placement, ranks = tensor.placements[mesh_axis], tensor.device_mesh.mesh
    is_rising = bool((ranks.diff(dim=mesh_axis) > 0).all())
    return type(placement).__name__ == "Shard" and placement.dim % tensor.ndim == axis and is_rising


def _replicas_outside(mesh: Any) -> list[int]:
    """List the ranks of this one's tensor-parallel group, if that doesn't cut the mesh.

    What FSDP2 alone has cut under Lightning's two-way mesh is the same on each of them.
    """
    root = root_mesh(mesh)
    if root is mesh or _TENSOR_PARALLEL not in (root.mesh_dim_names or ()):
        return []
    group = dist.get_process_group_ranks(root.get_group(_TENSOR_PARALLEL))
    return group if len(set(group).intersection(mesh.mesh.flatten().tolist())) == 1 else []


def _holders(mesh: Any, placements: Sequence[Any]) -> list[list[int]]:
    """List, for each piece, the ranks that have it."""
    axes = sorted(range(mesh.ndim), key=lambda axis: placements[axis].is_replicate())
    copies = math.prod(mesh.size(axis) for axis in axes if placements[axis].is_replicate())
    return list(mesh.mesh.permute(axes).reshape(-1, copies).tolist())


def locate(tensor: Any, local_shape: Sequence[int]) -> Shard:
    """Place this rank's piece. A ValueError says why it is not a block of the whole."""
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError("this rank is not in the DTensor's mesh")
    shard, shape = block(tuple(tensor.shape), placements, tuple(mesh.shape), tuple(coordinate))
    if shape != tuple(local_shape) and not (0 in shape and 0 in local_shape):
        raise ValueError(
            f"the DTensor's piece has the shape {tuple(local_shape)}, not the {shape} of its "
            "placement, so its offset is unknown"
        )
    return shard


@lru_cache(maxsize=4096)
def block(
    whole: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> tuple[Shard, tuple[int, ...]]:
    """Return a piece's offset and shape. Each mesh axis cuts as `torch.chunk` does."""
    shape, offset = list(whole), [0] * len(whole)
    cuts: dict[int, list[int]] = {}
    for number, placement in reversed(list(enumerate(placements))):
        kind = type(placement).__name__
        if placement.is_partial():
            raise ValueError(
                f"its value is a sum over ranks ({placement}) that none of them holds, and "
                "recording adds no collective"
            )
        if kind not in ("Replicate", "Shard", STRIDED_SHARD):
            raise ValueError(f"a DTensor placed as {placements} is not split into blocks")
        if kind != "Replicate":
            # FSDP2 cuts what tensor parallelism has cut already, and says so by a split factor:
            # the number of pieces that there were before its turn.
            order = cuts.setdefault(placement.dim % len(whole), [])
            before = [math.prod(mesh[n] for n in order[:turn]) for turn in range(len(order) + 1)]
            if (factor := getattr(placement, "split_factor", 1)) not in before:
                raise ValueError(f"a DTensor placed as {placements} is not split into blocks")
            order.insert(before.index(factor), number)
    for axis, order in cuts.items():
        for number in order:
            size = -(-shape[axis] // mesh[number])
            start = min(shape[axis], size * coordinate[number])
            offset[axis] += start
            shape[axis] = min(size, shape[axis] - start)
    return Shard(whole, tuple(offset)), tuple(shape)
