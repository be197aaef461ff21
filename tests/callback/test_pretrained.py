"""Fine-tuning real models: the records equal transformers' own hidden states and their `.grad`."""

import copy
import re
from pydoc_data.topics import topics

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_tap import ActivationTap, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree
from tests.support.gpu import World

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def load(kind, name):
    try:
        return getattr(transformers, kind).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} can't be had: {error}")


def texts(name, lengths=(5, 9, 40, 3, 7, 16)):
    """Batches of two real texts of so many words, each batch padded to its own length."""
    tokenizer = load("AutoTokenizer", name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    words = topics["assignment"].split()
    samples = [" ".join(words[100 * n :][:length]) for n, length in enumerate(lengths)]
    batches = [
        dict(tokenizer(samples[n : n + 2], padding=True, return_tensors="pt"))
        for n in range(0, len(samples), 2)
    ]
    assert len({batch["input_ids"].shape for batch in batches}) == len(batches)
    return [
        {**b, "labels": b["input_ids"].masked_fill(b["attention_mask"] == 0, -100)} for b in batches
    ]


def images(name):
    return [
        {"pixel_values": torch.randn(n, 3, 224, 224), "labels": torch.arange(n)} for n in (2, 1)
    ]


class FineTuning(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.states = net.train(), []

    def training_step(self, batch):
        output = self.net(**batch, output_hidden_states=True)
        states = (
            output.get("hidden_states")
            or output.encoder_hidden_states[1:] + output.decoder_hidden_states[1:]
        )
        for state in states:
            state.retain_grad()
        self.states.append(states)
        return output.loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def t5_stack(name):
    return [*(f"{name}.block.{n}" for n in range(5)), f"{name}.dropout"]


# The class, the batches, and the layer that gives each hidden state.
MODELS = {
    "distilbert/distilgpt2": (
        "AutoModelForCausalLM",
        texts,
        ["transformer.drop", *(f"transformer.h.{n}" for n in range(5)), "transformer.ln_f"],
    ),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        images,
        ["resnet.embedder", *(f"resnet.encoder.stages.{n}" for n in range(4))],
    ),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        texts,
        t5_stack("encoder") + t5_stack("decoder"),
    ),
    "google-bert/bert-base-uncased": (
        "AutoModelForMaskedLM",
        texts,
        ["bert.embeddings", *(f"bert.encoder.layer.{n}" for n in range(12))],
    ),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        images,
        ["vit.embeddings", *(f"re:vit\\.(encoder\\.layer|layers)\\.{n}" for n in range(12))],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_fine_tuning(path, name):
    kind, make_batches, layers = MODELS[name]
    batches = make_batches(name)
    patterns = [
        f"re:net\\.{layer[3:]}" if layer.startswith("re:") else f"net.{layer}" for layer in layers
    ]

    def fit(*callbacks):
        model = FineTuning(load(kind, name))
        torch.manual_seed(0)
        models.trainer(*callbacks).fit(model, DataLoader(batches, batch_size=None))
        return model

    rules = [
        {"layers": patterns, "record": ["output", "output_grad"]},
        {"layers": "net", "tensors": "logits"},
        {"record": "batch"},
    ]
    model, run = fit(ActivationTap(path, rules=rules)), open_run(path)
    assert_same_tree(model.state_dict(), fit().state_dict())
    modules = [module for module, _ in model.named_modules()]
    for place, pattern in enumerate(patterns):
        (layer,) = [m for m in modules if re.fullmatch(pattern.removeprefix("re:"), m)]
        for step, states in enumerate(model.states):
            assert len(states) == len(layers)
            last = run[f"train/output/{layer}"].select(step=step).index["call"][-1]
            assert_same(run[f"train/output/{layer}"].tensor(step, call=last), states[place], layer)
            gradient = run[f"train/output_grad/{layer}"].tensor(step, call=last)
            assert_same(gradient, states[place].grad, layer)
    assert run["train/output/net@logits"].steps == list(range(len(batches)))
    assert_same_tree([run.batch(step) for step in range(len(batches))], batches)


class Accounting(FineTuning):
    """Keeps its own account of the states and the parameters' gradients too."""

    def __init__(self, net):
        super().__init__(net)
        self.account = []

    def on_train_batch_start(self, batch, batch_idx):
        optimizer = self.trainer.optimizers[0]
        self.account.append(copy.deepcopy([self.state_dict(), optimizer.state_dict()]))

    def on_before_optimizer_step(self, optimizer):
        self.account[-1].append({name: p.grad.clone() for name, p in self.named_parameters()})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


@pytest.fixture(scope="module")
def untapped():
    """The final weights of a run without the tap, by accelerator."""
    return {}


@pytest.mark.parametrize(
    "device", ["cpu", "simulated gpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_distilgpt2_in_bfloat16_is_recorded_bit_for_bit(monkeypatch, path, untapped, device):
    name, accelerator = "distilbert/distilgpt2", "cuda" if device == "cuda" else "cpu"
    kind, _, layers = MODELS[name]
    batches = texts(name, (2, 3, 2, 5))  # few, since most CPUs are very slow in bfloat16

    def fit(*callbacks):
        model = Accounting(load(kind, name))
        model.net.set_attn_implementation("eager")  # the fused kernels' backward is not repeatable
        torch.manual_seed(0)
        options = {"precision": "bf16-true", "gradient_clip_val": 1, "accelerator": accelerator}
        trainer = models.trainer(*callbacks, devices=1, **options)
        trainer.fit(model, DataLoader(batches, batch_size=None))
        return model

    rules = [
        {"layers": [f"net.{layer}" for layer in layers], "record": ["output", "output_grad"]},
        {"layers": "self", "record": ["state_dict", "optimizer", "param_grad"]},
    ]
    if accelerator not in untapped:
        untapped[accelerator] = {key: value.cpu() for key, value in fit().state_dict().items()}
    world = World(monkeypatch, 0) if device == "simulated gpu" else None
    model, run = fit(ActivationTap(path, rules=rules)), open_run(path)
    assert not world or world.allocations["pinned"]
    assert_same_tree(untapped[accelerator], dict(model.state_dict()))
    assert len(model.account) == len(batches)
    for step, (weights, optimizer, gradients) in enumerate(model.account):
        assert_same_tree(run.state_dict(step), weights)
        assert_same_tree(run.optimizer_state_dict(step), optimizer)
        for key, gradient in gradients.items():
            assert_same_tree(run[f"train/param_grad/{key}"].tensor(step), gradient, key)
        for layer, state in zip(layers, model.states[step], strict=True):
            assert state.dtype is torch.bfloat16
            assert_same_tree(run[f"train/output/net.{layer}"].tensor(step), state, layer)
            assert_same_tree(run[f"train/output_grad/net.{layer}"].tensor(step), state.grad, layer)
