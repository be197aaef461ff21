"""`lightning-tap explain`, from a fine-tune with one corrupted sample down to its single rules."""

import json
import math
import re

import pytest
import torch
from torch import nn

from lightning_tap import Recorder, open_run
from lightning_tap.cli import main
from tests.analysis.test_report import Page
from tests.support.checks import ROOT, run_python

FINE_TUNE = """
    import sys, torch
    from pydoc_data.topics import topics
    from torch.utils.data import DataLoader, DistributedSampler
    from lightning_tap import ActivationTap
    from lightning_tap.demo import ByteModel
    from tests.support import models, ranks

    class Model(ByteModel):
        learning_rate = 5e-3

        def training_step(self, batch):
            return super().training_step(batch["text"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)

    torch.manual_seed(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    text = text.unfold(0, 65, 64)[torch.randperm(2000)]
    samples = [{"text": row, "idx": idx} for idx, row in enumerate(text)]
    models.trainer().fit(model := Model(), DataLoader(samples[1000:1640], 8))
    model.learning_rate = 3e-4
    samples[241]["text"] = torch.randint(128, 256, (65,))  # The text has no such bytes.

    def fine_tune(path, **options):
        tap = ActivationTap.from_yaml(sys.argv[1], path=path)
        # Two ranks can't share 255 samples evenly, so their sampler repeats the first.
        sampler = DistributedSampler(samples[:255], shuffle=False) if options else None
        models.trainer(tap, **options).fit(model, DataLoader(samples[:255], 4, sampler=sampler))

    ranks.fork_ranks(lambda rank: fine_tune("two.zarr", strategy="ddp", devices=2), 2)
    fine_tune("one.zarr")
"""


def explain(capsys, *arguments):
    capsys.readouterr()
    assert main(["explain", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_the_corrupted_sample_comes_first_on_one_rank_and_on_two(capsys):
    run_python(FINE_TUNE, ROOT / "configs/spikes.yaml")
    for path, step, rank, position in (("one.zarr", 60, 0, 1), ("two.zarr", 30, 1, 0)):
        run = open_run(path)
        assert [(t["step"], t["rank"], t["reason"]) for t in run.triggers] == [
            (step, rank, "loss spike")
        ]
        (found,) = json.loads(explain(capsys, path, "--json"))["steps"]
        first = found["samples"][0]
        assert (first["id"], first["rank"], first["position"]) == (241, rank, position)
        assert found["layers"] and not found["missing"]
        assert explain(capsys, path).splitlines()[4].split()[0] == "241"
        assert list(run["train/sample_grad_norm/head"].sample(241)) == [step]
    assert sorted(run.samples(30)["id"]) == list(range(240, 248))
    assert run.samples(31).query("repeated")[["id", "rank"]].values.tolist() == [[0, 1]]


def drift(path, factors, **rule):
    """Record three layers, of which the second multiplies its input by a step's factor."""
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 8), nn.Identity())
    weight = model[1].weight.detach().clone()
    with Recorder(model, path, layers="*", **rule) as recorder:
        for factor in factors:
            model[1].weight.data = weight * factor
            with recorder.step():
                model(torch.randn(64, 8))
        if "window" in rule:
            recorder.trigger("<b>odd")


@pytest.mark.parametrize("reduce", [None, "stats", "moments"])
@pytest.mark.parametrize("factors", [[3, 9, 27], [0.1] * 3, [math.nan] * 3])
def test_the_layers_that_left_their_range_come_in_order(path, capsys, reduce, factors):
    drift(path, [1] * 12 + factors, reduce=reduce)
    (found,) = json.loads(explain(capsys, path, "--step", 14, "--json"))["steps"]
    layers = [(layer["stream"], layer["step"]) for layer in found["layers"]]
    assert layers == [("output/1", 12), ("output/2", 12)]
    assert "None of 3 streams left its usual range" in explain(capsys, path, "--step", 11)


def test_the_report_explains_each_trigger_from_its_window(path):
    drift(path, [1] * 12 + [20], window={"before": 4})
    page = Page(open_run(path).report().read_text())
    start = page.texts.index("Step 12 of train: <b>odd")
    assert page.texts[start + 1].startswith("2 of 3 streams left their usual range")
    assert "output/1" in page.texts[start:] and "b" not in page.tags


def test_what_is_missing_comes_with_the_rule_to_add(path, capsys):
    drift(path, [1] * 5)
    assert "has no trigger. Choose a step with --step" in explain(capsys, path)
    assert "add the rule {record: loss}" in explain(capsys, path)
    drift("fingerprints", [1] * 5, reduce="fingerprint")
    text = explain(capsys, "fingerprints", "--step", 4)
    for hint in ("reduce: moments}", "{layers: self, record: sample_grad_norm}", "sample_id: idx"):
        assert hint in text
    assert main(["explain", str(path), "--step", "9"]) == 1
    assert "not recorded at step 9: the nearest are [4]" in capsys.readouterr().err


