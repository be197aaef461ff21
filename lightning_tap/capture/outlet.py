"""Where captured values go: to their stream in the writer, or else into a warning."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_tap.capture.plan import Target
from lightning_tap.capture.reduce import reduce
from lightning_tap.config.reductions import Reduction
from lightning_tap.config.settings import PARAMETER_KINDS, Rule
from lightning_tap.errors import TapError, TapWarning, warn
from lightning_tap.format.names import IN_WINDOW, STRUCTURE, StreamName
from lightning_tap.format.stats import SUMMARY_FIELDS
from lightning_tap.sink import StreamSink as StreamWriter
from lightning_tap.sink import StreamSpec as Form
from lightning_tap.tensors import values
from lightning_tap.tensors.shards import is_sharded
from lightning_tap.write.writer import Writer

_NAMES_SHOWN = 12
_NO_RULE = Rule(record=("custom",))


class Channel:
    """The way to one stream in one stage, for a caller that comes back in every step."""

    __slots__ = ("_outlet", "_put", "_stream", "kind", "name", "target")

    def __init__(self, outlet: "Outlet", writer: Writer, kind: str, name: str, target: Target):
        self.kind, self.name, self.target = kind, name, target
        self._outlet = outlet
        self._stream: StreamWriter | None = None

    def emit(self, value: Any, call: int, repeat: int = 0, scale: Tensor | None = None) -> None:
        """As `Outlet.emit`."""
        if self._stream and scale is None and self._stream.append(value, call, repeat):
            return
        outlet, rule = self._outlet, self.target.rule
        outlet.emit(self.kind, self.name, self.target, value, call, repeat, scale)
        if not (self._stream or rule.reduce or rule.batch_axis or rule.window):
            self._stream = outlet.streams[outlet.stage, self.kind, self.name, False][0]

    def refuse(self, reason: str) -> None:
        """As `Outlet.refuse`."""
        self._outlet.refuse(self.kind, self.name, reason)


class Outlet:
    """Records values for the stage that is under way, and knows what has got no record."""

    def __init__(self, writer: Writer) -> None:
        self.stage = "train"
        self.streams: dict[tuple[str, str, str, bool], tuple[StreamWriter, Target | None]] = {}
        """By (stage, kind, name, is in a window), with the target that first recorded to it."""
        self.paths: dict[tuple[str, str], tuple[str, ...]] = {}
        """By (kind, layer), the paths of the tensors that there were to pick from."""
        self._channels: dict[tuple[str, str, str, bool], Channel] = {}
        self._in_step: dict[tuple[str, str], bool] = {}
        self._writer = writer
        self._excuses: dict[tuple[str, str, str], str] = {}
        self._warned: set[tuple[str, str, str]] = set()

    def begin_step(self, stage: str) -> None:
        """Go on to a stage's next step."""
        self.stage, self._in_step = stage, {}

    def channel(self, kind: str, name: str, target: Target) -> Channel:
        """Return a stream's channel for this stage."""
        key = (self.stage, kind, name, target.rule.window is not None)
        return self._channels.setdefault(key, Channel(self, self._writer, kind, name, target))

    def emit(
        self,
        kind: str,
        name: str,
        target: Target | None,
        value: Any,
        call: int = 0,
        repeat: int = 0,
        scale: Tensor | None = None,
    ) -> bool:
        """Record a value, and say whether that was possible. Only the writer's errors escape."""
        if torch._C._len_torch_dispatch_stack():
            # Selective checkpointing and FLOP counters must not see our ops as the model's.
            with _disable_current_modes():
                return self.emit(kind, name, target, value, call, repeat, scale)
        rule = target.rule if target else _NO_RULE
        key = (self.stage, kind, name, rule.window is not None)
        if key not in self.streams:
            form = _form(kind, rule, value)
            self.streams[key] = self._writer.stream(StreamName(*key[:3]), form), target
        stream = self.streams[key][0]
        try:
            axis = rule.batch_axis if stream.spec.layout == "batch" and kind != "rng" else 0
            if rule.reduce:
                axis = _axis_after(rule.reduce, value, axis)
                value, scale = reduce(rule.reduce, value, scale)
            if axis:
                value = _batch_first(value, axis)
            if values.is_dense(value):
                stream.append(value, call, repeat, scale)
            else:
                prepared = values.prepare(value, str(stream.name), self._note_stand_in(key[:3]))
                values.record(self._writer, stream, prepared, call, repeat, scale)
        except values.UnstorableError as error:
            self.refuse(kind, name, str(error))
        except (TapError, TapWarning):
            raise
        except Exception as error:  # a tensor subclass can refuse anything
            doing = "reducing" if rule.reduce else "copying"
            self.refuse(kind, name, f"{doing} it raised {type(error).__name__}: {error}")
        else:
            return True
        return False

    def emit_once(self, kind: str, name: str, target: Target, value: Any) -> bool:
        """As `emit`, unless the stream has had its record in this step."""
        if (kind, name) not in self._in_step:
            self._in_step[kind, name] = self.emit(kind, name, target, value)
        return self._in_step[kind, name]

    def emit_structure(self, kind: str, targets: Sequence[Target], structure: object) -> None:
        """Record how the targets' records of one kind nest. Reductions rebuild nothing."""
        if not targets[0].ending:
            held = next((target for target in targets if target.rule.window), None)
            self.emit(STRUCTURE, kind + IN_WINDOW * bool(held), held, structure)

    def reference(self, kind: str, name: str) -> str:
        """Return the name by which a structure refers to a stream of this stage."""
        return f"{self.stage}/{kind}/{name}"

    def refuse(self, kind: str, name: str, reason: str) -> None:
        """Warn, once for a stream, that a record of it is left out."""
        self._warn_once((self.stage, kind, name), f"is not recorded: {reason}")

    def excuse(self, kind: str, name: str, reason: str) -> None:
        """Note why a stream got no record now, for the warning if it never gets one."""
        self._excuses[self.stage, kind, name] = reason

    def warn_of_missing(self, expected: Iterable[tuple[tuple[str, str, str], str]]) -> None:
        """Warn of the streams that have no record. Each comes with the likeliest reason."""
        known = [*(key[:3] for key in self.streams), *self._warned]
        recorded = {(*key[:2], head) for key in known for head in _heads(key[1], key[2])}
        by_reason: dict[str, dict[str, None]] = defaultdict(dict)
        for key, reason in expected:
            if key not in recorded:
                by_reason[self._excuses.get(key, reason)]["/".join(key)] = None
        for reason, names in by_reason.items():
            shown = ", ".join(list(names)[:_NAMES_SHOWN])
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            warn(f"No record of {shown}{more}: {reason}")

    def _note_stand_in(self, key: tuple[str, str, str]) -> values.OnUnsupported:
        return lambda name: self._warn_once(key, f"holds a {name}, of which only the type is kept")

    def _warn_once(self, key: tuple[str, str, str], message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warn(f"{'/'.join(key)} {message}")


def _form(kind: str, rule: Rule, value: Any) -> Form:
    how, is_replica = rule.reduce, kind in PARAMETER_KINDS
    row_axes = 0 if is_replica or kind == "rng" else rule.row_axes
    if not how:
        return Form(row_axes, "replica" if is_replica else "batch", rule.dtype, None, rule.window)
    ndim = getattr(value, "ndim", 0)
    batch_axis = rule.batch_axis % ndim if ndim > 1 else 0
    leading = sorted(range(ndim), key=lambda axis: axis != batch_axis)[:row_axes]
    if not how.function:
        row_axes = len(set(leading) - how.dropped(ndim))
    layout = "replica" if is_replica and not is_sharded(value) else "batch"  # stats of each shard
    return Form(
        row_axes,
        layout,
        None if how.is_stats else rule.dtype,
        how.text,
        rule.window,
        SUMMARY_FIELDS.get(how.text, ()),
    )


def _axis_after(how: Reduction, value: Any, axis: int) -> int:
    """Say where the batch axis is once a value is reduced; 0 if it is gone."""
    ndim = getattr(value, "ndim", 0)
    if how.function or not -ndim <= axis < ndim:
        return axis
    axis, dropped = axis % ndim, how.dropped(ndim)
    return 0 if axis in dropped else axis - sum(other < axis for other in dropped)


def _batch_first(value: Any, axis: int) -> Any:
    """Move an axis to the front. Scalars, labels and the like have only the one to offer."""
    if not isinstance(value, Tensor) or value.ndim < 2:
        return value
    if not -value.ndim <= axis < value.ndim:
        raise values.UnstorableError(f"batch_axis={axis} is beyond its {value.ndim} axes")
    return value.detach().movedim(axis, 0)


def _heads(kind: str, name: str) -> list[str]:
    """List all that a record of `name` answers for: its kind, its layer, and paths above it."""
    start = 0 if kind == "batch" else name.find("@")
    cuts = [i for i, letter in enumerate(name) if letter in ".@" and 0 <= start <= i]
    return ["*", name, *(name[:cut] for cut in cuts)]
