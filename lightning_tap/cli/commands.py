"""The commands. Each returns its exit status, and its docstring is its help."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

from rich.filesize import decimal

from lightning_tap.analysis import explain as explanations
from lightning_tap.analysis import summary
from lightning_tap.analysis.report.document import checked_target
from lightning_tap.errors import ConfigError
from lightning_tap.read.html import printable
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.read.reader import open_reader
from lightning_tap.read.verify import chunk_count, problems
from lightning_tap.run import compare, open_run

_DIFF_STATUSES = {"identical": 0, "rounding": 0, "diverged": 3, "incomplete": 4}


def demo(arguments: Namespace) -> int:
    """Record a small transformer's training, and report on it.

    This writes demo.zarr and demo-report.html in the current folder, in place of an earlier
    demo's. It downloads nothing.
    """
    from lightning_tap import demo  # loads torch and Lightning, which most commands don't need

    demo.train()
    demo.read_back()
    demo.suggest()
    return 0


def plan(arguments: Namespace) -> int:
    """Show what settings would record from a model.

    This is a dry run on a copy of the model, and writes nothing.
    """
    from lightning_tap.taps.lightning import ActivationTap, factories  # loads torch and Lightning

    with redirect_stdout(sys.stderr):  # what the user's code prints is not part of the answer
        model, batch = factories.model_and_batch(arguments.model, arguments.batch)
        file = arguments.config
        tap = ActivationTap.from_yaml(file, quiet=True) if file else ActivationTap(quiet=True)
        preview = tap.plan(model, batch, steps=arguments.steps)
    print(json.dumps(asdict(preview), indent=2) if arguments.json else preview)
    return 0


def info(arguments: Namespace) -> int:
    """List a run's streams, with their steps, shapes and sizes.

    A * in a shape is a length that varies. Exits with 1 if a stream can't be read.
    """
    reader = open_reader(arguments.run, attempt=arguments.attempt)
    names = reader.match(arguments.streams)
    streams = [summary.of(reader, name) for name in names]
    if arguments.json:
        keys = ("attempts", "partial_steps", "incomplete_steps", "triggers")
        facts = {key: getattr(reader, key) for key in keys}
        _print_json(path=reader.path, **facts, streams=[asdict(line) for line in streams])
    else:
        print(f"{reader.path}: {summary.total(reader, names)}", *summary.notes(reader), sep="\n")
        summary.show_by_kind(reader, streams)
    return _status([line.error for line in streams if line.error])


def verify(arguments: Namespace) -> int:
    """Check every file of a run against its checksum.

    Exits with 1 if any is missing or damaged, and names the streams and steps that it held.
    """
    reader = open_reader(arguments.run)
    parts = reader.view.all_parts()
    chunks = chunk_count(reader)
    with progress_bar("Verifying", sum(part.entry.stored_bytes for part in parts)) as advance:
        found = list(problems(reader, advance))
    if arguments.json:
        _print_json(path=reader.path, chunks=chunks, problems=found)
    elif found:
        print(*found, f"{reader.path} is damaged: {len(found)} found", sep="\n", file=sys.stderr)
    else:
        print(f"{reader.path}: no damage found in {len(reader.streams)} streams, {chunks} chunks")
    return int(bool(found))


def report(arguments: Namespace) -> int:
    """Plot a run in one HTML file.

    It shows the loss, the size of activations and gradients by layer and step, dead units,
    update-to-weight ratios and the first NaN or infinity, as far as the run has them. Exits with 1
    if it had to leave out a damaged stream.
    """
    from lightning_tap.analysis.report.page import write_report  # loads matplotlib

    reader = open_reader(arguments.run, attempt=arguments.attempt)
    found = write_report(reader, arguments.output, arguments.unit_axis, progress=True)
    first = found.first_nonfinite
    if arguments.json:
        facts = {"path": str(found.path), "first_nonfinite": first and first._asdict()}
        _print_json(**vars(found) | facts)
    else:
        print(f"{found.path}: {len(found.plots)} plots")
        if first:
            stream = printable(first.stream)
            print(f"The first NaN or infinity is in {stream} at step {first.step}.")
    return _status(found.errors)


def view(arguments: Namespace) -> int:
    """Explore a run in the browser.

    The page leads from the loss and the heat maps to a layer, a tensor and a single unit, and
    follows a run that is being written. It is served on 127.0.0.1 until you press Ctrl-C, and only
    under the secret path in the URL that is printed.
    """
    with open_run(arguments.run, attempt=arguments.attempt).view(arguments.port) as viewer:
        print(viewer.url, flush=True)
        print("Press Ctrl-C to stop the viewer.", file=sys.stderr)
        if not arguments.no_browser:
            viewer.open_browser()
        viewer.wait()
    return 0


def explain(arguments: Namespace) -> int:
    """Find the samples and the layers behind a loss spike.

    For each trigger of the flight recorder, or else for the steps that stand out in the stored
    loss, this lists the samples with the largest losses or gradients, and the layers that first
    left their usual range. If the run lacks what that needs, it gives the rule to add.
    """
    reader = open_reader(arguments.run, attempt=arguments.attempt)
    if arguments.step is None:
        found, notes = explanations.explain_run(reader, arguments.stage)
    else:
        found, notes = [explanations.explain(reader, arguments.step, arguments.stage)], []
    if arguments.json:
        _print_json(path=reader.path, steps=[each.as_json() for each in found], notes=notes)
    else:
        print(*found, *notes, sep="\n\n")
    return 0


def diff(arguments: Namespace) -> int:
    """Say where two runs diverge.

    It names the first step and stream that differ by more than rounding explains. Exits with 3 if
    there is one, with 4 if nothing diverged but a run lacks layers or steps, and with 0 if the runs
    are identical or differ only by rounding.
    """
    rename = {}
    for text in arguments.rename:
        old, equals, new = text.partition("=")
        if not equals or old in rename:
            raise ConfigError(f"--rename {text!r}: name each layer once, as in --rename fc=head")
        rename[old] = new
    if arguments.output:
        checked_target(arguments.output)  # now, since comparing may take long
    a = open_run(arguments.a, attempt=arguments.attempt_a)
    b = open_run(arguments.b, attempt=arguments.attempt_b)
    scope = {key: getattr(arguments, key) for key in ("streams", "ignore", "steps")}
    result = compare(a, b, arguments.noise, rename, **scope)
    page = str(result.report(arguments.output)) if arguments.output else None
    if arguments.json:
        _print_json(**result.to_dict(), report=page)
    else:
        print(result)
        if page:
            print(f"The plots are in {page}.")
    return _DIFF_STATUSES[result.verdict]


def export(arguments: Namespace) -> int:
    """Write streams as a memory-mapped TensorDict.

    Records are paired by step, rank and call. TensorDict.load_memmap(FOLDER) opens the result.
    """
    columns: dict[str, str] = {}
    for text in arguments.columns:
        key, equals, stream = text.partition("=")
        if not equals or key in columns:
            raise ConfigError(
                f"{text!r}: give each stream a key of its own, as in x=train/output/fc"
            )
        columns[key] = stream
    options = ("row_axes", "where", "per_sample", "coordinates")
    data = open_run(arguments.run, attempt=arguments.attempt).to_memmap(
        arguments.folder, columns, **{name: getattr(arguments, name) for name in options}
    )
    specs = {
        key: {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
        for key, tensor in data.items()
    }
    if arguments.json:
        _print_json(path=arguments.folder, rows=len(data), columns=specs)
        return 0
    size = decimal(data.bytes())
    print(f"{arguments.folder}: {len(data)} rows, {size}")
    for key, spec in specs.items():
        print(f"  {key}: {spec['dtype']} {spec['shape']}")
    return 0


def complain(message: str) -> None:
    """Print one line on stderr."""
    lines = (line.strip() for line in message.splitlines())
    print("lightning-tap:", *filter(None, lines), file=sys.stderr)


def _status(errors: list[str]) -> int:
    for error in errors:
        complain(error)
    return int(bool(errors))


def _print_json(**facts: object) -> None:
    print(json.dumps(facts, indent=2))
