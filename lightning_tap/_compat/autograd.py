"""What autograd knows and has no public way to tell."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_tap._compat import needed_for, torch_api

WRITE_THROUGH_VIEW = "torch::autograd::CopySlices"
"""The name of the node that a base gets when a view of it is changed in place."""
REMADE_VIEW = "AsStridedBackward0"
"""The name of the node that a view gets when it is used after a change in place."""
COMPILED_GRAPH = "CompiledFunctionBackward"
"""The name of a compiled graph's node."""

TensorHook = tuple[dict[int, Any], int]
"""A hook on a tensor, which is removed by taking its key out of its dictionary."""


def in_backward() -> bool:
    """Say whether this thread is running a backward pass."""
    return bool(torch_api.backward_pass_id() != -1)


@needed_for("Recording the gradients of activations")
def current_node_number() -> int:
    """Return the number of the node that backward is in, or else -1."""
    node = torch_api.current_node()
    return -1 if node is None else int(node._sequence_nr())


def in_reentrant_checkpoint() -> bool:
    """In backward, say whether layers run again to get the graph that they first went without.

    The other kind of checkpoint runs them only to refill the graph that they already have.
    """
    node = torch_api.current_node()
    if not isinstance(node, BackwardCFunction) or node.name() == COMPILED_GRAPH:  # type: ignore[attr-defined, unused-ignore]
        return False
    hooks = torch_api.saved_tensor_hooks(True)
    return not (hooks and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook"))


def checkpoint_region() -> tuple[object | None, bool]:
    """Identify the non-reentrant checkpoint that is running, and say whether this is its rerun.

    Both runs give equal objects. Outside a checkpoint, or if torch has changed, that is None.
    """
    if not (hooks := torch_api.saved_tensor_hooks(True)):
        return None, False
    pack = inspect.unwrap(hooks[0])
    if not getattr(pack, "__qualname__", "").startswith(
        ("_checkpoint_hook", "_recomputation_hook")
    ):
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return weakref.ref(cells["frame"].cell_contents), False
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents, True
    return None, False


def hook_tensor(tensor: Any, node: Any, hook: Callable[[Tensor], None]) -> TensorHook:
    """Do as `register_hook` does, which takes several times as long to make its handle."""
    try:
        if node is not None and type(tensor) is Tensor and tensor._backward_hooks is None:
            register = node._register_hook_dict
            hooks: Any = OrderedDict()
            hooks[-1] = hook
            tensor._backward_hooks = hooks  # type: ignore[misc, unused-ignore]
            register(tensor)
            return hooks, -1
    except AttributeError:
        pass
    handle = tensor.register_hook(hook)
    return handle.hooks_dict_ref(), handle.id
