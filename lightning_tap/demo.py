"""The demo: a byte-level transformer learns Python's own help texts, with a tap on it."""

import logging
import warnings
from importlib.util import find_spec
from pydoc_data.topics import topics

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_tap import ActivationTap, open_run
from lightning_tap.analysis import summary
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.run import reader_of

PATH = "demo.zarr"

_WIDTH, _CONTEXT, _BLOCKS = 64, 64, 2
_STEPS, _BATCH_SIZE = 101, 16
_SAMPLES = [
    "train/output/blocks.1",
    "train/output_grad/blocks.1",
    "train/output/blocks.1.qkv@stats",
    "train/state_dict/head.weight",
    "train/param_grad/head.weight",
    "train/batch/0",
    "train/loss/loss",
]
_WATCHED = ["embedding", "blocks.*.qkv", "blocks.*.mlp.*", "head"]


class Block(nn.Module):
    """Causal attention and an MLP, each around a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(_WIDTH)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mlp_norm = nn.LayerNorm(_WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.mlp(self.mlp_norm(x))


class ByteModel(lightning.LightningModule):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(_CONTEXT, _WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(_BLOCKS)))
        self.head = nn.Linear(_WIDTH, 256)

    def training_step(self, text: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embedding(text[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    def train_dataloader(self) -> DataLoader[Tensor]:
        text = torch.tensor(list("\n".join(topics.values()).encode()))
        windows = text.unfold(0, _CONTEXT + 1, _CONTEXT)
        return DataLoader(list(windows), _BATCH_SIZE, shuffle=True)  # type: ignore[arg-type]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


def train() -> None:
    """Train and record. An earlier demo's run is replaced."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more are no faster for so small a model, and slow on a busy machine
    tap = ActivationTap(
        PATH,
        mode="overwrite",
        rules=[
            {"layers": "blocks.*", "record": ["output", "output_grad"]},
            {"layers": _WATCHED, "record": ["output", "output_grad"], "reduce": "stats"},
            {"layers": "blocks.*.mlp.1", "record": "output", "every": 5},
            {"layers": "self", "record": ["state_dict", "param_grad"], "every": 5},
            {"record": ["batch", "loss"]},
        ],
    )
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(package).setLevel(logging.WARNING)
    with warnings.catch_warnings(), progress_bar("Training", _STEPS, in_bytes=False) as advance:
        warnings.filterwarnings("ignore", module="lightning[.]")
        trainer = lightning.Trainer(
            callbacks=[tap, LambdaCallback(on_train_batch_end=lambda *_: advance(1))],
            max_steps=_STEPS,
            devices=1,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(ByteModel())


def read_back() -> None:
    """Show a few things that the run can tell."""
    run = open_run(PATH)
    reader = reader_of(run)
    print(f"\n{PATH}: {summary.total(reader)}. Some of them:")
    rows = [summary.HEADS, *(summary.cells(summary.of(reader, name)) for name in _SAMPLES)]
    for name, steps, shape, *_, on_disk in rows:  # few enough columns for a narrow terminal
        print(f"{name:33}{steps:13}{shape:13}{on_disk:>10}")
    block = f"blocks.{_BLOCKS - 1}"
    print(
        f"\nRead back:\n{'step':>6} {'loss':>7} {'|output|':>10} {'|gradient|':>11}  (of {block})"
    )
    for step in range(0, _STEPS, 25):
        loss = run["train/loss/loss"].read(step)
        output = np.linalg.norm(run[f"train/output/{block}"].read(step))
        gradient = np.linalg.norm(run[f"train/output_grad/{block}"].read(step))
        print(f"{step:>6} {loss:>7.3f} {output:>10.1f} {gradient:>11.4f}")
    sample = bytes(run["train/batch/0"].read(0)[0].tolist()).decode(errors="replace")
    print(f"The first sample of step 0: {sample!r}")


def suggest() -> None:
    """Write the report, and print commands to try next. Each runs as it is, in this folder."""
    print(f"\nA report with plots: {open_run(PATH).report().absolute().as_uri()}")
    print("\nExplore the run in your browser:")
    if find_spec("bokeh") is None:
        print('  pip install "bokeh>=3.9,<4"')  # the extra `view`, from any folder
    print(f"  lightning-tap view {PATH}")
    print(f"List all its streams:\n  lightning-tap info {PATH}")
    print("Read a tensor in Python:")
    print("  from lightning_tap import open_run")
    print(f'  open_run("{PATH}")["{_SAMPLES[0]}"].read(50)')
