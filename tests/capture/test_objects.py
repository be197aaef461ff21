"""Tensors inside objects, values that share their parts, and layers that add to their input."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import distributions, nn

from lightning_tap import DataSaver, Recorder, TapWarning, open_run
from tests.capture.test_values import A, B, C, Returns, record
from tests.support.checks import assert_same, assert_same_tree


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    @property
    def costly(self):
        raise AssertionError("a property was evaluated")


class Slotted:
    __slots__ = ("never_set", "x")

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    ("value", "tensors", "expected"),
    [
        (SimpleNamespace(x=A, more=[B]), "all", {"self@x": A, "self@more.0": B}),
        (Plain(_x=A, y=B, _same=B, layer=nn.Linear(1, 1)), "all", {"self@y": B, "self@_x": A}),
        (Slotted(A), None, {"self": A}),
        (distributions.Normal(A, B.exp()), None, {"self": A}),
        ((distributions.Normal(A, B.exp()), C), None, {"self": C}),
        ((distributions.Normal(A, B.exp()), C), "0.scale", {"self@0.scale": B.exp()}),
        (distributions.Categorical(torch.ones(2)), "all", {"self@probs": torch.ones(2) / 2}),
        ({"n": A.numpy()[::-1], "x": B}, "all", {"self@n": A.flip(0), "self@x": B}),
        ({"n": A.numpy(), "x": B}, None, {"self": B}),
        (A.numpy(), None, {"self": A}),
        (
            {"n": np.ma.masked_less(A.numpy(), 0), "words": np.array(["a"])},
            "all",
            {"self@n": A, "self@n.mask": A < 0},
        ),
    ],
)
def test_tensors_are_picked_from_objects(path, value, tensors, expected):
    assert_same_tree(record(path, Returns(value), tensors=tensors), expected)


def test_the_gradient_of_a_distributions_parameter(path):
    class Policy(nn.Linear):
        def forward(self, x):
            normal = distributions.Normal(super().forward(x), 1.0)
            return distributions.Independent(normal, 1), x.numpy()

    model, kinds = Policy(4, 4), ["output", "output_grad"]
    with Recorder(model, path, layers="self", record=kinds, tensors="all") as recorder:
        with recorder.step():
            policy, _ = model(A)
            policy.log_prob(B).sum().backward()
    got = open_run(path)["train/output_grad/self@0.base_dist.loc"].tensor(0)
    torch.testing.assert_close(got, B - policy.mean)


def language_model():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaModel(LlamaConfig(vocab_size=9, num_hidden_layers=2, use_cache=True, **sizes))


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_cache_of_a_language_model(path, is_compiled):
    model, ids = language_model().eval(), torch.tensor([[3, 4]])
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    rules = [{"layers": "self", "tensors": t} for t in ("first", "past_key_values")]
    with Recorder(model, path, rules=rules) as recorder, recorder.step():
        output = call(ids)
    run = open_run(path)
    assert len(run.streams) == 5
    assert_same(run["train/output/self"].tensor(0), output.last_hidden_state)
    for number, layer in enumerate(output.past_key_values.layers):
        name = f"train/output/self@past_key_values.layers.{number}"
        assert_same(run[f"{name}.keys"].tensor(0), layer.keys)
        assert_same(run[f"{name}.values"].tensor(0), layer.values)


@pytest.mark.slow
def test_objects_in_a_compiled_graph(path):
    class Layer(nn.Module):
        def forward(self, x):
            normal = distributions.Normal(x + 1, x.exp(), validate_args=False)
            return Plain(normal=normal, plain=Plain(x=x * 2))

    model = nn.Sequential(Layer())
    with Recorder(model, path, layers="0", tensors="all") as recorder, recorder.step():
        torch.compile(model, backend="aot_eager", fullgraph=True)(A)
    run = open_run(path)
    assert_same_tree(
        {name.partition("@")[2]: run[name].tensor(0) for name in run},
        {"normal.loc": A + 1, "normal.scale": A.exp(), "plain.x": A * 2},
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_batches_of_pytorch_geometric(tmp_path):
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Batch, Data, HeteroData

    edges = torch.tensor([[0, 1], [1, 0]])
    graphs = [Data(x=x, edge_index=EdgeIndex(edges), name=n) for x, n in ((A, "a"), (B, "b"))]
    batch, kinds = Batch.from_data_list(graphs), ["batch", "input"]
    record(tmp_path / "same", nn.Identity(), batch, batch=batch, record=kinds)
    run = open_run(tmp_path / "same")
    assert_same(run["train/input/self"].tensor(0), batch.x)
    assert_same_tree(run.batch(0), {**batch.to_dict(), "edge_index": batch.edge_index.as_tensor()})

    mixed = HeteroData({"user": {"x": A}, ("user", "likes", "user"): {"edge_index": edges}})
    record(tmp_path / "mixed", nn.Identity(), A, batch=mixed, record="batch", layers=None)
    again = HeteroData.from_dict(open_run(tmp_path / "mixed").batch(0))
    assert_same_tree(again.to_dict(), mixed.to_dict())


def test_an_object_as_the_batch(path):
    batch = Plain(x=A, ids=["a", "b"], options=SimpleNamespace(rate=0.5), _lock=object())
    record(path, Returns(A), batch=batch, layers=None, record="batch")
    got = vars(open_run(path).batch(0))
    assert_same_tree(got, {"x": A, "ids": ["a", "b"], "options": SimpleNamespace(rate=0.5)})


def test_a_container_that_is_simply_there_twice_is_recorded_twice(path):
    shared = {"x": A, "more": [B]}
    value = {"a": shared, "b": shared}
    rule = {"record": ["output", "batch"], "tensors": "all"}
    record(path, Returns(value), batch=value, **rule)
    assert_same_tree(open_run(path).batch(0), value)
    assert_same(open_run(path)["train/output/self@b.more.0"].tensor(0), B)


def test_objects_that_all_refer_to_each_other_are_visited_once(path):
    nodes = [Plain(x=torch.tensor(n)) for n in range(80)]
    for node in nodes:
        node.others = list(nodes)
    got = record(path, Returns(nodes[0]), tensors="all")
    assert {name: int(value) for name, value in got.items()} == {
        "self@x": 0,
        **{f"self@others.{n}.x": n for n in range(1, 80)},
    }


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


def test_containers_that_share_their_parts_take_no_exponential_time(path):
    value = {"tensors": doubled(A, 50), "numbers": doubled(1, 50), "x": B}
    rule = {"record": ["output", "batch"], "tensors": "all"}
    with pytest.warns(TapWarning) as warned:
        record(path, Returns(value), batch=value, **rule)
    assert any("batch/numbers is not recorded: it holds the same" in str(w.message) for w in warned)
    assert len(open_run(path).streams) == 2 * 5
    assert_same(open_run(path).batch(0)["x"], B)


def nested(value, depth):
    for _ in range(depth):
        value = {"a": value}
    return value


def test_nesting_is_refused_by_name_past_64_containers(tmp_path):
    rule = {"record": ["output", "batch"], "tensors": "all"}
    record(tmp_path / "fits", Returns(nested(A, 64)), batch=nested(A, 64), **rule)
    assert_same_tree(open_run(tmp_path / "fits").batch(0), nested(A, 64))
    value = {"x": B, "a": nested(A, 5000)}
    with pytest.warns(TapWarning, match="(a.){63}a.* more than 64 containers") as warned:
        got = record(tmp_path / "deep", Returns(value), batch=value, **rule)
    assert [str(w.message).split("/")[1] for w in warned] == ["batch", "output"]
    assert_same_tree(got, {"x": B, "self@x": B})


def test_a_mapping_that_raises_is_a_warning(path):
    class Lazy(dict):
        def __getitem__(self, key):
            raise OSError("offline")

    with pytest.warns(TapWarning, match="output/self leaves out '1': .*Lazy raised OSError"):
        assert_same(record(path, Returns((A, Lazy(x=B))))["self"], A)


def test_a_saver_takes_an_object(path):
    with DataSaver(path) as saver:
        saver.save({"policy": distributions.Normal(A, 1.0)})
    assert_same(open_run(path)["policy.loc"].tensor(0), A)


def test_a_tensordict_module_records_what_it_reads_and_writes(path):
    model = TensorDictSequential(
        TensorDictModule(nn.Linear(4, 4), ["observation"], [("next", "hidden")]),
        TensorDictModule(nn.Linear(4, 3), [("next", "hidden")], ["action"]),
    )
    data, kinds = TensorDict({"observation": A}, [2]), ["input", "output", "output_grad"]
    with Recorder(model, path, layers="module.*", record=kinds) as recorder, recorder.step():
        model(data)["action"].sum().backward()
    run = open_run(path)
    assert_same(run["train/output/module.0"].tensor(0), data["next", "hidden"])
    assert_same(run["train/input/module.1"].tensor(0), data["next", "hidden"])
    assert_same(run["train/output/module.1"].tensor(0), data["action"])
    assert_same(run["train/output_grad/module.1"].tensor(0), torch.ones(2, 3))


class Adds(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, given):
        return self.function(given)


def set_item(container, key, value):
    container[key] = value
    return container


ADDING = {
    "in place": ({"x": A}, lambda d: set_item(d, "h", d["x"] * 2)),
    "over an old result": ({"x": A, "h": B, "y": C}, lambda d: set_item(d, "h", d["x"] * 2)),
    "into an old result": ({"x": A, "h": B}, lambda d: [d["h"].copy_(d["x"] * 2), d][1]),
    "to a copy": ({"x": A}, lambda d: {**d, "h": d["x"] * 2}),
    "beside a loss": ({"x": A}, lambda d: (set_item(d, "h", d["x"] * 2), d["x"].sum())),
    "to a list": ([A], lambda items: [*items, items[0] * 2]),
    "to an object": (Plain(x=A), lambda o: [setattr(o, "h", o.x * 2), o][1]),
    "to a TensorDict": (TensorDict({"x": A}, [2]), lambda d: d.set("h", d["x"] * 2)),
    "nothing": ({"x": A * 2, "y": B}, lambda d: d),
}


@pytest.mark.parametrize(("given", "function"), ADDING.values(), ids=ADDING)
def test_the_output_is_what_a_layer_adds_to_its_input(path, given, function):
    model = Adds(function)
    with Recorder(model, path, layers="self", start=1) as recorder:
        for step in range(3):
            with recorder.step(), torch.no_grad():
                model(given=copy.deepcopy(given)) if step == 2 else model(copy.deepcopy(given))
    for step in (1, 2):
        assert_same(open_run(path)["train/output/self"].tensor(step), A * 2)


def test_other_layers_keep_their_first_tensor_and_pay_for_no_second_hook(path):
    model = nn.Sequential(nn.Identity(), Adds(lambda x: (x, x * 2)))
    with Recorder(model, path, layers="*") as recorder, recorder.step():
        model(A)
        assert not any(layer._forward_pre_hooks for layer in model)
    assert_same(open_run(path)["train/output/1"].tensor(0), A)


@pytest.mark.slow
def test_under_compile_a_layer_that_adds_to_its_input_is_a_warning(path):
    model = nn.Sequential(Adds(ADDING["in place"][1]))
    with Recorder(model, path, layers="0") as recorder, recorder.step():
        with pytest.warns(TapWarning, match="a Adds returns the container.*tensors: hidden"):
            torch.compile(model, backend="aot_eager", fullgraph=True)({"x": A})
