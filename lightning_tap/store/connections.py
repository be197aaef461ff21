"""The fsspec file systems behind URLs: one for each process, URL and set of options."""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from lightning_tap.errors import ConfigError
from lightning_tap.store.failures import describe, without_credentials

REQUESTS = 32

_S3 = ("s3", "s3a")
_OBJECT_STORES = (*_S3, "gs", "gcs", "abfs", "abfss", "az", "oci", "oss", "memory")
# These read and write everything through one file handle or socket.
_SINGLE_HANDLE = ("tar", "zip", "libarchive", "ftp", "sftp", "ssh")
_CALLS = (
    *("cat_file", "pipe_file", "mv", "rm", "rm_file", "makedirs"),
    *("ls", "find", "exists", "isfile", "size", "info"),
)


class Connection(NamedTuple):
    """A file system, and a URL's path in it."""

    files: Any
    root: str
    has_folders: bool
    """False for an object store, which needs no folders and replaces a file atomically."""


# A forked child can't use its parent's connections, since their event loop has no thread in it. It
# must keep them alive, though: closing their sockets would unregister those from the shared poller.
_connections: dict[tuple[int, str], Connection] = {}


def connect(url: str, options: Mapping[str, Any]) -> Connection:
    """Return this process's connection. Nothing is sent yet."""
    from fsspec.utils import tokenize

    key = os.getpid(), tokenize(url, options)
    if key not in _connections:
        _connections.setdefault(key, _open(url, options))
    return _connections[key]


def _open(url: str, options: Mapping[str, Any]) -> Connection:
    import fsspec

    protocol, _, rest = url.rpartition("::")[2].partition("://")
    is_s3 = url.partition("://")[0] in _S3
    shown = f"path={without_credentials(url)!r}"
    if is_s3 and not rest.strip("/"):
        raise ConfigError(f"{shown} names no bucket: write 's3://bucket/run.zarr'")
    if is_s3 and without_credentials(url) != url:
        raise ConfigError(
            f"{shown} came with a login or a query, which S3 doesn't read: set AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, or give key and secret in storage_options"
        )
    settings = {"skip_instance_cache": True, **(_for_s3(options) if is_s3 else options)}
    try:
        files, root = fsspec.url_to_fs(url, **settings)
    except Exception as error:
        problem = describe(error, url, options)
        if isinstance(error, ImportError) and protocol in _S3:
            problem = "S3 needs an extra. In your clone of lightning-tap, run pip install '.[s3]'"
    else:
        if is_s3:
            files.retries = 1
        if has_single_handle(url):
            _serialize(files)
        if files.async_impl:
            files.loop.set_default_executor(_ExitSafeExecutor(thread_name_prefix="asyncio"))
        return Connection(files, root.rstrip("/"), protocol not in _OBJECT_STORES)
    raise ConfigError(f"{shown}: {problem}")  # outside `except`, so that no secret is chained


def has_single_handle(url: str) -> bool:
    """Say whether threads would disturb each other in any of a URL's chained file systems."""
    return any(link.partition("://")[0] in _SINGLE_HANDLE for link in url.split("::"))


def _serialize(files: Any) -> None:
    """Make the threads that call this instance of a file system take turns."""
    lock = threading.RLock()

    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with lock:
                return method(*args, **kwargs)

        return call

    for name in _CALLS:
        setattr(files, name, locked(getattr(files, name)))


def _for_s3(options: Mapping[str, Any]) -> dict[str, Any]:
    # Retries are ours: those of botocore and s3fs multiply, and can't be called off.
    config = {"max_pool_connections": 2 * REQUESTS, "retries": {"total_max_attempts": 1}}
    return {
        "use_listings_cache": False,
        "max_concurrency": 1,  # or each read begins by asking for the size
        **options,
        "config_kwargs": config | dict(options.get("config_kwargs") or {}),
    }


class _ExitSafeExecutor(ThreadPoolExecutor):
    """Lets asyncio look up hosts while Python exits, when a writer that was left open drains."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:  # no executor takes work by then
            future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
