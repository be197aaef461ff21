"""`Kind`: what a session tells the objects that record for it."""

from typing import Any, NamedTuple

from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat.undo import UndoStack
from lightning_tap.capture.rules import ActiveRules
from lightning_tap.format.index import Position


class Step(NamedTuple):
    """A step that begins."""

    stage: str
    number: int
    position: Position
    due_count: int
    """What schedules count: the number of its update in training, and of its pass elsewhere."""
    rules: ActiveRules


class Kind:
    """Records one kind of value, or watches something for those that do.

    The methods are listed in the order of a step. Each does nothing until it is overridden. Those
    about updates are called only after `OptimizerWatcher.listen`.
    """

    def attach(self, undo: UndoStack) -> None:
        """Install hooks, and push what removes them."""

    def begin_step(self, step: Step) -> None:
        """Forget the last step. What is recorded between two steps still belonged to it."""

    def before_forward(self, batch: Any) -> None:
        """Take the batch. It and the weights are now as the step will get them."""

    def on_inputs(self, inputs: Any, has_same_rows: bool) -> None:
        """Take the batch as the model gets it. A trainer may have given it other rows."""

    def on_loss(self, loss: Any) -> None:
        """Take a loss. LBFGS gives several in a step."""

    def before_update(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        """See the gradients that an optimizer is about to use. LBFGS comes here for each trial."""

    def after_update(self, optimizer: Optimizer, is_given: bool) -> None:
        """Note that an optimizer has stepped, or that a loss scaler has skipped its step.

        Unless it is one of the given optimizers, one that wraps it may still change the weights.
        """

    def cancel_update(self, optimizer: Optimizer) -> None:
        """Note that an optimizer's step has raised. It may be tried again."""

    def finish_step(self) -> None:
        """Record what had to wait for the step's end. An exception in the step skips this."""

    def end_step(self) -> None:
        """Let go of the step's tensors and hooks. A signal handler may cause a second call."""

    def report(self) -> None:
        """Warn of what the numbers show that have reached the host by now."""
