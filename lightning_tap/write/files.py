"""The files that one rank writes in one attempt: chunks on the workers, the rest at a commit.

A commit survives a loss of power because of its order. Every file is synced before it gets its
name, every folder before the marker, and the marker before the commit counts as done.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from lightning_tap.errors import TapError
from lightning_tap.format import nodes
from lightning_tap.format.markers import Marker, PartEntry, TableEntry
from lightning_tap.format.names import OWN, StreamName
from lightning_tap.format.parts import PartInfo
from lightning_tap.format.tables import TableLayout, table_of
from lightning_tap.store import Store
from lightning_tap.write.part_files import PartFiles, WriteContext
from lightning_tap.write.storage import ForEach, RunStorage
from lightning_tap.write.table import TableFiles, block_shape

__all__ = ["PartFiles", "RunFiles"]

_log = logging.getLogger(__name__)


class RunFiles:
    """Opens parts, and commits them.

    Args:
        store: Where the run is.
        compression: The setting of that name.
        storing: Gives the context for each single call to the store.
        for_each: Spreads the calls of a commit over threads.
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
        for_each: ForEach,
        encoding: Callable[[], AbstractContextManager[object]],
        is_behind: Callable[[], bool],
        notify: Callable[[str], object],
    ) -> None:
        self._storage = RunStorage(store, storing, for_each)
        self._context = WriteContext(self._storage, compression, encoding, is_behind, notify)
        self._entries: dict[str, PartEntry] = {}
        self._tables: dict[str, TableEntry] = {}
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

    def open_table(
        self, stream: StreamName, name: str, info: PartInfo, names: int, max_chunk_bytes: int
    ) -> TableFiles:
        """Lay out a table for so many streams like this one. This does no I/O."""
        path = f"{table_of(stream, str(info.reduce)).path}/{name}"
        block = block_shape(names, len(info.fields), max_chunk_bytes)
        layout = TableLayout(path, info.rank, info.attempt, str(info.reduce), info.fields, *block)
        return TableFiles(self._context, layout)

    def commit(self, marker: Marker, rows: Mapping[Any, Callable[[], Any]]) -> None:
        """Write each part's new rows, and then the marker that shows them, durably.

        A `PartFiles` gets rows of its index, whose chunks must have been written. A `TableFiles`
        gets `Cells`.
        """
        storage, started = self._storage, time.perf_counter()
        entries = dict.fromkeys(part.path for part in rows)  # so that they keep their order

        def commit_part(part: PartFiles | TableFiles) -> None:
            entries[part.path] = part.commit(rows[part]())

        storage.for_each(self._write_group, self._new_groups(entries))
        # The allocator keeps for each thread as much memory as that has ever used, and a table
        # needs several MB. So tables go to other threads only where they wait for requests.
        tables = [part for part in rows if isinstance(part, TableFiles)]
        here = [] if storage.store.requests > 1 else tables
        storage.for_each(commit_part, [part for part in rows if part not in here])
        for table in here:
            commit_part(table)
        storage.make_durable()
        self._entries.update({path: entry for path, entry in entries.items() if entry})
        self._tables |= {table.path: table.contents for table in tables}
        with storage.calling():
            marker.with_parts(self._entries, self._tables).write(storage.store)
        for part in rows:
            part.after_commit()
        _log.debug("committed %d parts in %.3f s", len(rows), time.perf_counter() - started)

    def close(self) -> None:
        """Release the workers' buffers, and delete what no commit has taken."""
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
