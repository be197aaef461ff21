"""Which layers a pattern selects, and rules that can't be followed."""

import pytest
import torch
from torch import nn

from lightning_tap import ConfigError, Recorder, open_run
from tests.support import models


class Wide(nn.Linear):
    pass


def selected(path, **rule):
    model = models.network()
    model.head = Wide(8, 2)
    with Recorder(model, path, **rule) as recorder, recorder.step():
        model(torch.randn(2, 4))
    return [name.removeprefix("train/output/") for name in open_run(path).streams]


@pytest.mark.parametrize(
    ("layers", "exclude", "expected"),
    [
        ("blocks.0.mlp", None, ["blocks.0.mlp"]),
        ("*", None, ["blocks", "head", "stem"]),
        ("blocks.*.n*", None, ["blocks.0.norm", "blocks.1.norm"]),
        ("**.2", None, ["blocks.0.mlp.2", "blocks.1.mlp.2"]),
        ("**.head", None, ["head"]),
        ("stem.**", None, ["stem.0", "stem.1"]),
        ("re:stem|blocks\\.[1-9]", None, ["blocks.1", "stem"]),
        ("type:Linear", "blocks.**", ["head", "stem.0"]),
        ("Type: torch.nn.LayerNorm", "blocks.0.**", ["blocks.1.norm"]),
        (["self", "type:Wide"], None, ["head", "self"]),
        ("stem.*", "type:BatchNorm1d", ["stem.0"]),
    ],
)
def test_patterns(path, layers, exclude, expected):
    assert selected(path, layers=layers, exclude=exclude) == expected


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            {"layers": "haed"},
            "layers='haed' matches no layer of Sequential. The nearest are 'head'",
        ),
        ({"layers": ["head", "mlp"]}, r"write '\*\*.mlp', which matches 'blocks.0.mlp'"),
        ({"layers": "type:Linar"}, "nearest are 'type:Linear'"),
        ({"layers": "re:blocks.0.m"}, "matches no layer"),
        ({"layers": "*", "exclude": "haed"}, "exclude='haed' matches no layer"),
        ({"layers": "head", "exclude": "*"}, "removes all"),
        ({"layers": "head", "ranks": 2}, "write ranks from 0 to 0"),
        (
            {"rules": [{"layers": "*"}, {"layers": "head", "row_axes": 2}]},
            "rules 1 and 2 both record train/output/head, with row_axes=1 and row_axes=2",
        ),
        (
            {
                "rules": [
                    {"layers": n, "record": "state_dict", "dtype": d}
                    for n, d in (("self", None), ("head", "bf16"))
                ]
            },
            "both record train/state_dict/head.weight, with dtype",
        ),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused_before_the_run_is_made(path, rule, message):
    with pytest.raises(ConfigError, match=message):
        selected(path, **rule)
    assert not path.exists()


def test_a_container_is_skipped_or_refused_and_a_shared_layer_is_one_stream(path):
    layer = nn.Identity()
    model = nn.ModuleDict({"blocks": nn.ModuleList([layer, layer])})
    with pytest.raises(ConfigError, match=r"never called: write 'blocks.\*'"):
        Recorder(model, path, layers="blocks")
    with Recorder(model, path, layers="**") as recorder, recorder.step():
        for block in model["blocks"]:
            block(torch.ones(1))
    run = open_run(path)
    assert run.streams == ["train/output/blocks.0"]
    assert run["train/output/blocks.0"].index["call"].tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_layer_is_refused_before_the_run_is_made(path):
    model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)))
    with pytest.raises(ConfigError, match="'0' is TorchScript, which takes no hooks: exclude it"):
        Recorder(model, path, layers="0")
    assert not path.exists()
