"""Taking nested values apart into leaves, each with a dotted path."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_tap._compat.containers import pytree_children
from lightning_tap.format import tagged
from lightning_tap.format.dtypes import DTYPES
from lightning_tap.format.scalars import SCALAR_TYPES
from lightning_tap.tensors import arrays

_Items = list[tuple[Any, Any]]
"""What a container holds: each value with its key, index or attribute name."""
_Build = Callable[[_Items], object]
"""Makes a container that tagged JSON knows."""

_LEAVES = (Tensor, str, int, float, type(None), bytes, np.ndarray, np.generic, *SCALAR_TYPES)
_NOT_DATA = (
    *(type, ModuleType, FunctionType, MethodType, logging.Logger),
    *(nn.Module, torch.optim.Optimizer, Dataset, DataLoader),
)
"""What a value may refer to without holding it. These are never looked into."""

_TRACED_OBJECT_DEPTH = 3
"""Under torch.compile, how many objects may lie inside each other, as in a cache of caches."""


@dataclasses.dataclass(frozen=True)
class Omitted:
    """Stands for a part of a value that is left out."""

    reason: str
    is_duplicate: bool = False
    """Whether its tensors are found under another path."""


def _as_list(items: _Items) -> object:
    return [item for _, item in items]


def _as_tuple(items: _Items) -> object:
    return tuple(item for _, item in items)


def _as_fields(items: _Items) -> object:
    return tagged.named_tuple(dict(items))


def _as_namespace(items: _Items) -> object:
    return SimpleNamespace(**dict(items))


def _open(value: Any, objects: bool) -> tuple[_Items, _Build] | None:
    """Look into a container, or with `objects` into any object. Return None for a leaf.

    Pytree alone would stop at plain dataclasses, and at mappings such as a tokenizer's output.
    """
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, Mapping):
        return [(key, value[key]) for key in value.keys()], dict  # noqa: SIM118 (a TensorDict)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(name, getattr(value, name)) for name in value._fields], _as_fields
    if isinstance(value, list | tuple):
        return list(enumerate(value)), _as_list if isinstance(value, list) else _as_tuple
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names], _as_fields
    if (items := pytree_children(value)) is not None:
        return list(enumerate(items)), _as_list
    if not objects or isinstance(value, _NOT_DATA):
        return None
    if hasattr(type(value), "node_stores") and hasattr(type(value), "to_dict"):
        return list(value.to_dict().items()), dict  # a graph of PyTorch Geometric
    return _attributes(value), _as_namespace


def _attributes(value: Any) -> _Items:
    """List what an object has stored. No property is evaluated, so nothing is computed."""
    found = list(value.__dict__.items()) if hasattr(value, "__dict__") else []
    if hasattr(type(value), "__slots__") and not torch.compiler.is_compiling():
        for cls in type(value).__mro__:
            slots = [n for n, slot in vars(cls).items() if isinstance(slot, MemberDescriptorType)]
            found += [(name, getattr(value, name, None)) for name in slots]
    public = [(name, item) for name, item in found if not name.startswith("_")]
    shown = [item for _, item in public if isinstance(item, Tensor)]
    return public + [
        (name, item)
        for name, item in found
        if name.startswith("_")
        and not (isinstance(item, Tensor) and any(item is other for other in shown))
    ]


def children(value: Any) -> list[tuple[str, Any]] | None:
    """Name what a container or an object holds, or return None for a leaf."""
    opened = _open(value, objects=True)
    if opened is None or (opened[1] is _as_namespace and not opened[0]):
        return None
    return [(key_name(key), item) for key, item in opened[0]]


def key_name(key: object) -> str:
    """Spell a key as it stands in a path."""
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _join(path: str, key: object) -> str:
    name = key if type(key) is str else key_name(key)
    return f"{path}.{name}" if path else name


class _Node:
    """A container. It belongs to the parent through which its path is the shortest."""

    __slots__ = ("build", "has_arrays", "is_tree", "items", "nodes", "owner", "parents", "value")

    def __init__(
        self, value: Any, items: _Items, build: _Build, owner: "tuple[int, int] | None"
    ) -> None:
        self.value, self.items, self.build = value, items, build
        self.owner = owner
        """The id of the parent's value, and this container's index in it."""
        self.nodes: dict[int, _Node | Omitted] = {}
        """By index, the items that are containers too."""
        self.parents: list[int] = []
        self.has_arrays = False
        self.is_tree = True
        """Whether all containers inside it belong to it."""

    def child(self, index: int) -> "_Node | Omitted | None":
        """Return the container at an index, if it is to be followed from here.

        A container that is met again is followed again only if it shares nothing itself. So a
        value that simply has one dictionary twice is whole, and none takes exponential time.
        """
        node = self.nodes.get(index)
        if not isinstance(node, _Node) or node.is_leaf():
            return node if isinstance(node, Omitted) else None
        if node.is_tree or node.owner == (id(self.value), index):
            return node
        return Omitted("it holds itself, or is a container that has another path too", True)

    def is_leaf(self) -> bool:
        """A list or an object without arrays is stored whole, as a list of ids is."""
        is_whole = isinstance(self.value, list | tuple) or self.build is _as_namespace
        return is_whole and not self.has_arrays


def _explore(value: Any, objects: bool) -> _Node | Omitted | None:
    """Look into each container once, breadth first. Return None if the value is a leaf."""
    nodes: dict[int, _Node] = {}
    queue: list[tuple[_Node, int]] = []

    def visit(item: Any, owner: tuple[int, int] | None, depth: int) -> _Node | Omitted | None:
        if id(item) in nodes:
            return nodes[id(item)]
        try:
            opened = _open(item, objects)
        except Exception as error:  # a mapping of another library can raise anything
            return Omitted(f"looking into the {type(item).__name__} raised {error!r}")
        if opened is None:
            return None
        if depth >= tagged.MAX_DEPTH:
            return Omitted(tagged.TOO_DEEP)
        node = nodes[id(item)] = _Node(item, *opened, owner)
        queue.append((node, depth))
        return node

    root, with_arrays = visit(value, None, 0), []
    for node, depth in queue:  # the loop appends to it
        for index, (_, item) in enumerate(node.items):
            if isinstance(item, _LEAVES):
                if isinstance(item, Tensor | np.ndarray):
                    with_arrays.append(node)
            elif inner := visit(item, (id(node.value), index), depth + 1):
                node.nodes[index] = inner
                if isinstance(inner, _Node):
                    inner.parents.append(id(node.value))
                else:  # it might have some
                    with_arrays.append(node)
    for node in with_arrays:  # the loop appends to this too
        if not node.has_arrays:
            node.has_arrays = True
            with_arrays += [nodes[parent] for parent in node.parents]
    for node, _ in reversed(queue):
        for index, inner in node.nodes.items():
            if isinstance(inner, _Node) and not inner.is_leaf():
                node.is_tree &= inner.is_tree and inner.owner == (id(node.value), index)
    return root


class Nest:
    """A value taken apart. `leaves` has the path and the value of each part, or an `Omitted`."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.leaves: list[tuple[str, Any]] = []
        root = _explore(value, objects=True)
        if isinstance(root, _Node) and root.is_leaf():
            root = None
        self._template = self._add(value, root, path)

    def _add(self, value: Any, node: _Node | Omitted | None, path: str) -> Any:
        if not isinstance(node, _Node):
            self.leaves.append((path, node or value))
            return len(self.leaves) - 1
        templates = []
        for index, (key, item) in enumerate(node.items):
            inner = node.child(index)
            is_private = node.build is _as_namespace and key.startswith("_")
            has_arrays = isinstance(inner, _Node) and inner.has_arrays
            if not is_private or has_arrays or isinstance(item, Tensor | np.ndarray):
                templates.append((key, self._add(item, inner, _join(path, key))))
        return node.build, templates

    def rebuild(self, new: Sequence[object]) -> object:
        """Rebuild the value in containers that tagged JSON knows, with a new one for each leaf."""

        def fill(template: Any) -> object:
            if isinstance(template, int):
                return new[template]
            build, templates = template
            return build([(key, fill(inner)) for key, inner in templates])

        return fill(self._template)


