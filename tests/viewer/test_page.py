"""The viewer in Chromium, with real clicks. What it shows is compared with what was computed."""

import threading

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from lightning_tap import DataSaver, Recorder
from tests.support.handmade import write_run
from tests.support.storage import before_each_chunk_read

pytestmark = pytest.mark.slow

RED, PADDING = "#d7263d", "#8b9098"


def close_to(value):
    return pytest.approx(float(value), rel=2e-5)


def rms(values):
    return values.double().square().mean().sqrt()


def choose(tab, control, option):
    tab.page.locator(f".bk-Select.{control} select").select_option(label=option)
    wait_for_answer(tab)


def slide(tab, control):
    tab.page.locator(f".bk-Slider.{control} .noUi-handle").press("ArrowRight")
    wait_for_answer(tab)


def wait_for_answer(tab):
    """Let the server redraw, so that the next input goes to the controls as they then are."""
    tab.page.wait_for_timeout(500)
    tab.settle()


def train(path):
    """Train for 30 steps. The sample 83 is far too large, and the last step has a NaN."""
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
    rules = [
        {"layers": "0", "record": ["output", "output_grad"]},
        {"layers": ["1", "2"], "record": ["output", "output_grad"], "reduce": "moments"},
        {"layers": "self", "record": "sample_grad_norm"},
        {"record": "batch", "window": {"before": 1, "after": 0}},
        {"record": "loss"},
    ]
    seen = {"0": [], "2": [], "loss": []}
    with Recorder(model, path, rules=rules, sample_id="id") as recorder:
        for step in range(30):
            batch = {"id": torch.arange(4) + 4 * step, "x": torch.randn(4, 6, 5)}
            batch["x"][3] *= 50 if step == 20 else 1
            batch["x"][0, 0, 0] *= torch.nan if step == 29 else 1
            with recorder.step(batch):
                hidden = model[0](batch["x"])
                output = model[2](model[1](hidden))
                loss = output.square().mean() + hidden.square().mean()
                recorder.loss(loss)
                loss.backward()
            for name, value in zip(seen, (hidden, output, loss), strict=True):
                seen[name].append(value.detach())
    return seen


def test_from_the_overview_to_a_step_a_layer_a_tensor_and_a_unit(path, visit):
    seen = train(path)
    tab, hidden = visit(path), seen["0"]
    step, text = tab.tooltip("loss", 7)
    assert (step, float(text.split()[-1])) == ("7", close_to(seen["loss"][7]))
    for row, name in ((0, "0"), (2, "2")):
        layer, step, value = tab.tooltip("output", 12, row)
        assert (layer, step, float(value)) == (name, "12", close_to(rms(seen[name][12])))
    assert tab.color("output", 29.3, 0) == RED != tab.color("output", 28, 0)
    tab.shows("Trigger at train step 20")
    assert 20 in tab.ask("output", "[...view.model.renderers[0].data_source.data.step]")

    tab.click("loss", 20)
    tab.shows("Step 20 of train")
    expect(tab.page.locator("tbody td").first).to_have_text("83")

    tab.click("output", 12, 0)
    tab.shows("Tensor at step 12")
    tab.shows("[0, :, :] of (4, 6, 8), sample id 48")
    assert float(tab.tooltip("size", 5)[1].split()[-1]) == close_to(rms(hidden[5]))
    _, mean, _, low, _, high = tab.tooltip("mean", 5)[1].replace(",", "").split()
    assert [*map(float, (mean, low, high))] == [
        *map(close_to, (hidden[5].double().mean(), hidden[5].min(), hidden[5].max()))
    ]
    for position in (-1.05, 1.05):  # one bin of each sign
        _, edges, share = tab.tooltip("histogram", 5, position)
        low, high = map(float, edges.split(" to "))
        assert (low > 0) == (position > 0)
        inside = (low <= hidden[5]) & (hidden[5] < high)
        assert float(share.rstrip("%")) == close_to(100 * inside.double().mean())

    slide(tab, "sample")
    tab.shows("sample id 49")
    assert float(tab.tooltip("tensor", 7, 2)[1]) == close_to(hidden[12][1, 2, 7])
    tab.click("tensor", 7, 2)
    tab.shows("Unit [1, 2, 7]")
    _, value, _, low, _, high = tab.tooltip("unit", 25)[1].replace(",", "").split()
    unit = hidden[25][:, :, 7]
    assert [*map(float, (value, low, high))] == [
        *map(close_to, (unit[1, 2], unit.min(), unit.max()))
    ]

    tab.drag("loss", (9.8,), (15.2,))
    for chart in ("output", "output_grad", "histogram", "unit"):
        ends = tab.ask(chart, "[view.model.x_range.start, view.model.x_range.end]")
        assert ends == pytest.approx([9.8, 15.2], abs=0.2)
    tab.page.get_by_placeholder("Filter layers").press("2")
    expect(tab.row("0")).to_have_count(0)
    assert tab.tooltip("output", 11, 0)[:2] == ["2", "11"]

    tab.row("2").click()
    tab.shows("add a rule without reduce, such as {layers: '2', record: output")
    choose(tab, "stream", "x")
    tab.shows("of (4, 6, 5)")
    tab.row("param_grad").click()
    tab.shows("add 'param_grad' to record")


