"""Tagged JSON: strict JSON that keeps tuples, keys that are not text, infinities, paths and times.

A tagged value is an object with one key, which starts with "$". Decoding builds only a fixed set of
types and imports nothing, so a stranger's run can't make it run code.
"""

import dataclasses
import functools
import json
import operator
from collections import Counter, namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from lightning_tap.format import scalars

MAX_DEPTH = 64
"""How many containers may lie inside each other."""
TOO_DEEP = f"it lies inside more than {MAX_DEPTH} containers: make the value flatter"

_MAX_REVISITS = 20_000
"""How often one value may lead again to a container that holds containers."""
_CONTAINERS = (list, tuple, set, frozenset, Mapping, SimpleNamespace)

_Path = tuple[str, ...]


class NestingError(ValueError):
    """A value is nested in a way that can't be written out. The message says how."""


@dataclass(frozen=True)
class Reference:
    """Stands for the record of another stream that has the same step, call and repeat."""

    stream: str


@dataclass(frozen=True)
class Sparse:
    """A sparse tensor in coordinate form: indices are (count, sparse axes)."""

    shape: tuple[int, ...]
    indices: Any
    values: Any


@dataclass(frozen=True)
class Quantized:
    """A tensor whose values are (integers - zero_point) * scale, for each index along `axis`."""

    integers: Any
    scale: Any
    zero_point: Any
    axis: int | None


@dataclass(frozen=True)
class Array:
    """A NumPy array. One of text, times or objects has nested lists as `data`, and a `layout`."""

    data: Any
    mask: Any = None
    layout: tuple[Any, tuple[int, ...]] | None = None
    """The description of its dtype, and its shape."""

    @staticmethod
    def layout_of(array: Any) -> tuple[Any, tuple[int, ...]]:
        """Describe an array whose type Zarr doesn't hold."""
        return "T" if array.dtype.kind == "T" else dtype_to_descr(array.dtype), array.shape

    def to_numpy(self) -> Any:
        """Build the array, once `data` and `mask` hold values."""
        array = self.data
        if self.layout:
            array = np.empty(self.layout[1], descr_to_dtype(self.layout[0]))
            for index in np.ndindex(array.shape):
                array[index] = functools.reduce(operator.getitem, index, self.data)
        return array if self.mask is None else np.ma.masked_array(array, self.mask)

    def unwrapped(self) -> Any:
        """Return the data alone. Times, which have no other form, come as an array."""
        is_time = self.layout and descr_to_dtype(self.layout[0]).kind in "mM"
        return self.to_numpy() if is_time and not isinstance(self.data, Reference) else self.data


@dataclass(frozen=True)
class TorchObject:
    """A "dtype" or a "device" of torch, by its name."""

    kind: str
    name: str


@dataclass(frozen=True)
class Unsupported:
    """Stands for an object that could not be stored."""

    type_name: str


