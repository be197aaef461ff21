"""Writing, syncing and renaming local files, with what differs between systems.

These use as few system calls as they can: after each, training has to hand over the GIL.
"""

import errno
import mmap
import os
import sys
import time
from contextlib import suppress

from lightning_tap.store.base import Bytes

PAGE_BYTES = 4096
"""What the address, the offset and the length of a direct write must be multiples of."""

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_REPLACE_SECONDS = 10.0
_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK, which the mmap module lacks
_IS_WINDOWS = sys.platform == "win32"


def round_up_to_page(size: int) -> int:
    """Return the next multiple of `PAGE_BYTES`."""
    return -(-size // PAGE_BYTES) * PAGE_BYTES


def aligned_buffer(size: int) -> mmap.mmap:
    """Return memory that starts at a page, and that goes back to the system when it is freed.

    A forked child gets no copy of it. So a DataLoader's workers keep none of it alive, and a fork
    can't corrupt a direct write that is under way.
    """
    if sys.platform == "linux":
        memory = mmap.mmap(-1, round_up_to_page(size), flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # some kernels and sandboxes lack either of these
            memory.madvise(_WIPE_ON_FORK)
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            return memory
    return mmap.mmap(-1, round_up_to_page(size))


def write(
    path: str,
    offset: int,
    content: Bytes,
    flags: int = 0,
    *,
    sync: bool = False,
    evict: bool = False,
) -> None:
    """Write into a file, which is made if it is missing."""
    file = os.open(path, _WRITE | os.O_CREAT | flags, 0o666)
    try:
        rest = memoryview(content)
        while rest:
            written = _write_at(file, rest, offset)
            rest, offset = rest[written:], offset + written
        if sync:
            _sync(file)
        if evict:
            _evict(file)
    finally:
        os.close(file)


def try_direct_write(path: str, offset: int, content: Bytes, flags: int = 0) -> bool:
    """Write past the page cache. Return False if this system or file system can't do that."""
    if not hasattr(os, "O_DIRECT"):
        return False
    try:
        write(path, offset, content, flags | os.O_DIRECT)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        return False
    return True


def sync_file(path: str) -> None:
    """Make a file's content durable, and drop it from the page cache."""
    file = os.open(path, _WRITE)
    try:
        _sync(file)
        _evict(file)
    finally:
        os.close(file)


def sync_folder(path: str) -> None:
    """Make a folder's entries durable, where the system has a way to."""
    if _IS_WINDOWS:
        return
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):  # SMB, some FUSE
            raise
    finally:
        os.close(folder)


def replace(source: str, target: str) -> None:
    """Rename a file over another. Windows refuses for as long as a reader has the other open."""
    deadline = time.monotonic() + _REPLACE_SECONDS
    while True:
        try:
            return os.replace(source, target)  # noqa: PTH105
        except PermissionError:
            if not _IS_WINDOWS or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _write_at(file: int, content: memoryview, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(file, content, offset)
    os.lseek(file, offset, os.SEEK_SET)
    return os.write(file, content)


def _sync(file: int) -> None:
    getattr(os, "fdatasync", os.fsync)(file)


def _evict(file: int) -> None:
    """Drop a file's clean pages, and start to write back the others without waiting for them."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
