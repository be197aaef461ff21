"""What a part says about itself."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from crc32c import crc32c

from lightning_tap.format.chunks import Grid
from lightning_tap.format.shards import REQUIREMENT, ShardGrid

KNOWN_REQUIREMENTS = frozenset({"json", "shard", "group", REQUIREMENT})


@dataclass(frozen=True)
class Shard:
    """Where a rank's piece lies in the whole tensor."""

    global_shape: tuple[int, ...]
    offset: tuple[int, ...]


@dataclass(frozen=True)
class Group:
    """Ranks whose records have one name, but are neither different batches nor known copies.

    With an `axis`, they are consecutive slices of one tensor. Otherwise they make one value only if
    they turn out to be equal.
    """

    first_rank: int
    size: int
    axis: int | None = None


@dataclass(frozen=True)
class PartInfo:
    """The attributes of a part. A part of tagged JSON has no `torch_dtype`."""

    rank: int
    attempt: int
    torch_dtype: str | None
    layout: str
    folded: int
    shard: Shard | None = None
    reduce: str | None = None
    fields: tuple[str, ...] = ()
    group: Group | None = None

    def attributes(self, shards: ShardGrid | None = None) -> dict[str, Any]:
        """Return the attributes of the part's group, given the shards of its `data`."""
        needs = {
            "json": self.torch_dtype is None,
            "shard": self.shard,
            REQUIREMENT: shards,
            "group": self.group,
        }
        attributes: dict[str, Any] = {
            "rank": self.rank,
            "attempt": self.attempt,
            "torch_dtype": self.torch_dtype,
            "layout": self.layout,
            "folded": self.folded,
            "requires": [word for word, is_needed in needs.items() if is_needed],
        }
        if self.shard:
            attributes |= {"global_shape": self.shard.global_shape, "offset": self.shard.offset}
        if self.reduce:
            attributes["reduce"] = self.reduce
        if self.fields:
            attributes["fields"] = self.fields
        if self.group:
            attributes["group"] = asdict(self.group)
        return attributes

    @classmethod
    def from_attributes(cls, given: Mapping[str, Any]) -> "PartInfo":
        """Undo `attributes`."""
        shard = None
        if given["layout"] == "shard":
            shard = Shard(tuple(given["global_shape"]), tuple(given["offset"]))
        keys = ("rank", "attempt", "torch_dtype", "layout", "folded")
        reduce, fields = given.get("reduce"), tuple(given.get("fields", ()))
        group = Group(**given["group"]) if "group" in given else None
        required = {key: given[key] for key in keys}
        return cls(**required, shard=shard, reduce=reduce, fields=fields, group=group)

    def digest(self, path: str, data_type: str, grid: Grid, shards: ShardGrid | None = None) -> int:
        """Checksum all that gives the part's bytes their meaning."""
        facts = [path, self.attributes(shards), data_type, grid.row_shape, grid.chunk_shape]
        if shards:
            facts.append(shards.shape)
        return checksum(facts)


def checksum(value: object) -> int:
    """The crc32c of a value's canonical JSON."""
    return crc32c(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
