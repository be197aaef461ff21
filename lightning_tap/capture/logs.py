"""The rule key `log`: handing reduced values to loggers once they have reached the host."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_tap.capture.reduce.summaries import finish_summaries
from lightning_tap.format.names import StreamName
from lightning_tap.tensors import nesting
from lightning_tap.write.sink import Download, RecordSink, StreamSink

LogFunction = Callable[[dict[str, float], int], object]
"""Takes numbers by name and their step, as a Lightning logger's `log_metrics` does."""

MOST_NUMBERS = 64
"""Each number becomes a curve, so a larger tensor is not logged."""

_HISTOGRAM_BIN = "below_"
_REFUSED_BY_MLFLOW = re.compile(r"[^\w.\- ]|^\.+$")


def for_wandb(function: LogFunction, prefix: str) -> LogFunction:
    """Make `wandb.log` lose no points. Any other function is returned as it is.

    W&B drops a point whose step is below its own counter, which each of the user's calls advances.
    Without a step, our calls would advance it instead, and a user who does give steps would lose
    theirs. So the numbers join the current row, and are plotted against a step of their own.
    """
    run: Any = getattr(function, "__self__", None)
    if type(run).__module__.partition(".")[0] != "wandb":
        return function
    axis, last_row, last_step = f"{prefix}/step", -1, -1
    run.define_metric(f"{prefix}/*", step_metric=axis)

    def log(numbers: dict[str, float], step: int) -> None:
        nonlocal last_row, last_step
        last_row, last_step = max(step, run.step, last_row + (step != last_step)), step
        run.log({**numbers, axis: step}, step=last_row)

    return log


class _Numbers(NamedTuple):
    """Numbers on their way to the host. `summary` names the reduction that is to finish them."""

    names: list[str | None]
    download: Download
    summary: str | None

    def by_name(self) -> dict[str, float]:
        if (values := self.download.result()) is None:
            return {}
        if self.summary:
            values = finish_summaries(self.summary, values.astype(float)[None])
        pairs = zip(self.names, values.reshape(-1).tolist(), strict=True)
        return {name: value for name, value in pairs if name}


class _LoggedStep(NamedTuple):
    step: int
    numbers: list[_Numbers]


class LogQueue:
    """Keeps each step's numbers until all have arrived, so that no device is ever waited for."""

    def __init__(self, sink: RecordSink, prefix: str, function: LogFunction | None) -> None:
        self._sink, self._prefix, self._function = sink, prefix, function
        self._step = 0
        self._current: _LoggedStep | None = None
        self._steps: deque[_LoggedStep] = deque()
        self._names: dict[tuple[StreamSink, int, int], list[str | None]] = {}

    def begin_step(self, step: int) -> None:
        """Say which step the next numbers belong to."""
        self._step, self._current = step, None

    def add_summary(self, stream: StreamSink, started: Tensor, call: int, repeat: int) -> None:
        """Log `stats` or `moments`, given what `start_summary` has returned."""
        self._add(self._field_names(stream, call, repeat), started, stream.spec.reduce)

    def add_value(
        self, name: StreamName, value: Any, call: int, repeat: int, scale: Tensor | None
    ) -> bool:
        """Log the result of any other reduction. Return False if it has too many numbers."""
        layer, _, reduction = name.name.rpartition("@")
        fits = True
        for path, leaf in nesting.leaves(value):
            if isinstance(leaf, int | float):
                leaf = torch.tensor(float(leaf), device="cpu")
            if not isinstance(leaf, Tensor) or not 0 < leaf.numel() <= MOST_NUMBERS:
                fits = False
                continue
            numbers = (leaf.abs() if leaf.is_complex() else leaf).detach().reshape(-1).float()
            key = self._name(name, layer, call, repeat, path or reduction)
            keys = [key] if leaf.ndim == 0 else [f"{key}.{i}" for i in range(len(numbers))]
            self._add([*keys], numbers if scale is None else numbers / scale)
        return fits

    def send(self, is_last: bool = False) -> None:
        """Log the steps that have arrived, in order. After a failure, the last call skips gaps."""
        self._current = None
        while self._steps and self._function:
            numbers = self._steps[0].numbers
            if not is_last and any(each.download.result() is None for each in numbers):
                return
            metrics = {name: value for each in numbers for name, value in each.by_name().items()}
            step = self._steps.popleft().step
            if metrics:
                self._function(metrics, step)

    def _add(self, names: list[str | None], numbers: Tensor, summary: str | None = None) -> None:
        if not self._function:
            return
        download = self._sink.download(numbers)
        if not (step := self._current):
            step = self._current = _LoggedStep(self._step, [])
            self._steps.append(step)
        step.numbers.append(_Numbers(names, download, summary))

    def _field_names(self, stream: StreamSink, call: int, repeat: int) -> list[str | None]:
        """Name the curves of a summary. The bins of its histogram are no curves, and have None."""
        if (key := (stream, call, repeat)) not in self._names:
            layer = stream.name.name.rpartition("@")[0]
            self._names[key] = [
                None
                if field.startswith(_HISTOGRAM_BIN)
                else self._name(stream.name, layer, call, repeat, field)
                for field in stream.spec.fields
            ]
        return self._names[key]

    def _name(self, stream: StreamName, layer: str, call: int, repeat: int, field: str) -> str:
        """Name a curve, in characters that every logger takes."""
        words = [self._prefix, stream.stage, stream.kind, layer]
        words += [f"call{call}"] * bool(call) + [f"repeat{repeat}"] * bool(repeat) + [field]
        pieces = filter(None, re.split("[@/]", "/".join(words)))
        return "/".join(_REFUSED_BY_MLFLOW.sub("_", piece) for piece in pieces)
