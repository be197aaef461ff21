"""Asking a model along which axis its layers have their units, for the plot of dead units.

A tensor's shape can't tell: (8, 32, 32, 64) may have its channels first or last.
"""

from collections.abc import Iterable

from torch import nn

from lightning_tap.capture.layers import ROOT, Layers

Candidates = set[tuple[int, int]]
"""Each is an axis, with the length that it has if it is that of the units."""

_FIRST, _LAST = 1, -1
_LENGTHS = {
    "out_features": _LAST,
    "embedding_dim": _LAST,
    "hidden_size": _LAST,
    "normalized_shape": _LAST,
    "out_channels": _FIRST,
    "num_features": _FIRST,
    "num_channels": _FIRST,
}
"""The attributes in which the layers of torch.nn keep their number of units, and their axis."""


def unit_candidates(layers: Layers, names: Iterable[str]) -> dict[str, list[list[int]]]:
    """Return each layer's possible axes and lengths, of which its output's shape picks one."""
    found = {name: _of_layer(layers, "" if name == ROOT else name) for name in names}
    return {name: sorted(map(list, own)) for name, own in found.items() if own}


def _of_layer(layers: Layers, name: str) -> Candidates:
    """An activation function has no units of its own, and keeps those of the layers beside it."""
    module = layers.by_name[name]
    if (own := _within(module)) or not name:
        return own
    parent_name = name.rpartition(".")[0]
    parent = layers.by_name[parent_name]
    if not isinstance(parent, nn.Sequential):
        return _as_kept_by(module, _of_layer(layers, parent_name))
    found: Candidates = set()
    for child in parent.children():
        found = _within(child) or _as_kept_by(child, found)
        if module in child.modules():  # it may be in a wrapper
            break
    return found


def _within(module: nn.Module) -> Candidates:
    return {candidate for each in module.modules() for candidate in _stated_by(each)}


def _stated_by(module: nn.Module) -> Candidates:
    if not _is_of_torch(module):  # such as the Conv1D of transformers, whose bias tells
        parameters = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
        return _as_kept_by(module, {(_LAST, p.shape[0]) for p in parameters if p.ndim == 1})
    found: Candidates = set()
    for key, axis in _LENGTHS.items():
        match vars(module).get(key):
            case int(length) | (int(length),):
                found.add((axis, length))
    return found


def _as_kept_by(module: nn.Module, candidates: Candidates) -> Candidates:
    """A `forward` that is not torch's may move the units, so then only their number is known."""
    if _is_of_torch(module):
        return candidates
    return {(axis, length) for _, length in candidates for axis in (_FIRST, _LAST)}


def _is_of_torch(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__module__", "").startswith("torch.nn.")
