"""Nested values, and tensors that are not plain."""

from collections import UserDict, namedtuple
from dataclasses import dataclass, field, make_dataclass

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from lightning_tap import ConfigError, DataSaver, Recorder, TapWarning, open_run
from tests.support.checks import assert_same, assert_same_tree

A, B, C = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "left right")


@dataclass
class Result:
    loss: object
    logits: object
    states: object


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = lambda: value

    def forward(self, *args, **kwargs):
        return self.value()


def record(path, model, *args, kwargs=(), batch=None, **rule):
    with Recorder(model, path, **{"layers": "self", **rule}) as recorder, recorder.step(batch):
        model(*args, **dict(kwargs))
    run = open_run(path)
    return {name.split("/", 2)[2]: run[name].tensor(0) for name in run.streams}


@pytest.mark.parametrize(
    ("value", "tensors", "expected"),
    [
        ((None, A, B), None, {"self": A}),
        ((A, (B, None, 3, C)), "all", {"self@0": A, "self@1.0": B, "self@1.3": C}),
        ((A, (B, C)), ["1.0", 0], {"self@0": A, "self@1.0": B}),
        ({"x": A, "y": [B]}, "ALL", {"self@x": A, "self@y.0": B}),
        (Result(None, A, (B, C)), "states", {"self@states.0": B, "self@states.1": C}),
        (Result(None, A, (B, C)), None, {"self": A}),
        (Pair(A, B), "right", {"self@right": B}),
        (UserDict(x=A), "x", {"self@x": A}),
        (TensorDict({"x": {"y": A}}, [2]), "all", {"self@x.y": A}),
        (A, "all", {"self@0": A}),
    ],
)
def test_tensors_are_picked_from_an_output(path, value, tensors, expected):
    assert_same_tree(record(path, Returns(value), tensors=tensors), expected)


def test_arguments_and_keyword_arguments(path):
    kwargs = {"mask": None, "memory": (B, C)}
    rules = [
        {"layers": "self", "record": "input", "tensors": t} for t in ("all", "first", "memory")
    ]
    got = record(path, Returns(A), None, A, kwargs=kwargs, layers=None, rules=rules)
    assert_same_tree(got, {"self": A, "self@1": A, "self@memory.0": B, "self@memory.1": C})


def test_a_packed_sequence_through_an_lstm(path):
    model, packed = nn.LSTM(4, 3), pack_sequence([torch.randn(3, 4), torch.randn(1, 4)])
    kinds = ["output", "output_grad"]
    with (
        Recorder(model, path, layers="self", record=kinds, tensors="0.data") as recorder,
        recorder.step(),
    ):
        output, _ = model(packed)
        output.data.square().sum().backward()
    assert_same(open_run(path)["train/output/self@0.data"].tensor(0), output.data)
    assert_same(open_run(path)["train/output_grad/self@0.data"].tensor(0), 2 * output.data)


def test_a_time_first_layer_with_batch_axis(path):
    model, x = nn.GRU(4, 3), torch.randn(5, 2, 4)
    kinds = ["output", "output_grad"]
    with (
        Recorder(model, path, layers="self", record=kinds, batch_axis=1) as recorder,
        recorder.step(),
    ):
        output, _ = model(x)
        output.square().sum().backward()
    assert np.array_equal(open_run(path)["train/output/self"][1], output[:, 1].detach())
    assert_same(open_run(path)["train/output_grad/self"].tensor(0), 2 * output.transpose(0, 1))


def test_channels_last(path):
    model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.ReLU(inplace=True))
    x = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    expected = model[0](x)
    assert not expected.is_contiguous()
    assert_same(record(path, model, x, layers=0)["0"], expected)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.bool, torch.int16, torch.float8_e4m3fn])
def test_other_dtypes(path, dtype):
    assert_same(record(path, Returns(A.to(dtype).T))["self"], A.to(dtype).T)


