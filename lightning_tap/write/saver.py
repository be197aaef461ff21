"""`DataSaver`, the inverse of a DataLoader."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

from lightning_tap.config.settings import SaverSettings, validate
from lightning_tap.errors import ConfigError, TapError
from lightning_tap.format.index import Position
from lightning_tap.format.names import StreamName
from lightning_tap.sink import StreamSink, StreamSpec
from lightning_tap.tensors import nesting, values
from lightning_tap.write.opening import ResumeInfo
from lightning_tap.write.ranks import Ranks
from lightning_tap.write.stats import Stats
from lightning_tap.write.writer import Writer


class DataSaver:
    """Saves tensors to a run in the background.

        with DataSaver("run.zarr") as saver:
            for x in loader:
                saver.save({"hidden": hidden, "logits": logits})

    The keywords are the run keys of docs/settings.md, and `row_axes`. Under torch.distributed all
    ranks make a saver together and write one run; `distributed=False` writes a run of one's own.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, distributed: bool = True, **settings: Any
    ) -> None:
        checked = validate(SaverSettings, {"path": path, **settings})
        if checked.path is None:
            raise ConfigError("path is missing: write DataSaver('run.zarr')")
        ranks = Ranks.detect() if distributed else Ranks()
        self._spec = StreamSpec(checked.row_axes)
        self._streams: dict[str, StreamSink] = {}
        self._closed = False
        self._writer = Writer(checked.path, checked, ranks, ResumeInfo())
        try:
            self._writer.open()
        except BaseException:
            self._writer.close(failed=True)
            raise

    @property
    def path(self) -> str:
        """Where the run is."""
        return self._writer.path

    @property
    def stats(self) -> Stats:
        """Bytes recorded and written, seconds waited, and peak memory."""
        return self._writer.stats

    def save(self, data: Mapping[Any, Any], step: int | None = None) -> None:
        """Save a mapping or TensorDict as one step, with a stream for each key.

        Nested keys are joined with ".". The tensors may be changed as soon as this returns. Steps
        count up by one, unless `step` moves the counter on.
        """
        if self._closed:
            raise TapError("this DataSaver is closed: make another, with mode='append'")
        writer = self._writer
        if writer.is_interrupted():
            raise TapError(
                "save() has interrupted another save(), as a signal handler can: "
                "have the handler set a flag, and save from the loop"
            )
        with writer.exclusive():
            self._save(data, self._checked_step(step))

    def _save(self, data: Mapping[Any, Any], step: int) -> None:
        # All is checked before anything is recorded, so that bad input leaves no torn step.
        writer, records = self._writer, self._prepare(data)
        writer.expect_streams(len(self._streams))
        writer.begin_step("", step, Position())
        streams, items = list(records), list(records.values())
        left: Iterable[int] = range(len(items))
        if not any(isinstance(item, values.Prepared) for item in items):
            left = writer.append_many(streams, items)
        for position in left:
            if not streams[position].append(items[position]):
                values.record(writer, streams[position], items[position])
        writer.end_step()

    def flush(self) -> None:
        """Return once all that was saved is committed, so that readers see it."""
        self._writer.flush()

    def close(self) -> None:
        """Flush, and end the background threads. Closing twice does nothing."""
        self._closed = True
        try:
            self._writer.close()
        except BaseException:  # also a Ctrl-C that comes before the writer can see it
            self._writer.close(failed=True)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        self._closed = True
        try:
            self._writer.close(failed=exception_type is not None)
        except BaseException:
            self._writer.close(failed=True)
            raise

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
