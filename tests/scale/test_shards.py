"""FSDP2 and tensor parallelism on real ranks, against what a gather gives."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

from lightning_tap import TapError, cli, open_run
from tests.support import sharded
from tests.support.checks import assert_same, assert_same_tree, run_python

pytestmark = pytest.mark.slow

FIT = """
    import sys, warnings, torch
    from lightning_tap import ActivationTap
    from lightning_tap.errors import TapWarning
    from tests.support import ranks, sharded

    data, tensor = map(int, sys.argv[1:])
    STATE = {"layers": "self", "record": ["state_dict", "optimizer", "param_grad"]}
    ACTIVATIONS = {"layers": ["net.mlp", "net.mlp.*"], "record": ["input", "output", "output_grad"]}
    WINDOW = {**STATE, "window": {"before": 1, "after": 1}}

    class Trigger(ActivationTap):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 2 and ("window" in self.state_key or trainer.is_global_zero):
                self.trigger()

    def work(rank):
        warnings.simplefilter("error", TapWarning)
        taps = [
            ActivationTap("all", name="all", rules=[STATE, ACTIVATIONS]),
            ActivationTap("less", name="less", rules=[
                {**STATE, "dtype": "bfloat16", "every": 2}, {**STATE, "reduce": "stats"}
            ]),
            Trigger("window", name="window", rules=[WINDOW]),
            Trigger("lone", name="lone", rules=[{**WINDOW, "record": "state_dict"}]),
        ]
        torch.save([sharded.fit(data, tensor), sharded.fit(data, tensor, *taps)], f"{rank}.pt")

    ranks.fork_ranks(work, data * tensor)
