"""What recording has cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """What recording has cost this process."""

    bytes_recorded: int = 0
    """The size of the tensors taken. Of a flight recorder's, only those that were dumped."""
    bytes_written: int = 0
    """The size of their chunks on disk."""
    wait_seconds: float = 0.0
    """How long training waited, for memory or for a flush: the sum of the last two fields."""
    drain_seconds: float = 0.0
    """How long closing waited for the backlog."""
    peak_host_bytes: int = 0
    """The most that chunks, pinned buffers and a flight recorder's window took."""
    peak_device_bytes: int = 0
    """The most that staging buffers took, on all GPUs together."""
    backlog_bytes: int = 0
    """The size of the full chunks that wait for a worker now."""
    storage_wait_seconds: float = 0.0
    """The part of `wait_seconds` in which compressing and writing were behind."""
    device_wait_seconds: float = 0.0
    """The part of `wait_seconds` in which the CPU had merely run ahead of a busy GPU."""
