"""A sink that keeps the log of its records, and drops their bytes."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_tap.format.names import StreamName
from lightning_tap.write.segments import Download, Segment, Signature, Step
from lightning_tap.write.sink import RecordSink
from lightning_tap.write.slabs import Slabs


class RecordShape(NamedTuple):
    """A record. Tagged JSON has no dtype."""

    shape: tuple[int, ...]
    dtype: str | None
    size: int


class ShapeRecorder(RecordSink):
    """Keeps the shapes of the records in each stage's latest step."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = True
        self._logs: dict[str, tuple[Step, list[Signature]]] = {}

    @property
    def records(self) -> dict[StreamName, list[RecordShape]]:
        """The records of the streams that have any."""
        found = defaultdict(list)
        for _, signatures in self._logs.values():
            for each in signatures:
                shape, dtype = tuple(each.shape), None if each.is_json else each.dtype.name
                if fields := each.stream.spec.fields:
                    shape, dtype = (len(fields),), "float32"
                found[each.stream.name].append(RecordShape(shape, dtype, each.recorded_size))
        return dict(found)

    def download(self, numbers: Tensor) -> Download:
        download = Download(numbers.numel())
        download.numbers[:] = numbers.detach().cpu().float().reshape(-1).numpy()
        download.has_arrived = True
        return download

    def fail(self, error: BaseException, may_raise: bool = True) -> None:
        raise error

    def _new_slabs(self, device: torch.device) -> Slabs:
        return Slabs(full_size=1 << 62)

    def _send(self, segment: Segment) -> None:
        step = segment.step
        if step.stage not in self._logs or self._logs[step.stage][0].number != step.number:
            self._logs[step.stage] = step, []
        self._logs[step.stage][1].extend(r for r, *_ in segment.rows if isinstance(r, Signature))
