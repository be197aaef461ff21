"""A run of two ranks reruns under two ranks, with DDP and with FSDP2."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_tap import ActivationTap, ConfigError, Recorder, TapError, open_run
from lightning_tap.huggingface import TapCallback
from tests.support import models, sharded
from tests.support.checks import assert_same, run_python
from tests.support.huggingface import Accounting, texts

STEPS = range(3, 8)


def under_lightning(rank):
    def fit(*taps):
        torch.manual_seed(0)
        trainer = models.trainer(*taps, devices=2, max_epochs=2, **options)
        model = make()
        torch.manual_seed(rank)
        trainer.fit(model, models.loader(40, shuffle=True))
        return model

    options, make = {"strategy": "ddp", "accumulate_grad_batches": 2}, models.Model
    source = fit(ActivationTap("ddp.zarr", snapshot_every=2))
    run = open_run("ddp.zarr")
    detail = run.rerun(make(), STEPS, path="ddp-detail.zarr", layers="head", record="output_grad")
    for step in STEPS:
        expected = source.seen["train/output_grad/head"][step]
        assert_same(detail["train/output_grad/head"].tensor(step, rank), expected)

    wrong = make()
    wrong.blocks[0].drop.p = [0.1, 0.5][rank]
    with pytest.raises(TapError, match="at step 0 on rank 1: its loss"):
        run.rerun(wrong, STEPS, path="wrong.zarr", layers="head")
    assert not Path("wrong.zarr").exists()

    options = {"strategy": ModelParallelStrategy(2, 1), "limit_val_batches": 0}
    make, probe = sharded.Model, {"probe": lambda model: model.net(torch.ones(1, 4))}
    probe |= {"stages": "probe", "layers": "net.head"}
    source = fit(ActivationTap("fsdp.zarr", snapshot_every=2, **probe))
    run, rule = open_run("fsdp.zarr"), {"layers": "self", "record": "param_grad"}
    detail = run.rerun(make(), STEPS, path="fsdp-detail.zarr", rules=[rule], **probe)
    for step in STEPS:
        expected = source.seen["param_grad"][step]["net.mlp.0.weight"]
        assert_same(detail["train/param_grad/net.mlp.0.weight"].tensor(step), expected)
        assert_same(*(each["probe/output/net.head"].tensor(step) for each in (detail, run)))


def in_a_loop(rank, wrap):
    def job():
        model, outputs = wrap(models.network()), []
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

        def step(batch):
            outputs.append(model(batch[0]))
            (loss := nn.functional.mse_loss(outputs[-1], batch[1])).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return model, optimizer, step, outputs

    def train(path, **settings):
        model, optimizer, step, outputs = job()
        torch.manual_seed(rank)
        with Recorder(model, path, optimizers=optimizer, **settings) as recorder:
            for batch in models.loader(32, seed=rank):
                with recorder.step(batch):
                    recorder.loss(step(batch))
        dist.barrier()
        return outputs

    # A probe on one rank alone would leave it waiting in FSDP2's collectives.
    probe = {
        "probe": lambda m: m(torch.ones(2, 4)),
        "stages": "probe",
        "layers": "head",
        "ranks": 1,
    }
    path = f"{wrap.__name__}.zarr"
    outputs, plain = train(path, snapshot_every=2, **probe), train(f"plain-{path}")
    model, optimizer, step, _ = job()
    options = {"train_step": step, "optimizers": optimizer, "layers": "head"}
    detail = open_run(path).rerun(model, STEPS, path=f"detail-{path}", **options)
    for number in STEPS:
        assert_same(outputs[number], plain[number])
        assert_same(detail["train/output/head"].tensor(number, rank), outputs[number])


def under_transformers(rank):
    def trainer(*taps):
        return Accounting(*taps, data=texts(20), gradient_accumulation_steps=2, num_train_epochs=2)

    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    (source := trainer(TapCallback("hf.zarr", snapshot_every=2))).train()
    detail = open_run("hf.zarr").rerun(trainer(), STEPS, path="hf-detail.zarr", layers="lm_head")
    for step in STEPS:
        expected = source.seen["train/logits"][step]
        assert_same(detail["train/output/lm_head"].tensor(step, rank), expected)


def work(rank):
    under_lightning(rank)
    in_a_loop(rank, nn.parallel.DistributedDataParallel)
    in_a_loop(rank, fully_shard)
    under_transformers(rank)


@pytest.mark.slow
def test_two_ranks():
    code = """
        from tests.rerun.test_ranks import work
        from tests.support.ranks import fork_ranks
        fork_ranks(work, 2)
    """
    run_python(code)
    assert open_run("detail-fully_shard.zarr")["train/output/head"].shape == (5 * 8, 2)
    with pytest.raises(ConfigError, match="by 2 ranks, but this job has 1.*torchrun"):
        open_run("ddp.zarr").rerun(models.Model(), 3, path="alone.zarr", layers="head")
