"""`open_run`, and the `Run` that it returns."""

import copy
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_tap.errors import ConfigError, NotRecordedError, nearest, require_torch, warn
from lightning_tap.format.names import STRUCTURE, natural_order
from lightning_tap.read import notebook, structures
from lightning_tap.read.arguments import several
from lightning_tap.read.nonfinite import NonFinite, first_nonfinite
from lightning_tap.read.records import Records
from lightning_tap.read.stream import INCOMPLETE, Stream
from lightning_tap.read.view import take_view
from lightning_tap.store import Store, open_store

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from tensordict import TensorDict


def open_run(
    path: str | os.PathLike[str],
    *,
    attempt: int | None = None,
    incomplete: bool = False,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> "Run":
    """Open a run for reading, also while it is being written.

    Args:
        path: A folder or an fsspec URL.
        attempt: Show the run as it was at the end of this attempt, before a resume superseded it.
        incomplete: Show `run.incomplete_steps` too, with the records of the ranks that have them.
        strict: False reads a run that another tool rewrote, and takes a missing chunk for zeros.
        storage_options: Passed to fsspec, for a URL.
    """
    return Run(open_store(path, storage_options), attempt, strict, incomplete)


class Run:
    """A recording, as of the moment that it was opened or refreshed. `run[name]` is a stream."""

    def __init__(
        self, store: Store, attempt: int | None, strict: bool, incomplete: bool = False
    ) -> None:
        self.path = store.path
        self._incomplete = incomplete
        self._store, self._attempt, self._strict = store, attempt, strict
        self.refresh()

    def refresh(self) -> None:
        """Take in the steps that have been committed since. Streams in hand show them too."""
        self._view = take_view(self._store, self._attempt, self._strict, self._incomplete)
        self._records: dict[str, Records] = {}

    @property
    def streams(self) -> list[str]:
        """The names of the streams, in natural order."""
        names = (n for n, parts in self._view.parts.items() if parts[0].stream.kind != STRUCTURE)
        return sorted(names, key=natural_order)

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """Each opening for writing, with its settings, library versions, and each rank's state."""
        return [
            {**asdict(attempt), "states": [marker.state for marker in markers]}
            for attempt, markers in zip(self._view.root.attempts, self._view.markers, strict=True)
        ]

    @property
    def partial_steps(self) -> dict[str, list[int]]:
        """By stage, the steps that an exception ended. Only some streams have a record of them."""
        return {stage: list(steps) for stage, steps in self._view.partial_steps.items()}

    @property
    def incomplete_steps(self) -> dict[str, list[int]]:
        """By stage, the steps that only some ranks have committed: the others lag, or have died.

        They are hidden, unless the run is opened with `incomplete=True`.
        """
        return {stage: list(steps) for stage, steps in self._view.incomplete_steps.items()}

    @property
    def triggers(self) -> list[dict[str, Any]]:
        """The flight recorder's triggers: stage, step, rank, attempt and reason, and as first_step
        and last_step the dump that was written, or None."""
        found = map(dict, self._view.triggers)
        return sorted(found, key=lambda trigger: (trigger["stage"] != "train", trigger["step"]))

    def __getitem__(self, name: str) -> Stream:
        if name not in self._view.parts:
            if not (first := structures.tied_to(self, name)):
                raise self._no_such_stream(name)
            name = first
        return Stream(name, self._records_of)

    def __contains__(self, name: object) -> bool:
        return name in self._view.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.streams)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {len(self.streams)} streams>"

    def _repr_html_(self) -> str:
        return notebook.of_run(self)

    def state_dict(self, step: int, stage: str = "train") -> dict[str, Any]:
        """Return the recorded parameters and buffers that a step's forward pass ran with."""
        return dict(structures.stream_at(self, "state_dict", stage, step).tensor(step))

    def optimizer_state_dict(self, step: int, optimizer: int = 0) -> dict[str, Any]:
        """Return an optimizer's state from before a step's update, for `load_state_dict`."""
        return structures.optimizer_state(self, step, optimizer)

    def batch(self, step: int, rank: int | None = None, stage: str = "train") -> Any:
        """Return a step's batch in its original structure, with None for what was left out.

        Without `rank`, it is the batch of the lowest rank that recorded one.
        """
        stream = structures.stream_at(self, "batch", stage, step)
        return stream.tensor(
            step, stream.select(step=step).index["rank"][0] if rank is None else rank
        )

    def restore(
        self,
        step: int,
        model: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        *,
        rank: int = 0,
    ) -> None:
        """Load the state that a training step began with, and set torch's random state.

        Args:
            step: A step at which the state is recorded.
            model: The model. With none of the objects given, only the random state is set.
            optimizer: The optimizer, or a list of all.
            scheduler: The scheduler, or a list of all.
            scaler: The loss scaler.
            rank: Whose random state to set.
        """
        require_torch("restore")
        from lightning_tap.read.restore import restore

        restore(self, step, model, several(optimizer), several(scheduler), scaler, rank)

    def first_nonfinite(self) -> NonFinite | None:
        """Find the first record, in the order of execution, that holds a NaN or an infinity.

        It has `.stream` and `.step`, and `.rank`, `.call` and `.repeat`. The -inf of a mask, and
        the gradients that overflow under a loss scaler, count only if there is nothing worse.
        """
        return self._first_nonfinite(self.streams)

    def plot(
        self,
        name: str,
        *,
        stage: str | None = None,
        layers: str | Collection[str] | None = None,
        steps: range | None = None,
        unit_axis: int | None = None,
        progress: bool = True,
    ) -> "Figure":
        """Draw one of the report's plots, as a matplotlib figure.

        Args:
            name: "loss"; "output", "input", "output_grad", "input_grad", "param_grad",
                "state_dict" or "custom", for their size; "dead_units", "zeros" or "updates".
            stage: By default "train", or else the first that has such streams.
            layers: Names or globs, as in a rule. By default all.
            steps: The steps to read, such as range(100, 200) or range(0, 10**6, 100).
            unit_axis: For "dead_units". By default the last axis, or axis 1 of four or more.
            progress: Show a bar, in a terminal or a notebook.
        """
        from lightning_tap.read.report.plots import plot  # loads matplotlib

        return plot(self, name, stage, layers, steps, unit_axis, progress)

    def report(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        unit_axis: int | None = None,
        progress: bool = True,
    ) -> Path:
        """Write all plots and the first non-finite value to one HTML file, and return its path.

        By default, the report of x.zarr is x-report.html in the current folder.
        """
        from lightning_tap.read.report.page import write_report

        findings = write_report(self, path, unit_axis, progress)
        if findings.errors:
            warn(f"The report leaves out what can't be read: {findings.errors[0]}")
        return findings.path

    def to_memmap(
        self,
        path: str | os.PathLike[str],
        columns: Mapping[str, str | Stream],
        *,
        row_axes: int = 1,
        where: str | Stream | None = None,
        per_sample: str | Collection[str] = (),
        coordinates: bool = False,
        progress: bool = True,
    ) -> "TensorDict":
        """Write streams as a memory-mapped TensorDict, in their original dtypes, and open it.

        Args:
            path: A new or empty local folder, which `TensorDict.load_memmap` then opens.
            columns: For each key, a stream or its name. Records are paired by step, rank and call.
            row_axes: How many leading axes fold into rows: 2 makes a row of each token. A stream
                with fewer axes, such as a label, is repeated over its sample's rows.
            where: A mask, such as the attention mask. The rows where it is 0 are dropped.
            per_sample: Columns to repeat over their sample's rows although they have more axes.
            coordinates: Add the columns step, rank, call, sample and position.
            progress: Show a bar, in a terminal or a notebook.
        """
        require_torch("Exporting")
        from lightning_tap.read.export import export
        from lightning_tap.read.table import Table

        def stream(given: str | Stream) -> Stream:
            if not isinstance(given, str | Stream):
                raise ConfigError(f"a {type(given).__name__} is no stream: give one of run.streams")
            return self[given] if isinstance(given, str) else given

        if not isinstance(columns, Mapping):
            raise ConfigError("give columns a name each, as in {'x': 'train/output/blocks.3'}")
        streams = {name: stream(given) for name, given in columns.items()}
        mask = None if where is None else stream(where)
        return export(Table(streams, mask, row_axes, per_sample, coordinates), path, progress)

    def _records_of(self, name: str) -> Records:
        if name not in self._records:
            if name not in self._view.parts:
                raise self._no_such_stream(name)
            parts = self._view.parts[name]
            stage = parts[0].stream.stage
            partial_steps = self._view.partial_steps.get(stage, ())
            self._records[name] = Records.of(name, parts, partial_steps, self._withheld(stage))
        return self._records[name]

    def _uncached_records(self, name: str) -> Records:
        """For a pass over all streams, which must not keep every index in memory."""
        return Records.of(name, [copy.copy(part) for part in self._view.parts[name]])

    def _first_nonfinite(self, names: Sequence[str]) -> NonFinite | None:
        view = self._view
        is_scaled = any(marker.loss_is_scaled for ranks in view.markers for marker in ranks)
        sizes = {name: sum(p.entry.recorded_bytes for p in view.parts[name]) for name in names}
        return first_nonfinite(sizes, self._uncached_records, is_scaled)

    def _withheld(self, stage: str) -> Sequence[int]:
        return () if self._incomplete else self._view.incomplete_steps.get(stage, ())

    def _no_such_stream(self, name: str) -> NotRecordedError:
        streams = self.streams
        hint = f"the nearest are {nearest(str(name), streams)}" if streams else "it has none yet"
        hidden = {part.stream for part in self._view.hidden_parts}
        if any(str(stream) == name and self._withheld(stream.stage) for stream in hidden):
            hint = INCOMPLETE
        return NotRecordedError(f"{self.path} has no stream {name!r}: {hint}")
