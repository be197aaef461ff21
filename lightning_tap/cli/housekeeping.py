"""The commands that copy and prune a run. Each one's docstring is its help."""

import json
import sys
from argparse import ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

from rich.filesize import decimal

from lightning_tap.analysis import summary
from lightning_tap.errors import NotRecordedError, TapError
from lightning_tap.housekeeping.remove import (
    Removal,
    finish_removal,
    locked,
    plan_removal,
    remove_streams,
)
from lightning_tap.read.html import printable
from lightning_tap.read.reader import RunReader, open_reader
from lightning_tap.run import open_run, reader_of


def copy(arguments: Namespace) -> int:
    """Copy some streams and steps as a run of their own.

    This is also the safe way to take a snapshot of a run that is being written. A copy that was
    interrupted doesn't open.
    """
    run = open_run(arguments.run, attempt=arguments.attempt)
    copied = reader_of(run.copy(arguments.out, streams=arguments.streams, steps=arguments.steps))
    if arguments.json:
        print(json.dumps({"path": copied.path, "streams": copied.streams}, indent=2))
    else:
        print(f"{copied.path}: {summary.total(copied)}")
    return 0


def remove(arguments: Namespace) -> int:
    """Delete streams from a run.

    It shows what would go, and asks first. It refuses a run that is being written. If it is
    killed, the run has either all of those streams or none, and running it again frees the space.
    """
    reader = open_reader(arguments.run)
    with locked(reader), redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        if finished := finish_removal(reader):
            print("Finished an earlier removal, which had been interrupted.")
        try:
            removal = plan_removal(reader, arguments.streams)
        except NotRecordedError:
            if not finished:
                raise
            # The command that was killed is being run again, so its streams are gone already.
            gone = reader.match(arguments.streams, also=finished)
            rest = [name for name in gone if name in reader]
            removal = plan_removal(reader, rest) if rest else Removal([], {}, [], 0, 0)
        if removal.streams:
            _show(reader, removal)
            if not (arguments.yes or _is_confirmed()):
                print("Nothing was removed.")
                return 1
            remove_streams(reader, removal)
        print(f"{reader.path}: {summary.total(reader)}")
    if arguments.json:
        facts = asdict(removal)
        del facts["structures"]
        print(json.dumps({"path": reader.path, **facts}, indent=2))
    return 0


def step_range(text: str) -> range:
    """Read steps that are written as a Python slice, such as 20:30, or as one number."""
    try:
        fields = [int(field) if field.strip() else None for field in text.split(":")]
        if len(fields) == 1:
            fields.append(int(text) + 1)
        if all(field is None or field >= 0 for field in fields):
            return range(sys.maxsize)[slice(*fields)]
    except (ValueError, TypeError):
        pass
    raise ArgumentTypeError(
        f"{text!r} is not a range: write 20:30 for the steps 20 to 29, or 20, 20: or 0:1000:10"
    )


def _show(reader: RunReader, removal: Removal) -> None:
    summary.show([summary.of(reader, name) for name in removal.streams])
    for alias, name in removal.tied.items():
        print(f"{printable(alias)} is tied to {printable(name)}, and goes with it.")
    count, total = len(removal.streams), len(reader.streams)
    print(f"Removing these {count} of {total} streams frees {decimal(removal.stored_bytes)}.")
    if removal.linked_bytes:
        size = decimal(removal.linked_bytes)
        print(f"Another {size} lie behind a link. They are kept, since another run may use them.")


def _is_confirmed() -> bool:
    try:
        return input("Remove them for good? [y/N] ").strip().lower() in ("y", "yes")
    except (EOFError, OSError):
        print()
        raise TapError("nothing was removed, since no answer came: add --yes") from None
