"""Patching calls for which torch and Lightning offer no hook, hidden from torch.compile."""

import inspect
import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch

from lightning_tap._compat import needed_for, torch_api
from lightning_tap._compat.signals import signals_held
from lightning_tap._compat.undo import UndoStack

F = TypeVar("F", bound=Callable[..., Any])
Around = Callable[..., Any]
"""Called as `around(original, *args, **kwargs)` in place of the original."""

FRAME_CONTROL = ("set_frame_strategy", "FrameAction", "FrameStrategy")
"""What `never_compiled` needs. Without it eager code is unharmed, so only tracing refuses."""


def never_compiled(function: F) -> F:
    """Keep torch.compile from starting on a function, or on what it calls, after a graph break.

    Unlike `torch.compiler.disable`, this costs nothing for each call, and a graph that is being
    traced can still take the function in.
    """
    if torch_api.has(*FRAME_CONTROL):
        skip = torch_api.FrameAction.SKIP
        torch_api.set_frame_strategy(function.__code__, torch_api.FrameStrategy(skip, skip))
    return function


class _Patch:
    """The one wrapper around an attribute, however many users it has."""

    def __init__(self, owner: Any, name: str) -> None:
        self.users: dict[object, Around] = {}
        self._owner, self._name = owner, name
        self._own_value = vars(owner).get(name)
        self._original = self._chain = getattr(owner, name)

        @wraps(self._original)
        @never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self._chain(*args, **kwargs)

        self._wrapper = wrapper

    def update(self) -> None:
        """Follow a change of `users`. A function that several of them gave runs once."""
        chain = self._original
        for around in dict.fromkeys(self.users.values()):
            chain = partial(around, chain)
        self._chain = chain
        current = vars(self._owner).get(self._name)
        if self.users and current is self._own_value:
            setattr(self._owner, self._name, self._wrapper)
        # If someone else has wrapped the wrapper, it stays in place and only passes calls on.
        elif not self.users and current is self._wrapper:
            if self._own_value is None:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own_value)

    def undo_in(self, state: dict[str, Any]) -> None:
        """Take the wrapper out of a copy of its owner's attributes."""
        if state.get(self._name) is self._wrapper:
            if self._own_value is None:
                del state[self._name]
            else:
                state[self._name] = self._own_value


# Weak, or a Trainer that stays patched could never be freed, nor could its model.
_patches: WeakValueDictionary[tuple[int, str], _Patch] = WeakValueDictionary()
_lock = threading.RLock()


def patch_method(undo: UndoStack, owner: Any, name: str, around: Around) -> None:
    """Send calls of `owner.name` through `around` until `undo` closes, in any order with others."""
    _add_user(undo, owner, name, around)
    # A copy of the object must not get the wrapper, which would call the original's method.
    if not (inspect.isclass(owner) or inspect.ismodule(owner)):
        _add_user(undo, owner, "__getstate__", _state_without_wrappers)


def _add_user(undo: UndoStack, owner: Any, name: str, around: Around) -> None:
    key, user = (id(owner), name), object()

    def remove() -> None:
        with _lock:
            patch.users.pop(user, None)
            patch.update()
            if not patch.users:
                _patches.pop(key, None)

    with _lock, signals_held():
        patch = _patches[key] = _patches.get(key) or _Patch(owner, name)
        undo.push(remove)
        patch.users[user] = around
        patch.update()


def _state_without_wrappers(get_state: Callable[[], Any]) -> Any:
    if isinstance(state := get_state(), dict):
        state = dict(state)
        for patch in list(_patches.values()):
            patch.undo_in(state)
    return state


@needed_for("Recording the gradients of activations")
def patch_backward(undo: UndoStack, around: Around) -> None:
    """Wrap each backward pass. Its first argument holds the tensors that it starts from."""
    patch_method(undo, torch.autograd, "_engine_run_backward", around)


@needed_for("Recording the gradients of parameters from before clipping")
def patch_clipping(undo: UndoStack, around: Around) -> None:
    """Wrap a call that all of torch's clipping functions make first, however they were imported.

    Its first argument is a list that holds the list of the gradients.
    """
    patch_method(undo, torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", around)
