"""`plan`: a dry run on a copy of a model, with the first method that works."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_tap.capture.dry_run.preview import Preview, preview
from lightning_tap.capture.dry_run.rehearsal import DryRunSession, on_a_copy, run_forward, stages_of
from lightning_tap.config.settings import TapSettings
from lightning_tap.errors import ConfigError, TapError, TapWarning
from lightning_tap.write.window import memory_for

DryRunMethod = Callable[[Any, Any], None]
"""Runs steps on a model with a batch."""


class DryRun:
    """One call of `plan`, which runs the model's `forward`. The model's copy shares `owner`."""

    def __init__(self, settings: TapSettings, owner: object) -> None:
        self.session: DryRunSession | None = None
        self._settings, self._owner = settings, owner

    def preview(self, model: nn.Module, batch: Any, steps: int) -> Preview:
        """Do the dry run, and print what it found unless the settings say quiet."""
        if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
            raise ConfigError(f"steps={steps!r}: write how many batches you will train on")
        failures: list[str] = []
        methods = [self._with_no_batch] if batch is None else self._methods(model)
        for method in methods:
            try:
                notes = self._try(method, model, batch)
            except TapError:
                raise
            except Exception as error:
                name = "forward" if method == self._with_forward else "step"
                failures.append(f"the model's {name} raised {type(error).__name__}: {error}")
                cause = error
                continue
            assert self.session
            if batch is None:
                notes = ["give a batch to see shapes and sizes"]
            elif method == self._with_forward and self._settings.rules:
                notes.append("only forward ran, with AdamW and the sum of its outputs as the loss")
            memory = self._settings.host_memory
            found = preview(self.session, steps, memory, memory_for, failures + notes)
            if not self._settings.quiet:
                print(found)
            return found
        raise ConfigError(
            f"{'; and '.join(failures)}. Give a batch as your DataLoader makes it"
        ) from cause

    def _methods(self, model: nn.Module) -> list[DryRunMethod]:
        return [self._with_forward]

    def _try(self, method: DryRunMethod, model: nn.Module, batch: Any) -> list[str]:
        self.session = None
        with on_a_copy(model, batch, self._owner) as copies, _warnings_caught() as caught:
            failed = True
            try:
                method(*copies)
                failed = not self._settings.rules
            finally:
                if self.session:
                    self.session.close(failed)
        notes = (str(each.message) for each in caught if issubclass(each.category, TapWarning))
        return list(dict.fromkeys(notes))

    def _start(self, model: Any) -> DryRunSession:
        if not self.session:
            self.session = DryRunSession(model, self._settings)
            self.session.attach()
        return self.session

    def _with_no_batch(self, model: Any, batch: None) -> None:
        self._start(model)

    def _with_forward(self, model: Any, batch: Any) -> None:
        self._with_no_batch(model, None)
        run_forward(self._start(model), model, batch, stages_of(self._settings.rules))


@contextmanager
def _warnings_caught() -> Iterator[list[warnings.WarningMessage]]:
    """Catch all warnings, and silence Lightning's messages about the hardware."""
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        logging.disable(disabled)
