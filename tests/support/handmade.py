"""Runs of many ranks and any chunk size, written by one process, and a count of what is read."""

from collections import Counter
from contextlib import closing, nullcontext
from itertools import count

import numpy as np

from lightning_tap.format import index, nodes
from lightning_tap.format.arrays import ArrayFiles
from lightning_tap.format.attempts import Attempt, Root
from lightning_tap.format.markers import Marker, marker_path
from lightning_tap.format.names import OWN, StreamName, part_name
from lightning_tap.format.parts import PartInfo, Shard
from lightning_tap.store import open_store
from lightning_tap.write.files import RunFiles


def write_run(path, ranks, chunk_bytes=1 << 20, folded=1, offsets=None, steps=None, state="closed"):
    """Write `ranks[rank][name][step]`, as a `DataSaver` on each rank would.

    With `offsets`, each rank's arrays are the blocks of one tensor that start at `offsets[rank]`.
    """
    store = open_store(path)
    for folder in ("", OWN):
        store.make_folder(folder)
    store.put(f"{OWN}/{nodes.METADATA}", nodes.group())
    for rank, streams in enumerate(ranks):
        hooks = {
            "storing": nullcontext,
            "for_each": store.map,
            "encoding": nullcontext,
            "is_behind": bool,
            "notify": print,
        }
        with closing(RunFiles(store, "fast", **hooks)) as files:
            rows, last = {}, 0
            for name, arrays in streams.items():
                shard = offsets and _shard([each[name][0] for each in ranks], offsets, rank)
                layout = "shard" if shard else "batch"
                info = PartInfo(rank, 0, arrays[0].dtype.name, layout, folded, shard)
                stream, shape = StreamName("", "", name), arrays[0].shape
                part = files.open_part(
                    stream, part_name(rank, 0, 0), info, shape, chunk_bytes, False
                )
                flat = np.concatenate([array.reshape(-1) for array in arrays])
                for number, *_ in part.grid.cover(0, len(flat)):
                    first, size = part.grid.span(number)
                    part.write_chunk(number, flat[first : first + size].view(np.uint8), True)
                table = _index(arrays, folded, steps or count())
                rows[part], last = table.copy, max(last, int(table[-1, 0]))
            store.make_folder(marker_path(0, rank))
            files.commit(Marker("handmade", 0, rank, state, {"": last}), rows)
    Root("handmade", (Attempt(0, len(ranks)),)).write(store)


def _shard(blocks, offsets, rank):
    ends = [np.add(offset, block.shape) for offset, block in zip(offsets, blocks, strict=True)]
    return Shard(tuple(np.max(ends, axis=0).tolist()), offsets[rank])


def _index(arrays, folded, steps):
    rows, start = [], 0
    for step, array in zip(steps, arrays, strict=False):
        stop = start + int(np.prod(array.shape[:folded]))
        rows.append([step, 0, 0, start, stop, 0, *index.Position(), *array.shape[:folded]])
        start = stop
    return np.array(rows, np.int64)


def count_decoded_chunks(monkeypatch):
    """Return a counter of how often each chunk of data is read, by its part's path and number."""
    counts, read_chunk = Counter(), ArrayFiles.read_chunk

    def counted(self, number, out=None):
        if self.path.endswith("/data"):
            counts[self.path.removesuffix("/data"), number] += 1
        return read_chunk(self, number, out)

    monkeypatch.setattr(ArrayFiles, "read_chunk", counted)
    return counts
