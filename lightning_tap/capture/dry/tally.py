"""A stand-in for the writer, which notes shapes and sizes and stores nothing."""

from typing import Any, NamedTuple

from torch import Tensor

from lightning_tap.format.index import Position
from lightning_tap.format.names import StreamName
from lightning_tap.sink import StreamSpec, stored_dtype
from lightning_tap.tensors.values import is_dense
from lightning_tap.write.opening import AttemptInfo


class Noted(NamedTuple):
    """A record. Tagged JSON has no dtype."""

    shape: tuple[int, ...]
    dtype: str | None
    size: int


class Tally:
    """Has what a session uses of a `Writer`. `records` are those of each stage's latest step."""

    path = ""
    opening = AttemptInfo("", 0)
    is_open = True
    verbose = has_failed = False

    def __init__(self) -> None:
        self.records: dict[StreamName, list[Noted]] = {}
        self.next_steps: dict[str, int] = {}

    def stream(self, name: StreamName, form: StreamSpec) -> "_Stream":
        return _Stream(name, form, self)

    def begin_step(self, stage: str, step: int, position: Position, in_window: bool) -> None:
        self.records = {name: noted for name, noted in self.records.items() if name.stage != stage}
        self.next_steps[stage] = step + 1

    def put(
        self,
        stream: "_Stream",
        tensor: Tensor,
        call: int = 0,
        repeat: int = 0,
        scale: Tensor | None = None,
        shard: object = None,
        is_json: bool = False,
    ) -> None:
        dtype = stored_dtype(tensor.dtype, scale is not None, stream.spec.cast)
        size = tensor.numel() * dtype.itemsize
        noted = Noted(tuple(tensor.shape), None if is_json else dtype.name, size)
        self.records.setdefault(stream.name, []).append(noted)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    expect_streams = note_loss_scale = trigger = end_step = close = _ignore


class _Stream(NamedTuple):
    name: StreamName
    spec: StreamSpec
    tally: Tally
    recorded_bytes: int = 0

    def append(self, value: Any, *details: Any) -> bool:
        if is_dense(value):
            self.tally.put(self, value, *details)
        return is_dense(value)

    def append_dense(self, tensor: Tensor, *details: Any) -> None:
        self.tally.put(self, tensor, *details)
