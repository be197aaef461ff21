"""Tables: parts that hold the `stats` or the `moments` of many streams, by step, name and field."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from lightning_tap.format import frames, index, nodes
from lightning_tap.format.arrays import BadFileError, read_document
from lightning_tap.format.chunks import Grid
from lightning_tap.format.markers import PartEntry, TableEntry
from lightning_tap.format.names import StreamName
from lightning_tap.format.parts import PartInfo, checksum
from lightning_tap.store import Store

REQUIREMENT = "table"
INDEX_COLUMNS = ("step", "call", "repeat", *index.Position._fields)

FILLS: dict[str, Any] = {"order": np.int32(index.UNKNOWN), "data": np.float32(np.nan)}
"""The two arrays that have a cell for each row and name, with what stands for no record."""


class Block(NamedTuple):
    """A chunk of `order` and one of `data`, and the crc of the first `rows` rows of each.

    The block's further rows have no record.
    """

    row_block: int
    name_block: int
    rows: int
    order: int
    data: int


def table_of(stream: StreamName, reduce: str) -> StreamName:
    """Name the group of the tables that hold a stream, as if it were a stream itself."""
    return StreamName(stream.stage, stream.kind, f"@{reduce}")


@dataclass(frozen=True)
class TableLayout:
    """All that the attributes of a table's group say. A block has so many rows and names."""

    path: str
    rank: int
    attempt: int
    reduce: str
    fields: tuple[str, ...]
    block_rows: int
    block_names: int

    @classmethod
    def read(cls, store: Store, path: str, entry: PartEntry) -> "TableLayout":
        """Read a table's group, and check it against the marker."""
        given = read_document(store, path, "group").get("attributes", {})
        try:
            facts = given["rank"], given["attempt"], given["reduce"], tuple(given["fields"])
            layout = cls(path, *facts, *given["block"])
        except (KeyError, TypeError):
            raise BadFileError(f"{path}/{nodes.METADATA}", "is damaged") from None
        if layout.digest() != entry.metadata_digest:
            raise BadFileError(f"{path}/{nodes.METADATA}", "is not what was committed")
        return layout

    def part_info(self, layout: str) -> PartInfo:
        """Describe the records of one of its names, as if they were a part of their own."""
        info = PartInfo(self.rank, self.attempt, "float32", layout, 0)
        return replace(info, reduce=self.reduce, fields=self.fields)

    def attributes(self) -> dict[str, Any]:
        """Return the attributes of the table's group."""
        own = {"requires": [REQUIREMENT], "block": [self.block_rows, self.block_names]}
        return self.part_info(REQUIREMENT).attributes() | own

    def digest(self) -> int:
        """Checksum all that gives the table's bytes their meaning."""
        return checksum([self.path, self.attributes()])

    def chunk_key(self, array: str, row_block: int, name_block: int) -> str:
        """Name the file of a block of `order` or of `data`."""
        return f"{self.path}/{array}/c.{row_block}.{name_block}" + ".0" * (array == "data")

    def chunk_shape(self, array: str) -> tuple[int, ...]:
        """Return the shape of a chunk of `order` or of `data`."""
        return (self.block_rows, self.block_names, *[len(self.fields)] * (array == "data"))

    def empty_chunk(self, array: str) -> NDArray[Any]:
        """Return a chunk with no record."""
        return np.full(self.chunk_shape(array), FILLS[array])

    def decode(self, array: str, block: Block, file: bytes | None) -> NDArray[Any]:
        """Return a whole chunk. Its first `block.rows` rows are checked to be the committed."""
        key = self.chunk_key(array, block.row_block, block.name_block)
        if file is None:
            raise BadFileError(key, "is missing")
        chunk = np.empty(self.chunk_shape(array), FILLS[array].dtype)
        try:
            frames.decode(file, chunk.nbytes, chunk.reshape(-1).view(np.uint8))
        except ValueError as error:
            raise BadFileError(key, str(error)) from None
        if crc32c(chunk[: block.rows].data) != getattr(block, array):
            raise BadFileError(key, "is not the version that was committed")
        return chunk

    def descriptions(self, entry: PartEntry, table: TableEntry) -> dict[str, bytes]:
        """Return, by key, the files that follow from the marker: all metadata, and the labels."""
        rows, int64, names = entry.records, np.dtype(np.int64), [each.name for each in table.names]
        cells = {"order": ["step", "name"], "data": ["step", "name", "field"]}
        files = {nodes.METADATA: nodes.group(self.attributes())}
        for array, axes in cells.items():
            shape, fill = self.chunk_shape(array), "NaN" if array == "data" else index.UNKNOWN
            grid, dtype = Grid((len(names), *shape[2:]), shape), FILLS[array].dtype
            document = nodes.array(rows, grid, dtype, axes, small=True, fill=fill)
            files[f"{array}/{nodes.METADATA}"] = document
        lists = {"step": (rows, ["step"], ()), "index": (rows, ["step", "column"], INDEX_COLUMNS)}
        if entry.final_chunks:
            lists["checksums"] = entry.final_chunks, ["block", "fact"], Block._fields
        for array, (length, axes, columns) in lists.items():
            grid, attributes = (
                nodes.list_grid(len(columns)),
                {"columns": columns} if columns else {},
            )
            files[f"{array}/{nodes.METADATA}"] = nodes.array(
                length, grid, int64, axes, small=True, fill=index.UNKNOWN, attributes=attributes
            )
        labels = {"name": [n.removesuffix(f"@{self.reduce}") for n in names], "field": self.fields}
        for axis, texts in labels.items():
            files[f"{axis}/c.0"], files[f"{axis}/{nodes.METADATA}"] = _labels(axis, texts)
        return {f"{self.path}/{key}": content for key, content in files.items()}


def _labels(axis: str, texts: Sequence[str]) -> tuple[bytes, bytes]:
    """Return the one chunk and the metadata of a coordinate. xarray plots only fixed-width text."""
    values = np.array([text.encode(errors="backslashreplace").decode() for text in texts], "<U")
    content = values.tobytes()
    return content + crc32c(content).to_bytes(4, "little"), nodes.text_array(axis, values)
