"""An array that another tool has rewritten, read through stock zarr."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format.arrays import ArrayFiles, BadFileError
from lightning_tap.format.chunks import Grid
from lightning_tap.format.nodes import METADATA
from lightning_tap.store import Store

_FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 << 12, 1 << 24


class RewrittenArray:
    """Presents an array with any chunks and codecs as one whose chunks are runs of elements."""

    def __init__(self, store: Store, files: ArrayFiles) -> None:
        import zarr

        self._path, self._shape, self._dtype = files.path, files.shape, files.dtype
        try:
            self._array = zarr.open_array(store.for_zarr(), path=files.path, mode="r")
        except Exception as error:
            raise BadFileError(files.path, f"can't be read: {error}") from None
        # The shortest run of elements that holds one of the stored chunks.
        chunks = self._array.chunks
        axis = next((axis for axis, length in enumerate(chunks) if length > 1), 0)
        elements = chunks[axis] * math.prod(self._shape[axis + 1 :])
        self.grid = Grid.fit(self._shape[1:], min(max(elements, _FEWEST_ELEMENTS), _MOST_ELEMENTS))

    def read_chunk(self, number: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Return the elements of a chunk of `grid`."""
        first, size = self.grid.span(number)
        corner, rest = [], first
        for length in self._shape[:0:-1]:
            rest, index = divmod(rest, length)
            corner.append(index)
        ends = zip([rest, *reversed(corner)], self.grid.chunk_shape, strict=True)
        try:
            values = np.asarray(self._array[tuple(slice(low, low + n) for low, n in ends)])
        except Exception as error:
            problem = f"can't be read: {error}"
            raise BadFileError(self._path, problem, (first, first + size)) from None
        out = np.zeros(self.grid.chunk_size, self._dtype) if out is None else out
        out[: values.size] = values.reshape(-1)
        return out


def read_box(store: Store, path: str, corner: Sequence[int], shape: Sequence[int]) -> NDArray[Any]:
    """Read a box of an array. `corner` says where it starts along the first few axes."""
    import zarr

    box = tuple(slice(low, low + length) for low, length in zip(corner, shape, strict=False))
    try:
        values = np.asarray(zarr.open_array(store.for_zarr(), path=path, mode="r")[box])
    except Exception as error:
        raise BadFileError(path, f"can't be read: {error}") from None
    if values.shape != tuple(shape):
        raise BadFileError(f"{path}/{METADATA}", "gives another shape than was committed")
    return values
