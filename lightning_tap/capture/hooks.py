"""The hooks on a model's layers."""

from collections.abc import Callable, Container
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lightning_tap._compat.modules import remove_hook
from lightning_tap._compat.patching import never_compiled
from lightning_tap.capture import compiled
from lightning_tap.capture.activations import Activations
from lightning_tap.cleanup import UndoStack
from lightning_tap.tensors import nesting

_BARE = ("",)
"""The paths of a value that is just a tensor."""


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
        self, activations: Activations, layer: str, side: str, kinds: Container[str], handle: Tensor
    ) -> None:
        self._activations, self._layer, self._side = activations, layer, side
        self._wants_gradients = f"{side}_grad" in kinds
        self._sees_inputs = "input" in kinds or "input_grad" in kinds
        self._handle = handle

    @never_compiled
    def __call__(self, module: nn.Module, args: Any, last: Any) -> None:
        """`last` is the output, or else the keyword arguments."""
        if not is_dynamo_compiling() and type(last) is Tensor:
            if self._layer in self._activations.layers:
                self._activations.on_forward(self._layer, "output", _BARE, (last,))
        elif torch.compiler.is_compiling():
            if not compiled.is_exporting():  # an exported program must run without us
                paths, tensors = self._leaves(args, last)
                flags = self._wants_gradients, self._sees_inputs
                compiled.trace_call(self._handle, self._side, paths, tensors, *flags)
        elif self._layer in self._activations.layers:
            self._activations.on_forward(self._layer, self._side, *self._leaves(args, last))

    def _leaves(self, args: Any, last: Any) -> tuple[tuple[str, ...], list[Tensor]]:
        if self._side == "input":
            last = {**{str(index): value for index, value in enumerate(args)}, **last}
        leaves = nesting.tensors(last)
        return tuple([path for path, _ in leaves]), [tensor for _, tensor in leaves]


def hook_layer(
    undo: UndoStack, activations: Activations, layer: str, module: nn.Module, kinds: Container[str]
) -> None:
    """Hook a layer for the kinds that any rule wants of it."""
    handle = compiled.register(undo, activations, layer)
    if "input" in kinds or "input_grad" in kinds:
        hook = _LayerHook(activations, layer, "input", kinds, handle)
        undo.push(partial(remove_hook, module, hook))
        module.register_forward_pre_hook(hook, with_kwargs=True)
    if "output" in kinds or "output_grad" in kinds:
        hook = _LayerHook(activations, layer, "output", kinds, handle)
        undo.push(partial(remove_hook, module, hook))
        module.register_forward_hook(hook)
