"""`TapCallback` under transformers' Trainer, against the Trainer's own account."""

import copy
import threading

import pytest
import torch
import transformers

from lightning_tap import ActivationTap, ConfigError, Recorder, TapWarning, open_run
from lightning_tap.huggingface import TapCallback
from tests.support.checks import assert_same, assert_same_tree, run_python
from tests.support.huggingface import Accounting, logged_norms, recorded_norms, texts, tiny_gpt2

HEAD = {"layers": "lm_head", "stages": ["train", "val"]}
STATES = ["state_dict", "optimizer", "rng", "param_grad", "update"]
EVERYTHING = [
    HEAD,
    {"layers": "lm_head", "record": ["output_grad", "input", "input_grad"]},
    {"layers": "transformer.ln_f", "record": "sample_grad_norm"},
    {"layers": "self", "record": STATES},
    {"record": ["batch", "loss"], "stages": ["train", "val"]},
]


def records(run, name):
    return [run[name].tensor(step) for step in run[name].steps]


class Probe(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.lm_head(torch.ones(1, 8))

    on_step_begin = on_substep_end = on_pre_optimizer_step = on_step_end


@pytest.mark.parametrize("order", [1, -1])
def test_every_kind_with_accumulation_clipping_and_evaluation(path, order):
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.01, "logging_steps": 1}
    options |= {"num_train_epochs": 2, "eval_strategy": "epoch"}
    trainer = Accounting(*[TapCallback(path, rules=EVERYTHING), Probe()][::order], **options)
    trainer.train()
    (untapped := Accounting(**options)).train()
    assert_same_tree(dict(trainer.model.state_dict()), dict(untapped.model.state_dict()))

    run, seen = open_run(path), trainer.seen
    for stage in ("train", "val"):
        assert_same_tree(records(run, f"{stage}/output/lm_head"), seen[f"{stage}/logits"])
        assert_same_tree(records(run, f"{stage}/loss/loss"), seen[f"{stage}/loss"])
        batches = [run.batch(step, stage=stage) for step in range(len(seen[f"{stage}/batch"]))]
        assert_same_tree(batches, seen[f"{stage}/batch"])
    assert_same_tree(records(run, "train/output_grad/lm_head"), seen["logits_grad"])
    columns = ["epoch", "batch_idx", "global_step"]
    places = [(epoch, n, 3 * epoch + n // 2) for epoch in range(2) for n in range(5)]
    assert run["train/loss/loss"].index[columns].tolist() == places
    assert run["val/loss/loss"].index[columns].tolist() == [
        (0, 0, 3),
        (0, 1, 3),
        (1, 0, 6),
        (1, 1, 6),
    ]

    firsts, lasts, bias = [0, 2, 4, 5, 7, 9], [1, 3, 4, 6, 8, 9], "transformer.ln_f.bias"
    assert run[f"train/state_dict/{bias}"].steps == run["train/rng/cpu"].steps == firsts
    for first, last in zip(firsts, lasts, strict=True):
        assert_same_tree(run.state_dict(first), seen["state_dict"][first])
        assert_same_tree(run.optimizer_state_dict(first), seen["optimizer"][first])
        assert_same(run[f"train/param_grad/{bias}"].tensor(last), seen["param_grad"][last][bias])
    change = seen["state_dict"][2][bias] - seen["state_dict"][0][bias]
    assert_same(run[f"train/update/{bias}"].tensor(1), change)
    assert run["train/sample_grad_norm/transformer.ln_f"].read(9).shape == (2,)
    assert recorded_norms(run) == pytest.approx(logged_norms(trainer), rel=1e-5)


def test_one_tap_serves_train_evaluate_and_predict_in_the_output_folder():
    tap = TapCallback(layers="lm_head", every=2)
    trainer = Accounting(tap)
    for _ in range(3):
        trainer.evaluate({"a": texts(4), "b": texts(2)})
    trainer.train()
    logits = trainer.predict(texts(2)).predictions
    run = open_run("out/_tap.zarr")
    assert tap.path == run.path
    assert run["train/output/lm_head"].steps == [0, 2, 4]
    index = run["val/output/lm_head"].index[["step", "dataloader_idx", "batch_idx"]]
    assert index.tolist() == [(0, 0, 0), (1, 0, 1), (2, 1, 0), (6, 0, 0), (7, 0, 1), (8, 1, 0)]
    assert (run["predict/output/lm_head"].read(0) == logits).all()
    trainer.remove_callback(tap)
    trainer.evaluate()
    assert len(open_run(tap.path).attempts) == 5


@pytest.mark.parametrize("first_tap", ["listed", "added", "absent"])
def test_a_resume_goes_on_with_no_hole_and_no_duplicate(path, first_tap):
    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "eval_steps": 1}
    options |= {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps"}
    rules = [HEAD, {"layers": "self", "record": "state_dict", "every": 2}]
    first = Accounting(*[TapCallback(path, rules=rules)] * (first_tap == "listed"), **options)
    if first_tap == "added":
        first.add_callback(TapCallback(path, rules=rules))
    first.fails_at = 9
    with pytest.raises(RuntimeError, match="the job died"):
        first.train()
    assert not first.model.lm_head._forward_hooks
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tap-")]
    second = Accounting(TapCallback(path, rules=rules), **options)
    second.train(resume_from_checkpoint=True)

    run, start = open_run(path), 7 if first_tap == "absent" else 0
    index = run["train/output/lm_head"].index[["step", "epoch", "batch_idx"]]
    assert index.tolist() == [(step, *divmod(step, 5)) for step in range(start, 10)]
    logits = first.seen["train/logits"][start:7] + second.seen["train/logits"]
    assert_same_tree(records(run, "train/output/lm_head"), logits)
    assert run["train/state_dict/transformer.ln_f.bias"].steps == [
        s for s in (0, 4, 7) if s >= start
    ]
    assert run["val/output/lm_head"].index["step"].tolist() == list(range(4 if start else 12))


def test_a_checkpoint_from_within_an_update_resumes_at_the_start_of_its_window(path):
    class SaveEarly(transformers.TrainerCallback):  # as the Trainer does after a SIGTERM
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 1:
                first._save_checkpoint(first.model, None)

    first = Accounting(
        TapCallback(path, layers="lm_head"), SaveEarly(), gradient_accumulation_steps=2
    )
    first.train()
    second = Accounting(TapCallback(path, layers="lm_head"), gradient_accumulation_steps=2)
    second.train(resume_from_checkpoint=True)
    logits = first.seen["train/logits"][:2] + second.seen["train/logits"]
    assert_same_tree(records(open_run(path), "train/output/lm_head"), logits)


def test_logged_numbers_reach_the_callbacks_and_leave_the_trainers_own_logs(path):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if name in logs:
                means[state.global_step] = logs[name]

    name, means = "tap/train/output/lm_head/mean", {}
    tap = TapCallback(path, layers="lm_head", reduce="moments", log=True)
    trainer = Accounting(tap, Logger(), logging_steps=1)
    trainer.train()
    logits = enumerate(trainer.seen["train/logits"], 1)  # the step of the loss in the same log
    expected = {step: x.mean().item() for step, x in logits}
    assert means == pytest.approx(expected, abs=1e-6)
    assert len(logged_norms(trainer)) == 5


def test_an_evaluation_before_the_tap_has_met_its_trainer_warns(path):
    trainer = Accounting()
    trainer.add_callback(TapCallback(path, layers="lm_head"))
    with pytest.warns(TapWarning, match=r"not recorded.*callbacks=\[tap\]") as told:
        trainer.evaluate()
    trainer.evaluate()
    assert (len(told), open_run(path)["val/output/lm_head"].steps) == (1, [0, 1])
    assert copy.deepcopy(trainer.callback_handler.callbacks[-1]).path == str(path)


def test_an_activation_tap_says_what_to_use(path):
    with pytest.raises(ConfigError, match="from lightning_tap.huggingface import TapCallback"):
        Accounting(ActivationTap(path))


@pytest.mark.parametrize(("layers", "tensors"), [("**.attn", "1"), ("self", "attentions")])
def test_attention_weights_that_sdpa_does_not_return_get_a_hint(path, layers, tensors):
    model = tiny_gpt2(attn_implementation="sdpa")
    with pytest.warns(TapWarning, match="SDPA .* attn_implementation='eager'"):
        with Recorder(model, path, layers=layers, tensors=tensors) as recorder, recorder.step():
            model(torch.arange(4)[None])


@pytest.mark.slow
def test_two_ranks_write_one_run_and_resume_it(path):
    code = """
        import os, sys, pytest, torch
        from lightning_tap import open_run
        from lightning_tap.huggingface import TapCallback
        from tests.support.checks import assert_same
        from tests.support.huggingface import Accounting, logged_norms, recorded_norms, texts
        from tests.support.ranks import fork_ranks

        def work(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
            rules = [{"layers": "lm_head"}, {"layers": "self", "record": "param_grad"}]
            options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.01, "logging_steps": 1}
            options |= {"data": texts(24), "save_strategy": "steps", "save_steps": 1}
            first = Accounting(TapCallback(sys.argv[1], rules=rules), **options)
            first.fails_at = 3
            with pytest.raises(RuntimeError, match="the job died"):
                first.train()
            second = Accounting(TapCallback(sys.argv[1], rules=rules), **options)
            second.train(resume_from_checkpoint="out/checkpoint-1")
            run = open_run(sys.argv[1])
            logits = first.seen["train/logits"][:2] + second.seen["train/logits"]
            assert len(run["train/output/lm_head"].index) == 2 * len(logits) == 12
            for step, expected in enumerate(logits):
                assert_same(run["train/output/lm_head"].tensor(step, rank), expected)
            assert recorded_norms(run) == pytest.approx(logged_norms(second), rel=1e-5)

        fork_ranks(work, 2)
        print("done")
    """
    assert run_python(code, path).endswith("done\n")
