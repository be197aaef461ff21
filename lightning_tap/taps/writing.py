"""What everything that writes a run offers: the taps, `Recorder` and `DataSaver`."""

from typing import Self

from lightning_tap._compat.signals import uninterrupted
from lightning_tap.write.stats import Stats
from lightning_tap.write.writer import Writer


class WritesRun:
    """Has a writer, once recording has begun."""

    _writer: Writer | None = None

    @property
    def stats(self) -> Stats:
        """Bytes recorded and written, seconds waited, and peak memory, in the latest attempt."""
        return self._writer.stats if self._writer else Stats()

    def flush(self) -> None:
        """Wait until all finished steps are committed, so that readers see them.

        Raises:
            TapError: A write has failed, and `on_error` is "raise".
        """
        if self._writer:
            self._writer.flush()

    def _close(self, failed: bool) -> None:
        """Commit, and undo it all. `failed` says that an exception is on its way."""
        if self._writer:
            self._writer.close(failed)


class ClosedByUser(WritesRun):
    """Opens its run when it is made, and closes it at the end of a `with` block."""

    _path: str

    @property
    def path(self) -> str:
        """The run's folder or URL."""
        return self._path

    @uninterrupted
    def close(self) -> None:
        """Flush, remove any hooks, and stop the background threads. Closing twice does nothing.

        Raises:
            TapError: A write has failed, and `on_error` is "raise".
        """
        self._close(failed=False)

    def __enter__(self) -> Self:
        return self

    @uninterrupted
    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        self._close(failed=exception_type is not None)
