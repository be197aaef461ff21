"""Matching the streams of two runs by name."""

import re
from collections.abc import Mapping
from dataclasses import replace

from lightning_tap.errors import ConfigError, nearest
from lightning_tap.read.reader import RunReader

_WITHOUT_LAYERS = ("batch", "loss", "rng")


def match_streams(a: RunReader, b: RunReader, rename: Mapping[str, str] | None) -> dict[str, str]:
    """Map each stream of A to the name that it would have in B.

    Raises:
        ConfigError: `rename` names a layer that A lacks, or maps two streams to one.
    """
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(name, str) for pair in rename.items() for name in pair
    ):
        raise ConfigError(f"rename={rename!r:.60}: write {{'layer in A': 'its name in B'}}")
    ours, theirs = _layer_names(a), _layer_names(b)
    prefixes = {}
    for old, new in rename.items():
        if any(_is_inside(name, old) for name in ours):
            prefixes[old] = new
        elif any(_is_inside(n, new) for n in ours) and any(_is_inside(n, old) for n in theirs):
            prefixes[new] = old  # the pair can only be meant the other way round
        else:
            layers = {name.partition("@")[0] for name in ours}
            raise ConfigError(
                f"rename names {old!r}, which is not a layer of {a.path}: the nearest are "
                f"{nearest(old, layers)}"
            )

    sources: dict[str, str] = {}
    for name in a.streams:
        stream = a.stream_name(name)
        found = [old for old in prefixes if _is_inside(stream.name, old)]
        if found and stream.kind not in _WITHOUT_LAYERS:
            old = max(found, key=len)
            rest = stream.name[len(old) :] if old else f".{stream.name}"
            renamed = replace(stream, name=(prefixes[old] + rest).removeprefix("."))
            stream = renamed if old or str(renamed) in b else stream
        if (target := str(stream)) in sources:
            raise ConfigError(
                f"rename gives {sources[target]} and {name} the same name, {target}: rename both"
            )
        sources[target] = name
    return {name: target for target, name in sources.items()}


def _layer_names(reader: RunReader) -> set[str]:
    streams = map(reader.stream_name, reader.streams)
    return {stream.name for stream in streams if stream.kind not in _WITHOUT_LAYERS}


def _is_inside(name: str, layer: str) -> bool:
    """Say whether a name is a layer's, or that of something in it. All are inside ""."""
    return not layer or bool(re.match(rf"{re.escape(layer)}($|[.@])", name))
