"""Where captured values go: to their stream in the sink, or else into a warning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.capture.autocast import FingerprintSources
from lightning_tap.capture.coverage import Coverage
from lightning_tap.capture.logs import MOST_NUMBERS, LogQueue
from lightning_tap.capture.masks import Masks
from lightning_tap.capture.parallelism import Parallelism
from lightning_tap.capture.reduce.apply import reduce, summarize
from lightning_tap.capture.reduce.summaries import finish_summaries, is_small
from lightning_tap.capture.rules import NO_RULES, ResolvedRule
from lightning_tap.config.reductions import Reduction
from lightning_tap.config.settings import ACTIVATION_KINDS, PARAMETER_KINDS, Rule
from lightning_tap.errors import TapError, TapWarning
from lightning_tap.format.names import IN_WINDOW, STRUCTURE, StreamName
from lightning_tap.format.summary_fields import SUMMARY_FIELDS
from lightning_tap.format.tagged import Reference
from lightning_tap.tensors import values, wrappers
from lightning_tap.tensors.dtensor import is_sharded
from lightning_tap.write.sink import RecordSink, StreamSink, StreamSpec

_NO_SETTINGS = Rule(record=("custom",))
_NOT_LOGGED = (
    f"is recorded but not logged: a logger takes from 1 to {MOST_NUMBERS} numbers of a tensor. "
    "Reduce it further, as reduce: moments does"
)


def is_device_failure(error: BaseException) -> bool:
    """Say whether a device ran out of memory or died. cuBLAS reports either as a RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        return True
    return isinstance(error, RuntimeError) and str(error).startswith("CUDA error")


