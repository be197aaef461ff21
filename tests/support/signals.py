"""Sending a signal at each call that the package makes, one call after the other."""

import gc
import inspect
import itertools
import signal
import sys
import threading
from contextlib import contextmanager

import torch
from torch.nn.utils import clip_grad

from lightning_tap import DataSaver
from tests.support.storage import eventually

ADAPTERS = tuple(
    f"lightning_tap.{name}"
    for name in ("capture", "taps", "huggingface", "_compat.patching", "_compat.undo")
)
"""The modules above the writer, whose own calls tests/write sweeps."""


@contextmanager
def signal_at_call(number, signal_number=signal.SIGINT, callers=ADAPTERS):
    """Send a signal at the given call from those modules. The list says if it came to that."""
    calls, sent = itertools.count(), []

    def trace(frame, event, argument):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # it may be being finalized, which drops any exception
        if frame.f_back.f_globals.get("__name__", "").startswith(callers) and next(calls) == number:
            sent.append(f"{frame.f_back.f_code.co_qualname} -> {frame.f_code.co_qualname}")
            signal.raise_signal(signal_number)

    gc.disable()  # its callbacks would count as calls, and so make the sweep skip others
    sys.settrace(trace)
    try:
        yield sent
    finally:
        sys.settrace(None)
        gc.enable()


def patched_functions():
    scaler = torch.amp.GradScaler
    clipping = clip_grad._group_tensors_by_device_and_dtype
    return torch.autograd._engine_run_backward, clipping, scaler.scale, scaler.step


UNPATCHED = patched_functions()


def assert_nothing_is_left(path, model, optimizers, where):
    for module in model.modules():
        assert not (module._forward_hooks or module._forward_pre_hooks), where
    for optimizer in optimizers:
        assert not optimizer._optimizer_step_pre_hooks, where
        assert not optimizer._optimizer_step_post_hooks, where
    assert patched_functions() == UNPATCHED, where
    eventually(lambda: not [t for t in threading.enumerate() if t.name.startswith("tap-")], 5)
    DataSaver(path, mode="overwrite").close()  # which needs the lock
