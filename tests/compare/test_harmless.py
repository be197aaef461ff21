"""Harmless changes raise no alarm. benchmarks/divergence.py runs more seeds of them."""

from functools import partial

import pytest
import torch

from lightning_tap import ActivationTap, DataSaver, Recorder, TapError, compare, open_run
from tests.compare.bugs import BUGS, at
from tests.compare.training import BLOCKS, FINGERPRINTS, LATE, WHOLE, train
from tests.support import models
from tests.support.checks import run_python


def assert_rounding(*runs):
    result = compare(*runs)
    assert result.verdict == "rounding", result
    return result


def test_a_rerun_is_identical(reference):
    result = compare(reference, train("b", steps=LATE + 2))
    assert (result.verdict, result.first, result.unpaired) == ("identical", None, [])


def test_reordered_sums_although_adam_turns_them_into_more_than_a_tanh_gelu(reference):
    table = assert_rounding(reference, train("b", pieces=2, steps=LATE + 2)).to_pandas()
    assert table[table.name == "blocks.0.attention.k.bias"].error.max() > 2e-4
    assert table.error.median() < 1e-6


@pytest.mark.parametrize("seed", [101])
@pytest.mark.parametrize(("model", "rules"), [("gelu", FINGERPRINTS), ("conv", WHOLE)])
def test_reordered_sums_and_bfloat16(model, rules, seed):
    run = partial(train, seed=seed, model=model, rules=rules, steps=6)
    assert_rounding(run("a"), run("b", pieces=2))
    assert_rounding("a", run("c", autocast=True))


def test_float32_tensors_that_were_computed_in_bfloat16():
    a, b = train("a", rules=BLOCKS, steps=2), train("b", rules=BLOCKS, steps=2, autocast=True)
    assert open_run(b)["train/output/blocks.0"].tensor(0).dtype is torch.float32
    assert assert_rounding(a, b).to_pandas().error.min() > 1e-4


def test_a_relu_that_rounding_switches():
    def nudge(sign):
        """Put one input of a ReLU just above or just below zero."""

        def hook(module, inputs, output):
            output.data[2, 3, 5] = sign * 1e-8

        return at(0, lambda training: training.model.blocks[1].up.register_forward_hook(hook))

    run = partial(train, model="relu", steps=4)
    result = assert_rounding(run("a", bug=nudge(1)), run("b", bug=nudge(-1), pieces=2))
    assert "train/output_grad/blocks.1.up has an error" in result.notes[0]
    assert "ReLU" in result.notes[0]


def record_a_drift(path, error, wrong_label=False):
    """Record 20 steps, in each of which the output's error is twice what it was before."""
    x, noise = torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Identity()
    with Recorder(model, path, layers="self", record=["output", "batch"], quiet=True) as recorder:
        for step in range(20):
            with recorder.step({"y": torch.tensor([wrong_label and step == 19])}):
                model(x + error * 2**step * noise if step < 18 or not error else noise)
    return path


def test_amplified_rounding_ends_the_comparison_but_for_the_data():
    result = assert_rounding(record_a_drift("a", 0), record_a_drift("b", 1e-6))
    assert result.incomparable_from == 17  # the first step with an error above 0.1
    assert "From step 17 on" in str(result) and result.to_pandas().error.max() > 1
    first = compare("a", record_a_drift("c", 1e-6, wrong_label=True)).first
    assert (first.step, first.cause) == (19, "data")


def save_a_jump(path, drift, growth, error):
    """Save 15 steps whose error doubles up to `drift`, then one with `growth` and `error`."""
    x, noise = torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0))
    with DataSaver(path, quiet=True) as saver:
        for halvings in reversed(range(15)):
            saver.save({"x": x + drift / 2**halvings * noise})
        saver.save({"x": growth * (x + error * noise)})
    return path


