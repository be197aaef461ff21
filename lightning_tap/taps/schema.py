"""The JSON Schema of a settings file, by which editors complete and explain its keys.

python -m lightning_tap.taps.schema > configs/schema.json
"""

import inspect
import json
import re
from typing import Any

from lightning_tap.config.settings import TapSettings
from lightning_tap.taps.lightning.tap import ActivationTap

_TEXT_OR_NUMBER = {"type": ["string", "integer"]}


def schema() -> dict[str, Any]:
    """Take the types from the settings, and the descriptions from the tap's docstring."""
    top = TapSettings.model_json_schema()
    rule, window = top["$defs"]["Rule"], top["$defs"]["Window"]
    arguments = (inspect.getdoc(ActivationTap) or "").partition("Args:")[2]
    described = dict(re.findall(r"(?m)^ {4}(\w+): (.*(?:\n {8}.*)*)", arguments))
    for model in (top, rule, window):
        for key, given in model["properties"].items():
            is_size = key.endswith("_memory")
            entry = _TEXT_OR_NUMBER if is_size else _as_written(given)
            text = " ".join((given.get("description") or described[key]).split())
            default = {} if given.get("default") in (None, []) else {"default": given["default"]}
            model["properties"][key] = {"description": text, **entry, **default}
    top["properties"] |= rule["properties"]  # at the top they make one rule
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **top,
        "title": "lightning-tap",
        "description": "The arguments of ActivationTap.",
    }


def _as_written(given: dict[str, Any]) -> dict[str, Any]:
    """Allow one value for a list, and a number for a name."""
    entry = {k: v for k, v in given.items() if k not in ("title", "default", "description")}
    if "anyOf" in entry:
        choices = [_as_written(each) for each in entry["anyOf"] if each.get("type") != "null"]
        return choices[0] if len(choices) == 1 else {"anyOf": choices}
    if entry.get("type") == "array":
        item = _TEXT_OR_NUMBER if entry["items"] == {"type": "string"} else entry["items"]
        return {"anyOf": [item, {"type": "array", "items": item}]}
    return entry


if __name__ == "__main__":
    print(json.dumps(schema(), indent=2))
