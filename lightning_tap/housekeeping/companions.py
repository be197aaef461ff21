"""Streams that belong together, so that copying or removing some leaves the others readable."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import get_args

import numpy as np

from lightning_tap.config.values import KindName
from lightning_tap.errors import DamageError
from lightning_tap.format import tagged
from lightning_tap.format.names import STRUCTURE, StreamName
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records

_LAYER_KINDS = ("input", "output", "input_grad", "output_grad")
"""These store a masked array's mask under a path of its own, so their `@mask` is a real tensor."""


class Companions:
    """Finds the streams that hold pieces of another's values.

    Those are the indices and values of a sparse tensor, the sizes of a nested one, an array's mask,
    and the tensors inside a list, a mapping or a quantized weight.
    Each is named by a suffix to the name of its owner. So is a layer's second output, which may
    be called `mask` or `sizes`, and therefore a name alone never makes a companion.
    """

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        self._candidates: dict[str, set[str]] = defaultdict(set)
        for name in reader.streams:
            for prefix in self._prefixes(name):
                self._candidates[prefix].add(name)

    def including(self, names: Iterable[str]) -> set[str]:
        """Return these streams with their companions, and with the companions of those."""
        found, pending = set(names), list(names)
        while pending:
            new = self._of(pending.pop()) - found
            found |= new
            pending += new
        return found

    def owners(self, names: Collection[str]) -> dict[str, str]:
        """Return those of these streams that belong to a stream that is not among them."""
        prefixes = {prefix for name in names for prefix in self._prefixes(name)}
        return {
            companion: owner
            for owner in sorted(prefixes.difference(names))
            for companion in sorted(self._of(owner))
            if companion in names
        }

    def _prefixes(self, name: str) -> list[str]:
        return [
            name[:i] for i, char in enumerate(name) if char in ".@" and name[:i] in self._reader
        ]

    def _of(self, name: str) -> set[str]:
        if not (candidates := self._candidates.get(name)):
            return set()
        reader, found = self._reader, set[str]()
        with suppress(DamageError):  # such a stream must still be removable
            if reader.stream_name(name).kind == "state_dict":  # the inner tensors of a subclass
                inner = [other for other in candidates if other.startswith(f"{name}@")]
                found.update(other for other in inner if not reader.parts(other)[0].info.reduce)
            for other, fits in ((f"{name}@sizes", _are_sizes), (f"{name}@mask", _is_mask)):
                if other in candidates:
                    first = reader.scan(other)[:1]
                    if len(owner := _at_same_call(reader.scan(name), first)) and fits(first, owner):
                        found.add(other)
            if not all(part.info.torch_dtype for part in reader.parts(name)):
                records = reader.scan(name)
                for index in range(len(records)):
                    if not records.part(index).info.torch_dtype:
                        tagged.loads(records.array(index).tobytes(), record=found.add)
        return found & candidates


def _at_same_call(records: Records, one: Records) -> Records:
    return records.select(**{key: one.table[key] for key in ("step", "rank", "call", "repeat")})


def _are_sizes(sizes: Records, owner: Records) -> bool:
    """Say whether a record has the shape of each item of another, which is padded to fit them."""
    shape = owner.shape(0)
    if sizes.part(0).info.torch_dtype != "int64" or sizes.shape(0) != (*shape[:1], len(shape) - 1):
        return False
    return np.array_equal(sizes.array(0).max(axis=0, initial=0), shape[1:])


def _is_mask(mask: Records, owner: Records) -> bool:
    """Say whether a record is the mask of a NumPy array, which is stored as JSON if it has text."""
    if owner.part(0).stream.kind in _LAYER_KINDS:
        return False
    has_shape = not owner.part(0).info.torch_dtype or mask.shape(0) == owner.shape(0)
    return mask.part(0).info.torch_dtype == "bool" and has_shape


def tied_names(reader: RunReader) -> dict[str, str]:
    """Map each further name of a tied weight to the stream that holds it."""
    found: dict[str, str] = {}
    for stage in {reader.stream_name(name).stage for name in reader.streams}:
        try:
            found |= reader.tied_streams(stage)
        except DamageError:
            continue
    return found


def needed_structures(structures: Iterable[StreamName], kept: Iterable[StreamName]) -> set[str]:
    """Name the hidden streams that are still of use beside the streams that are kept."""
    kinds = {(stream.stage, stream.kind) for stream in kept}
    stages = {stage for stage, _ in kinds}
    needed = set()
    for structure in structures:
        assert structure.kind == STRUCTURE
        kind = structure.name.partition("@")[0]
        # One that is named after no kind, such as the samples' ids, describes its whole stage.
        is_of_kind = kind in get_args(KindName)
        is_needed = (structure.stage, kind) in kinds if is_of_kind else structure.stage in stages
        if is_needed:
            needed.add(str(structure))
    return needed


def stored_streams(reader: RunReader) -> tuple[list[StreamName], list[StreamName]]:
    """List the ordinary streams and the structures, with those that a resume has superseded."""
    streams = dict.fromkeys(part.stream for part in reader.view.all_parts())
    return [s for s in streams if s.kind != STRUCTURE], [s for s in streams if s.kind == STRUCTURE]
