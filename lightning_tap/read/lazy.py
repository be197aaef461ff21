"""A stream's rows as a Dask array."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import ConfigError, require_extra
from lightning_tap.read.records import Records
from lightning_tap.read.rows import Rows

if TYPE_CHECKING:
    import dask.array


def to_dask(rows: Rows, block_size: int | str | None) -> "dask.array.Array":
    """Make a task for each block of rows. A task carries only its own steps of the index."""
    require_extra("to_dask", "dask", "dask")
    import dask.array
    from dask.base import tokenize

    row_bytes = max(1, math.prod(rows.row_shape) * rows.dtype.itemsize)
    cuts = _cuts(rows, max(1, _block_bytes(block_size) // row_bytes))
    meta = np.empty((0, *rows.row_shape), rows.dtype)
    if not len(rows):
        return dask.array.from_array(meta)
    source = rows.source
    versions = [(part.store.path, part.path, tuple(part.entry)) for part in source.parts]
    # The same rows get the same name, and a run that was overwritten gets another.
    name = f"read-{tokenize(versions, source.table, cuts)}"
    graph = {}
    for number, (start, stop) in enumerate(pairwise(cuts)):
        records, first = rows.around(start, stop)
        records = replace(records, partial_steps=(), removed={}, masks={})
        task = partial(_read, records, start - first, stop - first)
        graph[name, number, *[0] * len(rows.row_shape)] = (task,)
    chunks = (tuple(np.diff(cuts).tolist()), *((length,) for length in rows.row_shape))
    return dask.array.Array(graph, name, chunks, meta=meta)


def _block_bytes(given: int | str | None) -> int:
    import dask.config
    from dask.utils import parse_bytes

    try:
        size = parse_bytes(dask.config.get("array.chunk-size") if given is None else given)
    except (ValueError, TypeError, AttributeError, OverflowError):
        size = 0
    if size < 1 or isinstance(given, bool):
        raise ConfigError(f"block_size={given!r}: write a number of bytes, or text such as '64MiB'")
    return size


def _cuts(rows: Rows, block_rows: int) -> list[int]:
    cuts = [0]
    while (limit := cuts[-1] + block_rows) < len(rows):
        aligned = rows.map.cut_before(limit)
        cuts.append(aligned if aligned > cuts[-1] else limit)
    return [*cuts, len(rows)]


def _read(records: Records, start: int, stop: int) -> NDArray[Any]:
    return Rows(records)[start:stop]
