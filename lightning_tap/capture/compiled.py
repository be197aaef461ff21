"""Recording from inside torch.compile, through custom ops that become part of the graph.

The ops ask at run time whether a step is due, so a schedule causes no recompilation. They know
their layer by a tensor, so equal blocks share one graph. They know their call by a number that it
got while being traced, since with CUDA graphs Inductor moves such ops to either end of the graph.
"""

import itertools
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap._compat.patching import FRAME_CONTROL
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.activations import SAVED, SAVED_WITH_GRADIENT, Activations
from lightning_tap.capture.calls import Site
from lightning_tap.capture.gradients import GradientWatcher
from lightning_tap.tensors import nesting
from lightning_tap.tensors.values import UnstorableError

_registry: dict[int, tuple[Activations, str]] = {}
_handles = itertools.count()
_graphs = itertools.count()


def register(undo: UndoStack, activations: Activations, layer: str = "") -> Tensor:
    """Return the tensor by which a graph finds a layer. Once `undo` closes, its ops do nothing."""
    number = next(_handles)
    undo.push(partial(_registry.pop, number, None))
    _registry[number] = activations, layer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def forget_graphs() -> None:
    """Have compiled code traced again: a graph made before the hooks came would ignore them."""
    if torch_api.has("reset_compiled_code"):
        torch_api.reset_compiled_code()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Ask from outside the trace: inside it, torch 2.11 says True of every compilation."""
    return torch.compiler.is_exporting()


@lru_cache(maxsize=4096)
def _decode(label: str) -> tuple[str, tuple[str, ...], Site, bool]:
    side, paths, site, is_open_end = json.loads(label)
    return side, tuple(paths), Site(*site), is_open_end


def _run_forward(handle: Tensor, tensors: list[Tensor], label: str) -> None:
    if entry := _registry.get(int(handle)):
        side, paths, site, is_open_end = _decode(label)
        entry[0].on_compiled_forward(entry[1], side, paths, tensors, site, is_open_end)


def _run_gradient(handle: Tensor, gradient: Tensor, label: str, index: int, refusal: str) -> None:
    if entry := _registry.get(int(handle)):
        side, paths, site, _ = _decode(label)
        value = UnstorableError(refusal) if refusal else gradient
        entry[0].on_compiled_gradient(entry[1], side, paths, index, site, value)


def _define_op(name: str, arguments: str, function: Callable[..., None]) -> Any:
    # Without flexible_layout, Inductor would undo its own layout for each tensor that an op takes.
    tags = [torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout]
    _library.define(f"{name}(Tensor handle, {arguments}) -> ()", tags=tags)
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"lightning_tap::{name}", lambda *_: None, lib=_library)
    op = getattr(torch.ops.lightning_tap, name).default
    return torch.fx.has_side_effect(op)  # or it is removed as dead code


_library = torch.library.Library("lightning_tap", "FRAGMENT")
_forward_op = _define_op("forward", "Tensor[] tensors, str label", _run_forward)
_gradient_op = _define_op(
    "gradient", "Tensor gradient, str label, int index, str refusal", _run_gradient
)


@dataclass
class _Trace:
    """The calls of one layer in the graph that is being traced."""

    graph: int = field(default_factory=_graphs.__next__)
    counts: Counter[str] = field(default_factory=Counter)
    open_calls: list[int] = field(default_factory=list)

    def site(self, side: str, name: str, sees_inputs: bool) -> Site:
        if side == "output" and self.open_calls:
            return Site(self.graph, self.open_calls.pop())
        if side == "output" and sees_inputs:  # the call began before this graph
            return Site(next(_graphs), -1)
        self.counts[name] += 1
        if side == "input":
            self.open_calls.append(self.counts[name] - 1)
        return Site(self.graph, self.counts[name] - 1)


@torch.compiler.allow_in_graph
def trace_call(
    handle: Tensor,
    side: str,
    paths: tuple[str, ...],
    tensors: list[Tensor],
    wants_gradients: bool,
    sees_inputs: bool,
) -> None:
    """Put the ops for one side of one call of a layer in the graph.

    Dynamo leaves this to AOTAutograd, which runs real autograd on stand-in tensors. So gradients
    are watched just as they are in eager mode, and the hooks' ops land in the backward graph.
    """
    torch_api.require("FunctionalTensor", "reset_compiled_code", *FRAME_CONTROL)
    site = Site(-1, -1)  # a backend without AOTAutograd runs this function itself, in order
    if isinstance(handle, torch_api.FunctionalTensor):  # each trace has a stand-in of its own
        trace = vars(handle).setdefault("tap_trace", _Trace())
        site = trace.site(side, paths[0] if side.startswith(SAVED) else "", sees_inputs)
    label = json.dumps([side, paths, site, sees_inputs and site.call >= 0])
    _forward_op(handle, list(tensors), label)

    def on_gradient(index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            _gradient_op(handle, gradient, label, index, "")

    def on_error(index: int, error: Exception) -> None:
        _gradient_op(handle, handle, label, index, str(error))

    watcher = GradientWatcher()
    for index, tensor in enumerate(tensors):
        if wants_gradients and isinstance(tensor, torch_api.FunctionalTensor):
            watcher.watch(tensor, partial(on_gradient, index), partial(on_error, index))
            watcher.hook_base_now(tensor)


@torch.compiler.assume_constant_result
def _watch_traced_backward() -> bool:
    """Run while tracing: the backward graph is traced before the forward graph first runs."""
    for activations, _ in list(_registry.values()):
        activations.watch_backward()
    return True


def trace_save(handle: Tensor | None, name: str, value: Any, grad: bool) -> None:
    """Put the ops that save a user's tensors in the graph."""
    if handle is None or is_exporting():
        return
    if grad:
        _watch_traced_backward()
    for path, tensor in nesting.tensors(value, name, everything=True):
        if grad:
            trace_call(handle, SAVED_WITH_GRADIENT, (path,), [tensor], True, False)
        else:
            trace_call(handle, SAVED, (path,), [tensor.detach()], False, False)
