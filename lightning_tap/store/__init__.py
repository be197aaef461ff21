"""All access to files and object stores. Keys are relative paths with forward slashes."""

import os
from collections.abc import Mapping
from typing import Any

from lightning_tap.store.base import TEMPORARY, Bytes, Store
from lightning_tap.store.failures import without_credentials
from lightning_tap.store.local import LocalStore
from lightning_tap.store.url import UrlStore

__all__ = ["TEMPORARY", "Bytes", "Store", "open_store", "without_credentials"]


def open_store(
    path: str | os.PathLike[str], options: Mapping[str, Any] | None = None, patience: float = 30
) -> Store:
    """Return the store at a local path or an fsspec URL, which retries for `patience` seconds."""
    text = os.fspath(path).removeprefix("file://")
    return UrlStore(text, options or {}, patience) if "://" in text else LocalStore(text)
