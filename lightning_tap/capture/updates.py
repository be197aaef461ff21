"""The kind `update`: what an optimizer's step adds to each parameter."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat import torch_api
from lightning_tap.capture.kept_tensors import KeptTensors
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.optimizers import OptimizerWatcher, parameters_of
from lightning_tap.capture.readable import readable
from lightning_tap.capture.router import Route, StreamRouter
from lightning_tap.capture.states import States
from lightning_tap.tensors.values import UnstorableError


class Updates(Kind):
    """Copies the selected parameters just before an optimizer's step, and subtracts after it."""

    def __init__(self, states: States, watcher: OptimizerWatcher, router: StreamRouter) -> None:
        self._states, self._router = states, router
        self._copies: dict[Optimizer, dict[Tensor, tuple[Tensor, list[Route]]]] = {}
        self._repeats: Counter[Route] = Counter()
        self._kept = KeptTensors()
        watcher.listen(self)

    def begin_step(self, step: Step) -> None:
        self._copies, self._repeats, self._kept = {}, Counter(), KeptTensors()

    def before_update(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        variants = self._router.rules.variants("update")
        if not (variants and self._router.sink.is_open) or optimizer in self._copies:
            return
        routes: dict[Tensor, list[Route]] = {own: [] for own in parameters_of(optimizer)}
        for rules in variants:
            for parameter, (name, rule) in self._states.selected(rules).items():
                if parameter in routes and self._states.is_ours("update", name, rule, parameter):
                    route = self._router.route("update", name + rule.suffix, rule)
                    routes[parameter].append(route)
        with self._router.device_errors(), torch_api.disable_dispatch_modes():
            copies = self._copies[optimizer] = {}
            for parameter in [parameter for parameter, to in routes.items() if to]:
                with _warning_of(routes[parameter]):
                    copies[parameter] = self._kept.copy_of(parameter), routes[parameter]

    def after_update(self, optimizer: Optimizer, is_given: bool) -> None:
        if is_given and optimizer in self._copies:
            self._record(optimizer)

    def cancel_update(self, optimizer: Optimizer) -> None:
        self._copies.pop(optimizer, None)

    def finish_step(self) -> None:
        """Record the updates of wrappers such as Lookahead, whose end no hook tells of."""
        for optimizer in list(self._copies):
            self._record(optimizer)

    def end_step(self) -> None:
        self._copies = {}

    def _record(self, optimizer: Optimizer) -> None:
        copies = self._copies.pop(optimizer)
        with self._router.device_errors(), torch_api.disable_dispatch_modes(), self._kept.in_use():
            for parameter in list(copies):
                before, routes = copies.pop(parameter)  # Each copy's memory is free for the next.
                if before.element_size() < 4:  # The difference of two may need more digits.
                    before = before.float()
                with _warning_of(routes):
                    change = readable(parameter) - before
                    for route in routes:
                        route.record(change, 0, self._repeats[route])
                        self._repeats[route] += 1


@contextmanager
def _warning_of(routes: list[Route]) -> Iterator[None]:
    """Turn a parameter that can't be read into a warning about its streams."""
    try:
        yield
    except UnstorableError as error:
        for route in routes:
            route.on_error(error)
