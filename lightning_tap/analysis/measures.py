"""A few numbers for each record of a stream, from whole tensors, `stats` and `moments` alike.

The report, `run.to_pandas` and `explain` all use these. Tensors are read in pieces, so a record may
have any size. Where a mask applies to a record, only its real positions count.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.format import tagged
from lightning_tap.format.names import StreamName
from lightning_tap.format.summary_fields import SUMMARY_FIELDS
from lightning_tap.format.units import UNITS, unit_axis_of
from lightning_tap.read.part import StoredPart
from lightning_tap.read.progress_bar import Advance
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records

SUMS = np.dtype(
    [
        (name, np.float64)
        for name in (
            *("count", "zeros", "nonfinite", "neginf"),  # numbers of values
            *("total", "squares"),  # of the finite values
            *("units", "dead"),  # numbers of units
            *("moved", "base"),  # squares: of one update's change, and of the weights it changed
        )
    ]
)
"""All can be added up, over pieces, calls, ranks and steps.

`moments` don't say how many values are zero, so `zeros` is NaN for them. Nor do they say how many
are not finite: if any is, all count as such.
"""

_MEASURES = np.dtype([*SUMS.descr, ("deviations", float), ("min", float), ("max", float)])

_AT_ONCE = 1 << 20  # elements


class Wanted(NamedTuple):
    """The sums that take extra work. A `unit_axis` of None goes by `unit_candidates`."""

    units: bool = False
    updates: bool = False
    unit_axis: int | None = None
    moments: bool = False
    """The spread and the extremes as well, and integers too."""
    unit_candidates: Sequence[Sequence[int]] = ()
    """What the model says about the layer's units."""


class Source(NamedTuple):
    """A stream, with the tensor that it describes and how that was reduced."""

    stream: StreamName
    name: str
    """The stream's own name, without the "@stats" or "@moments" of a summary."""
    summary: str
    """Either "stats" or "moments", or else empty."""
    reduction: str
    """The name of any other reduction, whose numbers are on a scale of their own."""

    @classmethod
    def of(cls, reader: RunReader, name: str) -> "Source":
        """Describe a stream of a run."""
        stream = reader.stream_name(name)
        # Every reduction is named after an @, so most streams need no file read.
        how = reader.parts(name)[0].info.reduce if "@" in stream.name else None
        if how in SUMMARY_FIELDS:
            return cls(stream, stream.name.removesuffix(f"@{how}"), str(how), "")
        return cls(stream, stream.name, "", stream.name.rpartition("@")[2] if how else "")


def unit_candidates(reader: RunReader, stream: str) -> Sequence[Sequence[int]]:
    """Return what the model says about the units of a layer's output."""
    layer = reader.stream_name(stream).name.partition("@")[0]
    notes = (marker.extra.get(UNITS, {}) for ranks in reader.view.markers for marker in ranks)
    return next((note[layer] for note in notes if layer in note), ())


def moments_of(records: Records, advance: Advance = lambda _: None) -> dict[str, NDArray[Any]]:
    """Return each record's moments, which are of its finite values, and whether all are finite."""
    sums = measure(records, Wanted(moments=True), advance)
    finite = sums["count"] - sums["nonfinite"]
    with np.errstate(all="ignore"):
        return {
            "count": sums["count"].astype(np.int64),
            "mean": sums["total"] / finite,
            "std": np.sqrt(sums["deviations"] / finite),
            "rms": np.sqrt(sums["squares"] / finite),
            "min": sums["min"],
            "max": sums["max"],
            "norm": np.where(finite > 0, np.sqrt(sums["squares"]), np.nan),
            "finite": sums["nonfinite"] == 0,
        }


def measure(records: Records, wanted: Wanted, advance: Advance) -> NDArray[Any]:
    """Return the `SUMS` of each record. `advance` gets the progress, in recorded bytes."""
    sums = np.zeros(len(records), _MEASURES)
    sums["min"] = sums["max"] = np.nan
    for owner, part in enumerate(records.parts):
        indexes = np.flatnonzero(records.owners == owner)
        indexes = indexes[np.argsort(records.table["start"][indexes], kind="stable")]
        reported, own = 0, sums[indexes]
        if len(indexes):
            with np.errstate(all="ignore"):
                for share in _fill(records[indexes], part, own, wanted):
                    done = int(share * part.entry.recorded_bytes)
                    advance(done - reported)
                    reported = done
        advance(part.entry.recorded_bytes - reported)
        sums[indexes] = own
    if wanted.updates and len(records) and records.part(0).stream.kind == "state_dict":
        with np.errstate(all="ignore"):
            _add_updates(records, sums, advance)
    return sums


