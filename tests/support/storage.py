"""Faults and delays in the real local store."""

import time

from lightning_tap import store


def before_each_write(monkeypatch, action):
    """Call `action(key)` before a file is written, or written into."""

    def watch(name):
        write = getattr(store.LocalStore, name)

        def watched(self, key, *args, **kwargs):
            action(key)
            write(self, key, *args, **kwargs)

        monkeypatch.setattr(store.LocalStore, name, watched)

    for name in ("put", "write_new", "write_at"):
        watch(name)


def before_each_chunk_read(monkeypatch, action):
    """Call `action(name)` before data is read. A chunk in a shard is named with its offset."""

    def watch(name):
        read = getattr(store.LocalStore, name)

        def watched(self, key, *span):
            if "/data/c." in key:
                action(f"{key}@{span[0]}" if span else key)
            return read(self, key, *span)

        monkeypatch.setattr(store.LocalStore, name, watched)

    for name in ("get", "get_range"):
        watch(name)


def slow_down(monkeypatch, seconds):
    """Make each chunk take so long."""
    before_each_write(monkeypatch, lambda key: time.sleep(seconds * ("/data/c." in key)))


def eventually(condition, seconds=30):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value
