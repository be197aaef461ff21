"""Finding a checkpoint's run after the experiment's folder has been copied or moved."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lightning_tap.capture.progress import Progress
from lightning_tap.errors import TapError
from lightning_tap.format.attempts import read_root
from lightning_tap.store import open_store, resolve_path, without_credentials


def find_run(progress: Progress, places: Iterable[str], options: Mapping[str, Any]) -> str | None:
    """Return the run to go on in, or None if it is gone.

    A checkpoint names its run by an absolute path, which in a copy of the folder still leads to the
    original. So the run with its id is first looked for near the `places` that the job now uses.
    """
    assert progress.path

    def is_the_run(path: str) -> bool:
        with suppress(TapError, OSError):
            root = read_root(open_store(path, options))
            return root is not None and root.run_id == progress.run_id
        return False

    original = progress.path
    for place in places:
        nearest = next(filter(is_the_run, _candidates(resolve_path(place), progress.path)), None)
        if nearest and without_credentials(nearest) != progress.path:
            return nearest
        original = nearest or original  # a checkpoint lacks the login that a URL may have
    return original if read_root(open_store(original, options)) else None


def _candidates(place: str, path: str) -> Iterator[str]:
    """Join each folder above a place, the nearest first, with each ending of a path."""
    protocol, mark, rest = place.replace("\\", "/").rpartition("://")
    folders, names = rest.split("/"), path.replace("\\", "/").rpartition("://")[2].split("/")
    for depth in reversed(range(1, len(folders))):
        for start in filter(names.__getitem__, range(len(names))):
            yield protocol + mark + "/".join(folders[:depth] + names[start:])