@pytest.mark.parametrize(
    ("drift", "growth_a", "growth_b", "error", "verdict"),
    [
        pytest.param(3e-6, 5, 5, 1e-4, "rounding", id="the errors grow as a blow-up begins"),
        pytest.param(3e-6, 1e4, 1e4, 1e-3, "rounding", id="the errors grow in a blow-up"),
        pytest.param(3e-6, 1, 1, 1e-4, "diverged", id="only the errors grow"),
        pytest.param(3e-6, 1e4, 1e4, 1e-1, "diverged", id="a gross error in a blow-up"),
        pytest.param(0.0, 1e4, 1e4, 1e-4, "diverged", id="no error had built up"),
        pytest.param(3e-3, 1e4, 1, 3e-3, "diverged", id="only A blows up"),
        pytest.param(3e-3, 1, 1e4, 3e-3, "diverged", id="only B blows up"),
    ],
)
def test_errors_may_grow_with_the_activations_of_both_runs(
    drift, growth_a, growth_b, error, verdict
):
    result = compare(save_a_jump("a", 0, growth_a, 0), save_a_jump("b", drift, growth_b, error))
    assert result.verdict == verdict, result
    assert verdict == "rounding" or result.first.step == 15


def test_a_resume_against_an_unbroken_run_and_against_its_own_first_attempt(reference):
    resumed = train("b", steps=LATE + 2, resume_at=LATE - 1)
    assert compare(reference, resumed).verdict == "identical"
    assert compare(open_run(resumed, attempt=0), resumed).verdict == "identical"
    run = partial(train, rules=FINGERPRINTS, steps=LATE + 2, resume_at=LATE - 1, pieces=2)
    assert_rounding(open_run(run("c"), attempt=0), "c")
    bug = BUGS["tanh GELU, late"]
    result = compare(open_run(run("d", bug=bug.plant), attempt=0), "d")
    assert (result.first.step, result.first.stream) == (LATE, f"{bug.stream}@fingerprint")
    assert result.paths[0].endswith("d (attempt 0)")


def test_two_attempts_are_compared_on_the_steps_that_they_share():
    resumed = train("a", rules=BLOCKS, steps=6, resume_at=1)
    result = compare(open_run(resumed, attempt=0), resumed)
    assert result.verdict == "identical"
    assert {(each.run, each.first_step, each.last_step) for each in result.unpaired} == {
        ("B", 3, 5)
    }


def test_attempts_that_share_no_step_are_an_error():
    for _ in range(2):
        train("a", rules=BLOCKS, steps=1, mode="append")
    with pytest.raises(TapError, match="did not both run any step"):
        compare(open_run("a", attempt=0), "a")


@pytest.mark.slow
def test_two_ranks_against_one(reference):
    code = f"""
        from tests.compare.bugs import BUGS
        from tests.compare.training import *
        from tests.support.ranks import fork_ranks

        def work(rank):
            train("halves", steps={LATE + 2})
            train("interleaved", steps=3, interleaved=True, sample_id="idx")
            train("no ids", steps=1, interleaved=True)
            train("buggy", steps=1, bug=BUGS["tanh GELU in backward alone"].plant)

        torch.optim.AdamW([torch.ones(1)])  # imports much, once for both ranks
        fork_ranks(work, 2)
    """
    run_python(code)
    result = assert_rounding(reference, "halves")
    assert not result.unpaired and "each activation gradient is 2 times A's" in result.notes[0]
    assert_rounding("halves", reference)
    result = assert_rounding(train("ids", steps=3, sample_id="idx"), "interleaved")
    assert "paired by sample_id" in str(result)
    first = compare(reference, "no ids").first
    assert first.cause == "data" and "record sample_id" in first.meaning
    assert compare(reference, "buggy").first.stream == BUGS["tanh GELU in backward alone"].stream


@pytest.mark.slow
def test_compiled_against_eager():
    run = partial(train, rules=[*BLOCKS, {"layers": "self", "record": "state_dict"}], steps=4)
    assert not assert_rounding(
        run("a", model="conv"), run("b", model="conv", compiled=True)
    ).unpaired


def test_a_trainer_in_mixed_precision_with_validation_and_dropout():
    def fit(path, **options):
        rules = [*models.EVERYTHING, {"layers": ["stem", "blocks.*"], "stages": "val"}]
        tap = ActivationTap(path, rules=rules, quiet=True)
        trainer = models.trainer(tap, max_epochs=2, num_sanity_val_steps=0, **options)
        trainer.fit(models.Model(), models.loader(16), models.loader(8))
        return path

    table = assert_rounding(fit("a"), fit("b", precision="bf16-mixed")).to_pandas()
    steps = list(dict.fromkeys(zip(table.stage, table.step, strict=True)))
    assert steps[3:7] == [("train", 3), ("val", 0), ("val", 1), ("train", 4)]
