"""`open_run`, `Run` and `compare`: a facade over `read`, `analysis` and `replay`."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_tap.analysis import summary
from lightning_tap.analysis.nonfinite import NonFinite, first_nonfinite
from lightning_tap.analysis.samples import samples
from lightning_tap.comparison.result import Comparison
from lightning_tap.comparison.walk import compare_runs
from lightning_tap.config.arguments import several
from lightning_tap.config.values import StageName
from lightning_tap.errors import ConfigError, require_extra, require_torch, warn
from lightning_tap.read import structures
from lightning_tap.read.reader import RunReader
from lightning_tap.read.stream import Stream
from lightning_tap.store import Store, open_store

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure
    from tensordict import TensorDict

    from lightning_tap.viewer.server import Viewer

PlotName = Literal[
    "loss",
    "output",
    "input",
    "output_grad",
    "input_grad",
    "param_grad",
    "sample_grad_norm",
    "state_dict",
    "update",
    "custom",
    "dead_units",
    "zeros",
    "updates",
]


def open_run(
    path: str | os.PathLike[str],
    *,
    attempt: int | None = None,
    incomplete: bool = False,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> "Run":
    """Open a run for reading. This also works while the run is being written.

    Args:
        path: A folder or an fsspec URL.
        attempt: Show the run as it was at the end of this attempt, before a resume replaced some
            of its steps. Attempts count from 0.
        incomplete: Also show `run.incomplete_steps`, with the records of the ranks that have them.
        strict: Set this to False to read a run that another tool has rewritten. A missing chunk
            then reads as zeros.
        storage_options: Passed to fsspec, if `path` is a URL.

    Returns:
        The run, with the steps that are committed at this moment.

    Raises:
        TapError: There is no run at `path`, or the storage can't be reached.
        ConfigError: The run has no such attempt.
        DamageError: The run's metadata is damaged.

    Examples:
        >>> run = open_run("run.zarr")
        >>> activations = run["train/output/blocks.0"].read(step=2)
    """
    return Run(open_store(path, storage_options), attempt, strict, incomplete)


class Run:
    """A recorded run, as it was when it was opened or last refreshed. `open_run` returns one.

    `run[name]` is a `Stream`, `name in run` tests for one, and iterating gives the streams' names.

    Attributes:
        path: The run's folder or URL.

    Examples:
        >>> run = open_run("run.zarr")
        >>> {name: run[name].steps for name in run if "/output/" in name}
    """

    def __init__(
        self, store: Store, attempt: int | None, strict: bool, incomplete: bool = False
    ) -> None:
        self.path = store.path
        self._reader = RunReader(store, attempt, strict, incomplete)

    def refresh(self) -> None:
        """Load the steps that have been committed since the run was opened or last refreshed.

        Streams that were already taken from the run show the new steps too.
        """
        self._reader.refresh()

    @property
    def streams(self) -> list[str]:
        """The names of the streams, sorted so that `blocks.2` comes before `blocks.10`."""
        return self._reader.streams

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """One entry for each time that the run was opened for writing.

        An entry has the settings, the library versions, and the state in which each rank ended.
        """
        return self._reader.attempts

    @property
    def partial_steps(self) -> dict[str, list[int]]:
        """For each stage, the steps that an exception interrupted. Only some streams have them."""
        return self._reader.partial_steps

    @property
    def incomplete_steps(self) -> dict[str, list[int]]:
        """For each stage, the steps that only some ranks have committed.

        The other ranks are behind, or have died. These steps are hidden, unless the run is opened
        with `incomplete=True`.
        """
        return self._reader.incomplete_steps

    @property
    def triggers(self) -> list[dict[str, Any]]:
        """The flight recorder's triggers.

        Each has `stage`, `step`, `rank`, `attempt` and `reason`. `first_step` and `last_step` give
        the steps that were written for it, and are None if none were.
        """
        return self._reader.triggers

    @property
    def rerun_of(self) -> dict[str, Any] | None:
        """For the result of `rerun`, where it came from. For any other run it is None.

        It has the source's `path` and `run_id`. `approximate` says whether a loss or a gradient
        norm differed from the source's, and `difference` is the largest relative difference.
        """
        return self._reader.view.rerun_of

    def __getitem__(self, name: str) -> Stream:
        """Return a stream.

        Args:
            name: The stream's name, such as "train/output/blocks.0".

        Returns:
            The stream. Its values are read only when they are asked for.

        Raises:
            NotRecordedError: There is no such stream. The message lists the nearest names.
        """
        return self._reader[name]

    def __contains__(self, name: object) -> bool:
        return name in self._reader

    def __iter__(self) -> Iterator[str]:
        return iter(self.streams)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {len(self.streams)} streams{summary.caveat(self._reader)}>"

    def _repr_html_(self) -> str:
        return summary.as_html(self._reader)

    def state_dict(
        self, step: int, stage: StageName = "train", *, rank: int | None = None
    ) -> dict[str, Any]:
        """Return the parameters and buffers that a step's forward pass ran with.

        Args:
            step: A step at which the kind `state_dict` is recorded.
            stage: The step's stage.
            rank: Whose state to return, where the ranks have different ones, as pipeline stages do.

        Returns:
            The recorded entries, with torch tensors, ready for `load_state_dict`.

        Raises:
            NotRecordedError: The step has no `state_dict`.
            TapError: The ranks have different models, and none was chosen.

        Examples:
            >>> model.load_state_dict(run.state_dict(2))
        """
        return structures.state_dict(self._reader, step, stage, rank)

    def optimizer_state_dict(
        self, step: int, optimizer: int = 0, *, rank: int | None = None
    ) -> dict[str, Any]:
        """Return an optimizer's state from before a step's update.

        Args:
            step: A training step at which the kind `optimizer` is recorded with `layers: self`.
            optimizer: The optimizer's number, if there were several.
            rank: Whose state to return, as in `state_dict`.

        Returns:
            The state, ready for the optimizer's `load_state_dict`.

        Raises:
            NotRecordedError: The step has no state of that optimizer, or only part of it.

        Examples:
            >>> optimizer.load_state_dict(run.optimizer_state_dict(2))
        """
        return structures.optimizer_state(self._reader, step, optimizer, rank)

    def batch(
        self, step: int, rank: int | None = None, stage: StageName = "train", *, numpy: bool = False
    ) -> Any:
        """Return a step's batch.

        Args:
            step: A step at which the kind `batch` is recorded.
            rank: The rank whose batch to return. By default the lowest that recorded one.
            stage: The step's stage.
            numpy: Return NumPy arrays as the arrays that they were, with their masks. By default,
                arrays of numbers become tensors, and arrays of text become lists.

        Returns:
            The batch in its original structure, with None for the entries that were not recorded.

        Raises:
            NotRecordedError: The step has no batch.

        Examples:
            >>> batch = run.batch(2)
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
        """Load the state that a training step began with, so that the step can be run again.

        This also sets torch's random state, if the kind `rng` is recorded. With no object given,
        it sets only that.

        Args:
            step: A step at which the state is recorded.
            model: The model to load the `state_dict` into.
            optimizer: The optimizer, or a list of all optimizers.
            scheduler: The learning rate scheduler, or a list of all schedulers.
            scaler: The loss scaler.
            rank: The rank whose random state to set.

        Raises:
            NotRecordedError: The step lacks the state of one of the objects.
            ConfigError: The model or the schedulers differ from those that were recorded.

        Examples:
            >>> run.restore(2, model, optimizer)
            >>> outputs = model(run.batch(2)["x"])
        """
        require_torch("restore")
        from lightning_tap.rerun.restore import restore, state_of_step

        objects = model, several(optimizer), several(scheduler), scaler
        restore(state_of_step(self._reader, step, *objects, rank), rank)

    def rerun(
        self,
        model: Any,
        steps: int | Iterable[int] | None = None,
        path: str | os.PathLike[str] | None = None,
        *,
        collate: Callable[[Any], Any] | None = None,
        callbacks: Any = None,
        datamodule: Any = None,
        trainer_options: Mapping[str, Any] | None = None,
        train_step: Callable[..., Any] | None = None,
        optimizers: Any = None,
        schedulers: Any = None,
        scaler: Any = None,
        tolerance: float | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> "Run":
        """Train some steps again, from the snapshot before them, and record them with new rules.

        Each step's loss and gradient norm are checked against this run's. Nothing else is saved or
        logged, and the given objects get their own state back. With several ranks, call it on each.

        Args:
            model: A LightningModule, a Trainer of transformers, or the module that `train_step`
                trains. It must be made as the recorded one was.
            steps: The training steps to record. By default all that can be rerun.
            path: A folder or an fsspec URL for the new run.
            collate: A function that turns what `batch` returns into the class that a step needs.
            callbacks: For Lightning, the callbacks that affect training.
            datamodule: For Lightning, the data module, if the model uses it.
            trainer_options: For Lightning, arguments of the Trainer to replace the recorded ones.
            train_step: For a loop of your own, a function that takes a batch, does all of one step,
                and returns the loss. It also gets `step`, `epoch`, `batch_idx` and `global_step`,
                if it has parameters of those names.
            optimizers: With `train_step`, the optimizer or a list of them.
            schedulers: With `train_step`, the learning rate schedulers.
            scaler: With `train_step`, the loss scaler.
            tolerance: The relative difference to allow. By default none on the same hardware with
                deterministic kernels, and elsewhere what rounding explains.
            progress: Show a progress bar, in a terminal or a notebook.
            **settings: What to record: the keywords of `ActivationTap`, such as `layers`,
                `record`, `rules` and `probe`.

        Returns:
            The new run, with this run's step numbers. Its `rerun_of` says if it is approximate.

        Raises:
            NotRecordedError: A step can't be rerun. The message names the nearest that can.
            ConfigError: A setting is wrong, or the model is not the one that was recorded.
            TapError: A step differs from the recorded one. The new run is then deleted.

        Examples:
            >>> tap = ActivationTap("new.zarr", snapshot_every=2)
            >>> lightning.Trainer(max_steps=5, callbacks=[tap]).fit(model, loader)
            >>> run, fresh = open_run("new.zarr"), type(model)()
            >>> detail = run.rerun(fresh, steps=range(3, 5), path="detail.zarr", layers="blocks.*")
        """
        require_torch("rerun")
        from lightning_tap.rerun.entry import rerun

        objects = {
            **{
                "callbacks": callbacks,
                "datamodule": datamodule,
                "trainer_options": trainer_options,
            },
            **{"train_step": train_step, "optimizers": optimizers, "schedulers": schedulers},
            "scaler": scaler,
        }
        keys = {"path": path, **settings}
        made = rerun(self._reader, model, steps, keys, objects, collate, tolerance, progress)
        return Run(made, attempt=None, strict=True)

    def first_nonfinite(self) -> NonFinite | None:
        """Find the first record, in the order of execution, that holds a NaN or an infinity.

        Two kinds of infinity are normal: the -inf of an attention mask, and gradients that overflow
        under a loss scaler. They are reported only if there is nothing else.

        Returns:
            Where the record is, or None if all recorded values are finite.

        Raises:
            DamageError: A record can't be read.

        Examples:
            >>> if found := run.first_nonfinite():
            ...     print(found.stream, found.step)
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
            progress: Show a progress bar, in a terminal or a notebook.

        Returns:
            The columns `stream`, `stage`, `kind` and `name` (without "@stats" or "@moments");
            `step`, `rank`, `call`, `epoch` and `global_step`; `count`, `mean`, `std`, `rms`,
            `min`, `max` and `norm`; `finite`, which is False if the record has a NaN or an
            infinity; and `repeat`. The statistics are those of the finite values, except that
            `moments` have none for such a record.

        Raises:
            NotRecordedError: A name or a glob matches no stream.

        Examples:
            >>> table = run.to_pandas("train/output/*")
            >>> table.pivot_table(index="step", columns="name", values="rms").plot()
        """
        from lightning_tap.analysis.dataframe import to_pandas  # loads pandas

        return to_pandas(self._reader, streams, progress)

    def samples(self, step: int, stage: StageName = "train") -> "pandas.DataFrame":
        """Return the samples of a step on all ranks, with the largest gradient first.

        Args:
            step: A step that has sample ids, the kind `sample_grad_norm` or a saved `sample_loss`.
            stage: The step's stage.

        Returns:
            The columns `id`; `rank`; `position` in that rank's batch; `grad_norm`, over the
            parameters of all recorded layers, each counted once; `layer`, the innermost recorded
            layer with the sample's largest norm; `repeated`, which is True if the id has come
            before in this epoch; and `backward`, the number of the backward pass in the step.
            A value that the run has not recorded is None or NaN. Each saved value that has one
            number for each sample is a further column.

        Raises:
            NotRecordedError: The step has none of these.

        Examples:
            >>> run.samples(2).head()
        """
        import pandas

        return pandas.DataFrame([each.columns() for each in samples(self._reader, step, stage)])

    def plot(
        self,
        name: PlotName | str,
        *,
        stage: StageName | None = None,
        layers: str | Collection[str] | None = None,
        steps: range | None = None,
        unit_axis: int | None = None,
        progress: bool = True,
    ) -> "Figure":
        """Draw one of the report's plots.

        Args:
            name: "loss" for the loss curve. A kind, such as "output" or "param_grad", for the size
                of its tensors by layer and step. "dead_units", "zeros" or "updates" for those
                plots. Or a kind with a reduction, such as "output@mean".
            stage: By default "train", or else the first stage that has such streams.
            layers: Names or globs, as in a rule. By default all layers.
            steps: The steps to read, such as `range(100, 200)` or `range(0, 10**6, 100)`.
            unit_axis: The axis of the units, for "dead_units". By default the one that the model
                says.
            progress: Show a progress bar, in a terminal or a notebook.

        Returns:
            A matplotlib figure.

        Raises:
            ConfigError: There is no plot of that name, or `layers` matches nothing.
            NotRecordedError: The run lacks the streams that the plot needs.
            DamageError: A record can't be read.

        Examples:
            >>> run.plot("output", layers="blocks.*").savefig("outputs.png")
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
        """Write all plots and the first non-finite value to one HTML file.

        Streams that can't be read are left out, with a `TapWarning`.

        Args:
            path: A local file. By default, the report of `x.zarr` is `x-report.html` in the
                current folder.
            unit_axis: The axis of the units, for the plot of dead units. By default the one that
                the model says.
            progress: Show a progress bar, in a terminal or a notebook.

        Returns:
            The file's path.

        Raises:
            ConfigError: `path` is not a local file in a folder that exists and can be written to.

        Examples:
            >>> run.report("report.html")
        """
        from lightning_tap.analysis.report.page import write_report

        findings = write_report(self._reader, path, unit_axis, progress)
        if findings.errors:
            warn(f"The report leaves out what can't be read: {findings.errors[0]}")
        return findings.path

    def view(self, port: int = 0) -> "Viewer":
        """Serve an interactive page for this run, in the background. A notebook displays it.

        The page follows the run while it is written. It is served on 127.0.0.1 alone, and only
        under the secret path in its URL.

        Args:
            port: The port to listen on. By default, any that is free.

        Returns:
            The viewer, with its `url`. It runs until its `close()` is called, or Python exits.

        Raises:
            TapError: The extra `view` is not installed.
            ConfigError: The port is in use.

        Examples:
            >>> viewer = run.view()
            >>> viewer.close()
        """
        require_extra("The viewer", "bokeh", "view")
        from lightning_tap.viewer.server import Viewer

        return Viewer(self._reader, port)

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
            progress: Show a progress bar, in a terminal or a notebook.

        Returns:
            The copy, opened.

        Raises:
            NotRecordedError: A pattern matches nothing, or the steps have no records.
            ConfigError: `path` is not empty, or lies in this run.
            DamageError: A file that is needed is missing or damaged.

        Examples:
            >>> part = run.copy("part.zarr", streams="train/output/*", steps=range(2, 4))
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
        """Export streams as a memory-mapped TensorDict, in their original dtypes.

        Args:
            path: A new or empty local folder. `TensorDict.load_memmap` opens it later.
            columns: For each key, a stream or its name. Records are paired by step, rank and call.
            row_axes: How many leading axes are flattened into rows. With 2, each token is a row. A
                stream with fewer axes, such as a label, is repeated for each row of its sample.
            where: A mask, such as the attention mask. The rows where it is 0 are dropped.
            per_sample: Columns to repeat for each row of their sample, whatever their shape.
            coordinates: Add the columns `step`, `rank`, `call`, `sample` and `position`.
            progress: Show a progress bar, in a terminal or a notebook.

        Returns:
            The exported rows, opened.

        Raises:
            ConfigError: `path` is not an empty local folder, or a column is not a stream.
            NotRecordedError: The run has no stream of a given name.
            TapError: The streams don't pair up, there are no rows, or the disk has no room.

        Examples:
            >>> rows = run.to_memmap("rows", {"x": "train/output/blocks.0"})
            >>> rows["x"].shape
        """
        require_torch("Exporting")
        from lightning_tap.replay.export import export
        from lightning_tap.replay.paired_rows import Table

        def stream(given: str | Stream) -> Stream:
            if not isinstance(given, str | Stream):
                raise ConfigError(
                    f"a {type(given).__name__} is not a stream: give one of run.streams"
                )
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
    streams: str | Collection[str] | None = None,
    ignore: str | Collection[str] | None = None,
    steps: range | None = None,
    progress: bool = True,
) -> Comparison:
    """Find the first step and stream at which two runs differ by more than rounding explains.

    Args:
        a: The run to trust, or its path. Errors are relative to it, and streams have its names.
        b: The run to check. To check a resume, give `open_run(path, attempt=0)` as `a`, and the
            path as `b`.
        noise: A rerun of `a` that differs in a harmless way. It sets the tolerances.
        rename: For layers that were renamed, a mapping from the name in `a` to the name in `b`.
            It also applies to a layer's children and parameters.
        streams: Names or globs of the streams to compare, in which `*` stands for any text. By
            default all.
        ignore: Names or globs of the streams to leave out, such as a weight that a port transposes.
        steps: The steps to compare, in every stage, such as `range(20, 30)`. By default all.
        progress: Show a progress bar, in a terminal or a notebook.

    Returns:
        The result. Its `verdict` is "identical", "rounding", "incomplete" or "diverged".

    Raises:
        TapError: No record could be paired.
        ConfigError: `rename` names a layer that neither run has, or `steps` is not a range.
        NotRecordedError: A name or a glob matches no stream of either run.
        DamageError: A record can't be read.

    Examples:
        >>> result = compare("before.zarr", "after.zarr")
        >>> if result.first:
        ...     print(result.first.step, result.first.stream, result.first.meaning)
    """
    rerun = None if noise is None else reader_of(noise)
    return compare_runs(reader_of(a), reader_of(b), rerun, rename, streams, ignore, steps, progress)


def reader_of(run: Run | str | os.PathLike[str]) -> RunReader:
    """Return the reader behind a run, or open the run at a path."""
    return (run if isinstance(run, Run) else open_run(run))._reader
