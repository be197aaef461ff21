"""`RecordSink`: all that the code which captures values knows about where they go.

The writer implements it, with the flight recorder behind the streams that have a window, and so
does the dry run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap.config.settings import Window
from lightning_tap.format.dtypes import DTYPES, DType
from lightning_tap.format.index import Position
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import Shard
from lightning_tap.tensors.values import Prepared


@dataclass(frozen=True)
class StreamSpec:
    """How a stream's tensors are stored."""

    row_axes: int = 1
    layout: str = "batch"
    cast: str | None = None
    reduce: str | None = None
    window: Window | None = None
    fields: tuple[str, ...] = ()
    """For a record that is a vector of statistics, the name of each entry."""


class StreamSink(Protocol):
    """One stream. Its records belong to the step that began last, even if that has ended."""

    name: StreamName
    spec: StreamSpec

    @property
    def recorded_bytes(self) -> int:
        """The size of the tensors that it has taken."""

    def append(
        self,
        value: Any,
        call: int = 0,
        repeat: int = 0,
        scale: Tensor | None = None,
    ) -> bool:
        """Copy a plain, dense tensor as one record, divided by `scale`. Any thread may call this.

        For any other value, record nothing and return False: `tensors.values` turns those into
        dense tensors.
        """

    def append_dense(
        self,
        tensor: Tensor,
        call: int,
        repeat: int,
        scale: Tensor | None,
        shard: Shard | None = None,
        is_json: bool = False,
    ) -> None:
        """As `append`, for a tensor that `tensors.values` has made dense. It may be a subclass."""


class Download(Protocol):
    """A few numbers on their way from a device to the host."""

    def result(self) -> NDArray[np.float32] | None:
        """Return the numbers, or None until they arrive. A flush or a close waits for them."""


class RecordSink(Protocol):
    """Takes the records of one rank, step by step."""

    @property
    def is_open(self) -> bool:
        """False once it is closed or has failed. It then ignores records."""

    def stream(self, name: StreamName, spec: StreamSpec) -> StreamSink:
        """Return a stream, which is made on first use."""

    def expect_streams(self, count: int) -> None:
        """Say how many streams there will be, so that memory is shared out evenly."""

    def next_step(self, stage: str) -> int:
        """Return the number that the stage's next step gets."""

    def begin_step(
        self, stage: str, step: int, position: Position, in_window: bool = False
    ) -> None:
        """Begin a step. `in_window` says that its stage has a flight recorder."""

    def end_step(self, partial: bool = False) -> None:
        """End the step, if one is under way. `partial` says that an exception ended it."""

    def append_many(
        self, streams: Sequence[StreamSink], values: Sequence[Any], repeat: int = 0
    ) -> list[int]:
        """Append a value to each stream, with few kernels.

        Return the indices of the values that are not dense tensors, which are not recorded.
        """

    def reserve_order(self) -> int:
        """Reserve the step's next order number, for a record that `append_rows` adds later."""

    def append_rows(
        self, streams: Sequence[StreamSink], rows: Tensor, numbers: Sequence[tuple[int, int, int]]
    ) -> None:
        """Append a row to each stream, with its call, its repeat and its reserved order."""

    def download(self, numbers: Tensor) -> Download:
        """Start to copy a small tensor to the host as float32, without waiting for its device."""

    def watch(self, number: Tensor, is_loss: bool) -> None:
        """Show the flight recorder a loss, or a number that is finite if the gradients are."""

    def note(self, key: str, value: object) -> None:
        """Keep a fact about this attempt, which must be strict JSON."""

    def note_loss_scale(self) -> None:
        """Note that a loss scaler is in use, so that overflowing gradients are normal."""

    def trigger(self, reason: str) -> bool:
        """Have the flight recorder dump the steps around the latest; False if it has none."""

    def fail(self, error: BaseException) -> None:
        """Stop recording, because a device failed or ran out of memory.

        The finished steps are committed, and the step under way is not. Then this raises or warns,
        as `on_error` says.
        """


@cache
def stored_dtype(dtype: torch.dtype, is_scaled: bool, cast: str | None) -> DType:
    """Return the dtype that a tensor has after its one copy."""
    if cast and dtype.is_floating_point:
        return DTYPES[cast]
    if is_scaled:
        dtype = torch.promote_types(dtype, torch.float32)
    return DTYPES[str(dtype).removeprefix("torch.")]


def record_prepared(
    sink: RecordSink,
    stream: StreamSink,
    value: Prepared,
    call: int = 0,
    repeat: int = 0,
    scale: Tensor | None = None,
) -> None:
    """Record a prepared value. `scale` divides the floating-point tensors in it."""
    for suffix, companion, row_axes in value.companions:
        name = replace(stream.name, name=stream.name.name + suffix)
        cast = None if companion.is_exact else stream.spec.cast
        other = sink.stream(name, replace(stream.spec, row_axes=row_axes, cast=cast))
        record_prepared(sink, other, companion, call, repeat, scale)
    tensor = value.tensor
    if not (tensor.is_floating_point() or tensor.is_complex()):
        scale = None
    stream.append_dense(tensor, call, repeat, scale, value.shard, value.is_json)
