"""Taking the settings from a constructor's arguments.

`settings.py` defines them. A constructor lists them again only so that editors and LightningCLI
can, and tests/test_docstrings.py checks each such list against the definition.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

from lightning_tap.config.settings import Rule, TapSettings

TAP_KEYS = {*Rule.model_fields, *TapSettings.model_fields}


def given_settings(
    constructor: Callable[..., None], arguments: Mapping[str, Any], keys: Container[str]
) -> dict[str, Any]:
    """Return a constructor's keyword arguments that are among `keys` and not at their defaults.

    A default must be left out, or it would clash with the same key in another spelling.
    """
    defaults = constructor.__kwdefaults__ or {}
    return {
        key: arguments[key]
        for key, default in defaults.items()
        if key in keys and arguments[key] is not default
    }
