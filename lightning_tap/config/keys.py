"""The settings as keyword arguments, with the types by which editors complete them."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal, TypedDict

from lightning_tap.config.values import (
    CastName,
    CompressionName,
    KindName,
    ModeName,
    OnErrorName,
    ParametersName,
    StageName,
)

OneOrMoreNames = str | int | Sequence[str | int]
_Reduction = str | Callable[[Any], Any]
OneOrMoreReductions = _Reduction | Sequence[_Reduction]


class TapKeys(TypedDict, total=False):
    """The keywords of `ActivationTap`, whose docstring explains each."""

    rules: Sequence[Mapping[str, Any]]
    layers: OneOrMoreNames
    exclude: OneOrMoreNames
    record: KindName | Sequence[KindName]
    tensors: OneOrMoreNames
    parameters: ParametersName
    stages: StageName | Sequence[StageName]
    every: int
    start: int
    stop: int
    at: int | Sequence[int] | Literal["log"]
    first_batches: int
    ranks: int | Sequence[int]
    row_axes: int
    batch_axis: int
    dtype: CastName
    reduce: OneOrMoreReductions
    log: bool
    window: Mapping[str, Any]
    sample_id: str | int
    name: str
    mode: ModeName
    compression: CompressionName
    host_memory: int | str
    device_memory: int | str
    workers: int
    commit_seconds: float
    stall_seconds: float
    on_error: OnErrorName
    quiet: bool
    storage_options: Mapping[str, Any]


def given_settings(
    constructor: Callable[..., None], arguments: Mapping[str, Any], keys: Container[str]
) -> dict[str, Any]:
    """Return a constructor's keyword arguments that are among `keys` and not at their defaults.

    A default must be left out, or it would clash with the same key in another spelling.
    """
    defaults = constructor.__kwdefaults__ or {}
    return {
        key: arguments[key]
        for key, default in defaults.items()
        if key in keys and arguments[key] is not default
    }
