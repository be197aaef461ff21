"""Streams that belong together, so that copying or removing some leaves the others readable."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import get_args

from lightning_tap.config.values import KindName
from lightning_tap.errors import DamageError
from lightning_tap.format import tagged
from lightning_tap.format.names import STRUCTURE, StreamName
from lightning_tap.read.reader import RunReader

_SIZES, _MASK = "@sizes", "@mask"
_SPARSE_SUFFIXES = ("@indices", "@values")


class Companions:
    """Finds the streams that hold pieces of another's values.

    Those are the indices and values of a sparse tensor, the sizes of a nested one, an array's mask,
    and the tensors inside a list, a mapping or a quantized weight.
    Each is named by a suffix to the name of its owner.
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
        found = {name + _SIZES, name + _MASK}
        try:
            if (
                self._reader.stream_name(name).kind == "state_dict"
            ):  # the parts of a tensor subclass
                found |= {
                    other
                    for other in candidates
                    if other.startswith(f"{name}@") and not self._reader.parts(other)[0].info.reduce
                }
            if not all(part.info.torch_dtype for part in self._reader.parts(name)):
                records = self._reader.scan(name)
                for index in range(len(records)):
                    if not records.part(index).info.torch_dtype:
                        tagged.loads(records.array(index).tobytes(), record=found.add)
        except DamageError:  # such a stream must still be removable
            found |= {name + suffix for suffix in _SPARSE_SUFFIXES}
        return found & candidates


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
