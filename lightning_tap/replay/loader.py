"""`ReplayLoader`, which feeds a recording back into training."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from threading import Event
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict, TensorDictBase

from lightning_tap.config import values
from lightning_tap.config.arguments import checked
from lightning_tap.errors import ConfigError
from lightning_tap.read.stream import Stream, sibling
from lightning_tap.read.threads import THREADS
from lightning_tap.replay.batch_memory import BatchBuffers
from lightning_tap.replay.batches import batches_of
from lightning_tap.replay.order import RankSlice
from lightning_tap.replay.paired_rows import Table
from lightning_tap.replay.recorded import StreamSource
from lightning_tap.replay.resident import TensorSource
from lightning_tap.replay.sampler import EpochSampler
from lightning_tap.replay.sources import Epoch, RowSource


class ReplayLoader:
    """Feeds recorded rows back into training, in batches. Each iteration is the next epoch.

    A batch is a TensorDict. Under `torch.distributed`, each rank gets its own share of the rows.

    Args:
        data: A TensorDict, which may be memory-mapped, in memory or on a GPU. Or a mapping with a
            stream for each key.
        batch_size: The number of rows in a batch, on each rank.
        shuffle: Take the rows in a new random order in each epoch.
        seed: The seed of the shuffle. It must be the same on all ranks.
        device: The device of the batches. "cuda" is the GPU that is current when an epoch starts.
        row_axes: How many leading axes are flattened into rows. With 2, each token is a row. An
            entry with fewer axes, such as a label, is repeated for each row of its sample.
        where: A mask: a stream, its name, or a key of `data`. Rows where it is 0 are dropped.
        per_sample: Streams to repeat for each row of their sample, whatever their shape.
        coordinates: For streams, add the columns `step`, `rank`, `call`, `sample` and `position`.
        memory: For streams, the most memory that reading takes in each process, in bytes or as
            text such as "1GiB".
        prefetch: How many batches are prepared in advance.
        threads: How many threads gather or decode rows. The order doesn't depend on it.
        drop_last: Drop the last batch if it is not full.
        rank: This process's rank. By default that of `torch.distributed` when the loader is used.
        world_size: The number of ranks. Give it together with `rank`.

    Attributes:
        batch_size: The number of rows in a batch, on each rank.

    Raises:
        ConfigError: An argument is wrong, or `memory` is too small to shuffle.
        TapError: The records of the streams don't pair up.

    Examples:
        >>> loader = ReplayLoader({"x": run["train/output/blocks.0"]}, batch_size=8, shuffle=True)
        >>> for batch in loader:
        ...     print(batch["x"].shape)
    """

    batch_sampler = None  # Lightning asks every loader that has a sampler for this too

    def __init__(
        self,
        data: Mapping[Any, Any],
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        device: torch.device | str | int | None = None,
        row_axes: int = 1,
        where: Stream | str | tuple[str, ...] | None = None,
        per_sample: str | Collection[str] = (),
        coordinates: bool = False,
        memory: int | str = "1GiB",
        prefetch: int = 2,
        threads: int | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.batch_size: int = checked("batch_size", batch_size, values.Positive)
        self._shuffle: bool = checked("shuffle", shuffle, bool)
        self._drop_last: bool = checked("drop_last", drop_last, bool)
        self._seed: int = checked("seed", seed, values.Count)
        self._prefetch: int = checked("prefetch", prefetch, values.Positive)
        self._threads: int = checked("threads", threads, values.Positive | None) or THREADS
        self._device = _device(device)
        self._ranks = _given_ranks(rank, world_size)
        row_axes = checked("row_axes", row_axes, values.Count)
        cap = checked("memory", memory, values.Size)

        if not isinstance(data, Mapping):
            raise ConfigError(
                f"data is a {type(data).__name__}: give a TensorDict, such as "
                "TensorDict.load_memmap(path), or streams by key, as in {'x': run[name]}"
            )
        self._source: RowSource
        if not isinstance(data, TensorDictBase) and set(map(type, data.values())) == {Stream}:
            table = Table(
                data, _mask(data, where), row_axes, per_sample, coordinates, self._shuffle, cap // 8
            )
            self._source = StreamSource(table, cap, self.batch_size, self._shuffle)
        elif per_sample or coordinates or not isinstance(where, str | tuple | None):
            raise ConfigError(
                "per_sample, coordinates and a where that is not a key are for streams: give them "
                "to run.to_memmap instead"
            )
        else:
            self._source = TensorSource(data, row_axes, where)
        most = min(self.batch_size, self._source.rows)
        self._buffers = BatchBuffers(self._source.row_specs, most, self._prefetch + 2)
        self.sampler = EpochSampler()

    def __len__(self) -> int:
        return self._share().batches

    def __iter__(self) -> Iterator[TensorDict]:
        # Nothing happens until a batch is asked for: Lightning makes iterators that it never uses.
        share = self._share()
        iteration, number, first = self.sampler.begin()
        if first >= share.batches:
            return
        seeds = (self._seed, number) if self._shuffle else None
        # Where a thread makes a whole batch, no more can work than batches are made ahead.
        threads = (
            self._threads if self._source.is_sequential else min(self._threads, self._prefetch)
        )
        epoch = Epoch(share, share.span(first)[0], seeds, threads, Event())
        batches = batches_of(
            self._source, epoch, first, self._prefetch, self._device, self._buffers
        )
        with closing(batches):
            for taken, batch in enumerate(batches, first + 1):
                self.sampler.advance(iteration, share.batches)
                if taken == share.batches:  # Lightning never asks for what follows the last
                    batches.close()
                yield batch

    def state_dict(self) -> dict[str, int]:
        """Return the loader's position, to keep in a checkpoint.

        Returns:
            Plain numbers that say which batch comes next. They are the same on all ranks.

        Examples:
            >>> loader = ReplayLoader({"x": run["train/output/blocks.0"]}, batch_size=8)
            >>> state = loader.state_dict()
            >>> loader.load_state_dict(state)
        """
        position = {"epoch": self.sampler.epoch, "batch": self.sampler.batch, "seed": self._seed}
        return position | self._layout()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration continue from a saved position, with the seed that was saved.

        Args:
            state: What `state_dict` returned.

        Raises:
            ConfigError: The state is from the middle of an epoch of a loader with other rows,
                settings or ranks, so rows would be missed or repeated.
        """
        if not isinstance(state, Mapping) or self.state_dict().keys() - state.keys():
            raise ConfigError(
                "this is not a state of a ReplayLoader: give what state_dict() returned"
            )
        for key, ours in self._layout().items():
            if state["batch"] and state[key] != ours:
                name = "memory, in rows," if key == "pool_rows" else key
                raise ConfigError(
                    f"the state is from the middle of an epoch in which {name} was {state[key]}, "
                    f"but here it is {ours}, so rows would be missed and repeated: make the loader "
                    "as it was, or resume from the end of an epoch"
                )
        self._seed = checked("seed", state["seed"], values.Count)
        self.sampler.load(*(checked(key, state[key], values.Count) for key in ("epoch", "batch")))

    def _layout(self) -> dict[str, int]:
        """Return everything besides the position that decides which rows a batch holds."""
        return {
            "rows": self._source.rows,
            "batch_size": self.batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "world_size": self._rank_and_size()[1],
            "pool_rows": self._source.pool_rows,
        }

    def _rank_and_size(self) -> tuple[int, int]:
        # Asked every time: a loader is often made before the Trainer starts the process group.
        if not self._ranks and dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return self._ranks or (0, 1)

    def _share(self) -> RankSlice:
        return RankSlice.of(
            self._source.rows, self.batch_size, self._drop_last, *self._rank_and_size()
        )


def _device(device: torch.device | str | int | None) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f"device={device!r}: write one such as 'cuda' or 'cuda:1'") from None


def _given_ranks(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise ConfigError("rank and world_size go together: give both, or neither")
    size = checked("world_size", world_size, values.Positive)
    if (own := checked("rank", rank or 0, values.Count)) >= size:
        raise ConfigError(f"rank={rank} with world_size={size}: write one from 0 to {size - 1}")
    return own, size


def _mask(streams: Mapping[str, Stream], where: object) -> Stream | None:
    if where is None or isinstance(where, Stream):
        return where
    if not isinstance(where, str):
        raise ConfigError(f"where is a {type(where).__name__}: give a stream, or its name")
    if where in streams:
        return streams[where]
    return sibling(next(iter(streams.values())), where)
