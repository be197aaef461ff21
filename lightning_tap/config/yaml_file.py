"""Settings from a YAML file, with the file and line in every error.

Scalars are taken as text and given their type by the setting, because YAML's own guesses are
traps here: it reads `off` as false, `010` as 8 and `1e3` as text.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_tap.config.settings import (
    KeyPath,
    Rule,
    tap_settings,
)
from lightning_tap.config.values import plain_word
from lightning_tap.errors import ConfigError

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 20
_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_TAG + t for t in ("str", "int", "float", "bool", "null", "timestamp", "value")}
_NAME_KEYS = {"layers", "exclude", "tensors"}


def load_keys(file: str | os.PathLike[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Read and check `file`, as keywords. An override of a rule key applies to every rule."""
    reader = _Reader(Path(file))
    given = reader.read()
    for key, value in overrides.items():
        if key not in Rule.model_fields or not given.get("rules"):
            given[key] = value
            reader.forget(key)
            continue
        rules = given["rules"] if isinstance(given["rules"], list) else [given["rules"]]
        for rule in rules:
            if isinstance(rule, dict):
                rule[key] = value
    tap_settings(given, reader.at)
    return given


class _Reader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._lines: dict[KeyPath, int] = {}
        self._size = 0

    def read(self) -> dict[str, Any]:
        text = self._text()
        try:
            root = yaml.compose(text, Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position)
            raise self._error(line, "a control character: save the file as UTF-8 text") from None
        except RecursionError:
            raise self._error(0, "nested too deeply: write plain keys and lists") from None
        if not isinstance(root, yaml.MappingNode) or not root.value:
            problem = "the file is empty" if root is None else "no keys at the top"
            raise self._error(0, f"{problem}: write settings such as 'layers: head'")
        return self._mapping(root, ())

    def at(self, key: KeyPath) -> str:
        """Return the file and the line of `key`, or of the nearest key that contains it."""
        while key and key not in self._lines:
            key = key[:-1]
        line = self._lines.get(key, 0)
        return "" if line < 0 else f"{self._file}, line {line + 1}: "

    def forget(self, key: str) -> None:
        """Note that the value of `key` is no longer the file's."""
        self._lines = {path: line for path, line in self._lines.items() if path[0] != key}
        self._lines[(key,)] = -1

    def _text(self) -> str:
        try:
            with self._file.expanduser().open("rb") as file:
                raw = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{self._file}: {error.strerror}: give a YAML file's path") from None
        if len(raw) > _MAX_BYTES:
            raise ConfigError(f"{self._file} is over 1 MB: give a settings file, with globs")
        try:
            return raw.decode(json.detect_encoding(raw))  # YAML allows the encodings of JSON
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start)
            raise self._error(line, "unknown encoding: save the file as UTF-8") from None

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self._file}, line {line + 1}: {message}")

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> ConfigError:
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        problem = " ".join(filter(None, (error.context, error.problem)))
        if "alias" in problem:
            hint = 'a leading * starts an alias in YAML: quote the pattern, as in "*.mlp"'
        elif "\t" in "".join(text.splitlines()[line : line + 1]):
            hint = "YAML takes no tabs: write spaces"
        elif "```" in text:
            hint = "the file has a Markdown fence: take out the lines with ```"
        elif (position := text.find("\N{NO-BREAK SPACE}")) >= 0:
            line, hint = text.count("\n", 0, position), "a no-break space: write a plain one"
        else:
            hint = f"{problem}: check the indentation, and quote values with special characters"
        return self._error(line, hint)

    def _value(self, node: yaml.Node, key: KeyPath) -> Any:
        line = node.start_mark.line
        self._lines.setdefault(key, line)
        self._count(node, len(key))
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG + "map":
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode) and node.tag == _TAG + "seq":
            return [self._value(item, (*key, i)) for i, item in enumerate(node.value)]
        if node.tag not in _SCALAR_TAGS or not isinstance(node, yaml.ScalarNode):
            raise self._error(line, f"the tag {node.tag} is not read: write a plain value")
        if node.tag == _TAG + "null" or key[0] == "storage_options":
            return yaml.constructor.SafeConstructor().construct_object(node)
        if node.tag == _TAG + "float" and _NAME_KEYS & set(key) and _lossy(node.value):
            raise self._error(line, f'{node.value} is a number to YAML: write "{node.value}"')
        return node.value

    def _mapping(self, node: yaml.MappingNode, key: KeyPath, depth: int = 0) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name_node, value in node.value:
            line = name_node.start_mark.line
            self._count(name_node, len(key) + depth)
            if name_node.tag == _TAG + "merge":
                others = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for other in others:
                    if not isinstance(other, yaml.MappingNode):
                        raise self._error(line, "<< merges keys: point it at a mapping")
                    self._count(other, len(key) + depth)
                    merged = self._mapping(other, key, depth + 1) | merged
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise self._error(line, "a key must be a word, such as 'layers'")
            name = name_node.value if "storage_options" in key else plain_word(name_node.value)
            if name in own:
                raise self._error(line, f"{name} is given twice: keep one, or write a list")
            self._lines[(*key, name)] = line
            own[name] = self._value(value, (*key, name))
        return merged | own

    def _count(self, node: yaml.Node, depth: int) -> None:
        # An alias costs its size at each use, and one inside its own anchor has no end.
        self._size += 8 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._size > _MAX_BYTES or depth > _MAX_DEPTH:
            raise self._error(
                node.start_mark.line, "the file expands past 1 MB: write it with fewer aliases"
            )


def _lossy(text: str) -> bool:
    try:
        return str(float(text)) != text
    except ValueError:
        return True
