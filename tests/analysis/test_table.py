"""`run.to_pandas`, and the plots that are drawn from the same numbers."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from lightning_tap import ActivationTap, DataSaver, NotRecordedError, Recorder, open_run
from lightning_tap.analysis import measures
from lightning_tap.format.summary_fields import MOMENTS_FIELDS
from tests.analysis.test_report import Page, cells, record
from tests.support import models
from tests.support.stats import assert_moments

FIELDS = list(MOMENTS_FIELDS)
HOW = [None, "stats", "moments"]


@pytest.mark.parametrize("reduce", HOW)
def test_a_row_for_each_record_whatever_was_stored(path, reduce):
    model = models.Model()
    tap = ActivationTap(
        path, layers=["stem", "head"], record=["output", "output_grad"], reduce=reduce
    )
    models.trainer(tap, max_epochs=2, accumulate_grad_batches=2).fit(model, models.loader())
    run = open_run(path)
    assert len(run.to_pandas()) == 4 * 12
    table = run.to_pandas("train/output/*")
    assert list(table.columns[:16]) == [
        *("stream", "stage", "kind", "name", "step", "rank", "call", "epoch", "global_step"),
        *FIELDS,
    ]
    assert set(table["stream"]) == {name for name in run.streams if "/output/" in name}
    for _, row in table.iterrows():
        tensor = model.seen[f"{row.stage}/{row.kind}/{row['name']}"][row.step]
        assert_moments(row[FIELDS].to_numpy(float), tensor.numpy())
        assert (row.epoch, row.global_step, row.finite) == (row.step // 6, row.step // 2, True)
    rms = table.pivot(index="name", columns="step", values="rms")
    for layer, drawn in cells(run.plot("output")).items():
        assert drawn == pytest.approx(rms.loc[layer].to_numpy(), rel=1e-12)


def test_any_value_has_a_row(path, monkeypatch):
    monkeypatch.setattr(measures, "_AT_ONCE", 7)
    far = torch.randn(5, 9, dtype=torch.float64) + 1e9
    with DataSaver(path) as saver:
        saver.save({"far": far, "ids": torch.arange(4), "number": 3, "text": "a", "none": far[:0]})
    table = open_run(path).to_pandas().set_index("stream")
    for name, values in {
        "far": far,
        "ids": range(4),
        "number": [3],
        "text": [],
        "none": [],
    }.items():
        assert_moments(table.loc[name, FIELDS].to_numpy(float), values)
    with pytest.raises(NotRecordedError, match="matches 'fa'.*far"):
        open_run(path).to_pandas("fa")


@pytest.mark.parametrize("reduce", HOW)
def test_values_that_are_not_finite_show(path, reduce):
    batches = [torch.tensor([1.0, 3.0, last]) for last in (-math.inf, 2.0, math.nan)]
    run = record(path, batches, layers="act", reduce=reduce)
    table = run.to_pandas()
    assert table["finite"].tolist() == [False, True, False]
    expected = [math.nan, 2, math.nan] if reduce == "moments" else [2, 2, 2]
    np.testing.assert_allclose(table["mean"], expected)
    assert run.first_nonfinite().step == 2  # The -inf of the first step is taken for a mask.


def skew(x):
    return x.sum() * 1e6


def test_a_custom_reduction_has_a_plot_of_its_own(path):
    batches = [torch.randn(3, 5) for _ in range(8)]
    hows = ("moments", skew, "mean:1")
    run = record(path, batches, rules=[{"layers": "act", "reduce": how} for how in hows])
    assert list(cells(run.plot("output"))) == ["act"]
    expected = [skew(batch).item() for batch in batches]
    assert min(expected) < 0 < max(expected)
    assert cells(run.plot("output@skew"))["act@skew"] == pytest.approx(expected)
    assert list(cells(run.plot("output", layers="act@mean"))) == ["act@mean"]
    titles = Page(run.report().read_text()).texts
    assert {"Size of the outputs", "output, reduced by skew", "output, reduced by mean"} < {*titles}
    assert "Zeros in the outputs" not in titles
    with pytest.raises(NotRecordedError, match="has no output@other to plot"):
        run.plot("output@other")


def test_a_function_that_is_named_moments_is_no_summary(path):
    def moments(x):
        return torch.stack([x.mean(), x.std()])

    model = nn.Identity()
    with Recorder(model, path, layers="self", reduce=moments) as recorder, recorder.step():
        model(torch.randn(9))
    assert open_run(path).to_pandas()[["name", "count"]].values.tolist() == [["self@moments", 2]]
