"""`TapCallback` among the Trainer's other parts: copies, callbacks, optimizers and the Hub."""

import copy
import gc
import json
import pickle
import weakref
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects

from lightning_tap import ConfigError, TapWarning, open_run
from lightning_tap.huggingface import TapCallback
from tests.support.checks import assert_same, assert_same_tree
from tests.support.huggingface import Accounting, texts, tiny_gpt2

LOGGED = {"layers": "lm_head", "reduce": "moments", "log": True}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_trainer_trains_and_records_its_own_model(path, duplicate):
    original = Accounting(TapCallback(path, layers="lm_head"), max_steps=2)
    (twin := duplicate(original)).train()
    assert_same_tree(dict(original.model.state_dict()), dict(tiny_gpt2().state_dict()))
    assert_same(open_run(path)["train/output/lm_head"].tensor(1), twin.seen["train/logits"][1])


def test_a_shallow_copy_evaluates_its_own_data(path):
    twin = copy.copy(Accounting(TapCallback(path, layers="lm_head")))
    twin.eval_dataset = texts(6)
    with pytest.warns(TapWarning, match="This evaluation is not recorded"):
        twin.evaluate()
    assert len(twin.seen["val/batch"]) == 3


def test_a_trainer_and_its_model_are_freed(path):
    trainer = Accounting(TapCallback(path, layers="lm_head"))
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None


def test_on_log_gets_the_arguments_that_the_trainer_passes(path):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            given[any(name.startswith("tap/") for name in logs)] = kwargs

    given = {}
    Accounting(TapCallback(path, **LOGGED), Logger(), max_steps=1).train()
    assert given[True] == given[False]


@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_a_loggers_exception_follows_on_error(path, on_error):
    class Refusing(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if any(name.startswith("tap/") for name in logs):
                raise ValueError("bad name")

    trainer = Accounting(TapCallback(path, on_error=on_error, **LOGGED), Refusing(), max_steps=3)
    if on_error == "raise":
        with pytest.raises(ValueError, match="(?s)bad name.*on_error='warn'"):
            trainer.train()
    else:
        with pytest.warns(TapWarning, match="Logging raised ValueError: bad name") as told:
            trainer.train()
        assert len([each for each in told if each.category is TapWarning]) == 1
        assert open_run(path)["train/output/lm_head@moments"].steps == [0, 1, 2]


def test_a_new_optimizer_is_followed(path):
    class Replacing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 1:
                trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    tap = TapCallback(path, layers="transformer.ln_f", record="update")
    (trainer := Accounting(tap, Replacing(), max_steps=3)).train()
    before, after = (state["transformer.ln_f.bias"] for state in trainer.seen["state_dict"][1:])
    assert_same(open_run(path)["train/update/transformer.ln_f.bias"].tensor(1), after - before)


@pytest.fixture
def uploaded(monkeypatch):
    """Stands in for the Hub, and lists the files that its client would have sent."""
    files = []

    def upload_folder(folder_path, ignore_patterns=None, **options):
        found = [p.relative_to(folder_path).as_posix() for p in Path(folder_path).rglob("*")]
        files.extend(filter_repo_objects(found, ignore_patterns=ignore_patterns))
        (done := Future()).set_result(None)
        return done

    repo = SimpleNamespace(repo_id="out")
    hub = SimpleNamespace(create_repo=lambda *a, **k: repo, upload_folder=upload_folder)
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    monkeypatch.setattr(Accounting, "create_model_card", lambda *a, **k: None)
    return files


def test_no_push_takes_the_run_at_the_default_path(uploaded):
    options = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "save_strategy": "epoch"}
    trainer = Accounting(TapCallback(record="batch"), max_steps=1, **options)
    trainer.train()
    trainer.push_to_hub()
    assert open_run("out/_tap.zarr")["train/batch/input_ids"].steps == [0]
    assert "model.safetensors" in uploaded
    assert not [name for name in uploaded if "zarr" in name]


@pytest.mark.parametrize("where", ["out/run.zarr", "out/a/_b.zarr", "out/checkpoint-1/a", "link/a"])
def test_a_path_that_would_be_pushed_is_refused_before_it_is_written(uploaded, where):
    Path("link").symlink_to("out")
    trainer = Accounting(TapCallback(where, record="batch"), push_to_hub=True)
    with pytest.raises(ConfigError, match="push_to_hub would upload .* underscore"):
        trainer.train()
    assert not Path(where).exists()


def test_a_call_of_push_to_hub_is_refused_until_the_run_has_moved(uploaded):
    (trainer := Accounting(TapCallback("out/run.zarr", record="batch"), max_steps=1)).train()
    with pytest.raises(ConfigError, match="push_to_hub would upload"):
        trainer.push_to_hub()
    assert not uploaded
    Path("out/run.zarr").rename("out/_run.zarr")
    trainer.push_to_hub()
    assert uploaded and not [name for name in uploaded if "zarr" in name]


@pytest.mark.parametrize("is_pushed", [False, True])
def test_a_checkpoint_with_the_earlier_default_path_resumes_in_its_run(uploaded, is_pushed):
    options = {"save_strategy": "steps", "save_steps": 2}
    Accounting(TapCallback("out/tap.zarr", record="loss"), max_steps=2, **options).train()
    state = json.loads(Path("out/checkpoint-2/trainer_state.json").read_text())
    assert state["stateful_callbacks"]["lightning-tap/tap"]["path"].endswith("out/tap.zarr")
    trainer = Accounting(TapCallback(record="loss"), max_steps=3, push_to_hub=is_pushed)
    if is_pushed:
        with pytest.raises(ConfigError, match="out/_tap.zarr. If the run exists already, move it"):
            trainer.train(resume_from_checkpoint=True)
        Path("out/tap.zarr").rename("out/_tap.zarr")
        with pytest.warns(TapWarning, match="recording goes on in out/_tap.zarr"):
            trainer.train(resume_from_checkpoint=True)
    else:
        trainer.train(resume_from_checkpoint=True)
    (run,) = Path("out").glob("*.zarr")
    assert open_run(run)["train/loss/loss"].steps == [0, 1, 2]
