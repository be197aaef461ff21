"""The `zarr.json` documents of groups and arrays."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format.chunks import Grid
from lightning_tap.format.index import UNKNOWN
from lightning_tap.format.shards import ShardGrid

METADATA = "zarr.json"
CHUNK_COLUMNS = ("checksum", "offset", "length")

_LIST_ROWS = 2048
_KEY_ENCODING = {"name": "default", "configuration": {"separator": "."}}
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CHECKED_BYTES = [_BYTES, {"name": "crc32c"}]


def group(attributes: Mapping[str, Any] | None = None) -> bytes:
    """Describe a group."""
    return _dump({"node_type": "group", "attributes": attributes or {}})


def data_array(
    rows: int, grid: Grid, dtype: np.dtype[Any], small: bool, shards: ShardGrid | None = None
) -> bytes:
    """Describe a part's `data`."""
    dimensions = ["row", *(f"axis{axis + 1}" for axis in range(len(grid.row_shape)))]
    return array(rows, grid, dtype, dimensions, small=small, shards=shards)


def list_grid(columns: int) -> Grid:
    """Return the chunks of an int64 array that commits add rows to. With 0 columns it is flat."""
    row_shape = (columns,) if columns else ()
    return Grid(row_shape, (_LIST_ROWS, *row_shape))


def index_array(records: int, grid: Grid, columns: list[str]) -> bytes:
    """Describe a part's `index`."""
    dimensions, attributes = ["record", "column"], {"columns": columns}
    int64 = np.dtype(np.int64)
    return array(records, grid, int64, dimensions, small=True, fill=UNKNOWN, attributes=attributes)


def checksums_array(chunks: int, grid: Grid) -> bytes:
    """Describe a part's `checksums`, or its `chunks` if the grid has columns."""
    dimensions, attributes = ["chunk"], {}
    if grid.row_shape:
        dimensions, attributes = ["chunk", "fact"], {"columns": CHUNK_COLUMNS}
    int64 = np.dtype(np.int64)
    return array(chunks, grid, int64, dimensions, small=True, fill=UNKNOWN, attributes=attributes)


def array(
    rows: int,
    grid: Grid,
    dtype: np.dtype[Any],
    dimensions: list[str],
    *,
    small: bool = False,
    fill: int | str = 0,
    attributes: Mapping[str, Any] | None = None,
    shards: ShardGrid | None = None,
) -> bytes:
    """Describe an array of numbers."""
    # Each Blosc frame says how it was made, whatever is announced here.
    blosc = {
        "cname": "zstd" if small else "lz4",
        "clevel": 1 if small else 5,
        "shuffle": "shuffle" if small else "bitshuffle",
        "typesize": dtype.itemsize,
        "blocksize": 0,
    }
    codecs = [_BYTES, {"name": "blosc", "configuration": blosc}, {"name": "crc32c"}]
    if shards:
        sharding = {
            "chunk_shape": grid.chunk_shape,
            "codecs": codecs,
            "index_codecs": _CHECKED_BYTES,
            "index_location": "start",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    file_shape = shards.shape if shards else grid.chunk_shape
    return _dump(
        {
            "node_type": "array",
            "shape": [rows, *grid.row_shape],
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": file_shape}},
            "chunk_key_encoding": _KEY_ENCODING,
            "fill_value": {"b": False, "c": [0.0, 0.0]}.get(dtype.kind, fill),
            "codecs": codecs,
            "dimension_names": dimensions,
            "attributes": attributes or {},
        }
    )


def text_array(dimension: str, values: NDArray[np.str_]) -> bytes:
    """Describe a vector of text, in one chunk that is not compressed."""
    width = {"length_bytes": values.itemsize}
    return _dump(
        {
            "node_type": "array",
            "shape": values.shape,
            "data_type": {"name": "fixed_length_utf32", "configuration": width},
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": values.shape}},
            "chunk_key_encoding": _KEY_ENCODING,
            "fill_value": "",
            "codecs": _CHECKED_BYTES,
            "dimension_names": [dimension],
            "attributes": {},
        }
    )


def is_array(raw: bytes | None) -> bool:
    """Say whether the content of a `zarr.json` describes an array."""
    try:
        return bool(json.loads(raw or b"")["node_type"] == "array")
    except (ValueError, KeyError, TypeError):
        return False


def native_layout(document: Mapping[str, Any]) -> tuple[Grid | None, ShardGrid | None]:
    """Return an array's chunks and shards; neither if another tool has encoded it."""
    codecs = document["codecs"]
    chunk = file_shape = tuple(document["chunk_grid"]["configuration"]["chunk_shape"])
    if is_sharded := [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        if (sharding.get("index_location"), sharding["index_codecs"]) != ("start", _CHECKED_BYTES):
            return None, None
        codecs, chunk = sharding["codecs"], tuple(sharding["chunk_shape"])
    if (
        [codec["name"] for codec in codecs] != ["bytes", "blosc", "crc32c"]
        or codecs[0].get("configuration", {}).get("endian", "little") != "little"
        or document["chunk_key_encoding"] != _KEY_ENCODING
    ):
        return None, None
    rows = tuple(document["shape"][1:])
    if len(chunk) != len(rows) + 1 or not all(type(n) is int and n > 0 for n in chunk + file_shape):
        raise ValueError("its chunks don't fit its shape")
    first = next((axis for axis, length in enumerate(chunk) if length > 1), len(rows))
    if 0 not in rows and chunk[first + 1 :] != rows[first:]:
        return None, None
    grid = Grid(rows, chunk)
    if not is_sharded:
        return grid, None
    shards = ShardGrid(grid, tuple(a // b for a, b in zip(file_shape, chunk, strict=True)))
    if shards.shape != file_shape:
        raise ValueError("its chunks don't fit its shards")
    return grid, shards


def _dump(document: dict[str, Any]) -> bytes:
    return json.dumps({"zarr_format": 3, **document}, allow_nan=False).encode()
