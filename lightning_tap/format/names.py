"""Names of streams and parts, and their spelling on disk."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from lightning_tap.config.values import LOOP_STAGES
from lightning_tap.errors import ConfigError

OWN = "_tap"
"""The group for what the run keeps about itself."""

STRUCTURE = "structure"
"""The kind of the streams that say how other records nest. They are kept under `OWN`."""

STATE_METADATA = "state_dict@metadata"
"""The structure that holds the `_metadata` of a state_dict."""

IN_WINDOW = "@window"
"""Ends the name of a structure that a flight recorder dumped, which goes before the other."""

WRAPPERS = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_forward_module",
    "_original_module",
)
"""What the wrappers of torch and Fabric add to a layer's name. Stream names leave these out."""

_UNSAFE = re.compile(rb"[^A-Za-z0-9._@-]|\A\.|\.\Z")
_RESERVED = re.compile(r"(?is)zarr\.json|__.*|(con|prn|aux|nul|com\d|lpt\d)(\..*)?")
_ESCAPED = re.compile(rb"~([0-9A-F]{2})")
_SEGMENT = re.compile(r"(?!\.)[A-Za-z0-9._@~-]+")
_LONGEST = 255
_HASH_MARK = "~~"
"""Comes before the hash in a folder that does not spell a name. `escape` never gives it."""


@dataclass(frozen=True)
class StreamName:
    """A stream's name. A `DataSaver`'s streams have neither stage nor kind."""

    stage: str
    kind: str
    name: str
    is_hashed: bool = field(default=False, compare=False)
    """Whether its folder ends in a hash, since another's differs only by letter case."""

    def __str__(self) -> str:
        return f"{self.stage}/{self.kind}/{self.name}" if self.stage else self.name

    @property
    def path(self) -> str:
        """The stream's group in the run."""
        name = escape(self.name, at_top=not self.stage)
        if self.is_hashed or len(name) > _LONGEST:
            digest = hashlib.sha256(self.name.encode("utf-8", "surrogatepass")).hexdigest()
            name = f"{name[:100]}{_HASH_MARK}{digest[:32]}"
        if self.kind == STRUCTURE:
            return f"{OWN}/{self.stage}/{name}"
        return f"{self.stage}/{self.kind}/{name}" if self.stage else name

    @property
    def is_spelled_out(self) -> bool:
        """Whether the name can be read from the path. Otherwise a marker must list it."""
        return _HASH_MARK not in self.path

    @classmethod
    def from_path(cls, path: str, names: Mapping[str, str]) -> "StreamName":
        """Undo `path`. `names` has, by path, the names that are not spelled out.

        Raises ValueError for any path that could lead out of the run.
        """
        segments = path.split("/")
        if len(segments) not in (1, 3) or not all(map(_SEGMENT.fullmatch, segments)):
            raise ValueError(f"{path!r} is not the path of a stream")
        *above, folder = segments
        stage, kind = (above[1], STRUCTURE) if above[:1] == [OWN] else above or ("", "")
        if _HASH_MARK not in folder:
            return cls(stage, kind, unescape(folder))
        name = names.get(path)
        if not (name and isinstance(name, str)) or cls(stage, kind, name, True).path != path:
            raise ValueError(f"the name of the stream at {path!r} is unknown")
        return cls(stage, kind, name, True)


class Folders:
    """Gives each stream of a run a folder that differs from all others by more than letter case."""

    def __init__(self, earlier: Iterable[StreamName]) -> None:
        self._streams: dict[str, StreamName] = {}
        self._taken: set[str] = set()
        for stream in sorted(earlier, key=lambda stream: stream.path):
            self.assign(stream)

    def assign(self, stream: StreamName) -> StreamName:
        """Return the stream as it is stored. The first of similar names keeps its plain folder."""
        if str(stream) not in self._streams:
            if stream.path.lower() in self._taken:
                stream = replace(stream, is_hashed=True)
            self._taken.add(stream.path.lower())
        known = self._streams.setdefault(str(stream), stream)
        if known != stream:  # a DataSaver's "train/loss/loss" beside the tap's
            raise ConfigError(f"the run has a stream {str(stream)!r} already: choose another name")
        return known


def escape(name: str, at_top: bool = False) -> str:
    """Escape a name, so that every file system and Zarr accept it as a folder's name."""
    if not name:
        raise ConfigError("a stream's name can't be empty: give it one")
    raw = name.encode("utf-8", "surrogatepass")
    text = _UNSAFE.sub(lambda found: b"~%02X" % found[0][0], raw).decode()
    # Not "probe": older runs may have a stream there. It can share its folder with that stage.
    if _RESERVED.fullmatch(text) or (at_top and text.lower() in (OWN, *LOOP_STAGES)):
        text = f"~{ord(text[0]):02X}{text[1:]}"
    return text


def unescape(text: str) -> str:
    """Undo `escape`."""
    raw = _ESCAPED.sub(lambda found: bytes([int(found[1], 16)]), text.encode())
    return raw.decode("utf-8", "surrogatepass")


def part_name(rank: int, attempt: int, number: int) -> str:
    """Name the `number`th part that a rank opens for a stream in an attempt."""
    name = f"rank{rank}"
    if attempt > 0:
        name += f"-attempt{attempt}"
    if number > 0:
        name += f"-{number}"
    return name


def split_part_path(path: str, names: Mapping[str, str]) -> StreamName:
    """Return the stream that a part belongs to; ValueError if `path` is not a part's."""
    stream, _, part = path.rpartition("/")
    if not _SEGMENT.fullmatch(part):
        raise ValueError(f"{path!r} is not the path of a part")
    return StreamName.from_path(stream, names)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts blocks.2 before blocks.10."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", name))]


def glob_regex(pattern: str) -> str:
    """Translate a glob of layers, in which * stays within one name and ** crosses dots."""
    wildcards = {"**.": r"(?:.*\.)?", "**": ".*", "*": r"[^.]*"}
    pieces = re.split(r"((?<![^.])\*\*\.|\*\*|\*)", pattern)
    return "".join(wildcards.get(piece) or re.escape(piece) for piece in pieces)


def without_wrappers(key: str) -> str:
    """Take the words that wrappers add out of a dotted name."""
    return ".".join(word for word in key.split(".") if word not in WRAPPERS)
