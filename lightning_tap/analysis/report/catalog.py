"""Which plots there are, and what each shows. The report and the viewer both draw these."""

import re
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_tap.analysis.measures import Source, Wanted
from lightning_tap.analysis.report.survey import Formula, Group
from lightning_tap.config import values
from lightning_tap.config.arguments import checked
from lightning_tap.errors import ConfigError, NotRecordedError, nearest
from lightning_tap.format.names import glob_regex
from lightning_tap.read.reader import RunReader

ALL_STEPS = range(sys.maxsize)


class Plot(NamedTuple):
    """A plot of the streams of one kind. `cells` computes its values from their sums."""

    kind: str
    title: str
    cells: Formula
    label: str = "root mean square"
    is_share: bool = False
    remark: str = ""


def mean(sums: NDArray[Any]) -> Any:
    """Return the mean of the finite values."""
    return sums["total"] / (sums["count"] - sums["nonfinite"])


def size(sums: NDArray[Any]) -> Any:
    """Return the root mean square of the finite values."""
    return np.sqrt(sums["squares"] / (sums["count"] - sums["nonfinite"]))


PLOTS = {
    "loss": Plot("loss", "Loss", mean, "loss"),
    "output": Plot("output", "Size of the outputs", size),
    "input": Plot("input", "Size of the inputs", size),
    "output_grad": Plot("output_grad", "Size of the outputs' gradients", size),
    "input_grad": Plot("input_grad", "Size of the inputs' gradients", size),
    "dead_units": Plot(
        "output",
        "Dead units",
        lambda sums: sums["dead"] / sums["units"],
        "never above zero in a batch",
        is_share=True,
        remark="Next to a ReLU or a GELU, a unit that is never above zero passes little or "
        "nothing on. If the model doesn't say which axis has a layer's units, that layer is left "
        "out until you give unit_axis.",
    ),
    "zeros": Plot(
        "output",
        "Zeros in the outputs",
        lambda sums: sums["zeros"] / sums["count"],
        "values that are exactly zero",
        is_share=True,
    ),
    "updates": Plot(
        "state_dict",
        "Update-to-weight ratios",
        lambda sums: np.sqrt(sums["moved"] / np.where(sums["base"] > 0, sums["base"], np.nan)),
        "‖change‖ / ‖weights‖, per update",
        remark="Without the kind update, the change is that up to the next recorded state, divided "
        "by the updates in between. Moves that cancel out then don't count.",
    ),
    "update": Plot("update", "Size of the updates", size),
    "sample_grad_norm": Plot("sample_grad_norm", "Norms of the samples' gradients", size),
    "param_grad": Plot("param_grad", "Size of the parameters' gradients", size),
    "state_dict": Plot("state_dict", "Size of the weights", size),
    "custom": Plot("custom", "Size of the saved tensors", size),
}
DERIVED = ("dead_units", "zeros", "updates")
"""The plots of shares and ratios, whose streams have a plot of their size too."""


def plots_of(group: Group) -> list[str]:
    """Name the plots of some streams. A `DataSaver`'s have no kind, and count as custom."""
    kind = group.kind or "custom"
    if group.reduction:  # A fingerprint's numbers mean nothing alone.
        is_shown = kind in PLOTS and group.reduction != "fingerprint"
        return [f"{kind}@{group.reduction}"] if is_shown else []
    names = [name for name, plot in PLOTS.items() if plot.kind == kind]
    return [*names, "updates"] if kind == "update" else names


def plot_named(name: str, has_only_scalars: bool) -> Plot:
    """Return a plot. That of a reduction, such as "output@skew", keeps a scalar's sign."""
    kind, _, reduction = name.partition("@")
    if not reduction:
        return PLOTS[name]
    title = f"{kind}, reduced by {reduction}"
    return Plot(kind, title, mean, reduction) if has_only_scalars else Plot(kind, title, size)


def wanted_for(names: Collection[str], unit_axis: int | None) -> Wanted:
    """Say which sums some plots need."""
    axis = checked("unit_axis", unit_axis, values.Whole | None)
    return Wanted("dead_units" in names, "updates" in names, axis)


def formulas_for(names: Collection[str]) -> set[Formula]:
    """Say which values some plots need. For a reduction, that shows only once it is read."""
    return {
        each for name in names for each in ([mean, size] if "@" in name else [PLOTS[name].cells])
    }


def nothing_to_plot(name: str) -> NotRecordedError:
    """Make the error for a plot that has no cells, which says what to record."""
    needs = {
        "dead_units": "whole outputs, with the units' axis (give unit_axis if the model hides it)",
        "zeros": "whole outputs or their stats",
        "updates": "two whole states, or record: [update, state_dict]",
    }
    return NotRecordedError(
        f"nothing to plot: {name!r} needs {needs.get(name, 'floating tensors')}, at the steps "
        "that were chosen"
    )


def choose(
    reader: RunReader,
    every_group: dict[Group, list[Source]],
    name: str,
    stage: str | None,
    layers: str | Collection[str] | None,
) -> tuple[str, str, list[Source]]:
    """Return a plot's full name, its stage and its streams."""
    kind = PLOTS[name.partition("@")[0]].kind
    groups = {
        group: sources
        for group, sources in every_group.items()
        if any(name in (own, own.partition("@")[0]) for own in plots_of(group))
    }
    if not groups:
        hint = f"add {kind!r} to record" + (", with that reduction" if "@" in name else "")
        raise NotRecordedError(
            f"{reader.path} has no {name if '@' in name else kind} to plot: {hint}"
        )
    stages = list(dict.fromkeys(group.stage for group in groups))
    if stage is None:
        stage = "train" if "train" in stages else stages[0]
    if stage not in stages:
        raise NotRecordedError(f"{reader.path} has no {kind} in {stage!r}: write one of {stages}")
    sources = [source for group in groups if group.stage == stage for source in groups[group]]
    if layers is not None:
        sources = matching(sources, layers)
    # The tensors themselves go before reductions, and recorded updates before changes of state.
    first = min(sources, key=lambda source: (source.reduction, source.stream.kind != "update"))
    sources = [
        source
        for source in sources
        if (source.reduction, source.stream.kind) == (first.reduction, first.stream.kind)
    ]
    if name == "dead_units" or (name, first.stream.kind) == ("updates", "state_dict"):
        # Summaries can't tell these, and their steps would add columns.
        sources = [source for source in sources if not source.summary] or sources
    return f"{kind}@{first.reduction}" if first.reduction else name, stage, sources


def matching(streams: list[Source], patterns: str | Collection[str]) -> list[Source]:
    """Select streams by the names or globs of their layers."""
    names, chosen = {stream: _names_of(stream) for stream in streams}, set()
    if isinstance(patterns, str):
        patterns = [patterns]
    for pattern in patterns:
        matches = re.compile(glob_regex(pattern)).fullmatch
        if not (found := {stream for stream in streams if any(map(matches, names[stream]))}):
            near = nearest(pattern, {name for own in names.values() for name in own})
            raise ConfigError(f"layers={pattern!r} matches nothing: the nearest are {near}")
        chosen |= found
    if not chosen:
        raise ConfigError("layers is empty: give a name or a glob, or leave it out")
    return [stream for stream in streams if stream in chosen]


def _names_of(source: Source) -> set[str]:
    """Name a stream as its row does, and by its layer. A parameter is in all the layers above."""
    words = source.name.partition("@")[0].split(".")
    first = 1 if source.stream.kind in ("param_grad", "state_dict", "update") else len(words)
    layers = (".".join(words[:count]) for count in range(first, len(words) + 1))
    return {source.name, *layers}
