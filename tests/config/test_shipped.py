"""Each file in configs/ does what its comments say, and the schema is that of the settings."""

import json
import math
import shutil

import jsonschema
import lightning
import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

from lightning_tap import ActivationTap, ConfigError, compare, open_run
from lightning_tap.demo import ByteModel
from lightning_tap.taps.schema import schema
from tests.support import models
from tests.support.checks import ROOT, assert_same, assert_same_tree, run_python

CONFIGS = ROOT / "configs"
TESTED = [
    *("cnn", "compare", "everything", "flight_recorder"),
    *("minimal", "snapshots", "spikes", "stats", "transformer"),
]
TEXT = torch.randint(256, (24, 65), generator=torch.Generator().manual_seed(0))


def fit(name, model=None, *loaders, **options):
    tap = ActivationTap.from_yaml(CONFIGS / f"{name}.yaml")
    loaders = loaders or [DataLoader(TEXT, batch_size=2)]
    models.trainer(tap, **options).fit(model or ByteModel(), *loaders)
    return open_run("run.zarr")


def first_block(model):
    with torch.no_grad():
        return model.blocks[0](model.embedding(TEXT[:2, :-1]) + model.positions)


def test_no_file_is_left_out():
    assert sorted(f.stem for f in CONFIGS.glob("*.yaml")) == sorted([*TESTED, "lightning_cli"])


def test_minimal():
    run = fit("minimal")
    assert [(name, run[name].shape) for name in run] == [("train/output/head", (24, 64, 256))]


def test_transformer():
    expected = first_block(model := ByteModel())
    run = fit("transformer", model)
    assert_same(run["train/output/blocks.0"].tensor(0), expected.bfloat16())
    assert run["train/output_grad/blocks.1"].shape == (24 * 64, 64)
    assert run["train/state_dict/head.bias"].steps == [0]


def test_everything():
    expected = first_block(model := ByteModel())
    run = fit("everything", model, max_steps=3)
    assert_same(run["train/input/blocks.1"].tensor(0), expected)
    assert {tuple(run[name].steps) for name in run} == {(0, 1, 2), (1, 2)}


def test_snapshots():
    expected = first_block(model := ByteModel())
    run = fit("snapshots", model, max_steps=3)
    assert run["train/state_dict/head.bias"].steps == run["train/output/head@moments"].steps == [0]
    detail = run.rerun(ByteModel(), [0, 2], "detail.zarr", layers="blocks.0")
    assert_same(detail["train/output/blocks.0"].tensor(0), expected)


def test_stats():
    expected = first_block(model := ByteModel())
    run = fit("stats", model)
    stream = run["train/output/blocks.0@stats"]
    assert (stream.steps, stream.read(0).nbytes) == ([0, 10], 172)
    assert stream.read(0)[stream.fields.index("max")] == expected.max()
    assert [name for name in run if not name.endswith("@stats")] == ["train/loss/loss"]


def test_compare():
    before, after = ByteModel(), ByteModel()
    after.load_state_dict(before.state_dict())
    after.blocks.register_forward_pre_hook(lambda module, inputs: inputs[0] * 1.01)
    fit("compare", before, max_steps=1).copy("before.zarr", progress=False)
    shutil.rmtree("run.zarr")
    first = compare("before.zarr", fit("compare", after, max_steps=1)).first
    assert first.stream == "train/input/blocks@fingerprint"


def test_flight_recorder():
    class Breaking(ByteModel):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 8:
                self.weights = {key: value.clone() for key, value in self.state_dict().items()}
            if batch_idx == 9:
                self.blocks[1].qkv.bias.data[0] = math.nan

    run = fit("flight_recorder", model := Breaking())
    assert run["train/output/head"].steps == [5, 6, 7, 8, 9, 10]
    assert run.first_nonfinite()[:2] == ("train/state_dict/blocks.1.qkv.bias", 9)
    run.restore(8, restored := ByteModel())
    assert_same_tree(dict(restored.state_dict()), model.weights)


def test_cnn():
    class Convolutional(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True))

        def training_step(self, images):
            return self.net(images).mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, images = Convolutional(), torch.randn(8, 3, 6, 6)
    expected = model.net[0](images[:2]).mean((2, 3))
    run = fit("cnn", model, *[DataLoader(images, batch_size=2)] * 2, max_epochs=2)
    assert_same(run["train/output/net.0@mean"].tensor(0), expected)
    assert (run["val/output/net.0"].steps, run["val/batch/0"].steps) == ([0, 1, 4, 5], [0, 1])
    assert run["train/state_dict/net.1.running_mean"].steps == [0, 1, 2, 4]


@pytest.mark.slow
def test_lightning_cli():
    code = "from lightning.pytorch.cli import LightningCLI; LightningCLI()"
    run_python(code, "fit", "--config", CONFIGS / "lightning_cli.yaml")
    run = open_run("lightning_logs/version_0/tap.zarr")
    assert run["train/output_grad/blocks.1"].steps == [0, 5, 10, 15]


def test_the_schema_is_up_to_date_and_takes_the_files():
    shipped = json.loads((CONFIGS / "schema.json").read_text())
    assert shipped == schema(), "run: python -m lightning_tap.taps.schema > configs/schema.json"
    for name in TESTED:
        jsonschema.validate(yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()), shipped)


@pytest.mark.parametrize(
    "text",
    [
        "{layers: 0, at: 3, ranks: [0], host_memory: 100000, window: {spike: off}}",
        "{rules: {layers: [a, 1], at: log, stages: val, reduce: 'mean:1'}, device_memory: 1 GB}",
        "{layer: head}",
        "{layers: head, record: outputs}",
        "{layers: head, every: 0}",
        "{layers: head, start: -1}",
        "{layers: head, window: {befor: 1}}",
        "{rules: [{layers: head, path: x}]}",
    ],
)
def test_the_schema_and_the_tap_agree(text):
    keys = yaml.safe_load(text)
    if jsonschema.Draft202012Validator(schema()).is_valid(keys):
        ActivationTap(**keys)
    else:
        with pytest.raises(ConfigError):
            ActivationTap(**keys)
