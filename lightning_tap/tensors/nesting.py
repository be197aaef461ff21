"""Taking nested values apart into leaves, each with a dotted path."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tap._compat.containers import pytree_children
from lightning_tap.format.tagged import named_tuple

_Above = tuple[Any, ...]
"""The containers around a value."""


def children(value: Any) -> list[tuple[str, Any]] | None:
    """Name what a container holds, or return None for a leaf.

    Pytree alone would stop at plain dataclasses, and at mappings such as a tokenizer's output.
    """
    if isinstance(value, Tensor | str | bytes | int | float) or value is None:
        return None
    if isinstance(value, Mapping):
        return [(_key(key), value[key]) for key in value.keys()]  # noqa: SIM118 (a TensorDict)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(name, getattr(value, name)) for name in value._fields]
    if isinstance(value, list | tuple):
        return [(str(i), item) for i, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if (items := pytree_children(value)) is not None:
        return [(str(i), item) for i, item in enumerate(items)]
    return None


def _key(key: object) -> str:
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_among(value: Any, above: _Above) -> bool:
    """Say whether a container lies inside itself. torch.compile can't trace the question."""
    return not torch.compiler.is_compiling() and any(value is other for other in above)


def tensors(value: Any, path: str = "", above: _Above = ()) -> list[tuple[str, Tensor]]:
    """List the tensors in a value. A bare tensor has the empty path."""
    if isinstance(value, Tensor):
        return [(path, value)]
    if not (inside := children(value)) or _is_among(value, above):
        return []
    above = (*above, value)
    return [leaf for name, item in inside for leaf in tensors(item, _join(path, name), above)]


def leaves(value: Any, path: str = "", above: _Above = ()) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and the other values. A list without tensors, as of ids, is one leaf."""
    inside = None if _is_among(value, above) else children(value)
    if inside is None or (isinstance(value, list | tuple) and not _holds_arrays(value)):
        yield path, value
    else:
        for name, item in inside:
            yield from leaves(item, _join(path, name), (*above, value))


def replace_leaves(value: Any, new: Mapping[str, object], path: str = "") -> object:
    """Rebuild a value in containers that tagged JSON knows, with `new[path]` for each leaf."""
    if path in new:
        return new[path]
    inside = {n: replace_leaves(v, new, _join(path, n)) for n, v in children(value) or ()}
    if isinstance(value, Mapping):
        return dict(zip(value.keys(), inside.values(), strict=True))
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        return named_tuple(inside)
    return tuple(inside.values()) if isinstance(value, tuple) else list(inside.values())


def _holds_arrays(value: Any, above: _Above = ()) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return True
    if not (inside := children(value)) or _is_among(value, above):
        return False
    return any(_holds_arrays(item, (*above, value)) for _, item in inside)
