"""Which parameters the rules for `sample_grad_norm` select, and which streams they add up to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from lightning_tap.capture.layers import ROOT, Layers
from lightning_tap.capture.rules import ResolvedRule
from lightning_tap.format.names import IN_WINDOW, STRUCTURE

KIND = "sample_grad_norm"

Owners = dict[nn.Module, dict[str, str]]
"""By module and attribute, a parameter's name. A tied parameter goes by its first."""


class NormStream(NamedTuple):
    """A stream, and the parameters that its norms are over."""

    kind: str
    name: str
    rule: ResolvedRule
    parameters: Sequence[str]


class Selected(NamedTuple):
    """What some rules ask for."""

    streams: list[NormStream]
    parameters: set[str]
    modules: dict[nn.Module, int | None]
    """All that own one of the parameters, each with its `batch_axis` if the user has set that."""


def owners_of(layers: Layers) -> Owners:
    """Name the parameters that each module owns."""
    first_names: dict[int, str] = {}
    owners: Owners = {}
    for key, parameter in layers.parameters():
        layer, _, attribute = key.rpartition(".")
        if (module := layers.by_name.get(layer)) is not None:
            owners.setdefault(module, {})[attribute] = first_names.setdefault(id(parameter), key)
    return owners


def added_parameters(layers: Layers, owners: Owners, rules: Sequence[ResolvedRule]) -> list[str]:
    """Name the trainable parameters that the rules cover, and that `owners` doesn't have."""
    modules, added = Layers(layers.root).by_name, []
    for key, parameter in layers.parameters():
        layer, _, attribute = key.rpartition(".")
        is_known = layer in modules and attribute in owners.get(modules[layer], ())
        is_covered = any(rule.selection.covers(key) for rule in rules)
        if is_covered and parameter.requires_grad and not is_known:
            added.append(key)
    return added


def select(layers: Layers, owners: Owners, rules: Sequence[ResolvedRule]) -> Selected:
    """Apply rules, of which those with a window come last."""
    streams: dict[str, NormStream] = {}
    axes: dict[str, int | None] = {}
    totals: dict[str, NormStream] = {}
    for rule in rules:
        is_axis_set = "batch_axis" in rule.settings.model_fields_set
        by_layer: dict[str, dict[str, None]] = {layer: {} for layer in rule.selection.names}
        for owner, module in layers.by_name.items():
            for attribute, name in owners.get(module, {}).items():
                if rule.selection.covers(f"{owner}.{attribute}" if owner else attribute):
                    axes.setdefault(name, rule.settings.batch_axis if is_axis_set else None)
                    for layer in by_layer.keys() & _with_parents(owner):
                        by_layer[layer][name] = None
        for layer, names in by_layer.items():
            stream = NormStream(KIND, (layer or ROOT) + rule.suffix, rule, list(names))
            streams.setdefault(stream.name, stream)
        # Layers may overlap, so the norm over all of them can't be computed from their streams.
        name = KIND + IN_WINDOW if rule.settings.window else KIND
        plain = {"reduce": None, "dtype": None, "log": False, "row_axes": 1}
        unreduced = replace(rule, settings=rule.settings.model_copy(update=plain))
        totals[name] = NormStream(STRUCTURE, name, unreduced, list(axes))
    modules = {
        module: wanted[0]
        for module, own in owners.items()
        if (wanted := [axes[name] for name in own.values() if name in axes])
    }
    return Selected([*streams.values(), *totals.values()], set(axes), modules)


def _with_parents(layer: str) -> set[str]:
    return {"", layer, *(layer[:cut] for cut, letter in enumerate(layer) if letter == ".")}
