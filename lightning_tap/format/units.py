"""What a marker says about the axis along which a layer's output has its units."""

from collections.abc import Iterable, Sequence

UNITS = "units"
"""The key in a marker's `extra` of a mapping from each layer to its possible [axis, length]."""


def unit_axis_of(shape: Sequence[int], candidates: Iterable[Sequence[int]]) -> int | None:
    """Return the axis of an output's units, or None if the model and the shape leave it open."""
    if len(shape) < 3:
        return 1 if len(shape) == 2 else None
    axes = {axis % len(shape) for axis, length in candidates if shape[axis] == length}
    return axes.pop() if len(axes) == 1 else None
