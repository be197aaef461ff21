"""The rule key `mask`. The oracle is each sample by itself, cut down to its real positions."""

import json
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from lightning_tap import ActivationTap, ConfigError, Recorder, TapWarning, compare, open_run
from lightning_tap.capture.reduce import apply
from lightning_tap.cli import main
from lightning_tap.config.settings import Rule

LENGTHS = [5, 2, 3]
OF_A_SAMPLE = {
    "mean:1": lambda x: x.mean(0),
    "sum:1,2": lambda x: x.sum(),
    "std:-2": lambda x: x.std(0, correction=0),
    "std:1,2": lambda x: x.std(correction=0),
    "min:1": lambda x: x.amin(0),
    "max:1": lambda x: x.amax(0),
    "norm:1": lambda x: x.norm(dim=0),
    "index:1=0": lambda x: x[0],
    "index:1=-1": lambda x: x[-1],
    "index:1=3": lambda x: x[3] if len(x) > 3 else torch.zeros(4),
    "index:1=-3:": lambda x: torch.cat([x[-3:], torch.zeros(3, 4)])[:3],
    "index:1=1:5:2": lambda x: torch.cat([x[1:5:2], torch.zeros(2, 4)])[:2],
}


def sentences(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(length, 4, generator=generator) - 3 for length in LENGTHS]


def padded(samples, length=6, side="right", fill=math.nan):
    x, mask = torch.full((len(samples), length, 4), fill), torch.zeros(len(samples), length)
    for row, sample in enumerate(samples):
        real = slice(len(sample)) if side == "right" else slice(length - len(sample), None)
        x[row, real], mask[row, real] = sample, 1
    return {"x": x, "attention_mask": mask.long()}


def record(path, batches, **settings):
    model = nn.Identity()
    settings = {"layers": "self", "mask": "attention_mask", "quiet": True, **settings}
    with Recorder(model, path, **settings) as recorder:
        for batch in batches:
            with recorder.step(batch):
                model(batch["x"])
    return open_run(path)


def only_record(run):
    (name,) = run.streams
    return run[name].tensor(0)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("how", OF_A_SAMPLE)
def test_a_reduction_covers_the_real_positions(path, how, side):
    run = record(path, [padded(sentences(), side=side)], reduce=how)
    expected = torch.stack([*map(OF_A_SAMPLE[how], sentences())])
    torch.testing.assert_close(only_record(run), expected)


@pytest.mark.parametrize("how", ["mean", "std:0,1", "max", "moments", "fingerprint", "index:0=-1"])
def test_a_time_first_layer_gives_what_the_real_positions_give(how):
    batch = padded(sentences(), side="left")
    batch["x"] = batch["x"].transpose(0, 1)
    found = only_record(record("masked", [batch], reduce=how, batch_axis=1))
    if how in ("fingerprint", "index:0=-1"):
        plain = [x[:, None] for x in sentences()]
    else:
        plain = [torch.cat(sentences())[:, None]]
    run = record("plain", [{"x": x} for x in plain], reduce=how, batch_axis=1, mask=None)
    expected = torch.stack([run[run.streams[0]].tensor(step) for step in range(len(plain))])
    torch.testing.assert_close(found, expected.reshape(found.shape))


