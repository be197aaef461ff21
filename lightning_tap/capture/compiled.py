"""Recording from inside torch.compile, through custom ops that become part of the graph.

The ops ask at run time whether a step is due, so a schedule causes no recompilation. They know
their layer by a tensor, so equal blocks share one graph.
"""

import itertools
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from lightning_tap.capture.gradients import can_have_gradient, watch_gradient


class Listener(Protocol):
    """What the ops report to."""

    @property
    def due(self) -> Mapping[str, Any]: ...

    def see(
        self,
        layer: str,
        side: str,
        paths: tuple[str, ...],
        tensors: Sequence[Tensor],
        site: int | None = None,
    ) -> None: ...

    def see_compiled_gradient(
        self,
        layer: str,
        side: str,
        paths: tuple[str, ...],
        place: int,
        site: int,
        value: Tensor | str,
    ) -> None: ...


_registry: dict[int, tuple[Any, str]] = {}
_handles = itertools.count()
_sites = itertools.count()


def register(receiver: object, layer: str = "") -> Tensor:
    """Return the tensor by which a graph finds a listener's layer, or a function that saves."""
    number = next(_handles)
    _registry[number] = receiver, layer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def unregister(receiver: object) -> None:
    """Make the ops that know `receiver` do nothing."""
    for number in [number for number, (other, _) in _registry.items() if other == receiver]:
        del _registry[number]


def forget_graphs() -> None:
    """Have compiled code traced again: a graph made before the hooks came would ignore them."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Ask from outside the trace: inside it, torch 2.11 says True of every compilation."""
    return torch.compiler.is_exporting()


def _op(name: str, schema: str, function: Callable[..., None]) -> Any:
    _library.define(name + schema, tags=[torch.Tag.cudagraph_unsafe])
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"lightning_tap::{name}", lambda *_: None, lib=_library)
    op = getattr(torch.ops.lightning_tap, name).default
    return torch.fx.has_side_effect(op)  # or it is removed as dead code


@lru_cache(maxsize=4096)
def _decode(paths: str) -> tuple[str, ...]:
    return tuple(json.loads(paths))


def _run_layer(handle: Tensor, tensors: list[Tensor], side: str, paths: str, site: int) -> None:
    listener, layer = _registry.get(int(handle), (None, ""))
    if listener and layer in listener.due:
        listener.see(layer, side, _decode(paths), tensors, site)


def _run_gradient(
    handle: Tensor, gradient: Tensor, side: str, paths: str, place: int, site: int, refusal: str
) -> None:
    listener, layer = _registry.get(int(handle), (None, ""))
    if listener and layer in listener.due:
        listener.see_compiled_gradient(
            layer, side, _decode(paths), place, site, refusal or gradient
        )


def _run_save(handle: Tensor, tensor: Tensor, name: str) -> None:
    if entry := _registry.get(int(handle)):
        entry[0](name, tensor)


_library = torch.library.Library("lightning_tap", "FRAGMENT")
_layer_op = _op(
    "layer", "(Tensor handle, Tensor[] tensors, str side, str paths, int site) -> ()", _run_layer
)
_gradient_op = _op(
    "gradient",
    "(Tensor handle, Tensor gradient, str side, str paths, int place, int site, str refusal) -> ()",
    _run_gradient,
)
_save_op = _op("save", "(Tensor handle, Tensor tensor, str name) -> ()", _run_save)


@torch.compiler.allow_in_graph
def trace_layer(
    handle: Tensor, side: str, paths: tuple[str, ...], tensors: list[Tensor], gradients: bool
) -> None:
    """Put the ops for one call of a layer in the graph.

    Dynamo leaves this to AOTAutograd, which runs real autograd on stand-in tensors. So gradients
    are watched just as they are in eager mode, and the hooks' ops land in the backward graph.
    """
    site, encoded = next(_sites), json.dumps(paths)
    _layer_op(handle, list(tensors), side, encoded, site)

    def watch(place: int, tensor: Tensor) -> None:
        def deliver(gradient: Tensor | None) -> None:
            if gradient is not None:
                _gradient_op(handle, gradient, side, encoded, place, site, "")

        def refuse(reason: str) -> None:
            _gradient_op(handle, handle, side, encoded, place, site, reason)

        watch_gradient(tensor, deliver, refuse, [])

    for place, tensor in enumerate(tensors):
        if gradients and isinstance(tensor, FunctionalTensor) and can_have_gradient(tensor):
            watch(place, tensor)


def trace_save(handle: Tensor | None, leaves: list[tuple[str, Tensor]]) -> None:
    """Put the ops that save a user's tensors in the graph."""
    for name, tensor in () if handle is None or is_exporting() else leaves:
        _save_op(handle, tensor.detach(), name)
