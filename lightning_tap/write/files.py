"""The files that one rank writes in one attempt: chunks on the workers, the rest at a commit.

A commit survives a loss of power because of its order. Every file is synced before it gets its
name, every folder before the marker, and the marker before the commit counts as done.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import TapError
from lightning_tap.format import nodes
from lightning_tap.format.markers import Marker, PartEntry
from lightning_tap.format.names import OWN, StreamName
from lightning_tap.format.parts import PartInfo
from lightning_tap.store import Store
from lightning_tap.write.part_files import PartFiles, WriteContext
from lightning_tap.write.storage import RunStorage

__all__ = ["PartFiles", "RunFiles"]

_log = logging.getLogger(__name__)


class RunFiles:
    """Opens parts, and commits them.

    Args:
        store: Where the run is.
        compression: The setting of that name.
        storing: Gives the context for each single call to the store.
        encoding: Gives the context that is held while a chunk takes the CPU.
        is_behind: Says whether the backlog is large.
        notify: Takes a warning for the user.
    """

    def __init__(
        self,
        store: Store,
        compression: str,
        *,
        storing: Callable[[], AbstractContextManager[object]],
        encoding: Callable[[], AbstractContextManager[object]],
        is_behind: Callable[[], bool],
        notify: Callable[[str], object],
    ) -> None:
        self._storage = RunStorage(store, storing)
        self._context = WriteContext(self._storage, compression, encoding, is_behind, notify)
        self._entries: dict[str, PartEntry] = {}
        self._groups = {OWN}

    @property
    def bytes_encoded(self) -> int:
        """How many of the tensors' bytes have been written."""
        return self._context.bytes_encoded

    @property
    def bytes_written(self) -> int:
        """The size of the files that hold them."""
        return self._context.bytes_written

    def open_part(
        self,
        stream: StreamName,
        name: str,
        info: PartInfo,
        shape: tuple[int, ...],
        max_chunk_bytes: int,
        is_cast: bool,
    ) -> PartFiles:
        """Lay out a part for records like its first, which has this shape. This does no I/O."""
        return PartFiles(self._context, stream, name, info, tuple(shape), max_chunk_bytes, is_cast)

    def commit(
        self, marker: Marker, rows: Mapping[PartFiles, Callable[[], NDArray[np.int64]]]
    ) -> None:
        """Write each part's new index rows, and then the marker that shows them, durably.

        Every chunk that the rows touch must have been written.
        """
        storage, started = self._storage, time.perf_counter()
        entries = dict.fromkeys(part.path for part in rows)  # so that they keep their order

        def commit_part(part: PartFiles) -> None:
            entries[part.path] = part.commit(rows[part]())

        storage.for_each(self._write_group, self._new_groups(entries))
        storage.for_each(commit_part, rows)
        storage.sync_folders()
        self._entries.update({path: entry for path, entry in entries.items() if entry})
        with storage.calling():
            replace(marker, parts=self._entries).write(storage.store)
        for part in rows:
            part.after_commit()
        _log.debug("committed %d parts in %.3f s", len(rows), time.perf_counter() - started)

    def close(self) -> None:
        """Release the workers' buffers, and end the threads of a commit that is under way."""
        self._storage.close()
        self._context.per_thread = threading.local()

    def _new_groups(self, part_paths: Iterable[str]) -> list[str]:
        new = []
        for path in part_paths:
            while (path := path.rpartition("/")[0]) and path not in self._groups:
                self._groups.add(path)
                new.append(path)
        return new

    def _write_group(self, path: str) -> None:
        storage, key = self._storage, f"{path}/{nodes.METADATA}"
        if "/" not in path:  # where users keep arrays of their own
            with storage.calling():
                if nodes.is_array(storage.store.get(key)):
                    raise TapError(
                        f"{storage.store.path}/{path} is an array that lightning-tap did not "
                        "write: move it, or give the stream another name"
                    )
        storage.put(key, nodes.group())
        storage.note_new_folder(path)