def leaves(value: Any, path: str = "") -> list[tuple[str, Any]]:
    """List the tensors and the other values. A list without tensors, as of ids, is one leaf."""
    return [(path, value)] if isinstance(value, Tensor) else Nest(value, path).leaves


def tensors(
    value: Any,
    path: str = "",
    everything: bool = False,
    on_omitted: Callable[[str, str], None] | None = None,
) -> list[tuple[str, Tensor]]:
    """List the tensors in a value. A bare tensor has the empty path.

    NumPy arrays, and the tensors inside other objects than containers, come last. Unless
    `everything` is set, they are looked for only if there is nothing else. `on_omitted` is told
    the path and the reason wherever tensors may be missing.
    """
    if isinstance(value, Tensor):
        return [(path, value)]
    if torch.compiler.is_compiling():
        found = _traced(value, path, 0, 0)
        if everything or not found:
            known = [each for each, _ in found]
            found += [t for t in _traced(value, path, 0, _TRACED_OBJECT_DEPTH) if t[0] not in known]
        return found
    if type(value) is tuple or type(value) is dict:  # the usual case has no container inside
        items = value.items() if type(value) is dict else enumerate(value)
        found = []
        for key, item in items:
            if isinstance(item, Tensor):
                found.append((_join(path, key), item))
            elif not (item is None or type(item) in (bool, int, float, str)):
                break
        else:
            return found
    found, others, omitted = _gather(value, path, everything)
    if not (everything or found):
        found, others, omitted = _gather(value, path, True)
    if on_omitted:
        for where, reason in omitted:
            on_omitted(where, reason)
    return found + others


