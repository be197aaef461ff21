"""Telling the trainer's loggers how recording is doing."""

import time
from typing import Any

from lightning_tap._compat import lightning_api
from lightning_tap.taps.recording import Recording


class Metrics:
    """Logs at the trainer's `log_every_n_steps`, straight to the loggers.

    `self.log` would put the values among the callback metrics, and on the GPU.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._time, self._bytes = time.monotonic(), 0

    def log(self, trainer: Any, recording: Recording) -> None:
        """Log this rank's figures, if the training batch that has ended is one to log."""
        if not trainer.loggers or (step := lightning_api.logging_step(trainer)) is None:
            return
        stats, now = recording.writer.stats, time.monotonic()
        rate = (stats.bytes_recorded - self._bytes) / max(1e-9, now - self._time)
        self._time, self._bytes = now, stats.bytes_recorded
        metrics = {
            f"{self._name}/MB_per_second": rate / 1e6,
            f"{self._name}/backlog_MB": stats.backlog_bytes / 1e6,
            f"{self._name}/wait_seconds": stats.wait_seconds,
            f"{self._name}/storage_wait_seconds": stats.storage_wait_seconds,
            f"{self._name}/device_wait_seconds": stats.device_wait_seconds,
        }
        recording.log(metrics, step)
