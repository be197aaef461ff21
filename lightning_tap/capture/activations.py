"""Recording the layers' inputs and outputs, the values given to `save`, and their gradients."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap._compat.autograd import Recomputation, in_compiled_graph, recomputation
from lightning_tap._compat.patching import never_compiled
from lightning_tap._compat.torch_api import backward_pass_id
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.calls import Calls, Site, next_node_number
from lightning_tap.capture.coverage import NO_GRADIENT, NO_GRAPH, Coverage
from lightning_tap.capture.gradients import GradientWatcher, can_have_gradient
from lightning_tap.capture.graphs import is_older_than
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.router import Route, StreamRouter
from lightning_tap.capture.rules import NO_RULES, ResolvedRule
from lightning_tap.capture.scaling import LossScale
from lightning_tap.errors import warn
from lightning_tap.tensors.values import UnstorableError

SAVED = "custom"
"""The side of a value given to `save`, whose calls are numbered as a layer's are."""
SAVED_WITH_GRADIENT = "custom_grad"
_SAVED_LAYER = "."
"""Before a saved value's name, it makes the name of a layer that no model can have."""

_GRADIENTS = ("input_grad", "output_grad")

_NOT_REACHED = "no backward pass reached the tensor in its step"
_LATE = (
    "A backward pass reached tensors of an earlier step or another thread, and those gradients are "
    "not recorded: run each forward pass and its backward pass in one step, on its thread"
)
_UNKNOWN_CALL = (
    "it is unknown which of the layer's calls in this step a gradient belongs to. If checkpoints "
    "are nested, pass use_reentrant=False; else call the layer from one thread"
)

_Picks = list[tuple[int, Route]]
"""The index of each wanted tensor among the leaves, and where it goes."""
_PickTable = dict[tuple[str, str, tuple[str, ...]], tuple[_Picks, _Picks]]
"""By layer, side and paths: the tensors to record, and those whose gradients to record."""


