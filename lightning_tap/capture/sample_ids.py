"""The setting `sample_id`: recording which sample each row of a batch is."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tap.capture.kind import Kind
from lightning_tap.capture.router import StreamRouter
from lightning_tap.errors import ConfigError, warn
from lightning_tap.format.names import STRUCTURE
from lightning_tap.format.scalars import SampleId
from lightning_tap.tensors import nesting

_INT64 = np.iinfo(np.int64)


class SampleIdRecorder(Kind):
    """Records the ids at every step, due or not, or else a repeated sample would go unnoticed."""

    def __init__(self, path: str, stages: Collection[str], router: StreamRouter) -> None:
        self.count: int | None = None
        """The number of ids in this step's batch, if it has any."""
        self._path, self._stages, self._router = path, stages, router
        self._has_recorded = False
        self._warned_stages: set[str] = set()

    def before_forward(self, batch: Any) -> None:
        """Record a batch's ids.

        Raises:
            ConfigError: The first training batch has none. Later on, that is only a warning.
        """
        self.count = None
        if self._router.stage not in self._stages:
            return
        try:
            ids = _ids_of(batch, self._path)
        except ValueError as error:
            message, stage = f"sample_id={self._path!r}: {error}", self._router.stage
            if stage == "train" and not self._has_recorded:
                raise ConfigError(message) from None
            if stage not in self._warned_stages:
                self._warned_stages.add(stage)
                warn(f"A {stage} step has no sample ids. {message}")
            return
        self._has_recorded = True
        self._router.route(STRUCTURE, "sample_id", None).record(ids)
        self.count = len(ids)


def _ids_of(batch: Any, path: str) -> Tensor | list[SampleId]:
    """Return the ids as a vector or, if any is no integer or too large for int64, as a list."""
    if batch is None:
        raise ValueError("the step has no batch: write recorder.step(batch)")
    leaves = {own or "0": leaf for own, leaf in nesting.leaves(batch)}
    if path not in leaves:
        raise ValueError(f"the batch has no such path: write one of {list(leaves)}")
    ids = leaves[path]
    if isinstance(ids, Tensor | np.ndarray):
        if not ids.ndim or np.prod(ids.shape[1:]) != 1:
            raise ValueError(f"it has the shape {tuple(ids.shape)}: give each sample one id")
        ids = ids.reshape(-1)
    if isinstance(ids, Tensor):
        if ids.is_floating_point() or ids.is_complex():
            raise ValueError(f"it holds {ids.dtype}: give ids as integers or text")
        return ids
    if not isinstance(ids, list | tuple | np.ndarray):
        raise ValueError(f"it is a {type(ids).__name__}: give a tensor or a list of ids")
    values = [each.item() if isinstance(each, np.number | np.bool_) else each for each in ids]
    if wrong := [each for each in values if not isinstance(each, SampleId)]:
        raise ValueError(f"it holds a {type(wrong[0]).__name__}: give ids as integers or text")
    if all(isinstance(each, int) and _INT64.min <= each <= _INT64.max for each in values):
        return torch.tensor(values, dtype=torch.int64, device="cpu")
    return values
