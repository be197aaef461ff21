"""The steps and records that training has given, until a commit takes them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_tap.format import index
from lightning_tap.format.index import Position
from lightning_tap.format.markers import Marker
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import Shard
from lightning_tap.write import copying
from lightning_tap.write.budget import Budget
from lightning_tap.write.chunker import Part
from lightning_tap.write.commit import Snapshot
from lightning_tap.write.crew import Crew, WriteError
from lightning_tap.write.flight.windows import Windows
from lightning_tap.write.opening import AttemptInfo
from lightning_tap.write.pending import PACK_BYTES, PendingRows
from lightning_tap.write.staging import Staging
from lightning_tap.write.streams import Form, Route, Streams, StreamWriter


class Journal(ABC):
    """Copies records, and keeps their rows of the index and the marker, all under one lock.

    Records may come from any thread, as backward hooks do. They belong to the step that was begun
    last, also when that has ended.
    """

    def __init__(
        self, opening: AttemptInfo, rank: int, streams: Streams, budget: Budget, crew: Crew
    ) -> None:
        self.next_steps = dict(opening.next_steps)
        self.is_open = True
        self._streams, self._staging, self._crew = streams, Staging(budget, crew), crew
        self._windows: Windows | None = None
        self._lock = threading.RLock()
        self._marker = Marker(opening.run_id, opening.attempt, rank)
        self._last_steps: dict[str, int] = {}
        self._pending: dict[Part, PendingRows] = {}
        self._index_bytes, self._pack_above = 0, budget.index_bytes // 16
        self._stage, self._step, self._position, self._order = "", -1, index.pack(Position()), 0
        self._in_step = self._wants_lock = False

    @abstractmethod
    def _stop(self, error: WriteError) -> None:
        """End the recording, since a write has failed."""

    @property
    def triggers(self) -> Sequence[Mapping[str, Any]]:
        """The flight recorder's triggers, as far as they are committed."""
        return self._marker.triggers

    def stream(self, name: StreamName, form: Form) -> StreamWriter:
        """Return a stream to put records in."""
        with self._lock:
            stream = self._streams.get(name, form)
            stream.journal = self
            return stream

    def next_step(self, stage: str) -> int:
        """Return the number that the stage's next step gets."""
        return self.next_steps.get(stage, 0)

    def append_many(self, streams: Any, values: Any, repeat: int = 0) -> list[int]:
        """Append a value to each stream, and return the positions of those refused."""
        pairs = enumerate(zip(streams, values, strict=True))
        return [i for i, (stream, value) in pairs if not stream.append(value, 0, repeat)]

    def begin_step(self, stage: str, step: int, position: Position, in_window: bool) -> None:
        """Begin a step. `in_window` says that its stage has a flight recorder."""
        with self._lock:
            if in_window and self._windows and self.is_open:
                self._windows.begin_step(stage, step, position)
            self._stage, self._step, self._order = stage, step, 0
            self._position = index.pack(position)
            self._in_step = True

    def end_step(self, partial: bool = False) -> None:
        """End the step, if one is under way, so that the next commit shows it."""
        with self._lock:
            if not self._in_step:
                return
            stage, step, marked = self._stage, self._step, self._marker.partial
            if partial:
                marked = {**marked, stage: [*marked.get(stage, []), step]}
                self._marker = replace(self._marker, partial=marked)
            self._last_steps[stage] = step
            self.next_steps[stage] = step + 1
            self._in_step = False
            self._hand_over()

    def note_loss_scale(self) -> None:
        """Note that a loss scaler is at work, whose overflows are no sign of trouble."""
        with self._lock:
            if not self._marker.loss_is_scaled:
                self._marker = replace(self._marker, loss_is_scaled=True)
            if self._windows:
                self._windows.loss_is_scaled = True

    def watch(self, number: Tensor, is_loss: bool) -> None:
        """Show the flight recorder a loss, or a number that is finite if the gradients are."""
        try:
            with self._lock:
                if self._windows and self.is_open:
                    self._windows.watch(number, is_loss)
        except WriteError as error:
            self._stop(error)

    def trigger(self, reason: str) -> bool:
        """Have the flight recorder dump the steps around the latest; False if it has none."""
        with self._lock:
            if not (self._windows and self.is_open and self._windows.trigger(reason)):
                return False
            self._hand_over()
            return True

    def put(
        self,
        stream: StreamWriter,
        tensor: Tensor,
        call: int = 0,
        repeat: int = 0,
        scale: Tensor | None = None,
        shard: Shard | None = None,
        is_json: bool = False,
    ) -> None:
        """Copy a dense tensor as one record. `scale`, on its device, divides it."""
        signature = (tensor.shape, tensor.dtype, tensor.device, scale is not None, shard, is_json)
        try:
            with self._lock:
                if not self.is_open:
                    return
                if self._windows and stream.spec.window:
                    numbers, self._order = (call, repeat, self._order), self._order + 1
                    return self._windows.hold(stream, tensor, scale, signature, numbers)
                route = stream.route
                if route is None or route.signature != signature:
                    route = self._streams.route(stream, signature, self._staging.lane(signature[2]))
                self._append(stream, route, call, repeat, route.lane.copy, tensor, scale)
        except WriteError as error:
            self._stop(error)

    def put_as_last(self, stream: StreamWriter, tensor: Any, call: int, repeat: int) -> bool:
        """The short way, for a CPU tensor like the stream's last. If it is none, return False."""
        try:
            with self._lock:
                route = stream.route
                if not (route and route.is_plain and self.is_open):
                    return False
                if not (address := copying.address_if_like(tensor, route.signature)):
                    return False
                self._append(stream, route, call, repeat, Part.fill_from, address, route.size)
        except WriteError as error:
            self._stop(error)
        return True

    def _append(
        self,
        stream: StreamWriter,
        route: Route,
        call: int,
        repeat: int,
        copy: Callable[[Part, Any, Any], None],
        source: Any,
        detail: Any,
    ) -> None:
        part = route.part
        stop = part.rows + route.rows
        row = index.pack_own(self._step, call, repeat, part.rows, stop, self._order)
        row += self._position + route.dims
        try:
            copy(part, source, detail)
            if (pending := self._pending.get(part)) is None:
                pending = self._pending[part] = PendingRows()
            pending.latest += row
            part.rows = stop
        except BaseException:  # Ctrl-C too
            self._streams.abandon(stream, route)
            raise
        self._order += 1
        self._index_bytes += len(row)
        stream.recorded_bytes += route.size
        if self._index_bytes > self._pack_above and len(pending.latest) > PACK_BYTES:
            self._index_bytes -= pending.pack(len(row))

    def _hand_over(self) -> None:
        with self._lock:
            if self._windows and self.is_open and not self._in_step:
                self._windows.hand_over()

    def _snapshot(self) -> Snapshot:
        self._wants_lock = True
        with self._lock:
            with self._crew.lock:
                self._wants_lock = False
                self._crew.notify()
            while self._windows and self._windows.dumps.finished:
                dump = self._windows.dumps.finished.popleft()
                for part, dumped in dump.rows.items():
                    self._pending.setdefault(part, PendingRows()).latest += dumped
                triggers = [*self._marker.triggers, *dump.triggers]
                self._marker = replace(self._marker, triggers=triggers)
            rows = {part: pending for part, pending in self._pending.items() if pending}
            self._pending, self._index_bytes = {}, 0
            marker = replace(self._marker, steps=dict(self._last_steps))
            return Snapshot(marker, rows, self._staging.seal())
