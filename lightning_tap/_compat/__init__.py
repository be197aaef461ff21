"""Every private call into torch and Lightning, and every patch, each under a plain name.

A release of either library may drop any of them. Then the feature that needs it raises a
`CompatibilityError`, and all others keep working. tests/test_compat.py has a canary for each.
"""

from collections.abc import Callable
from functools import wraps
from importlib import metadata
from typing import ParamSpec, TypeVar

from lightning_tap.errors import TapError

P = ParamSpec("P")
R = TypeVar("R")


class CompatibilityError(TapError):
    """The installed torch or Lightning lacks something that a feature needs."""

    @classmethod
    def of(cls, feature: str, package: str, missing: object) -> "CompatibilityError":
        """Make the error for a feature that needs the `missing` part of a package."""
        return cls(
            f"{feature} needs a private part of {package} that version "
            f"{metadata.version(package)} does not have ({missing}): upgrade lightning-tap, or "
            f"install an earlier {package}"
        )


def needed_for(feature: str, package: str = "torch") -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function that uses private attributes, so that a missing one is a clear error."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                raise CompatibilityError.of(feature, package, error) from error

        return checked

    return decorate
