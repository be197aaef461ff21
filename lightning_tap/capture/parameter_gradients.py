"""The kind `param_grad`: the gradients that an update starts from, before they are clipped."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat import torch_api
from lightning_tap._compat.autograd import in_backward
from lightning_tap._compat.patching import patch_backward, patch_clipping
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.kept_tensors import KeptTensors
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.optimizers import OptimizerWatcher, family_of, parameters_of
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.scaling import LossScale, left_in_gradients
from lightning_tap.capture.states import States, Unclipped
from lightning_tap.tensors.values import UnstorableError


class ParameterGradients(Kind):
    """Records gradients when an optimizer is about to use them, or else after backward.

    By the time of its optimizer's step, a loop has clipped the gradients. So they are cloned when
    one of torch's clipping functions is about to change them.
    """

    def __init__(
        self,
        states: States,
        watcher: OptimizerWatcher,
        scale: LossScale,
        router: StreamRouter,
        counts_steps: Callable[[], bool],
    ) -> None:
        self._states, self._watcher, self._scale = states, watcher, scale
        self._router, self._counts_steps = router, counts_steps
        self._expects_update = True
        """Whether the gradients of this step's backward passes are left for an optimizer."""
        self._has_recorded_backward = False
        self._unclipped: dict[Tensor, Unclipped] = {}
        self._kept = KeptTensors()
        self._hooks = ExitStack()
        watcher.listen(self)

    def attach(self, undo: UndoStack) -> None:
        undo.push(self._drop_clones)
        patch_backward(undo, self._around_backward)
        self._watcher.watch_steps_in_backward(
            undo, lambda optimizer: self._record(parameters_of(optimizer), self._scale.latest)
        )
        if not self._watcher.loop.announces_updates:
            patch_clipping(undo, self._around_clipping)

    def begin_step(self, step: Step) -> None:
        self._drop_clones()
        self._has_recorded_backward = False
        self._expects_update = step.stage == "train" and not self._counts_steps()

    def before_update(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        if self._wanted() and not self._has_recorded_backward:
            self._record(parameters_of(optimizer), left_in_gradients(scaler, optimizer))

    def after_update(self, optimizer: Optimizer, is_given: bool) -> None:
        if self._unclipped:  # not sooner, since a step that raises may be tried again
            for parameter in parameters_of(optimizer):
                self._unclipped.pop(parameter, None)

    def end_step(self) -> None:
        self._expects_update = True

    def _wanted(self) -> Collection[Tensor]:
        rules = self._router.rules.by_kind.get("param_grad")
        return self._states.selected(rules) if rules and self._router.sink.is_open else ()

    def _record(self, parameters: Sequence[Tensor], scale: Tensor | None) -> None:
        with self._router.device_errors(), self._kept.in_use():
            for rules in self._router.rules.variants("param_grad"):
                self._states.record_gradients(rules, parameters, scale, self._unclipped)

    def _around_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if in_backward():  # a checkpoint's pass, which is part of the one around it
            return run(*args, **kwargs)
        self._scale.latest = None
        if self._expects_update:
            return run(*args, **kwargs)
        before = {p: (p.grad, _version_of(p.grad)) for p in self._wanted()}
        result = run(*args, **kwargs)
        reached = [
            parameter
            for parameter, (gradient, version) in before.items()
            if parameter.grad is not gradient or _version_of(gradient) != version
        ]
        if reached:
            self._has_recorded_backward = True
            self._record(reached, self._scale.latest)
        return result

    @torch.compiler.disable
    def _around_clipping(
        self, group: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if wanted := self._wanted():
            # Gradients that can't be read now get their warning when they are recorded.
            with self._router.device_errors(), suppress(UnstorableError):
                self._clone_gradients(wanted, set(map(id, lists[0])))
        return group(lists, *args, **kwargs)

    def _clone_gradients(self, wanted: Collection[Tensor], clipped: set[int]) -> None:
        for optimizer in self._watcher.optimizers:
            scales = [left_in_gradients(self._scale.scaler, each) for each in family_of(optimizer)]
            scale = None if any(each is None for each in scales) else scales[0]
            for parameter in parameters_of(optimizer):
                gradient = parameter.grad
                if gradient is None or id(gradient) not in clipped:
                    continue
                if parameter in wanted and parameter not in self._unclipped:
                    self._keep(parameter, Unclipped(self._kept.copy_of(gradient), scale))

    def _keep(self, parameter: Tensor, unclipped: Unclipped) -> None:
        def drop(_: Tensor) -> None:  # another backward pass has made the clone stale
            self._unclipped.pop(parameter, None)

        self._unclipped[parameter] = unclipped
        if parameter.requires_grad:
            self._hooks.callback(parameter.register_post_accumulate_grad_hook(drop).remove)

    def _drop_clones(self) -> None:
        self._hooks.close()
        self._unclipped, self._kept = {}, KeptTensors()


def _version_of(tensor: Tensor | None) -> int:
    return -1 if tensor is None else int(torch_api.version(tensor))
