"""`open_run`, `Run` and `compare`: a facade over `read`, `analysis` and `replay`."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_tap.analysis import summary
from lightning_tap.analysis.compare.result import Comparison
from lightning_tap.analysis.compare.walk import compare_runs
from lightning_tap.analysis.nonfinite import NonFinite, first_nonfinite
from lightning_tap.analysis.samples import Sample, samples
from lightning_tap.config.arguments import several
from lightning_tap.errors import ConfigError, require_torch, warn
from lightning_tap.read import structures
from lightning_tap.read.reader import RunReader
from lightning_tap.read.stream import Stream
from lightning_tap.store import Store, open_store

if TYPE_CHECKING:
    import pandas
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
        self._reader = RunReader(store, attempt, strict, incomplete)

    def refresh(self) -> None:
        """Take in the steps that have been committed since. Streams in hand show them too."""
        self._reader.refresh()

    @property
    def streams(self) -> list[str]:
        """The names of the streams, in natural order."""
        return self._reader.streams

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """Each opening for writing, with its settings, library versions, and each rank's state."""
        return self._reader.attempts

    @property
    def partial_steps(self) -> dict[str, list[int]]:
        """By stage, the steps that an exception ended. Only some streams have a record of them."""
        return self._reader.partial_steps

    @property
    def incomplete_steps(self) -> dict[str, list[int]]:
        """By stage, the steps that only some ranks have committed: the others lag, or have died.

        They are hidden, unless the run is opened with `incomplete=True`.
        """
        return self._reader.incomplete_steps

    @property
    def triggers(self) -> list[dict[str, Any]]:
        """The flight recorder's triggers: stage, step, rank, attempt and reason, and as first_step
        and last_step the dump that was written, or None."""
        return self._reader.triggers

    def __getitem__(self, name: str) -> Stream:
        return self._reader[name]

    def __contains__(self, name: object) -> bool:
        return name in self._reader

    def __iter__(self) -> Iterator[str]:
        return iter(self.streams)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {len(self.streams)} streams>"

    def _repr_html_(self) -> str:
        return summary.as_html(self._reader)

    def state_dict(self, step: int, stage: str = "train") -> dict[str, Any]:
        """Return the recorded parameters and buffers that a step's forward pass ran with."""
        return structures.state_dict(self._reader, step, stage)

    def optimizer_state_dict(self, step: int, optimizer: int = 0) -> dict[str, Any]:
        """Return an optimizer's state from before a step's update, for `load_state_dict`."""
        return structures.optimizer_state(self._reader, step, optimizer)

    def batch(
        self, step: int, rank: int | None = None, stage: str = "train", *, numpy: bool = False
    ) -> Any:
        """Return a step's batch in its original structure, with None for what was left out.

        Args:
            step: A step at which the batch is recorded.
            rank: Whose batch. By default that of the lowest rank that recorded one.
            stage: The step's stage.
            numpy: Give what was a NumPy array as an array, with its mask if it had one. By
                default, arrays of numbers come as tensors, and arrays of text as lists.

        Raises:
            NotRecordedError: The step has no batch.

        Example:
            >>> images, labels = run.batch(12)
        """
        return structures.batch(self._reader, step, rank, stage, numpy)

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
        from lightning_tap.replay.restore import restore

        restore(self._reader, step, model, several(optimizer), several(scheduler), scaler, rank)

    def first_nonfinite(self) -> NonFinite | None:
        """Find the first record, in the order of execution, that holds a NaN or an infinity.

        It has `.stream` and `.step`, and `.rank`, `.call` and `.repeat`. The -inf of a mask, and
        the gradients that overflow under a loss scaler, count only if there is nothing worse.
        """
        return first_nonfinite(self._reader, self.streams)

    def to_pandas(
        self, streams: str | Collection[str] | None = None, *, progress: bool = True
    ) -> "pandas.DataFrame":
        """Return a table of statistics, with a row for each record.

        Whole tensors, `stats` and `moments` give the same columns. Whole tensors have to be read
        for it, in pieces, so the time grows with their size and the memory does not.

        Args:
            streams: Names or globs, in which `*` stands for any text. By default all streams.
            progress: Show a bar, in a terminal or a notebook.

        Returns:
            The columns `stream`, `stage`, `kind` and `name` (without "@stats" or "@moments");
            `step`, `rank`, `call`, `epoch` and `global_step`; `count`, `mean`, `std`, `rms`,
            `min`, `max` and `norm`; `finite`, which is False if the record has a NaN or an
            infinity; and `repeat`. The statistics are those of the finite values, except that
            `moments` have none for such a record.

        Raises:
            NotRecordedError: A name or a glob matches no stream.

        Example:
            >>> table = run.to_pandas("train/output/*")
            >>> table.pivot_table(index="step", columns="name", values="rms").plot()
        """
        from lightning_tap.analysis.table import to_pandas  # loads pandas

        return to_pandas(self._reader, streams, progress)

    def samples(self, step: int, stage: str = "train") -> "pandas.DataFrame":
        """Return the samples of a step on all ranks, with the largest gradient first.

        Args:
            step: A step that has sample ids, the kind `sample_grad_norm`, or both.
            stage: The step's stage.

        Returns:
            The columns `id`; `rank`; `position` in that rank's batch; `grad_norm`, over the
            parameters of all recorded layers, each counted once; `layer`, the innermost recorded
            layer with the sample's largest norm; `repeated`, which is True if the id has come
            before in this epoch; and `backward`, the number of the backward pass in the step.
            What the run has not recorded is None or NaN.

        Raises:
            NotRecordedError: The step has neither ids nor norms.

        Example:
            >>> run.samples(run.triggers[0]["step"]).head()
        """
        import pandas

        return pandas.DataFrame(samples(self._reader, step, stage), columns=Sample._fields)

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
                "state_dict", "update", "sample_grad_norm" or "custom", for their size;
                "dead_units", "zeros" or "updates"; or a kind and a reduction, as in "output@mean".
            stage: By default "train", or else the first that has such streams.
            layers: Names or globs, as in a rule. By default all.
            steps: The steps to read, such as range(100, 200) or range(0, 10**6, 100).
            unit_axis: For "dead_units". By default the last axis, or axis 1 of four or more.
            progress: Show a bar, in a terminal or a notebook.
        """
        from lightning_tap.analysis.report.plots import plot  # loads matplotlib

        return plot(self._reader, name, stage, layers, steps, unit_axis, progress)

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
        from lightning_tap.analysis.report.page import write_report

        findings = write_report(self._reader, path, unit_axis, progress)
        if findings.errors:
            warn(f"The report leaves out what can't be read: {findings.errors[0]}")
        return findings.path

    def copy(
        self,
        path: str | os.PathLike[str],
        streams: str | Collection[str] | None = None,
        steps: int | Iterable[int] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> "Run":
        """Copy some streams and steps as a run of their own.

        The copy keeps ranks, attempts, epochs and triggers, and whatever it takes to read the
        chosen streams. It holds the steps that were committed when this run was opened or last
        refreshed, so it is a safe snapshot of a run that is being written. A copy that was
        interrupted doesn't open.

        Args:
            path: A new or empty folder, or an fsspec URL.
            streams: Names or globs, in which `*` stands for any text. By default all.
            steps: The steps to copy, in every stage. By default all.
            storage_options: Passed to fsspec, if `path` is a URL.
            progress: Show a bar, in a terminal or a notebook.

        Returns:
            The copy, opened.

        Raises:
            NotRecordedError: A pattern matches nothing, or the steps have no records.
            ConfigError: `path` is not empty, or lies in this run.
            DamageError: A file that is needed is missing or damaged.

        Example:
            >>> part = run.copy("part.zarr", streams="train/output/*", steps=range(20, 30))
        """
        from lightning_tap.housekeeping.copy import copy_run

        target = open_store(path, storage_options)
        copy_run(self._reader, target, streams, steps, progress)
        return open_run(
            path, incomplete=self._reader.shows_incomplete, storage_options=storage_options
        )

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
        from lightning_tap.replay.export import export
        from lightning_tap.replay.table import Table

        def stream(given: str | Stream) -> Stream:
            if not isinstance(given, str | Stream):
                raise ConfigError(f"a {type(given).__name__} is no stream: give one of run.streams")
            return self[given] if isinstance(given, str) else given

        if not isinstance(columns, Mapping):
            raise ConfigError("give columns a name each, as in {'x': 'train/output/blocks.3'}")
        streams = {name: stream(given) for name, given in columns.items()}
        mask = None if where is None else stream(where)
        return export(Table(streams, mask, row_axes, per_sample, coordinates), path, progress)


def compare(
    a: Run | str | os.PathLike[str],
    b: Run | str | os.PathLike[str],
    noise: Run | str | os.PathLike[str] | None = None,
    rename: Mapping[str, str] | None = None,
    *,
    progress: bool = True,
) -> Comparison:
    """Find the first step and stream at which two runs differ by more than rounding explains.

    Args:
        a: The run to trust, or its path. Errors are relative to it, and streams have its names.
        b: The run to check. To check a resume, give `open_run(path, attempt=0)` as `a`, and the
            path as `b`.
        noise: A rerun of `a` that differs in a harmless way. It sets the tolerances.
        rename: For layers that `b` calls otherwise, their names in `a` and in `b`. A layer's
            children and parameters follow it.
        progress: Show a bar, in a terminal or a notebook.

    Returns:
        The result, with `verdict` ("identical", "rounding" or "diverged") and `first`.

    Raises:
        TapError: No record could be paired.
        ConfigError: `rename` names a layer that neither run has.
        DamageError: A record can't be read.

    Example:
        >>> result = compare("before.zarr", "after.zarr")
        >>> if result.first:
        ...     print(result.first.step, result.first.stream, result.first.meaning)
    """
    rerun = None if noise is None else reader_of(noise)
    return compare_runs(reader_of(a), reader_of(b), rerun, rename, progress)


def reader_of(run: Run | str | os.PathLike[str]) -> RunReader:
    """Return the reader behind a run, or open the run at a path."""
    return (run if isinstance(run, Run) else open_run(run))._reader
