"""The hooks on a model's layers."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lightning_tap._compat.hidden_hooks import add_hidden_hook
from lightning_tap._compat.patching import never_compiled
from lightning_tap._compat.torch_api import is_jit_tracing
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture import compiled
from lightning_tap.capture.activations import Activations
from lightning_tap.capture.first_output import InputContainers, Leaves, declared_first
from lightning_tap.capture.rules import ResolvedRule
from lightning_tap.errors import warn
from lightning_tap.tensors import nesting

_BARE = ("",)
"""The paths of a value that is just a tensor."""

_Kinds = Mapping[str, Sequence[ResolvedRule]]
_MAY_BE_INPUT = (
    "returns the container that it was given, so its first tensor may be an input and not a "
    "result: name the result, as in tensors: hidden"
)


class _InputWatcher:
    """Notes what the containers among a layer's arguments hold, before the layer adds to them."""

    def __init__(self, module: nn.Module) -> None:
        self.by_thread: dict[int, InputContainers] = {}
        self.remove = add_hidden_hook(module.register_forward_pre_hook, self, with_kwargs=True)

    @never_compiled
    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if not torch.compiler.is_compiling():
            arguments = [*args, *(kwargs or {}).values()]
            self.by_thread[threading.get_ident()] = InputContainers(arguments)


@torch.compiler.assume_constant_result
def _warn_while_tracing(class_name: str) -> bool:
    warn(f"Under torch.compile, a {class_name} {_MAY_BE_INPUT}")
    return True


class _LayerHook:
    """Hands a layer's inputs or outputs on. torch.compile traces this, and sees no state change."""

    def __init__(
        self, activations: Activations, layer: str, side: str, kinds: _Kinds, handle: Tensor
    ) -> None:
        self._activations, self._layer, self._side = activations, layer, side
        self._wants_gradients = f"{side}_grad" in kinds
        self._sees_inputs = "input" in kinds or "input_grad" in kinds
        self._handle = handle
        firsts = [
            r.tensors(k) == ("first",) for k in (side, f"{side}_grad") for r in kinds.get(k, ())
        ]
        self.wants_first, self._wants_more = any(firsts), not all(firsts)
        paths = [p for k in (side, f"{side}_grad") for r in kinds.get(k, ()) for p in r.paths(k)]
        self._named = tuple(dict.fromkeys(path.partition(".")[0] for path in paths))
        self.watcher: _InputWatcher | None = None
        """Is removed at once from a layer that returns no input container, as most don't."""

    @never_compiled
    def __call__(self, module: nn.Module, args: Any, last: Any) -> None:
        """`last` is the output, or else the keyword arguments."""
        if not is_dynamo_compiling() and type(last) is Tensor:
            if self.watcher:
                self._stop_watching()
            if self._layer in self._activations.layers and not is_jit_tracing():
                self._activations.on_forward(self._layer, "output", _BARE, (last,))
        elif torch.compiler.is_compiling():
            if not compiled.is_exporting():  # an exported program must run without us
                paths, tensors = _unzip(self._leaves(module, args, last, None))
                flags = self._wants_gradients, self._sees_inputs
                compiled.trace_call(self._handle, self._side, paths, tensors, *flags)
        elif self._layer in self._activations.layers and not is_jit_tracing():
            leaves = self._leaves(module, args, last, self._on_omitted)
            self._activations.on_forward(self._layer, self._side, *_unzip(leaves))
        elif self.watcher:
            self._results_first(nesting.tensors(last))

    def _leaves(
        self, module: nn.Module, args: Any, last: Any, on_omitted: Callable[[str, str], None] | None
    ) -> Leaves:
        value = last
        if self._side == "input":
            value = {**{str(index): each for index, each in enumerate(args)}, **last}
        leaves = nesting.tensors(value, "", self._wants_more, on_omitted)
        if self._named and isinstance(value, Mapping):
            for name in self._named:  # transformers keeps the old names of fields as properties
                if hasattr(type(value), name) and name not in list(value.keys()):
                    leaves += nesting.tensors(getattr(value, name), name, True, on_omitted)
        if not self.wants_first or isinstance(value, Tensor):
            return leaves
        if self._side == "input":
            keys = _declared(module, "in_keys")
            return declared_first(leaves, keys, ("0.", "tensordict.")) or leaves
        if declared := declared_first(leaves, _declared(module, "out_keys"), ("",)):
            return declared
        if torch.compiler.is_compiling():
            if len(leaves) > 1 and _continues_a_mapping(last, leaves, args):
                _warn_while_tracing(type(module).__name__)
            return leaves
        if ordered := self._results_first(leaves):
            return ordered
        if len(leaves) > 1 and not isinstance(last, tuple) and any(last is arg for arg in args):
            self._activations.warn(self._side, self._layer, f"is of a layer that {_MAY_BE_INPUT}")
        return leaves

    def _results_first(self, leaves: Leaves) -> Leaves | None:
        """Move the tensors that came in an input container to the end. None if none did."""
        watcher = self.watcher
        before = watcher.by_thread.pop(threading.get_ident(), None) if watcher else None
        if before is None:
            return None
        if (unchanged := before.passed_through(leaves)) is None:
            self._stop_watching()
            return None
        return sorted(leaves, key=lambda leaf: leaf[0] in unchanged)

    def _stop_watching(self) -> None:
        watcher, self.watcher = self.watcher, None
        if watcher:
            watcher.remove()

    def _on_omitted(self, path: str, reason: str) -> None:
        self._activations.warn(self._side, self._layer, f"leaves out {path!r}: {reason}")


def _unzip(leaves: Leaves) -> tuple[tuple[str, ...], list[Tensor]]:
    return tuple([path for path, _ in leaves]), [tensor for _, tensor in leaves]


def _declared(module: nn.Module, name: str) -> Any:
    """Return the `in_keys` or `out_keys` of a module of tensordict, and None for any other."""
    return getattr(module, name, None) if hasattr(type(module), "select_out_keys") else None


def _continues_a_mapping(output: Any, leaves: Leaves, args: Any) -> bool:
    """Say whether an output is a mapping or a list that begins as one of the arguments does."""
    if not isinstance(output, Mapping | list):
        return False
    for arg in args:
        if isinstance(arg, Mapping | list):
            for path, tensor in nesting.tensors(arg)[:1]:
                if path == leaves[0][0] and tensor is leaves[0][1]:
                    return True
    return False


def hook_layer(
    undo: UndoStack, activations: Activations, layer: str, module: nn.Module, kinds: _Kinds
) -> None:
    """Hook a layer for the kinds that any rule wants of it."""
    handle = compiled.register(undo, activations, layer)
    if "input" in kinds or "input_grad" in kinds:
        hook = _LayerHook(activations, layer, "input", kinds, handle)
        undo.push(add_hidden_hook(module.register_forward_pre_hook, hook, with_kwargs=True))
    if "output" in kinds or "output_grad" in kinds:
        hook = _LayerHook(activations, layer, "output", kinds, handle)
        if hook.wants_first and not _declared(module, "out_keys"):
            hook.watcher = _InputWatcher(module)
            undo.push(hook.watcher.remove)
        undo.push(add_hidden_hook(module.register_forward_hook, hook))
