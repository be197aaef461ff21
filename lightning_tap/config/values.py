"""The types of single settings, which take a value in the forms that people write it."""

import os
import pkgutil
import re
from collections.abc import Callable, Set
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
)

from lightning_tap.errors import did_you_mean

StageName = Literal["train", "val", "test", "predict", "probe"]
KindName = Literal[
    "input",
    "output",
    "input_grad",
    "output_grad",
    "param_grad",
    "sample_grad_norm",
    "update",
    "state_dict",
    "optimizer",
    "rng",
    "batch",
    "loss",
    "custom",
]
CompressionName = Literal["auto", "fast", "small", "none"]
ModeName = Literal["create", "append", "overwrite"]
OnErrorName = Literal["raise", "warn"]
ParametersName = Literal["all", "trainable"]
CastName = Literal["bfloat16", "float16"]
STAGES: tuple[str, ...] = get_args(StageName)
PROBE = "probe"
LOOP_STAGES = tuple(stage for stage in STAGES if stage != PROBE)
"""The stages whose steps a loop runs. The tap runs those of the probe by itself."""

_LEAST_MEMORY = 64 << 10
_BYTE_SIZE = TypeAdapter(ByteSize)


def plain_word(text: str) -> str:
    """Normalize a key or a keyword to lower case, with underscores."""
    return text.strip().lower().replace("-", "_")


def _one_of(literal: Any, **synonyms: str) -> BeforeValidator:
    choices = get_args(literal)

    def check(value: object) -> str:
        word = plain_word(str(value)).removeprefix("torch.")
        word = synonyms.get(word, word)
        if word not in choices:
            raise ValueError(f"{did_you_mean(word, choices)}Write one of: {', '.join(choices)}")
        return word

    return BeforeValidator(check)


def _as_list(value: object) -> object:
    return tuple(value) if isinstance(value, list | tuple | range | Set) else (value,)


def _whole(value: object) -> int:
    try:
        number = Decimal(str(value))
        if number == int(number):
            return int(number)
    except (ArithmeticError, ValueError):
        pass
    raise ValueError("write a whole number, such as 100")


def _size(value: object) -> int:
    try:
        size = _whole(value)
    except ValueError:
        # Pydantic alone would read "1,5 GB" as one byte, and "1 Gbit" as bits.
        if not re.fullmatch(r"(?i)\s*\d*\.?\d+\s*([kmgt]i?)?b?\s*", str(value)):
            raise ValueError("write bytes, or a size such as '512MiB' or '1.5 GB'") from None
        size = int(_BYTE_SIZE.validate_python(str(value).lower().strip().rstrip("b") + "b"))
    if size < _LEAST_MEMORY:
        raise ValueError(f"that is {size} bytes; write at least '64KiB'")
    return size


def _name(value: object) -> str:
    if isinstance(value, type):
        raise ValueError(f"write 'type:{value.__name__}'")
    if isinstance(value, bool | float):
        raise ValueError("put the name in quotes, so that it stays text")
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("write a name as text, such as 'blocks.0.mlp'")
    return str(value).strip()


def _pattern(text: str) -> str:
    prefix, colon, rest = text.partition(":")
    prefix = plain_word(prefix)
    if not colon or prefix not in ("re", "type"):
        return text
    if prefix == "re":
        try:
            re.compile(rest)
        except re.error as error:
            raise ValueError(f"fix the regular expression: {error}") from None
    return f"{prefix}:{rest.strip()}"


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("write a path or URL as text, such as 'run.zarr'")
    return os.fspath(value)


def _function(value: object) -> object:
    if isinstance(value, str):
        try:
            value = pkgutil.resolve_name(value.strip())
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"it can't be imported ({error}): write 'my_module.probe'") from None
    if not callable(value):
        raise ValueError("write a function of the model, such as lambda model: model(batch)")
    return value


def _seconds(value: object) -> float:
    try:
        if not isinstance(value, bool) and 0 < float(str(value)) < 1e9:
            return float(str(value))
    except ValueError:
        pass
    raise ValueError("write a number of seconds above 0, such as 30")


def _factor_or_off(value: object) -> object:
    if plain_word(str(value)) in ("off", "false", "none", "no"):
        return "off"
    try:
        return _seconds(value)
    except ValueError:
        raise ValueError("write a number above 0, such as 10, or 'off'") from None


def _counts_or_log(value: object) -> object:
    if isinstance(value, str) and plain_word(value) == "log":
        return "log"
    try:
        counts = _COUNTS.validate_python(value)
    except ValidationError:
        raise ValueError("write 'log', or a list such as [0, 10, 100]") from None
    return tuple(sorted(set(counts)))


_MANY = (BeforeValidator(_as_list), Field(min_length=1))

Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Counts = Annotated[tuple[Count, ...], *_MANY]
CountsOrLog = Annotated[tuple[int, ...] | Literal["log"], BeforeValidator(_counts_or_log)]
Size = Annotated[int, BeforeValidator(_size)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
FactorOrOff = Annotated[
    float | Literal["off"],
    BeforeValidator(_factor_or_off),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["off", False]}]}),
]
Location = Annotated[str, BeforeValidator(_path)]
Function = Annotated[
    Callable[[Any], Any],
    BeforeValidator(_function),
    PlainSerializer(lambda function: getattr(function, "__name__", type(function).__name__)),
    WithJsonSchema({"type": "string"}),
]
Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[tuple[Name, ...], *_MANY]
Patterns = Annotated[
    tuple[Annotated[Name, AfterValidator(_pattern)], ...], BeforeValidator(_as_list)
]
Kinds = Annotated[tuple[Annotated[KindName, _one_of(KindName)], ...], *_MANY]
Stage = Annotated[StageName, _one_of(StageName, validate="val", validation="val", fit="train")]
Stages = Annotated[tuple[Stage, ...], *_MANY]
Compression = Annotated[CompressionName, _one_of(CompressionName, off="none", false="none")]
Parameters = Annotated[ParametersName, _one_of(ParametersName)]
Mode = Annotated[ModeName, _one_of(ModeName)]
OnError = Annotated[OnErrorName, _one_of(OnErrorName)]
Cast = Annotated[CastName, _one_of(CastName, bf16="bfloat16", fp16="float16", half="float16")]

_COUNTS: TypeAdapter[tuple[int, ...]] = TypeAdapter(Counts)