def _fill(records: Records, part: StoredPart, sums: NDArray[Any], want: Wanted) -> Iterator[float]:
    """Work out the sums of one part's records, and yield which share of them is done."""
    if not part.info.torch_dtype:
        if part.stream.kind in ("loss", "custom", ""):
            for index in range(len(records)):
                value = tagged.loads(records.array(index).tobytes())
                if isinstance(value, float) or (want.moments and isinstance(value, int)):
                    _add_values(sums[index : index + 1], np.array([[float(value)]]), want)
        return
    if part.data.dtype.kind not in "fc" and not want.moments:
        return
    size = math.prod(part.row_shape)
    for first, last in _groups(records, size):
        own, shape = sums[first:last], records.shape(first)
        start, length = int(records.table["start"][first]) * size, math.prod(shape)
        units = _Units.of(part, shape, len(own), want)
        fields = SUMMARY_FIELDS.get(part.info.reduce or "")
        stride = length if fields else _AT_ONCE
        masks = [records.mask(index) for index in range(first, last)] if records.masks else []
        for offset in range(0, length, stride):
            count = len(own) * min(stride, length - offset)
            values = part.read(start + offset, start + offset + count).reshape(len(own), -1)
            real = _real_elements(masks, length, offset, values.shape[1])
            if fields:
                _add_summary(own, dict(zip(fields, values.T.astype(float), strict=True)))
            else:
                _add_values(own, np.abs(values) if values.dtype.kind == "c" else values, want, real)
            if units:
                units.add(values if real is None else np.where(real, values, 0), offset)
            yield (first + (offset + count) / length) / len(records)
        if units:
            own["units"], own["dead"] = units.alive.shape[1], (~units.alive).sum(1)


