"""Finding the records of several streams that belong together: by step, rank and call."""

from collections.abc import Sequence

import numpy as np

from lightning_tap.errors import TapError, warn
from lightning_tap.read.records import Records
from lightning_tap.replay.columns import Column

Key = tuple[int, int, int]


def paired(streams: Sequence[Records]) -> list[Records]:
    """Return each stream's records so that those at the same index belong together."""
    for records in streams:
        if not len(records):
            raise TapError(f"{records.name} has no records: check what select() was given")
    # A batch belongs to its step and has no calls, so it goes with the one that was selected.
    of_calls = [records for records in streams if not _is_batch(records)]
    calls = {call for records in of_calls for call in np.unique(records.table["call"]).tolist()}
    shift = calls.pop() if len(calls) == 1 else 0
    keys = [_keys(records, shift if _is_batch(records) else 0) for records in streams]

    common = set(keys[0]).intersection(*keys[1:])
    partial = {step for records in streams for step in records.partial_steps}
    unmatched = sorted(set().union(*keys) - common)
    if unpaired := [key for key in unmatched if key[0] not in partial or not common]:
        step, rank, call = first = unpaired[0]
        has = next(records for records, own in zip(streams, keys, strict=True) if first in own)
        lacks = next(
            records for records, own in zip(streams, keys, strict=True) if first not in own
        )
        raise TapError(
            f"the streams don't line up at step {step}, rank {rank}, call {call}: {has.name} has a "
            f"record there, and {lacks.name} has none ({len(unpaired)} such in all). Keep the "
            "records that all have, with stream.select(step=..., rank=..., call=...)"
        )
    if unmatched:
        warn(
            f"step {unmatched[0][0]} was ended by an exception, and what only some of the streams "
            "have of such steps is left out"
        )
    return [
        records[np.array([key in common for key in own])]
        for records, own in zip(streams, keys, strict=True)
    ]


def check_shapes(lead: Column, column: Column) -> None:
    """Raise unless each record of `column` has the leading axes of `lead`'s."""
    differs = (column.shapes[:, : column.axes] != lead.shapes[:, : column.axes]).any(axis=1)
    if differs.any():
        index = int(differs.argmax())
        ours, theirs = (tuple(c.shapes[index].tolist()) for c in (column, lead))
        hint = "Pair streams of the same samples"
        if column.axes > 1 and ours[0] == theirs[0]:
            hint = "Lower row_axes, or name the column in per_sample if it has no token axis"
        raise TapError(
            f"the streams don't line up at {lead.records.where(index)}: {column.name} has the "
            f"shape {ours} and {lead.name} has {theirs}, but the first {column.axes} axes must be "
            f"the same. {hint}"
        )


def _is_batch(records: Records) -> bool:
    return records.part(0).stream.kind == "batch"


def _keys(records: Records, shift: int) -> list[Key]:
    triples = records.table[["step", "rank", "call"]].tolist()
    for index in range(1, len(triples)):
        if triples[index] == triples[index - 1]:
            raise TapError(
                f"{records.name} has several records at {records.where(index)}: choose one, as in "
                "stream.select(repeat=0)"
            )
    return [(step, rank, call + shift) for step, rank, call in triples]
