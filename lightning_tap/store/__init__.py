"""All access to files and object stores. Keys are relative paths with forward slashes."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_tap.store.base import TEMPORARY, Bytes, Store
from lightning_tap.store.failures import without_credentials
from lightning_tap.store.local import LocalStore
from lightning_tap.store.syscalls import PAGE_BYTES, aligned_buffer, round_up_to_page
from lightning_tap.store.url import UrlStore

__all__ = [
    "PAGE_BYTES",
    "TEMPORARY",
    "Bytes",
    "LocalStore",
    "Store",
    "aligned_buffer",
    "open_store",
    "resolve_path",
    "round_up_to_page",
    "without_credentials",
]


def open_store(
    path: str | os.PathLike[str],
    options: Mapping[str, Any] | None = None,
    retry_seconds: float = 30,
) -> Store:
    """Return the store at a local path or an fsspec URL. Only a URL's requests are retried."""
    text = resolve_path(path)
    return UrlStore(text, options or {}, retry_seconds) if "://" in text else LocalStore(text)


def resolve_path(path: str | os.PathLike[str]) -> str:
    """Return a path that names the same place after a `chdir`. A remote URL stays as it is."""
    text = os.fspath(path)
    if text.startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(re.sub("^file://(localhost(?=/))?", "", text))
    return text if "://" in text else str(Path(text).expanduser().absolute())
