"""Noticing optimizer updates in a loop that the user wrote, and the gradients before clipping."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat.modules import remove_hook
from lightning_tap._compat.patching import patch_clipping, patch_method
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.scaling import LossScale, left_in_gradients
from lightning_tap.cleanup import UndoStack


@dataclass(frozen=True)
class Optimization:
    """What trains the model."""

    optimizers: Sequence[Optimizer] = ()
    schedulers: Sequence[Any] = ()
    scaler: GradScaler | None = None


class Unclipped(NamedTuple):
    """A parameter's gradient from before it was clipped, and the scale that it carried then."""

    gradient: Tensor
    scale: Tensor | None


BeforeUpdate = Callable[[Optimizer, GradScaler | None, Mapping[Tensor, Unclipped]], None]


class UpdateWatcher:
    """Calls `before_update` when one of the optimizers is about to step, or is skipped.

    By then such a loop has clipped its gradients. So when one of torch's clipping functions is
    about to change gradients that `wanted()` names, they are cloned first.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        router: StreamRouter,
        scale: LossScale,
        wanted: Callable[[], Collection[Tensor]],
        before_update: BeforeUpdate,
    ) -> None:
        self._optimizers = optimizers
        self._router, self._scale = router, scale
        self._wanted = wanted
        self._before_update = before_update
        self._stepping: set[Optimizer] = set()
        self._unclipped: dict[Tensor, Unclipped] = {}
        self._in_step = UndoStack()

    def attach(
        self, undo: UndoStack, scaler_class: type[GradScaler], wants_gradients: bool
    ) -> None:
        """Hook the optimizers and the scalers, and for gradients the clipping functions."""
        undo.push(self.forget)
        for optimizer in self._optimizers:
            undo.push(partial(remove_hook, optimizer, self._on_step))
            optimizer.register_step_pre_hook(self._on_step)
            undo.push(partial(remove_hook, optimizer, self._after_step))
            optimizer.register_step_post_hook(self._after_step)
        patch_method(undo, scaler_class, "step", self._on_scaler_step)
        if wants_gradients:
            patch_clipping(undo, self._on_clip)

    def forget(self) -> None:
        """Drop what the last step left."""
        self._in_step.close()
        self._unclipped, self._stepping = {}, set()

    @torch.compiler.disable
    def _update(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        self._before_update(optimizer, scaler, self._unclipped)
        if self._unclipped:
            for parameter in parameters_of(optimizer):
                self._unclipped.pop(parameter, None)

    @torch.compiler.disable
    def _on_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if optimizer in self._stepping:  # under a scaler, or in a subclass's call of super()
            return None
        self._stepping.add(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._update(optimizer, None)

        def closure_then_update() -> Any:
            loss = closure()
            self._update(optimizer, None)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_update}

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping.discard(optimizer)

    @torch.compiler.disable
    def _on_scaler_step(
        self,
        step: Callable[..., Any],
        scaler: GradScaler,
        optimizer: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        ours = scaler.is_enabled() and optimizer in self._optimizers
        if ours:
            self._update(optimizer, scaler)
            self._stepping.add(optimizer)
        try:
            return step(scaler, optimizer, *args, **kwargs)
        finally:
            self._stepping.discard(optimizer)

    @torch.compiler.disable
    def _on_clip(self, group: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
        if wanted := self._wanted():
            with self._router.device_errors():
                self._clone_gradients(wanted, set(map(id, lists[0])))
        return group(lists, *args, **kwargs)

    def _clone_gradients(self, wanted: Collection[Tensor], clipped: set[int]) -> None:
        for optimizer in self._optimizers:
            scale = left_in_gradients(self._scale.scaler, optimizer)
            for parameter in parameters_of(optimizer):
                gradient = parameter.grad
                if gradient is None or id(gradient) not in clipped:
                    continue
                if parameter in wanted and parameter not in self._unclipped:
                    self._keep(parameter, Unclipped(gradient.detach().clone(), scale))

    def _keep(self, parameter: Tensor, unclipped: Unclipped) -> None:
        def drop(_: Tensor) -> None:  # another backward pass has made the clone stale
            self._unclipped.pop(parameter, None)

        self._unclipped[parameter] = unclipped
        if parameter.requires_grad:
            self._in_step.push(parameter.register_post_accumulate_grad_hook(drop).remove)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """List an optimizer's parameters, in the order in which its state_dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