def _groups(records: Records, row_size: int) -> Iterator[tuple[int, int]]:
    """Cut a part's records into neighbours of one shape that fit a piece, and single large ones."""
    table = records.table
    breaks = table["start"][1:] != table["stop"][:-1]
    for axis in range(records.part(0).info.folded):
        breaks |= np.diff(table[f"dim{axis}"]) != 0
    ends = [*(np.flatnonzero(breaks) + 1).tolist(), len(table)]
    for first, end in zip([0, *ends], ends, strict=False):
        length = int(table["stop"][first] - table["start"][first]) * row_size
        stride = max(1, _AT_ONCE // max(1, length))
        yield from ((index, min(index + stride, end)) for index in range(first, end, stride))


def _real_elements(
    masks: Sequence[NDArray[np.bool_] | None], length: int, offset: int, count: int
) -> NDArray[np.bool_] | None:
    """Say which of `count` elements from `offset` on are real, in records of a given length."""
    if all(mask is None for mask in masks):
        return None
    real = np.ones((len(masks), count), bool)
    for row, mask in zip(real, masks, strict=True):
        if mask is not None:
            row[:] = mask.reshape(-1)[np.arange(offset, offset + count) // (length // mask.size)]
    return real


def _add_values(
    sums: NDArray[Any], values: NDArray[Any], wanted: Wanted, real: NDArray[np.bool_] | None = None
) -> None:
    """Take in a line of values for each record, or only those that are `real`."""
    if real is not None:
        for index in np.flatnonzero(real.any(1)).tolist():
            _add_values(sums[index : index + 1], values[index, real[index]][None], wanted)
        return
    before = sums["count"] - sums["nonfinite"]
    sums["count"] += values.shape[1]
    sums["zeros"] += np.count_nonzero(values == 0, axis=1 if len(values) > 1 else None)
    wide = values.astype(np.float64)
    if not (finite := np.isfinite(values)).all():
        sums["nonfinite"] += (~finite).sum(1)
        sums["neginf"] += np.isneginf(values).sum(1)
        wide[~finite] = 0
    total = wide.sum(1)
    sums["squares"] += np.einsum("ij,ij->i", wide, wide)
    if wanted.moments:
        # Not from the squares, which lose the spread if the mean dwarfs it.
        count = sums["count"] - sums["nonfinite"] - before
        mean = total / np.maximum(1, count)
        distance = mean - sums["total"] / np.maximum(1, before)
        centered = (wide - mean[:, None]) * finite
        sums["deviations"] += np.einsum("ij,ij->i", centered, centered)
        sums["deviations"] += distance**2 * before * count / np.maximum(1, before + count)
        wide[~finite] = np.nan
        sums["min"] = np.fmin(sums["min"], np.fmin.reduce(wide, 1))
        sums["max"] = np.fmax(sums["max"], np.fmax.reduce(wide, 1))
    sums["total"] += total


def count_nonfinite(fields: dict[str, NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
    """From the fields of summaries, count the values that are not finite, and those that are -inf.

    For `moments`, each count is either none or all.
    """
    count = fields["count"]
    if "nonfinite" in fields:
        return np.rint(count * fields["nonfinite"]), np.rint(count * fields["neginf"])
    low, high = fields["min"], fields["max"]
    is_finite, is_mask = np.isfinite(low) & np.isfinite(high), (low == -np.inf) & (high < np.inf)
    return count * ~is_finite, count * is_mask


def _add_summary(sums: NDArray[Any], fields: dict[str, NDArray[Any]]) -> None:
    sums["count"] = count = fields["count"]
    sums["zeros"] = np.rint(count * fields.get("zero", np.nan))
    sums["nonfinite"], sums["neginf"] = count_nonfinite(fields)
    sums["min"], sums["max"] = fields["min"], fields["max"]
    finite = count - sums["nonfinite"]
    # Not from the norm, which overflows float32 before the values do.
    mean, deviation = (np.where(finite > 0, fields[name], 0) for name in ("mean", "std"))
    sums["deviations"] = finite * deviation**2
    sums["total"], sums["squares"] = finite * mean, finite * (mean**2 + deviation**2)


class _Units(NamedTuple):
    """Which units of some records have been above zero. Each has `inner` values in a row."""

    alive: NDArray[np.bool_]
    inner: int

    @classmethod
    def of(
        cls, part: StoredPart, shape: tuple[int, ...], records: int, wanted: Wanted
    ) -> "_Units | None":
        if not wanted.units:
            return None
        axis = wanted.unit_axis
        if axis is None and (axis := unit_axis_of(shape, wanted.unit_candidates)) is None:
            return None
        is_whole = not (part.info.shard or part.info.reduce) and part.data.dtype.kind == "f"
        has_axis = len(shape) > 1 and -len(shape) <= axis < len(shape) and 0 not in shape
        if not (is_whole and has_axis):
            return None
        return cls(np.zeros((records, shape[axis]), bool), math.prod(shape[axis:][1:]))

    def add(self, values: NDArray[Any], offset: int) -> None:
        """Take in a line of values for each record, which begins at an offset in it."""
        above = _folded(~(values <= 0), offset, self.inner).any(2)  # a NaN is not dead
        self.alive[...] |= _folded(above, offset // self.inner, self.alive.shape[1]).any(1)


def _folded(flags: Any, offset: int, period: int) -> Any:
    before = offset % period
    if any(ends := (before, -(before + flags.shape[1]) % period)):
        flags = np.pad(flags, ((0, 0), ends))
    return flags.reshape(len(flags), -1, period)


def _add_updates(records: Records, sums: NDArray[Any], advance: Advance) -> None:
    """Compare each record with the same rank's next one, and spread the change over the updates."""
    table, reported = records.table, 0
    total = sum(part.entry.recorded_bytes for part in records.parts)
    order = np.lexsort([table["step"], table["rank"]]).tolist()
    for done, (old, new) in enumerate(pairwise(order)):
        parts, shape = (records.part(old), records.part(new)), records.shape(old)
        clock = "step" if min(table["global_step"][[old, new]]) < 0 else "global_step"
        updates = int(table[clock][new] - table[clock][old])
        ours, theirs = ((part.info.rank, part.info.shard) for part in parts)
        is_alike = ours == theirs and records.shape(new) == shape
        is_finite = sums["count"][[old, new]].all() and not sums["nonfinite"][[old, new]].any()
        if updates > 0 and is_alike and is_finite and not any(p.info.reduce for p in parts):
            starts = table["start"][[old, new]] * [math.prod(part.row_shape) for part in parts]
            for offset in range(0, math.prod(shape), _AT_ONCE):
                stop = min(offset + _AT_ONCE, math.prod(shape))
                before, after = (
                    part.read(start + offset, start + stop)
                    for part, start in zip(parts, starts.tolist(), strict=True)
                )
                change = np.abs(np.subtract(after, before, dtype=np.result_type(after, float)))
                sums["moved"][old] += np.einsum("i,i", change, change) / updates**2
            sums["base"][old] = sums["squares"][old]
        advance(total * done // len(order) - reported)
        reported = total * done // len(order)
    advance(total - reported)
