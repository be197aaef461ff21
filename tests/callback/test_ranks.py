"""Two real processes on gloo write one run."""

import numpy as np
import pytest
import torch

from lightning_tap import TapError, open_run
from tests.support.checks import assert_same, assert_same_tree, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_each_rank_writes_its_batches_and_one_writes_the_replicas(path, strategy):
    code = """
        import sys, torch
        from lightning_tap import ActivationTap
        from tests.support import models

        class Model(models.Model):
            def on_test_end(self):
                torch.save(dict(self.seen), f"{self.trainer.state.fn.value}{self.global_rank}.pt")

            on_train_end = on_test_end

        if __name__ == "__main__":
            rules = [*models.EVERYTHING[::2], {"record": "loss"}, {"layers": "stem", "ranks": 1}]
            rules.append({"layers": "head", "stages": "test"})
            tap = ActivationTap(sys.argv[1], rules=[{"stages": "train", **r} for r in rules])
            trainer, model = models.trainer(tap, strategy=sys.argv[2], devices=2), Model()
            trainer.fit(model, models.loader())
            trainer.test(model, models.loader(), verbose=False)
    """
    run_python(code, path, strategy)
    run, seen = open_run(path), [torch.load(f"fit{rank}.pt") for rank in range(2)]
    assert [attempt["states"] for attempt in run.attempts] == [["closed", "closed"]] * 2
    assert run["test/output/head"].steps == run["train/output/head"].steps == [0, 1, 2]
    for step in range(3):
        for name in ("train/output/head", "train/output_grad/head"):
            assert_same(run[name].tensor(step), torch.cat([rank[name][step] for rank in seen]))
            assert_same(run[name].tensor(step, rank=1), seen[1][name][step])
        assert run["train/loss/loss"].read(step).tolist() == [
            r["train/loss/loss"][step] for r in seen
        ]
        assert_same(run["train/output/stem"].tensor(step), seen[1]["train/output/stem"][step])
        assert_same_tree(run.state_dict(step), seen[0]["train/state_dict"][step])
        bias = run["train/param_grad/head.bias"].tensor(step, rank=1)
        assert_same(bias, seen[1]["train/param_grad"][step]["head.bias"])
    assert set(run["train/state_dict/head.bias"].index["rank"]) == {0}


def test_savers_find_their_ranks_and_shards_are_assembled(path):
    code = """
        import sys, pytest, torch
        import torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from lightning_tap import ConfigError, DataSaver
        from tests.support.storage import slow_down

        def work(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}.meet", rank=rank, world_size=2)
            mesh = init_device_mesh("cpu", (2,))
            slow_down(pytest.MonkeyPatch(), 0.1 * rank)  # rank 0 reopens while rank 1 drains
            for step in range(2):
                whole = torch.arange(15.0).reshape(5, 3) + step
                with DataSaver(sys.argv[1], mode="append", row_axes=0) as saver:
                    saver.save({
                        "uneven": distribute_tensor(whole, mesh, [Shard(1)]),
                        "one empty": distribute_tensor(whole[:1], mesh, [Shard(0)]),
                        "ids": [f"{step}-{rank}"],
                        "ragged": torch.ones(1, 2 + rank),
                    })
            with pytest.raises(ConfigError, match="holds a run already"):
                DataSaver(sys.argv[1])
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    run_python(code, path)
    run, whole = open_run(path), np.arange(15.0).reshape(5, 3)
    assert np.array_equal(run["uneven"][:], [whole, whole + 1])
    assert np.array_equal(run["uneven"].read(1, rank=1), whole[:, 2:] + 1)
    assert np.array_equal(run["one empty"].read(0), whole[:1])
    assert run["ids"].read(1) == ["1-0", "1-1"]
    with pytest.raises(TapError, match="can't be joined.*rank="):
        run["ragged"].read(0)


def test_gradients_scale_as_the_manual_says_and_the_summaries_name_their_ranks(path):
    code = """
        import contextlib, sys, torch
        from torch import nn
        from lightning_tap import Recorder
        from tests.support.ranks import fork_ranks

        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)).double()
        x = torch.randn(4, 3).double()
        torch.save((net, x), "given.pt")

        def work(rank):
            model = nn.parallel.DistributedDataParallel(net)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            kinds = ["output_grad", "param_grad", "sample_grad_norm"]
            rules = [{"layers": "0", "record": kinds}, {"layers": "1", "ranks": 1}]
            with (
                contextlib.redirect_stderr(sys.stdout),
                Recorder(model, sys.argv[1], rules=rules, optimizers=optimizer) as recorder,
                recorder.step(),
            ):
                model(x.chunk(2)[rank]).square().mean().backward()
                optimizer.step()

        if __name__ == "__main__":
            fork_ranks(work, 2)
    """
    printed = run_python(code, path)
    assert "always, on rank 1\n" in printed
    assert "lightning-tap: rank 0 recorded " in printed

    run, (net, x) = open_run(path), torch.load("given.pt", weights_only=False)
    hidden = net[0](x)
    loss = net[1](hidden).square().mean()
    of_hidden, of_weight = torch.autograd.grad(loss, [hidden, net[0].weight])
    of_samples = of_hidden.norm(dim=1) * (x.square().sum(1) + 1).sqrt()
    torch.testing.assert_close(run["train/param_grad/0.weight"].tensor(0), of_weight)
    torch.testing.assert_close(run["train/output_grad/0"].tensor(0), 2 * of_hidden)
    torch.testing.assert_close(run["train/sample_grad_norm/0"].tensor(0), 2 * of_samples.float())
