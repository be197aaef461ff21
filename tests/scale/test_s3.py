"""Writing to and reading from a real S3 server, through a network that is slow or fails."""

import itertools
import logging
import pickle
import threading
import time
import traceback
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
import zarr
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_tap import (
    ActivationTap,
    ConfigError,
    DamageError,
    DataSaver,
    Recorder,
    TapError,
    cli,
    open_run,
)
from lightning_tap.read import verify
from lightning_tap.run import reader_of
from lightning_tap.store import lease, open_store
from tests.support import models, s3
from tests.support.checks import run_python
from tests.support.storage import eventually

pytestmark = pytest.mark.slow


def noise(step, rows=256):
    return torch.randn(rows, 1024, generator=torch.Generator().manual_seed(step))


def save(url, options, value, **settings):
    with DataSaver(url, storage_options=options, **settings) as saver:
        saver.save({"x": torch.tensor([value])})


def assert_holds_noise(run, name="x", rows=256):
    steps = run[name].steps
    assert steps == list(range(len(steps))) != []
    assert np.array_equal(run[name][:], torch.cat([noise(step, rows) for step in steps]))


def test_a_fit_resumes_on_s3_and_no_credential_is_kept_or_shown(url, server, capfd, caplog):
    caplog.set_level(logging.INFO)
    options, seen = s3.options(server), []
    for epochs, checkpoint in ((1, None), (2, "last.ckpt")):
        tap = ActivationTap(
            url, layers="head", record=["state_dict", "loss"], storage_options=options
        )
        model, saving = models.Model(), ModelCheckpoint(".", save_last=True)
        trainer = models.trainer(tap, saving, max_epochs=epochs)
        trainer.fit(model, models.loader(8), ckpt_path=checkpoint)
        seen += model.seen["train/state_dict"]

    run = open_run(url, storage_options=options)
    assert run["train/loss/loss"].steps == [0, 1, 2, 3]
    for step in (1, 2):
        head = {key: value for key, value in seen[step].items() if "head" in key}
        models.assert_same_tree(run.state_dict(step), head)
    part = zarr.open(f"{url}/train/state_dict/head.bias/rank0", mode="r", storage_options=options)
    assert np.array_equal(part["data"][:], [state["head.bias"] for state in seen[:2]])

    files = s3.client(server)
    kept = [*files.cat(files.find(url)).values(), Path("last.ckpt").read_bytes()]
    shown = str([capfd.readouterr(), caplog.text, run, run.attempts, vars(tap)])
    assert url in shown
    for secret in (s3.KEY, s3.SECRET):
        assert secret not in shown
        assert not any(secret.encode() in content for content in kept)


