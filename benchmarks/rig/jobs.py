"""The training that is recorded: a byte-level transformer on Python's own help texts."""

from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import nn

PARTS = ("norm1", "qkv", "proj", "norm2", "up", "act", "down")
KINDS = ("output", "output_grad")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = max(4, width // 64)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.act = nn.GELU()

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.embedding = nn.Embedding(job.vocabulary, job.width)
        self.positions = nn.Parameter(torch.randn(job.time, job.width))
        self.blocks = nn.Sequential(*(Block(job.width) for _ in range(job.blocks)))
        self.head = nn.Linear(job.width, job.vocabulary)

    def forward(self, text):
        logits = self.head(self.blocks(self.embedding(text[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


@dataclass(frozen=True)
class Job:
    """A model and its data, and which outputs and gradients are recorded of it."""

    batch: int
    time: int
    width: int
    blocks: int
    steps: int
    vocabulary: int = 256
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    chosen: tuple[str, ...] = ()
    every: int = 1
    learning_rate: float = 1e-4
    warm_up: int = 0
    """How many of the steps come before the steady state."""

    @property
    def layers(self):
        return self.chosen or [f"blocks.{b}.{part}" for b in range(self.blocks) for part in PARTS]

    @property
    def due(self):
        return range(0, self.steps, self.every)

    def build(self):
        """Return the same model, optimizer and batches each time."""
        torch.manual_seed(0)
        with torch.device(self.device):
            model = Transformer(self).to(self.dtype)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.learning_rate, fused=True)
        windows = _text().unfold(0, self.time + 1, 1)
        batches = windows[torch.randint(len(windows), (self.steps, self.batch))]
        return model, optimizer, batches.to(self.device)

    def synchronize(self):
        if self.device == "cuda":
            torch.cuda.synchronize()


LARGE = Job(batch=8, time=128, width=256, blocks=2, steps=20)
SMALL = Job(batch=2, time=16, width=64, blocks=8, steps=200)


@cache
def _text():
    return torch.tensor(list("\n".join(topics.values()).encode()))
