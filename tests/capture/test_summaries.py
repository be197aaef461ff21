"""How `stats` and `moments` are computed, against NumPy in float64."""

import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_tap import Recorder, open_run
from lightning_tap.capture.reduce import moments, pieces, summaries
from lightning_tap.capture.reduce import stats as tensor_stats
from lightning_tap.format.summary_fields import SUMMARY_FIELDS
from tests.support.stats import assert_moments, assert_stats

START = {"stats": tensor_stats.start_stats, "moments": moments.start_moments}
CHECK = {"stats": assert_stats, "moments": assert_moments}
FLOATS = st.floats(width=32).map(lambda x: x / 8)


@settings(max_examples=100)
@given(st.lists(FLOATS, max_size=30), st.sampled_from([4, 1 << 24]))
def test_any_values_in_pieces(values, piece):
    x = torch.tensor(values, dtype=torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_stats, "_DEVICE_PIECE", piece)
        patch.setattr(pieces, "HOST_PIECE", piece)
        assert_stats(tensor_stats.stats_on_host(x, None, 0).numpy(), x.numpy())
        assert_stats(tensor_stats.stats_on_device(x, None, 0).numpy(), x.numpy())
        assert_moments(moments.moments_on_host(x, None, 0).numpy(), x.numpy())


@pytest.mark.parametrize("how", START)
@settings(max_examples=60)
@given(st.lists(st.lists(FLOATS, min_size=5, max_size=5), min_size=1, max_size=4))
def test_any_values_in_a_batch(how, rows):
    x = torch.tensor(rows, dtype=torch.float32)
    partials = [START[how](row) for row in x]
    results = partials[0].finish(torch.stack([partial.values for partial in partials]), 5)
    for result, row in zip(results, x, strict=True):
        CHECK[how](result.numpy(), row.numpy())


HARD = {
    "bfloat16": lambda x: (x + 3).bfloat16(),
    "a mean of 1,000": lambda x: x + 1000,
    "a mean of a million": lambda x: x / 10 + 1e6,
    "float64 around 1e12": lambda x: x.double() + 1e12,
    "a constant": lambda x: torch.full_like(x, 1.1),
    "squares that overflow": lambda x: x * 1e30,
    "squares that underflow": lambda x: x * 1e-30,
    "a mask": lambda x: x.masked_fill(x > 1, -torch.inf),
    "a slice": lambda x: x.T[::2],
}


@pytest.mark.parametrize("rows", [3, 601])
@pytest.mark.parametrize("change", HARD.values(), ids=HARD)
def test_moments_are_accurate(change, rows):
    x = change(torch.randn(rows, 1001))
    before = x.clone()
    assert_moments(moments.start_moments(x).result().numpy(), x.double().numpy())
    assert torch.equal(x, before)


@pytest.mark.parametrize("how", START)
@pytest.mark.parametrize("rows", [3, 601])
def test_the_loss_scale_and_the_zeros_of_a_sparse_tensor_count(how, rows):
    x, scale = torch.randn(rows, 1001).relu().half(), torch.tensor([1000.0])
    unscaled = (x.float() / scale).flatten()
    CHECK[how](START[how](x, scale).result().numpy(), unscaled.numpy())
    padded = torch.cat([unscaled, torch.zeros(500)])
    CHECK[how](START[how](x, scale, 500).result().numpy(), padded.numpy())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["bfloat16", "a mean of 1,000", "a mask", "a slice"])
def test_moments_as_a_gpu_computes_them(name, device):
    x, scale = HARD[name](torch.randn(50, 101)), torch.tensor([4.0])
    result = moments.moments_on_device(x.to(device), scale.to(device), 0).result()
    assert_moments(result.cpu().numpy(), x.double().numpy() / 4)


class Ops(TorchDispatchMode):
    def __init__(self):
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.sizes.append((result[0] if isinstance(result, tuple | list) else result).numel())
        return result


@pytest.mark.parametrize("how", START)
@pytest.mark.parametrize("width", [7, 1 << 22])
def test_no_value_is_read_on_a_device(how, width):
    """The meta device has no values, so any op that would wait for a GPU raises there."""
    x = torch.empty(5, width, device="meta", dtype=torch.bfloat16)
    result = START[how](x, torch.empty(1, device="meta")).result()
    assert (result.shape, result.dtype) == ((len(SUMMARY_FIELDS[how]),), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moments_take_few_ops_and_no_copy_on_a_device(dtype):
    x = torch.empty(5, 1 << 22, device="meta", dtype=dtype)
    with Ops() as ops:
        moments.start_moments(x)
    assert len(ops.sizes) <= 5 and max(ops.sizes) == 4


@pytest.mark.parametrize("how", START)
def test_temporaries_on_the_cpu_are_small(how):
    x = (torch.randn(4096, 1024) + 100).bfloat16().T
    tracemalloc.start()  # It sees NumPy's memory, and the profiler sees torch's.
    START[how](x).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        START[how](x).result()
    assert peak <= x.nbytes / 3
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) <= x.nbytes / 4


@pytest.mark.parametrize("how", START)
def test_batched_records_keep_their_values_and_their_order(path, how, monkeypatch):
    monkeypatch.setattr(summaries, "_MOST_RECORDS", 3)
    model = nn.Sequential(*(nn.ReLU(inplace=True) if n == 2 else nn.Linear(4, 4) for n in range(6)))
    rules = [{"layers": "*", "reduce": how}, {"record": "loss"}]
    with Recorder(model, path, rules=rules) as recorder, recorder.step():
        x, outputs = torch.randn(3, 4), []
        model[4].bias.data[0] = torch.nan
        for layer in model:
            outputs.append((x := layer(x)).detach().clone())
        recorder.loss(x.sum())
    run = open_run(path)
    for layer, output in enumerate(outputs):
        stream = run[f"train/output/{layer}@{how}"]
        assert (stream.fields, stream.index["order"]) == (SUMMARY_FIELDS[how], [layer])
        CHECK[how](stream.read(0), output.numpy())
    assert run.first_nonfinite().stream == f"train/output/4@{how}"
