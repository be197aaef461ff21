"""Rows of a TensorDict that is memory-mapped, in memory or on a GPU."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_non_tensor
from torch import Tensor

from lightning_tap.errors import ConfigError
from lightning_tap.replay.gather import bits_of, gather
from lightning_tap.replay.order import Permutation
from lightning_tap.replay.sources import Epoch, Fill, RowSource
from lightning_tap.write import transfer

Key = tuple[str, ...]

_ROWS = ("",)  # the key for the row numbers, if `finish` needs them


class TensorSource(RowSource):
    """Gathers each entry of a batch in bulk, and never copies the whole.

    For data on a GPU the readers work out only the row numbers, and the gather runs there.
    """

    def __init__(self, data: Mapping[Any, Any], row_axes: int, where: str | Key | None) -> None:
        self._data, self._row_axes = data, row_axes
        entries = dict(_entries(data))
        tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Tensor)}
        self._others = {key: entry for key, entry in entries.items() if key not in tensors}
        most = max((tensor.ndim for tensor in tensors.values()), default=0)
        if not 0 < row_axes <= most:
            raise ConfigError(
                f"row_axes={row_axes}, but the tensors have at most {most} axes: give tensors "
                "whose first axis counts rows, and a row_axes from 1 up to their number of axes"
            )
        self._leading = next(t for t in tensors.values() if t.ndim >= row_axes).shape[:row_axes]
        self._inner = tuple(getattr(data, "batch_size", ())[row_axes:])
        devices = {tensor.device for tensor in tensors.values()}
        if len(devices) > 1:
            raise ConfigError(
                f"the tensors are on {sorted(map(str, devices))}: move them to one device"
            )
        self.device = devices.pop()
        self._on_host = self.device.type == "cpu" and not transfer.runtime_for(self.device)
        if self._others and not (self._on_host and row_axes == 1):
            raise ConfigError(
                f"{_shown(next(iter(self._others)))} is not a tensor, which works only on the CPU "
                "and with row_axes=1: leave it out, with exclude()"
            )
        self._kept = None if where is None else self._rows_where(where)
        self.rows = math.prod(self._leading) if self._kept is None else len(self._kept)

        row_specs = {
            key: (rows.dtype, tuple(rows.shape[1:])) for key, (rows, _) in self._flat.items()
        }
        numbers = {_ROWS: (torch.int64, ())}
        if not self._on_host:
            self.row_specs = numbers
        elif self._others:
            self.row_specs = row_specs | numbers
        else:
            self.row_specs = row_specs

    def __getstate__(self) -> dict[str, Any]:
        # A memory-mapped tensor goes to another process by its name, but a view of it by value.
        return {key: value for key, value in vars(self).items() if key != "_flat"}

    @cached_property
    def _flat(self) -> dict[Key, tuple[Tensor, int]]:
        """Each tensor as rows, and over how many of the loader's rows each is repeated."""
        flat = {}
        for key, tensor in _entries(self._data):
            if key in self._others:
                continue
            axes = min(tensor.ndim, self._row_axes)
            if tensor.shape[:axes] != self._leading[:axes]:
                raise ConfigError(
                    f"{_shown(key)} has the shape {tuple(tensor.shape)}, but the rows are "
                    f"{tuple(self._leading)}: lower row_axes, or leave it out"
                )
            try:
                rows = tensor.detach().view(math.prod(tensor.shape[:axes]), *tensor.shape[axes:])
            except RuntimeError:
                raise ConfigError(
                    f"folding {_shown(key)} into rows would copy it: call contiguous() first"
                ) from None
            flat[key] = rows.as_subclass(Tensor), math.prod(self._leading[axes:])
        return flat

    def _rows_where(self, where: str | Key) -> Tensor:
        key = where if isinstance(where, tuple) else (where,)
        if key not in self._flat or self._flat[key][0].ndim > 1:
            raise ConfigError(
                f"where={where!r}: give the key of a tensor that has one value a row, or raise "
                f"row_axes. The keys are {', '.join(map(_shown, self._flat))}"
            )
        mask, repeats = self._flat[key]
        if mask.dtype.is_signed and not bool((mask >= 0).all()):
            raise ConfigError(
                f"where={where!r} holds negative numbers or NaN: give a mask that is 0 for the "
                "rows to drop, and positive for the rows to keep"
            )
        return mask.cpu().bool().repeat_interleave(repeats).nonzero().view(-1)

    @contextmanager
    def open(self, epoch: Epoch) -> Iterator[Fill]:
        order = epoch.seeds and Permutation(self.rows, *epoch.seeds)
        first, flat = epoch.share.first, self._flat

        def fill(start: int, stop: int, out: dict[Any, Tensor]) -> None:
            span = first + start, first + stop
            rows = torch.from_numpy(order.take(*span)) if order else torch.arange(*span)
            if self._kept is not None:
                rows = self._kept[rows]
            for key, target in out.items():
                if key == _ROWS:
                    target.copy_(rows)
                else:
                    source, repeats = flat[key]
                    gather(source, _source_rows(rows, repeats), target, epoch.threads)

        yield fill

    def finish(self, filled: dict[Any, Tensor], cuda: transfer.Cuda | None) -> TensorDict:
        first, rows = next(iter(filled.values())), filled.pop(_ROWS, None)
        if rows is not None and not self._on_host:
            for key, (source, repeats) in self._flat.items():
                bits, own = bits_of(source), _source_rows(rows, repeats)
                found = cuda.gather(bits, own) if cuda else bits.index_select(0, own)
                filled[key] = found.view(source.dtype)
        batch = TensorDict(filled, [len(first), *self._inner], device=first.device)
        for key, entry in self._others.items():
            assert rows is not None
            batch[key] = entry[rows.cpu()]
        return batch


def _entries(data: Mapping[Any, Any], path: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(data, LazyStackedTensorDict):
        raise ConfigError("a lazy stack can't be gathered in one go: call contiguous() first")
    for name, entry in data.items():
        key = (*path, *(name if isinstance(name, tuple) else (name,)))
        if isinstance(entry, Tensor) and (entry.is_nested or entry.layout != torch.strided):
            raise ConfigError(f"{_shown(key)} is a nested or sparse tensor: make it a dense one")
        if isinstance(entry, Tensor) or is_non_tensor(entry):
            yield key, entry
        elif isinstance(entry, Mapping):
            yield from _entries(entry, key)
        else:
            raise ConfigError(
                f"{_shown(key)} is a {type(entry).__name__}: give tensors alone, or streams "
                "alone, as in {'x': run['train/output/blocks.3']}"
            )


def _source_rows(rows: Tensor, repeats: int) -> Tensor:
    return rows if repeats == 1 else rows // repeats


def _shown(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)
