"""Tidying up after an attempt that died, before the next one builds on it."""

import logging

from lightning_tap.format.arrays import ArrayFiles, BadFileError
from lightning_tap.format.markers import Marker, PartEntry, marker_path
from lightning_tap.store import LocalStore, Store

_log = logging.getLogger(__name__)


def recover(store: Store, marker: Marker) -> None:
    """Make a dead rank's last marker durable, and rebuild the shard indexes that it left torn.

    `open_run` doesn't need those indexes, but other Zarr readers do.
    """
    if marker.state != "open" or not isinstance(store, LocalStore):
        return
    store.sync_folder(marker_path(marker.attempt, marker.rank))
    for path, entry in marker.parts.items():
        if entry.is_sharded:
            try:
                _rebuild_indexes(store, path, entry)
            except BadFileError as error:  # damage is for readers to report
                _log.debug("can't check the shards of %s: %s", path, error)


def _rebuild_indexes(store: LocalStore, path: str, entry: PartEntry) -> None:
    data = ArrayFiles(store, f"{path}/data")
    data.expect(data.read_table(entry), entry)
    for key, index in data.rebuilt_indexes():
        _log.debug("rebuilding the index of %s", key)
        store.write_at(key, 0, index)
        store.sync_file(key)
