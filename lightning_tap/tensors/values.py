"""Turning any value into records: dense, sparse, nested and sharded tensors, and all the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.errors import TapError
from lightning_tap.format import tagged
from lightning_tap.format.dtypes import DTYPES
from lightning_tap.format.parts import Shard
from lightning_tap.sink import RecordSink, StreamSink
from lightning_tap.tensors import arrays, shards

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DTYPES = frozenset(getattr(torch, name) for name in DTYPES if hasattr(torch, name))

OnUnsupported = Callable[[str], None] | None


class UnstorableError(TapError):
    """A value has no stored form. The message says why."""


@dataclass(frozen=True, slots=True)
class Prepared:
    """A value as dense tensors: its own record, and those that the record refers to."""

    tensor: Tensor
    is_json: bool = False
    shard: Shard | None = None
    companions: tuple[tuple[str, "Prepared", int], ...] = ()
    """The end of each further stream's name, its value, and how many axes it folds."""


def is_dense(value: object) -> bool:
    """Say whether a value can go to the writer as it is."""
    return (
        type(value) in PLAIN_TYPES
        and isinstance(value, Tensor)
        and value.dtype in _DTYPES
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta)
        and not torch_api.is_functorch_wrapped(value)
    )


def prepare(value: Any, name: str, on_unsupported: OnUnsupported = None) -> Prepared:
    """Prepare a value for the stream `name`. Nothing is recorded yet if this raises.

    An object that has no stored form is an error, or else is told to `on_unsupported` and stored
    as the name of its type.
    """
    if isinstance(value, Prepared):
        return value
    if is_dense(value):
        return Prepared(value)
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return Prepared(arrays.as_tensor(value))
    if isinstance(value, Tensor):
        return _prepare_tensor(value.detach(), name)
    return _prepare_json(value, name, on_unsupported)


def record(
    sink: RecordSink,
    stream: StreamSink,
    value: Prepared,
    call: int = 0,
    repeat: int = 0,
    scale: Tensor | None = None,
) -> None:
    """Record a prepared value. `scale` divides the floating-point tensors in it."""
    for suffix, companion, row_axes in value.companions:
        name = replace(stream.name, name=stream.name.name + suffix)
        other = sink.stream(name, replace(stream.spec, row_axes=row_axes))
        record(sink, other, companion, call, repeat, scale)
    tensor = value.tensor
    if not (tensor.is_floating_point() or tensor.is_complex()):
        scale = None
    stream.append_dense(tensor, call, repeat, scale, value.shard, value.is_json)


def _prepare_tensor(tensor: Tensor, name: str) -> Prepared:
    if tensor.dtype not in _DTYPES:
        raise UnstorableError(f"Zarr has no type that holds {tensor.dtype}")
    if tensor.is_meta:
        raise UnstorableError("a tensor on the meta device has no values")
    if torch_api.is_functorch_wrapped(tensor):
        raise UnstorableError("a tensor inside vmap or a torch.func transform has no own values")
    if tensor.is_nested:
        sizes = torch.tensor([item.shape for item in tensor.unbind()], device="cpu")
        padded = torch.nested.to_padded_tensor(tensor, 0.0)
        return Prepared(padded, companions=(("@sizes", Prepared(sizes), 1),))
    if tensor.is_mkldnn:
        return Prepared(tensor.to_dense())
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo()
        # Not coalesced: that would wait for the GPU, and add in an order of its own.
        parts = {
            "@indices": torch_api.sparse_indices(sparse).T,
            "@values": torch_api.sparse_values(sparse),
        }
        layout = tagged.Sparse(tuple(tensor.shape), *(tagged.Reference(name + e) for e in parts))
        companions = tuple((suffix, Prepared(part), 1) for suffix, part in parts.items())
        return replace(_prepare_json(layout, name, None), companions=companions)
    if shards.is_dtensor(tensor):
        return _prepare_shard(tensor)
    return Prepared(tensor)


def _prepare_shard(tensor: Any) -> Prepared:
    local = tensor.to_local()
    try:
        shard = shards.locate(tensor, local.shape)
    except ValueError as error:
        raise UnstorableError(str(error)) from None
    # Whole on each rank of a mesh that is one of several: the others may well have another value.
    if not shards.is_sharded(tensor) and tensor.device_mesh.size() < dist.get_world_size():
        return Prepared(local)
    return Prepared(local, shard=shard)


def _prepare_json(value: Any, name: str, on_unsupported: OnUnsupported) -> Prepared:
    companions = []

    def stand_in(item: Any, path: tuple[str, ...]) -> object:
        if isinstance(item, np.ndarray) and item.dtype.name not in DTYPES:
            return item.tolist()
        if isinstance(item, Tensor | np.ndarray):
            suffix = "." + ".".join(path)
            companions.append((suffix, prepare(item, name + suffix), 0))
            return tagged.Reference(name + suffix)
        if hasattr(item, "tolist") and not isinstance(item, np.generic):  # a NonTensorStack
            return item.tolist()
        if on_unsupported:
            on_unsupported(type(item).__name__)
            return tagged.Unsupported(type(item).__name__)
        raise UnstorableError(
            f"a {type(item).__name__} can't be stored: give tensors, arrays, numbers and text, "
            "or lists and mappings of them"
        )

    try:
        raw = bytearray(tagged.dumps(value, stand_in))
    except RecursionError:
        raise UnstorableError("it holds itself: leave out the entry that points back") from None
    return Prepared(torch.frombuffer(raw, dtype=torch.uint8), True, None, tuple(companions))
