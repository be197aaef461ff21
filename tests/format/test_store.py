"""What differs between file systems and object stores, with each one's quirk played back."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest
import torch
from botocore.exceptions import ClientError
from fsspec.implementations.memory import MemoryFileSystem
from s3fs.errors import translate_boto_error

from lightning_tap import ActivationTap, DataSaver, TapError, open_run
from lightning_tap.store import syscalls
from tests.support import models


def save_and_read(path, **options):
    with DataSaver(path, **options) as saver:
        for value in range(3):
            saver.save({"x": torch.tensor([value])})
            saver.flush()
            assert open_run(path)["x"][:].tolist() == list(range(value + 1))


def test_smb_where_a_locked_file_cannot_be_read_and_a_folder_cannot_be_synced(monkeypatch, path):
    locked, flock, fsync = [], fcntl.flock, os.fsync

    def note(file, operation):
        if operation & fcntl.LOCK_EX:
            locked.append(Path(file.name).name)
        flock(file, operation)

    def refuse_folders(file):
        if stat.S_ISDIR(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(file)

    monkeypatch.setattr(fcntl, "flock", note)
    monkeypatch.setattr(os, "fsync", refuse_folders)
    save_and_read(path)
    assert locked == ["zarr.json.lock"]
    assert not list(path.rglob("*.lock"))


def test_windows_where_a_reader_keeps_a_file_from_being_replaced(monkeypatch, path):
    refused, replace = set(), os.replace

    def busy(source, target):
        if Path(target).exists() and target not in refused:
            refused.add(target)
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(syscalls, "_IS_WINDOWS", True)
    monkeypatch.setattr(os, "replace", busy)
    for name in ("O_DIRECT", "pwrite", "fdatasync", "posix_fadvise"):
        monkeypatch.delattr(os, name)
    save_and_read(path)
    assert len(refused) >= 5


def from_s3(code):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": 400}}
    return translate_boto_error(ClientError(response, "PutObject"))


def from_gcsfs(code):
    return type("HttpError", (Exception,), {"code": code})()


S3_CODES = ["ThrottlingException", "KMS.ThrottlingException", "IncompleteBody", "BadDigest"]


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        *((from_s3(code), True) for code in [*S3_CODES, "XAmzContentSHA256Mismatch"]),
        *((from_gcsfs(code), True) for code in (429, 503)),
        (from_s3("InvalidArgument"), False),
        (from_gcsfs(403), False),
    ],
)
def test_which_errors_of_an_object_store_are_retried(monkeypatch, tmp_path, error, is_retried):
    errors, pipe_file = [error], MemoryFileSystem.pipe_file

    def failing(files, path, *args, **kwargs):
        if "/data/c." in path and errors:
            raise errors.pop()
        pipe_file(files, path, *args, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", failing)
    url = f"memory://{tmp_path.name}/run.zarr"
    if is_retried:
        save_and_read(url)
    else:
        with pytest.raises(TapError, match="was refused"):
            save_and_read(url)
    assert not errors


@pytest.mark.parametrize("host", ["", "localhost"])
def test_a_file_url_is_unquoted(tmp_path, host):
    folder = tmp_path / "my runs é/100%.zarr"
    save_and_read(folder.as_uri().replace("file://", f"file://{host}"))
    assert [*tmp_path.iterdir()] == [folder.parent]
    assert open_run(folder)["x"].steps == [0, 1, 2]


def test_a_relative_path_is_resolved_once(monkeypatch, tmp_path):
    tap, model = ActivationTap("run.zarr", layers="head", stages=["train", "test"]), models.Model()
    trainer = models.trainer(tap, max_steps=2)
    trainer.fit(model, models.loader())
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    trainer.test(model, models.loader(), verbose=False)
    assert not Path("run.zarr").exists()
    assert open_run(tmp_path / "run.zarr").streams == ["test/output/head", "train/output/head"]
