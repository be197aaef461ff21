"""`save` with gradients and in workers, a Recorder's `plan`, and the messages of a first use."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_tap import ActivationTap, ConfigError, Recorder, TapWarning, open_run
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree


class Scoring(nn.Module):
    """Saves a view between its layers, which it then changes in place."""

    recorder = None

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        scores = self.layer(x)
        self.recorder.save("scores", {"raw": scores, "note": "text"}, grad=True)
        return scores.relu_()


WAYS = {
    "eager": lambda model: model,
    "checkpoint": lambda model: partial(checkpoint, model, use_reentrant=False),
    "reentrant": lambda model: partial(checkpoint, model, use_reentrant=True),
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_save_with_grad_records_each_calls_unscaled_gradient(path, way):
    model, x = Scoring(), torch.randn(2, 2, 3, 4, requires_grad=True)
    scaler, forward = torch.amp.GradScaler("cpu"), WAYS[way](model)
    with Recorder(model, path) as model.recorder, model.recorder.step():
        scaler.scale(forward(x[0]).sum() + 2 * forward(x[1]).sum()).backward()
    run = open_run(path)
    assert run.streams[-1:] == ["train/custom_grad/scores.raw"]
    assert len(run["train/custom/scores.raw"].index) == 2
    for call in range(2):
        scores = model.layer(x[call])
        assert_same(run["train/custom/scores.raw"].tensor(0, call=call), scores)
        gradient = run["train/custom_grad/scores.raw"].tensor(0, call=call)
        assert_same(gradient, (scores > 0) * (call + 1.0))


def test_a_taps_saved_gradient_follows_the_rule_for_custom(path):
    class Saving(models.Model):
        def forward(self, x):
            output = super().forward(x)
            tap.save("head", output, grad=True)
            return output

    tap, model = ActivationTap(path, record="custom", every=2, reduce="max"), Saving()
    models.trainer(tap).fit(model, models.loader())
    stream = open_run(path)["train/custom_grad/head@max"]
    assert stream.steps == [0, 2, 4]
    assert_same(stream.tensor(4), model.seen["train/output_grad/head"][4].max())


@pytest.mark.parametrize(
    ("needs_grad", "reason"), [(False, "did not require a gradient"), (True, "no backward pass")]
)
def test_a_saved_tensor_that_gets_no_gradient_warns(path, needs_grad, reason):
    with pytest.warns(TapWarning, match=f"No record of train/custom_grad/x: .*{reason}"):
        with Recorder(nn.Identity(), path) as recorder, recorder.step():
            recorder.save("x", torch.ones(2, requires_grad=needs_grad), grad=True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("owner", ["tap", "recorder"])
def test_a_save_in_a_forked_worker_warns_once(path, owner):
    def collate(number):
        with warnings.catch_warnings(record=True, action="always") as told:
            saver.save("number", number)
        return [str(each.message) for each in told]

    with Recorder(nn.Identity(), path) as recorder, recorder.step():
        saver = recorder if owner == "recorder" else ActivationTap("tap.zarr")
        options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": collate}
        (message,), second = DataLoader(range(2), **options)
        recorder.save("own", 1)
    assert "save('number') is not recorded: it was called in another process" in message
    assert not second
    assert open_run(path).streams == ["train/custom/own"]


def test_a_recorders_plan_says_what_its_steps_then_record(path, capsys):
    model, x = Scoring(), torch.randn(2, 3, 4)
    optimizer = torch.optim.SGD(model.parameters())
    kinds = ["output", "output_grad", "param_grad"]
    with Recorder(model, path, layers="layer", record=kinds, optimizers=optimizer) as recorder:
        model.recorder = recorder
        before = {"weight": model.layer.weight.clone(), "rng": torch.get_rng_state()}
        preview = recorder.plan(x, steps=10)
        assert_same_tree({"weight": model.layer.weight, "rng": torch.get_rng_state()}, before)
        assert model.layer.weight.grad is None
        with recorder.step():
            model(x).sum().backward()
            optimizer.step()
    assert "train/output_grad/layer" in capsys.readouterr().out
    run = open_run(path)
    assert sorted(stream.name for stream in preview.rules[0].streams) == sorted(run.streams)
    assert {tuple(run[name].steps) for name in run.streams} == {(0,)}
    assert preview.bytes_per_step == recorder.stats.bytes_recorded


def test_a_recorder_whose_step_was_never_entered_says_so_once(path):
    model = models.network()
    with pytest.warns(TapWarning, match="no step was entered.*with recorder.step") as told:
        with Recorder(model, path, rules=[{"layers": "**"}, {"record": "loss"}]) as recorder:
            model(torch.randn(2, 4))
        recorder.close()
    assert len(told) == 1


@pytest.mark.parametrize(
    ("settings", "quoted"),
    [
        ({"layers": r"re:block\.\d"}, r"layers='re:block\.\d' matches no layer"),
        ({"layers": "type:ModuleList"}, "layers='type:ModuleList' is a container"),
        ({"layers": "0.*", "exclude": r"re:0\.\d"}, r"exclude=['re:0\.\d'] removes all"),
    ],
)
def test_a_pattern_is_quoted_as_it_was_written(path, settings, quoted):
    with pytest.raises(ConfigError) as caught:
        Recorder(nn.Sequential(nn.ModuleList([nn.Tanh()])), path, **settings)
    assert quoted in str(caught.value)
    assert not path.exists()


def test_attention_weights_that_were_not_asked_for_get_a_hint(path):
    model = nn.TransformerEncoderLayer(4, 2, 4)
    with pytest.warns(TapWarning, match="self_attn@1: .*need_weights=True"):
        with Recorder(model, path, layers="self_attn", tensors="1") as recorder, recorder.step():
            model(torch.randn(3, 4))
