"""Watching the optimizers, for the schedule and for the kinds that depend on updates."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_tap._compat.autograd import in_backward
from lightning_tap._compat.optimizers import is_running, step_frame, takes_hooks
from lightning_tap._compat.patching import never_compiled, patch_method
from lightning_tap._compat.signals import signals_held
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.kind import Kind
from lightning_tap.capture.logs import LogFunction
from lightning_tap.errors import warn


@dataclass(frozen=True)
class Optimization:
    """The optimizers, schedulers and loss scaler that train the model."""

    optimizers: Sequence[Optimizer] = ()
    schedulers: Sequence[Any] = ()
    scaler: GradScaler | None = None

    def unwrapped(self) -> list[Optimizer]:
        """Return the optimizers without the wrappers that only pass calls on."""
        return list(map(_without_forwarders, self.optimizers))

    @property
    def scaler_class(self) -> type[GradScaler]:
        """The class to watch. A loop may use a scaler that it has not told of."""
        return type(self.scaler) if self.scaler else GradScaler


@dataclass(frozen=True)
class Loop:
    """What a session knows of the loop that calls it."""

    stages: tuple[str, ...]
    optimization: Callable[[], Optimization]
    """Asked at each step, since optimizers can be replaced in the middle of a fit."""
    update_count: Callable[[], int] | None = None
    """The loop's own count of finished updates, if it keeps one."""
    announces_updates: bool = False
    """Whether it calls `OptimizerWatcher.announce` before it clips the gradients."""
    log: LogFunction | None = None
    """Hands numbers to its loggers."""
    logging_step: Callable[[str], int] | None = None
    """The step under which it logs the loss of a stage's batch, if that isn't `global_step`."""
    describe: Callable[[], dict[str, Any]] = dict
    """Gives the trainer's settings that affect training, which a snapshot notes."""
    precision: Callable[[], AbstractContextManager[object]] = nullcontext
    """Gives the autocast that a trainer puts around its steps, for the probe."""