def test_a_complex_gradient(path):
    model, x = nn.Linear(4, 3, dtype=torch.complex64), torch.randn(2, 4, dtype=torch.complex64)
    with Recorder(model, path, layers="self", record="output_grad") as recorder, recorder.step():
        output = model(x)
        output.retain_grad()
        (output.conj() * (1 + 2j)).real.sum().backward()
    assert_same(open_run(path)["train/output_grad/self"].tensor(0), output.grad)


def test_row_axes_and_dtype(path):
    x = torch.randn(2, 3, 4)
    got = record(path, Returns((x, x.long())), tensors="all", row_axes=2, dtype="bf16")
    assert_same_tree(got, {"self@0": x.bfloat16(), "self@1": x.long()})
    assert open_run(path)["train/output/self@0"].shape == (6, 4)


def test_a_cast_that_overflows_is_reported(path):
    with pytest.warns(TapWarning, match="train/output/self holds infinities.*dtype: bfloat16"):
        record(path, Returns(A * 1e6), dtype="float16")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_padded_and_keeps_its_sizes(path, layout):
    got = record(path, Returns(torch.nested.nested_tensor([A, B[:1]], layout=layout)))
    padded = torch.stack([A, torch.cat([B[:1], torch.zeros(1, 4)])])
    assert_same_tree(got, {"self": padded, "self@sizes": torch.tensor([[2, 4], [1, 4]])})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_encoder_on_its_fast_path(path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, mask = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        got = record(path, model, x, kwargs={"src_key_padding_mask": mask}, layers="layers.1")
        torch.testing.assert_close(got["layers.1"], model(x, src_key_padding_mask=mask))
    assert got["layers.1@sizes"].tolist() == [[5, 8], [3, 8]]


def test_a_sparse_gradient_of_ten_million_rows_stays_sparse(path):
    model = nn.Embedding(10_000_000, 4, sparse=True, _weight=torch.empty(10_000_000, 4))
    optimizer, ids = torch.optim.SGD(model.parameters()), torch.tensor([9_999_999, 5, 5])
    scaler = torch.amp.GradScaler("cpu")
    with Recorder(
        model, path, layers="self", record="param_grad", optimizers=optimizer
    ) as recorder:
        with recorder.step():
            scaler.scale((model(ids) * torch.arange(4)).sum()).backward()
            scaler.step(optimizer)
    assert recorder.stats.bytes_recorded < 1000
    stream = open_run(path)["train/param_grad/weight"]
    got, expected = stream.tensor(0).coalesce(), model.weight.grad.coalesce()
    assert got.shape == expected.shape
    assert_same_tree([got.indices(), got.values()], [expected.indices(), expected.values()])
    assert stream.read(0)[5].tolist() == [0, 2, 4, 6]


def test_a_batch_keeps_its_structure_strings_and_numbers(path):
    batch = {"x": (A, [B]), "ids": ["a", "b"], "meta": {"index": [7, 8], 3: 0.5}, "none": None}
    got = record(
        path, Returns(A), batch={**batch, "array": np.arange(2)}, layers=None, record="batch"
    )
    assert list(got) == ["array", "ids", "meta.3", "meta.index", "x.0", "x.1.0"]
    assert_same_tree(open_run(path).batch(0), {**batch, "array": torch.arange(2)})


def test_a_bare_batch_a_dataclass_and_a_choice_of_paths(tmp_path):
    rule = {"layers": None, "record": "batch"}
    assert_same_tree(record(tmp_path / "bare", Returns(A), batch=A, **rule), {"0": A})
    assert_same(open_run(tmp_path / "bare").batch(0), A)
    record(tmp_path / "some", Returns(A), batch=Result(A, B, [C]), tensors="logits", **rule)
    batch = open_run(tmp_path / "some").batch(0)
    assert_same_tree([batch.loss, batch.logits, batch.states], [None, B, [None]])


def test_an_object_in_the_batch_is_a_warning_and_the_rest_is_stored(path):
    with pytest.warns(TapWarning, match="train/batch/file holds a object, of which only the type"):
        got = record(
            path, Returns(A), batch={"x": A, "file": object()}, layers=None, record="batch"
        )
    assert_same(got["x"], A)


def test_experts_that_get_no_rows_or_are_not_called(path):
    model, x = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), torch.randn(3, 4)
    with Recorder(model, path, layers="*", record=["output", "output_grad"]) as recorder:
        for rows in (0, 3, 0, 2):
            with recorder.step():
                outputs = [model[0](x[:rows]), model[1](x) if rows == 3 else x]
                torch.cat(outputs).sum().backward()
    run = open_run(path)
    for kind in ("output", "output_grad"):
        assert run[f"train/{kind}/0"].index["dim0"].tolist() == [0, 3, 0, 2]
        assert run[f"train/{kind}/1"].steps == [1]
    assert_same(run["train/output/0"].tensor(3), model[0](x[:2]))


