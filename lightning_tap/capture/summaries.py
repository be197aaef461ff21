"""Finishing the `stats` and `moments` of many tensors at once, which takes far fewer ops."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.capture.logs import LogQueue
from lightning_tap.capture.pieces import Partial
from lightning_tap.sink import RecordSink, StreamSink

_MOST_ELEMENTS, _MOST_RECORDS = 1 << 20, 1024  # These bound the memory of what is waiting.


class Destination(NamedTuple):
    """Where a row of statistics goes."""

    stream: StreamSink
    is_logged: bool
    on_error: Callable[[Exception], None]


class _Waiting(NamedTuple):
    values: Tensor
    destination: Destination
    numbers: tuple[int, int, int]
    """The record's call, repeat and order."""


_Batches = dict[tuple[Callable[[Tensor, int], Tensor], int, object], list[_Waiting]]


class SummaryQueue:
    """Holds partial summaries until the step ends. Their records keep their place in its order."""

    def __init__(self, sink: RecordSink, logs: LogQueue) -> None:
        self._sink, self._logs = sink, logs
        self._lock = threading.RLock()  # Each GPU's backward pass has a thread of its own.
        self._in_step = False
        self._batches: _Batches = {}
        self._elements = self._records = 0

    def begin_step(self) -> None:
        """Start to hold summaries back."""
        self._in_step = True

    def add(self, partial: Partial, destination: Destination, call: int, repeat: int) -> None:
        """Record a summary, now or later in the step."""
        values = partial.values
        waiting = _Waiting(values, destination, (call, repeat, self._sink.reserve_order()))
        key = (partial.finish, partial.numel, (values.shape, values.dtype, values.device))
        if not (self._in_step and _is_on_default_stream(values)):
            return self._finish({key: [waiting]})
        with self._lock:
            self._batches.setdefault(key, []).append(waiting)
            self._elements += values.numel()
            self._records += 1
            is_full = self._elements >= _MOST_ELEMENTS or self._records >= _MOST_RECORDS
        if is_full:
            self._finish(self._take())
        return None

    def end_step(self, is_partial: bool = False) -> None:
        """Record all that is waiting. Until the next step, summaries are recorded at once.

        A step that an exception has ended may lack records, so a second error is not reported.
        """
        self._in_step = False
        if self._batches:
            with torch_api.disable_dispatch_modes():
                self._finish(self._take(), ignores_errors=is_partial)

    def _take(self) -> _Batches:
        with self._lock:
            batches, self._batches, self._elements, self._records = self._batches, {}, 0, 0
        return batches

    def _finish(self, batches: _Batches, ignores_errors: bool = False) -> None:
        for (finish, numel, _), batch in batches.items():
            if not self._sink.is_open:
                return
            values, destinations, numbers = zip(*batch, strict=True)
            try:
                rows = finish(torch.stack(values), numel)
                self._sink.append_rows([each.stream for each in destinations], rows, numbers)
                if any(each.is_logged for each in destinations):
                    streams = [each.stream if each.is_logged else None for each in destinations]
                    self._logs.add_rows(streams, rows, numbers)
            except Exception as error:
                if not ignores_errors:
                    for destination in destinations:
                        destination.on_error(error)


def _is_on_default_stream(tensor: Tensor) -> bool:
    """A tensor from another CUDA stream might not be ready when the batch is finished."""
    return not tensor.is_cuda or not torch_api.current_raw_stream(tensor.device.index)
