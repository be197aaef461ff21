"""The rule keys and run keys as a type, so that editors can complete them in `**settings`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from lightning_tap.config.values import CompressionName, KindName, ModeName, StageName

_Names = str | int | Sequence[str | int]


class TapKeys(TypedDict, total=False):
    """The keywords of `ActivationTap`, whose docstring explains each."""

    rules: Sequence[Mapping[str, Any]]
    layers: _Names
    exclude: _Names
    record: KindName | Sequence[KindName]
    tensors: _Names
    parameters: Literal["all", "trainable"]
    stages: StageName | Sequence[StageName]
    every: int
    start: int
    stop: int
    at: int | Sequence[int] | Literal["log"]
    first_batches: int
    ranks: int | Sequence[int]
    row_axes: int
    batch_axis: int
    dtype: Literal["bfloat16", "float16"]
    reduce: str | Callable[[Any], Any] | Sequence[str | Callable[[Any], Any]]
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
    on_error: Literal["raise", "warn"]
    quiet: bool
    storage_options: Mapping[str, Any]
