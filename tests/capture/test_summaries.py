"""How `stats` and `moments` are computed, against NumPy in float64."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_tap import Recorder, open_run
from lightning_tap.capture.reduce import device, host
from lightning_tap.capture.reduce.summaries import finish_summaries, start_summary
from lightning_tap.format.summary_fields import SUMMARY_FIELDS
from tests.support.stats import assert_moments, assert_stats

CHECK = {"stats": assert_stats, "moments": assert_moments}
FLOATS = st.floats(width=32).map(lambda x: x / 8)
EDGES = st.builds(
    lambda sign, power, nudge: sign * 2.0**power * (1 + nudge * 2.0**-24),
    *(st.sampled_from([-1, 1]), st.integers(-42, 26), st.sampled_from([-1, 0, 2])),
)


class AsOnGpu(torch.Tensor):
    """The host's way takes only plain tensors, so these go through the ops that a GPU runs."""


PLACES = {
    "host": lambda x: x,
    "device": lambda x: x.as_subclass(AsOnGpu),
    "cuda": torch.Tensor.cuda,
}
each_place = pytest.mark.parametrize(
    "place", ["host", "device", pytest.param("cuda", marks=pytest.mark.cuda)]
)


def summary(how, place, x, scale=None, mask=None, more_zeros=0):
    given = [each if each is None else PLACES[place](each) for each in (x, scale, mask)]
    record = start_summary(how, *given, more_zeros)
    assert record.ndim == (1 if place == "host" or not x.numel() else 2)
    return finish_summaries(how, record.cpu().numpy()[None])[0]


@each_place
@settings(max_examples=100)
@given(st.lists(st.tuples(FLOATS | EDGES, st.booleans()), max_size=30), st.sampled_from([4, 99]))
def test_any_values_in_pieces_and_under_a_mask(place, pairs, piece):
    x = torch.tensor([value for value, _ in pairs], dtype=torch.float32)
    mask = torch.tensor([is_real for _, is_real in pairs], dtype=torch.bool)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "PIECE", piece)
        patch.setattr(host, "PIECE", piece)
        for how, check in CHECK.items():
            if (how, place) != ("moments", "cuda"):  # CUDA's std adds squares in float32.
                check(summary(how, place, x), x.numpy())
            check(summary(how, place, x, mask=mask), x[mask].numpy())


@pytest.mark.parametrize("how", CHECK)
@settings(max_examples=60)
@given(st.lists(st.lists(FLOATS, min_size=5, max_size=5), min_size=1, max_size=4))
def test_any_values_in_a_batch(how, rows):
    x = np.array(rows, np.float32)
    for result, row in zip(finish_summaries(how, x), x, strict=True):
        CHECK[how](result, row)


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
WHOLE = [torch.clone, *(change for name, change in HARD.items() if name != "a slice")]


@pytest.mark.parametrize("rows", [3, 601])
@pytest.mark.parametrize(
    ("name", "place"),
    [(name, place) for name in HARD for place in ("host", "device")]
    + [
        pytest.param(name, "cuda", marks=pytest.mark.cuda)
        for name in ("bfloat16", "a mean of 1,000", "a mask", "a slice")
    ],
)
def test_moments_are_accurate(name, rows, place):
    x = HARD[name](torch.randn(rows, 1001))
    before, mask = x.clone(), torch.arange(len(x)) % 3 > 0
    padded = x.masked_fill(~mask[:, None], torch.nan)
    assert_moments(summary("moments", place, x), x.double().numpy())
    assert_moments(summary("moments", place, padded, mask=mask), x[mask].double().numpy())
    assert torch.equal(x, before)


@pytest.mark.parametrize("how", CHECK)
@pytest.mark.parametrize("width", [3, 1024, 5001])
def test_a_row_has_the_same_bits_whatever_is_summarized_with_it(how, width):
    x = torch.stack([change(torch.randn(width, 1)).float().flatten() for change in WHOLE])
    for rows in (x, x[x.isfinite().all(1)]):
        alone = [summary(how, "host", row) for row in rows]
        np.testing.assert_array_equal(finish_summaries(how, rows.numpy()), alone)


@each_place
@pytest.mark.parametrize("how", CHECK)
@pytest.mark.parametrize("rows", [3, 601])
def test_the_loss_scale_and_the_zeros_of_a_sparse_tensor_count(how, rows, place):
    x, scale = torch.randn(rows, 1001).relu().half(), torch.tensor([1000.0])
    unscaled = (x.float() / scale).flatten()
    CHECK[how](summary(how, place, x, scale), unscaled.numpy())
    CHECK[how](summary(how, place, x.float(), scale), unscaled.numpy())
    padded = torch.cat([unscaled, torch.zeros(500)])
    CHECK[how](summary(how, place, x, scale, more_zeros=500), padded.numpy())


class Ops(TorchDispatchMode):
    """The sizes of the results of all ops that launch a kernel."""

    def __init__(self):
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or "empty" in op.name()):
            self.sizes.append((result[0] if isinstance(result, tuple | list) else result).numel())
        return result


@pytest.mark.parametrize("how", CHECK)
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("width", [7, 1 << 22])
def test_no_value_is_read_on_a_device(how, width, is_masked):
    """The meta device has no values, so any op that would wait for a GPU raises there."""
    x = torch.empty(5, width, device="meta", dtype=torch.bfloat16)
    mask = torch.empty(5, device="meta", dtype=torch.bool) if is_masked else None
    record = start_summary(how, x, torch.empty(1, device="meta"), mask)
    assert record.is_meta and record.numel() < 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_device_runs_few_ops_and_copies_nothing_for_moments(dtype):
    x = torch.empty(4, 1 << 22, device="meta", dtype=dtype)
    with Ops() as ops:
        start_summary("moments", x)
    assert len(ops.sizes) <= 5 and max(ops.sizes) == 5
    with Ops() as ops:
        start_summary("stats", x)
    assert len(ops.sizes) <= 26


@pytest.mark.parametrize("how", CHECK)
def test_temporaries_on_the_cpu_are_small(how):
    x = (torch.randn(4096, 1024) + 100).bfloat16().T
    tracemalloc.start()  # It sees NumPy's memory, and the profiler sees torch's.
    start_summary(how, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        start_summary(how, x)
    assert peak <= x.nbytes / 3
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) <= x.nbytes / 4


@pytest.mark.parametrize("how", CHECK)
def test_batched_records_keep_their_values_and_their_order(path, how):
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