class _Encoder:
    def __init__(self, other: Callable[[Any, _Path], object]) -> None:
        self._other = other
        self._inside: set[int] = set()
        self._nested: dict[int, object] = {}
        """The containers that have been seen to hold containers."""
        self._visits = self._revisits = 0

    def encode(self, item: Any, path: _Path) -> object:
        if type(item) in (dict, list, tuple):  # these would fail some thirty tests below first
            return self._guarded(item, path)
        match item:
            case None | bool() | int() | str():
                return item
            case Reference():
                return {"$record": item.stream}
            case np.generic() if item.dtype.kind in "biufc" and item.dtype.char not in "gG":
                return self.encode(item.item(), path)
        if (scalar := scalars.encode(item)) is not None:
            return scalar
        match item:
            case Sparse():
                return {"$sparse": self._each((item.shape, item.indices, item.values), path)}
            case Quantized():
                return {"$quantized": [self.encode(part, path) for part in vars(item).values()]}
            case Array():
                data, mask = self.encode(item.data, path), self.encode(item.mask, (*path, "mask"))
                return {"$array": [data, mask, self.encode(item.layout, ())]}
            case TorchObject():
                return {"$torch": [item.kind, item.name]}
            case Unsupported():
                return {"$unsupported": item.type_name}
        if isinstance(item, _CONTAINERS) or _is_dataclass(item):
            return self._guarded(item, path)
        return self.encode(self._other(item, path), path)

    def _guarded(self, item: Any, path: _Path) -> object:
        if id(item) in self._inside:
            raise NestingError("it holds itself: leave out the entry that points back")
        if len(path) >= MAX_DEPTH:
            raise NestingError(f"part of {TOO_DEEP}")
        self._revisits += id(item) in self._nested
        if self._revisits > _MAX_REVISITS:
            raise NestingError("it holds the same containers too many times: store each one once")
        visits = self._visits = self._visits + 1
        self._inside.add(id(item))
        encoded = self._container(item, path)
        self._inside.remove(id(item))
        if self._visits > visits:
            self._nested[id(item)] = item
        return encoded

    def _container(self, item: Any, path: _Path) -> object:
        match item:
            case list():
                return self._each(item, path)
            case tuple() if hasattr(item, "_fields"):
                return {"$fields": self._fields(zip(item._fields, item, strict=True), path)}
            case tuple():
                return {"$tuple": self._each(item, path)}
            case set() | frozenset():
                return {"$set": self._each(item, path)}
            case Mapping() if not isinstance(item, Counter) and all(map(_is_plain_key, item)):
                return self._fields(item.items(), path)
            case Mapping():
                pairs = [
                    [self._key(key, path), self.encode(value, (*path, str(key)))]
                    for key, value in item.items()
                ]
                return {"$counter" if isinstance(item, Counter) else "$dict": pairs}
            case SimpleNamespace():
                return {"$namespace": self._container(vars(item), path)}
        named = ((field.name, getattr(item, field.name)) for field in dataclasses.fields(item))
        return {"$fields": self._fields(named, path)}

    def _key(self, key: Any, path: _Path) -> object:
        encoded = self.encode(key, path)
        if isinstance(encoded, dict) and "$unsupported" in encoded:
            return {"$unsupported": f"{encoded['$unsupported']} {key}"}  # keeps keys distinct
        return encoded

    def _fields(self, items: Any, path: _Path) -> dict[str, object]:
        return {key: self.encode(item, (*path, key)) for key, item in items}

    def _each(self, items: Any, path: _Path) -> list[object]:
        return [self.encode(item, (*path, str(i))) for i, item in enumerate(items)]


def dumps(value: object, other: Callable[[Any, _Path], object]) -> bytes:
    """Encode `value`. `other(item, path)` gives a stand-in for each item that has no tag."""
    encoded = _Encoder(other).encode(value, ())
    return json.dumps(encoded, separators=(",", ":"), allow_nan=False).encode()


def loads(
    raw: bytes,
    record: Callable[[str], object] = Reference,
    sparse: Callable[..., object] = Sparse,
    quantized: Callable[..., object] = Quantized,
    torch_object: Callable[[str, str], object] = TorchObject,
    array: Callable[[Array], object] = Array.unwrapped,
) -> Any:
    """Decode. The functions give the values for the tags of the same names."""
    tags: dict[str, Callable[[Any], object]] = {
        **scalars.DECODERS,
        "$record": record,
        "$sparse": lambda content: sparse(*content),
        "$quantized": lambda content: quantized(*content),
        "$array": lambda content: array(Array(*content)),
        "$torch": lambda content: torch_object(*content),
        "$unsupported": Unsupported,
        "$fields": named_tuple,
        "$namespace": lambda content: SimpleNamespace(**content),
        "$tuple": tuple,
        "$set": set,
        "$dict": _dictionary,
        "$counter": lambda content: Counter(_dictionary(content)),
    }

    def untag(item: dict[str, Any]) -> object:
        tag = next(iter(item), "")
        return tags[tag](item[tag]) if len(item) == 1 and tag in tags else item

    return json.loads(raw, object_hook=untag)


def placeholder_in(value: Any) -> str | None:
    """Return the type of an object that a decoded value lacks, if there is one."""
    if isinstance(value, Unsupported | scalars.EnumMember):
        return value.type_name
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    elif isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.tolist()
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return next(filter(None, map(placeholder_in, value)), None)
    return None


def _dictionary(pairs: list[list[Any]]) -> dict[Any, Any]:
    return {frozenset(key) if isinstance(key, set) else key: value for key, value in pairs}


def _is_dataclass(item: object) -> bool:
    return dataclasses.is_dataclass(item) and not isinstance(item, type)


def _is_plain_key(key: object) -> bool:
    return isinstance(key, str) and not key.startswith("$")


def named_tuple(fields: dict[str, Any]) -> object:
    """Stand in for a named tuple or a dataclass. A name that is no identifier is replaced."""
    return namedtuple("Fields", list(fields), rename=True)(*fields.values())
