"""Running recorded steps again, in a plain loop."""

import csv
import math
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_tap import ActivationTap, ConfigError, NotRecordedError, TapWarning, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree

STATE = {"layers": "self", "record": ["state_dict", "optimizer", "rng"]}


def fresh():
    model = models.network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [], 0.1)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_a_plain_loop_reproduces_the_losses(path, scaled):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=3)
    plugins = [MixedPrecision("16-mixed", "cpu", scaler)] * scaled
    tap = ActivationTap(path, rules=[{**STATE, "every": 2}, {"record": "batch"}])
    original = models.Model()
    models.trainer(tap, plugins=plugins).fit(original, models.loader(64))
    run, losses = open_run(path), original.seen["train/loss/loss"]
    if scaled:
        scales = {float(run["train/optimizer/@scaler"].read(s)["scale"]) for s in range(2, 16, 2)}
        assert len(scales) > 1

    for start in (0, 2, 6):
        model, optimizer, scheduler = fresh()
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        torch.manual_seed(123)
        run.restore(start, model, optimizer, scheduler, scaler)
        for step in range(start, 16):
            x, y = run.batch(step)
            with torch.autocast("cpu", torch.float16, enabled=scaled):
                loss = nn.functional.mse_loss(model(x), y)
            assert_same(loss, losses[step], f"step {step} from {start}")
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()


def test_a_restore_that_cannot_work_says_why_and_changes_nothing(path):
    rules = [{**STATE, "every": 4}, {"layers": "self", "record": "state_dict", "at": 5}]
    models.trainer(ActivationTap(path, rules=rules)).fit(models.Model(), models.loader())
    run, (model, optimizer, scheduler) = open_run(path), fresh()
    with pytest.raises(NotRecordedError, match=r"step 3: the nearest are \[0, 4\]"):
        run.restore(3, model)
    with pytest.raises(NotRecordedError, match=r"optimizer is not recorded at step 5.*\[4\]"):
        run.restore(5, model, optimizer)
    with pytest.raises(NotRecordedError, match="no state of the scaler"):
        run.restore(4, model, scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(ConfigError, match="has 1 schedulers, not 2"):
        run.restore(4, model, optimizer, [scheduler, scheduler])
    assert_same_tree(dict(model.state_dict()), dict(models.network().state_dict()))
    with pytest.warns(TapWarning, match="dropout will differ"):
        run.restore(5, model)
    model.head = nn.Linear(8, 3)
    with pytest.raises(ConfigError, match=r"head.weight has the shape \(3, 8\)"):
        run.restore(4, model)


class Exponential(nn.Module):
    def forward(self, x):
        return x.exp()


class Unstable(lightning.LightningModule):
    """Its learning rate keeps rising until `gate` overflows. It notes where that first shows."""

    def __init__(self):
        super().__init__()
        self.up, self.drop = nn.Linear(4, 16), nn.Dropout(0.1)
        self.gate, self.down = Exponential(), nn.Linear(16, 2)
        self.losses, self.first_bad = [], None

    def loss(self, x, y):
        for name, layer in self.named_children():
            x = layer(x)
            if not (self.first_bad or x.isfinite().all()):
                self.first_bad = (f"train/output/{name}", len(self.losses))
        self.losses.append(nn.functional.mse_loss(x, y).detach())
        return nn.functional.mse_loss(x, y)

    def training_step(self, batch):
        return self.loss(*batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.15)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_the_dump_of_a_divergence_names_the_layer_and_reproduces_it(path):
    window = {"before": 4, "after": 1, "spike": "off"}
    rules = [{"layers": "*", "record": ["output", "output_grad"]}, STATE, {"record": "batch"}]
    tap = ActivationTap(path, rules=[{**rule, "window": window} for rule in rules])
    original = Unstable()
    models.trainer(tap).fit(original, models.loader(400))
    assert original.first_bad[1] > 10

    run = open_run(path)
    (trigger,) = run.triggers
    bad = run.first_nonfinite()
    assert (bad.stream, bad.step) == original.first_bad == ("train/output/gate", trigger["step"])
    assert run[bad.stream].steps == list(range(bad.step - 4, bad.step + 2))

    model = Unstable()
    (optimizer,), (schedule,) = model.configure_optimizers()
    run.restore(bad.step - 1, model, optimizer, schedule["scheduler"])
    for step in (bad.step - 1, bad.step):
        optimizer.zero_grad()
        model.loss(*run.batch(step)).backward()
        optimizer.step()
        schedule["scheduler"].step()
    assert_same_tree(model.losses, original.losses[bad.step - 1 : bad.step + 1])
    assert math.isfinite(model.losses[0]) and model.first_bad == (bad.stream, 1)


def test_trigger_and_an_exception_under_a_trainer(path):
    class Worried(models.Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 4:
                tap.trigger("accuracy fell")

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) / (1 // (batch_idx != 9))

    tap, model = ActivationTap(path, layers="head", window={"before": 1, "after": 1}), Worried()
    with pytest.raises(ZeroDivisionError):
        models.trainer(tap, val_check_interval=2).fit(model, models.loader(48), models.loader(4))
    run = open_run(path)
    assert [(t["step"], t["reason"]) for t in run.triggers] == [
        (4, "accuracy fell"),
        (9, "exception"),
    ]
    assert run["train/output/head"].steps == [3, 4, 5, 8, 9]
    for step in run["train/output/head"].steps:
        assert_same(run["train/output/head"].tensor(step), model.seen["train/output/head"][step])


def test_rate_backlog_and_waiting_go_to_the_logger(path):
    tap, logger = ActivationTap(path, layers="head"), CSVLogger("logs")
    options = {"logger": logger, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    trainer = models.trainer(tap, **options)
    trainer.fit(models.Model(), models.loader(48))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["1", "3", "5"]
    assert all(float(row["tap/MB_per_second"]) > 0 for row in rows)
    assert {f"tap/{cause}wait_seconds" for cause in ("", "storage_", "device_")} < rows[0].keys()
    assert "tap/backlog_MB" in rows[0]
    assert not trainer.callback_metrics
