"""Which tensor is `first` for a layer that returns its input container with results added.

A `TensorDictModule` does that, and so does `batch["hidden"] = ...; return batch`. The container's
first tensor is then the network's input, so what the layer has written is moved to the front.
"""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.tensors import nesting

Leaves = list[tuple[str, Tensor]]


class _Seen(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    version: int


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_api.version(tensor)


class InputContainers:
    """What the containers among a call's arguments held before the call. It keeps none alive."""

    def __init__(self, arguments: list[Any]) -> None:
        self._contents: list[dict[str, _Seen]] = []
        for argument in arguments:
            if not isinstance(argument, Tensor) and (leaves := nesting.tensors(argument)):
                seen = {path: _Seen(weakref.ref(t), _version(t)) for path, t in leaves}
                self._contents.append(seen)

    def passed_through(self, leaves: Leaves) -> set[str] | None:
        """Return the paths of an output that are an input container's, and are unchanged.

        Return None unless the output begins with a container that has all of an input's keys.
        """
        if not leaves:
            return None
        output, first = dict(leaves), leaves[0][0]
        for contents in self._contents:
            start = next(iter(contents))
            if first != start and not first.endswith(f".{start}"):
                continue
            prefix = first.removesuffix(start)
            if all(prefix + path in output for path in contents):
                return {
                    prefix + path
                    for path, seen in contents.items()
                    if seen.tensor() is output[prefix + path]
                    and seen.version == _version(output[prefix + path])
                }
        return None


def declared_first(leaves: Leaves, keys: Any, prefixes: tuple[str, ...]) -> Leaves | None:
    """Move to the front the first tensor that a module's `in_keys` or `out_keys` name, if any."""
    if not isinstance(keys, list):
        return None
    for key in keys:
        names = [prefix + nesting.key_name(key) for prefix in prefixes]
        for index, (path, _) in enumerate(leaves):
            if any(path == name or path.startswith(f"{name}.") for name in names):
                return [leaves[index], *leaves[:index], *leaves[index + 1 :]]
    return None
