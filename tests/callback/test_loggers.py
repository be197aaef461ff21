"""Logged curves line up with the trainer's own, and survive in the loggers that people use."""

import json
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from torch import nn

from lightning_tap import ActivationTap, Recorder
from lightning_tap.huggingface import TapCallback
from tests.support import models

DATA = [{"x": torch.full((1,), float(number))} for number in range(1, 7)]
RULE = {"layers": "probe", "reduce": "max", "log": True, "stages": ["train", "val"]}


def curves(points, key):
    """Return the last value of each step, as a plot of a curve shows it."""
    return {step: float(numbers[key]) for step, numbers in points if key in numbers}


class Net(nn.Module):
    """Its loss is its input, and so is the output of its layer `probe`."""

    def __init__(self):
        super().__init__()
        self.probe, self.weights = nn.Identity(), nn.ParameterList([*torch.zeros(2, 1)])

    def forward(self, x, return_loss=True):
        return {"loss": self.probe(x).max() + 0 * sum(self.weights).sum()}


class Module(lightning.LightningModule):
    def __init__(self, optimizers):
        super().__init__()
        net = Net()
        self.probe, self.weights = net.probe, net.weights[:optimizers]
        self.automatic_optimization = optimizers == 1

    def training_step(self, batch):
        self.log("train", loss := Net.forward(self, **batch)["loss"])
        if not self.automatic_optimization:
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
        return loss

    def validation_step(self, batch):
        self.log("val", Net.forward(self, **batch)["loss"], batch_size=1)

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], 0.1) for weight in self.weights]


@pytest.mark.parametrize(("optimizers", "accumulation"), [(1, 1), (1, 2), (2, 1)])
def test_under_lightning_a_batchs_numbers_have_the_step_of_its_loss(path, optimizers, accumulation):
    points = []

    class Logger(lightning.pytorch.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            points.append((step, metrics))

    options = {"accumulate_grad_batches": accumulation, "log_every_n_steps": 1, "max_epochs": 2}
    trainer = models.trainer(ActivationTap(path, **RULE), logger=Logger(), **options)
    loaders = [torch.utils.data.DataLoader(data) for data in (DATA, DATA[:1])]
    trainer.fit(Module(optimizers), *loaders)
    assert len(curves(points, "train")) == 12 // accumulation
    for stage in ("train", "val"):
        assert curves(points, f"tap/{stage}/output/probe/max") == curves(points, stage)


def test_under_transformers_too(path):
    points = []

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            points.append((state.global_step, logs))

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    steps = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "num_train_epochs": 1}
    args = transformers.TrainingArguments("out", per_device_train_batch_size=1, **quiet, **steps)
    data = {"train_dataset": DATA, "eval_dataset": DATA[:1]}
    callbacks = [TapCallback(path, **RULE), Logger()]
    transformers.Trainer(Net(), args, callbacks=callbacks, **data).train()
    assert len(curves(points, "loss")) == 6
    assert curves(points, "tap/train/output/probe/max") == curves(points, "loss")
    assert curves(points, "tap/val/output/probe/max") == curves(points, "eval_loss") != {}


@pytest.mark.slow
def test_wandb_keeps_our_points_and_the_users(monkeypatch, tmp_path):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    habits = {
        "nothing": lambda step: None,
        "twice": lambda step: [wandb.log({key: step}) for key in ("loss", "rate")],
        "with steps": lambda step: wandb.log({"loss": step}, step=step),
        "with other steps": lambda step: wandb.log({"loss": step}, step=100 * step),
    }
    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
    model, folders = nn.Identity(), {}
    try:
        for habit, log in habits.items():
            with wandb.init(mode="offline", settings=settings) as run:
                folders[habit] = Path(run.dir).parent
                with Recorder(model, habit, layers="self", reduce="max", log=wandb.log) as recorder:
                    for step in range(5):
                        with recorder.step():
                            model(torch.tensor([10.0 + step]))
                        log(step)
    finally:
        wandb.teardown()
    for habit, folder in folders.items():
        rows = list(wandb_rows(folder))
        ours = [(row["tap/step"], row) for row in rows if "tap/step" in row]
        assert curves(ours, "tap/train/output/self/max") == {n: 10 + n for n in range(5)}, habit
        losses = [row["loss"] for row in rows if "loss" in row]
        assert losses == ([] if habit == "nothing" else list(range(5))), habit


def wandb_rows(folder):
    """Read the history of an offline run, whose one block of records each have a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("*.wandb")
    rest = file.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        items, rest = Record.FromString(rest[7:end]).history.item, rest[end:]
        yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_mlflow_takes_every_name_and_no_bins(monkeypatch, tmp_path, path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    model = nn.ModuleDict({"q^[0]": nn.Identity()})
    rule = {"layers": "*", "tensors": "all", "reduce": "stats"}
    with mlflow.start_run() as run:
        with Recorder(model, path, **rule, log=mlflow.log_metrics) as recorder, recorder.step():
            for call in range(2):
                model["q^[0]"]({"logits": torch.tensor([2.0 + call])})
    metrics = mlflow.get_run(run.info.run_id).data.metrics
    start = "tap/train/output/q__0_/logits"
    assert (metrics[f"{start}/max"], metrics[f"{start}/call1/max"]) == (2, 3)
    assert len(metrics) == 2 * 9
