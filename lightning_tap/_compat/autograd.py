"""What autograd knows and has no public way to tell."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from torch import Tensor

from lightning_tap._compat import needed_for, torch_api

WRITE_THROUGH_VIEW = "torch::autograd::CopySlices"
"""The name of the node that a base gets when a view of it is changed in place."""
REMADE_VIEW = "AsStridedBackward0"
"""The name of the node that a view gets when it is used after a change in place."""
COMPILED_GRAPH = "CompiledFunctionBackward"
"""The name of a compiled graph's node."""

TensorHook = tuple[dict[int, Any], int]
"""A hook on a tensor, which is removed by taking its key out of its dictionary."""
FIRST_HOOK = -1
"""The key of a hook that is the first on its tensor, unless that is a leaf."""


class Recomputation(Enum):
    """What a checkpoint runs its layers again for. It calls them in the same order as before."""

    BUILDS_GRAPH = auto()
    """A reentrant checkpoint gets the graph that its first run went without."""
    REFILLS_GRAPH = auto()
    """The other kind gets the saved tensors for the graph that it has."""


def in_backward() -> bool:
    """Say whether this thread is running a backward pass."""
    return bool(torch_api.backward_pass_id() != -1)


@needed_for("Recording the gradients of activations")
def current_node_number() -> int:
    """Return the number of the node that backward is in, or else -1."""
    node = torch_api.current_node()
    return -1 if node is None else int(node._sequence_nr())


def in_compiled_graph() -> bool:
    """Say whether backward is in the node of a compiled graph."""
    node = torch_api.current_node()
    return node is not None and node.name() == COMPILED_GRAPH


def recomputation() -> Recomputation | None:
    """In backward, say which kind of checkpoint is running the code at hand again, if any is.

    Autograd can't tell a checkpoint from other code that calls layers, so the callers are asked.
    """
    frame = inspect.currentframe()
    while frame and (name := frame.f_code.co_qualname) != "_engine_run_backward":
        if name.startswith("_checkpoint_hook."):
            return Recomputation.REFILLS_GRAPH
        if name == "CheckpointFunction.backward":  # torch's, or one of its many copies
            return Recomputation.BUILDS_GRAPH
        frame = frame.f_back
    return None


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
            hooks[FIRST_HOOK] = hook
            tensor._backward_hooks = hooks  # type: ignore[misc, unused-ignore]
            register(tensor)
            return hooks, FIRST_HOOK
    except AttributeError:
        pass
    handle = tensor.register_hook(hook)
    return handle.hooks_dict_ref(), handle.id
