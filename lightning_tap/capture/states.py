"""Recording weights, their gradients, optimizer state and the random state.

Which values go to which streams, and how they nest, is the same in almost every step. So it is
worked out once, as a `_Layout`, and used for as long as the state's signature stays the same.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_tap._compat import grad_scaler
from lightning_tap._compat.containers import state_metadata
from lightning_tap._compat.hidden_hooks import add_hidden_hook
from lightning_tap._compat.patching import never_compiled
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.optimizers import Optimization, OptimizerWatcher, parameters_of
from lightning_tap.capture.router import Route, StreamRouter, is_device_failure
from lightning_tap.capture.rules import ResolvedRule, is_frozen
from lightning_tap.capture.scaling import to_device_of
from lightning_tap.capture.state_source import StateSource, metadata_of_selection
from lightning_tap.errors import warn
from lightning_tap.format.names import STATE_METADATA
from lightning_tap.tensors import dtensor, values

_STATE_KINDS = {"state_dict", "optimizer", "rng"}

Rules = Sequence[ResolvedRule]
_Entries = dict[int, tuple[str, ResolvedRule]]
"""By index among a state's values: the stream's name and the rule of each selected one."""
_Nest = Callable[[Mapping[int, object]], object]
"""Builds a state's structure from the references to the values that have a record."""


class Unclipped(NamedTuple):
    """A parameter's gradient from before it was clipped, and the scale that it carried then."""

    gradient: Tensor
    scale: Tensor | None


@dataclass
class _Layout:
    signature: object
    nest: _Nest
    references: dict[int, object] = field(default_factory=dict)
    indices: list[int] = field(default_factory=list)
    """Of the values that this rank records now, in the order of `routes`."""
    routes: list[Route] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    lazy: dict[int, tuple[str, ResolvedRule]] = field(default_factory=dict)
    structure: object = None
    """As it is stored when every value has its record."""
    metadata: tuple[object, object] | None = None
    """A state_dict's `_metadata`, as it was given and as it is stored."""


