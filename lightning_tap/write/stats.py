"""What recording has cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """What recording has cost this process so far. The `stats` property of a recorder returns it.

    Attributes:
        bytes_recorded: The size of the recorded tensors. For a flight recorder, only the steps
            that were written count.
        bytes_written: The size of their chunks on disk, after compression.
        wait_seconds: How long training waited, for memory or for a flush. It is the sum of
            `storage_wait_seconds` and `device_wait_seconds`.
        drain_seconds: How long closing waited for the backlog to be written.
        peak_host_bytes: The peak host memory of slabs, chunks and a flight recorder.
        peak_device_bytes: The peak memory of the slabs on GPUs, on all GPUs together.
        backlog_bytes: The size of the full slabs and chunks that are waiting to be written now.
        storage_wait_seconds: How long training waited for compressing and writing.
        device_wait_seconds: How long the CPU waited only because it was ahead of a busy GPU.
    """

    bytes_recorded: int = 0
    bytes_written: int = 0
    wait_seconds: float = 0.0
    drain_seconds: float = 0.0
    peak_host_bytes: int = 0
    peak_device_bytes: int = 0
    backlog_bytes: int = 0
    storage_wait_seconds: float = 0.0
    device_wait_seconds: float = 0.0
