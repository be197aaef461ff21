"""The private tables and the call stack of optimizers."""

import inspect
from types import FrameType

_HOOK_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_BETWEEN_STEP_AND_HOOK = ("lightning_tap.", "torch._dynamo.", "torch._compile")


def takes_hooks(optimizer: object) -> bool:
    """Say whether an optimizer has the tables that `Optimizer.__init__` makes for step hooks."""
    return all(name in vars(optimizer) for name in _HOOK_TABLES)


def step_frame() -> FrameType | None:
    """In a step hook, return the frame that runs the hooks. It lasts as long as the step does."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_BETWEEN_STEP_AND_HOOK):
        frame = frame.f_back
    return frame


def is_running(frame: FrameType | None) -> bool:
    """Say whether a frame is on this thread's call stack."""
    other = inspect.currentframe()
    while other and other is not frame:
        other = other.f_back
    return other is not None
