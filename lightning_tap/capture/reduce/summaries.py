"""Finishing the `stats` and `moments` of many tensors at once, which takes far fewer ops."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.capture.logs import LogQueue
from lightning_tap.capture.reduce.moments import moments_of_copies
from lightning_tap.capture.reduce.pieces import PartialSummary
from lightning_tap.capture.reduce.stats import stats_of_copies
from lightning_tap.tensors.values import is_dense
from lightning_tap.write.sink import RecordSink, StreamSink

_MOST_ELEMENTS, _MOST_RECORDS = 1 << 20, 1024  # These bound the memory of what is waiting.
_OF_COPIES = {"stats": stats_of_copies, "moments": moments_of_copies}

_Key = tuple[Callable[[Tensor, int], Tensor], int, torch.Size, torch.dtype, torch.device]
"""What the partial summaries of one batch have in common."""
_Waiting = tuple[Tensor, "SummaryStream", tuple[int, int, int]]
"""A partial summary's values, its stream, and its record's call, repeat and order."""


class SummaryStream:
    """A stream of `stats` or `moments`, whose records go through a queue."""

    __slots__ = ("_finish", "_queue", "is_logged", "on_error", "stream")

    def __init__(
        self,
        queue: "SummaryQueue",
        stream: StreamSink,
        is_logged: bool,
        on_error: Callable[[Exception], None],
    ) -> None:
        self.stream, self.is_logged, self.on_error = stream, is_logged, on_error
        self._queue, self._finish = queue, _OF_COPIES[str(stream.spec.reduce)]

    def append(self, value: Any, call: int, repeat: int, scale: Tensor | None) -> bool:
        """Take a small tensor like others that are waiting. For any other value, return False."""
        if scale is not None or not is_dense(value) or torch_api.dispatch_mode_count():
            return False
        key = (self._finish, value.numel(), value.shape, value.dtype, value.device)
        if key not in self._queue.batches:
            return False
        self._queue.add(key, value.detach().clone(), self, call, repeat)
        return True

    def append_partial(self, partial: PartialSummary, call: int, repeat: int) -> None:
        """Take a summary that has been started."""
        values = partial.values
        key = (partial.finish, partial.numel, values.shape, values.dtype, values.device)
        self._queue.add(key, values, self, call, repeat)


class SummaryQueue:
    """Holds partial summaries until the step ends. Their records keep their place in its order."""

    def __init__(self, sink: RecordSink, logs: LogQueue) -> None:
        self.batches: dict[_Key, list[_Waiting]] = {}
        self._sink, self._logs = sink, logs
        self._lock = threading.RLock()  # Each GPU's backward pass has a thread of its own.
        self._in_step = False
        self._elements = self._records = 0

    def begin_step(self) -> None:
        """Start to hold summaries back."""
        self._in_step = True

    def add(self, key: _Key, values: Tensor, stream: SummaryStream, call: int, repeat: int) -> None:
        """Record a summary, now or later in the step."""
        waiting = values, stream, (call, repeat, self._sink.reserve_order())
        # A tensor from another CUDA stream than the default might not be ready for the batch.
        if not self._in_step or (values.is_cuda and torch_api.current_raw_stream(key[4].index)):
            return self._finish({key: [waiting]})
        with self._lock:
            self.batches.setdefault(key, []).append(waiting)
            self._elements += values.numel()
            self._records += 1
        if self._elements >= _MOST_ELEMENTS or self._records >= _MOST_RECORDS:
            self._finish(self._take())
        return None

    def end_step(self, is_partial: bool = False) -> None:
        """Record all that is waiting. Until the next step, summaries are recorded at once.

        A step that an exception has ended may lack records, so a second error is not reported.
        """
        self._in_step = False
        if self.batches:
            with torch_api.disable_dispatch_modes():
                self._finish(self._take(), ignores_errors=is_partial)

    def _take(self) -> dict[_Key, list[_Waiting]]:
        with self._lock:
            batches, self.batches, self._elements, self._records = self.batches, {}, 0, 0
        return batches

    def _finish(self, batches: dict[_Key, list[_Waiting]], ignores_errors: bool = False) -> None:
        for (finish, numel, *_), batch in batches.items():
            if not self._sink.is_open:
                return
            values, targets, numbers = zip(*batch, strict=True)
            try:
                rows = finish(torch.stack(values), numel)
                self._sink.append_rows([target.stream for target in targets], rows, numbers)
                if any(target.is_logged for target in targets):
                    logged = [target.stream if target.is_logged else None for target in targets]
                    self._logs.add_rows(logged, rows, numbers)
            except Exception as error:
                if not ignores_errors:
                    for target in targets:
                        target.on_error(error)
