"""Noticing optimizer updates in a loop that the user wrote, and the gradients before clipping."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat.modules import remove_hook, takes_hooks
from lightning_tap._compat.patching import patch_clipping, patch_method
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.scaling import LossScale, left_in_gradients


@dataclass(frozen=True)
class Optimization:
    """The optimizers, schedulers and loss scaler that train the model."""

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
        self._wrappers: dict[int, list[Optimizer]] = {}
        """By the id of each optimizer, given or inside a given one: itself and those around it."""
        for optimizer in optimizers:
            for member in family_of(optimizer):
                for inner in family_of(member):
                    self._wrappers.setdefault(id(inner), []).append(member)
        self._router, self._scale = router, scale
        self._wanted = wanted
        self._before_update = before_update
        self._stepping: Counter[int] = Counter()
        self._unclipped: dict[Tensor, Unclipped] = {}
        self._in_step = UndoStack()

    def attach(
        self, undo: UndoStack, scaler_class: type[GradScaler], wants_gradients: bool
    ) -> None:
        """Hook the optimizers and the scalers, and for gradients the clipping functions."""
        undo.push(self.forget)
        for optimizer in (member for given in self._optimizers for member in family_of(given)):
            if takes_hooks(optimizer):
                undo.push(partial(remove_hook, optimizer, self._on_step))
                optimizer.register_step_pre_hook(self._on_step)
                undo.push(partial(remove_hook, optimizer, self._after_step))
                optimizer.register_step_post_hook(self._after_step)
            elif not _inner_optimizers(optimizer):
                # A scheduler puts a `step` of its own on the instance, which skips the class's.
                if "step" in vars(optimizer):
                    patch_method(undo, optimizer, "step", self._around_own_step(optimizer))
                else:
                    patch_method(undo, type(optimizer), "step", self._around_step)
        patch_method(undo, scaler_class, "step", self._on_scaler_step)
        if wants_gradients:
            patch_clipping(undo, self._on_clip)

    def forget(self) -> None:
        """Drop what the last step left."""
        self._in_step.close()
        self._unclipped, self._stepping = {}, Counter()

    @torch.compiler.disable
    def _update(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        self._before_update(optimizer, scaler, self._unclipped)
        if self._unclipped:
            for parameter in parameters_of(optimizer):
                self._unclipped.pop(parameter, None)

    @torch.compiler.disable
    def _on_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_inside = self._is_stepping(optimizer)
        self._stepping[id(optimizer)] += 1
        if is_inside:  # under a scaler or a wrapper, or in a subclass's call of super()
            return None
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
        self._stepping[id(optimizer)] -= 1

    def _is_stepping(self, optimizer: Optimizer) -> bool:
        around = self._wrappers.get(id(optimizer), [optimizer])
        return any(self._stepping[id(each)] > 0 for each in around)

    @torch.compiler.disable
    def _around_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Do as the two hooks do, for an optimizer that takes none."""
        if id(optimizer := args[0]) not in self._wrappers:
            return step(*args, **kwargs)
        args, kwargs = self._on_step(optimizer, args, kwargs) or (args, kwargs)
        try:
            return step(*args, **kwargs)
        finally:
            self._after_step(optimizer)

    def _around_own_step(self, optimizer: Optimizer) -> Callable[..., Any]:
        return lambda step, *args, **kwargs: self._around_step(
            lambda _, *rest, **named: step(*rest, **named), optimizer, *args, **kwargs
        )

    @torch.compiler.disable
    def _on_scaler_step(
        self,
        step: Callable[..., Any],
        scaler: GradScaler,
        optimizer: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not (scaler.is_enabled() and id(optimizer) in self._wrappers):
            return step(scaler, optimizer, *args, **kwargs)
        if not self._is_stepping(optimizer):
            self._update(optimizer, scaler)
        try:
            self._stepping[id(optimizer)] += 1
            return step(scaler, optimizer, *args, **kwargs)
        finally:
            self._after_step(optimizer)

    @torch.compiler.disable
    def _on_clip(self, group: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
        if wanted := self._wanted():
            with self._router.device_errors():
                self._clone_gradients(wanted, set(map(id, lists[0])))
        return group(lists, *args, **kwargs)

    def _clone_gradients(self, wanted: Collection[Tensor], clipped: set[int]) -> None:
        for optimizer in self._optimizers:
            scales = [left_in_gradients(self._scale.scaler, each) for each in family_of(optimizer)]
            scale = None if any(each is None for each in scales) else scales[0]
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


def family_of(optimizer: Optimizer) -> list[Optimizer]:
    """List an optimizer and all that it wraps, as Accelerate's, Opacus's, Lookahead and SAM do."""
    family = [optimizer]
    for member in family:
        family += [each for each in _inner_optimizers(member) if each not in family]
    return family


def _inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    found: list[Optimizer] = []
    for value in vars(optimizer).values():
        items = value if isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, Optimizer)]
    return found


def without_forwarders(optimizer: Any) -> Any:
    """Return the optimizer inside those of Lightning, Fabric and Accelerate, which add nothing."""
    forwarders = {"_FabricOptimizer", "LightningOptimizer", "AcceleratedOptimizer"}
    while forwarders & {cls.__name__ for cls in type(optimizer).__mro__}:
        optimizer = optimizer.optimizer
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """List an optimizer's parameters, in the order in which its state_dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
