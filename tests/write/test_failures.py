"""Storage that fails or hangs: an error reaches training, and what was committed stays."""

import errno
import gc
import resource
import shutil
import signal
import threading
import time
import warnings
import weakref
from contextlib import contextmanager

import pytest
import torch

from lightning_tap import ActivationTap, DataSaver, TapError, TapWarning, open_run
from lightning_tap.cli import main
from lightning_tap.write import budget, threads
from tests.support import models
from tests.support.checks import assert_same_tree
from tests.support.storage import before_each_write


def step_of(number):
    return {"x": torch.full((64, 1024), float(number)) + torch.rand(1024).mul(0.5), "n": number}


def assert_shows(path, steps):
    run = open_run(path)
    assert run["x"].steps == run["n"].steps == list(steps)
    assert run["x"][::64, 0].astype(int).tolist() == list(steps)
    assert main(["verify", str(path)]) == 0


def fail_from_now(monkeypatch, code, where=""):
    def fail(key):
        if where in key:
            raise OSError(code, errno.errorcode[code])

    before_each_write(monkeypatch, fail)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
@pytest.mark.parametrize("where", ["/data/c.", "/data/zarr.json", "/index/c.", "_tap/"])
def test_a_failed_write_raises_with_path_and_cause(monkeypatch, path, code, where):
    saver = DataSaver(path, host_memory="2MiB")
    saver.save(step_of(0))
    saver.flush()
    fail_from_now(monkeypatch, code, where)
    with pytest.raises(TapError, match=f"{path}.*{errno.errorcode[code]}.*on_error") as caught:
        for number in range(1, 30):
            saver.save(step_of(number))
        saver.flush()
    assert caught.value.__cause__.errno == code
    with pytest.raises(TapError, match=errno.errorcode[code]):
        saver.save(step_of(30))
    saver.close()
    assert_shows(path, [0])


def test_a_failure_after_the_last_save_is_raised_by_close(monkeypatch, path):
    with pytest.raises(TapError, match="ENOSPC"), DataSaver(path) as saver:
        saver.save(step_of(0))
        fail_from_now(monkeypatch, errno.ENOSPC)


def test_a_failed_write_never_hides_the_users_own_exception(monkeypatch, path):
    warning = pytest.warns(TapWarning, match="ENOSPC")
    with warning, pytest.raises(ZeroDivisionError), DataSaver(path) as saver:
        saver.save(step_of(0))
        fail_from_now(monkeypatch, errno.ENOSPC)
        raise ZeroDivisionError


