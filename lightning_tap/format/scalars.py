"""The tags of tagged JSON for single values: numbers, bytes, paths, times, UUIDs and enums."""

import base64
import datetime
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID

import numpy as np

from lightning_tap.errors import escape_controls

SCALAR_TYPES = (
    *(complex, bytearray, io.BytesIO, PurePath, UUID, Decimal, Enum),
    *(datetime.date, datetime.time, datetime.timedelta),
)

SampleId = int | str | PurePath | UUID | datetime.date | np.datetime64
"""What can say which sample a row is."""

_PATHS = {"local": Path, "posix": PurePosixPath, "windows": PureWindowsPath}


@dataclass(frozen=True, eq=False)
class EnumMember:
    """Stands for a member of an enum whose class is not loaded. It equals the real member."""

    module: str
    type_name: str
    name: str

    def __eq__(self, other: object) -> bool:
        if isinstance(other, EnumMember):
            return vars(self) == vars(other)
        return isinstance(other, Enum) and _describe(other) == [*vars(self).values()]

    def __hash__(self) -> int:
        return hash(self.name)  # as Enum does

    def __repr__(self) -> str:
        return escape_controls(f"{self.type_name}.{self.name}")


def encode(item: Any) -> object | None:
    """Return the JSON of a single value, or None if it has no tag."""
    match item:
        case float():
            return item if math.isfinite(item) else {"$float": str(float(item))}
        case complex():
            return {"$complex": [encode(item.real), encode(item.imag)]}
        case bytes():
            return {"$bytes": _base64(item)}
        case bytearray():
            return {"$bytearray": _base64(item)}
        case io.BytesIO() if not item.closed:
            return {"$bytes_io": [_base64(item.getvalue()), item.tell()]}
        case PurePath() if type(item).__module__.partition(".")[0] != "pathlib":
            return str(item)  # a subclass may stand for a URL, which Path would change
        case Path():
            return {"$path": ["local", item.as_posix()]}
        case PurePath():
            return {
                "$path": ["windows" if isinstance(item, PureWindowsPath) else "posix", str(item)]
            }
        case UUID():
            return {"$uuid": str(item)}
        case Decimal():
            return {"$decimal": str(item)}
        case Enum():
            return {"$enum": _describe(item)}
        case EnumMember():
            return {"$enum": [*vars(item).values()]}
        case np.datetime64() | np.timedelta64():
            return {"$numpy_time": [item.dtype.name, int(item.astype(np.int64))]}
        case datetime.datetime() | datetime.timedelta() if _needs_numpy(item):
            return encode(item.to_numpy())  # type: ignore[union-attr]
        case datetime.datetime():
            return {"$datetime": item.isoformat()}
        case datetime.date():
            return {"$date": item.isoformat()}
        case datetime.time():
            return {"$time": item.isoformat()}
        case datetime.timedelta():
            return {"$timedelta": [item.days, item.seconds, item.microseconds]}
    return None


def _base64(raw: bytes | bytearray) -> str:
    return base64.b64encode(raw).decode()


def _needs_numpy(item: Any) -> bool:
    """Tell a time of pandas that Python's types can't hold: it has nanoseconds, or is NaT."""
    return bool(getattr(item, "nanosecond", 0) or getattr(item, "nanoseconds", 0))


def _describe(member: Enum) -> list[str]:
    return [type(member).__module__, type(member).__qualname__, str(member.name)]


def _enum_member(content: list[str]) -> object:
    """Find a member among the enums that this process has defined. Nothing is imported."""
    module, type_name, name = content
    classes: list[Any] = [Enum]
    for cls in classes:  # grows on the way
        classes += type.__subclasses__(cls)
    named = {cls for cls in classes if (cls.__module__, cls.__qualname__) == (module, type_name)}
    members = [cls.__members__[name] for cls in named if name in cls.__members__]
    return members[0] if len(members) == 1 else EnumMember(module, type_name, name)


def _bytes_io(content: list[Any]) -> io.BytesIO:
    buffer = io.BytesIO(base64.b64decode(content[0]))
    buffer.seek(content[1])
    return buffer


def _numpy_time(content: list[Any]) -> object:
    if (dtype := np.dtype(content[0])).kind not in "mM":
        raise ValueError(f"{dtype} is not a dtype for times")
    return np.int64(content[1]).view(dtype)


DECODERS: dict[str, Callable[[Any], object]] = {
    "$float": float,
    "$complex": lambda content: complex(*content),
    "$bytes": base64.b64decode,
    "$bytearray": lambda content: bytearray(base64.b64decode(content)),
    "$bytes_io": _bytes_io,
    "$path": lambda content: _PATHS[content[0]](content[1]),
    "$uuid": UUID,
    "$decimal": Decimal,
    "$enum": _enum_member,
    "$numpy_time": _numpy_time,
    "$datetime": datetime.datetime.fromisoformat,
    "$date": datetime.date.fromisoformat,
    "$time": datetime.time.fromisoformat,
    "$timedelta": lambda content: datetime.timedelta(*content),
}
