"""Rerunning a loop of one's own, from a function that trains one step."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_tap import ConfigError, NotRecordedError, Recorder, TapError, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree


class Job:
    """Accumulates over two batches, or fewer where an epoch of five ends."""

    def __init__(self):
        self.model, self.outputs = models.network(), []
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=2)
        self.objects = {
            "optimizers": self.optimizer,
            "schedulers": self.scheduler,
            "scaler": self.scaler,
        }

    def step(self, batch, batch_idx):
        with torch.autocast("cpu", torch.float16):
            self.outputs.append(self.model(batch[0]))
            loss = nn.functional.mse_loss(self.outputs[-1], batch[1])
        self.scaler.scale(loss).backward()
        if batch_idx in (1, 3, 4):
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss

    def train(self, path):
        with Recorder(self.model, path, snapshot_every=4, **self.objects) as recorder:
            for epoch in range(3):
                for batch_idx, batch in enumerate(models.loader(20, shuffle=True)):
                    with recorder.step(batch, epoch=epoch, batch_idx=batch_idx):
                        recorder.loss(self.step(batch, batch_idx))
                self.scheduler.step()
        return open_run(path)

    def state(self):
        return [each.state_dict() for each in (self.model, *self.objects.values())]


def test_any_steps_with_the_objects_of_training_which_keep_their_state(path):
    run = (job := Job()).train(path)
    before, expected = copy.deepcopy(job.state()), job.outputs.copy()
    options = {"path": "detail.zarr", "layers": "head", "train_step": job.step}
    detail = run.rerun(job.model, range(3, 14), **options, **job.objects)["train/output/head"]
    assert detail.steps == list(range(3, 14))
    for step in detail.steps:
        assert_same(detail.tensor(step), expected[step])
    columns = ["step", "epoch", "batch_idx", "global_step"]
    assert detail.index[columns].tolist() == run["train/loss/loss"].index[columns].tolist()[3:14]
    assert_same_tree(job.state(), before)


def test_it_trains_only_from_the_nearest_snapshots(path):
    run, job = Job().train(path), Job()
    run.rerun(job.model, [1, 8], path="d.zarr", layers="head", train_step=job.step, **job.objects)
    assert len(job.outputs) == len([0, 1, 7, 8])


def test_a_recorder_that_is_still_open_sees_nothing_of_a_rerun(path):
    def step_of(job):
        def step(batch, batch_idx):
            recorder.loss(loss := job.step(batch, batch_idx))
            recorder.save("doubled", 2 * loss)
            return loss

        return step

    def rerun(job):
        options = {"record": "loss", "train_step": step_of(job), **job.objects}
        return open_run(path).rerun(job.model, 2, "detail.zarr", **options)

    job = Job()
    with Recorder(job.model, path, snapshot_every=9, **job.objects) as recorder:
        for batch_idx, batch in enumerate(models.loader(16)):
            with recorder.step(batch, batch_idx=batch_idx):
                step_of(job)(batch, batch_idx)
        recorder.flush()
        with pytest.raises(ConfigError, match="being recorded to .* give rerun a new model"):
            rerun(job)
        detail = rerun(Job())
    run = open_run(path)
    assert len(run["train/custom/doubled"]) == len(run["train/loss/loss"]) == 4
    assert detail["train/custom/doubled"].steps == [2]
    assert_same(detail["train/custom/doubled"].tensor(2), run["train/custom/doubled"].tensor(2))


def test_mistakes(path):
    run, job = Job().train(path), Job()

    def rerun(train_step, **objects):
        options = {"path": "detail.zarr", "layers": "head", "train_step": train_step}
        run.rerun(job.model, range(8, 12), **options, **job.objects | objects)

    with pytest.raises(ConfigError, match=r"optimizers are \[\], but were \['AdamW'\]"):
        rerun(job.step, optimizers=None)
    with pytest.raises(ConfigError, match="returned None"):
        rerun(lambda batch: None)
    with pytest.raises(TapError, match="step 8: its number of optimizer updates is 0, but was 1"):
        rerun(lambda batch: job.step(batch, 0))
    assert not Path("detail.zarr").exists()
    with pytest.raises(ConfigError, match="snapshot_every needs the optimizer"):
        Recorder(job.model, "new.zarr", snapshot_every=2)


def test_a_step_that_raised_is_not_rerun(path):
    job = Job()
    with pytest.raises(IndexError), Recorder(job.model, path, snapshot_every=9, **job.objects) as r:
        for batch_idx, batch in enumerate([*models.loader(8), [torch.ones(2, 4)]]):
            with r.step(batch, batch_idx=batch_idx):
                r.loss(job.step(batch, batch_idx))
    with pytest.raises(NotRecordedError, match="step 2 can't .* 0 to 1"):
        open_run(path).rerun(job.model, 2, path="d.zarr", layers="head", train_step=job.step)


def test_the_progress_bar_counts_steps(path, monkeypatch, capsys):
    run, job = Job().train(path), Job()
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    run.rerun(job.model, 9, path="d.zarr", layers="head", train_step=job.step, **job.objects)
    assert "3/3" in capsys.readouterr().err