@contextmanager
def files_of_at_most(size):
    """The kernel itself cuts longer writes short, as a full disk does."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_write_cut_short_leaves_the_committed_chunk_and_no_litter(path):
    saver = DataSaver(path, compression="none")
    saver.save(step_of(0))
    saver.flush()
    with files_of_at_most(5000), pytest.raises(TapError, match="File too large"):
        saver.save(step_of(1))
        saver.flush()
    assert not list(path.rglob("*.partial"))
    assert_shows(path, [0])
    with DataSaver(path, mode="append") as saver:
        saver.save(step_of(1))
    assert_shows(path, [0, 1])


@pytest.mark.parametrize("flushed", [False, True])
def test_a_vanished_folder_is_an_error_and_does_not_grow_back(path, flushed):
    saver = DataSaver(path)
    saver.save(step_of(0))
    if flushed:
        saver.flush()
    shutil.rmtree(path)
    saver.save(step_of(1))
    with pytest.raises(TapError, match=f"{path}.*moved, deleted or replaced"):
        saver.close()
    assert not path.exists()


def test_a_writer_never_writes_into_a_run_that_took_its_place(path):
    first = DataSaver(path, host_memory="2MiB")
    first.save(step_of(50))
    first.flush()
    path.rename(path.with_name("moved.zarr"))
    with DataSaver(path, host_memory="2MiB") as second:
        for number in range(3):
            second.save(step_of(number))
    with pytest.raises(TapError, match="moved, deleted or replaced"):
        first.save(step_of(51))
        first.close()
    assert_shows(path, range(3))


class Saboteur(models.Model):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.tap.flush()
            self.sabotage()
        elif batch_idx == 3:
            self.tap.flush()


def sabotaged_fit(monkeypatch, path, **options):
    model = Saboteur()
    model.tap = ActivationTap(path, rules=models.EVERYTHING, **options)
    model.sabotage = lambda: fail_from_now(monkeypatch, errno.ENOSPC)
    models.trainer(model.tap).fit(model, models.loader())
    return model


def test_a_failed_write_stops_a_fit(monkeypatch, path):
    with pytest.raises(TapError, match="ENOSPC"):
        sabotaged_fit(monkeypatch, path)
    assert open_run(path)["train/output/head"].steps == [0, 1]


def test_with_on_error_warn_there_is_one_warning_and_training_goes_on(monkeypatch, path):
    plain = models.Model()
    models.trainer().fit(plain, models.loader())
    with pytest.warns(TapWarning, match="ENOSPC") as caught:
        model = sabotaged_fit(monkeypatch, path, on_error="warn")
    assert len([w for w in caught if w.category is TapWarning]) == 1
    assert_same_tree(model.state_dict(), plain.state_dict())
    assert open_run(path)["train/output/head"].steps == [0, 1]


@contextmanager
def hanging_storage(monkeypatch):
    release = threading.Event()
    before_each_write(monkeypatch, lambda key: release.wait())
    try:
        yield
    finally:
        release.set()


@pytest.mark.parametrize("waits_in", ["save", "flush", "close"])
def test_no_wait_for_hung_storage_is_endless(monkeypatch, path, waits_in):
    saver = DataSaver(path, host_memory="2MiB", stall_seconds=0.2)
    saver.save(step_of(0))
    saver.flush()
    with hanging_storage(monkeypatch), pytest.raises(TapError, match="nothing was written for 0.2"):
        for number in range(1, 100 if waits_in == "save" else 2):
            saver.save(step_of(number))
        getattr(saver, waits_in)()
    assert saver.stats.peak_host_bytes <= 2 << 20
    assert_shows(path, [0])


def test_one_write_that_hangs_while_others_finish_is_an_error(monkeypatch, path):
    release, has_hung = threading.Event(), []

    def hang_once(key):
        if "/data/c." in key and not has_hung:
            has_hung.append(key)
            release.wait()

    saver = DataSaver(path, host_memory="4MiB", workers=2, stall_seconds=1, commit_seconds=1000)
    saver.save(step_of(0))
    saver.flush()
    before_each_write(monkeypatch, hang_once)
    try:
        with pytest.raises(TapError, match="a request hangs"):
            for number in range(1, 1000):
                saver.save(step_of(number))
                time.sleep(0.02)
    finally:
        release.set()
    assert saver.stats.bytes_recorded > 2 * saver.stats.peak_host_bytes  # the others went on
    assert_shows(path, [0])


def test_after_an_exception_the_wait_is_short_whatever_stall_seconds_is(monkeypatch, path):
    monkeypatch.setattr(threads, "_SHORT_TIMEOUT_SECONDS", 0.2)
    saver = DataSaver(path, stall_seconds=10_000)
    with hanging_storage(monkeypatch), pytest.warns(TapWarning, match="nothing was written"):
        with pytest.raises(KeyboardInterrupt), saver:
            saver.save(step_of(0))
            raise KeyboardInterrupt


@pytest.mark.parametrize("fails", [False, True])
def test_closing_frees_the_buffers_at_once(monkeypatch, path, fails):
    buffers, make = [], budget.Buffer.__init__

    def noted(self, memory, *given):
        buffers.append(weakref.ref(memory))
        make(self, memory, *given)

    monkeypatch.setattr(budget.Buffer, "__init__", noted)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), DataSaver(path, on_error="warn") as saver:
            if fails:
                fail_from_now(monkeypatch, errno.ENOSPC)
            for number in range(20):
                saver.save({**step_of(number), "ragged": torch.ones(2, number + 1, 3)})
        assert buffers and not [buffer for buffer in buffers if buffer() is not None]
    finally:
        gc.enable()


def test_a_disk_that_will_not_hold_the_run_gets_one_early_warning(monkeypatch, tmp_path):
    class Flushing(models.Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.callbacks[0].flush()
            self.trainer.should_stop = self.global_step == 5

    def fit(name, **schedule):
        tap = ActivationTap(tmp_path / name, layers="self", record="state_dict", **schedule)
        models.trainer(tap, max_steps=100_000).fit(Flushing(), models.loader())

    usage = shutil.disk_usage(tmp_path)._replace(free=10_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    # 3 kB a record: 100 of them fit, and 100,000 don't.
    fit("fits", every=1000)
    with pytest.warns(TapWarning, match=r"will fill up.*\d{3}\.\d MB more, and 10.0 MB are free"):
        fit("overflows")