class States(Kind):
    """Records the kinds that belong to parameters. Each also gets a structure, to rebuild it."""

    def __init__(self, layers: Layers, watcher: OptimizerWatcher, router: StreamRouter) -> None:
        self._layers, self._router, self._watcher = layers, router, watcher
        self._step: Step | None = None
        self._counts: dict[str, int] = {}
        """For each stage, the update or pass whose state was recorded last."""
        self._source = StateSource(layers.root)
        self._layouts: dict[tuple[object, ...], _Layout] = {}
        self._selections: dict[tuple[object, ...], tuple[object, Any]] = {}
        self._recorded: dict[str, dict[str, bool]] = defaultdict(dict)
        """By kind and name, whether each value that was tried in this step could be recorded."""
        self._repeats: Counter[str] = Counter()
        self._warned_of_shards: set[ResolvedRule] = set()
        self._at_step_end = ExitStack()

    def begin_step(self, step: Step) -> None:
        self._step = step
        self._recorded.clear()
        self._repeats.clear()

    def before_forward(self, batch: Any) -> None:
        """Record the state that an update or a pass starts from, at its first step."""
        step, given = self._step, self._watcher.given
        if not step or _STATE_KINDS.isdisjoint(step.rules.by_kind):
            return
        if self._counts.get(step.stage) == step.due_count:
            return
        self._counts[step.stage] = step.due_count
        with self._router.device_errors():
            for rules in step.rules.structures("state_dict"):
                self.record_state_dict(rules)
            for rules in step.rules.structures("optimizer") if given.optimizers else ():
                self.record_optimization(rules, given)
            for rule, *_ in step.rules.variants("rng"):
                self._record_generators(rule)

    def _record_generators(self, rule: ResolvedRule) -> None:
        """Record the generators of the CPU and of the model's devices, from the host."""
        self._router.route("rng", "cpu", rule).record(torch.get_rng_state())
        for device in dict.fromkeys([each.device for _, each in self._layers.parameters()]):
            if device.type not in ("cpu", "meta"):
                state = torch.get_device_module(device).get_rng_state(device)
                self._router.route("rng", str(device), rule).record(state)

    def end_step(self) -> None:
        """Remove the hooks of lazy layers, and record the structure that waited for them."""
        self._at_step_end.close()

    def selected(self, rules: Rules) -> dict[Tensor, tuple[str, ResolvedRule]]:
        """Return the parameters that the rules select, each under its first name."""
        parameters, key = self._layers.parameters(), tuple(rules)
        signature = _Identity(parameters), _frozen(rules, (value for _, value in parameters))
        if self._selections.get(key, (None,))[0] != signature:
            found: dict[Tensor, tuple[str, ResolvedRule]] = {}
            for name, parameter in parameters:
                if parameter not in found and (rule := _covering(rules, name, parameter)):
                    found[parameter] = name, rule
            self._selections[key] = signature, found
        return self._selections[key][1]  # type: ignore[no-any-return, unused-ignore]

    def record_state_dict(self, rules: Rules) -> None:
        """Record parameters and buffers. A lazy layer's follow once it has made them."""
        try:
            state_dict = self._source.take()
        except Exception as error:
            self._warn_of_failure("state_dict", self._layers.root, error)
            return
        keys, items = list(state_dict), list(state_dict.values())
        first_index: dict[int, int] = {}
        ties = list(map(first_index.setdefault, map(id, items), itertools.count()))
        describe = partial(self._describe_state_dict, rules, keys, items)
        layout = self._layout(
            "state_dict", rules, (keys, ties, _frozen(rules, items)), items, describe
        )
        missing = self._record("state_dict", layout, items)
        self._record_metadata(rules, layout, state_metadata(state_dict))
        if layout.lazy:
            self._wait_for_lazy_layers(rules, layout, missing)
        else:  # at once: under ddp_spawn, a step that raises is never ended
            self._record_structure("state_dict", rules, layout, missing)

    def _warn_of_failure(self, kind: str, owner: object, error: Exception) -> None:
        if is_device_failure(error):
            raise error
        reason = f"{type(owner).__name__}.state_dict() raised: {error}"
        self._router.coverage.warn_skipped(self._router.name(kind, "*"), reason)

    def _record_metadata(self, rules: Rules, layout: _Layout, metadata: Any) -> None:
        """Record the modules' versions, by which `load_state_dict` knows how to read their keys."""
        if not metadata or not self._stores_structure(rules):
            return
        if not (layout.metadata and _is_equal(layout.metadata[0], metadata)):
            stored: object = metadata_of_selection(metadata, self._layers, rules)
            with suppress(values.UnstorableError):  # then its route gives the warning
                if not (prepared := values.prepare(stored, STATE_METADATA)).companions:
                    stored = prepared
            layout.metadata = metadata, stored
        self._router.record_structure(STATE_METADATA, rules, layout.metadata[1])

    def _describe_state_dict(
        self, rules: Rules, keys: list[str], items: list[Any]
    ) -> tuple[_Entries, _Nest]:
        entries: _Entries = {}
        index_of: dict[str, int] = {}
        first_index: dict[object, int] = {}
        for index, (key, value) in enumerate(
            zip(map(self._layers.plain_key, keys), items, strict=True)
        ):
            if rule := _covering(rules, key, value):
                # Only tensors are tied. Others, and small numbers above all, share ids by chance.
                identity = id(value) if isinstance(value, Tensor) else key
                index_of[key] = first_index.setdefault(identity, index)
                entries.setdefault(index_of[key], (key, rule))
        return entries, lambda found: {key: found[i] for key, i in index_of.items() if i in found}

    def _wait_for_lazy_layers(self, rules: Rules, layout: _Layout, missing: set[int]) -> None:
        @never_compiled
        def record(indices: list[int], module: nn.Module, *_: object) -> None:
            while indices:
                index = indices.pop(0)
                key, rule = layout.lazy[index]
                value = getattr(module, key.rpartition(".")[2])
                late = self._make_layout("state_dict", {0: (key, rule)}, [value], dict, None)
                if not self._record("state_dict", late, [value]):
                    missing.discard(index)

        missing.update(layout.lazy)
        by_module: dict[nn.Module, list[int]] = defaultdict(list)
        for index, (key, _) in layout.lazy.items():
            by_module[self._layers.by_name[key.rpartition(".")[0]]].append(index)
        self._at_step_end.callback(self._record_structure, "state_dict", rules, layout, missing)
        for module, indices in by_module.items():
            hook = partial(record, indices)
            self._at_step_end.callback(add_hidden_hook(module.register_forward_pre_hook, hook))

    def record_gradients(
        self,
        rules: Rules,
        given: Sequence[Tensor],
        scale: Tensor | None,
        unclipped: Mapping[Tensor, Unclipped],
    ) -> None:
        """Record the gradients of the given parameters, which still carry `scale`."""
        selected, own = self.selected(rules), set(map(id, given))
        parameters = [p for p in selected if id(p) in own and p.grad is not None]
        if not parameters:
            return
        items: list[Any] = [parameter.grad for parameter in parameters]
        scales = [scale] * len(items)
        if unclipped:
            for index, parameter in enumerate(parameters):
                items[index], scales[index] = unclipped.get(parameter) or (items[index], scale)

        def describe() -> tuple[_Entries, _Nest]:
            return {index: selected[parameter] for index, parameter in enumerate(parameters)}, dict

        signature = _Identity(selected), list(map(id, parameters))
        layout = self._layout("param_grad", rules, signature, items, describe, id(parameters[0]))
        is_first = self._repeats.keys().isdisjoint(layout.names)
        if is_first and all(each is None for each in scales):
            self._router.record_many(layout.routes, [items[index] for index in layout.indices])
        else:
            for index, route, name in zip(layout.indices, layout.routes, layout.names, strict=True):
                gradient, carried = items[index], scales[index]
                carried = None if carried is None else to_device_of(carried, gradient)
                route.record(gradient, 0, self._repeats[name], carried)
        self._repeats.update(layout.names)

    def record_optimization(self, rules: Rules, given: Optimization) -> None:
        """Record optimizer state and, for the whole model, all else that an update depends on."""
        whole = next((rule for rule in rules if "" in rule.selection.included), None)
        items: list[Any] = []
        key_layouts = []
        for optimizer in given.optimizers:
            try:
                key_layouts.append(_flatten_optimizer(optimizer.state_dict(), items))
            except Exception as error:  # a sharded optimizer wants a collective first
                return self._warn_of_failure("optimizer", optimizer, error)
        extras = {}
        if whole and given.schedulers:
            states = []
            for scheduler in given.schedulers:
                try:
                    states.append(scheduler.state_dict())
                except Exception as error:
                    self._warn_of_failure("optimizer", scheduler, error)
            if len(states) == len(given.schedulers):
                extras["schedulers"] = states
        if whole and given.scaler and given.scaler.is_enabled():
            extras["scaler"] = grad_scaler.state_dict(given.scaler)  # type: ignore[assignment]
        items += extras.values()
        selected, parameters = self.selected(rules), list(map(parameters_of, given.optimizers))
        signature = (
            key_layouts,
            list(extras),
            _Identity(selected),
            [list(map(id, p)) for p in parameters],
        )
        describe = partial(
            self._describe_optimization, selected, whole, parameters, key_layouts, [*extras]
        )
        layout = self._layout("optimizer", rules, signature, items, describe)
        missing = self._record("optimizer", layout, items)
        return self._record_structure("optimizer", rules, layout, missing)

    def _describe_optimization(
        self,
        selected: Mapping[Tensor, tuple[str, ResolvedRule]],
        whole: ResolvedRule | None,
        parameters: list[list[Tensor]],
        key_layouts: "list[_OptimizerKeys]",
        extras: list[str],
    ) -> tuple[_Entries, _Nest]:
        known = {parameter for _, parameter in self._layers.parameters()}
        entries: _Entries = {}
        indices, taken = itertools.count(), set[str]()

        def add(name: str, rule: ResolvedRule | None) -> int:
            index = next(indices)
            if rule:
                entries[index] = name, rule
                taken.add(name)
            return index

        trees = []
        for number, (own, (state_keys, other_keys)) in enumerate(
            zip(parameters, key_layouts, strict=True)
        ):
            state: dict[Any, Any] = {}
            for slot, keys in state_keys or ():
                parameter = own[slot] if slot in range(len(own)) else None
                # One that the model doesn't have may be a loss's own weight.
                outside_model = f"@{number}.{slot}", None if parameter in known else whole
                name, rule = selected.get(parameter, outside_model)  # type: ignore[arg-type]
                if keys is None:
                    tree: Any = add(name, rule)
                else:
                    shared = any(f"{name}@{key}" in taken for key in keys)
                    prefix = f"{name}@{number}." if shared else f"{name}@"
                    tree = {key: add(f"{prefix}{key}", rule) for key in keys}
                if rule:
                    state[slot] = tree
            rest = {
                key: add(f"@{key}.{number}" if number else f"@{key}", whole) for key in other_keys
            }
            is_whole = bool(whole) and len(state) == len(state_keys or ())
            tree = {} if state_keys is None else {"state": state}
            trees.append((tree | (rest if whole else {}), is_whole, set(entries)))
        extra_tree = {key: add(f"@{key}", whole) for key in extras}

        def nest(found: Mapping[int, object]) -> object:
            optimizers = [
                {"state_dict": _fill(tree, found), "complete": is_whole and needed <= found.keys()}
                for tree, is_whole, needed in trees
            ]
            return {"optimizers": optimizers, **_fill(extra_tree, found)}

        return entries, nest

    def _layout(
        self,
        kind: str,
        rules: Rules,
        signature: object,
        items: list[Any],
        describe: Callable[[], tuple[_Entries, _Nest]],
        owner: int = 0,
    ) -> _Layout:
        """Return the layout of the last step, or a new one if the state has changed its form."""
        key, signature = (
            (self._router.stage, kind, owner, *rules),
            (signature, list(map(type, items))),
        )
        if key not in self._layouts or self._layouts[key].signature != signature:
            entries, nest = describe()
            self._layouts[key] = self._make_layout(kind, entries, items, nest, signature)
        return self._layouts[key]

    def _make_layout(
        self, kind: str, entries: _Entries, items: list[Any], nest: _Nest, signature: object
    ) -> _Layout:
        layout = _Layout(signature, nest)
        for index, (name, rule) in entries.items():
            value = items[index]
            reference = self._router.reference(kind, name)
            layout.references[index] = (
                values.refer_to(value, reference) if values.is_numeric(value) else reference
            )
            if nn.parameter.is_lazy(value):
                layout.lazy[index] = name, rule
            # A reduction passes over what is no tensor, such as the parameter groups.
            elif (isinstance(value, Tensor) or not rule.suffix) and self.is_ours(
                kind, name, rule, value
            ):
                layout.indices.append(index)
                layout.names.append(name + rule.suffix)
                layout.routes.append(self._router.route(kind, name + rule.suffix, rule))
        return layout

    def _record(self, kind: str, layout: _Layout, items: list[Any]) -> set[int]:
        """Record the values that have no record in this step; return those that can't have one."""
        recorded, names = self._recorded[kind], layout.names
        routes, indices = layout.routes, layout.indices
        if not recorded.keys().isdisjoint(names):  # rules with a window come after those without
            new = [number for number, name in enumerate(names) if name not in recorded]
            names, routes, indices = _take(names, new), _take(routes, new), _take(indices, new)
        recorded.update(dict.fromkeys(names, True))
        for number in self._router.record_many(routes, _take(items, indices)):
            recorded[names[number]] = False
        if all(recorded.values()):
            return set()
        return {
            i for i, name in zip(layout.indices, layout.names, strict=True) if not recorded[name]
        }

    def _record_structure(
        self, kind: str, rules: Rules, layout: _Layout, missing: set[int]
    ) -> None:
        if not self._stores_structure(rules):
            return
        if missing:
            found = {i: each for i, each in layout.references.items() if i not in missing}
            structure = layout.nest(found)
        else:
            layout.structure = layout.structure or values.prepare(
                layout.nest(layout.references), kind
            )
            structure = layout.structure
        self._router.record_structure(kind, rules, structure)

    def _stores_structure(self, rules: Rules) -> bool:
        is_replicated = self._router.parallelism.is_replicated()
        return not is_replicated or any(rule.writes_replicas for rule in rules)

    def is_ours(self, kind: str, name: str, rule: ResolvedRule, value: Any) -> bool:
        """Say whether this rank stores a value: each replica and each shard is stored once."""
        if not dtensor.is_sharded(value):
            return rule.writes_replicas or not self._router.parallelism.is_replicated(name)
        ranks = rule.settings.ranks
        if ranks and rule not in self._warned_of_shards and not dtensor.is_whole(value, ranks):
            self._warned_of_shards.add(rule)
            warn(
                f"{self._router.name(kind, name)} is sharded, and ranks={list(ranks)} leaves "
                "out some of its shards, so it can be read only with rank=: take ranks out of "
                f"rule {rule.number}"
            )
        return dtensor.is_first_copy(value, ranks)


