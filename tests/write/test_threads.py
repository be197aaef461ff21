"""The background threads: how many there are, waiting for them, and what they log."""

import threading
import time

import pytest
import torch

from lightning_tap import DataSaver
from lightning_tap.write.ranks import HostInfo, cpu_quotas, share_of_cores
from lightning_tap.write.threads import ThreadGroup
from lightning_tap.write.workers import WorkerConfig
from tests.support.gpu import World
from tests.support.storage import before_each_write


def test_a_wait_ends_however_soon_its_time_is_up():
    """The timer for commits is such a wait, and nothing else may come to wake it."""

    def wait_often():
        for number in range(5000):
            threads.wait(lambda: False, until=time.monotonic() + number % 50 * 1e-7)

    threads = ThreadGroup("", stall_seconds=60)
    thread = threading.Thread(target=wait_often, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/job/task", {"job/cpu.max": "400000 100000", "job/task/cpu.max": "max 100000"}, 4),
        ("0::/seen/from/the/host", {"cpu.max": "600000 100000"}, 6),
        (
            "3:memory:/job\n2:cpu,cpuacct:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_a_cgroups_quota_limits_the_cores_and_is_shared(tmp_path, membership, files, cores):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    rank = HostInfo("node", frozenset(range(64)), tuple(cpu_quotas(tmp_path)))
    assert share_of_cores(rank, [rank]) == cores
    assert share_of_cores(rank, [rank, rank, rank._replace(host="other")]) == cores / 2


@pytest.mark.parametrize(("cores", "encoding"), [(1, 1), (2, 1), (16, 15), (32, 31)])
def test_workers_take_all_cores_but_trainings(cores, encoding):
    config = WorkerConfig.choose(None, cores, 1, 1 << 30)
    assert config.cores == encoding < config.threads


def test_the_timer_pauses_for_nine_times_what_a_commit_took(monkeypatch, path):
    markers = []

    def slow_marker(key):
        if "attempt" in key:
            markers.append(time.monotonic())
            time.sleep(0.1)

    with DataSaver(path, commit_seconds=0.001) as saver:
        before_each_write(monkeypatch, slow_marker)
        while len(markers) < 2:
            saver.save({"x": torch.ones(1)})
            time.sleep(0.01)
    assert markers[1] - markers[0] >= 10 * 0.1


def test_the_threads_log_at_debug_level(monkeypatch, path, caplog):
    World(monkeypatch, 0)
    with caplog.at_level("DEBUG", "lightning_tap"), DataSaver(path) as saver:
        saver.save({"x": torch.ones(16)})
    said = {(record.threadName, record.getMessage().split(" in ")[0]) for record in caplog.records}
    assert ("tap-download", "Downloaded 64 bytes") in said
    assert ("tap-commit", "Committed 1 parts up to the steps {'': 0}") in said