class OptimizerWatcher:
    """Tells its listeners of each update once, however many wrappers an optimizer's step has.

    No hook runs when a step raises. So each step that has begun is noted with its frame, and one
    whose frame has left the call stack has failed.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.given = loop.optimization()
        self.optimizers: list[Optimizer] = []
        """The given ones, without the wrappers that only pass calls on."""
        self._listeners: list[Kind] = []
        self._wrappers: dict[int, list[Optimizer]] = {}
        """By the id of each optimizer, given or inside a given one: itself and those around it."""
        self._running: list[tuple[Optimizer, FrameType | None]] = []
        self._has_updated = False
        self._hooks = UndoStack()

    def listen(self, kind: Kind) -> None:
        """Add a listener, before `attach`. Without any, no optimizer is hooked."""
        self._listeners.append(kind)

    def attach(self, undo: UndoStack, sees_skipped_steps: bool) -> None:
        """Hook the optimizers. To see the steps that a loss scaler skips, patch its class too."""
        undo.push(self._running.clear)
        undo.push(self._hooks.close)
        self.follow()
        if sees_skipped_steps and self._listeners:
            patch_method(undo, self.given.scaler_class, "step", self._around_scaler_step)

    def watch_steps_in_backward(
        self, undo: UndoStack, on_step: Callable[[Optimizer], None]
    ) -> None:
        """Call `on_step` before an optimizer that is not given steps within a backward pass."""

        @never_compiled
        def hook(optimizer: Optimizer, *_: object) -> None:
            is_eager = not torch.compiler.is_compiling()
            if is_eager and in_backward() and id(optimizer) not in self._wrappers:
                on_step(optimizer)

        undo.push(register_optimizer_step_pre_hook(hook).remove)

    def follow(self) -> bool:
        """Ask the loop for its optimizers, and move the hooks to them. Say if they are others."""
        self.given = self.loop.optimization()
        optimizers = self.given.unwrapped()
        if optimizers == self.optimizers:
            return False
        with signals_held():
            self._hooks.close()
            self.optimizers, self._wrappers = optimizers, {}
            for member in dict.fromkeys(m for each in optimizers for m in family_of(each)):
                for inner in family_of(member):
                    self._wrappers.setdefault(id(inner), []).append(member)
                if self._listeners:
                    self._hook(member)
        return True

    def _hook(self, optimizer: Optimizer) -> None:
        if takes_hooks(optimizer):
            self._hooks.push(optimizer.register_step_pre_hook(self._before_step).remove)
            self._hooks.push(optimizer.register_step_post_hook(self._after_step).remove)
        elif not _inner_optimizers(optimizer):  # else the inner one shows the final gradients
            # A scheduler puts a `step` of its own on the instance, which skips the class's.
            if "step" in vars(optimizer):
                patch_method(self._hooks, optimizer, "step", partial(self._around_own, optimizer))
            else:
                patch_method(self._hooks, type(optimizer), "step", self._around_step)

    def announce(self, optimizer: Optimizer) -> None:
        """Take the loop's word that an optimizer's gradients are ready, and not yet clipped."""
        self.follow()
        self._drop_failed_steps()
        self._before_update(optimizer, self.given.scaler)

    def begin_step(self) -> None:
        """Catch up with what happened since the last step."""
        self._drop_failed_steps()
        self.follow()
        self._has_updated = False

    def finish_step(self) -> None:
        """Catch up with what happened in this step."""
        self._drop_failed_steps()
        if self.follow() and self._listeners and not self._has_updated:
            warn(
                "An optimizer was replaced in the middle of a step. If the new optimizer has made "
                "an update already, that one is not recorded or counted: replace it between steps"
            )

    def _drop_failed_steps(self) -> None:
        while self._running and not is_running(self._running[-1][1]):
            optimizer, _ = self._running.pop()
            if self._is_outermost(optimizer):
                for kind in self._listeners:
                    kind.cancel_update(optimizer)

    def _is_outermost(self, optimizer: Optimizer) -> bool:
        """False under a scaler or a wrapper, and in a subclass's call of `super().step()`."""
        around = self._wrappers.get(id(optimizer), ())
        return not any(each in around for each, _ in self._running)

    def _enter(self, optimizer: Optimizer, frame: FrameType | None) -> bool:
        """Note a step that begins. Say whether the listeners have yet to see its gradients."""
        self._drop_failed_steps()
        is_outermost = self._is_outermost(optimizer)
        self._running.append((optimizer, frame))
        return is_outermost and not self.loop.announces_updates

    @torch.compiler.disable
    def _before_update(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> None:
        self._has_updated = True
        for kind in self._listeners:
            kind.before_update(optimizer, scaler)

    @torch.compiler.disable
    def _before_step(
        self,
        optimizer: Optimizer,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType | None = None,
    ) -> Any:
        if not self._enter(optimizer, frame or step_frame()):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._before_update(optimizer)

        def closure_then_update() -> Any:
            loss = closure()
            self._before_update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_update}

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._drop_failed_steps()
        if self._running and self._running[-1][0] is optimizer:
            self._running.pop()
        if self._is_outermost(optimizer):
            for kind in self._listeners:
                kind.after_update(optimizer, optimizer in self.optimizers)

    @torch.compiler.disable
    def _around_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Do as the two hooks do, for an optimizer that takes none."""
        if id(optimizer := args[0]) not in self._wrappers:
            return step(*args, **kwargs)
        changed = self._before_step(optimizer, args, kwargs, inspect.currentframe())
        args, kwargs = changed or (args, kwargs)
        result = step(*args, **kwargs)
        self._after_step(optimizer)
        return result

    def _around_own(
        self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        return self._around_step(lambda _, *a, **k: step(*a, **k), optimizer, *args, **kwargs)

    @torch.compiler.disable
    def _around_scaler_step(
        self,
        step: Callable[..., Any],
        scaler: GradScaler,
        optimizer: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not (scaler.is_enabled() and id(optimizer) in self._wrappers):
            return step(scaler, optimizer, *args, **kwargs)
        if self._enter(optimizer, inspect.currentframe()):
            self._before_update(optimizer, scaler)
        result = step(scaler, optimizer, *args, **kwargs)
        self._after_step(optimizer)
        return result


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


def _without_forwarders(optimizer: Any) -> Any:
    """Return the optimizer inside those of Lightning, Fabric and Accelerate, which add nothing."""
    forwarders = {"_FabricOptimizer", "LightningOptimizer", "AcceleratedOptimizer"}
    while forwarders & {cls.__name__ for cls in type(optimizer).__mro__}:
        optimizer = optimizer.optimizer
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """List an optimizer's parameters, in the order in which its state_dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
