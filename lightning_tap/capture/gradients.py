"""Getting the gradient of a tensor as it is now, whatever is later done to it in place.

`Tensor.register_hook` is right for all tensors but one kind: a view that is later changed in
place, such as the output of `Linear` before `ReLU(inplace=True)`. Autograd then sends its gradient
past the view, straight to the base. So when backward starts, the base of each view that has changed
is hooked too, and the graph decides: the view's own hook serves if nothing was written through it,
and else the base's gradient does, provided that the base has no other consumer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap._compat.autograd import FIRST_HOOK, TensorHook, hook_tensor
from lightning_tap._compat.patching import never_compiled
from lightning_tap._compat.torch_api import version, view_base
from lightning_tap.capture.graphs import Edge, Graph, running_graph
from lightning_tap.tensors.values import UnstorableError

OnGradient = Callable[[Tensor | None], None]
OnError = Callable[[Exception], None]

_EMPTY: dict[tuple[torch.dtype, torch.device], Tensor] = {}
_OUT_OF_REACH = (
    "it is a view that is changed in place while its base has other consumers, so autograd never "
    "computes its gradient alone. Make that op out of place (inplace=False, x = x + y)"
)


def can_have_gradient(tensor: Tensor) -> bool:
    """Say whether backward can reach a tensor."""
    if not tensor.requires_grad:
        return False
    # A view made without grad claims to require it, as its base does, but is in no graph.
    base = view_base(tensor)
    return base is None or not base.requires_grad or tensor.grad_fn is not None


class GradientWatcher:
    """Hooks tensors for one step. `on_backward` must be told when each backward pass starts."""

    def __init__(self) -> None:
        self._hooks: list[TensorHook] = []
        self._views: list[_View] = []

    def watch(self, tensor: Tensor, on_gradient: OnGradient, on_error: OnError) -> bool:
        """Have each backward pass give the tensor's gradient. False if none can reach it."""
        # Reading grad_fn first also renews a stale view's node; hooking that one can crash.
        node, base = tensor.grad_fn, view_base(tensor)
        if node is None:
            if not can_have_gradient(tensor):
                return False
        elif base is not None and (base_node := base.grad_fn) is not None and not tensor.is_nested:
            view = _View(tensor, node, base, base_node, on_gradient, on_error)
            self._views.append(view)
            on_gradient = view.on_own_gradient
        self._hooks.append(hook_tensor(tensor, node, on_gradient))
        return True

    def on_backward(self, graph: Graph) -> None:
        """Hook the bases of the views that have changed, if this pass reaches them."""
        for view in [view for view in self._views if version(view.alias) != view.version]:
            if node := graph.node(view.edges()[1]):
                self._views.remove(view)
                self._hook_base(view, node)

    def hook_base_now(self, tensor: Tensor) -> None:
        """Hook the base of the tensor that was just given, for a graph that outlives this."""
        while self._views:
            self._hook_base(self._views.pop(), view_base(tensor).grad_fn)

    def clear(self, on_late: Callable[[], None]) -> None:
        """End the step. `on_late` is called if a later backward pass still reaches its tensors.

        A tensor keeps at most one hook for that, which goes with its graph. A leaf, such as a
        parameter, keeps none.
        """
        late = _LateHook(on_late)
        for hooks, key in self._hooks:
            if key == FIRST_HOOK:
                hooks[key] = late
            else:
                hooks.pop(key, None)
        self._hooks, self._views = [], []

    def _hook_base(self, view: "_View", node: Any) -> None:
        handle = node.register_prehook(view.on_base_gradients)
        self._hooks.append((handle.hooks_dict_ref(), handle.id))


class _LateHook:
    """Reports a gradient that arrives after its step."""

    __torch_unserializable__ = True  # or torch.save would warn that it leaves the hook out

    def __init__(self, on_late: Callable[[], None]) -> None:
        self._on_late = on_late

    @never_compiled
    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._on_late()


class _View:
    """Knows a view by numbers alone, so that it keeps neither memory nor a graph alive."""

    __slots__ = ("_facts", "_on_error", "_on_gradient", "alias", "version")

    def __init__(
        self,
        view: Tensor,
        node: Any,
        base: Tensor,
        base_node: Any,
        on_gradient: OnGradient,
        on_error: OnError,
    ) -> None:
        self._on_gradient, self._on_error = on_gradient, on_error
        self.version = version(view)
        self.alias = alias = view.detach()
        """Shares the view's version counter, and none of its memory."""
        dtype = view.dtype
        if type(alias) is Tensor and not torch_api.is_functorch_wrapped(alias):
            key = (dtype, view.device)
            alias.data = _EMPTY[key] if key in _EMPTY else _empty_like(alias)
        self._facts = (
            (node.metadata, view.output_nr, base_node.metadata, base.output_nr),
            (view.shape, view.stride(), view.storage_offset() - base.storage_offset()),
            (base.shape, base.stride()) if dtype is base.dtype else None,
        )

    def edges(self) -> tuple[Edge, Edge]:
        """Return the view and its base as they were in the graph."""
        own, own_output, base, base_output = self._facts[0]
        return Edge(id(own), own_output), Edge(id(base), base_output)

    @never_compiled
    def on_own_gradient(self, gradient: Tensor | None) -> None:
        if changes := version(self.alias) - self.version:
            own, base = self.edges()
            if not (graph := running_graph(own)):
                return self._on_error(UnstorableError(_OUT_OF_REACH))
            if graph.is_bypassed(base, changes):
                return None
        return self._on_gradient(gradient)

    @never_compiled
    def on_base_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        own, base = self.edges()
        gradient, changes = gradients[base.output], version(self.alias) - self.version
        if gradient is None or not changes:
            return None
        graph = running_graph(base)
        if graph and not graph.is_bypassed(base, changes):
            return None
        _, (shape, strides, offset), of_base = self._facts
        if not (graph and of_base and graph.feeds_only(base, own)):
            return self._on_error(UnstorableError(_OUT_OF_REACH))
        gradient = gradient.detach()
        if gradient.stride() != of_base[1]:
            try:
                gradient = gradient.new_empty_strided(*of_base).copy_(gradient)
            except RuntimeError as error:
                return self._on_error(error)
        offset += gradient.storage_offset()
        return self._on_gradient(gradient.as_strided(shape, strides, offset))


def _empty_like(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False), torch_api.disable_dispatch_modes():
        return _EMPTY.setdefault((tensor.dtype, tensor.device), tensor.new_empty(0))
