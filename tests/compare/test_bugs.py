"""Each planted bug is found at its step and place, on top of a harmless reordering of sums."""

from functools import partial

import pytest
import torch

from lightning_tap import compare
from tests.compare.bugs import BUGS, at, changing, in_optimizer, in_weight
from tests.compare.training import FINGERPRINTS, LATE, PARAMETERS, train


@pytest.fixture(scope="module")
def fingerprints(tmp_path_factory):
    torch.set_num_threads(1)
    return train(tmp_path_factory.mktemp("compare") / "a", rules=FINGERPRINTS, steps=LATE + 1)


@pytest.mark.parametrize("name", BUGS)
def test_from_whole_tensors(name, reference):
    bug = BUGS[name]
    result = compare(reference, train("b", pieces=2, bug=bug.plant, steps=bug.step + 1))
    assert result.verdict == "diverged"
    first = result.first
    assert (first.step, first.stream, first.cause) == (bug.step, bug.stream, bug.cause)
    assert first.error > 10 * first.expected
    assert bug.says in first.meaning


@pytest.mark.parametrize("name", [name for name, bug in BUGS.items() if bug.is_in_a_layer])
def test_from_fingerprints(name, fingerprints):
    bug = BUGS[name]
    other = train("b", rules=FINGERPRINTS, pieces=2, bug=bug.plant, steps=bug.step + 1)
    first = compare(fingerprints, other).first
    assert (first.step, first.stream) == (bug.step, f"{bug.stream}@fingerprint")


@pytest.mark.parametrize("reduce", [None, "fingerprint"])
def test_updates_tell_the_optimizer_from_other_code_that_sets_weights(reduce):
    rule = {
        "layers": "blocks.1",
        "record": ["state_dict", "param_grad", "update"],
        "reduce": reduce,
    }
    run = partial(train, rules=[rule], steps=4)
    first = compare(run("a"), run("b", pieces=2, bug=in_optimizer(2, lr=1.01e-3))).first
    assert (first.step, first.cause) == (2, "optimizer")
    assert first.stream.startswith("train/update/") and "1.01 times" in first.meaning
    bug = in_weight(3, "blocks.1.up.weight", lambda weight: weight.mul_(1.01))
    first = compare("a", run("c", pieces=2, bug=bug)).first
    assert (first.step, first.cause) == (3, "weights")
    assert "other than the optimizer changed blocks.1.up.weight" in first.meaning


def test_the_optimizers_settings_and_a_lost_state_after_a_resume():
    run = partial(train, rules=[{"layers": "self", "record": "optimizer"}], steps=4)
    first = compare(run("a"), run("b", pieces=2, bug=in_optimizer(2, weight_decay=0.1))).first
    assert (first.step, first.stream) == (2, "train/optimizer/@param_groups")
    assert "['weight_decay'] is 0.01 in A and 0.1 in B" in first.meaning

    def forget(training):
        training.optimizer.state[training.model.head.weight]["exp_avg"].zero_()

    first = compare("a", run("c", resume_at=2, bug=at(2, forget))).first
    assert (first.step, first.stream) == (2, "train/optimizer/head.weight@exp_avg")


def test_a_learning_rate_is_found_between_states_that_are_steps_apart():
    run = partial(train, rules=[{**PARAMETERS, "record": "state_dict", "every": 5}], steps=6)
    first = compare(run("a"), run("b", pieces=2, lr=1.1e-3)).first
    assert (first.step, first.cause) == (5, "optimizer")


def test_under_bfloat16_a_gross_bug_is_still_found(reference):
    bug = changing("blocks.1.up", lambda x, y: y * 1.2, only_at=2)
    result = compare(reference, train("b", autocast=True, bug=bug, steps=3))
    assert (result.first.step, result.first.stream) == (2, "train/output/blocks.1.up")
    assert "tolerances are those of bfloat16" in str(result)


def test_noise_sets_the_tolerances():
    def jitter(seed, size):
        generator = torch.Generator().manual_seed(seed)
        return changing(
            "blocks.0.up", lambda x, y: y + size * torch.randn(y.shape, generator=generator)
        )

    run = partial(train, rules=FINGERPRINTS, steps=3)
    a, b, noise = run("a"), run("b", bug=jitter(1, 1e-4)), run("noise", bug=jitter(2, 1e-4))
    assert compare(a, b).verdict == "diverged"
    assert compare(a, b, noise).verdict == "rounding"
    first = compare(a, run("worse", bug=jitter(1, 1e-2)), noise).first
    assert (first.step, first.stream) == (0, "train/output/blocks.0.up@fingerprint")


def test_noise_can_show_that_two_bfloat16_runs_should_be_closer_than_their_dtype_says():
    run = partial(train, rules=FINGERPRINTS, steps=1, autocast=True)

    def epsilon(value):
        return at(0, lambda training: setattr(training.model.blocks[1].norm2, "eps", value))

    a, b = run("a"), run("b", bug=changing("blocks.0.up", lambda x, y: y * 1.02))
    assert compare(a, b).verdict == "rounding"
    first = compare(a, b, noise=run("noise", bug=epsilon(2e-5))).first
    assert first.stream == "train/output/blocks.0.up@fingerprint"