class _Identity:
    """Compares an object by identity within a signature, and keeps it alive meanwhile."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


_OptimizerKeys = tuple[list[tuple[Any, list[Any] | None]] | None, list[str]]
"""The keys of each parameter's state (None if it is no mapping), and the keys beside "state".

A wrapper's state_dict may have no "state" at all.
"""


def _flatten_optimizer(state_dict: Mapping[str, Any], items: list[Any]) -> _OptimizerKeys:
    """Add an optimizer's values to `items`, and return their keys."""
    state_keys: list[tuple[Any, list[Any] | None]] = []
    for slot, state in state_dict.get("state", {}).items():
        if isinstance(state, (dict, Mapping)):  # the first check is several times as quick
            state_keys.append((slot, list(state)))
            items += state.values()
        else:
            state_keys.append((slot, None))
            items.append(state)
    other_keys = [key for key in state_dict if key != "state"]
    items += [state_dict[key] for key in other_keys]
    return state_keys if "state" in state_dict else None, other_keys


def _fill(tree: Any, found: Mapping[int, object]) -> Any:
    """Put references, or else None, in place of the indices in nested dictionaries."""
    if isinstance(tree, int):
        return found.get(tree)
    return {key: _fill(branch, found) for key, branch in tree.items()}


def _is_equal(one: object, other: object) -> bool:
    try:
        return one == other
    except (RuntimeError, ValueError):  # they hold tensors or arrays
        return False


def _take(items: list[Any], indices: Iterable[int]) -> list[Any]:
    return list(map(items.__getitem__, indices))


def _frozen(rules: Rules, items: Iterable[object]) -> list[bool] | None:
    """Say which values are frozen now, if that matters to any of the rules."""
    matters = any(rule.settings.parameters == "trainable" for rule in rules)
    return list(map(is_frozen, items)) if matters else None


def _covering(rules: Rules, key: str, value: object) -> ResolvedRule | None:
    covering = [rule for rule in rules if rule.covers(key, value)]
    return max(covering, key=lambda rule: rule.writes_replicas, default=None)