def _gather(value: Any, path: str, objects: bool) -> tuple[list[Any], list[Any], list[Any]]:
    """Return the tensors in containers, the other tensors, and what is omitted."""
    found: list[Any] = []
    others: list[Any] = []
    omitted: list[Any] = []
    stack: list[tuple[Any, Any, str, list[Any]]] = [(value, _explore(value, objects), path, found)]
    while stack:
        item, node, where, target = stack.pop()
        if isinstance(item, Tensor):
            target.append((where, item))
        elif isinstance(item, np.ndarray):
            if objects:
                others += _array_tensors(item, where)
        elif isinstance(node, Omitted):
            if not node.is_duplicate:
                omitted.append((where, node.reason))
        elif node and node.has_arrays:
            is_graph = node.build is dict and not isinstance(item, Mapping)
            target = others if is_graph or node.build is _as_namespace else target
            for index in reversed(range(len(node.items))):
                key, inner = node.items[index]
                stack.append((inner, node.child(index), _join(where, key), target))
    return found, others, omitted


def _array_tensors(array: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if array.dtype.name in DTYPES:
        yield path, arrays.as_tensor(array)
        if isinstance(array, np.ma.MaskedArray):
            yield _join(path or "0", "mask"), arrays.as_tensor(np.ma.getmaskarray(array))


def _traced(value: Any, path: str, depth: int, objects: int) -> list[tuple[str, Tensor]]:
    """As `tensors`, for torch.compile, which can't trace whether two containers are the same."""
    if isinstance(value, Tensor):
        return [(path, value)]
    if isinstance(value, np.ndarray):
        return [(path, torch.from_numpy(value))] if objects else []
    opened = _open(value, objects > 0) if depth < tagged.MAX_DEPTH else None
    if opened is None:
        return []
    if opened[1] is _as_namespace:
        objects -= 1
    found = []
    for key, item in opened[0]:
        found += _traced(item, _join(path, key), depth + 1, objects)
    return found
