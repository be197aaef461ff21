"""The training thread's side of the flight recorder. It runs under the lock of the step log."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lightning_tap.config.settings import Window
from lightning_tap.format.index import Position
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import Shard
from lightning_tap.tensors.values import is_dense
from lightning_tap.write.buffers import WINDOW_SHARE, HostBuffer, power_of_two
from lightning_tap.write.copying import BufferedTensor, CopySpec, Signature
from lightning_tap.write.flight.buffers import ALIGNMENT, BufferedRecord, BufferedStep, StepBuffer
from lightning_tap.write.flight.dumps import Dumps
from lightning_tap.write.sink import Download, StreamSpec, stored_dtype
from lightning_tap.write.staging import FAILURES, Staging
from lightning_tap.write.steps import StepLog
from lightning_tap.write.stream import OnFailure, StreamWriter
from lightning_tap.write.threads import Condition, ThreadGroup

_SMALLEST_BUFFER, _LARGEST_BUFFER = 256, 2 << 20
_STEPS_AHEAD = 2  # of the thread that examines them


def memory_for(step_bytes: Mapping[Window, int]) -> int:
    """Return the `host_memory`, in whole MiB, for windows with these step sizes."""
    sizes = step_bytes.items()
    held = sum((w.before + 1 + _STEPS_AHEAD) * (size + _SMALLEST_BUFFER) for w, size in sizes)
    return (int(held * 16 / 15 / WINDOW_SHARE) // 2**20 + 1) * 2**20


class FlightRecorder:
    """Copies records to step buffers, and hands each step over to `dumps`."""

    def __init__(
        self,
        windows: Sequence[Window],
        host_memory: int,
        dumps: Dumps,
        log: StepLog,
        staging: Staging,
        threads: ThreadGroup,
    ) -> None:
        self.loss_is_scaled = False
        self._dumps, self._pool, self._log = dumps, dumps.pool, log
        self._staging, self._threads, self._host_memory = staging, threads, host_memory
        self._submit = threads.start("window")
        # Each step wastes the end of its last buffer: together, a sixteenth at most.
        fitting = self._pool.limit // (16 * sum(w.before + 1 + _STEPS_AHEAD for w in windows))
        self._largest_buffer = max(_SMALLEST_BUFFER, min(_LARGEST_BUFFER, power_of_two(fitting)))
        self._count, self._stage, self._step_number, self._position = -1, "", -1, Position()
        self._arrived_count = -1
        self._step: BufferedStep | None = None
        self._recent: list[StepBuffer] = []
        self._largest = dict.fromkeys(windows, 0)
        self._first_sizes = {window: [0, 0] for window in windows}
        self._is_too_small = self._has_reported_size = False

    @property
    def has_begun(self) -> bool:
        """Whether there has been a step."""
        return self._count >= 0

    def stream(self, name: StreamName, spec: StreamSpec, on_failure: OnFailure) -> "BufferedStream":
        """Make a stream whose records are held."""
        return BufferedStream(self._dumps.stream(name, spec), self._log, self, on_failure)

    def keep_pace(self) -> None:
        """Wait for the thread to catch up, so that steps it has yet to drop don't fill memory."""
        dumps = self._dumps
        self._threads.wait(
            lambda: self._arrived_count - dumps.examined_count < _STEPS_AHEAD or dumps.is_under_way
        )

    def begin_step(self, stage: str, step: int, position: Position) -> None:
        """Begin a step of a stage that has a window."""
        self._count += 1
        self._stage, self._step_number, self._position = stage, step, position
        self._recent = [b for b in self._recent if b.count >= self._count - b.window.before]
        self._step = BufferedStep(self._count, stage, step)

    def hold(
        self,
        stream: StreamWriter,
        tensor: Tensor,
        scale: Tensor | None,
        signature: Signature,
        call: int,
        repeat: int,
    ) -> None:
        """Copy a record into the step's buffer. It goes to `stream` if the step is dumped."""
        step, window = self._current(), stream.spec.window
        assert window
        if not (held := step.buffers.get(window)):
            held = StepBuffer(window, step.count, step.stage, step.step, self._position)
            step.buffers[window] = held
            self._recent.append(held)
        dtype = stored_dtype(signature.dtype, signature.is_scaled, stream.spec.cast)
        spec = CopySpec.of(signature, dtype)
        size, order = spec.size, self._log.order
        start, held.size = held.size, held.size + size + -size % ALIGNMENT
        self._log.order += 1
        while not step.is_too_large and held.capacity < held.size:
            # A small step takes little, and a large one few buffers: each doubles the capacity.
            wanted = power_of_two(2 * max(held.size - held.capacity, held.capacity) - 1)
            wanted = max(_SMALLEST_BUFFER, min(wanted, self._largest_buffer))
            if self._make_room(wanted):
                buffers = [*held.buffers, self._pool.take(wanted, HostBuffer)]
                held.buffers, held.capacity = buffers, held.capacity + wanted
            else:
                step.is_too_large = True
        if not step.is_too_large:
            content = BufferedTensor(dtype, held.slices(start, start + size))
            self._staging.copy_from(signature.device)(content, tensor, scale, spec)
            held.records.append(BufferedRecord(stream, signature, content, call, repeat, order))

    def watch(self, number: Download, is_loss: bool) -> None:
        """Take the step's loss, or a number that is finite if its gradients are."""
        step = self._current()
        (step.losses if is_loss else step.gradients).append(number)

    def trigger(self, reason: str) -> None:
        """Make the latest step a trigger."""
        self._current().reasons.append(reason)

    def hand_over(self) -> None:
        """Have the thread examine what has come since the last time, once it is on the host."""
        if not (step := self._step):
            return
        for window, held in step.buffers.items():
            self._largest[window] = max(self._largest[window], held.size)
            if step.count < 2:
                self._first_sizes[window][step.count] += held.size
        step.loss_is_scaled = self.loss_is_scaled
        self._staging.after_arrival(partial(self._on_arrival, step))
        self._step = None

    def _on_arrival(self, step: BufferedStep) -> None:
        self._submit(partial(self._dumps.examine, step))
        self._arrived_count = step.count

    def dump_now(self, reason: str) -> None:
        """Dump the steps that have reached the host, without waiting. This is thread-safe."""
        self._submit(partial(self._dumps.dump_now, reason))

    def settled(self, last: bool = False) -> Condition:
        """Return a condition that holds once all steps that have arrived are examined."""
        if last:
            self._submit(self._dumps.finish)
        return self._threads.fence(self._submit)

    def size_problem(self, last: bool = False) -> str | None:
        """Say, once, that the window doesn't fit. The first step has no optimizer state yet."""
        if self._count == 1:  # early, rather than when it has filled up
            least = sum((w.before + 1) * min(sizes) for w, sizes in self._first_sizes.items())
            self._is_too_small |= least > self._pool.limit
        if self._has_reported_size or not (self._is_too_small and (last or self._count > 0)):
            return None
        self._has_reported_size = True
        return (
            f"The flight recorder's window doesn't fit host_memory={self._host_memory}: a step "
            f"takes up to {sum(self._largest.values())} bytes. Write "
            f"host_memory='{memory_for(self._largest) // 2**20}MiB', or lower before, or "
            "hold less (fewer layers, dtype, reduce)"
        )

    def clear(self) -> None:
        """Let go of the memory."""
        self._step, self._recent = None, []
        self._dumps.clear()

    def _current(self) -> BufferedStep:
        self._step = self._step or BufferedStep(self._count, self._stage, self._step_number)
        return self._step

    def _make_room(self, size: int) -> bool:
        """Make sure that waiting for a buffer will end, or say that this step is too large."""
        if self._pool.has_room(size):
            return True
        up_to, most = -1, self._pool.limit - size
        while sum(held.capacity for held in self._recent) > most:
            self._is_too_small = True
            if self._recent[0].count == self._count:
                break
            up_to = self._recent[0].count  # drop the oldest step
            self._recent = [held for held in self._recent if held.count > up_to]
        release = partial(self._dumps.release_before, self._count, up_to)
        self._staging.after_arrival(partial(self._submit, release))
        return sum(held.capacity for held in self._recent) <= most


class BufferedStream:
    """A stream whose records go to the flight recorder, and to `dumped` only in a dump."""

    def __init__(
        self, dumped: StreamWriter, log: StepLog, recorder: FlightRecorder, on_failure: OnFailure
    ) -> None:
        self.name, self.spec = dumped.name, dumped.spec
        self._dumped, self._log, self._recorder = dumped, log, recorder
        self._on_failure = on_failure

    @property
    def recorded_bytes(self) -> int:
        """The size of the tensors that were dumped."""
        return self._dumped.recorded_bytes

    def append(
        self, value: Any, call: int = 0, repeat: int = 0, scale: Tensor | None = None
    ) -> bool:
        """Copy a dense tensor as one record, divided by `scale`. Return False for other values."""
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
        """As `append`, for a tensor of any class that is known to be dense."""
        signature = Signature.of(tensor, scale, shard, is_json)
        hold = partial(self._recorder.hold, self._dumped, tensor, scale, signature, call, repeat)
        try:
            self._log.in_a_step(hold)
        except FAILURES as error:
            self._on_failure(error)
