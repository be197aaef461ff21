"""Small trainings to compare: with harmless changes, and with planted bugs.

The tests use a few seeds of each, and benchmarks/divergence.py sweeps over many.
"""

import copy
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from lightning_tap import Recorder

VOCABULARY, TIME, WIDTH, BATCH = 32, 8, 32, 8
LATE = 4
"""The step at which the bugs set in that are not there from the start."""

ACTIVATIONS = {"layers": "**", "exclude": "self", "record": ["output", "output_grad"]}
PARAMETERS = {"layers": "self", "record": ["state_dict", "param_grad"]}
WHOLE = [ACTIVATIONS, PARAMETERS, {"record": ["batch", "loss"]}]
BLOCKS = [{**ACTIVATIONS, "layers": "blocks.*"}]
FINGERPRINTS = [{**ACTIVATIONS, "reduce": "fingerprint"}]


class Linear(nn.Linear):
    """With `pieces` above 1, it adds up the same products in another order."""

    pieces = 1

    def forward(self, x):
        if self.pieces == 1:
            return super().forward(x)
        pairs = zip(x.chunk(self.pieces, -1), self.weight.chunk(self.pieces, -1), strict=True)
        return sum(functional.linear(*pair) for pair in pairs) + self.bias


class Attention(nn.Module):
    """The true gradient of the key's bias is zero, in a layer of its own or in a fused one."""

    def __init__(self, is_fused):
        super().__init__()
        widths = {"qkv": 3 * WIDTH} if is_fused else dict.fromkeys("qkv", WIDTH)
        for name, width in widths.items():
            self.add_module(name, Linear(WIDTH, width))
        self.out = Linear(WIDTH, WIDTH)
        self.is_fused, self.scale = is_fused, (WIDTH / 4) ** -0.5

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1) if self.is_fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, activation, is_fused):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention(is_fused)
        self.norm2, self.up = nn.LayerNorm(WIDTH), Linear(WIDTH, 4 * WIDTH)
        self.act, self.down = activation(), Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, activation=nn.GELU):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(TIME, WIDTH) / 10)
        self.blocks = nn.Sequential(Block(activation, False), Block(activation, True))
        self.head = Linear(WIDTH, VOCABULARY)

    def forward(self, batch):
        logits = self.head(self.blocks(self.embedding(batch["x"]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), batch["y"].flatten())


class ConvNet(nn.Module):
    """Its ReLUs and pooling can switch, and the biases before BatchNorm have no true gradient."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 64)
        self.blocks = nn.Sequential(self._block(TIME), self._block(32), nn.MaxPool2d(2))
        self.head = Linear(32 * 16, TIME * VOCABULARY)

    def _block(self, channels):
        return nn.Sequential(nn.Conv2d(channels, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())

    def forward(self, batch):
        images = self.embedding(batch["x"]).unflatten(-1, (8, 8))
        if self.head.pieces > 1:  # another kernel, which sums in another order
            images = images.contiguous(memory_format=torch.channels_last)
        logits = self.head(self.blocks(images).flatten(1))
        return functional.cross_entropy(logits.view(-1, VOCABULARY), batch["y"].flatten())


MODELS = {"gelu": Transformer, "relu": lambda: Transformer(nn.ReLU), "conv": ConvNet}


def batch_at(seed, step):
    """Each token is the one before plus a stride, so there is something to learn."""
    generator = torch.Generator().manual_seed(1000 * seed + step)
    start, stride = torch.randint(VOCABULARY, (2, BATCH, 1), generator=generator)
    text = (start + stride % 4 * torch.arange(TIME + 1)) % VOCABULARY
    return {"x": text[:, :-1], "y": text[:, 1:], "idx": BATCH * step + torch.arange(BATCH)}


@dataclass
class Training:
    """What a bug may change. It is called with this before each step."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0
    batch: dict | None = None


def train(
    path,
    seed=0,
    *,
    rules=WHOLE,
    steps=8,
    model="gelu",
    pieces=1,
    bug=None,
    autocast=False,
    compiled=False,
    interleaved=False,
    resume_at=None,
    optimizer=torch.optim.AdamW,
    lr=1e-3,
    **settings,
):
    """Record a training, and return its path.

    Under torch.distributed, the ranks share each batch: in halves, or `interleaved`. With
    `resume_at`, a first attempt runs two steps past that checkpoint, and a second resumes from it.
    `pieces`, `compiled` and `bug` then hold for the second alone.
    """

    def attempt(stop, pieces, compiled, bug, checkpoint=None):
        torch.manual_seed(seed)
        net = MODELS[model]()
        for layer in net.modules():
            if isinstance(layer, Linear):
                layer.pieces = pieces
        training = Training(net, optimizer(net.parameters(), lr=lr))
        if checkpoint:
            net.load_state_dict(checkpoint["model"])
            training.optimizer.load_state_dict(checkpoint["optimizer"])
        forward = nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net
        forward = torch.compile(forward) if compiled else forward
        resume = checkpoint and checkpoint["recorder"]
        options = {"rules": rules, "optimizers": training.optimizer, "quiet": True, **settings}
        with Recorder(net, path, resume=resume, **options) as recorder:
            for step in range(resume_at if checkpoint else 0, stop):
                if step == resume_at and not checkpoint:
                    parts = {"model": net, "optimizer": training.optimizer, "recorder": recorder}
                    saved = copy.deepcopy({key: part.state_dict() for key, part in parts.items()})
                training.step, training.batch = step, _share(batch_at(seed, step), interleaved)
                if bug:
                    bug(training)
                with recorder.step(training.batch):
                    training.optimizer.zero_grad()
                    with torch.autocast("cpu", torch.bfloat16) if autocast else ExitStack():
                        loss = forward(training.batch)
                    recorder.loss(loss)
                    loss.backward()
                    training.optimizer.step()
        return saved if resume_at and not checkpoint else None

    checkpoint = attempt(resume_at + 2, 1, False, None) if resume_at else None
    attempt(steps, pieces, compiled, bug, checkpoint)
    return path


def _share(batch, interleaved):
    if not dist.is_initialized():
        return batch
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return {k: v[rank::ranks] if interleaved else v.chunk(ranks)[rank] for k, v in batch.items()}
