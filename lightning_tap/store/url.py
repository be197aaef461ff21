"""A store at an fsspec URL, such as S3."""

import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Any, TypeVar

from lightning_tap.errors import TapError
from lightning_tap.store.base import TEMPORARY, Bytes, Store
from lightning_tap.store.connections import REQUESTS, Connection, connect, has_single_handle
from lightning_tap.store.failures import describe, is_transient, status_of, without_credentials
from lightning_tap.store.lease import Lease

T = TypeVar("T")

_FIRST_CONTACT_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_JITTER = random.SystemRandom()  # training may depend on the state of the random module


class UrlStore(Store):
    """Retries transient errors for `retry_seconds`. It can be pickled, and used after a fork."""

    _lock_suffix = ".lease"

    def __init__(self, url: str, options: Mapping[str, Any], retry_seconds: float) -> None:
        self.path = without_credentials(url).rstrip("/")
        self._url, self._options, self._retry_seconds = url, dict(options), retry_seconds
        self._connection = os.getpid(), connect(url, self._options)
        self.requests = 1 if has_single_handle(url) else REQUESTS
        self._has_answered = self._is_closed = False
        self._lease: Lease | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return UrlStore, (self._url, self._options, self._retry_seconds)

    def get(self, key: str) -> bytes | None:
        return self._read(key)

    def get_range(self, key: str, offset: int, length: int) -> bytes | None:
        return self._read(key, start=offset, end=offset + length)

    def _read(self, key: str, **span: int) -> bytes | None:
        def read(files: Any, path: str) -> bytes | None:
            try:
                return bytes(files.cat_file(path, **span))
            except (FileNotFoundError, NotADirectoryError):
                return None
            except Exception as error:
                if status_of(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return b""  # the file is cut short
                raise

        return self._request(key, read)

    def put(self, key: str, *pieces: Bytes) -> None:
        content = b"".join(pieces)

        def write(files: Any, path: str) -> None:
            if self._connected().has_folders:
                temporary = f"{path}.{os.urandom(4).hex()}{TEMPORARY}"
                files.pipe_file(temporary, content)
                files.mv(temporary, path)
            else:
                files.pipe_file(path, content)

        self._request(key, write, changes=True)

    def create(self, key: str, content: bytes) -> bool:
        """Write a file unless it exists. False if the storage can't do both in one step."""

        def write(files: Any, path: str) -> bool:
            try:
                files.pipe_file(path, content, mode="create")
            except FileExistsError:
                pass
            except Exception as error:
                if is_transient(error):
                    raise
                return bool(files.exists(path))  # some servers word "it exists" their own way
            return True

        return not self._connected().has_folders and self._request(key, write)

    def remove(self, key: str) -> None:
        self._request(key, lambda files, path: files.rm_file(path))

    def make_folder(self, key: str) -> None:
        if self._connected().has_folders:  # s3fs would make a bucket of a misspelt name
            self._request(key, lambda files, path: files.makedirs(path, exist_ok=True))

    def children(self, key: str = "") -> list[str]:
        def names(files: Any, path: str) -> list[str]:
            files.invalidate_cache()
            try:
                found = [child.rstrip("/") for child in files.ls(path, detail=False)]
            except FileNotFoundError:
                return []
            # A file lists itself, and so does the empty object that stands for a folder.
            if found == [path] and files.isfile(path) and files.size(path):
                raise NotADirectoryError(f"{self.path} is a file")
            return sorted({child.rpartition("/")[2] for child in found if child != path})

        return self._request(key, names)

    def files_under(self, key: str) -> list[str]:
        def find(files: Any, path: str) -> list[str]:
            files.invalidate_cache()
            return [key + name[len(path) :] for name in files.find(path) if name != path]

        return self._request(key, find)

    def remove_all(self, keys: Sequence[str]) -> None:
        def remove(key: str) -> None:
            def action(files: Any, path: str) -> None:
                with suppress(FileNotFoundError):  # an earlier try may have succeeded unnoticed
                    files.rm_file(path)

            self._request(key, action, changes=True)

        self.map(remove, keys)
        if self._connected().has_folders:
            folders = {str(parent) for key in keys for parent in PurePosixPath(key).parents[:-1]}
            for folder in sorted(folders, reverse=True):
                if not self.children(folder):
                    self.delete(folder)

    def delete(self, key: str) -> None:
        def delete(files: Any, path: str) -> None:
            with suppress(FileNotFoundError):  # an earlier try may have succeeded unnoticed
                files.rm(path, recursive=True)

        self._request(key, delete, changes=True)

    def for_zarr(self) -> Any:
        from zarr.storage import FsspecStore

        if has_single_handle(self._url):  # zarr's threads must take turns too
            from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

            files, root, _ = self._connected()
            wrapped = AsyncFileSystemWrapper(files, asynchronous=True, skip_instance_cache=True)
            return FsspecStore(wrapped, read_only=True, path=root)
        return FsspecStore.from_url(self._url, self._options, read_only=True)

    def lock(self, key: str, rank: int = 0) -> bool:
        # The lease gets its own store, whose writes don't check the lease and time out sooner.
        own = UrlStore(self._url, self._options, min(self._retry_seconds, _FIRST_CONTACT_SECONDS))
        lease = Lease(own, self._lock_file(key, rank))
        self._lease = lease  # first, so that `unlock` finds it wherever this is interrupted
        if not lease.acquire(lambda: [] if rank else self._lock_files_of_other_ranks(key)):
            self._lease = None
            return False
        return True

    def unlock(self) -> None:
        self._is_closed = True
        if lease := self._lease:
            self._lease = None
            lease.release()

    def _connected(self) -> Connection:
        if self._connection[0] != os.getpid():
            self._connection = os.getpid(), connect(self._url, self._options)
        return self._connection[1]

    def _request(self, key: str, action: Callable[[Any, str], T], changes: bool = False) -> T:
        files, root, _ = self._connected()
        start, pause = time.monotonic(), _FIRST_PAUSE
        while True:
            try:
                if changes and (lease := self._lease):
                    lease.check()
                result = action(files, f"{root}/{key}".rstrip("/"))
            except _Unreachable as error:  # the lease's own request
                transient, problem = True, error.problem
            except (TapError, NotADirectoryError):
                raise
            except Exception as error:
                transient, problem = is_transient(error), describe(error, self._url, self._options)
            else:
                self._has_answered = True
                return result
            # Raised outside `except`: the library's error may quote a secret, and must not chain.
            if not transient:
                raise TapError(
                    f"{self.path}/{key} was refused ({problem}): check the path, the "
                    "credentials and storage_options"
                )
            # If the server has never answered, a wrong address is more likely than an outage.
            retry_seconds = self._retry_seconds
            if not self._has_answered:
                retry_seconds = min(retry_seconds, _FIRST_CONTACT_SECONDS)
            if (waited := time.monotonic() - start) + pause < retry_seconds:
                time.sleep(pause * _JITTER.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
                if not self._is_closed:
                    continue
            raise _Unreachable(
                f"{self.path} has not answered for {waited:.0f} seconds ({problem}): check the "
                "network and the endpoint",
                problem,
            )


class _Unreachable(TapError):
    """Transient errors went on for too long."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem
