"""What the loader asks of a source of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Event
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_tap.replay.order import RankSlice
from lightning_tap.write.transfer import Cuda, RowSpecs

Fill = Callable[[int, int, dict[Any, Tensor]], None]
"""Writes the rows from a start to a stop of a rank's share into contiguous host tensors."""


@dataclass(frozen=True)
class Epoch:
    """One rank's pass over its share, from the row `start` on. Without `seeds`, it is in order."""

    share: RankSlice
    start: int
    seeds: tuple[int, ...] | None
    threads: int
    cancelled: Event
    """Set when the loop is left, so that a `Fill` with much to do gives up."""


class RowSource(ABC):
    """Rows that reader threads put into batches."""

    rows: int
    row_specs: RowSpecs
    """What a `Fill` writes."""
    device = torch.device("cpu")
    """The device on which `finish` needs those tensors. The CPU stands for any device."""
    is_sequential = False
    """Whether batches must be filled one after the other."""
    pool_rows = 0
    """How many rows are shuffled at a time, if not all."""

    @abstractmethod
    def open(self, epoch: Epoch) -> AbstractContextManager[Fill]:
        """Begin an epoch. The context is left only when no `Fill` is under way."""

    def finish(self, filled: dict[Any, Tensor], cuda: Cuda | None) -> TensorDict:
        """Make a batch from the filled tensors. This runs on the thread that takes the batch."""
        first = next(iter(filled.values()))
        return TensorDict(filled, [len(first)], device=first.device)
