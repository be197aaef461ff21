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
from lightning_tap.tensors import arrays, dtensor, wrappers
from lightning_tap.tensors.memory import FREED, has_memory, on_cpu_or_cuda
from lightning_tap.tensors.nesting import Omitted

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DTYPES = frozenset(getattr(torch, name) for name in DTYPES if hasattr(torch, name))

_WHOLE_INTEGERS = (torch.quint8, torch.qint8, torch.qint32)
"""The quantized types that don't pack several values into a byte."""
_MASK = "@mask"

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
    is_exact: bool = False
    """Whether a rule's `dtype` must leave it alone, as the scales of a quantized tensor."""


def is_dense(value: object) -> bool:
    """Say whether a value can go to the writer as it is."""
    return (
        type(value) in PLAIN_TYPES
        and isinstance(value, Tensor)
        and value.dtype in _DTYPES
        and value.layout is torch.strided
        and not (value.is_nested or value.is_meta)
        and not torch_api.is_functorch_wrapped(value)
        and (not (value.is_cpu or value.is_cuda) or has_memory(value))
    )


def with_memory(tensor: Tensor) -> Tensor:
    """Return a tensor, unless reading it would crash because its storage was freed."""
    local: Any = tensor
    if dtensor.is_dtensor(tensor):
        local = local.detach().to_local()
    is_plain = local.layout is torch.strided and (local.is_cpu or local.is_cuda)
    is_plain = is_plain and not (local.is_nested or wrappers.is_wrapper(local))
    if is_plain and not torch_api.is_functorch_wrapped(local) and not has_memory(local):
        raise UnstorableError(FREED)
    return tensor


def prepare(
    value: Any, name: str, on_unsupported: OnUnsupported = None, is_state: bool = False
) -> Prepared:
    """Prepare a value for the stream `name`. Nothing is recorded yet if this raises.

    An object that has no stored form is an error, or else is told to `on_unsupported` and stored
    as the name of its type. A state is stored so that it can be loaded again: its quantized
    tensors keep their integers.
    """
    if isinstance(value, Prepared):
        return value
    if is_dense(value):
        return Prepared(value)
    if isinstance(value, Omitted):
        raise UnstorableError(value.reason)
    if isinstance(value, np.ndarray) and (is_numeric(value) or not is_state):
        return _prepare_array(value, name, on_unsupported)
    if isinstance(value, Tensor):
        return _prepare_tensor(value, name, is_state)
    return _prepare_json(value, name, on_unsupported, is_state)


def refer_to(value: Any, record: tagged.Reference) -> object:
    """Return what stands for a value in a structure, given the reference to its record."""
    if not isinstance(value, np.ndarray):
        return record
    is_masked = isinstance(value, np.ma.MaskedArray)
    mask = tagged.Reference(record.stream + _MASK) if is_masked else None
    return tagged.Array(record, mask, None if is_numeric(value) else tagged.Array.layout_of(value))


def is_numeric(value: object) -> bool:
    """Say whether a value is a NumPy array that can be stored like a tensor."""
    return isinstance(value, np.ndarray) and value.dtype.name in DTYPES


def _prepare_array(array: Any, name: str, on_unsupported: OnUnsupported) -> Prepared:
    if is_numeric(array):
        prepared = Prepared(arrays.as_tensor(array))
    else:
        prepared = _prepare_json(_as_lists(array), name, on_unsupported)
    if not isinstance(array, np.ma.MaskedArray):
        return prepared
    mask = _MASK, prepare(np.ma.getmaskarray(array), name + _MASK), min(1, array.ndim)
    return replace(prepared, companions=(*prepared.companions, mask))


def _as_lists(given: Any) -> Any:
    array = np.asarray(given)
    if array.dtype.kind not in "mM":
        return array.tolist()
    # tolist() would give bare integers for nanoseconds.
    return [_as_lists(row) for row in array] if array.ndim else array[()]


