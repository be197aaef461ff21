"""Private facts about the values that get recorded."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from lightning_tap._compat import needed_for

STRIDED_SHARD = "_StridedShard"
"""The class of the placement by which FSDP2 cuts what tensor parallelism has cut already."""


@needed_for("Looking into a custom container")
def pytree_children(value: Any) -> list[Any] | None:
    """Return what a container that is registered with pytree holds, or None for any other value."""
    from torch.utils import _pytree

    node = _pytree.SUPPORTED_NODES.get(type(value))
    return list(node.flatten_fn(value)[0]) if node else None


@needed_for("Recording a DTensor")
def root_mesh(mesh: Any) -> Any:
    """Return the device mesh that a mesh was sliced from, or else the mesh itself."""
    return mesh._get_root_mesh()


@needed_for("Reading a quantized tensor")
def quantized_tensor(integers: Any, scale: Any, zero_point: Any, axis: int | None) -> Any:
    """Make a quantized tensor of its integers. torch's public functions would round them anew."""
    import torch

    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)


def state_metadata(state_dict: object) -> Any:
    """Return the versions of the modules, which `Module.state_dict` attaches, or None."""
    return getattr(state_dict, "_metadata", None)


def with_metadata(entries: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Make a state_dict as `Module.state_dict` does."""
    if metadata is None:
        return dict(entries)
    state_dict: Any = OrderedDict(entries)
    state_dict._metadata = OrderedDict(metadata)
    return state_dict
