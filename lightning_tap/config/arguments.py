"""Validating a single argument, with the same error messages as the settings have."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from lightning_tap.errors import ConfigError


def checked(name: str, value: object, kind: Any) -> Any:
    """Return a value as one of the types of `config.values`, or raise a `ConfigError`."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        hint = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{name}={value!r}: {hint}") from None


def several(given: Any) -> tuple[Any, ...]:
    """Turn None, one object or a list of objects into a tuple."""
    if given is None:
        return ()
    return tuple(given) if isinstance(given, list | tuple) else (given,)
