"""Training that does not go through the `step` of an optimizer that the session was given."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_tap._compat import torch_api
from lightning_tap._compat.autograd import in_backward
from lightning_tap._compat.modules import remove_global_step_hook
from lightning_tap._compat.patching import never_compiled, patch_backward
from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.optimizers import family_of, parameters_of
from lightning_tap.capture.scaling import LossScale
from lightning_tap.capture.trigger_values import local_values
from lightning_tap.write.sink import Download, RecordSink

_PROBED_PARAMETERS, _PROBED_ELEMENTS = 7, 32


class UnsteppedGradients:
    """Finds the gradients of parameters that no given optimizer will see.

    Those are the ones that another optimizer uses up within backward, and those of a step that
    has no update, such as a test step that runs backward.
    """

    def __init__(
        self,
        scale: LossScale,
        wanted: Callable[[], Collection[Tensor]],
        record: Callable[[Sequence[Tensor], Tensor | None], None],
    ) -> None:
        self.expects_update = True
        """Whether the gradients of this step's backward passes are left for an optimizer."""
        self.has_recorded = False
        """Whether a backward pass of this step has had its gradients recorded."""
        self._scale, self._wanted, self._record = scale, wanted, record
        self._given: set[int] = set()

    def attach(self, undo: UndoStack, optimizers: Iterable[Optimizer]) -> None:
        """Watch all backward passes, and the steps of all optimizers but these."""
        self._given = {id(member) for optimizer in optimizers for member in family_of(optimizer)}
        undo.push(partial(remove_global_step_hook, self._on_any_step))
        register_optimizer_step_pre_hook(self._on_any_step)
        patch_backward(undo, self._around_backward)

    @never_compiled
    def _on_any_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and in_backward() and id(optimizer) not in self._given:
            self._record(parameters_of(optimizer), self._scale.latest)

    def _around_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if in_backward():  # a checkpoint's pass, which is part of the one around it
            return run(*args, **kwargs)
        self._scale.latest = None
        if self.expects_update:
            return run(*args, **kwargs)
        before = {p: (p.grad, _version_of(p.grad)) for p in self._wanted()}
        result = run(*args, **kwargs)
        reached = [
            parameter
            for parameter, (gradient, version) in before.items()
            if parameter.grad is not gradient or _version_of(gradient) != version
        ]
        if reached:
            self.has_recorded = True
            self._record(reached, self._scale.latest)
        return result


def _version_of(tensor: Tensor | None) -> int:
    return -1 if tensor is None else int(torch_api.version(tensor))


class WeightProbe:
    """Notices weights that change while no optimizer steps, without waiting for their device.

    A change through `.data` leaves no trace but the values, so a few of those are compared. That
    happens only once a run of steps without an update is longer than any before it.
    """

    def __init__(self, sink: RecordSink, optimizers: Sequence[Optimizer]) -> None:
        self._sink, self._optimizers = sink, optimizers
        self._idle_steps = self._usual_idle_steps = 0
        self._has_seen_update = False
        self._samples: deque[list[Download]] = deque()

    @property
    def steps_since_update(self) -> int:
        """How many training steps have ended after the one with the latest update."""
        return self._idle_steps - int(self._has_seen_update)

    def note_update(self) -> None:
        """Note that an optimizer steps."""
        self._usual_idle_steps = max(self._usual_idle_steps, self._idle_steps, 1)
        self._idle_steps, self._has_seen_update = 0, True
        self._samples.clear()

    def begin_step(self) -> None:
        """Take the first sample, before the first training step's forward pass."""
        if not (self._samples or self._has_seen_update):
            self._sample()

    def end_step(self) -> None:
        """Count a training step."""
        self._idle_steps += 1
        if self._idle_steps > self._usual_idle_steps:
            self._sample()

    def has_changed(self) -> bool:
        """Say whether most of the probed parameters differ between two samples that have arrived.

        Some change without any update, as an embedding with `max_norm` does.
        """
        while len(self._samples) > 1:
            first, later = ([each.result() for each in self._samples[i]] for i in (0, 1))
            pairs = [(a, b) for a, b in zip(first, later, strict=False) if a is not None]
            if any(b is None for _, b in pairs):
                return False
            del self._samples[1]
            if 2 * sum(b is not None and a.tobytes() != b.tobytes() for a, b in pairs) > len(pairs):
                return True
        return False

    def _sample(self) -> None:
        parameters = [
            parameter
            for optimizer in self._optimizers
            for parameter in parameters_of(optimizer)
            if parameter.requires_grad
            and not (nn.parameter.is_lazy(parameter) or parameter.is_meta)
        ]
        smallest = sorted(parameters, key=Tensor.numel)[:_PROBED_PARAMETERS]
        with torch_api.disable_dispatch_modes():
            pieces = [local_values(p).reshape(-1)[:_PROBED_ELEMENTS].float() for p in smallest]
        sample = [self._sink.download(piece) for piece in pieces if piece.numel()]
        if self._samples and len(self._samples[0]) != len(sample):  # as when lazy ones are made
            self._samples.clear()
        self._samples.append(sample)
