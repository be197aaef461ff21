"""The kind `update`: what an optimizer's step adds to each parameter."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_tap._compat import torch_api
from lightning_tap._compat.modules import remove_hook, takes_hooks
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.optimizers import parameters_of
from lightning_tap.capture.router import Route, StreamRouter
from lightning_tap.capture.rules import ResolvedRule
from lightning_tap.capture.states import States


class WeightChanges:
    """Copies the selected parameters just before an optimizer's step, and subtracts after it."""

    def __init__(self, states: States, router: StreamRouter) -> None:
        self._states, self._router = states, router
        self._copies: dict[Optimizer, dict[Tensor, tuple[Tensor, list[Route]]]] = {}
        self._depth: Counter[Optimizer] = Counter()
        self._repeats: Counter[Route] = Counter()

    def attach(self, undo: UndoStack, optimizers: Iterable[Optimizer]) -> None:
        """Hook the optimizers, so that what else changes the weights in a step doesn't count."""
        undo.push(self.forget)
        for optimizer in filter(takes_hooks, optimizers):  # The others' updates end with the step.
            undo.push(partial(remove_hook, optimizer, self._on_step))
            optimizer.register_step_pre_hook(self._on_step)
            undo.push(partial(remove_hook, optimizer, self._after_step))
            optimizer.register_step_post_hook(self._after_step)

    def before_update(
        self, variants: Sequence[Sequence[ResolvedRule]], optimizer: Optimizer
    ) -> None:
        """Copy the weights, unless this update has begun: LBFGS comes here for each trial."""
        if not variants or optimizer in self._copies:
            return
        routes: dict[Tensor, list[Route]] = {own: [] for own in parameters_of(optimizer)}
        for rules in variants:
            for parameter, (name, rule) in self._states.selected(rules).items():
                if parameter in routes and self._states.is_ours("update", name, rule, parameter):
                    route = self._router.route("update", name + rule.suffix, rule)
                    routes[parameter].append(route)
        with torch_api.disable_dispatch_modes():
            self._copies[optimizer] = {
                p: (p.detach().clone(), to) for p, to in routes.items() if to
            }

    def end_step(self) -> None:
        """Record the updates that no hook has ended. One that a loss scaler skipped is zero."""
        for optimizer in list(self._copies):
            self._record(optimizer)
        self.forget()

    def forget(self) -> None:
        """Drop what the step has left."""
        self._copies = {}
        self._depth.clear()
        self._repeats.clear()

    @torch.compiler.disable
    def _on_step(self, optimizer: Optimizer, *_: object) -> None:
        self._depth[optimizer] += 1  # A subclass's call of super().step() runs the hooks again.

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._depth[optimizer] -= 1
        if self._depth[optimizer] <= 0 and optimizer in self._copies:
            self._record(optimizer)

    def _record(self, optimizer: Optimizer) -> None:
        copies = self._copies.pop(optimizer)
        with self._router.device_errors(), torch_api.disable_dispatch_modes():
            for parameter in list(copies):
                before, routes = copies.pop(parameter)  # Each copy's memory is free for the next.
                if before.element_size() < 4:  # The difference of two may need more digits.
                    before = before.float()
                change = parameter.detach() - before
                for route in routes:
                    route.record(change, 0, self._repeats[route])
                    self._repeats[route] += 1
