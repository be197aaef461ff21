"""The training thread's side of the flight recorder. All of it runs under the writer's lock."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lightning_tap.config.settings import Window
from lightning_tap.format.index import Position
from lightning_tap.write.budget import Pool
from lightning_tap.write.crew import Crew
from lightning_tap.write.flight.dumps import Dumps
from lightning_tap.write.flight.tapes import ALIGNMENT, Held, HeldRecord, HeldStep, Tape
from lightning_tap.write.sinks import Block, Room
from lightning_tap.write.staging import Staging
from lightning_tap.write.streams import Streams, StreamWriter, stored_dtype

SHARE = 0.75
"""Of `host_memory`. The rest is for the other rules, and for writing the dumps."""

_SMALLEST_BLOCK, _LARGEST_BLOCK = 256, 2 << 20
_SPARE_STEPS = 3  # the trigger's, and two that training is ahead of the thread that looks


def memory_for(step_bytes: Mapping[Window, int]) -> int:
    """Return the `host_memory`, in whole MiB, that holds windows whose steps are so large."""
    sizes = step_bytes.items()
    held = sum((w.before + _SPARE_STEPS) * (size + _SMALLEST_BLOCK) for w, size in sizes)
    return (int(held * 16 / 15 / SHARE) // 2**20 + 1) * 2**20


class Windows:
    """Copies records to tapes, and hands each step over to `dumps`."""

    def __init__(
        self,
        windows: Sequence[Window],
        host_memory: int,
        streams: Streams,
        staging: Staging,
        crew: Crew,
        commit: Callable[[], object],
        notify: Callable[[str], object],
    ) -> None:
        self.blocks = Pool(int(host_memory * SHARE), crew)
        self.dumps = Dumps(windows, self.blocks, streams, crew, commit, notify)
        self.loss_is_scaled = False
        self._run = crew.hire("window")
        self._crew, self._staging, self._host_memory = crew, staging, host_memory
        # Each tape wastes the end of its last block: together, a sixteenth at most.
        fitting = self.blocks.limit // (16 * sum(w.before + _SPARE_STEPS for w in windows))
        self._block_size = max(_SMALLEST_BLOCK, min(_LARGEST_BLOCK, 1 << fitting.bit_length() >> 1))
        self._number, self._stage, self._step_number, self._position = -1, "", -1, Position()
        self._step: HeldStep | None = None
        self._recent: list[Tape] = []
        self._largest = dict.fromkeys(windows, 0)
        self._first_sizes = {window: [0, 0] for window in windows}
        self._is_too_small = self._has_complained = False

    def begin_step(self, stage: str, step: int, position: Position) -> None:
        """Begin a step of a stage that has a window."""
        self.hand_over()
        self._number += 1
        self._stage, self._step_number, self._position = stage, step, position
        self._recent = [t for t in self._recent if t.number >= self._number - t.window.before]
        self._current()

    def hold(
        self,
        stream: StreamWriter,
        tensor: Tensor,
        scale: Tensor | None,
        signature: tuple[Any, ...],
        numbers: tuple[int, int, int],
    ) -> None:
        """Copy a record. `numbers` are its call, repeat and order."""
        step, window = self._current(), stream.spec.window
        assert window
        if not (tape := step.tapes.get(window)):
            tape = Tape(window, step.number, step.stage, step.step, self._position)
            step.tapes[window] = tape
            self._recent.append(tape)
        dtype = stored_dtype(signature, stream.spec)
        size = tensor.numel() * dtype.itemsize
        start, tape.size = tape.size, tape.size + size + -size % ALIGNMENT
        while not step.is_too_large and len(tape.blocks) * self._block_size < tape.size:
            if self._make_room():
                tape.blocks.append(self.blocks.take(self._block_size, Block))
            else:
                step.is_too_large = True
        if not step.is_too_large:
            content = Held(dtype.name, tape.rooms(start, start + size, self._block_size))
            self._staging.lane(tensor.device).copy(content, tensor, scale)
            tape.records.append(HeldRecord(stream, signature, content, *numbers))

    def watch(self, number: Tensor, is_loss: bool) -> None:
        """Copy the step's loss, or a number that is finite if its gradients are."""
        block, step = Block(4), self._current()
        content = Held("float32", [Room(4, block, block.address, 0)])
        self._staging.lane(number.device).copy(content, number, None)
        (step.losses if is_loss else step.gradients).append(content)

    def trigger(self, reason: str) -> bool:
        """Make the latest step a trigger, and say whether there is one."""
        if self._number >= 0:
            self._current().reasons.append(reason)
        return self._number >= 0

    def hand_over(self) -> None:
        """Have the thread look at what has come since the last time."""
        if not (step := self._step):
            return
        for window, tape in step.tapes.items():
            self._largest[window] = max(self._largest[window], tape.size)
            if step.number < 2:
                self._first_sizes[window][step.number] += tape.size
        step.in_transit, step.loss_is_scaled = self._staging.seal(), self.loss_is_scaled
        self._step = None
        self._run(partial(self.dumps.examine, step))

    def settle(self, last: bool) -> Callable[[], bool]:
        """Return a test for whether all that was handed over has been looked at."""
        done = []

        def note() -> None:
            if last:
                self.dumps.finish()
            with self._crew.lock:
                done.append(True)
                self._crew.notify()

        self._run(note)
        return lambda: bool(done)

    def complaint(self, last: bool = False) -> str | None:
        """Say, once, that the window doesn't fit. The first step has no optimizer state yet."""
        if self._number == 1:  # early, rather than when it has filled up
            least = sum((w.before + 1) * min(sizes) for w, sizes in self._first_sizes.items())
            self._is_too_small |= least > self.blocks.limit
        if self._has_complained or not (self._is_too_small and (last or self._number > 0)):
            return None
        self._has_complained = True
        return (
            f"The flight recorder's window doesn't fit host_memory={self._host_memory}: a step "
            f"takes up to {sum(self._largest.values())} bytes. Write "
            f"host_memory='{memory_for(self._largest) // 2**20}MiB', or lower before, or "
            "hold less (fewer layers, dtype, reduce)"
        )

    def clear(self) -> None:
        """Let go of the memory."""
        self._step, self._recent = None, []
        self.dumps.clear()
        self.blocks.clear()

    def _current(self) -> HeldStep:
        self._step = self._step or HeldStep(self._number, self._stage, self._step_number)
        return self._step

    def _make_room(self) -> bool:
        """See to it that waiting for a block will end, or say that this step alone is too large."""
        if self.blocks.has_room(self._block_size):
            return True
        up_to, most = -1, self.blocks.limit // self._block_size
        while sum(len(tape.blocks) for tape in self._recent) >= most:
            self._is_too_small = True
            if self._recent[0].number == self._number:
                break
            up_to = self._recent[0].number  # the oldest step gives way
            self._recent = [tape for tape in self._recent if tape.number > up_to]
        self._run(partial(self.dumps.let_go, self._number, up_to))
        return sum(len(tape.blocks) for tape in self._recent) < most