"""


@pytest.mark.parametrize(("data", "tensor"), [(2, 1), (1, 2), (2, 2)], ids=["fsdp", "tp", "both"])
def test_each_rank_writes_its_shards_and_the_reader_assembles_them(data, tensor):
    run_python(FIT, data, tensor)
    accounts = [torch.load(f"{rank}.pt") for rank in range(data * tensor)]
    for without_taps, with_taps in accounts:
        assert without_taps["collectives"][-1] > 0
        assert_same_tree(with_taps, without_taps)  # weights, gradients and count of collectives
    seen, run = accounts[0][0], open_run("all")
    assert cli.main(["verify", run.path]) == 0
    for step in range(4):
        assert_state(run, seen, step)
        for rank, (account, _) in enumerate(accounts):
            assert_activations(run, account["batch"][step], step, rank, tensor)

    # Nothing is gathered, and nothing stored twice.
    weight = run["train/state_dict/net.mlp.0.weight"]
    pieces = [weight.read(0, rank=rank) for rank in range(data * tensor)]
    assert {piece.shape for piece in pieces} == {(12 // (data * tensor), 5)}
    assert np.array_equal(weight[:], [state["net.mlp.0.weight"] for state in seen["state_dict"]])
    for name, value in seen["state_dict"][0].items():
        stream = run[f"train/state_dict/{name}"]
        owners = stream.select(step=0).index["rank"]
        assert sum(stream.read(0, r).size for r in owners) == value.numel(), name

    less = open_run("less")
    assert_same_tree(
        less.state_dict(2), {k: v.bfloat16() for k, v in seen["state_dict"][2].items()}
    )
    for name, gradient in seen["param_grad"][1].items():
        if "tied.weight" not in name:
            stats = less[f"train/param_grad/{name}@stats"]
            rows = dict(zip(stats.fields, np.atleast_2d(stats.read(1)).T, strict=True))
            assert rows["count"].sum() == gradient.numel()
            assert np.linalg.norm(rows["norm"][rows["count"] > 0]) == pytest.approx(
                gradient.norm().item(), rel=1e-5
            )

    window = open_run("window")
    assert window["train/state_dict/net.mlp.0.weight"].steps == [1, 2, 3]
    for step in (1, 2, 3):
        assert_state(window, seen, step)
    with pytest.raises(TapError, match=r"sharded, and at step 2 only the ranks \[0\] are there"):
        open_run("lone").state_dict(2)


def assert_state(run, seen, step):
    assert_same_tree(run.state_dict(step), seen["state_dict"][step])
    assert_same_tree(run.optimizer_state_dict(step), seen["optimizer"][step])
    for name, gradient in seen["param_grad"][step].items():
        if "tied.weight" not in name:
            assert_same(run[f"train/param_grad/{name}"].tensor(step), gradient, name)


def assert_activations(run, batch, step, rank, tensor):
    """Run the step again, on the unsharded model. A split matrix product rounds differently."""
    model = nn.ModuleDict({"net": sharded.network()})
    model.load_state_dict(run.state_dict(step))
    net = model["net"]
    stem = net.stem(batch[0])
    hidden = net.mlp[0](stem)
    output = net.mlp[2](net.mlp[1](hidden))
    loss = nn.functional.mse_loss(net[2:](output), batch[1])
    gradients = torch.autograd.grad(loss, [hidden, output])
    expected = {
        "input/net.mlp": stem,
        "output/net.mlp": output,
        "output_grad/net.mlp": gradients[1],
        "output/net.mlp.0": hidden.chunk(tensor, -1)[rank % tensor],
        "output_grad/net.mlp.0": gradients[0].chunk(tensor, -1)[rank % tensor],
    }
    for name, value in expected.items():
        torch.testing.assert_close(run[f"train/{name}"].tensor(step, rank=rank), value)


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    """What four ranks record from loops of their own, and the warnings that rank 0 gets."""
    code = """
        import itertools, warnings, torch
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import Partial, Replicate, Shard, DTensor
        from torch.distributed.tensor import distribute_tensor, init_device_mesh
        from lightning_tap import DataSaver, Recorder
        from tests.support import models, ranks, sharded

        def hsdp(mesh, path, **rule):
            net, seen = sharded.network(), []
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            fully_shard(net, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
            shards = dict(net.named_parameters(remove_duplicate=False))
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            rule = {"layers": "self", "record": "state_dict", **rule}
            with Recorder(net, path, optimizers=optimizer, **rule) as recorder:
                for x, _ in models.loader(8):
                    with torch.no_grad():
                        net(x)  # which leaves gathered copies in bfloat16 in the model
                    seen.append(sharded.gathered(shards))
                    with recorder.step():
                        net(x).sum().backward()
                        optimizer.step()
                    recorder.save("sum", DTensor.from_local(x, mesh, [Partial(), Replicate()]))
            return seen

        def work(rank):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                seen = hsdp(mesh, "hsdp")
                hsdp(mesh, "second", ranks=[1, 2, 3])
                hsdp(mesh, "half", ranks=[0, 2])
                hsdp(mesh, "mean", reduce="mean:0")
            if rank == 0:
                torch.save([seen, [str(warning.message) for warning in caught]], "seen.pt")
            kinds = {"r": Replicate(), "0": Shard(0), "1": Shard(1)}
            with DataSaver("placed", row_axes=1) as saver:
                for shape in ((5, 3), (1, 2), (7, 4)):
                    whole = torch.arange(float(shape[0] * shape[1])).reshape(shape)
                    saver.save({
                        a + b: distribute_tensor(whole, mesh, [kinds[a], kinds[b]])
                        for a, b in itertools.product(kinds, kinds)
                    })

        ranks.fork_ranks(work, 4)
    """
    with contextlib.chdir(folder := tmp_path_factory.mktemp("four")):
        run_python(code)
    return folder, *torch.load(folder / "seen.pt")


@pytest.mark.parametrize(("name", "owners"), [("hsdp", [0, 1]), ("second", [1, 2])])
def test_hsdp_stores_each_shard_once_and_never_a_gathered_copy(four_ranks, name, owners):
    folder, seen, _ = four_ranks
    run = open_run(folder / name)
    assert_same_tree([run.state_dict(0), run.state_dict(1)], seen)
    assert run["train/state_dict/stem.weight"].select(step=1).index["rank"].tolist() == owners
    assert run["train/state_dict/neck.weight"].read(1, rank=1).shape == (0, 5)


def test_what_no_rank_holds_alone_is_refused_by_name(four_ranks):
    folder, _, messages = four_ranks
    for expected in (
        "train/custom/sum is not recorded: its value is a sum over ranks",
        "train/state_dict/stem.weight@mean is not recorded: it is sharded",
        "train/state_dict/stem.weight is sharded, and ranks=[0, 2] leaves out some of its shards",
    ):
        assert any(message.startswith(expected) for message in messages), messages
    assert not any("[1, 2, 3]" in message for message in messages)
    assert open_run(folder / "mean").streams == []
    with pytest.raises(TapError, match=r"only the ranks \[0\] are there"):
        open_run(folder / "half").state_dict(0)


@pytest.mark.parametrize("placements", [a + b for a in "r01" for b in "r01"])
def test_any_placement_on_a_mesh_is_assembled(four_ranks, placements):
    stream = open_run(four_ranks[0] / "placed")[placements]
    wholes = [
        np.arange(rows * width).reshape(rows, width) for rows, width in ((5, 3), (1, 2), (7, 4))
    ]
    for step, whole in enumerate(wholes):
        assert np.array_equal(stream.read(step), whole)
    flat = np.concatenate([whole.ravel() for whole in wholes])
    assert np.array_equal(stream[:], flat)
    assert np.array_equal(stream.to_dask(40).compute(scheduler="sync"), flat)
