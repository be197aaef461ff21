"""What transformers' Trainer does not tell its callbacks."""

import inspect
from typing import Any

from lightning_tap._compat import CompatibilityError

PREPARE_INPUTS = "_prepare_inputs"
"""The Trainer's method that turns the collator's batch into the model's inputs."""


def calling_trainer(trainer_class: type) -> Any:
    """Return the Trainer whose event a callback is handling. No event is given it."""
    frame = inspect.currentframe()
    while frame:
        # Reading a frame's locals has side effects before Python 3.13, so only methods' are read.
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), trainer_class):
            return owner
        frame = frame.f_back
    raise CompatibilityError.of("TapCallback", "transformers", "a Trainer that calls it")