def test_ranks_write_one_run_that_the_command_line_and_dask_read(url, server, monkeypatch, capsys):
    code = """
        import sys, torch
        from lightning_tap import DataSaver
        from tests.support import ranks

        def work(rank):
            with DataSaver(sys.argv[1]) as saver:
                for step in range(3):
                    saver.save({"x": torch.tensor([[step, rank]])})

        ranks.fork_ranks(work, 2)
    """
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options(server)["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.SECRET)
    run_python(code, url)
    assert cli.main(["verify", url]) == 0
    assert "no damage found" in capsys.readouterr().out
    array = pickle.loads(cloudpickle.dumps(open_run(url)["x"].to_dask(32)))  # as a worker gets it
    assert array.compute().tolist() == [[step, rank] for step in range(3) for rank in range(2)]


def test_requests_overlap_in_writing_and_in_reading(url, proxy):
    proxy.latency = 0.05
    with DataSaver(url, storage_options=proxy.options, workers=1) as saver:
        for step in range(40):
            saver.save({"x": noise(step)})
        saver.flush()
        assert proxy.most_in_flight >= 8
        # The first files of many streams must not wait for each other either.
        groups = threading.Semaphore(0)
        proxy.fault = lambda _, path: groups.release() or "hang" if "/rank0/zarr" in path else None
        saver.save({f"small{number}": torch.ones(1) for number in range(8)})
        with ThreadPoolExecutor() as pool:
            pool.submit(saver.flush)
            overlapping = sum(groups.acquire(timeout=2) for _ in range(8))
            proxy.fault = lambda *_: None
            proxy.released.set()
        assert overlapping == 8
    proxy.most_in_flight = 0
    assert_holds_noise(open_run(url, storage_options=proxy.options))
    assert proxy.most_in_flight >= 8


def test_passing_errors_are_retried_with_no_trace(url, proxy):
    faults = itertools.cycle([None, 503, None, "reset", None, 500, "lose", None, None, 429, None])
    proxy.fault = lambda *_: next(faults)
    with DataSaver(url, storage_options=proxy.options) as saver:
        for step in range(6):
            saver.save({"x": noise(step, 100)})
            if step % 3 == 0:
                saver.flush()
    run = open_run(url, storage_options=proxy.options)
    assert len(run["x"].steps) == 6
    assert_holds_noise(run, rows=100)
    assert not list(verify.problems(reader_of(run), lambda count: None))


@pytest.mark.parametrize("outage", ["reset", "hang"])
def test_an_outage_blocks_within_the_cap_and_then_fails_clearly(url, proxy, outage):
    cap, data, taken = 32 << 20, noise(1), 0
    saver = DataSaver(url, storage_options=proxy.options, host_memory=cap, stall_seconds=2)
    saver.save({"x": noise(0)})
    saver.flush()
    proxy.fault = lambda *_: outage
    tracemalloc.start()  # it sees the uploads and the proxy's copies, but not the mapped chunks
    try:
        with pytest.raises(TapError, match=f"Can't write {url}.* \\d seconds.*committed can be"):
            while True:
                saver.save({"x": data})
                taken += data.nbytes
        uploads = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        proxy.released.set()
    assert cap / 2 < taken <= cap
    assert saver.stats.peak_host_bytes + uploads <= cap
    assert saver.stats.wait_seconds > 0.5
    run = open_run(url, storage_options=s3.options(proxy.target))
    assert run["x"].steps == [0]
    assert_holds_noise(run)


def test_an_outage_that_ends_in_time_costs_nothing(url, proxy, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)  # so that the lease runs out meanwhile
    with DataSaver(url, storage_options=proxy.options, host_memory="16MiB") as saver:
        end = time.monotonic() + 1.5
        proxy.fault = lambda *_: "reset" if time.monotonic() < end else None
        for step in range(16):
            saver.save({"x": noise(step)})
        assert saver.stats.wait_seconds > 0.5
    run = open_run(url, storage_options=proxy.options)
    assert len(run["x"].steps) == 16
    assert_holds_noise(run)


def test_listings_pass_1000_keys_and_overwrite_deletes_only_the_run(url, server):
    options, files = s3.options(server), s3.client(server)
    save(url, options, 1)
    files.pipe({f"{url}/x/rank0/data/c.{number}": b"old" for number in range(1, 1100)})
    files.pipe({f"{url}/x-notes/todo": b"mine", f"{url}2/zarr.json": b"mine"})
    assert len(open_store(url, options).children("x/rank0/data")) == 1101
    save(url, options, 2, mode="overwrite")
    assert len(files.ls(f"{url}/x/rank0/data")) == 2
    assert files.cat(f"{url}/x-notes/todo") == files.cat(f"{url}2/zarr.json") == b"mine"
    assert open_run(url, storage_options=options)["x"][:].tolist() == [2]
    files.rm_file(f"{url}/x/rank0/data/c.0")
    with pytest.raises(DamageError, match="x is damaged at step 0.*c.0 is missing"):
        open_run(url, storage_options=options)["x"][:]


def test_a_second_job_is_refused_while_the_first_lives(url, server, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    options = s3.options(server)

    def start(_):
        try:
            return DataSaver(url, storage_options=options, mode="overwrite")
        except ConfigError as error:
            assert "being written by another job" in str(error)

    with ThreadPoolExecutor(4) as pool:
        (saver,) = filter(None, pool.map(start, range(4)))
    with saver:
        assert not start(None)
        saver.save({"x": torch.tensor([1])})
    save(url, options, 2, mode="append")
    assert open_run(url, storage_options=options)["x"][:].tolist() == [1, 2]
    assert not s3.client(server).glob(f"{url}/_tap/*.lease")


def test_a_job_that_fell_silent_is_replaced_and_writes_no_more(url, proxy, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)
    direct = s3.options(proxy.target)
    silent = DataSaver(url, storage_options=proxy.options)
    proxy.fault = lambda *_: "reset"
    silent.save({"x": torch.tensor([1])})
    with DataSaver(url, storage_options=direct, mode="overwrite") as saver:
        saver.save({"x": torch.tensor([2])})
        saver.flush()
        proxy.fault = lambda *_: None
        with pytest.raises(TapError, match="another job has taken the run over"):
            silent.close()
    assert open_run(url, storage_options=direct)["x"][:].tolist() == [2]


def test_mistakes_are_named_at_once_and_without_secrets(url, proxy):
    def message(url, options, opener=DataSaver):
        with pytest.raises(TapError) as caught:
            opener(url, storage_options=options)
        assert pickle.loads(pickle.dumps(caught.value)).args  # ranks send them to each other
        text = "".join(traceback.format_exception(caught.value))
        assert not any(secret in text for secret in (s3.KEY, s3.SECRET, "wrong-secret"))
        return str(caught.value)

    wrong, files = {**proxy.options, "secret": "wrong-secret"}, s3.client(proxy.target)
    for opener in (DataSaver, open_run):
        assert "check the path, the credentials" in message(url, wrong, opener)
    assert len(proxy.requests) <= 4
    assert "check the path" in message("s3://misspelt/run.zarr", proxy.options)
    assert ("PUT", "/misspelt") not in proxy.requests  # that would make a bucket of it
    assert "names no bucket" in message("s3://", proxy.options)
    assert "storage_options" in message(f"s3://{s3.KEY}:{s3.SECRET}@runs/x", proxy.options)
    assert "unexpected keyword" in message(url, {**proxy.options, "secert": "wrong-secret"})
    assert "There is no run at" in message(url, proxy.options, open_run)
    assert "is a file" in message("s3://runs/ready", proxy.options)
    files.pipe_file(f"{url}/thesis.tex", b"mine")
    assert "is not a lightning-tap run, and is not empty" in message(url, proxy.options)
    proxy.fault = lambda *_: "reset"
    assert "check the network and the endpoint" in message(url, proxy.options)


def test_forks_read_and_write_and_an_open_saver_drains_at_exit(url, server):
    code = """
        import multiprocessing, sys, torch
        from lightning_tap import DataSaver, open_run
        from tests.support import s3

        url, options = sys.argv[1], s3.options(sys.argv[2], "localhost")
        # Every request looks the host up, as one does now and then.
        fresh = {"use_dns_cache": False, "force_close": True, "keepalive_timeout": None}
        options["config_kwargs"] = {"connector_args": fresh}
        saver = DataSaver(url, storage_options=options)
        saver.save({"x": torch.tensor([1])})
        saver.flush()
        run = open_run(url, storage_options=options)

        def child():
            with DataSaver(url + "2", storage_options=options) as own:
                own.save({"x": run["x"].tensor(0) + 10})

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        saver.save({"x": torch.tensor([2])})
    """
    run_python(code, url, server)
    options = s3.options(server)
    assert open_run(url, storage_options=options)["x"][:].tolist() == [1, 2]
    assert open_run(url + "2", storage_options=options)["x"][:].tolist() == [11]
    eventually(lambda: not s3.client(server).glob(f"{url}/_tap/*.lease"), 1)


def test_a_commit_of_statistics_takes_few_requests(url, proxy, path):
    options = {"storage_options": proxy.options}
    rule = {"record": "custom", "reduce": "stats", "commit_seconds": 1000}
    with Recorder(torch.nn.Identity(), url, **rule, **options) as recorder:
        for step in range(3):
            with recorder.step():
                for name in range(32):
                    recorder.save(f"n{name}", torch.tensor([step + name / 64]))
            proxy.requests.clear()
            recorder.flush()
            methods = Counter(method for method, key in proxy.requests if ".lease" not in key)
            live = open_run(url, **options)
    assert methods == {"PUT": 9, "GET": 2}
    assert not list(verify.problems(reader_of(live), lambda count: None))
    expected = [step + name / 64 for name in range(32) for step in range(3)]
    assert (
        live.to_pandas()["mean"].tolist() == live.copy(path).to_pandas()["max"].tolist() == expected
    )