def test_a_tensor_with_no_values_of_its_own_is_a_warning(path):
    model = nn.Linear(4, 2)
    warning = pytest.warns(TapWarning, match="train/output/self is not recorded: .*vmap")
    with (
        warning,
        Recorder(model, path, layers="self", record=["output"]) as recorder,
        recorder.step(),
    ):
        result = torch.vmap(model)(A)
    torch.testing.assert_close(result, model(A))
    assert open_run(path).streams == []


def test_a_dataclass_with_a_field_that_was_never_set(path):
    late = ("late", int, field(init=False))
    output = make_dataclass("Output", [late, "x"])(torch.ones(2))
    model = nn.Identity()
    with Recorder(model, path, layers="self") as recorder, recorder.step():
        model(output)
    assert_same(open_run(path)["train/output/self"].tensor(0), output.x)


LOOKALIKES = {
    "turned": lambda x: x.T,
    "negated by a flag": lambda x: x._neg_view(),
    "another dtype": lambda x: x.view(torch.int32),
    "another shape": lambda x: x.reshape(2, 8),
    "sparse": lambda x: x.to_sparse(),
    "compressed rows": lambda x: x.to_sparse_csr(),
    "mkldnn": lambda x: x.to_mkldnn(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "zeros without memory": lambda x: torch._efficientzerotensor(x.shape),
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("change", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_tensor_that_only_looks_like_the_last_gets_its_own_value(path, change):
    model, x = nn.Identity(), torch.randn(4, 4)
    given = [x, x, change(x), x]
    with Recorder(model, path, layers="self") as recorder:
        for value in given:
            with recorder.step():
                model(value)
    for step, value in enumerate(given):
        dense = torch.stack(value.unbind()) if value.is_nested else value.to_dense()
        assert_same(open_run(path)["train/output/self"].tensor(step).to_dense(), dense)


def test_nor_does_one_inside_a_transform_pass_for_a_plain_one(path):
    model, x = nn.Linear(4, 4), torch.randn(3, 2, 2, 4)
    with Recorder(model, path, layers="self", record=["output", "output_grad"]) as recorder:
        for step in range(3):
            with recorder.step():
                if step != 1:
                    model(x[0]).sum().backward()
                    continue
                with pytest.warns(TapWarning, match="inside vmap or a torch.func"):
                    torch.vmap(torch.func.grad(lambda one: model(one).sum()))(x)
    run = open_run(path)
    assert run["train/output/self"].steps == run["train/output_grad/self"].steps == [0, 2]


def test_a_container_that_holds_itself_gives_its_tensors_once(path):
    def looped(x):
        value = {"x": x, "list": [x + 1]}
        value["list"].append(value["list"])
        value["all"] = value
        return value

    model, x = nn.Sequential(nn.Identity()), torch.ones(2)
    rule = {"layers": "0", "record": ["output", "batch"], "tensors": "all"}
    with pytest.warns(TapWarning, match=r"train/batch/(all|list\.1) is not recorded: it holds it"):
        with Recorder(model, path, **rule) as recorder, recorder.step(looped(x)):
            model(looped(x))
    run = open_run(path)
    assert_same_tree(run.batch(0), {"x": x, "list": [x + 1, None], "all": None})
    assert [name for name in run if "output" in name] == [
        "train/output/0@list.0",
        "train/output/0@x",
    ]
    with DataSaver("saved.zarr") as saver, pytest.raises(ConfigError, match="it holds itself"):
        saver.save(looped(x))
