"""The rule key `log`: handing reduced values to loggers once they have reached the host."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_tap.format.names import StreamName
from lightning_tap.tensors import nesting
from lightning_tap.write.sink import Download, RecordSink, StreamSink

LogFunction = Callable[[dict[str, float], int], object]
"""Takes numbers by name and their `global_step`, as a Lightning logger's `log_metrics` does."""

MOST_NUMBERS = 64
"""Each number becomes a curve, so a larger tensor is not logged."""


class _LoggedStep(NamedTuple):
    global_step: int
    downloads: list[tuple[list[str | None], Download]]


class LogQueue:
    """Keeps each step's numbers until all have arrived, so that no device is ever waited for."""

    def __init__(self, sink: RecordSink, prefix: str, function: LogFunction | None) -> None:
        self._sink, self._prefix, self._function = sink, prefix, function
        self._global_step = 0
        self._current: _LoggedStep | None = None
        self._steps: deque[_LoggedStep] = deque()
        self._names: dict[tuple[StreamSink, int, int], list[str]] = {}

    def begin_step(self, global_step: int) -> None:
        """Say which step the next numbers belong to."""
        self._global_step, self._current = global_step, None

    def add_rows(
        self,
        streams: Sequence[StreamSink | None],
        rows: Tensor,
        numbers: Sequence[tuple[int, int, int]],
    ) -> None:
        """Log rows of `stats` or `moments`, except those that have no stream."""
        names: list[str | None] = []
        for stream, (call, repeat, _) in zip(streams, numbers, strict=True):
            names += self._field_names(stream, call, repeat) if stream else [None] * rows.shape[1]
        self._add(names, rows)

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
            key = f"{self._start(name, layer, call, repeat)}/{path or reduction}"
            keys = [key] if leaf.ndim == 0 else [f"{key}.{i}" for i in range(len(numbers))]
            self._add([*keys], numbers if scale is None else numbers / scale)
        return fits

    def send(self, is_last: bool = False) -> None:
        """Log the steps that have arrived, in order. After a failure, the last call skips gaps."""
        self._current = None
        while self._steps and self._function:
            results = [(names, download.result()) for names, download in self._steps[0].downloads]
            if not is_last and any(result is None for _, result in results):
                return
            metrics = {
                name: number
                for names, result in results
                if result is not None
                for name, number in zip(names, result.reshape(-1).tolist(), strict=True)
                if name
            }
            global_step = self._steps.popleft().global_step
            if metrics:
                self._function(metrics, global_step)

    def _add(self, names: list[str | None], numbers: Tensor) -> None:
        if not self._function:
            return
        download = self._sink.download(numbers)
        if not (step := self._current):
            step = self._current = _LoggedStep(self._global_step, [])
            self._steps.append(step)
        step.downloads.append((names, download))

    def _field_names(self, stream: StreamSink, call: int, repeat: int) -> list[str]:
        if (key := (stream, call, repeat)) not in self._names:
            start = self._start(stream.name, stream.name.name.rpartition("@")[0], call, repeat)
            self._names[key] = [f"{start}/{field}" for field in stream.spec.fields]
        return self._names[key]

    def _start(self, stream: StreamName, name: str, call: int, repeat: int) -> str:
        name += f"@call{call}" if call else ""
        name += f"@repeat{repeat}" if repeat else ""
        return f"{self._prefix}/{stream.stage}/{stream.kind}/{name}"
