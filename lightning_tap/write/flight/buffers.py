"""Steps that are held in host memory."""

from dataclasses import dataclass, field

from lightning_tap.config.settings import Window
from lightning_tap.format.index import Position
from lightning_tap.write.buffers import HostBuffer
from lightning_tap.write.copying import BufferedTensor, BufferSlice, Signature
from lightning_tap.write.sink import Download
from lightning_tap.write.stream import StreamWriter

ALIGNMENT = 16  # no element may lie across two buffers


@dataclass(slots=True)
class BufferedRecord:
    """All that it takes to write a record later."""

    stream: StreamWriter
    signature: Signature
    content: BufferedTensor
    call: int
    repeat: int
    order: int


@dataclass(eq=False)
class StepBuffer:
    """One step's records for one window, end to end in buffers."""

    window: Window
    count: int
    """How many steps the flight recorder had seen before this one, in all its stages."""
    stage: str
    step: int
    position: Position
    size: int = 0
    """The bytes of its records, also of those for which there was no room."""
    capacity: int = 0
    buffers: list[HostBuffer] = field(default_factory=list)
    records: list[BufferedRecord] = field(default_factory=list)

    def slices(self, start: int, stop: int) -> list[BufferSlice]:
        """Return the memory of a range of bytes. The search starts at the last buffer."""
        slices, end = [], self.capacity
        for buffer in reversed(self.buffers):
            first = end - len(buffer.bytes)
            low, high = max(start, first) - first, min(stop, end) - first
            if low < high:
                slices.append(
                    BufferSlice(buffer.bytes[low:high], buffer.address + low, high - low, 0)
                )
            if (end := first) <= start:
                break
        return slices[::-1]


@dataclass(eq=False)
class BufferedStep:
    """What training hands over at the end of a step. Late records go into a separate one."""

    count: int
    stage: str
    step: int
    buffers: dict[Window, StepBuffer] = field(default_factory=dict)
    losses: list[Download] = field(default_factory=list)
    gradients: list[Download] = field(default_factory=list)
    """For each update and device, a number that is finite if the parameters' gradients are."""
    reasons: list[str] = field(default_factory=list)
    loss_is_scaled: bool = False
    is_too_large: bool = False