class Activations(Kind):
    """Handles each call of a hooked layer. No tensor that it holds outlives the step."""

    def __init__(
        self,
        router: StreamRouter,
        coverage: Coverage,
        scale: LossScale,
        has_custom_rule: bool,
        watch_backward: Callable[[], None],
    ) -> None:
        self.layers: Mapping[str, Mapping[str, Sequence[ResolvedRule]]] = {}
        """The rules of this step by layer and kind; empty between steps."""
        self.paths: dict[tuple[str, str], tuple[str, ...]] = {}
        """By (kind, layer), the paths of the tensors that there were to pick from."""
        self.gradients = GradientWatcher()
        self._router, self._coverage, self._scale = router, coverage, scale
        self._has_custom_rule, self.watch_backward = has_custom_rule, watch_backward
        self._active = NO_RULES
        self._first_node = 0
        """The number of the step's first autograd node. Gradients of older nodes are ignored."""
        self._calls = Calls()
        self._in_step = False
        self._warns_of_late = True
        self._watched: set[tuple[Route, int]] = set()
        self._repeats: dict[tuple[Route, int], int] = {}
        self._picks: _PickTable = {}
        self._pick_tables: dict[tuple[str, int], _PickTable] = {}

    def attach(self, undo: UndoStack) -> None:
        undo.push(partial(setattr, self, "_warns_of_late", False))  # A graph may outlive the run.

    def begin_step(self, step: Step) -> None:
        """Start to record."""
        active = step.rules
        self.gradients.clear(self._on_late)  # of what was saved between the steps
        self._calls, self._in_step = Calls(), True
        self._watched, self._repeats = set(), {}
        self._picks = self._pick_tables.setdefault((self._router.stage, id(active)), {})
        self._first_node = next_node_number()
        self._active, self.layers = active, active.by_layer

    def end_step(self) -> None:
        """Stop. What is saved from now until the next step still belongs to this one."""
        self.layers, self._in_step = {}, False
        self.gradients.clear(self._on_late)

    def on_forward(
        self,
        layer: str,
        side: str,
        paths: tuple[str, ...],
        tensors: Sequence[Tensor],
        site: Site | None = None,
    ) -> int | None:
        """Take the "input" or "output" of a layer that is due, and return the call's number."""
        values, gradients = self._picks.get((layer, side, paths)) or self._pick(layer, side, paths)
        is_recompute = False
        if backward_pass_id() != -1:
            checkpoint = recomputation()
            if not self._matters_in_backward(layer, side, checkpoint, site):
                return None
            if checkpoint:
                values, is_recompute = [], True
        if site is None:
            call = self._calls.number(layer, side, is_recompute)
        else:
            call = self._calls.number_in_graph(layer, side, is_recompute, site)
        for index, route in values:
            route.record(tensors[index], call or 0)
        for index, route in gradients:
            tensor, key = tensors[index], (route, call or 0)
            if call is None:
                if can_have_gradient(tensor):
                    route.on_error(UnstorableError(_UNKNOWN_CALL))
            elif is_recompute and key in self._watched:
                pass  # A checkpoint's second run matters only where the first had no graph.
            elif self.gradients.watch(tensor, partial(self._on_gradient, key), route.on_error):
                self._watched.add(key)
                if is_recompute:  # A second backward pass runs the call once more.
                    torch_api.after_backward(partial(self._watched.discard, key))
            elif site is None:
                reason = NO_GRADIENT if torch.is_grad_enabled() else NO_GRAPH
                self._coverage.note_skip_reason(route.name, reason)
        return call

    def warn(self, side: str, layer: str, message: str) -> None:
        """Warn once about a layer's input or output."""
        self._coverage.warn_once(self._router.name(side, layer), message)

    def on_save(self, path: str, side: str, value: Any, site: Site | None = None) -> None:
        """Take one leaf of a value of the user's. A backward hook may save, too."""
        layer, side = _SAVED_LAYER + path, side if isinstance(value, Tensor) else SAVED
        self.on_forward(layer, side, (path,), (value,), site)

    def on_compiled_forward(
        self,
        layer: str,
        side: str,
        paths: tuple[str, ...],
        tensors: Sequence[Tensor],
        site: Site,
        is_open_end: bool,
    ) -> None:
        """Take tensors from a compiled graph. `is_open_end` is for both ends of a traced input."""
        if side in (SAVED, SAVED_WITH_GRADIENT):
            if self._router.stage:
                self.on_save(paths[0], side, tensors[0], site)
        elif layer in self.layers:
            call = self.on_forward(layer, side, paths, tensors, site)
            if is_open_end and call is not None:
                self._calls.leave_open(layer, call)

    def on_compiled_gradient(
        self,
        layer: str,
        side: str,
        paths: tuple[str, ...],
        index: int,
        site: Site,
        gradient: Tensor | UnstorableError,
    ) -> None:
        """Take a gradient from a compiled graph's backward, or the reason that there is none."""
        if side == SAVED_WITH_GRADIENT:
            layer = _SAVED_LAYER + paths[0]
        if not (picks := self._picks.get((layer, side, paths))) or not picks[1]:
            return
        call = self._calls.at_site(layer, site)
        if not self._in_step:
            if call is not None:
                self._on_late()
            return
        if is_older_than(self._first_node):
            self._on_late()
            return
        if not self._calls.has_run(layer):  # The graph ran while layers were not watched.
            return
        for wanted, route in picks[1]:
            # The graph sees only its own share of the gradient of a tensor that came from outside.
            if wanted != index or (route, call) in self._watched:
                continue
            if call is None:
                route.on_error(UnstorableError(_UNKNOWN_CALL))
            elif isinstance(gradient, UnstorableError):
                route.on_error(gradient)
            else:
                self._on_gradient((route, call), gradient)

    def _matters_in_backward(
        self, layer: str, side: str, checkpoint: Recomputation | None, site: Site | None
    ) -> bool:
        """Say whether a call in backward gives a record.

        Only a checkpoint is known to repeat earlier calls. A reversible network runs its layers
        in reverse, an adjoint solver runs them at new points, and gradient caching runs pieces of
        the batch. Such a call gets a number of its own, so that its gradient is beside its value.
        """
        if side in (SAVED, SAVED_WITH_GRADIENT):
            if not checkpoint:  # A backward hook may save anything.
                return True
            wants_gradients = side == SAVED_WITH_GRADIENT
        else:
            wants_gradients = not self.layers[layer].keys().isdisjoint(_GRADIENTS)
        if not wants_gradients or checkpoint is Recomputation.REFILLS_GRAPH:
            return False
        if checkpoint and is_older_than(self._first_node):
            self._on_late()
            return False
        return not (site and in_compiled_graph())

    def _pick(self, layer: str, side: str, paths: tuple[str, ...]) -> tuple[_Picks, _Picks]:
        if layer.startswith(_SAVED_LAYER):
            picks = self._pick_saved(paths[0], side)
        else:
            values = self._pick_kind(layer, side, paths)
            picks = values, self._pick_kind(layer, f"{side}_grad", paths)
        self._picks[layer, side, paths] = picks
        return picks

    def _pick_kind(self, layer: str, kind: str, paths: tuple[str, ...]) -> _Picks:
        if not (rules := self.layers[layer].get(kind)):
            return []
        picks: dict[str, tuple[int, Route]] = {}
        for rule in rules:
            for index, suffix in rule.picks(kind, paths):
                name = layer + suffix + rule.suffix
                picks.setdefault(name, (index, self._router.route(kind, name, rule)))
        self.paths[kind, layer] = paths
        found = f"its tensors are {[p or '0' for p in paths]}" if paths else "it has no tensor"
        for name in (layer, *(f"{layer}@{path}" for rule in rules for path in rule.paths(kind))):
            self._coverage.note_skip_reason(self._router.name(kind, name), found)
        if picks and kind.endswith("_grad"):
            for name in (*picks, layer):
                self._coverage.note_skip_reason(self._router.name(kind, name), _NOT_REACHED)
        return list(picks.values())

    def _pick_saved(self, path: str, side: str) -> tuple[_Picks, _Picks]:
        """With no rule for `custom`, every value is recorded as it is."""
        rules: list[ResolvedRule | None] = [group[0] for group in self._active.variants(SAVED)]
        if not self._has_custom_rule:
            rules = [None]

        def routes(kind: str) -> _Picks:
            return [(0, self._router.route(kind, path + (r.suffix if r else ""), r)) for r in rules]

        picks = routes(SAVED), routes(side) if side == SAVED_WITH_GRADIENT else []
        for _, route in picks[1]:
            self.watch_backward()
            self._coverage.note_skip_reason(route.name, _NOT_REACHED)
        return picks

    def _on_late(self) -> None:
        if self._warns_of_late:
            self._warns_of_late = False
            warn(_LATE)

    @never_compiled
    def _on_gradient(self, key: tuple[Route, int], gradient: Tensor | None) -> None:
        if gradient is not None:
            repeat = self._repeats[key] = self._repeats.get(key, -1) + 1
            scale = self._scale.of_backward(gradient) if self._scale.was_used else None
            key[0].record(gradient, key[1], repeat, scale)
