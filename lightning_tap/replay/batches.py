"""One epoch's batches: filled by reader threads, and moved to their device."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from lightning_tap.read.threads import prefetch_map
from lightning_tap.replay.batch_memory import BatchBuffers
from lightning_tap.replay.sources import Epoch, RowSource
from lightning_tap.write import transfer


def batches_of(
    source: RowSource,
    epoch: Epoch,
    first: int,
    prefetch: int,
    device: torch.device | None,
    buffers: BatchBuffers,
) -> Generator[TensorDict, None, None]:
    """Yield the batches from `first` on. Closing it ends the threads."""
    share = epoch.share
    threads = 1 if source.is_sequential else epoch.threads
    target = source.device if device is None or source.device.type != "cpu" else device
    cuda, uploader = transfer.runtime_for(target), None
    if cuda:  # one buffer more than readers, so that they fill one while another is copied
        most = min(share.batch_size, share.rows)
        uploader = transfer.Uploader(cuda, source.row_specs, most, threads + 1)

    def read(batch: int) -> Any:
        start, stop = share.span(batch)
        if uploader:
            return uploader.upload(stop - start, partial(fill, start, stop))
        out = buffers.empty(stop - start)
        fill(start, stop, out)
        return out

    def finish(filled: Any) -> TensorDict:
        if uploader:
            batch = source.finish(uploader.hand_over(filled), uploader.cuda)
        else:
            batch = source.finish({key: rows.to(target) for key, rows in filled.items()}, None)
        return batch if device in (None, target) else batch.to(device)

    prefetched = prefetch_map(read, range(first, share.batches), prefetch, threads, eager=True)
    with source.open(epoch) as fill, closing(prefetched):
        try:
            yield from map(finish, prefetched)
        finally:
            epoch.cancelled.set()
