"""Appending to many streams at once, as a step's states do.

A GPU's small tensors are copied in groups: one launch, and a few checks that run in C. All that
is the same from step to step is worked out from the plans that the streams made the time before.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_tap.errors import TapError
from lightning_tap.tensors.values import PLAIN_TYPES
from lightning_tap.write.sink import StreamSink
from lightning_tap.write.staging import DeviceStager, GroupLayout, Staging
from lightning_tap.write.steps import StepLog, pack_entry
from lightning_tap.write.stream import RecordPlan, StreamWriter

Numbers = Sequence[tuple[int, int, int]]
"""The call, the repeat and the order of each record."""

_MOST_LISTS = 32
_FOREACH_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64}

_facts_of = attrgetter("shape", "dtype", "device")
_state_of = attrgetter("plan", "torn_part")

_Member = tuple[int, StreamWriter, RecordPlan]


class RecordGroup:
    """Streams whose tensors have one dtype, are on one GPU, and fit a staging buffer together."""

    def __init__(self, members: list[_Member], stager: DeviceStager) -> None:
        self.positions, self._streams, self._plans = map(list, zip(*members, strict=True))
        self._stager = stager
        self._states = [(plan, None) for plan in self._plans]
        self._facts = [_facts_of(plan.signature) for plan in self._plans]
        self._layout = GroupLayout([(plan.part, plan.spec) for plan in self._plans])

    def append(self, values: Sequence[Any], numbers: Numbers, serial: int) -> bool:
        """Record the group's values. If any signature has changed, return False instead."""
        tensors = list(map(values.__getitem__, self.positions))
        try:
            if not (
                list(map(_state_of, self._streams)) == self._states
                and set(map(type, tensors)).issubset(PLAIN_TYPES)
                and list(map(_facts_of, tensors)) == self._facts
                and all(map(Tensor.data_ptr, tensors))
                and not any(map(Tensor.is_neg, tensors))
                and self._stager.can_copy()
            ):
                return False
        except RuntimeError:  # a nested tensor has no shape, and a sparse one no memory
            return False
        members = self.positions, self._streams, self._plans
        try:
            self._stager.copy_group(self._layout, tensors)
            for position, stream, plan in zip(*members, strict=True):
                plan.part.log += pack_entry(serial, *numbers[position]) + plan.dims
                stream.recorded_bytes += plan.spec.size
        except BaseException:  # Ctrl-C too
            for _, stream, plan in zip(*members, strict=True):
                stream.torn_part = plan.part
            raise
        return True


class BulkAppender:
    """Remembers the groups of each list of streams. Call it under the log's lock, in a step."""

    def __init__(self, log: StepLog, staging: Staging) -> None:
        self._log, self._staging = log, staging
        self._groups: dict[tuple[StreamSink, ...], tuple[list[RecordGroup], list[int]]] = {}

    def append(
        self, streams: Sequence[StreamSink], values: Sequence[Any], numbers: Numbers
    ) -> list[int]:
        """Append a value to each stream, and return the positions of those that were refused."""
        log, key = self._log, tuple(streams)
        groups, singles = self._groups.get(key) or ([], list(range(len(streams))))
        changed = [group for group in groups if not group.append(values, numbers, log.serial)]
        refused, next_order = [], log.order
        try:
            for position in sorted(singles + [p for group in changed for p in group.positions]):
                call, repeat, log.order = numbers[position]
                if not _try_append(streams[position], values[position], call, repeat):
                    refused.append(position)
        finally:
            log.order = next_order
        if changed or key not in self._groups:
            if len(self._groups) >= _MOST_LISTS:
                self._groups.clear()
            groups = list(self._find_groups(streams))
            grouped = {position for group in groups for position in group.positions}
            self._groups[key] = groups, [p for p in range(len(streams)) if p not in grouped]
        return refused

    def _find_groups(self, streams: Sequence[StreamSink]) -> Iterator[RecordGroup]:
        alike: dict[tuple[DeviceStager, torch.dtype], list[_Member]] = defaultdict(list)
        for position, stream in enumerate(streams):
            if isinstance(stream, StreamWriter) and (plan := stream.plan) and plan.types:
                stager, dtype = self._staging.stager_of(plan.signature.device), plan.signature.dtype
                is_small = stager and 0 < GroupLayout.padded(plan.spec.size) <= stager.largest_group
                if stager and is_small and plan.spec.is_verbatim and dtype in _FOREACH_DTYPES:
                    alike[stager, dtype].append((position, stream, plan))
        for (stager, _), members in alike.items():
            first = size = 0
            for index, (_, _, plan) in enumerate(members):
                size += (padded := GroupLayout.padded(plan.spec.size))
                if size > stager.largest_group:
                    yield RecordGroup(members[first:index], stager)
                    first, size = index, padded
            yield RecordGroup(members[first:], stager)


def _try_append(stream: StreamSink, value: Any, call: int, repeat: int) -> bool:
    try:
        return stream.append(value, call, repeat)
    except TapError:
        raise
    except RuntimeError:  # the caller tries it alone, and so learns which stream it was
        return False
