"""What training hands to the background: the log of its records, and where their bytes lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_tap.config.settings import Window
from lightning_tap.format.dtypes import DType
from lightning_tap.format.index import Position
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import Group, Shard
from lightning_tap.write.budget import Buffer

ALIGNMENT = 64
"""Each record starts at a multiple of this in its slab, so no element lies across two slabs."""


def aligned(size: int) -> int:
    """Return the room that so many bytes take in a slab."""
    return size + -size % ALIGNMENT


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
    summarize: Callable[[NDArray[Any]], NDArray[np.float32]] | None = None
    """Makes those vectors, on the packer's thread, of a stack of the records that were appended."""
    group: Group | None = None


@dataclass(eq=False)
class StreamInfo:
    """A stream. One that has rules both with and without a window has two of these."""

    name: StreamName
    spec: StreamSpec
    recorded_bytes: int = 0


@dataclass(slots=True, eq=False)
class Signature:
    """What a stream's records of one shape, dtype and device have in common."""

    stream: StreamInfo
    slabs: Any
    """The `Slabs` of the device."""
    shape: torch.Size
    dtype: DType
    """The dtype after the copy."""
    is_verbatim: bool = False
    """Whether the tensor is plain, and needs no cast, no scale and no conjugation."""
    is_cast: bool = False
    shard: Shard | None = None
    is_json: bool = False
    torch_dtype: torch.dtype = field(init=False)
    size: int = field(init=False)
    room: int = field(init=False)
    recorded_size: int = field(init=False)
    """The size of what is kept: the record, or its statistics."""

    def __post_init__(self) -> None:
        self.torch_dtype = getattr(torch, self.dtype.name)
        self.size = math.prod(self.shape) * self.dtype.itemsize
        self.room = aligned(self.size)
        self.recorded_size = 4 * len(self.stream.spec.fields) or self.size


@dataclass(slots=True, eq=False)
class Piece:
    """Some bytes of a record that spans slabs. The record exists once its last piece does."""

    signature: Signature
    start: int
    size: int

    @property
    def is_last(self) -> bool:
        """Whether the record ends with it."""
        return self.start + self.size == self.signature.size


Row = tuple[Signature | Piece, int, int, int, int]
"""A record, its offset from its segment's place in the slab, and its call, repeat and order."""


class Download:
    """A few numbers on their way from a device to the host."""

    def __init__(self, count: int) -> None:
        self.numbers = np.full(count, np.nan, np.float32)
        self.has_arrived = False

    def result(self) -> NDArray[np.float32] | None:
        """Return the numbers, or None until their step has ended and has reached the host."""
        return self.numbers if self.has_arrived else None


@dataclass(slots=True, eq=False)
class Step:
    """A step. Records that come after its end make another, with the same number."""

    stage: str
    number: int
    position: Position
    in_window: bool = False
    """Whether its stage has a flight recorder."""
    count: int = -1
    """Numbers the steps of all such stages. Any other step has the count of the latest of them."""
    is_partial: bool = False
    loss_is_scaled: bool = False
    losses: list[Download] = field(default_factory=list)
    gradients: list[Download] = field(default_factory=list)
    """For each update and device, a number that is finite if the parameters' gradients are."""
    reasons: list[str] = field(default_factory=list)
    """The triggers that training gave."""


@dataclass(slots=True)
class Place:
    """A range of bytes in a slab."""

    slab: Buffer
    start: int
    size: int
    gpu: Any = None
    """While the slab is on a GPU: its calls, and the events after which the range is filled."""

    def matrix(self, count: int) -> NDArray[np.uint8]:
        """Return this range and the equal ones that follow it, as the rows of a matrix."""
        stop = self.start + count * self.size
        return self.slab.memory[self.start : stop].reshape(count, self.size)


@dataclass(slots=True, eq=False)
class Segment:
    """A step's records, or as many of them as fit in one slab of each device."""

    step: Step
    rows: list[Row] = field(default_factory=list)
    places: dict[Any, Place] = field(default_factory=dict)
    """By the `Slabs` of each device that has a record."""
    downloads: list[tuple[Download, Piece, int]] = field(default_factory=list)
    """Numbers that training wants to see, each with its offset."""
    ends_step: bool = False
    is_sealed: bool = False
    log_bytes: int = 0
    """About how much memory its log and all those before it have taken."""

    def repeats(self, earlier: "Segment") -> bool:
        """Say whether it has the same log as another, and lies right behind it."""
        if self.rows != earlier.rows or self.places.keys() != earlier.places.keys():
            return False
        return all(
            self.places[slabs] == Place(place.slab, place.start + place.size, place.size)
            for slabs, place in earlier.places.items()
        )

    def fill_downloads(self) -> None:
        """Copy out the numbers that training waits for. The bytes must be on the host."""
        for download, piece, offset in self.downloads:
            (source,) = self.places[piece.signature.slabs].matrix(1)
            target = download.numbers.view(np.uint8)
            target[piece.start : piece.start + piece.size] = source[offset : offset + piece.size]
            download.has_arrived = piece.is_last