def test_it_never_advises_a_rule_that_the_run_has(path, capsys):
    model = nn.Linear(2, 1)
    rules = [{"layers": "self", "record": ["output", "sample_grad_norm"], "every": 2}]
    with Recorder(model, path, rules=rules, record="loss", sample_id="idx") as recorder:
        for _ in range(3):
            with recorder.step({"idx": [1, 2]}):
                recorder.loss(loss := model(torch.ones(2, 2)).sum())
                loss.backward()
    for text in (explain(capsys, path), explain(capsys, path, "--step", 1)):
        assert "add the rule" not in text and "sample_id" not in text
    assert "No layer is recorded at this step" in text and "No sample has" in text


def test_a_container_is_not_listed_beside_its_last_child(path, capsys):
    model = nn.Sequential(nn.Sequential(nn.Identity(), nn.Linear(8, 8)), nn.Linear(8, 8))
    with Recorder(model, path, layers=["self", "**"], reduce="moments") as recorder:
        for step in range(13):
            model[0][1].weight.data *= 30 if step == 12 else 1
            with recorder.step():
                model(torch.randn(64, 8))
    (found,) = json.loads(explain(capsys, path, "--step", 12, "--json"))["steps"]
    assert [layer["stream"] for layer in found["layers"]] == ["output/0.1", "output/1"]


def record_losses(path, jumps):
    """Record a falling loss with noise of 0.2, which is higher by `jumps` at some steps."""
    losses = 2 + 2 * 0.98 ** torch.arange(150) + 0.2 * torch.randn(150)
    with Recorder(nn.Identity(), path, record="loss") as recorder:
        for step, loss in enumerate(losses):
            with recorder.step():
                recorder.loss(loss + jumps.get(step, 0))
    return losses


def test_with_no_trigger_the_stored_loss_is_searched(path, capsys):
    jumps = {40: 10, 41: 5, 42: 2, 70: 40, 120: 20}  # The first fades over three steps.
    losses = record_losses(path, jumps)
    found = json.loads(explain(capsys, path, "--json"))["steps"]
    assert [each["step"] for each in found] == [70, 120, 40]
    loss, deviations, level = map(float, re.findall(r"[\d.]+", found[0]["reasons"][0]))
    assert loss == pytest.approx(losses[70].item() + 40, abs=0.1)
    assert level == pytest.approx(2 + 2 * 0.98**70, abs=0.4) and 100 < deviations < 300
    assert explain(capsys, path).startswith(f"Step 70 of train: the loss is {loss}, which is")


def test_two_reasons_for_a_step_are_told_apart(path, capsys):
    losses = 2 + 0.1 * torch.randn(30, 8)
    losses[20, 3] = 500
    with Recorder(nn.Identity(), path, record="loss") as recorder:
        for of_samples in losses:
            with recorder.step(of_samples):
                recorder.save("sample_loss", of_samples)
                recorder.loss(of_samples.mean())
    title = explain(capsys, path).splitlines()[0]
    assert re.fullmatch(
        r"Step 20 of train: the worst sample's loss [^;]*; the loss is [^;]*", title
    )


def test_noise_is_called_noise_and_many_spikes_are_counted(capsys):
    record_losses("calm", {})
    assert "may be ordinary noise" in explain(capsys, "calm")
    record_losses("wild", {**{15 * n: 10 * n for n in range(1, 8)}, 148: math.nan, 149: math.nan})
    text = explain(capsys, "wild")
    assert text.startswith("Step 148 of train: the loss is not finite")
    assert "The 5 largest of 8 spikes" in text and "noise" not in text


def test_a_saved_sample_loss_is_searched_and_ranks_the_samples(path, capsys):
    model, losses = nn.Linear(2, 1), 3 + 0.3 * torch.randn(12, 32)
    losses[2, 7] = 9  # The batch's mean hardly shows it, and the step is too early for a trend.
    settings = {"layers": "self", "record": ["sample_grad_norm", "loss"], "sample_id": "idx"}
    with Recorder(model, path, **settings) as recorder:
        for step, own in enumerate(losses):
            with recorder.step({"idx": 100 * step + torch.arange(32)}):
                model(torch.arange(64.0).view(32, 2)).sum().backward()
                recorder.save("sample_loss", own)
                recorder.loss(own.mean())
    (found,) = json.loads(explain(capsys, path, "--json"))["steps"]
    assert [s["id"] for s in found["samples"]] == (
        200 + losses[2].argsort(descending=True)
    ).tolist()
    lines = explain(capsys, path).splitlines()
    assert "largest losses" in lines[2] and lines[4].split()[:4] == ["207", "0", "7", "9"]
