"""`DataSaver`, the inverse of a DataLoader."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_tap.config.keys import given_settings
from lightning_tap.config.settings import SaverSettings, validate
from lightning_tap.config.values import CompressionName, ModeName, OnErrorName
from lightning_tap.errors import ConfigError, TapError
from lightning_tap.format.index import Position
from lightning_tap.format.names import StreamName
from lightning_tap.taps.writing import ClosedByUser
from lightning_tap.tensors import nesting, values
from lightning_tap.write.lineage import ResumeInfo
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.sink import StreamSink, StreamSpec
from lightning_tap.write.writer import Writer


class DataSaver(ClosedByUser):
    """Saves tensors to a run in the background. It needs no model, and is a DataLoader in reverse.

    Use it in a `with` block, or call `close` at the end.

    Args:
        path: A folder or an fsspec URL.
        distributed: Under `torch.distributed`, all ranks make a saver together and write one run.
            Set this to False to write a separate run from this process.
        row_axes: How many leading axes are flattened into rows. With 2, each token is a row.
        name: A name that is stored with the run's settings.
        mode: What to do if the run exists: "create" refuses it, "append" continues after its last
            step, and "overwrite" deletes it.
        compression: "auto", "fast", "small" or "none". All are lossless.
        host_memory: The most host memory for buffers, in bytes or as text such as "1GiB".
        device_memory: The most GPU memory for buffers, on all GPUs together.
        workers: How many chunks are compressed at once. By default it follows the number of cores.
        commit_seconds: How often new steps are committed. A committed step is visible to readers,
            and survives if the job is killed.
        stall_seconds: How long a request to the storage may hang before that is an error.
        on_error: What to do when a write fails: "raise" an error, or "warn" and stop saving.
        quiet: Print no summary and no progress bar.
        storage_options: Passed to fsspec, if `path` is a URL.
        **unknown: Other spellings of the settings, such as upper case. Any other key is an error.

    Raises:
        ConfigError: A setting is wrong.
        TapError: The run can't be opened for writing.

    Examples:
        >>> with DataSaver("new.zarr") as saver, torch.no_grad():
        ...     for inputs, targets in loader:
        ...         saver.save({"outputs": model(inputs), "targets": targets})
    """

    _writer: Writer

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        distributed: bool = True,
        row_axes: int = 1,
        name: str = "tap",
        mode: ModeName = "create",
        compression: CompressionName = "auto",
        host_memory: int | str = "1GiB",
        device_memory: int | str = "256MiB",
        workers: int | None = None,
        commit_seconds: float = 30,
        stall_seconds: float = 120,
        on_error: OnErrorName = "raise",
        quiet: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        settings = given_settings(DataSaver.__init__, locals(), SaverSettings.model_fields)
        checked = validate(SaverSettings, {"path": path, **settings, **unknown})
        if checked.path is None:
            raise ConfigError("path is missing: write DataSaver('run.zarr')")
        ranks = Ranks.detect() if distributed else Ranks()
        self._spec = StreamSpec(checked.row_axes)
        self._streams: dict[str, StreamSink] = {}
        self._closed = False
        self._writer = Writer(checked.path, checked, ranks, ResumeInfo())
        self._path = self._writer.path
        self._writer.open()

    def save(self, data: Mapping[Any, Any], step: int | None = None) -> None:
        """Save one step, with a stream for each key.

        The tensors may be changed as soon as this returns.

        Args:
            data: A mapping or a TensorDict. Nested keys are joined with ".".
            step: The number of the step, which must be above that of the last. By default, steps
                count up by one.

        Raises:
            ConfigError: `data` is not a mapping, a value can't be stored, or `step` is too low.
                Nothing of that step is saved.
            TapError: The saver is closed, or a write has failed.

        Examples:
            >>> with DataSaver("new.zarr") as saver:
            ...     saver.save({"batch": {"inputs": inputs}}, step=10)
            >>> open_run("new.zarr")["batch.inputs"].read(10)
        """
        if self._closed:
            raise TapError("this DataSaver is closed: make another, with mode='append'")
        writer = self._writer
        if writer.is_interrupted():
            raise TapError(
                "save() has interrupted another save(), as a signal handler can: "
                "have the handler set a flag, and save from the loop"
            )
        with writer.lock:  # other threads and signal handlers stay out of the step
            self._save(data, self._checked_step(step))

    def _save(self, data: Mapping[Any, Any], step: int) -> None:
        # Everything is checked first, so that bad input never leaves a partly saved step.
        writer, records = self._writer, self._prepare(data)
        writer.expect_streams(len(self._streams))
        writer.begin_step("", step, Position())
        streams, items = list(records), list(records.values())
        left: Iterable[int] = range(len(items))
        if not any(isinstance(item, values.Prepared) for item in items):
            left = writer.append_many(streams, items)
        for position in left:
            if not streams[position].append(items[position]):
                streams[position].append_prepared(items[position])
        writer.end_step()

    def _close(self, failed: bool) -> None:
        self._closed = True
        super()._close(failed)

    def _checked_step(self, step: int | None) -> int:
        self._writer.end_step(partial=True)  # one that Ctrl-C cut short
        least = self._writer.next_step("")
        if step is None:
            return least
        if isinstance(step, bool) or not hasattr(step, "__index__") or not least <= step < 2**62:
            raise ConfigError(
                f"step={step!r}: steps only move on, so write a whole number from {least} up, "
                "and give all of a step's tensors in one call"
            )
        return int(step)

    def _prepare(self, data: Mapping[Any, Any]) -> dict[StreamSink, Any]:
        inside = nesting.children(data)
        if inside is None or isinstance(data, list | tuple):
            raise ConfigError(
                f"save takes a mapping or a TensorDict, not a {type(data).__name__}: "
                "write saver.save({'hidden': tensor})"
            )
        records: dict[StreamSink, Any] = {}
        for key, item in inside:
            if values.is_dense(item):
                self._add(records, key, item)
                continue
            for name, leaf in nesting.leaves(item, key):
                try:
                    self._add(records, name, values.prepare(leaf, name))
                except values.UnstorableError as error:
                    raise ConfigError(f"{name!r}: {error}") from None
        return records

    def _add(self, records: dict[StreamSink, Any], name: str, value: object) -> None:
        stream = self._streams.get(name)
        if stream is None:
            stream = self._streams[name] = self._writer.stream(StreamName("", "", name), self._spec)
        if stream in records:
            raise ConfigError(f"two keys both give the stream {name!r}: rename one of them")
        records[stream] = value
