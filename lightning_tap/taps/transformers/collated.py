"""Telling whether a Trainer gives the model the rows that its collator made."""

from typing import Any

from torch import Tensor

from lightning_tap.tensors import nesting
from lightning_tap.tensors.values import is_dense


class CollatedBatch:
    """A batch's tensors, from before a Trainer's subclass could replace them."""

    def __init__(self, batch: Any, id_path: str | None) -> None:
        self._id_path = id_path
        self._tensors = self._tensors_of(batch)

    def has_same_rows(self, inputs: Any) -> bool:
        """Say whether some tensor besides the ids is still the collator's, and so are the rows."""
        prepared = self._tensors_of(inputs)
        pairs = [(old, prepared[path]) for path, old in self._tensors.items() if path in prepared]
        return not prepared or any(_has_same_rows(*pair) for pair in pairs)

    def _tensors_of(self, batch: Any) -> dict[str, Tensor]:
        leaves = nesting.tensors(batch)
        return {path: x for path, x in leaves if path != self._id_path and is_dense(x) and x.ndim}


def _has_same_rows(old: Tensor, new: Tensor) -> bool:
    if old.device != new.device:  # Only a loader that Accelerate hasn't prepared leaves it there.
        return old.shape == new.shape
    return (old.data_ptr(), len(old), old.stride(0)) == (new.data_ptr(), len(new), new.stride(0))
