"""Deleting a run's files, but none that a user has put among them, and none behind a link.

The files are known by their names and their metadata, not by the markers. A writer that was killed
leaves parts that no marker lists, and `mode="overwrite"` must also clear a run that is damaged.
"""

import errno
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress

from lightning_tap.config.values import STAGES
from lightning_tap.format import nodes
from lightning_tap.format.names import OWN
from lightning_tap.store import TEMPORARY, Store

_PART = r"rank\d+(?:-attempt\d+)?(?:-\d+)?"
_STREAM = rf"(?:(?:{'|'.join(STAGES)}|{OWN})/[^/]+/)?[^/]+"
_UNFINISHED = rf"\.[0-9a-f]+{re.escape(TEMPORARY)}"
_METADATA = rf"zarr\.json(?:{_UNFINISHED})?"
_ARRAY = "data|index|checksums|chunks|order|step|name|field"
_ARRAY_FILE = rf"(?:{_ARRAY})/(?:{_METADATA}|c(?:\.\d+)+(?:{_UNFINISHED})?)"
_PART_FILE = re.compile(rf"({_STREAM}/{_PART})/(?:{_METADATA}|{_ARRAY_FILE})")
_MARKER_FILE = re.compile(rf"{OWN}/attempt\d+-rank\d+/{_METADATA}")
_GROUP_FILE = re.compile(rf"(.+)/{_METADATA}")
_MAY_LINK_TO_PARTS = re.compile(rf"(?:{'|'.join(STAGES)})(?:/[^/]+)?|{_STREAM}(?:/{_PART})?")


def delete_run_files(store: Store) -> None:
    """Delete the parts, their groups and the markers. The root and the lock stay."""
    delete_parts(store)
    store.remove_all([key for key in store.files_under(OWN) if _MARKER_FILE.fullmatch(key)])


def delete_run(store: Store) -> None:
    """Delete a run that nobody writes to, and its folder if nothing else is in it."""
    store.remove(nodes.METADATA)  # first, so that what a kill leaves doesn't open
    delete_run_files(store)
    store.remove_all(store.files_under(OWN))
    if not store.children():
        store.delete("")


def write_making_room(write: Callable[[], None], delete: Callable[[], None]) -> None:
    """Write the file that hides what is about to be deleted. On a full disk, delete first.

    A kill in between then leaves a damaged run, which the same command repairs.
    """
    try:
        write()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        delete()
        write()


def delete_parts(
    store: Store, streams: Collection[str] | None = None, in_use: Collection[str] = ()
) -> None:
    """Delete the parts of the streams at these paths, or of all, and the groups left empty.

    The parts that are `in_use` stay. A link to parts is deleted if it leads to none of those.
    """
    chosen = set(streams or ())
    above = {group for path in chosen for group in _groups_above(path)}
    kept = {*in_use, *(group for path in in_use for group in _groups_above(path))}

    def goes(path: str) -> bool:
        is_chosen = streams is None or path in above or chosen & {path, path.rpartition("/")[0]}
        return bool(is_chosen) and path not in kept

    tops = store.children() if streams is None else {path.split("/")[0] for path in chosen}
    files = [key for name in tops for key in store.files_under(name)]  # this follows no link
    in_parts = {key: found[1] for key in files if (found := _PART_FILE.fullmatch(key))}
    parts = sorted(filter(goes, set(in_parts.values())))
    verdicts = store.map(lambda path: _is_our_part(store, path), parts)
    ours = {path for path, is_ours in zip(parts, verdicts, strict=True) if is_ours}
    links = [key for key in files if goes(key) and _links_to_parts(store, key)]
    to_delete = links + [key for key, path in in_parts.items() if path in ours]

    # A group goes with its parts, unless it has attributes or nodes of the user's.
    groups = {group for path in [*ours, *links] for group in _groups_above(path)}
    groups = (groups | above | chosen) - kept - {OWN}
    remaining = set(files).difference(to_delete)
    candidates = sorted(groups)
    documents = store.map(lambda path: store.get(f"{path}/{nodes.METADATA}"), candidates)
    plain = {path for path, raw in zip(candidates, documents, strict=True) if _is_plain(raw)}
    owners = {key: found[1] for key in remaining if (found := _GROUP_FILE.fullmatch(key))}
    for path in set(owners.values()) - plain:
        plain.difference_update(_groups_above(path))
    store.remove_all(to_delete + [key for key, path in owners.items() if path in plain])


def _groups_above(path: str) -> list[str]:
    segments = path.split("/")
    return ["/".join(segments[:depth]) for depth in range(1, len(segments))]


def _attributes(raw: bytes | None) -> dict[str, object] | None:
    """Return a node's attributes, or None if its metadata is missing or damaged."""
    with suppress(ValueError, TypeError, AttributeError):
        return dict(json.loads(raw or b"").get("attributes", {}))
    return None


def _is_our_part(store: Store, path: str) -> bool:
    attributes = _attributes(store.get(f"{path}/{nodes.METADATA}"))
    return attributes is None or {"torch_dtype", "folded", "requires"} <= attributes.keys()


def _is_plain(raw: bytes | None) -> bool:
    return not _attributes(raw) and not nodes.is_array(raw)


def _links_to_parts(store: Store, key: str) -> bool:
    """Say whether this is a link to folders of the run, which the new run must not follow."""
    if not _MAY_LINK_TO_PARTS.fullmatch(key) or key.endswith(nodes.METADATA):
        return False
    try:
        names = store.children(key)
    except OSError:  # it is a file
        return False
    is_upper_group = key.partition("/")[0] in STAGES and key.count("/") < 2
    has_parts = any(re.fullmatch(_PART, name) for name in [key.rpartition("/")[2], *names])
    return nodes.METADATA in names and (is_upper_group or has_parts)