def _prepare_quantized(tensor: Tensor, name: str) -> Prepared:
    parts = {"@int_repr": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        rest: tuple[Any, Any, int | None] = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        parts["@scales"] = tensor.q_per_channel_scales()
        parts["@zero_points"] = tensor.q_per_channel_zero_points()
        scales, zero_points = (tagged.Reference(name + suffix) for suffix in list(parts)[1:])
        rest = scales, zero_points, tensor.q_per_channel_axis()
    layout = tagged.Quantized(tagged.Reference(f"{name}@int_repr"), *rest)
    companions = tuple((suffix, Prepared(t, is_exact=True), 0) for suffix, t in parts.items())
    return replace(_prepare_json(layout, name, None), companions=companions)


def _prepare_wrapper(tensor: Tensor, name: str, is_state: bool) -> Prepared:
    """Store the values. A state, and a class that won't give them, also store their parts."""
    inner = dict(wrappers.inner_tensors(tensor))
    try:
        prepared = prepare(wrappers.plain(tensor), name)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # a subclass can refuse anything
        if not inner:
            raise UnstorableError(
                f"a {type(tensor).__name__} has no dequantize(), and can't be copied to a plain "
                f"tensor ({error!r})"
            ) from None
        references = {path: tagged.Reference(f"{name}@{path}") for path in inner}
        prepared = _prepare_json(references, name, None)
    if not (is_state or prepared.is_json):
        return prepared
    companions = [
        (f"@{path}", replace(prepare(part, f"{name}@{path}"), is_exact=True), 0)
        for path, part in inner.items()
    ]
    return replace(prepared, companions=(*prepared.companions, *companions))


def _prepare_tensor(tensor: Tensor, name: str, is_state: bool) -> Prepared:
    if wrappers.is_wrapper(tensor) and not tensor.is_meta:
        return _prepare_wrapper(tensor, name, is_state)
    tensor = with_memory(tensor).detach()
    if not dtensor.is_dtensor(tensor):
        tensor = on_cpu_or_cuda(tensor)
    if tensor.is_quantized:
        if is_state and tensor.dtype in _WHOLE_INTEGERS:
            return _prepare_quantized(tensor, name)
        return Prepared(tensor.dequantize())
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
    if dtensor.is_dtensor(tensor):
        return _prepare_shard(tensor)
    return Prepared(tensor)


def _prepare_shard(tensor: Any) -> Prepared:
    local = wrappers.plain(tensor.to_local())
    try:
        shard = dtensor.locate(tensor, local.shape)
    except ValueError as error:
        raise UnstorableError(str(error)) from None
    # Whole on each rank of a mesh that is one of several: the others may well have another value.
    if not dtensor.is_sharded(tensor) and tensor.device_mesh.size() < dist.get_world_size():
        return Prepared(local)
    return Prepared(local, shard=shard)


def _prepare_json(
    value: Any, name: str, on_unsupported: OnUnsupported, is_state: bool = False
) -> Prepared:
    companions: dict[str, Prepared] = {}

    def encode_other(item: Any, path: tuple[str, ...]) -> object:
        if isinstance(item, np.ndarray) and not is_numeric(item):
            mask = np.ma.getmaskarray(item) if isinstance(item, np.ma.MaskedArray) else None
            return tagged.Array(_as_lists(item), mask, tagged.Array.layout_of(item))
        if isinstance(item, Tensor | np.ndarray):
            suffix = "." + ".".join(path)
            while suffix in companions:  # the keys 1 and "1" are spelled alike
                suffix += "_"
            companions[suffix] = prepare(item, name + suffix, on_unsupported, is_state)
            return refer_to(item, tagged.Reference(name + suffix))
        if isinstance(item, torch.dtype | torch.device):
            return tagged.TorchObject(type(item).__name__, str(item).removeprefix("torch."))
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
        raw = bytearray(tagged.dumps(value, encode_other))
    except tagged.NestingError as error:
        raise UnstorableError(str(error)) from None
    except RecursionError:  # an array of objects makes new lists each time that it is met
        raise UnstorableError("it holds itself: leave out the entry that points back") from None
    others = tuple((suffix, companion, 0) for suffix, companion in companions.items())
    return Prepared(torch.frombuffer(raw, dtype=torch.uint8), True, None, others)
