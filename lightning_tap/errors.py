"""The errors and the warning that lightning-tap raises."""

import difflib
import importlib.util
import sys
import warnings
from collections.abc import Iterable


class TapError(Exception):
    """The base class of every error that lightning-tap raises.

    It is raised itself when a write fails, or when a method is called at the wrong time.
    """

    def __str__(self) -> str:
        # Not through super(), since a KeyError would put the message in quotes.
        return escape_controls(Exception.__str__(self))


class ConfigError(TapError, ValueError):
    """A setting or an argument is wrong. The message says what to write instead."""


class DamageError(TapError):
    """A file of a run is missing, truncated or altered. The message names the file."""


class NotRecordedError(TapError, KeyError):
    """The run has no such stream or record. The message says what it has, or what to record."""


class TapWarning(UserWarning):
    """Something that was asked for is not recorded, or may not be what was meant.

    Examples:
        To make these warnings errors:

        >>> import warnings
        >>> warnings.simplefilter("error", TapWarning)
    """


def escape_controls(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide, except line ends and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def warn(message: str) -> None:
    """Issue a `TapWarning` from the caller's line, also if the same text was issued before.

    `warnings.warn` would take a second run's warnings for repeats of the first's, and drop them.
    """
    caller = sys._getframe(1)
    location = caller.f_code.co_filename, caller.f_lineno, caller.f_globals["__name__"]
    warnings.warn_explicit(escape_controls(message), TapWarning, *location)


def nearest(word: str, choices: Iterable[str], count: int = 3) -> str:
    """List, quoted, the choices that are most like `word`."""
    return ", ".join(map(repr, difflib.get_close_matches(word, list(choices), count, cutoff=0)))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Ask whether `word` is a typo of one of the choices, or say nothing if none is like it."""
    similar = difflib.get_close_matches(word, list(choices), 1)
    return f"did you mean {similar[0]!r}? " if similar else ""


def require_extra(what: str, package: str, extra: str) -> None:
    """Raise if a package that an extra installs is missing."""
    if importlib.util.find_spec(package) is None:
        raise TapError(
            f"{what} needs an extra. In your clone of lightning-tap, run pip install '.[{extra}]'"
        )


def require_torch(what: str) -> None:
    """Raise if this is an installation for reading alone."""
    if importlib.util.find_spec("torch") is None:
        raise TapError(
            f"{what} needs torch. Use a stream's read() for NumPy arrays, or in your clone of "
            "lightning-tap run pip install ."
        )
