"""Writing a table as a memory-mapped TensorDict.

The files grow in a hidden folder inside the target and are then moved up, `meta.json` last: until
that is there, `TensorDict.load_memmap` finds nothing to open.
"""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import torch
from rich.filesize import decimal
from tensordict import TensorDict

from lightning_tap.errors import ConfigError, TapError
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.read.threads import THREADS, prefetch_map
from lightning_tap.replay.paired_rows import Table
from lightning_tap.store import TEMPORARY, open_store

_META, _LOCK, _FILES = "meta.json", "lock", "*.memmap"
_CACHE_BYTES = 64 << 20


def export(table: Table, path: str | os.PathLike[str], progress: bool) -> TensorDict:
    """Write the table to a new or empty folder, and open it."""
    if "://" in os.fspath(path):
        raise ConfigError("only local files can be memory-mapped: export to a folder, not a URL")
    if not len(table):
        raise TapError("there are no rows to export: check that where= is 1 for the rows to keep")
    folder = Path(path).expanduser().absolute()
    size = len(table) * sum(d.itemsize * math.prod(shape) for d, shape in table.row_specs.values())
    with _work_folder(folder) as hidden:
        if size > (free := shutil.disk_usage(folder).free):
            raise TapError(
                f"the export takes {decimal(size)}, but {folder} has {decimal(free)} free: make "
                "room, or select() fewer steps"
            )
        files = _lay_out(table, hidden)
        meta = (hidden / _META).rename(hidden / f"{_META}{TEMPORARY}")
        _fill(table, files, size, progress)
        for file in hidden.glob(_FILES):
            file.rename(folder / file.name)
        meta.rename(folder / _META)
    return TensorDict.load_memmap(folder)


@contextmanager
def _work_folder(folder: Path) -> Iterator[Path]:
    """Lock and yield the hidden folder. What a failed or killed export wrote is removed."""
    hidden, is_new = folder / TEMPORARY, not folder.exists()
    was_killed = hidden.is_dir() and not (folder / _META).exists()
    if not (is_new or was_killed) and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(f"{folder} is not an empty folder: delete it, or export to another")
    hidden.mkdir(parents=True, exist_ok=True)
    store = open_store(hidden)
    if not store.lock(_LOCK):
        raise TapError(f"another process is exporting to {folder}: export from one rank alone")

    def clear() -> None:
        if not (folder / _META).exists():
            for file in [*folder.glob(_FILES), *hidden.glob(_FILES)]:
                file.unlink()

    try:
        if (folder / _META).exists():
            raise TapError(f"another process has exported to {folder}: export from one rank alone")
        clear()
        yield hidden
    finally:
        clear()
        shutil.rmtree(hidden, ignore_errors=True)
        store.unlock()
        if is_new:
            with suppress(OSError):  # it is not empty if the export has succeeded
                folder.rmdir()


def _lay_out(table: Table, folder: Path) -> dict[str, Path]:
    """Have tensordict write its metadata and make the files, and return those that take bytes."""
    templates = {
        name: torch.empty((), dtype=getattr(torch, dtype.name)).expand(len(table), *shape)
        for name, (dtype, shape) in table.row_specs.items()
    }
    for name in templates:
        if name in ("shape", "device") or name.startswith("_"):
            raise ConfigError(f"tensordict keeps the name {name!r} for itself: rename the column")
    if len({name.lower() for name in templates}) < len(templates):
        raise ConfigError("file systems may ignore letter case, so give the columns other names")
    made = TensorDict(templates, [len(table)]).memmap_like(str(folder))
    return {name: Path(made[name].filename) for name in templates if templates[name].numel()}


def _fill(table: Table, paths: dict[str, Path], size: int, progress: bool) -> None:
    # Plain writes: pages written through a map count as the process's memory, and a full disk
    # would kill it with a signal.
    numbers = table.counts.nonzero()[0].tolist()
    with ExitStack() as stack:
        files = {name: stack.enter_context(path.open("r+b")) for name, path in paths.items()}
        advance = stack.enter_context(progress_bar("Exporting", size, progress))
        blocks = prefetch_map(table.reader(_CACHE_BYTES), numbers, THREADS, THREADS)
        for block in stack.enter_context(closing(blocks)):
            advance(sum(file.write(block[name].data) for name, file in files.items()))
        for file in files.values():  # or after a power cut, holes would read as zeros
            file.flush()
            os.fsync(file.fileno())
