"""Asking a model for its `state_dict`, whatever its modules have made of that method."""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_tap._compat.modules import shards_in_place
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.router import is_device_failure
from lightning_tap.capture.rules import ResolvedRule
from lightning_tap.tensors.values import is_dense


class StateSource:
    """Gives a model's state, in which tied tensors are one object."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._takes_keep_vars = True
        """With `keep_vars` no tensor is detached, which is quicker and keeps the ties."""

    def take(self) -> Mapping[str, Any]:
        """Return the state. It raises only if a plain `state_dict()` does, or gives no mapping."""
        with shards_in_place(self._model):
            if self._takes_keep_vars:
                try:
                    return _checked(self._model.state_dict(keep_vars=True))
                except Exception as error:
                    # An override may take no arguments, and a metric deep-copies its tensors.
                    if is_device_failure(error):
                        raise
                    self._takes_keep_vars = False
            return self._with_ties(_checked(self._model.state_dict()))

    def _with_ties(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Put the model's own tensors in place of their detached views."""
        own = chain(
            self._model.named_parameters(remove_duplicate=False),
            self._model.named_buffers(remove_duplicate=False),
        )
        tied = {key: tensor for key, tensor in own if _is_view_of(state.get(key), tensor)}
        if not (tied and isinstance(state, dict)):
            return state
        state = copy.copy(state)  # keeps its metadata
        state.update(tied)
        return state


def _is_view_of(value: Any, tensor: Tensor) -> bool:
    return (
        is_dense(value)
        and is_dense(tensor)
        and (value.dtype, value.device) == (tensor.dtype, tensor.device)
        and (value.data_ptr(), value.shape) == (tensor.data_ptr(), tensor.shape)
        and value.stride() == tensor.stride()
    )


def _checked(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or set(map(type, state)) - {str}:
        raise TypeError("its result is not a mapping with string keys")
    return state


def metadata_of_selection(
    metadata: Mapping[str, Any], layers: Layers, rules: Sequence[ResolvedRule]
) -> dict[str, Any]:
    """Keep the entries of the modules that the rules select, and of those around them."""
    around = {
        ".".join(name.split(".")[:depth])
        for rule in rules
        for name in rule.selection.included
        for depth in range(name.count(".") + 2)
    }
    kept = {}
    for prefix, entry in metadata.items():  # a wrapper comes before its module, which replaces it
        name = layers.plain_key(f"{prefix}.").removesuffix(".")
        if name in around or any(rule.selection.covers(f"{name}.*") for rule in rules):
            kept[name] = entry
    return kept
