"""A disk that loses power. It watches the real system calls, and knows what was never synced.

It promises no more than POSIX does. A file's bytes are safe once the file is synced, and a name
once its folder is. Of everything else, any sector and any change to a folder may or may not have
reached the disk, whatever their order was. A rename is atomic.
"""

import os
import threading
from pathlib import Path

SECTOR = 512


class File:
    def __init__(self):
        self.safe, self.pending = b"", []  # (offset, bytes), or None for a truncation

    def content(self, keeps):
        content = bytearray(self.safe)
        for change in self.pending:
            if change is None:
                if keeps():
                    content.clear()
                continue
            offset, data = change
            # Short writes tear at each sector, and long ones at some.
            step = SECTOR * max(1, len(data) // SECTOR // 8)
            edges = [offset, *range(offset - offset % step + step, offset + len(data), step)]
            for start, stop in zip(edges, [*edges[1:], offset + len(data)], strict=True):
                if keeps():
                    content += bytes(max(0, stop - len(content)))
                    content[start:stop] = data[start - offset : stop - offset]
        return bytes(content)


class Folder:
    def __init__(self):
        self.safe, self.pending = {}, []  # each change maps names to a node, or to None

    def content(self, keeps):
        entries = dict(self.safe)
        for change in self.pending:
            if keeps():
                entries |= change
        return {name: node for name, node in entries.items() if node}


class Disk:
    """Follows all that happens under an empty folder. `after_each` is called after each change."""

    def __init__(self, monkeypatch, top, after_each):
        self.top, self.root, self.after_each = Path(top), Folder(), after_each
        self.descriptors, self.lock = {}, threading.RLock()
        for name in ("open", "mkdir", "replace", "unlink", "rmdir"):
            monkeypatch.setattr(os, name, self._watched(name, self._is_inside))
        for name in ("pwrite", "fsync", "fdatasync", "close"):
            monkeypatch.setattr(os, name, self._watched(name, self.descriptors.__contains__))

    def image(self, keeps_name, keeps_sector):
        """Return what a loss of power leaves now: each file's bytes, or None for a folder."""

        def walk(folder, prefix):
            for name, node in sorted(folder.content(keeps_name).items()):
                if isinstance(node, File):
                    yield prefix + name, node.content(keeps_sector)
                else:
                    yield prefix + name, None
                    yield from walk(node, f"{prefix}{name}/")

        return tuple(walk(self.root, ""))

    def _is_inside(self, path):
        return Path(path).is_relative_to(self.top)

    def _watched(self, name, applies):
        real, note = getattr(os, name), getattr(self, f"_{name}")

        def watched(first, *args, **kwargs):
            with self.lock:  # also for other descriptors, whose numbers are reused
                result = real(first, *args, **kwargs)
                if applies(first) and note(result, first, *args) is not False:
                    self.after_each(self)
                return result

        return watched

    def _find(self, path):
        node = self.root
        for name in Path(path).relative_to(self.top).parts:
            node = node.content(lambda: True).get(name)
        return node

    def _change(self, path, node, **more):
        self._find(Path(path).parent).pending.append({Path(path).name: node, **more})

    def _open(self, descriptor, path, flags, *_):
        node = self._find(path)
        if is_new := node is None:
            self._change(path, node := File())
        elif flags & os.O_TRUNC:
            node.pending.append(None)
        self.descriptors[descriptor] = node
        return is_new or bool(flags & os.O_TRUNC)

    def _close(self, _, descriptor):
        del self.descriptors[descriptor]
        return False

    def _pwrite(self, count, descriptor, data, offset):
        self.descriptors[descriptor].pending.append((offset, bytes(data[:count])))

    def _fsync(self, _, descriptor):
        node = self.descriptors[descriptor]
        node.safe, node.pending = node.content(lambda: True), []

    def _mkdir(self, _, path, *mode):
        self._change(path, Folder())

    def _replace(self, _, source, target):
        assert Path(source).parent == Path(target).parent
        self._change(target, self._find(source), **{Path(source).name: None})

    def _unlink(self, _, path):
        self._change(path, None)

    _fdatasync, _rmdir = _fsync, _unlink


def restore(image, folder):
    """Write an image out, as the machine finds it when it starts again."""
    folder.mkdir()
    for name, content in image:
        if content is None:
            (folder / name).mkdir()
        else:
            (folder / name).write_bytes(content)
