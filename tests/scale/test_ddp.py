"""Data-parallel ranks under each launcher: whole runs, crashes, resumes and separate disks."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from lightning_tap import NotRecordedError, cli, open_run
from lightning_tap.write.ranks import HostInfo, share_of_cores
from lightning_tap.write.workers import WorkerConfig
from tests.support.checks import PYTHONPATH, assert_same, assert_same_tree, run_python
from tests.support.ranks import HOST, free_ports

FIT = """
    import os, signal, sys, time, torch
    from lightning_tap import ActivationTap, open_run
    from tests.support import models, ranks

    class Model(models.Model):
        def train_dataloader(self):  # the last batches have 2 and 3 samples
            return models.loader(14 + self.global_rank, seed=self.global_rank)

        def on_before_backward(self, loss):
            torch.save(dict(self.seen), f"seen{self.global_rank}.pt")
            if self.global_step != 2 or sys.argv[2] == "none":
                return
            if self.global_rank == 1 and sys.argv[2] == "kill":
                time.sleep(4)
                os.kill(os.getpid(), signal.SIGKILL)
            if self.global_rank == 1:
                raise ValueError("bad batch")
            if sys.argv[2] == "kill":
                time.sleep(100)  # unlike gloo, NCCL doesn't notice that a rank has died

    if __name__ == "__main__":
        rules = [{"layers": "head"}, {"layers": "self", "record": "state_dict"}]
        tap = ActivationTap("run.zarr", rules=rules, commit_seconds=1000)
        nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
        options = {"devices": 2 // nodes, "num_nodes": nodes, "use_distributed_sampler": False}
        models.trainer(tap, strategy=sys.argv[1], **options).fit(Model())
        assert open_run("run.zarr").attempts[0]["states"] == ["closed", "closed"]
"""


def assert_holds(run, steps):
    seen = [torch.load(f"seen{rank}.pt") for rank in range(2)]
    assert run["train/output/head"].steps == list(range(steps))
    for step in range(steps):
        joined = torch.cat([rank["train/output/head"][step] for rank in seen])
        assert_same(run["train/output/head"].tensor(step), joined)
        assert_same_tree(run.state_dict(step), seen[0]["train/state_dict"][step])
    assert set(run["train/state_dict/head.bias"].index["rank"]) == {0}
    assert cli.main(["verify", run.path]) == 0


@pytest.mark.slow
def test_two_launchers_as_two_nodes_write_one_run_with_uneven_last_batches():
    Path("fit.py").write_text(textwrap.dedent(FIT))
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += [f"--master-addr={HOST}", f"--master-port={free_ports(1)[0]}"]
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1"}
    launchers = [
        subprocess.Popen([*command, f"--node-rank={n}", "fit.py", "ddp", "none"], env=environment)
        for n in range(2)
    ]
    try:
        assert [launcher.wait(200) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    run = open_run("run.zarr")
    assert_holds(run, 4)
    assert run["train/output/head"].select(step=3).index["dim0"].tolist() == [2, 3]
    assert run.incomplete_steps == run.partial_steps == {}


@pytest.mark.slow
def test_when_a_rank_raises_all_commit_the_failing_step():
    run_python(FIT, "ddp_fork", "raise", status=1)
    run = open_run("run.zarr")
    assert run.attempts[0]["states"] == ["failed", "failed"]
    assert run.partial_steps == {"train": [2]}
    assert_holds(run, 3)


@pytest.mark.slow
def test_ranks_that_hang_on_a_dead_one_have_committed_before_they_are_killed():
    run_python(FIT, "ddp", "kill", status=-9)
    run = open_run("run.zarr")
    assert run.attempts[0]["states"] == ["open", "open"]
    assert_holds(run, 2)


@pytest.mark.slow
def test_steps_that_a_killed_rank_lacks_are_hidden_named_and_reachable(capsys):
    code = """
        import os, signal, torch, torch.distributed as dist
        from lightning_tap import DataSaver
        from tests.support import ranks

        def work(rank):
            with DataSaver("run.zarr") as saver:
                for step in range(5):
                    saver.save({"x": torch.tensor([[step, rank]]), f"at{step}": torch.ones(1)})
                    if step == 1:
                        saver.flush()
                dist.barrier()
                if rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.barrier()

        ranks.fork_ranks(work, 2)
    """
    run_python(code, status=1)
    run = open_run("run.zarr")
    assert run.attempts[0]["states"] == ["failed", "open"]
    assert run["x"][:].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert run.incomplete_steps == {"": [2, 3, 4]}
    for read in (lambda: run["x"].read(3), lambda: run["at3"]):
        with pytest.raises(NotRecordedError, match="some ranks lag, or died.*incomplete=True"):
            read()
    assert open_run("run.zarr", incomplete=True)["x"][4:].tolist() == [[2, 0], [3, 0], [4, 0]]
    assert cli.main(["info", "run.zarr"]) == 0
    assert "Steps 2 to 4 are on only some ranks" in capsys.readouterr().out


@pytest.mark.slow
def test_a_launchers_sigterm_waits_for_the_commit_after_an_exception():
    code = """
        import os, signal, time, pytest, torch
        from lightning_tap import DataSaver
        from tests.support import storage

        def terminate(key):
            if key.endswith("data/c.0"):
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.5)

        with DataSaver("run.zarr") as saver:
            saver.save({"x": torch.tensor([7])})
            storage.before_each_write(pytest.MonkeyPatch(), terminate)
            raise RuntimeError("Connection closed by peer")
    """
    run_python(code, status=143)
    assert open_run("run.zarr")["x"][:].tolist() == [7]


@pytest.mark.slow
def test_a_fit_resumes_with_another_world_size():
    code = """
        import torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning_tap import ActivationTap
        from tests.support import models

        class Model(models.Model):
            def on_train_end(self):
                torch.save(dict(self.seen), f"{self.trainer.world_size}-{self.global_rank}.pt")

        for epochs, devices in ((2, 2), (2, 3), (3, 1)):
            saving = ModelCheckpoint(".", f"{devices}-{{epoch}}", save_top_k=-1)
            tap = ActivationTap("run.zarr", layers="head", record=["output", "state_dict"])
            strategy = "ddp_fork" if devices > 1 else "auto"
            options = {"strategy": strategy, "devices": devices, "max_epochs": epochs}
            trainer = models.trainer(tap, saving, **options)
            checkpoint = {2: None, 3: "2-epoch=0.ckpt", 1: "3-epoch=1.ckpt"}[devices]
            trainer.fit(Model(), models.loader(24), ckpt_path=checkpoint)
    """
    run_python(code)
    run, step = open_run("run.zarr"), 0
    assert [attempt["world_size"] for attempt in run.attempts] == [2, 3, 1]
    for size, steps in ((2, 3), (3, 2), (1, 6)):
        seen = [torch.load(f"{size}-{rank}.pt") for rank in range(size)]
        for own in range(steps):
            joined = torch.cat([rank["train/output/head"][own] for rank in seen])
            assert_same(run["train/output/head"].tensor(step), joined)
            bias = seen[0]["train/state_dict"][own]["head.bias"]
            assert_same(run["train/state_dict/head.bias"].tensor(step), bias)
            step += 1
    assert run["train/output/head"].steps == list(range(step))
    assert len(run["train/output/head"]) == 3 * 24


@pytest.mark.slow
def test_eight_ranks_share_their_host_and_all_are_told_if_they_share_no_disk():
    code = """
        import json, os, threading, pytest, torch
        from lightning_tap import ConfigError, DataSaver, Recorder
        from lightning_tap.write import opening
        from tests.support import models, ranks

        def work(rank):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
                net = models.network()
                with Recorder(net, "run.zarr", layers="head") as recorder:
                    with recorder.step():
                        net(torch.ones(2 + rank, 4))
                    workers = sum(t.name == "tap-worker" for t in threading.enumerate())
            opening._VISIBILITY_SECONDS = 0.2
            os.makedirs(host := "b" if rank > 5 else "a", exist_ok=True)
            with pytest.raises(ConfigError) as caught:
                DataSaver(f"{host}/run.zarr")
            with open(f"{rank}.json", "w") as file:
                json.dump([workers, recorder.stats.peak_host_bytes, str(caught.value)], file)
            DataSaver("a/run.zarr", mode="overwrite").close()  # the lock was given back

        ranks.fork_ranks(work, 8)
    """
    run_python(code)
    index = open_run("run.zarr")["train/output/head"].index
    assert index[["rank", "dim0"]].tolist() == [(rank, 2 + rank) for rank in range(8)]
    for rank in range(8):
        workers, memory, message = json.loads(Path(f"{rank}.json").read_text())
        assert workers == 2 * 4  # a share of four cores, and as many threads to wait for the disk
        assert memory < 4 << 20  # the cap is not taken up front
        assert message.startswith("rank 6 on")
        assert "doesn't see the run that rank 0 made" in message
        assert "storage that all ranks share" in message


@pytest.mark.parametrize(
    ("hosts", "workers"),
    [
        ([("a", range(2))] * 8, 1),
        ([("a", range(224))] * 8, 27),
        ([("a", range(4 * n, 4 * n + 4)) for n in range(8)], 3),  # pinned by a scheduler
        ([(host, range(6)) for host in "abcdefgh"], 5),
    ],
)
def test_default_workers_follow_from_a_ranks_share_of_cores(hosts, workers):
    hosts = [HostInfo(host, frozenset(cores)) for host, cores in hosts]
    config = WorkerConfig.choose(None, share_of_cores(hosts[0], hosts), 1, 1 << 30)
    assert config.cores == workers
