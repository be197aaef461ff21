"""`explain` finds one sample of random tokens in a LoRA fine-tune of distilgpt2 on padded text."""

import copy
import json
import random
import re
import warnings
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from lightning_tap import TapWarning
from lightning_tap.cli import main
from lightning_tap.huggingface import TapCallback
from tests.support.checks import ROOT

NAME = "distilbert/distilgpt2"
SEEDS = range(2501, 2506)
"""These were fixed before any was run. Use others to work on `explain`."""


@pytest.fixture(scope="module")
def pretrained():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} can't be had: {error}")
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z, ]{25,100}\.", text)))
    return tokenizer, model, tokenizer(sentences).input_ids


def fine_tune(path, pretrained, seed, samples=24, batch_size=4):
    """Record one epoch, and return the id of the sample whose tokens were replaced."""
    tokenizer, base, sentences = pretrained
    rng = random.Random(seed)
    data = [{"input_ids": ids, "idx": n} for n, ids in enumerate(rng.sample(sentences, samples))]
    bad = rng.choice(data)
    bad["input_ids"] = [rng.randrange(tokenizer.eos_token_id) for _ in bad["input_ids"]]
    tap = TapCallback.from_yaml(ROOT / "configs/spikes.yaml", path=path, mask="attention_mask")

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            logits, labels = outputs.logits.detach()[:, :-1], inputs["labels"][:, 1:]
            tap.save("sample_loss", torch.stack([*map(cross_entropy, logits, labels)]))
            return (loss, outputs) if return_outputs else loss

    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        learning_rate=1e-3,
        remove_unused_columns=False,
        save_strategy="no",
        use_cpu=True,
        seed=seed,
    )
    Trainer(
        peft.get_peft_model(copy.deepcopy(base), config),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        data,
        callbacks=[tap],
    ).train()
    return bad["idx"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_the_sample_is_named_first_with_no_step_given(path, pretrained, seed, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bad = fine_tune(path, pretrained, seed)
    (line,) = [str(each.message) for each in caught if each.category is TapWarning]
    assert "more that a pattern selected: the layer was never called" in line
    capsys.readouterr()
    assert main(["explain", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"][0]["samples"][0]["id"] == bad
