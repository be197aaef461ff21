"""What counts as a loss spike, on real and on made-up loss curves."""

import math
import random
from functools import cache
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

from lightning_tap.read.spikes import SpikeDetector


def spikes(losses, deviations=10.0):
    detector = SpikeDetector(deviations)
    return [step for step, loss in enumerate(losses) if detector.update(loss)]


def fit(model, learning_rate, loss_of_batch, steps):
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of_batch()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@cache
def language_model(tokens):
    """Predict the next byte of real text from the three before it."""
    torch.manual_seed(0)
    text = torch.tensor(list(topics["specialnames"].encode())).unfold(0, 4, 1)
    model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), nn.Linear(48, 256))

    def loss():
        batch = text[torch.randint(len(text), (tokens,))]
        return nn.functional.cross_entropy(model(batch[:, :3]), batch[:, 3])

    return fit(model, 3e-3, loss, 300)


@cache
def classifier(batch_size):
    """The loss falls to almost zero, and hard batches are many times the typical one."""
    torch.manual_seed(0)
    centers = torch.randn(5, 10)
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 5))

    def loss():
        labels = torch.randint(5, (batch_size,))
        inputs = centers[labels] + 0.7 * torch.randn(batch_size, 10)
        return nn.functional.cross_entropy(model(inputs), labels)

    return fit(model, 3e-3, loss, 600)


@pytest.mark.parametrize(
    ("train", "size"),
    [(language_model, 16), (language_model, 512), (classifier, 4), (classifier, 32)],
)
def test_the_noise_of_real_training_is_no_spike(train, size):
    assert spikes(train(size)) == []


@pytest.mark.parametrize("step", [12, 30, 60, 95, 250])
def test_a_spike_in_real_training_is_found_once(step):
    for curve, jump in ((language_model(512), 3), (classifier(32), 3)):
        losses = list(curve)
        for later in range(10):
            losses[step + later] += jump * 0.7**later
        assert spikes(losses) == [step]


def test_a_jump_from_3_6_to_5_6_is_a_spike_while_the_loss_falls():
    losses = list(language_model(512))
    step = next(step for step, loss in enumerate(losses) if loss < 3.6)
    assert step < 100
    losses[step] = 5.6
    assert spikes(losses) == [step]


def test_a_corrupted_sample_in_a_noisy_fine_tune_takes_a_lower_setting():
    """These are distilgpt2's losses on batches of 4 x 48 tokens. One of the last is random."""
    losses = [3.7, 4.55, 4.31, 3.89, 3.82, 4.23, 4.04, 3.54, 3.02, 3.56, 3.97, 3.82, 4.24, 3.98]
    losses += [3.67, 3.84, 3.95, 3.61, 3.11, 3.64, 5.93, 3.57]
    assert (spikes(losses, deviations=5), spikes(losses)) == ([20], [])


@pytest.mark.parametrize("step", [10, 20, 50, 150])
def test_the_same_jump_on_a_straight_fall(step):
    losses = [3.6 + 4 * (step - earlier) / step / 2 for earlier in range(step + 5)]
    losses[step] = 5.6
    assert spikes(losses) == [step]
    assert spikes(losses, deviations=20) == []


@pytest.mark.parametrize(
    "after",
    [lambda step: 6, lambda step: 2 + 6 * 0.9**step, lambda step: 2 * 1.15 ** min(step, 40)],
    ids=["a new level", "a slow recovery", "a divergence over many steps"],
)
def test_a_lasting_rise_is_one_spike(after):
    chance = random.Random(0)
    losses = [level * chance.gauss(1, 0.05) for level in [2] * 50 + [*map(after, range(150))]]
    (step,) = spikes(losses)
    assert 50 <= step < 56


@pytest.mark.parametrize(
    "trend",
    [lambda s: 0, lambda s: -s / 20, lambda s: s / 20, lambda s: 50 * math.exp(-s / 5)],
    ids=["around zero", "falling through zero", "rising", "a steep fall that flattens"],
)
def test_no_trend_turns_noise_into_a_spike(trend):
    chance = random.Random(0)
    for _ in range(5):
        assert spikes([1 + trend(step) + chance.gauss(0, 0.5) for step in range(150)]) == []
    assert spikes([0.0] * 20) == []
