"""The dry run, against what a real run then stores."""

import copy
import json
import random
from pathlib import Path

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch import nn

from lightning_tap import ActivationTap, ConfigError, cli, open_run
from tests.support import models
from tests.support.checks import assert_same_tree

BATCH = next(iter(models.loader()))
RULES = [
    {"layers": "blocks.*", "record": ["output", "input_grad"], "dtype": "bfloat16", "every": 2},
    {"layers": ["blocks.1", "head"], "dtype": "bfloat16", "at": "log"},
    {"layers": "type:Linear", "record": "output_grad", "reduce": "stats", "start": 3, "stop": 9},
    {"layers": "self", "record": ["state_dict", "param_grad", "rng"], "at": [1, 5, 50]},
    {"record": ["batch", "loss"], "first_batches": 3},
]


def streams_of(preview):
    return {stream.name: stream for rule in preview.rules for stream in rule.streams}


def test_names_shapes_and_sizes_are_those_of_a_real_run(path):
    rules = [*RULES, {"layers": "head", "record": "optimizer", "start": 1}]
    tap = ActivationTap(path, rules=rules)
    preview = tap.plan(models.Model(), BATCH, steps=11)
    assert not list(Path().iterdir())
    models.trainer(tap).fit(models.Model(), models.loader(44))
    run, planned = open_run(path), streams_of(preview)
    assert sorted(planned) == sorted(run.streams)
    for name, stream in planned.items():
        real = run[name].tensor(run[name].steps[-1])
        assert (stream.shape, f"torch.{stream.dtype}") == (real.shape, str(real.dtype)), name
        assert stream.bytes == real.nbytes
    assert preview.bytes_for_run == tap.stats.bytes_recorded
    assert preview.rules[1].layers == ("blocks.1", "head")


def test_the_model_the_batch_and_the_random_state_stay_as_they_were():
    class Greedy(models.Model):
        def training_step(self, batch, batch_idx):
            batch[0].mul_(random.random() + np.random.rand())
            self.log("seen", 1.0)
            return super().training_step(batch, batch_idx)

        def on_train_end(self):
            Path("weights").touch()

    def state():
        drawn = (torch.get_rng_state(), random.getstate(), np.random.get_state()[2])
        return copy.deepcopy([dict(model.state_dict()), batch, drawn])

    model, batch = Greedy().eval(), copy.deepcopy(BATCH)
    model.cached = model(batch[0])  # part of a graph, which deepcopy refuses
    before = state()
    assert not ActivationTap(rules=RULES).plan(model, batch).notes
    assert_same_tree(state(), before)
    assert not (model.training or model.seen or model._trainer or list(Path().iterdir()))
    assert all(p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_it_says_which_tensor_first_picked_and_which_it_left(capsys):
    ActivationTap(layers="self").plan(nn.LSTM(3, 5), torch.randn(7, 2, 3))
    line = next(x for x in capsys.readouterr().out.splitlines() if "train/output/self" in x)
    assert "(7, 2, 5)" in line and "280 bytes" in line and "picked 0, left 1.0, 1.1" in line


@pytest.mark.parametrize("batch", [None, BATCH])
def test_without_rules_it_lists_the_layers(batch):
    model = models.network()
    preview = ActivationTap().plan(model, batch)
    assert [layer.name for layer in preview.layers] == [
        name or "self" for name, _ in model.named_modules()
    ]
    head = preview.layers[-1]
    assert (head.type, head.parameters, head.shape) == ("Linear", 18, batch and (4, 2))
    assert "blocks.1.mlp.2" in str(preview)


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_other_stages_manual_optimization_and_saved_values(package):
    tap = ActivationTap(layers="net", record=["output", "param_grad"], stages=["train", "val"])

    class Manual(package.LightningModule):
        def configure_model(self):
            self.net, self.automatic_optimization = nn.Linear(4, 3, bias=False), False

        def training_step(self, batch):
            tap.save("twice", 2 * batch[1])
            self.manual_backward(self.net(batch[0]).sum() + self.net(batch[0]).sum())
            self.optimizers().step()

        def validation_step(self, batch):
            self.net(batch[0][:1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    found = {n: (s.shape, s.records) for n, s in streams_of(tap.plan(Manual(), BATCH)).items()}
    assert found == {
        "train/custom/twice": ((4, 2), 1),
        "train/output/net": ((4, 3), 2),
        "train/param_grad/net.weight": ((3, 4), 1),
        "val/output/net": ((1, 3), 1),
    }


def test_it_tells_what_would_get_no_record_and_what_a_window_needs():
    rule = {"layers": "stem", "record": ["input", "input_grad"], "window": {"before": 9}}
    tap = ActivationTap(host_memory="8MiB", **rule)
    preview = tap.plan(models.network(), torch.randn(65536, 4))
    assert "train/input_grad/stem: the tensor did not require a gradient" in preview.notes[0]
    # Eleven steps of 1 MiB, in three quarters of the memory.
    assert "needs 15MiB: raise host_memory" in preview.notes[-1]
    assert (preview.bytes_per_step, preview.bytes_for_run) == (2**20, 0)


def test_mistakes_say_what_to_write():
    with pytest.raises(ConfigError, match="matches no layer.*'blocks'"):
        ActivationTap(layers="block").plan(models.Model(), BATCH)
    with pytest.raises(ConfigError, match="step raised.*forward raised.*Give a batch as"):
        ActivationTap(layers="head").plan(models.Model(), torch.zeros(2, 9))
    with pytest.raises(ConfigError, match="steps=0: write"):
        ActivationTap(layers="head").plan(models.Model(), BATCH, steps=0)


def test_the_command(capsys, monkeypatch):
    monkeypatch.syspath_prepend(".")  # so that the command's own entries are undone
    Path("own_code.py").write_text(
        "from tests.support.models import Model, loader\n"
        "def both():\n    print('building')\n    return Model(), loader()\n"
    )
    Path("tap.yaml").write_text("path: run.zarr\nlayers: head\nevery: 10\n")
    for given in (["own_code.py:both"], ["own_code:Model", "--batch", "own_code:loader"]):
        assert cli.main(["plan", "tap.yaml", "--json", "--steps", "25", "--model", *given]) == 0
        assert json.loads(capsys.readouterr().out)["bytes_for_run"] == 3 * 4 * 2 * 4
    assert cli.main(["plan", "--model", "own_code:Model"]) == 0
    assert "blocks.0.mlp" in capsys.readouterr().out
    assert cli.main(["plan", "--model", "own_code:nothing"]) == 1
    assert "Name a class or function" in capsys.readouterr().err
    assert not Path("run.zarr").exists()
