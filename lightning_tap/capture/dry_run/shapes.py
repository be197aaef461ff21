"""A `RecordSink` that notes shapes and sizes, and stores nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_tap.format.index import Position
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import Shard
from lightning_tap.tensors.values import is_dense
from lightning_tap.write.sink import StreamSink, StreamSpec, stored_dtype


class RecordShape(NamedTuple):
    """A record. Tagged JSON has no dtype."""

    shape: tuple[int, ...]
    dtype: str | None
    size: int


@dataclass(eq=False)
class _Stream:
    name: StreamName
    spec: StreamSpec
    records: list[RecordShape] = field(default_factory=list)
    recorded_bytes: int = 0

    def append(
        self, value: Any, call: int = 0, repeat: int = 0, scale: Tensor | None = None
    ) -> bool:
        if not is_dense(value):
            return False
        self.append_dense(value, call, repeat, scale)
        return True

    def append_dense(
        self,
        tensor: Tensor,
        call: int,
        repeat: int,
        scale: Tensor | None,
        shard: Shard | None = None,
        is_json: bool = False,
    ) -> None:
        dtype = stored_dtype(tensor.dtype, scale is not None, self.spec.cast)
        size = tensor.numel() * dtype.itemsize
        self.records.append(RecordShape(tuple(tensor.shape), None if is_json else dtype.name, size))


@dataclass
class _Download:
    numbers: Tensor

    def result(self) -> NDArray[np.float32]:
        return self.numbers.detach().float().cpu().numpy()


class ShapeRecorder:
    """Keeps the shapes of the records in each stage's latest step."""

    is_open = True

    def __init__(self) -> None:
        self._streams: dict[StreamName, _Stream] = {}
        self._next_steps: dict[str, int] = {}

    @property
    def records(self) -> dict[StreamName, list[RecordShape]]:
        """The records of the streams that have any."""
        return {name: stream.records for name, stream in self._streams.items() if stream.records}

    def stream(self, name: StreamName, spec: StreamSpec) -> StreamSink:
        return self._streams.setdefault(name, _Stream(name, spec))

    def next_step(self, stage: str) -> int:
        return self._next_steps.get(stage, 0)

    def begin_step(
        self, stage: str, step: int, position: Position, in_window: bool = False
    ) -> None:
        self._next_steps[stage] = step + 1
        for name, stream in self._streams.items():
            if name.stage == stage:
                stream.records = []

    def append_many(
        self, streams: Sequence[StreamSink], values: Sequence[Any], repeat: int = 0
    ) -> list[int]:
        pairs = enumerate(zip(streams, values, strict=True))
        return [index for index, (stream, value) in pairs if not stream.append(value, 0, repeat)]

    def reserve_order(self) -> int:
        return 0

    def append_rows(
        self, streams: Sequence[StreamSink], rows: Tensor, numbers: Sequence[tuple[int, int, int]]
    ) -> None:
        self.append_many(streams, rows.unbind())

    def download(self, numbers: Tensor) -> _Download:
        return _Download(numbers)

    def trigger(self, reason: str) -> bool:
        return False

    def fail(self, error: BaseException) -> None:
        raise error

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    expect_streams = end_step = watch = note = note_loss_scale = _ignore