class Route:
    """The way into one stream: applies its rule, and turns what can't be stored into a warning."""

    __slots__ = (
        *("_coverage", "_fingerprints", "_logs", "_masks", "_parallelism", "_settings", "_sink"),
        *("append", "is_direct", "name", "rule", "stream"),
    )

    def __init__(
        self,
        sink: RecordSink,
        coverage: Coverage,
        logs: LogQueue,
        fingerprints: FingerprintSources,
        masks: Masks,
        parallelism: Parallelism,
        name: StreamName,
        rule: ResolvedRule | None,
    ) -> None:
        self.name, self.rule = name, rule
        self.stream: StreamSink | None = None
        """Opened with the first value, whose axes a reduction's layout depends on."""
        self.is_direct = False
        """Whether the stream is open, and takes tensors as they are."""
        self.append: Callable[..., bool] = self._convert_and_append
        """The stream's own `append` once the route is direct. Errors must go to `on_error`."""
        self._sink, self._coverage = sink, coverage
        self._logs, self._fingerprints = logs, fingerprints
        self._parallelism = parallelism
        self._settings = rule.settings if rule else _NO_SETTINGS
        self._masks = masks if self._settings.mask and name.kind in ACTIVATION_KINDS else None

    def record(
        self, value: Any, call: int = 0, repeat: int = 0, scale: Tensor | None = None
    ) -> bool:
        """Record any value, and say whether that was possible. Only the sink's errors escape."""
        try:
            if not self.append(value, call, repeat, scale):
                self._convert_and_append(value, call, repeat, scale)
        except Exception as error:
            self.on_error(error)
            return False
        return True

    def on_error(self, error: Exception) -> None:
        """Deal with an error that came in place of a record."""
        if isinstance(error, values.UnstorableError):
            self._coverage.warn_skipped(self.name, str(error))
        elif isinstance(error, TapError | TapWarning):
            raise error
        elif is_device_failure(error):  # leaving this record out would give a step with holes
            self._sink.fail(error)
        else:  # a tensor subclass can refuse anything
            doing = "reducing" if self._settings.reduce else "copying"
            reason = f"{doing} it raised {type(error).__name__}: {error}"
            self._coverage.warn_skipped(self.name, reason)

    def _convert_and_append(self, value: Any, call: int, repeat: int, scale: Tensor | None) -> bool:
        if not self._sink.is_open:  # the device may be dead
            return True
        if torch_api.dispatch_mode_count():
            # Selective checkpointing and FLOP counters must not see our ops as the model's.
            with torch_api.disable_dispatch_modes():
                return self._convert_and_append(value, call, repeat, scale)
        if not self._masks:
            return self._reduce_and_append(value, call, repeat, scale, None)
        with self._masks.kept.in_use():
            mask = self._masks.of(self.name, self._settings, value)
            return self._reduce_and_append(value, call, repeat, scale, mask)

    def _reduce_and_append(
        self, value: Any, call: int, repeat: int, scale: Tensor | None, mask: Tensor | None
    ) -> bool:
        stream, how = self.stream or self._open(value), self._settings.reduce
        axis, is_logged = self._batch_axis(stream), self._settings.log
        if axis and mask is not None and how and (how.is_summary or how.is_fingerprint):
            value, axis = _batch_first(value, axis), 0
        if how and how.is_summary:
            if not is_logged and mask is None and self._append_if_small(value, call, repeat, scale):
                return True
            value, scale, axis = summarize(how, value, scale, mask), None, 0
            if is_logged:
                self._logs.add_summary(stream, value, call, repeat)
        elif how:
            if how.is_fingerprint:
                source, batch_axis, axis = value, axis if stream.spec.row_axes else None, 0
                value, scale = reduce(how, source, scale, batch_axis, mask)
                self._fingerprints.note(str(self.name), source, value)
            else:
                batch_axis, axis = axis, _axis_after(how, value, axis)
                value, scale = reduce(how, value, scale, batch_axis, mask)
            if is_logged and not self._logs.add_value(self.name, value, call, repeat, scale):
                self._coverage.warn_once(self.name, _NOT_LOGGED)
        if axis:
            value = _batch_first(value, axis)
        if not stream.append(value, call, repeat, scale):
            is_state = self.name.kind in ("state_dict", "optimizer")
            prepared = values.prepare(value, str(self.name), self._warn_of_placeholder, is_state)
            stream.append_prepared(prepared, call, repeat, scale)
        return True

    def _append_if_small(self, value: Any, call: int, repeat: int, scale: Tensor | None) -> bool:
        """Leave a small tensor's statistics to the writer, which summarizes many at once."""
        assert self.stream
        return is_small(value) and self.stream.append(value, call, repeat, scale)

    def _open(self, value: Any) -> StreamSink:
        spec = _spec(self.name.kind, self._settings, value)
        spec = self._parallelism.adapt(spec, self.name, value, self._settings.batch_axis)
        stream = self._sink.stream(self.name, spec)
        self.stream = stream
        self._coverage.note_stream(stream, self.rule)
        if not (self._settings.reduce or self._masks or self._batch_axis(stream)):
            self.append, self.is_direct = stream.append, True
        elif stream.spec.summarize and not (self._settings.log or self._masks):
            self.append = self._append_if_small
        return stream

    def _batch_axis(self, stream: StreamSink) -> int:
        has_batch = stream.spec.layout == "batch" and self.name.kind != "rng"
        return self._settings.batch_axis if has_batch else 0

    def _warn_of_placeholder(self, type_name: str) -> None:
        self._coverage.warn_once(self.name, f"holds a {type_name}, of which only the type is kept")


