"""The setting `sample_id`: recording which sample each row of a batch is."""

from collections.abc import Collection, Mapping
from contextlib import suppress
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
_OTHER_ROWS = (
    "The Trainer gives the model other tensors after the collator, so it may have reordered or "
    "repeated the rows, as GRPO does. If it doesn't, make that change in the collator"
)


def is_list_of_samples(batch: Any) -> bool:
    """Say whether a batch is a list of mappings, as a collator leaves it that stacks nothing."""
    return isinstance(batch, list | tuple) and bool(batch) and isinstance(batch[0], Mapping)


class SampleIdRecorder(Kind):
    """Records the ids at every step, due or not, or else a repeated sample would go unnoticed."""

    def __init__(self, path: str, stages: Collection[str], router: StreamRouter) -> None:
        self.count: int | None = None
        """The number of ids in this step's batch, if it has any."""
        self._path, self._stages, self._router = path, stages, router
        self._ids: Tensor | list[SampleId] | None = None
        self._has_found_ids = False
        self._warned_stages: set[str] = set()

    def before_forward(self, batch: Any) -> None:
        """Find a batch's ids, which a trainer may take out of it before the model gets it.

        Raises:
            ConfigError: The first training batch has none. Later on, that is only a warning.
        """
        self.count = self._ids = None
        if self._router.stage not in self._stages:
            return
        try:
            self._ids, self._has_found_ids = _ids_of(batch, self._path), True
        except ValueError as error:
            message = f"sample_id={self._path!r}: {error}"
            if self._router.stage == "train" and not self._has_found_ids:
                raise ConfigError(message) from None
            self._warn(message)

    def on_inputs(self, inputs: Any, has_same_rows: bool) -> None:
        """Record the ids, if they still name the rows."""
        ids, self._ids = self._ids, None
        if ids is None:
            return
        if has_same_rows:
            self._router.route(STRUCTURE, "sample_id", None).record(ids)
            self.count = len(ids)
        else:
            self._warn(_OTHER_ROWS)

    def _warn(self, reason: str) -> None:
        if (stage := self._router.stage) not in self._warned_stages:
            self._warned_stages.add(stage)
            warn(f"A {stage} step has no sample ids. {reason}")


def _value_at(value: Any, path: str) -> Any:
    """Follow a path. A list of samples that it doesn't index gives each sample's value.

    Raises:
        KeyError: There is no such path.
    """
    if not path:
        return value
    for key, child in nesting.children(value) or ():
        if path == key or path.startswith(f"{key}."):
            with suppress(KeyError):  # A key may have a dot in it.
                return _value_at(child, path[len(key) + 1 :])
    if isinstance(value, list | tuple) and value:
        return [_value_at(sample, path) for sample in value]
    raise KeyError(path)


def _find_ids(batch: Any, path: str) -> Any:
    if batch is None:
        raise ValueError("the step has no batch: write recorder.step(batch)")
    if path == "0" and [own for own, _ in nesting.leaves(batch)] == [""]:
        return batch
    try:
        return _value_at(batch, path)
    except KeyError:
        example = batch[0] if is_list_of_samples(batch) else batch
        paths = [own or "0" for own, _ in nesting.leaves(example)]
        raise ValueError(f"the batch has no such path: write one of {paths}") from None


def _ids_of(batch: Any, path: str) -> Tensor | list[SampleId]:
    """Return the ids as a vector or, if any is no integer or too large for int64, as a list."""
    ids = _find_ids(batch, path)
    if isinstance(ids, list | tuple) and ids and all(isinstance(each, Tensor) for each in ids):
        if wrong := [each for each in ids if each.numel() != 1]:
            raise ValueError(f"one has the shape {tuple(wrong[0].shape)}: give each sample one id")
        ids = torch.cat([each.reshape(1) for each in ids])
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
