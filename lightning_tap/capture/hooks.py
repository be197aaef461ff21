"""The hooks on a model's layers."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tap.capture import compiled
from lightning_tap.capture.observe import never_compiled
from lightning_tap.tensors import nesting

_BARE = ("",)


class Hook:
    """A module hook that stays behind when the model is copied or pickled.

    The copy gets a function of the standard library that takes anything and does nothing. So it
    records nothing, and loads where lightning-tap is not installed.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @never_compiled
    def __call__(self, *args: Any) -> None:
        self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")


class _LayerHook(Hook):
    """Hands a layer's inputs or outputs on. torch.compile traces this, so it keeps no state."""

    def __init__(
        self, listener: compiled.Listener, layer: str, side: str, kinds: Container[str]
    ) -> None:
        self._listener = listener
        self._layer = layer
        self._side = side
        self._wants_gradients = f"{side}_grad" in kinds
        self._handle = compiled.register(listener, layer)

    @never_compiled
    def __call__(self, module: nn.Module, args: Any, last: Any) -> None:
        compiling = torch.compiler.is_compiling()
        if not compiling and self._layer not in self._listener.due:
            return
        if compiling and compiled.is_exporting():  # the program must run without us
            return
        if self._side == "output" and isinstance(last, Tensor):
            paths: tuple[str, ...] = _BARE
            tensors = [last]
        else:
            leaves = nesting.tensors(last if self._side == "output" else _arguments(args, last))
            paths, tensors = tuple([path for path, _ in leaves]), [tensor for _, tensor in leaves]
        if compiling:
            compiled.trace_layer(self._handle, self._side, paths, tensors, self._wants_gradients)
        else:
            self._listener.see(self._layer, self._side, paths, tensors)


def _arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**{str(place): value for place, value in enumerate(args)}, **kwargs}


def attach(
    undo: ExitStack,
    listener: compiled.Listener,
    layer: str,
    module: nn.Module,
    kinds: Container[str],
) -> None:
    """Hook a layer for the kinds that any rule wants of it."""
    if "input" in kinds or "input_grad" in kinds:
        hook = _LayerHook(listener, layer, "input", kinds)
        undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
    if "output" in kinds or "output_grad" in kinds:
        undo.enter_context(
            module.register_forward_hook(_LayerHook(listener, layer, "output", kinds))
        )
