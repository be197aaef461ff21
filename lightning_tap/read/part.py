"""One part of a stream, as far as its marker has committed it."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.errors import DamageError, TapError
from lightning_tap.format import index, nodes
from lightning_tap.format.arrays import ArrayFiles, BadFileError, read_document
from lightning_tap.format.chunks import Grid
from lightning_tap.format.dtypes import DTYPES
from lightning_tap.format.markers import PartEntry
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import KNOWN_REQUIREMENTS, PartInfo
from lightning_tap.read.chunk_reads import ReadPlan
from lightning_tap.read.rewritten import RewrittenArray
from lightning_tap.store import Store

T = TypeVar("T")

_START, _STOP = index.COLUMNS.index("start"), index.COLUMNS.index("stop")
_MOST_COLUMNS = 1024


class LoadedOnce(Generic[T]):
    """As `cached_property`, which in Python 3.11 lets only one part at a time read its files."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read = read

    def __get__(self, part: object, owner: type | None = None) -> T:
        value: T = vars(part).setdefault(self._read.__name__, self._read(part))
        return value


class StoredPart:
    """Reads each of its files when it is first needed. Shows records up to `last_step`."""

    def __init__(
        self,
        store: Store,
        stream: StreamName,
        path: str,
        entry: PartEntry,
        last_step: int,
        strict: bool,
    ) -> None:
        self.store = store
        self.stream = stream
        self.path = path
        self.entry = entry
        self.last_step = last_step
        self._strict = strict

    def __reduce__(self) -> tuple[Any, ...]:
        # Without what it has read: a Dask worker needs little of that, and reads it again.
        facts = self.store, self.stream, self.path, self.entry, self.last_step, self._strict
        return StoredPart, facts

    def up_to(self, last_step: int) -> "StoredPart":
        """Return the same part with another last step to show, and none of its files read."""
        part = copy.copy(self)
        part.last_step = last_step
        return part

    @LoadedOnce
    def info(self) -> PartInfo:
        """The part's attributes."""
        with self.naming_damage():
            attributes = read_document(self.store, self.path, "group").get("attributes", {})
            try:
                if unknown := sorted(set(attributes["requires"]) - KNOWN_REQUIREMENTS):
                    raise TapError(
                        f"{self.stream} requires {unknown[0]!r}, which this version doesn't know: "
                        "upgrade lightning-tap"
                    )
                info = PartInfo.from_attributes(attributes)
                if (info.torch_dtype or "uint8") in DTYPES and 0 <= info.folded <= 64:
                    return info
            except (KeyError, TypeError):
                pass
            raise BadFileError(f"{self.path}/{nodes.METADATA}", "is damaged")

    @LoadedOnce
    def size(self) -> int:
        """The number of elements that are committed."""
        return self.entry.recorded_bytes // DTYPES[self.info.torch_dtype or "uint8"].itemsize

    @LoadedOnce
    def data(self) -> ArrayFiles:
        """The metadata of the part's rows, checked against the marker."""
        info = self.info
        with self.naming_damage():
            data = ArrayFiles(self.store, f"{self.path}/data", self._strict)
            metadata = f"{data.path}/{nodes.METADATA}"
            if self._strict and data.digest(info, self.path) != self.entry.metadata_digest:
                raise BadFileError(
                    f"the metadata of {self.path}",
                    "is not what was committed. If another tool rewrote it, open the run with "
                    "strict=False",
                )
            needed = self.size
            if not self._strict:  # no digest protects the sizes from which arrays are allocated
                table, row_size = self.committed, math.prod(data.shape[1:])
                rows, needed = table[:, _STOP] - table[:, _START], int(table[-1, _STOP]) * row_size
                folded = table[:, len(index.COLUMNS) :].prod(axis=1, dtype=float)
                if needed > self.size or table[:, _STOP].max() > table[-1, _STOP]:
                    raise BadFileError(metadata, "or the index gives more than was recorded")
                if (rows != folded).any() or table[:, _START].min() < 0:
                    raise BadFileError(f"{self.path}/index", "is damaged")
            if math.prod(data.shape) < needed:
                raise BadFileError(metadata, "gives too few rows")
        return data

    @LoadedOnce
    def checked_data(self) -> ArrayFiles | RewrittenArray:
        """The rows. Reading a chunk fails unless it is the version that was committed."""
        data, entry = self.data, self.entry
        if not self._strict:
            with self.naming_damage():
                return RewrittenArray(self.store, data)
        table = np.empty(0, np.int64)
        if entry.final_chunks:
            table = self._list(data.table_name, entry.final_chunks, entry.checksums_digest)
        data.expect(table, entry)
        return data

    @LoadedOnce
    def grid(self) -> Grid:
        """How the rows are cut into chunks."""
        grid = self.data.grid or self.checked_data.grid
        assert grid
        return grid

    @LoadedOnce
    def committed(self) -> NDArray[np.int64]:
        """The index in the format's order of columns, with the records that are not shown."""
        columns = index.columns(self.info.folded)
        return self._list("index", self.entry.records, self.entry.index_digest, columns)

    @property
    def records(self) -> NDArray[np.int64]:
        """The rows of the index that are shown."""
        return self.committed[: np.searchsorted(self.committed[:, 0], self.last_step, "right")]

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self.data.shape[1:]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return a range of the data's elements."""
        out, plan = np.empty(stop - start, self.data.dtype), ReadPlan()
        plan.add_range(self, start, out)
        plan.run()
        return out

    def chunk_length(self, number: int) -> int:
        """Count the committed elements of a chunk."""
        first, size = self.grid.span(number)
        return min(size, self.size - first)

    def decode(self, number: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return a chunk's elements, with its padding."""
        data = self.checked_data
        with self.naming_damage():
            return data.read_chunk(number, out)

    def can_decode_into(self, out: NDArray[Any]) -> bool:
        """Say whether an array has just the size and layout of a chunk."""
        is_alike = out.size == self.grid.chunk_size and out.dtype == self.data.dtype
        return is_alike and out.flags.c_contiguous

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        """Turn a bad file into an error that names the stream and the steps that it held."""
        try:
            yield
        except BadFileError as error:
            first, last = self.entry.first_step, self.entry.last_step
            if error.elements:
                size, table = math.prod(self.row_shape), self.committed
                low, high = error.elements
                held = table[(table[:, _STOP] * size > low) & (table[:, _START] * size < high), 0]
                first, last = (held[0], held[-1]) if len(held) else (first, last)
            raise damage(str(self.stream), first, last, self.store, error) from None

    def _list(
        self, name: str, rows: int, digest: int, columns: Sequence[str] = ()
    ) -> NDArray[np.int64]:
        with self.naming_damage():
            return read_list(self.store, f"{self.path}/{name}", rows, digest, self._strict, columns)


def damage(what: str, first: int, last: int, store: Store, error: BadFileError) -> DamageError:
    """Make the error for a bad file that held some steps."""
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    return DamageError(f"{what} is damaged at {steps}, in {store.path}: {error}")


def read_list(
    store: Store, path: str, rows: int, digest: int, strict: bool, columns: Sequence[str] = ()
) -> NDArray[np.int64]:
    """Read the committed rows of an index, or of a list of chunks."""
    files = ArrayFiles(store, path, strict)
    metadata, width = f"{path}/{nodes.METADATA}", math.prod(files.shape[1:])
    if files.shape[0] < rows:
        raise BadFileError(metadata, "gives too few rows")
    if not 0 < width <= _MOST_COLUMNS:
        raise BadFileError(metadata, "is damaged")
    array = files if files.grid else RewrittenArray(store, files)
    assert array.grid

    def read(piece: tuple[int, int, int]) -> NDArray[Any]:
        return array.read_chunk(piece[0])[piece[1] : piece[2]]

    try:
        pieces = store.map(read, list(array.grid.cover(0, rows * width)))
        found = np.concatenate(pieces).reshape(rows, width)
        if columns:
            stored = files.document["attributes"]["columns"]
            found = found[:, [stored.index(column) for column in columns]]
    except (KeyError, ValueError, TypeError, AttributeError, IndexError):
        raise BadFileError(metadata, "is damaged") from None
    except BadFileError as error:
        error.elements = None  # they are not the data's
        raise
    found = np.ascontiguousarray(found, np.int64)
    if strict and crc32c(found.data) != digest:
        raise BadFileError(path, "is not what was committed")
    return found


def load_each(parts: Sequence[StoredPart], name: str) -> None:
    """Load one property of many parts in parallel. A stream has a part for every rank."""
    if unread := [part for part in parts if name not in vars(part)]:
        parts[0].store.map(attrgetter(name), unread)
