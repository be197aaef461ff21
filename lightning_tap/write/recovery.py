"""Tidying up after an attempt that died, before the next one builds on it."""

import logging

from lightning_tap.format.arrays import ArrayFiles, BadFileError
from lightning_tap.format.markers import Marker, PartEntry, TableEntry, marker_path
from lightning_tap.format.tables import TableLayout
from lightning_tap.store import LocalStore, Store

_log = logging.getLogger(__name__)


def recover(store: Store, marker: Marker) -> None:
    """Make a dead rank's last marker durable, and repair what it left half written.

    That is the indexes of shards, and the shapes and labels of tables, which must agree with each
    other. `open_run` needs none of these, but other Zarr readers do.
    """
    if marker.state != "open":
        return
    store.sync_folder(marker_path(marker.attempt, marker.rank))
    for path, entry in marker.parts.items():
        try:
            if contents := marker.table(path):
                _describe_table(store, path, entry, contents)
            elif entry.is_sharded and isinstance(store, LocalStore):
                _rebuild_indexes(store, path, entry)
        except BadFileError as error:  # damage is for readers to report
            _log.debug("can't check %s: %s", path, error)


def _describe_table(store: Store, path: str, entry: PartEntry, contents: TableEntry) -> None:
    for key, content in TableLayout.read(store, path, entry).descriptions(entry, contents).items():
        if store.get(key) not in (content, None):
            store.put(key, content)


def _rebuild_indexes(store: LocalStore, path: str, entry: PartEntry) -> None:
    data = ArrayFiles(store, f"{path}/data")
    data.expect(data.read_table(entry), entry)
    for key, index in data.rebuilt_indexes():
        _log.debug("rebuilding the index of %s", key)
        store.write_at(key, 0, index)
        store.sync_file(key)
