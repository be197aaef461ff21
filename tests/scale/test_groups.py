"""Ranks that are neither separate batches nor copies: tensor parallelism and pipeline stages."""

import contextlib

import pytest
import torch
from torch import nn

from lightning_tap import NotRecordedError, TapError, compare, open_run
from tests.format.reader import Reader
from tests.support.checks import assert_same, assert_same_tree, run_python

pytestmark = pytest.mark.slow

JOB = """
    import warnings, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
    from torch.distributed.tensor.parallel import parallelize_module
    from torch.nn.parallel import DistributedDataParallel
    from lightning_tap import Recorder, TapWarning
    from tests.scale.test_groups import inputs, mlp, stage_of
    from tests.support import ranks

    STATE = {"layers": "self", "record": ["state_dict", "optimizer", "param_grad"]}

    def train(path, model, run, rules, batch=None, **options):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
        with Recorder(model, path, rules=rules, optimizers=optimizer, **options) as recorder:
            for step in range(2):
                with recorder.step(batch):
                    optimizer.zero_grad()
                    seen = torch.utils._pytree.tree_map_only(
                        torch.Tensor, torch.clone, [model.state_dict(), optimizer.state_dict()]
                    )
                    run()
                    optimizer.step()
        return seen

    def work(rank):
        warnings.simplefilter("error", TapWarning)
        seen = {}
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        model, x = mlp(), inputs()[rank // 2]
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        plan["3"] = ColwiseParallel(output_layouts=Replicate())
        fully_shard(parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"])
        rules = [{"layers": "*", "record": ["output", "output_grad"]}, {"record": "batch"}]
        batch = {"x": x, "names": [f"group {rank // 2}"]}
        train("tensor", model, lambda: model(x).square().sum().backward(), rules, batch)

        model = stage_of(rank)
        stage = PipelineStage(model, rank, 4, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 1, lambda output, target: output.square().sum())
        x = inputs()[0]
        run = lambda: schedule.step(*[x] * (rank == 0), **({"target": x} if rank == 3 else {}))
        run()  # the first call runs the model once more, to find its shapes
        seen["stages"] = train("stages", model, run, [STATE, {"layers": "0"}])
        del stage, schedule
        __import__("gc").collect()

        model = stage_of(0)
        train("alike", model, lambda: model(x).sum().backward(), [STATE])
        if rank == 0:
            model = stage_of(0)
            train("alone", model, lambda: model(x).sum().backward(), [STATE], distributed=False)

        model = nn.Sequential(mlp()[0], nn.BatchNorm1d(6), nn.Linear(6, 1))
        model[2].weight.data.fill_(rank)
        model._ddp_params_and_buffers_to_ignore = ["2.weight"]
        ddp = DistributedDataParallel(model, broadcast_buffers=False)
        seen["ddp"] = train("ddp", model, lambda: ddp(x + rank).square().sum().backward(), [STATE])
        torch.save(seen, f"{rank}.pt")

    ranks.fork_ranks(work, 4)
"""


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.Linear(4, 2))


def stage_of(rank):
    torch.manual_seed(rank)
    return nn.Sequential(nn.Linear(4, 4))


def inputs():
    """A batch for each of two data-parallel groups."""
    return torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("groups")):
        run_python(JOB)
    return folder, [torch.load(folder / f"{rank}.pt") for rank in range(4)]


def test_activations_under_tensor_parallelism_are_those_of_one_process(job):
    run, second = open_run(job[0] / "tensor"), Reader(job[0] / "tensor")
    second.check_integrity()
    outputs = [inputs().flatten(0, 1)]
    for layer in mlp():
        outputs.append(layer(outputs[-1]))
    gradients = torch.autograd.grad(outputs[-1].square().sum(), outputs[1:])
    for layer in (0, 2, 3):  # slices, copies of a sum, and slices that the layer has gathered
        for kind, expected in (("output", outputs[layer + 1]), ("output_grad", gradients[layer])):
            stream = run[f"train/{kind}/{layer}"]
            torch.testing.assert_close(stream.tensor(0), expected)
            assert (second.read(stream.name, (0, 0, 0)) == stream.read(0)).all()
    assert_same(run["train/batch/x"].tensor(0), outputs[0])
    assert run["train/batch/names"].read(0) == ["group 0", "group 1"]

    unknown = run["train/output/1"]  # nothing says how the function between the two is split
    with pytest.raises(TapError, match=r"differs between the ranks \[0, 1\].*with rank="):
        unknown.read(0)
    torch.testing.assert_close(unknown.tensor(0, rank=3), outputs[2][3:, 3:])
    with pytest.raises(TapError, match=r"only \[2\] are there"):
        run["train/output/0"].select(rank=[0, 1, 2]).read(0)


def test_rows_are_refused_until_one_rank_of_each_group_is_chosen(job):
    run = open_run(job[0] / "tensor")
    stream = run["train/batch/x"]
    for read in (lambda: stream[:], stream.to_xarray, lambda: run.to_memmap("x", {"x": stream})):
        with pytest.raises(TapError, match=r"not separate batches.*select\(rank=\[0, 2\]\)"):
            read()
    assert stream.select(rank=[0, 2], step=0)[:].tolist() == inputs().flatten(0, 1).tolist()


def test_each_pipeline_stage_keeps_its_own_state_and_activations(job):
    folder, seen = job
    for run in (open_run(folder / "stages"), open_run(folder / "stages").copy("copy.zarr")):
        for rank, (state, optimizer) in enumerate(each["stages"] for each in seen):
            assert_same_tree(run.state_dict(1, rank=rank), state)
            assert_same_tree(run.optimizer_state_dict(1, rank=rank), optimizer)
            assert_same(run["train/state_dict/0.weight"].tensor(1, rank), state["0.weight"])
    for read in (
        run.state_dict,
        run.optimizer_state_dict,
        run["train/param_grad/0.bias"].read,
        run["train/output/0"].read,
    ):
        with pytest.raises(TapError, match=r"differs between the ranks \[0, 1, 2, 3\]"):
            read(1)
    with pytest.raises(NotRecordedError, match="has no rank 4"):
        run.state_dict(1, rank=4)
    with pytest.warns(UserWarning, match="random state"):
        run.restore(1, model := stage_of(0), rank=2)
    assert_same_tree(dict(model.state_dict()), dict(seen[2]["stages"][0]))


def test_parameters_that_merely_happen_to_be_equal_read_as_one(job):
    alike, alone = open_run(job[0] / "alike"), open_run(job[0] / "alone")
    assert alike["train/state_dict/0.weight"].select(step=1).index["rank"].tolist() == [0, 1, 2, 3]
    assert_same_tree(alike.state_dict(1), alone.state_dict(1))
    assert_same_tree(alike.optimizer_state_dict(1), alone.optimizer_state_dict(1))
    assert compare(alike, alone).verdict == "identical"


def test_ddp_stores_once_only_what_it_keeps_equal(job):
    folder, seen = job
    run = open_run(folder / "ddp")
    on_each_rank = {name for name in run if len(run[name].select(step=1).index) == 4}
    buffers = ("running_mean", "running_var", "num_batches_tracked")
    assert on_each_rank == {
        *(f"train/state_dict/1.{name}" for name in buffers),
        *("train/state_dict/2.weight", "train/param_grad/2.weight"),
        "train/optimizer/2.weight@momentum_buffer",
    }
    assert_same_tree(run.state_dict(1), seen[0]["ddp"][0])
    assert_same_tree(run.state_dict(1, rank=3), seen[3]["ddp"][0])
    assert_same_tree(run.optimizer_state_dict(1, rank=3), seen[3]["ddp"][1])
