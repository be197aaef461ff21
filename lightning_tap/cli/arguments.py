"""The commands' arguments, and their help."""

import argparse
import textwrap
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn

from lightning_tap.cli import commands, housekeeping
from lightning_tap.config.values import STAGES

_SHARED: dict[str, dict[str, Any]] = {
    "run": {"metavar": "RUN", "help": "the run's folder or URL"},
    "--attempt": {"type": int, "metavar": "N", "help": "read the run as this attempt left it"},
    "--streams": {
        "action": "append",
        "metavar": "GLOB",
        "help": "a stream, or a pattern in quotes such as 'train/output/*'; may be repeated",
    },
    "--steps": {
        "type": housekeeping.step_range,
        "metavar": "START:STOP",
        "help": "as a Python slice: 20:30 is the steps 20 to 29, and ::10 every tenth",
    },
    "--json": {"action": "store_true", "help": "print JSON, for scripts"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"lightning-tap: {message}; see {self.prog} --help\n")


def parser() -> argparse.ArgumentParser:
    """Make the parser. What it returns has the function to call as `command`."""
    top = _Parser(
        prog="lightning-tap",
        description="Plan, check, plot and export recordings of training runs.",
        epilog="To see it work, run lightning-tap demo. Each command has a --help of its own.",
    )
    top.add_argument("--version", action="version", version=version("lightning-tap"))
    subparsers = top.add_subparsers(required=True, metavar="COMMAND")

    def add(function: Callable[..., int], example: str, *shared: str) -> Callable[..., object]:
        name, (purpose, _, more) = function.__name__, (function.__doc__ or "").partition("\n\n")
        command = subparsers.add_parser(
            name,
            help=purpose,
            description=textwrap.fill(" ".join([purpose, *more.split()]), 79),
            epilog=f"example:\n  lightning-tap {name} {example}".rstrip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(command=function)
        for key in shared:
            command.add_argument(key, **_SHARED[key])
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        return command.add_argument

    add(commands.demo, "")

    option = add(commands.plan, "tap.yaml --model train:Model --batch train:loader", "--json")
    option("config", metavar="CONFIG", nargs="?", help="a YAML file; without one, list the layers")
    option(
        "--model",
        required=True,
        metavar="MODULE:NAME",
        help="a class or function that makes the model, or the model and a batch",
    )
    option("--batch", metavar="MODULE:NAME", help="a function that makes a batch or a DataLoader")
    option("--steps", type=int, default=1000, metavar="N", help="give the total for N steps (1000)")

    add(commands.info, "demo.zarr", "run", "--streams", "--attempt", "--json")
    add(commands.verify, "demo.zarr", "run", "--json")

    option = add(commands.report, "demo.zarr -o report.html", "run", "--attempt", "--json")
    option("-o", "--output", metavar="FILE", help="for x.zarr, by default ./x-report.html")
    option(
        "--unit-axis",
        type=int,
        metavar="N",
        help="where to look for dead units: by default the axis that the model says",
    )

    option = add(commands.view, "demo.zarr", "run", "--attempt")
    option("--port", type=int, default=0, metavar="N", help="by default, any free port")
    option("--no-browser", action="store_true", help="only print the URL, as for use over SSH")

    option = add(commands.explain, "run.zarr --step 120", "run", "--attempt", "--json")
    option("--step", type=int, metavar="N", help="by default each trigger, or the largest spikes")
    option("--stage", default="train", choices=STAGES, help="the stage to look at (train)")

    option = add(commands.diff, "before.zarr after.zarr -o diff.html", "--streams", "--json")
    option("a", metavar="A", help="the run to trust")
    option("b", metavar="B", help="the run to check")
    option("--noise", metavar="C", help="a harmless rerun of A, which sets the tolerances")
    option("-o", "--output", metavar="FILE", help="write the errors' plots to this HTML file")
    option(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="a layer's name in A, and in B; it can be given several times",
    )
    option("--ignore", **_SHARED["--streams"] | {"help": "streams to leave out; may be repeated"})
    option("--steps", **_SHARED["--steps"])
    for run in "AB":
        text = f"read {run} as this attempt left it"
        option(f"--attempt-{run.lower()}", type=int, metavar="N", help=text)

    example = "demo.zarr acts x=train/output/blocks.0 --row-axes 2"
    option = add(commands.export, example, "run", "--attempt", "--json")
    option("folder", metavar="FOLDER", help="a new or empty local folder")
    option(
        "columns", metavar="KEY=STREAM", nargs="+", help="a key of the TensorDict, and its stream"
    )
    option(
        "--row-axes",
        type=int,
        default=1,
        metavar="N",
        help="leading axes that fold into rows: 1 (the default) for samples, 2 for tokens",
    )
    option("--where", metavar="STREAM", help="a mask: rows where it is 0 are dropped")
    option(
        "--per-sample",
        action="append",
        default=[],
        metavar="KEY",
        help="repeat this column over its sample's rows, although it has more axes",
    )
    option("--coordinates", action="store_true", help="add step, rank, call, sample and position")

    example = "demo.zarr part.zarr --streams 'train/output/*' --steps 20:30"
    option = add(housekeeping.copy, example, "run", "--streams", "--attempt", "--json")
    option("out", metavar="OUT", help="a new or empty folder, or a URL")
    option("--steps", **_SHARED["--steps"])

    option = add(housekeeping.remove, "demo.zarr --streams '*/output_grad/*'", "run", "--json")
    option("--streams", required=True, **_SHARED["--streams"])
    option("-y", "--yes", action="store_true", help="don't ask")
    return top
