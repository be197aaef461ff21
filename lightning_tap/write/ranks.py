"""The processes that write one run. They communicate only while they open it."""

import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_tap.write import transfer


@dataclass(frozen=True)
class Ranks:
    """This process among the others. `broadcast` returns rank 0's argument."""

    rank: int = 0
    world_size: int = 1
    broadcast: Callable[[Any], Any] = lambda value: value
    barrier: Callable[[], Any] = lambda: None

    @classmethod
    def detect(cls) -> "Ranks":
        """Ask torch.distributed."""
        if not _is_distributed():
            return cls()

        def broadcast(value: Any) -> Any:
            box = [value]
            with _on_own_device():
                dist.broadcast_object_list(box, src=0)
            return box[0]

        def barrier() -> None:
            _gather(None)

        return cls(dist.get_rank(), dist.get_world_size(), broadcast, barrier)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value; only this one's under a strategy without torch.distributed."""
        if self.world_size == 1 or not _is_distributed():
            return [value]
        return _gather(value)


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    with _on_own_device():
        dist.all_gather_object(values, value)
    return values


def _on_own_device() -> AbstractContextManager[object]:
    """NCCL sends objects through the current GPU, and a script may have left that at GPU 0."""
    if "nccl" not in dist.get_backend():
        return nullcontext()
    bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
    return transfer.on_gpu_of_rank(bound, dist.get_node_local_rank(fallback_rank=0))


class HostInfo(NamedTuple):
    """Where a rank runs."""

    host: str
    cores: frozenset[int]
    quotas: tuple[tuple[int, float], ...] = ()

    @classmethod
    def here(cls) -> "HostInfo":
        """Describe the host and the cores of this process."""
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
        return cls(socket.gethostname(), frozenset(cores), tuple(cpu_quotas()))


def share_of_cores(own: HostInfo, hosts: Sequence[HostInfo]) -> float:
    """Count a rank's cores. A scheduler may give each rank its own, or all of them the same."""
    neighbours = [other for other in hosts if other.host == own.host]
    users = Counter(core for other in neighbours for core in other.cores)
    members = Counter(group for other in neighbours for group, _ in other.quotas)
    limits = [quota / members[group] for group, quota in own.quotas]
    return round(min([sum(1 / users[core] for core in own.cores), *limits]), 6)


def cpu_quotas(root: Path = Path("/")) -> Iterator[tuple[int, float]]:
    """Yield the inode and the quota, in cores, of each cgroup above this process that has one.

    A container sees all the cores of its host, but is stopped when it has used up its quota.
    """
    mount = root / "sys/fs/cgroup"
    for line in _text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for folder in (mount / controllers / each for each in (own, *own.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_text_of(folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdigit():  # "max" and "-1" stand for no quota
                yield folder.stat().st_ino, int(words[0]) / int(words[1])


def _text_of(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
