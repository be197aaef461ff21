"""`log: true`, with real loggers."""

import threading

import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_tap import ActivationTap, ConfigError, Recorder, TapWarning, open_run
from lightning_tap.format.summary_fields import MOMENTS_FIELDS
from tests.support import models
from tests.support.gpu import World
from tests.support.stats import assert_moments


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_loggers_get_every_step_under_the_trainers_step(path, monkeypatch, on_gpu):
    world = World(monkeypatch, seed=1) if on_gpu else None
    loggers = [TensorBoardLogger("board"), CSVLogger("table")]
    rules = [
        {"layers": "head", "reduce": "moments", "log": True, "stages": ["train", "val"]},
        {"layers": "stem", "record": "output_grad", "reduce": "norm", "log": True},
        {"layers": "blocks.0", "reduce": "moments"},
    ]
    model, tap = models.Model(), ActivationTap(path, rules=rules, name="probe")
    trainer = models.trainer(tap, logger=loggers, accumulate_grad_batches=2)
    trainer.fit(model, models.loader(), models.loader(8))
    if world:
        assert threading.main_thread() not in world.synchronizing_threads

    events = EventAccumulator(loggers[0].log_dir).Reload()
    table = pd.read_csv(f"{loggers[1].log_dir}/metrics.csv")
    keys = {key for key in events.Tags()["scalars"] if key.startswith("probe/")}
    assert keys == set(table.columns) - {"step"}
    assert len(keys) == 2 * len(MOMENTS_FIELDS) + 1

    def curve(key):
        rows = table[["step", key]].dropna()
        points = [(event.step, event.value) for event in events.Scalars(key)]
        assert rows.to_numpy().ravel().tolist() == pytest.approx([n for p in points for n in p])
        return [step for step, _ in points], [value for _, value in points]

    for stage, steps in (("train", [0, 0, 1, 1, 2, 2]), ("val", [2, 2])):
        curves = [curve(f"probe/{stage}/output/head/{field}") for field in MOMENTS_FIELDS]
        assert curves[0][0] == steps
        for step, output in enumerate(model.seen[f"{stage}/output/head"]):
            assert_moments([values[step] for _, values in curves], output.numpy())
    norms = [gradient.norm().item() for gradient in model.seen["train/output_grad/stem"]]
    assert curve("probe/train/output_grad/stem/norm")[1] == pytest.approx(norms)


def test_a_recorder_takes_a_function_and_an_error_loses_no_finished_step(path):
    model, logged = nn.Identity(), []

    def log(numbers, step):
        logged.append((step, numbers))

    with pytest.raises(ZeroDivisionError):
        with Recorder(model, path, layers="self", reduce="max:1", log=log) as recorder:
            for step in range(2):
                with recorder.step():
                    model(torch.tensor([[step, 0.0], [3, 4]]))
                    model(torch.tensor([[5.0]]))
            raise ZeroDivisionError
    start = "tap/train/output/self"
    assert logged == [
        (step, {f"{start}/max.0": step, f"{start}/max.1": 4, f"{start}/call1/max.0": 5})
        for step in range(2)
    ]


def test_a_rule_may_log_some_of_the_steps_that_another_records(path):
    model, steps = nn.Identity(), []
    rules = [{"layers": "self", "reduce": "stats"}]
    rules.append({**rules[0], "log": True, "every": 2})
    with Recorder(model, path, rules=rules, log=lambda _, step: steps.append(step)) as recorder:
        for _ in range(5):
            with recorder.step():
                model(torch.ones(3))
    assert steps == [0, 2, 4]
    assert open_run(path)["train/output/self@stats"].index["step"].tolist() == [0, 1, 2, 3, 4]


def test_what_cannot_be_logged_is_said(path):
    model = nn.Identity()
    with pytest.raises(ConfigError, match="not whole tensors: add, say, reduce: moments"):
        ActivationTap(layers="head", log=True)
    with pytest.raises(ConfigError, match="not whole tensors"):
        Recorder(model, path, layers="self", log=print)
    with pytest.raises(ConfigError, match="log needs a function"):
        Recorder(model, path, layers="self", reduce="moments", log=True)
    with pytest.raises(ConfigError, match="log would get no numbers"):
        Recorder(model, path, rules=[{"layers": "self"}], log=print)
    with pytest.warns(TapWarning, match="recorded but not logged: .* from 1 to 64 numbers"):
        with Recorder(model, path, layers="self", reduce="mean:0", log=print) as recorder:
            with recorder.step():
                model(torch.ones(2, 65))
    tap = ActivationTap("other.zarr", layers="head", reduce="moments", log=True)
    with pytest.warns(TapWarning, match="the Trainer has no logger"):
        models.trainer(tap, max_steps=1).fit(models.Model(), models.loader())


def test_a_loggers_exception_is_one_warning_under_on_error_warn(path):
    class Refusing(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any(name.startswith("tap/") for name in metrics):
                raise ValueError("bad name")

    tap = ActivationTap(path, layers="head", reduce="moments", log=True, on_error="warn")
    trainer = models.trainer(tap, logger=Refusing("table"), log_every_n_steps=1)
    with pytest.warns(TapWarning, match="Logging raised ValueError: bad name") as told:
        trainer.fit(models.Model(), models.loader())
    assert len([each for each in told if each.category is TapWarning]) == 1
    assert open_run(path)["train/output/head@moments"].steps == list(range(6))
