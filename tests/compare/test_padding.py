"""Eager attention and SDPA give unrelated values at left padding, and the same values elsewhere."""

import pytest
import torch

from lightning_tap import Recorder, compare

transformers = pytest.importorskip("transformers")


def train(path, attention, epsilon=1e-6, **rule):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=40, num_hidden_layers=2, attn_implementation=attention, **sizes
        )
    )
    model.model.layers[1].input_layernorm.variance_epsilon = epsilon
    tokens, mask = torch.randint(3, 40, (3, 7)), torch.ones(3, 7, dtype=torch.long)
    labels = tokens.clone()
    mask[1, :3], labels[1, :4] = 0, -100
    batch = {"input_ids": tokens * mask, "attention_mask": mask, "labels": labels}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rules = [{"layers": "model.layers.*.*", **rule}, {"record": "batch"}]
    with Recorder(model, path, rules=rules, optimizers=optimizer, quiet=True) as recorder:
        for _ in range(2):
            with recorder.step(batch):
                optimizer.zero_grad()
                model(**batch).loss.backward()
                optimizer.step()
    return path


def test_a_difference_at_the_padding_is_noted_and_the_bug_behind_it_is_found():
    result = compare(train("eager", "eager"), train("sdpa", "sdpa"))
    note = "train/output/model.layers.0.self_attn differs only at the padding"
    assert result.verdict == "rounding" and note in result.notes[0]
    result = compare("eager", train("buggy", "sdpa", epsilon=1e-5))
    assert (result.first.step, result.first.stream) == (
        (0, "train/output/model.layers.1.input_layernorm")
    )
    assert note in result.notes[0]
