"""torch's private functions. Each is looked up on first use, and is then torch's own object.

    from lightning_tap._compat import torch_api

    if torch_api.dispatch_mode_count(): ...

Importing a name never fails: one that torch lacks raises `CompatibilityError` when it is called.
"""

import pkgutil
from typing import Any, NoReturn

from lightning_tap._compat import CompatibilityError

_ANY = "Recording"
_LAYERS = "Recording a layer's inputs and outputs"
_GRADIENTS = "Recording the gradients of activations"
_COMPILE = "Recording under torch.compile"
_SPARSE = "Recording a sparse tensor"
_GPU = "Recording from a GPU"

LOCATIONS = {
    "dispatch_mode_count": ("torch._C:_len_torch_dispatch_stack", _ANY),
    "disable_dispatch_modes": ("torch.utils._python_dispatch:_disable_current_modes", _ANY),
    "is_functorch_wrapped": ("torch._C:_functorch.is_functorch_wrapped_tensor", _ANY),
    "foreach_copy": ("torch:_foreach_copy_", "Recording weights and optimizer state"),
    "foreach_norm": ("torch:_foreach_norm", "The flight recorder's check of the gradients"),
    "current_raw_stream": ("torch._C:_cuda_getCurrentRawStream", _GPU),
    "empty_host_cache": ("torch._C:_host_emptyCache", "Giving pinned memory back"),
    "sparse_indices": ("torch:Tensor._indices", _SPARSE),
    "sparse_values": ("torch:Tensor._values", _SPARSE),
    "make_wrapper_subclass": ("torch:Tensor._make_wrapper_subclass", "Recording this NumPy array"),
    # As torch.jit.is_tracing, which costs two more Python calls.
    "is_jit_tracing": ("torch._C:_is_tracing", _LAYERS),
    # The number of the backward pass that this thread is running, or else -1.
    "backward_pass_id": ("torch._C:_current_graph_task_id", _LAYERS),
    "current_node": ("torch._C:_current_autograd_node", _GRADIENTS),
    # The number that this thread's next autograd node will get.
    "next_node_number": ("torch.autograd:_get_sequence_nr", _GRADIENTS),
    "after_backward": ("torch.autograd:Variable._execution_engine.queue_callback", _GRADIENTS),
    # Whether the running backward pass was given retain_graph=True.
    "keeps_graph": ("torch._C:_autograd._get_current_graph_task_keep_graph", "sample_grad_norm"),
    "saved_tensor_hooks": ("torch._C:_autograd._top_saved_tensors_default_hooks", _GRADIENTS),
    "view_base": ("torch:Tensor._base.__get__", _GRADIENTS),
    "version": ("torch:Tensor._version.__get__", _GRADIENTS),
    "set_frame_strategy": ("torch._dynamo.eval_frame:set_code_exec_strategy", _COMPILE),
    "FrameAction": ("torch._dynamo.types:FrameAction", _COMPILE),
    "FrameStrategy": ("torch._dynamo.types:FrameExecStrategy", _COMPILE),
    "reset_compiled_code": ("torch._dynamo:reset_code_caches", _COMPILE),
    "FunctionalTensor": ("torch._subclasses.functional_tensor:FunctionalTensor", _COMPILE),
}
"""By plain name: where torch has it, and the feature that needs it."""


class _Missing:
    def __init__(self, location: str, feature: str) -> None:
        self._location, self._feature = location.replace(":", "."), feature

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise CompatibilityError.of(self._feature, "torch", self._location)


def __getattr__(name: str) -> Any:
    if name not in LOCATIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    location, feature = LOCATIONS[name]
    try:
        found = pkgutil.resolve_name(location)
    except (AttributeError, ImportError):
        found = _Missing(location, feature)
    globals()[name] = found
    return found


def has(*names: str) -> bool:
    """Say whether torch has all of these."""
    return not any(isinstance(_look_up(name), _Missing) for name in names)


def require(*names: str) -> None:
    """Raise `CompatibilityError` now if torch lacks any of these."""
    for name in names:
        if not has(name):
            _look_up(name)()


def _look_up(name: str) -> Any:
    return globals()[name] if name in globals() else __getattr__(name)
