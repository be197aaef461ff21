"""The report and its plots. What a figure holds is compared with sums that torch works out."""

import json
import math
import re
import tracemalloc
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_tap import (
    ActivationTap,
    ConfigError,
    DamageError,
    DataSaver,
    NotRecordedError,
    Recorder,
    TapWarning,
    open_run,
)
from lightning_tap.analysis import measures
from lightning_tap.cli import main
from tests.support import models
from tests.support.checks import run_python

LAYERS = ["stem", "blocks.0", "blocks.1", "head"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.drawn, self.links = set(), [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, data):
        if data.strip():
            (self.drawn if self.lasttag == "text" else self.texts).append(data)


def cells(figure):
    """Return each row of a heat map, by its name."""
    axes = figure.axes[0]
    grid = axes.images[0].get_array().filled(np.nan)
    return {text.get_text(): row for text, row in zip(axes.texts, grid, strict=True)}


def red(figure):
    return np.argwhere(~np.ma.getmaskarray(figure.axes[0].images[1].get_array())).tolist()


def steps_shown(figure):
    axes = figure.axes[0]
    columns = range(axes.images[0].get_array().shape[1])
    return [int(axes.xaxis.get_major_formatter()(column)) for column in columns]


def rms(*tensors):
    return (
        torch.cat([tensor.flatten() for tensor in tensors]).double().square().mean().sqrt().item()
    )


def fit(path, rules, **options):
    model = models.Model()
    models.trainer(ActivationTap(path, rules=rules), **options).fit(model, models.loader())
    return open_run(path), model.seen


def record(path, batches, **settings):
    """Record the batches as the outputs of the layer `act`."""
    model = nn.ModuleDict({"act": nn.Identity()})
    with Recorder(model, path, **settings or {"layers": "act"}) as recorder:
        for batch in batches:
            with recorder.step():
                model.act(batch)
    return open_run(path)


@pytest.fixture(params=[7, 50, measures._AT_ONCE])
def any_pieces(request, monkeypatch):
    monkeypatch.setattr(measures, "_AT_ONCE", request.param)


@pytest.mark.parametrize("reduce", [None, "stats"])
def test_sizes_are_those_of_the_tensors_in_the_order_of_the_layers(path, reduce, any_pieces):
    rules = [
        {"layers": LAYERS, "record": ["output", "output_grad"], "reduce": reduce},
        {"layers": "self", "record": "param_grad", "reduce": reduce},
        {"record": "loss"},
    ]
    run, seen = fit(path, rules)
    for kind in ("output", "output_grad"):
        found = cells(run.plot(kind))
        assert list(found) == LAYERS
        for layer, row in found.items():
            assert row == pytest.approx(list(map(rms, seen[f"train/{kind}/{layer}"])), rel=1e-5)
    found = cells(run.plot("param_grad", layers=["head", "blocks.*.mlp.0.weight"]))
    assert list(found) == [*(f"blocks.{n}.mlp.0.weight" for n in "01"), "head.weight", "head.bias"]
    for name, row in found.items():
        assert row == pytest.approx(
            [rms(step[name]) for step in seen["train/param_grad"]], rel=1e-5
        )
    (line,) = run.plot("loss").axes[0].lines
    assert line.get_xydata().tolist() == [[*p] for p in enumerate(seen["train/loss/loss"])]


def test_tensors_are_read_only_where_there_are_no_stats(path):
    batches = [torch.randn(3, 5) * step for step in range(1, 9)]
    rules = [{"layers": "act", "reduce": "stats", "stop": 6}, {"layers": "act", "start": 4}]
    run = record(path, batches, rules=rules)
    assert cells(run.plot("output"))["act"] == pytest.approx(list(map(rms, batches)), rel=1e-5)
    for file in path.glob("train/output/act/*/data/c.*"):
        file.unlink()
    assert steps_shown(open_run(path).plot("output", steps=range(1, 6, 2))) == [1, 3, 5]
    with pytest.raises(DamageError, match="train/output/act is damaged"):
        open_run(path).plot("output")


@pytest.mark.parametrize(
    ("shape", "axis", "given"),
    [((6, 9), 1, None), ((2, 5, 9), 2, -1), ((2, 9, 3, 4), 1, 1), ((2, 9, 5), 1, -2)],
)
def test_dead_units_and_zeros(path, any_pieces, shape, axis, given):
    batches = [torch.randn(2 + step // 3, *shape[1:]).sub(1.5).relu() for step in range(6)]
    for step, batch in enumerate(batches):
        batch.narrow(axis, 1, step).zero_()
    run = record(path, batches, rules=[{"layers": "act"}, {"layers": "act", "reduce": "stats"}])
    dead = [(x.movedim(axis, 0).flatten(1).amax(1) == 0).numpy().mean() for x in batches]
    assert len(set(dead)) > 2
    assert cells(run.plot("dead_units", unit_axis=given))["act"] == pytest.approx(dead)
    assert cells(run.plot("zeros"))["act"] == pytest.approx(
        [(x == 0).numpy().mean() for x in batches]
    )


@pytest.mark.parametrize(("every", "accumulate"), [(1, 1), (2, 1), (1, 2)])
def test_updates_are_per_optimizer_step(path, any_pieces, every, accumulate):
    rules = [{"layers": "self", "record": "state_dict", "every": every}]
    run, seen = fit(path, rules, accumulate_grad_batches=accumulate)
    states, figure = seen["train/state_dict"][:: every * accumulate], run.plot("updates")
    assert steps_shown(figure) == list(range(0, 6, every * accumulate))[:-1]
    found = cells(figure)
    assert "stem.1.num_batches_tracked" not in found
    assert math.isnan(found["stem.1.bias"][0])  # it starts at zero
    for name in ("head.weight", "stem.0.weight"):
        weights = [state[name] for state in states]
        ratios = [rms(b - a) / rms(a) for a, b in pairwise(weights)]
        assert found[name] * every == pytest.approx(ratios, rel=1e-5)


def test_many_steps_are_pooled_and_none_is_skipped(path):
    values = torch.rand(700, 3)
    values[404] = 1e30
    values[601, 0], values[650, 0] = math.nan, -math.inf
    with DataSaver(path) as saver:
        for number, value in enumerate(values):
            saver.save({"x": value, "rate": 0.1 + number / 1e4}, step=number * number)
    figure = open_run(path).plot("custom")
    assert steps_shown(figure) == [number * number for number in range(0, 700, 3)]
    expected = [rms(some[some.isfinite()]) for some in values.split(3)]
    expected[404 // 3] = 30 * np.median(expected)  # where the scale ends
    assert cells(figure)["x"] == pytest.approx(expected)
    assert cells(figure)["rate"][1] == pytest.approx(rms(torch.tensor([0.1003, 0.1004, 0.1005])))
    assert red(figure) == [[0, 601 // 3]]  # -inf may be a mask's


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        pytest.param(lambda: nn.Linear(3, 8), (2, 8, 5, 3), id="channels last"),
        pytest.param(lambda: nn.Linear(3, 8), (2, 8, 3), id="tokens"),
        pytest.param(lambda: nn.Conv1d(3, 8, 1), (2, 3, 8), id="Conv1d"),
        pytest.param(lambda: nn.Conv2d(3, 8, 1), (2, 3, 8, 8), id="Conv2d"),
    ],
)
def test_the_model_says_which_axis_has_the_units(path, layer, shape):
    model = nn.Sequential(layer(), nn.ReLU())
    model[0].bias.data = torch.tensor([100.0, -100.0] * 4)
    with Recorder(model, path, layers=["*", "self"]) as recorder, recorder.step():
        model(torch.randn(shape))
    rows = cells(open_run(path).plot("dead_units"))
    assert {name: row.tolist() for name, row in rows.items()} == {n: [0.5] for n in ["self", *"01"]}


def test_where_the_model_does_not_say_the_plot_asks_for_the_axis(path):
    model = nn.Sequential(nn.ReLU(), nn.Linear(4, 4))
    with Recorder(model, path, layers="*") as recorder, recorder.step():
        model(torch.randn(2, 3, 3, 4))
    with pytest.warns(TapWarning, match="leaves out 0, .* give unit_axis"):
        assert list(cells(open_run(path).plot("dead_units"))) == ["1"]
    with pytest.raises(NotRecordedError, match="give unit_axis"):
        open_run(path).plot("dead_units", layers="0")


def test_the_report_has_each_plot_and_needs_no_other_file(path, capsys):
    tap = ActivationTap(path, rules=[*models.EVERYTHING, {"layers": "head", "stages": "val"}])
    models.trainer(tap).fit(models.Model(), models.loader(), models.loader())
    assert main(["report", str(path), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    train = (
        "loss output input output_grad input_grad dead_units zeros updates param_grad state_dict"
    )
    assert facts["plots"][:10] == [f"train/{name}" for name in train.split()]
    assert "val/output" in facts["plots"]
    assert (facts["path"], facts["first_nonfinite"], facts["errors"]) == (
        "run-report.html",
        None,
        [],
    )
    html = Path("run-report.html").read_text("utf-8")
    page = Page(html)
    all_blank = re.findall(r"at every step are left out: (\d+) of \1\.", html)
    assert html.count("<svg") + len(all_blank) == len(facts["plots"])
    assert {link[:5] for link in page.links if link[0] != "#"} == {"data:"}
    assert {*LAYERS, "head.weight"} <= set(page.drawn)
    assert {*open_run(path).streams, "No NaN or infinity was found."} <= set(page.texts)


@pytest.mark.parametrize("reduce", [None, "stats"])
def test_the_report_names_the_first_nonfinite_value_and_the_trigger(path, capsys, reduce):
    model = nn.Sequential(nn.Linear(2, 2), nn.Threshold(-1e9, math.inf), nn.Linear(2, 1))
    rules = [{"layers": "*", "reduce": reduce}, {"record": "loss", "window": {"before": 2}}]
    with Recorder(model, path, rules=rules) as recorder:
        model[0].weight.data.fill_(1)
        for step in range(9):
            with recorder.step():
                recorder.loss(model(torch.full((3, 2), -1e10 if step > 4 else 1.0)).mean())
    assert main(["report", str(path), "-o", "page.html"]) == 0
    stream = "train/output/1" + "@stats" * bool(reduce)
    assert f"The first NaN or infinity is in {stream} at step 5." in capsys.readouterr().out
    words = "".join(Page(Path("page.html").read_text("utf-8")).texts)
    assert f"The first NaN or infinity is in {stream} at step 5, rank 0" in words
    assert "Trigger at train step 5" in words
    assert red(open_run(path).plot("output"))[:5] == [[1, 5], [1, 6], [1, 7], [1, 8], [2, 5]]


NAMES = [
    "<script>alert(1)</script>",
    "</text></svg><img src=x>",
    "$\\nope{$",
    "a&amp;b",
    "层",
    "_x",
]


def test_names_stay_text(path):
    with DataSaver(path) as saver:
        saver.save(dict.fromkeys([*NAMES, "two\nlines\0"], torch.ones(2)))
    run = open_run(path)
    pages = [Page(run.report().read_text("utf-8")), Page(run._repr_html_())]
    assert {*NAMES, "'two\\nlines\\x00'"} <= set(pages[0].drawn)
    for name in NAMES:
        for page in [*pages, Page(run[name]._repr_html_())]:
            assert name in "".join(page.texts)
            assert not page.tags & {"script", "img"}
    assert run.plot("custom")._repr_png_().startswith(b"\x89PNG")


ODD = {
    "zeros": torch.zeros(2, 3),
    "all NaN": torch.full((2, 3), math.nan),
    "huge": torch.full((2, 3), 1e300, dtype=torch.float64),
    "tiny": torch.full((2, 3), 1e-45),
    "no rows": torch.ones(0, 3),
    "no columns": torch.ones(3, 0),
    "scalar": torch.tensor(2.0),
    "complex": torch.ones(2, 3) * 1j,
    "integers": torch.ones(2, 3).long(),
    "bfloat16": torch.ones(2, 3).bfloat16(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ODD)
def test_odd_tensors_get_a_report(path, name):
    page = Page(record(path, [ODD[name]]).report().read_text("utf-8"))
    assert ("act" in page.drawn) == (name not in ("no rows", "no columns", "integers"))
    assert ("No NaN or infinity was found." in page.texts) == (name != "all NaN")


def test_a_damaged_stream_is_named_and_the_others_are_drawn(path, capsys):
    run, _ = fit(path, [{"layers": LAYERS}])
    next(path.glob("train/output/head/*/data/c.*")).unlink()
    next(path.glob("train/output/stem/*/index/c.*")).unlink()
    capsys.readouterr()
    assert main(["report", str(path)]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 2
    with pytest.warns(TapWarning, match="leaves out what can't be read"):
        page = Page(run.report().read_text("utf-8"))
    assert set(LAYERS) & set(page.drawn) == {"blocks.0", "blocks.1"}
    assert "No NaN or infinity was found in what could be read." in page.texts
    assert sum(" is damaged at " in text for text in page.texts) == 2


@pytest.mark.parametrize(
    ("name", "given", "error", "message"),
    [
        ("outputs", {}, ConfigError, "write one of loss, output,"),
        ("loss", {}, NotRecordedError, "add 'loss' to record"),
        ("output", {"stage": "val"}, NotRecordedError, r"write one of \['train'\]"),
        ("output", {"layers": "atc"}, ConfigError, "the nearest are 'act'"),
        ("output", {"steps": [1]}, ConfigError, "give a rising range"),
        ("output", {"steps": range(5, 9)}, NotRecordedError, "at the steps that were chosen"),
        ("dead_units", {"unit_axis": 2}, NotRecordedError, "with the units' axis"),
        ("dead_units", {"unit_axis": "last"}, ConfigError, "unit_axis"),
    ],
)
def test_a_plot_that_cannot_be_made_says_why(path, name, given, error, message):
    with pytest.raises(error, match=message):
        record(path, [torch.ones(2, 3)]).plot(name, **given)


def test_memory_does_not_grow_with_the_tensors(path, monkeypatch, capsys):
    record(path, [torch.ones(2, 3)]).report()  # loads the fonts
    rule = {"layers": "act", "mode": "overwrite", "host_memory": "16MiB"}
    run = record(path, [torch.rand(1, 1 << 13, 1 << 11)] * 3, **rule)  # 64 MiB each
    monkeypatch.setenv("FORCE_COLOR", "1")  # as in a terminal
    tracemalloc.start()
    try:
        run.report()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 48 << 20
    bar = capsys.readouterr().err
    assert "Reading" in bar and "201.3/201.3 MB" in bar


@pytest.mark.slow
def test_ranks_are_pooled(path):
    code = """
        import sys, torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from lightning_tap import Recorder

        def work(rank):
            dist.init_process_group("gloo", f"file://{sys.argv[1]}.meet", rank=rank, world_size=2)
            model = torch.nn.ModuleDict({"act": torch.nn.Identity()})
            mesh = init_device_mesh("cpu", (2,))
            weight = distribute_tensor(torch.tensor([[3.0], [4.0], [12.0]]), mesh, [Shard(0)])
            model.weight = torch.nn.Parameter(weight)
            rules = [{"layers": "act"}, {"layers": "self", "record": "state_dict"}]
            with Recorder(model, sys.argv[1], rules=rules) as recorder:
                for _ in range(2):
                    with recorder.step():
                        model.act(torch.full((1 + 2 * rank, 2), 2.0 * rank))
                    model.weight.data.to_local().add_(rank)
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    run_python(code, path)
    run = open_run(path)
    assert cells(run.plot("output"))["act"] == pytest.approx([3**0.5] * 2)
    assert cells(run.plot("state_dict"))["weight"][0] == pytest.approx(13 / 3**0.5)
    assert cells(run.plot("updates"))["weight"] == pytest.approx([1 / 13])


def test_runs_and_streams_show_as_tables_of_bounded_size(path):
    with DataSaver(path) as saver:
        for step in range(30):
            saver.save({f"x{n}": torch.ones(step + 1, 2) for n in range(70)})
    run = open_run(path)
    texts = Page(run._repr_html_()).texts
    assert "70 streams" in texts[0]
    assert texts[7:11] == ["x0", "30 (0-29)", "(*, 2)", "float32"]
    assert [text for text in texts if text[0] == "x"] == [
        f"x{n}" for n in [*range(30), *range(40, 70)]
    ]
    texts = Page(run["x1"].select(step=range(3, 30))._repr_html_()).texts
    assert texts[:7] == [
        *("x1: 27 records, steps 3 to 29", "step", "shape", "dtype", "3", "(4, 2)", "float32")
    ]
    assert (len(texts), texts[-3:]) == (1 + 3 * 12, ["29", "(30, 2)", "float32"])
    assert Page(run["x1"].select(step=99)._repr_html_()).texts[0] == "x1: 0 records, no steps"


def test_streams_are_grouped_by_kind_and_blank_rows_are_counted(path, capsys):
    model = nn.ModuleDict({"linear": nn.Linear(4, 4), "relu": nn.ReLU()})
    rules = [{"layers": ["linear", "relu"]}, {"record": "batch"}]
    with Recorder(model, path, rules=rules) as recorder:
        batch = {"x": torch.randn(8, 4), "nothing": torch.ones(8, 0)}
        with recorder.step(batch):
            model.relu(model.linear(batch["x"]))
    html = open_run(path).report().read_text("utf-8")
    zeros = Page(html.partition('id="train/zeros"')[2])
    assert "relu" in zeros.drawn and "linear" not in zeros.drawn
    assert "Rows that are zero at every step are left out: 1 of 2." in zeros.texts

    capsys.readouterr()
    assert main(["info", str(path)]) == 0
    for text in (capsys.readouterr().out, "\n".join(Page(html).texts)):
        lines = [line for line in text.splitlines() if line.startswith("train/")]
        assert [line.split()[0] for line in lines] == [
            *("train/batch:", "train/batch/x"),
            *("train/output:", "train/output/linear", "train/output/relu"),
        ]
        assert "2 streams" in lines[0] and "1 with only empty tensors" in lines[0]
