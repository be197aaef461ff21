"""Private facts about the values that get recorded."""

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
