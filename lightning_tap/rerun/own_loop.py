"""Rerunning a loop of the user's, which is given as a function for one step."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from lightning_tap.errors import ConfigError
from lightning_tap.rerun.guide import Rerun
from lightning_tap.taps.recorder import Recorder


def rerun_loop(
    rerun: Rerun,
    model: nn.Module,
    settings: Mapping[str, Any],
    train_step: Callable[..., Any],
    **optimization: Any,
) -> None:
    """Train the steps. `optimization` has a `Recorder`'s optimizers, schedulers and scaler."""

    class GuidedRecorder(Recorder):
        _guide = rerun

    takes = list(inspect.signature(train_step).parameters)[1:]
    distributed = rerun.world_size > 1
    with GuidedRecorder(model, distributed=distributed, **optimization, **settings) as recorder:
        for step in rerun.steps:
            batch = rerun.originals.batch(step.number)
            numbers = {"step": step.number, **step.position._asdict()}
            rerun.go_to(step)
            with recorder.step(batch):
                result = train_step(batch, **{k: v for k, v in numbers.items() if k in takes})
                for loss in result if isinstance(result, list | tuple) else [result]:
                    if loss is not None:
                        recorder.loss(loss)
            if result is None and rerun.originals.losses(step.number):
                raise ConfigError("train_step returned None: have it return the step's loss")
            rerun.check()
