"""A small LightningModule that keeps its own account of training, as the oracle."""

import copy
from collections import OrderedDict, defaultdict

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.checks import assert_same_tree


def network():
    """Return the same small network each time."""
    torch.manual_seed(0)

    def block():
        mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        return nn.Sequential(OrderedDict(norm=nn.LayerNorm(8), mlp=mlp, drop=nn.Dropout(0.1)))

    stem = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    blocks = nn.Sequential(block(), block())
    return nn.Sequential(OrderedDict(stem=stem, blocks=blocks, head=nn.Linear(8, 2)))


def loader(samples=22, batch_size=4, seed=1, **options):
    """The last batch is short."""
    generator = torch.Generator().manual_seed(seed)
    tensors = (
        torch.randn(samples, 4, generator=generator),
        torch.randn(samples, 2, generator=generator),
    )
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


class Steps:
    """`seen[stream]` lists what each step should have recorded, found with no hook."""

    def __init__(self):
        super().__init__()
        for name, child in network().named_children():
            self.add_module(name, child)
        self.seen = defaultdict(list)
        self._kept = {}

    def forward(self, x):
        self._kept = {"stem": self.stem(x)}
        self._kept["blocks.0"] = self.blocks[0](self._kept["stem"])
        self._kept["blocks.1"] = self.blocks[1](self._kept["blocks.0"])
        self._kept["head"] = self.head(self._kept["blocks.1"])
        return self._kept["head"]

    def note(self, stream, value):
        if not self.trainer.sanity_checking:
            self.seen[stream].append(copy.deepcopy(value))

    def step(self, stage, batch):
        self.note(f"{stage}/state_dict", dict(self.state_dict()))
        self.note(f"{stage}/batch", batch)
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        for name, output in self._kept.items():
            self.note(f"{stage}/output/{name}", output.detach())
            if output.requires_grad:
                output.retain_grad()
        self.note(f"{stage}/loss/loss", loss.detach())
        return loss

    def training_step(self, batch, batch_idx):
        self.note("train/optimizer", self.trainer.optimizers[0].state_dict())
        return self.step("train", batch)

    def on_after_backward(self):
        for name, output in self._kept.items():
            self.note(f"train/output_grad/{name}", output.grad)

    def on_before_optimizer_step(self, optimizer):
        self.note("train/param_grad", {name: p.grad for name, p in self.named_parameters()})

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self._kept = {}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step("val", batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return {"loss": self.step("test", batch)}

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.step("predict", batch)
        return self._kept["head"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8], 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Steps, lightning.LightningModule):
    pass


class Scaled(Model):
    """Keeps the gradients of its head with the loss scale taken out."""

    def __init__(self, fused):
        super().__init__()
        self.fused = fused

    def on_after_backward(self):
        scale = self.trainer.precision_plugin.scaler.get_scale()
        self.note("scale", scale)
        self.note("output_grad", self._kept["head"].grad.float() / scale)
        self.note("param_grad", self.head.bias.grad / scale)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, fused=self.fused)


def trainer(*callbacks, package=lightning, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any("ModelCheckpoint" in type(callback).__name__ for callback in callbacks)
    length = {} if "max_steps" in options else {"max_epochs": 1}
    defaults = {**quiet, **length, "enable_checkpointing": saves, "accelerator": "cpu"}
    return package.Trainer(callbacks=list(callbacks), **{**defaults, **options})


EVERYTHING = [
    {"layers": ["blocks.*", "head"], "record": ["input", "output", "input_grad", "output_grad"]},
    {"layers": "stem", "record": ["output", "output_grad"]},
    {"layers": "self", "record": ["state_dict", "optimizer", "param_grad"]},
    {"record": ["batch", "loss"]},
]


def assert_run_matches(run, seen):
    """Compare a recording of EVERYTHING with a model's own account of the same steps."""
    steps = range(len(seen["train/loss/loss"]))
    assert len(steps) > 0
    layers = ["stem", "blocks.0", "blocks.1", "head"]
    for step in steps:
        for kind in ("", "_grad"):
            for layer, following in zip(layers, [*layers[1:], None], strict=True):
                expected = seen[f"train/output{kind}/{layer}"][step]
                assert_same_tree(run[f"train/output{kind}/{layer}"].tensor(step), expected)
                if following:
                    assert_same_tree(run[f"train/input{kind}/{following}"].tensor(step), expected)
        for name, gradient in seen["train/param_grad"][step].items():
            assert_same_tree(run[f"train/param_grad/{name}"].tensor(step), gradient)
        assert_same_tree(run["train/loss/loss"].tensor(step), seen["train/loss/loss"][step])
        assert_same_tree(run.state_dict(step), seen["train/state_dict"][step])
        assert_same_tree(run.optimizer_state_dict(step), seen["train/optimizer"][step])
        assert_same_tree(run.batch(step), seen["train/batch"][step])
    assert run["train/output/head"].steps == list(steps)
