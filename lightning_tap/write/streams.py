"""The streams of a writer, and the part that each tensor goes to."""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from lightning_tap.config.settings import Window
from lightning_tap.errors import ConfigError
from lightning_tap.format import index
from lightning_tap.format.dtypes import DTYPES, DType
from lightning_tap.format.names import StreamName, part_name
from lightning_tap.format.parts import PartInfo, Shard
from lightning_tap.format.stats import STATS_FIELDS
from lightning_tap.sink import StreamSpec
from lightning_tap.tensors.values import is_dense
from lightning_tap.write.budget import Budget
from lightning_tap.write.chunker import Part
from lightning_tap.write.staging import Lane
from lightning_tap.write.workers import Workers

_CPU = torch.device("cpu")


Form = StreamSpec


@dataclass(frozen=True, slots=True)
class Route:
    """All that is the same for every tensor of one shape, dtype and device in a stream."""

    signature: tuple[Any, ...]
    part: Part
    lane: Lane
    rows: int
    dims: bytes
    size: int
    is_plain: bool
    """Whether a contiguous tensor's memory can go to the part as it is, and at once."""


@dataclass(slots=True, eq=False)
class StreamWriter:
    """A stream that is being written.

    What a flight recorder dumps of it has a writer and open parts of its own, since within a part
    steps only move on. The two share `parts`, which numbers them.
    """

    name: StreamName
    spec: Form
    journal: Any = None
    route: Route | None = None
    recorded_bytes: int = 0
    open_parts: dict[tuple[Any, ...], Part] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)

    def append(self, value: Any, call: int = 0, repeat: int = 0, scale: Any = None) -> bool:
        if scale is None and self.journal.put_as_last(self, value, call, repeat):
            return True
        if is_dense(value):
            self.append_dense(value, call, repeat, scale)
        return is_dense(value)

    def append_dense(self, tensor: Any, *details: Any) -> None:
        with torch.utils._python_dispatch._disable_current_modes():
            self.journal.put(self, tensor, *details)


class Streams:
    """Finds and opens streams and parts."""

    def __init__(
        self,
        rank: int,
        attempt: int,
        earlier_paths: Iterable[str],
        budget: Budget,
        workers: Workers,
    ) -> None:
        self.by_name: dict[tuple[StreamName, Window | None], StreamWriter] = {}
        self._parts: dict[StreamName, list[Part]] = {}
        self._rank = rank
        self._attempt = attempt
        self._budget = budget
        self._lock = threading.Lock()  # the flight recorder's thread opens parts too
        self._workers = workers
        self._claimed: dict[str, str] = {}
        for path in earlier_paths:
            self._claim(path)

    def get(self, name: StreamName, form: Form) -> StreamWriter:
        """Return a stream, which is made on first use."""
        if (key := (name, form.window)) not in self.by_name:
            self._claim(name.path)
            self.by_name[key] = StreamWriter(name, form, parts=self._parts.setdefault(name, []))
        return self.by_name[key]

    def _claim(self, path: str) -> None:
        # By the name that readers see, which is the same for "train~2Floss" and "train/loss".
        name = StreamName.from_path(path)
        other = self._claimed.setdefault(str(name).lower(), path)
        if other != path:
            raise ConfigError(
                f"the streams {str(StreamName.from_path(other))!r} and {str(name)!r} can't share "
                "a run, since file systems may ignore letter case: rename one of them"
            )

    def route(self, stream: StreamWriter, signature: tuple[Any, ...], lane: Lane) -> Route:
        """Find the part for a tensor, or open one.

        A signature is (shape, dtype, device, has a loss scale, shard, is JSON).
        """
        shape, given, device, scaled, shard, is_json = signature
        shape = tuple(shape)
        dtype = None if is_json else stored_dtype(signature, stream.spec).name
        folded = 1 if is_json else min(stream.spec.row_axes, len(shape))
        key = (dtype, len(shape), device, shard)
        old = stream.open_parts.get(key)
        if old:
            folded = old.info.folded
            while shape[folded:] != old.grid.row_shape[folded - old.info.folded :]:
                folded += 1
        part = old
        if not part or folded != part.info.folded:
            # A part that folds more fits all that the old one did, and takes over its memory.
            size = math.prod(max(1, length) for length in shape) * given.itemsize
            with self._lock:
                block_size = old.block_size if old else self._budget.claim_chunk(size)
                part = self._open(stream, dtype, shape, folded, shard, block_size)
            part.is_cast = bool(stream.spec.cast) and dtype not in (None, _name(given))
            stream.route = None
            stream.open_parts[key] = part
            if old:
                lane.finish(old)
        dims = shape[:folded]
        size = math.prod(shape) * part.dtype.itemsize
        plain = type(lane) is Lane and given is part.torch_dtype and not given.is_complex
        plain = plain and device == _CPU and not (scaled or shard or is_json)
        stream.route = Route(signature, part, lane, math.prod(dims), index.pack(dims), size, plain)
        return stream.route

    def abandon(self, stream: StreamWriter, route: Route) -> None:
        """Give up a part that may hold half a record. The next tensor opens another."""
        stream.route = None
        stream.open_parts = {k: p for k, p in stream.open_parts.items() if p is not route.part}
        route.lane.finish(route.part)
        with self._lock:
            self._budget.return_chunk(route.part.block_size)

    def clear(self) -> None:
        """Let go of the parts, and so of their buffers."""
        for stream in self.by_name.values():
            for part in stream.parts:
                part.drop_chunks()
            stream.route, stream.open_parts, stream.parts[:] = None, {}, []

    def _open(
        self,
        stream: StreamWriter,
        dtype: str | None,
        shape: tuple[int, ...],
        folded: int,
        shard: Shard | None,
        block_size: int,
    ) -> Part:
        name = part_name(self._rank, self._attempt, len(stream.parts))
        layout = "shard" if shard else stream.spec.layout
        how = stream.spec.reduce
        fields = stream.spec.fields or (STATS_FIELDS if how == "stats" else ())
        info = PartInfo(self._rank, self._attempt, dtype, layout, folded, shard, how, fields)
        blocks, submit = self._budget.chunks, self._workers.submit
        stream.parts.append(Part(stream.name, name, info, shape, block_size, blocks, submit))
        return stream.parts[-1]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def stored_dtype(signature: tuple[Any, ...], form: Form) -> DType:
    """Return the dtype that a tensor has after its one copy."""
    return _stored_dtype(signature[1], signature[3], form.cast)


@cache
def _stored_dtype(dtype: torch.dtype, scaled: bool, cast: str | None) -> DType:
    if cast and dtype.is_floating_point:
        return DTYPES[cast]
    return DTYPES[_name(torch.promote_types(dtype, torch.float32) if scaled else dtype)]