class StreamRouter:
    """Gives out the routes of the stage that is under way."""

    def __init__(self, sink: RecordSink, coverage: Coverage, logs: LogQueue) -> None:
        self.stage = ""
        """The stage of the latest step; empty before the first."""
        self.rules = NO_RULES
        """The rules that are due in that step."""
        self.parallelism = Parallelism()
        self.sink, self.coverage = sink, coverage
        self._logs = logs
        self._fingerprints, self.masks = FingerprintSources(sink), Masks(sink, coverage)
        self._routes: dict[tuple[str, str, str, bool, bool], Route] = {}

    def name(self, kind: str, name: str) -> StreamName:
        """Name a stream of this stage."""
        return StreamName(self.stage, kind, name)

    def reference(self, kind: str, name: str) -> Reference:
        """Return what stands for a stream's record in a structure."""
        return Reference(f"{self.stage}/{kind}/{name}")

    def route(self, kind: str, name: str, rule: ResolvedRule | None) -> Route:
        """Return a stream's route. Rules that have a window, or log, have routes of their own."""
        settings = rule.settings if rule else _NO_SETTINGS
        key = (self.stage, kind, name, bool(settings.window), settings.log)
        if key not in self._routes:
            shared = self.sink, self.coverage, self._logs, self._fingerprints, self.masks
            route = Route(*shared, self.parallelism, self.name(kind, name), rule)
            self._routes.setdefault(key, route)
        return self._routes[key]

    def record_many(self, routes: list[Route], items: list[Any], repeat: int = 0) -> list[int]:
        """Record a value for each route, with few kernels. Return the indices of those left out."""
        streams: list[Any] = [route.stream for route in routes if route.is_direct]
        rest: Sequence[int] = range(len(routes))
        if len(streams) == len(routes):
            with self.device_errors():
                rest = self.sink.append_many(streams, items, repeat)
        return [index for index in rest if not routes[index].record(items[index], 0, repeat)]

    def record_structure(self, kind: str, rules: Sequence[ResolvedRule], structure: object) -> None:
        """Record how the rules' records of one kind nest. Reductions rebuild nothing."""
        if rules[0].suffix:
            return
        windowed = next((rule for rule in rules if rule.settings.window), None)
        self.route(STRUCTURE, kind + IN_WINDOW if windowed else kind, windowed).record(structure)

    @contextmanager
    def device_errors(self) -> Iterator[None]:
        """Hand a device's failure in the block to the sink, which raises or warns."""
        try:
            yield
        except Exception as error:
            if not is_device_failure(error):
                raise
            self.sink.fail(error)


def _spec(kind: str, settings: Rule, value: Any) -> StreamSpec:
    how, is_replica = settings.reduce, kind in PARAMETER_KINDS
    row_axes = 0 if is_replica or kind == "rng" else settings.row_axes
    if not how:
        layout = "replica" if is_replica else "batch"
        return StreamSpec(row_axes, layout, settings.dtype, None, settings.window)
    ndim = getattr(value, "ndim", 0)
    batch_axis = settings.batch_axis % ndim if ndim > 1 else 0
    leading = sorted(range(ndim), key=lambda axis: axis != batch_axis)[:row_axes]
    if how.is_fingerprint:
        row_axes = min(1, row_axes, ndim)
    elif not how.function:
        row_axes = len(set(leading) - how.dropped(ndim))
    layout = "replica" if is_replica and not is_sharded(value) else "batch"  # stats of each shard
    cast = None if how.is_summary or how.is_fingerprint else settings.dtype
    fields = SUMMARY_FIELDS.get(how.text, ())
    finish = partial(finish_summaries, how.text) if how.is_summary else None
    return StreamSpec(row_axes, layout, cast, how.text, settings.window, fields, finish)


def _axis_after(how: Reduction, value: Any, axis: int) -> int:
    """Say where the batch axis is once a value is reduced; 0 if it is gone."""
    ndim = getattr(value, "ndim", 0)
    if how.function or not -ndim <= axis < ndim:
        return axis
    axis, dropped = axis % ndim, how.dropped(ndim)
    return 0 if axis in dropped else axis - sum(other < axis for other in dropped)


def _batch_first(value: Any, axis: int) -> Any:
    """Move an axis to the front. A value with fewer than two axes is returned as it is."""
    if not isinstance(value, Tensor) or value.ndim < 2:
        return value
    if not -value.ndim <= axis < value.ndim:
        raise values.UnstorableError(f"batch_axis={axis} is beyond its {value.ndim} axes")
    return wrappers.plain(value).detach().movedim(axis, 0)
