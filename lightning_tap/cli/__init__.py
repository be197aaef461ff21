"""The `lightning-tap` command. Answers go to stdout, and whatever goes wrong to stderr."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

from lightning_tap.cli.arguments import parser
from lightning_tap.cli.commands import complain, demo, plan
from lightning_tap.cli.terminal import escaped_output
from lightning_tap.errors import TapError, escape_controls


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    words = sys.argv[1:] if argv is None else argv
    if not words:
        parser().print_help(sys.stderr)
        return 2
    arguments = parser().parse_args(words)
    runs_a_model = arguments.command in (demo, plan)  # which may draw progress bars of its own
    try:
        with warnings.catch_warnings(), nullcontext() if runs_a_model else escaped_output():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            return int(arguments.command(arguments))
    except BrokenPipeError:  # as with `| head`
        sys.stdout = None
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if arguments.traceback:
            raise
        complain(escape_controls(_error_message(error)))
        return 1


def _error_message(error: Exception) -> str:
    if isinstance(error, TapError | OSError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        return f"this needs {package}, which is not installed: pip install {package}"
    return f"{type(error).__name__}: {error} (--traceback shows where)"