def test_ranks_calls_axes_and_a_large_tensor(path, visit):
    random = np.random.default_rng(0)
    maps = random.normal(size=(2, 3, 2, 4, 5, 6))  # by rank and step
    large = random.normal(size=(2, 1, 900, 3000)).astype(np.float32)
    large[0, 0, 451, 1234], large[0, 0, 77, 2998] = np.nan, -1e4
    write_run(path, [{"maps": list(maps[rank]), "large": [large[rank]]} for rank in range(2)])
    tab = visit(path)

    tab.click("custom", 1, 1)
    tab.shows("[0, 0, :, :] of (2, 4, 5, 6)")
    choose(tab, "rank", "1")
    slide(tab, "axis1")
    slide(tab, "step")
    tab.shows("Tensor at step 2[0, 1, :, :]")
    assert float(tab.tooltip("tensor", 4, 3)[1]) == close_to(maps[1, 2, 0, 1, 3, 4])
    choose(tab, "columns", "sample")
    tab.shows("[:, 1, :, 0] of")
    assert float(tab.tooltip("tensor", 1, 3)[1]) == close_to(maps[1, 2, 1, 1, 3, 0])

    choose(tab, "rank", "0")
    choose(tab, "columns", "axis3")
    tab.row("large").click()
    wait_for_answer(tab)
    tab.shows("The largest in magnitude is -10000, at row 77, column 2998. Not finite: 1")
    assert tab.tooltip("tensor", 1237, 452) == ["451, 1234", "NaN"]
    assert tab.color("tensor", 1234, 451) == RED
    tab.drag("tensor", (1150, 420), (1300, 480))
    expect(tab.page.get_by_text("Each cell is the largest")).to_have_count(0)
    assert float(tab.tooltip("tensor", 1240, 440)[1]) == close_to(large[0, 0, 440, 1240])
    tab.row("Zoom out").click()
    tab.shows("Each cell is the largest of 6 by 11 values")


def test_padding_is_gray_and_does_not_count(path, visit):
    model, x = nn.ModuleDict({"act": nn.Identity()}), torch.randn(2, 2, 5, 3)  # by call
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    x[:, 0, 3], x[:, 0, 4] = 1e6, torch.nan
    with Recorder(model, path, layers="act", mask="mask") as recorder:
        with recorder.step({"mask": mask}):
            model.act(x[0]), model.act(x[1])
    tab = visit(path)
    assert float(tab.tooltip("output", 0, 0)[2]) == close_to(rms(x[:, mask.bool()]))
    tab.row("act").click()
    choose(tab, "call", "1")
    real = x[1, 0, :3].flatten()
    tab.shows(f"The largest in magnitude is {real[real.abs().argmax()]:.6g}")
    tab.shows("Not finite in the padding: 3")
    assert tab.color("tensor", 1, 3) == PADDING != tab.color("tensor", 1, 2)
    shares = tab.ask("histogram", "[...view.model.renderers.at(-1).data_source.data.share]")
    assert min(shares) == close_to(100 / 48)  # of 2 calls, 8 real positions and 3 units


def test_it_follows_a_run_survives_damage_and_keeps_names_as_text(path, visit, monkeypatch):
    markup = '<img src="x" onerror="alert(1)">$$x^2$$'
    values = [torch.randn(3, 4) * (1 + step) for step in range(8)]
    with DataSaver(path) as saver:
        tab = visit(path)
        tab.shows("The run has no steps yet")
        for value in values[:4]:
            saver.save({markup: value, "other": value})
        saver.flush()
        tab.row(markup).click()
        tab.shows("Tensor at step 3")
        assert tab.tooltip("custom", 2, 0)[0] == markup
        for value in values[4:]:
            saver.save({markup: value, "other": value})
    tab.shows("Tensor at step 7")
    expect(tab.page.get_by_text("is being written")).to_have_count(0)
    for step in (1, 3, 7):
        assert float(tab.tooltip("custom", step, 1)[2]) == close_to(rms(values[step]))
    assert tab.page.locator("img").count() == 0

    for file in path.glob("other/*/data/c.*"):
        file.write_bytes(bytes(file.stat().st_size))
    may_read = threading.Event()
    before_each_chunk_read(monkeypatch, lambda _: may_read.wait(60))
    tab = visit(path)
    expect(tab.page.locator("progress").first).to_be_visible()
    tab.row("input").click()  # the page answers while the storage doesn't
    tab.shows("add 'input' to record")
    may_read.set()
    tab.shows("other is damaged at steps 0 to 7")
    assert float(tab.tooltip("custom", 5, 0)[2]) == close_to(rms(values[5]))
    tab.row("other (damaged)").click()
    expect(tab.page.get_by_text("other is damaged")).to_have_count(3)
