"""Reading what one rank recorded of the original steps."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lightning_tap.capture.conditions import set_memory_orders
from lightning_tap.format.precision import PRECISION, rounding_of
from lightning_tap.format.snapshots import CONDITIONS, GRAD_NORM, SNAPSHOT
from lightning_tap.read import structures
from lightning_tap.read.reader import RunReader
from lightning_tap.read.stream import Stream, records_of
from lightning_tap.rerun.reach import LOSS


class Originals:
    """A step's values by its number. A release before rerun kept only batches and losses."""

    def __init__(self, reader: RunReader, collate: Callable[[Any], Any] | None) -> None:
        self.rank = 0
        self._reader, self._collate = reader, collate
        self._read_last: tuple[int, Mapping[str, Any]] = (-1, {})

    def setup(self, number: int) -> Mapping[str, Any]:
        """Return how a snapshot's step was trained, as this rank or else rank 0 has noted it."""
        streams = self._reader.structures(SNAPSHOT, "train")
        found = _values(streams, number, self.rank) or _values(streams, number, 0)
        return found[0] if found else {}

    def batch(self, number: int) -> Any:
        """Return the batch, as the model takes it."""
        batch = structures.batch(self._reader, number, self.rank, numpy=not self._collate)
        set_memory_orders(batch, self.conditions(number).get("memory_orders", {}))
        return self._collate(batch) if self._collate else batch

    def conditions(self, number: int) -> Mapping[str, Any]:
        """Return the conditions, without those that are as in the step before."""
        if self._read_last[0] != number:
            found = _values(self._reader.structures(CONDITIONS, "train"), number, self.rank)
            self._read_last = number, found[0] if found else {}
        return self._read_last[1]

    def losses(self, number: int) -> list[Any]:
        """Return the losses. LBFGS gives several in a step."""
        return _values([self._reader[LOSS]], number, self.rank)

    def gradient_norms(self, number: int) -> list[Any]:
        """Return the norm of each update's gradients."""
        return _values(self._reader.structures(GRAD_NORM, "train"), number, self.rank)

    def rounding(self, attempt: int) -> float:
        """Return the relative error of the least precise format that an attempt computed in."""
        noted = self._reader.view.markers[attempt][0].extra.get(PRECISION, {})
        return max((rounding_of(name) for names in noted.values() for name in names), default=0.0)


def _values(streams: Iterable[Stream], number: int, rank: int) -> list[Any]:
    """Return a rank's records of a step, from the first of the streams that has any."""
    for stream in streams:
        table = records_of(stream).select(step=number, rank=rank).table
        if rows := table[["call", "repeat"]].tolist():
            return [stream.tensor(number, rank, call, repeat) for call, repeat in rows]
    return []
