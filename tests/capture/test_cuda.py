"""Capture on real hardware, where backward has a thread of its own and graphs can be replayed."""

import random
from threading import Event

import pytest
import torch
from torch import nn

from lightning_tap import DataSaver, Recorder, TapWarning, open_run
from lightning_tap.write.download import Downloader
from tests.support import twins
from tests.support.checks import assert_same

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("case", twins.CASES)
def test_each_record_equals_the_twins(path, case):
    twins.record_and_compare(path, twins.CASES[case]().cuda(), device="cuda")


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("seed", range(30))
def test_random_models(path, seed):
    model = twins.random_model(random.Random(seed), twins.linear(), nests_reentrant=False)
    twins.record_and_compare(path, model.cuda(), compare=twins.assert_close, device="cuda")


def test_nested_reentrant_checkpoints_give_the_right_gradient_or_a_warning(path):
    layer = twins.linear()
    inner = twins.Checkpoint(nn.Sequential(layer, nn.Tanh(), layer), True)
    model = nn.Sequential(layer, twins.Checkpoint(nn.Sequential(inner, layer), True)).cuda()
    x = torch.randn(3, 6, device="cuda", requires_grad=True)
    expected = twins.oracle(model, ["0"], x)
    with pytest.warns(TapWarning, match="pass use_reentrant=False"):
        with Recorder(model, path, layers="0", record=["output", "output_grad"]) as recorder:
            with recorder.step():
                model(x * 1).square().sum().backward()
    run = open_run(path)
    assert run["train/output/0"].index["call"].tolist() == [0, 1, 2, 3]
    assert 0 in run["train/output_grad/0"].index["call"]
    for name in run.streams:
        for call in run[name].index["call"].tolist():
            twins.assert_close(run[name].tensor(0, call=call), expected[name][call], name)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_records_each_step_that_is_due(path, mode):
    torch.compiler.reset()
    model = twins.CASES["linear and in-place relu"]().cuda()
    batches = torch.randn(9, 3, 3, 6, device="cuda", requires_grad=True)
    expected = [twins.oracle(model, ["0", "2"], x) for x in batches]
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    with Recorder(model, path, layers=["0", "2"], record=twins.KINDS, every=2) as recorder:
        for x in batches:  # enough to warm CUDA graphs up, record them, and replay them
            with recorder.step():
                model.zero_grad()
                compiled(x.detach().requires_grad_() * 1).square().sum().backward()
    run = open_run(path)
    for name in expected[0]:
        assert run[name].steps == [0, 2, 4, 6, 8]
        for step in run[name].steps:
            twins.assert_close(run[name].tensor(step), expected[step][name][0], name)


def test_a_cuda_graph_of_the_users_gives_a_warning_and_still_replays(path):
    model, x = nn.Sequential(twins.linear()).cuda(), torch.ones(2, 6, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), Recorder(model, path, layers="0") as recorder:
        with recorder.step():
            first = model(x)
        with recorder.step(), pytest.warns(TapWarning, match="CUDA graph is being captured"):
            with torch.cuda.graph(graph):
                replayed = model(x)
        with recorder.step():
            x += 1
            graph.replay()
            last = model(x)
    assert_same(replayed, last)
    stream = open_run(path)["train/output/0"]
    assert stream.steps == [0, 2]
    assert_same(stream.tensor(0), first)
    assert_same(stream.tensor(2), last)


def test_a_download_does_not_ruin_a_cuda_graph_that_is_being_captured(monkeypatch, path):
    capturing, downloaded, download = Event(), Event(), Downloader.download

    def in_the_capture(*given):
        assert capturing.wait(30)
        try:
            download(*given)
        finally:
            downloaded.set()

    monkeypatch.setattr(Downloader, "download", in_the_capture)
    x, graph = torch.ones(1 << 18, device="cuda"), torch.cuda.CUDAGraph()
    with DataSaver(path, device_memory="8MiB") as saver:
        saver.save({"x": x})  # which fills a staging buffer
        with torch.cuda.graph(graph):
            x += 1
            capturing.set()
            assert downloaded.wait(30)
            x += 1
        graph.replay()
        saver.save({"x": x})
    stream = open_run(path)["x"]
    assert [set(stream.read(step)) for step in stream.steps] == [{1}, {3}]