@pytest.mark.parametrize("text", [*OF_A_SAMPLE, "moments", "stats", "fingerprint"])
def test_no_reduction_asks_a_device_for_a_value(text, monkeypatch):
    """A meta tensor has no values, so any op that would wait for a GPU's raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    how = Rule(layers="self", reduce=text).reduce
    x, mask = torch.empty(3, 6, 4, device="meta"), torch.empty(3, 6, dtype=bool, device="meta")
    if how.is_summary:
        assert apply.summarize(how, x, None, mask).is_meta
    else:
        assert apply.reduce(how, x, None, mask=mask)[0].is_meta


def test_a_sample_of_only_padding_gives_zeros_and_integers_keep_their_dtype(path):
    mask = np.array([[1, 1, 0], [0, 0, 0]])
    batch = {"x": torch.tensor([[-4, -2, 9], [1, 1, 1]]), "attention_mask": mask}
    run = record(path, [batch], reduce=["max:1", "mean:1"])
    assert run["train/output/self@max"].read(0).tolist() == [-2, 0]
    assert run["train/output/self@mean"].read(0).tolist() == [-3, 0]


def test_whole_tensors_are_stored_whole_and_measured_without_their_padding(path):
    batches = [padded(sentences(step), 6 + step) for step in range(3)]
    rules = [
        {"layers": "self", "mask": "attention_mask", "reduce": how}
        for how in ("stats", "moments", "norm:2")
    ]
    run = record(path, batches, rules=rules, row_axes=2)
    np.testing.assert_array_equal(run["train/output/self"].read(2), batches[2]["x"])
    copied = run.copy("copy", streams="*/self", progress=False)
    for row in [*run.to_pandas().itertuples(), *copied.to_pandas().itertuples()]:
        real = torch.cat(sentences(row.step))
        real = real.norm(dim=1) if row.stream.endswith("@norm") else real
        expected = (real.numel(), real.square().mean().sqrt().item(), real.max().item(), True)
        assert (row.count, row.rms, row.max, row.finite) == pytest.approx(expected, rel=1e-5)
    drawn = copied.plot("output").axes[0].images[0].get_array()[0]
    assert drawn.tolist() == pytest.approx(copied.to_pandas().rms.tolist())
    assert run.first_nonfinite()[:2] == ("train/output/self", 0)


def test_gradients_and_inputs_are_masked_too(path):
    batch, model = padded(sentences(), fill=7.0), nn.Linear(4, 4)
    kinds = ["input", "input_grad", "output_grad"]
    with Recorder(model, path, layers="self", record=kinds, reduce="sum", mask=1) as recorder:
        with recorder.step((batch["x"], batch["attention_mask"])):
            model(batch["x"].requires_grad_()).sum().backward()
    sums = [float(open_run(path)[f"train/{kind}/self@sum"].read(0)) for kind in kinds]
    expected = [torch.cat(sentences()).sum(), sum(LENGTHS) * model.weight.sum(), sum(LENGTHS) * 4]
    assert sums == pytest.approx([float(torch.as_tensor(n).detach()) for n in expected], rel=1e-5)


@pytest.mark.parametrize("reduce", [None, "moments"])
def test_explain_does_not_blame_further_padding(reduce, capsys):
    batches = [padded(sentences(), 6 if step < 8 else 40, fill=50.0) for step in range(9)]
    for mask, count in (("attention_mask", 0), (None, 1)):
        record(f"{mask}", batches, reduce=reduce, mask=mask)
        assert main(["explain", f"{mask}", "--step", "8", "--json"]) == 0
        assert len(json.loads(capsys.readouterr().out)["steps"][0]["layers"]) == count


@pytest.mark.parametrize("reduce", [None, "fingerprint"])
def test_compare_pairs_the_real_positions_however_they_are_padded(reduce):
    a = record("a", [padded(sentences())], reduce=reduce)
    b = record("b", [padded(sentences(), 9, "left", fill=1.0)], reduce=reduce)
    assert compare(a, b).verdict == "identical"
    changed = sentences()
    changed[1][-1, 2] += 0.01
    first = compare(a, record("c", [padded(changed, 9, "left")], reduce=reduce)).first
    assert "sample 1 of 3" in first.meaning


def test_a_tensor_that_the_mask_does_not_fit_is_taken_whole_and_named_once(path, capsys):
    batch = padded(sentences()) | {"x": torch.ones(3, 4)}
    run = record(path, [batch] * 3, reduce="sum", quiet=False)
    assert run["train/output/self@sum"].read(2) == 12
    assert capsys.readouterr().err.count("axes of train/output/self@sum, so") == 1


def test_a_mask_that_fits_by_chance_gets_a_warning(path):
    batches = [padded(sentences(), length) | {"x": torch.ones(3, 7)} for length in (6, 7, 8, 7)]
    with pytest.warns(TapWarning, match="fits only some records of train/output/self") as caught:
        record(path, batches)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.ones(1), "meta": {"mask": 1}}, r"no such path: .* \['x', 'meta.mask'\]"),
        ({"x": torch.ones(1), "attention_mask": "yes"}, "that is a str: give a dense tensor"),
    ],
)
def test_a_wrong_path_is_an_error_at_once_and_later_a_warning(batch, message):
    with pytest.raises(ConfigError, match=f"mask='attention_mask': .*{message}"):
        record("a", [batch], start=100)
    with pytest.warns(TapWarning, match="attention_mask is missing in a step"):
        run = record("b", [padded(sentences()), batch], reduce="sum")
    assert run["train/output/self@sum"].read(1) == 1


def test_a_probe_has_no_batch_and_is_taken_whole(path, capsys):
    keys = {"stages": ["train", "probe"], "probe": lambda model: model(torch.ones(3, 6))}
    run = record(path, [padded(sentences())] * 2, reduce="sum", quiet=False, **keys)
    assert run["probe/output/self@sum"].read(1) == 18
    assert run["train/output/self@sum"].read(1) == pytest.approx(
        torch.cat(sentences()).sum().item()
    )
    assert capsys.readouterr().err.count("a probe has no batch") == 1


def test_rules_that_share_a_stream_must_share_its_mask(path):
    with pytest.raises(ConfigError, match="mask=None and mask='attention_mask'"):
        record(path, [], rules=[{"layers": "self", "every": 2}])


def test_the_plan_and_the_opening_summary_name_a_mask_that_is_ignored(path, capsys):
    batch, advice = padded(sentences(), fill=0.0), "add mask: attention_mask to the rule"
    record(path, [batch] * 2, reduce="mean:1", mask=None, quiet=False)
    assert capsys.readouterr().err.count(advice) == 1

    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    for keys, is_advised in [
        ({"reduce": "moments"}, True),
        ({"reduce": "moments", "mask": "attention_mask"}, False),
        ({}, False),
    ]:
        preview = ActivationTap(layers="self", quiet=True, **keys).plan(Model(4, 4), batch)
        assert (advice in str(preview)) == is_advised
