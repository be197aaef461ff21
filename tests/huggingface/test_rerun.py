"""Rerunning under transformers' Trainer gives what the Trainer itself saw in training."""

import peft
import pytest
import torch
import transformers

from lightning_tap import ConfigError, NotRecordedError, open_run
from lightning_tap.huggingface import TapCallback
from tests.support.checks import assert_same, assert_same_tree, files_of
from tests.support.huggingface import Accounting, texts, tiny_gpt2

OPTIONS = {"gradient_accumulation_steps": 2, "num_train_epochs": 3, "warmup_steps": 2}
IDS = torch.arange(5)[None]


def uneven_texts():
    """Batches with different numbers of labels, by which the Trainer weights a window's losses."""
    data = texts(10)
    for number, text in enumerate(data):
        text["labels"] = text["labels"].masked_fill(torch.arange(5) < number % 4, -100)
    return data


def trainer(*callbacks, **options):
    return Accounting(*callbacks, data=uneven_texts(), **OPTIONS | options)


def assert_rerun(run, seen, fresh, steps, path="detail.zarr"):
    detail = run.rerun(fresh, steps, path=path, layers="lm_head", record=["output", "output_grad"])
    columns = ["step", "epoch", "batch_idx", "global_step"]
    expected = run["train/loss/loss"].select(step=steps).index[columns].tolist()
    assert detail["train/output/lm_head"].index[columns].tolist() == expected
    for step in steps:
        assert_same(detail["train/output/lm_head"].tensor(step), seen["train/logits"][step])
        assert_same(detail["train/output_grad/lm_head"].tensor(step), seen["logits_grad"][step])


class Saving(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == 4

    def on_log(self, args, state, control, **kwargs):
        with open("log.txt", "a") as file:  # noqa: PTH123
            file.write("logged\n")

    def on_train_end(self, args, state, control, model, **kwargs):
        model.save_pretrained("final")


def test_any_steps_with_a_trainer_that_would_save_log_and_record(path):
    def make():
        options = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 1}
        return trainer(TapCallback(path, snapshot_every=4), Saving(), **options)

    (source := make()).train()
    run, fresh, files = open_run(path), make(), files_of(".")
    callbacks = fresh.callback_handler.callbacks.copy()
    for number, steps in enumerate([range(3, 13), [0, 2, 8, 14], [5]]):
        assert_rerun(run, source.seen, fresh, steps, f"detail{number}.zarr")
    assert {f: c for f, c in files_of(".").items() if "detail" not in f.parts[0]} == files
    assert "val/loss" not in fresh.seen and fresh.callback_handler.callbacks == callbacks
    assert_same_tree(fresh.model.state_dict(), tiny_gpt2().state_dict())
    with pytest.raises(ConfigError, match="has max_grad_norm=5, but had 1.0"):
        run.rerun(trainer(max_grad_norm=5), 3, path="wrong.zarr", layers="lm_head")


class Shrinking(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    def on_step_begin(self, args, state, control, model, **kwargs):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data *= 0.9 + state.epoch / 100

    def state(self):
        return {"args": {}, "attributes": {}}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_in_bfloat16_with_a_callback_that_affects_training(path):
    def make(*taps):
        lora = peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1)
        return trainer(*taps, Shrinking(), model=peft.get_peft_model(tiny_gpt2(), lora), bf16=True)

    (source := make(TapCallback(path, snapshot_every=4, parameters="trainable"))).train()
    run = open_run(path)
    assert all("lora_" in name for name in run if "/state_dict/" in name)
    detail = run.rerun(make(), range(6, 12), "detail.zarr", layers="self", tensors="logits")
    for step in range(6, 12):
        logits = detail["train/output/self@logits"].tensor(step)
        assert_same(logits, source.seen["train/logits"][step])


def test_a_resumed_source_whose_last_window_is_cut_short(path):
    first = trainer(TapCallback(path, snapshot_every=5), save_strategy="steps", save_steps=2)
    first.fails_at = 6
    with pytest.raises(RuntimeError, match="died"):
        first.train()
    with pytest.raises(NotRecordedError, match="step 5 can't .* 0 to 4"):
        open_run(path).rerun(trainer(), 5, path="detail.zarr", layers="lm_head")
    (second := trainer(TapCallback(path, snapshot_every=5))).train("out/checkpoint-2")
    seen = {name: values[:4] + second.seen[name] for name, values in first.seen.items()}
    assert_rerun(open_run(path), seen, trainer(), range(3, 11))


def test_the_last_probe_is_of_the_last_weights_and_not_of_the_best(path):
    tap = TapCallback(
        path, probe=lambda model: model(IDS), stages="probe", layers="lm_head", every=5
    )
    options = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    (source := trainer(tap, load_best_model_at_end=True, **options)).train()
    assert source.state.best_global_step < 9
    stream, model = open_run(path)["probe/output/lm_head"], tiny_gpt2().eval()
    assert stream.steps == [0, 9, 15]
    model.load_state_dict(source.seen["state_dict"][9])
    assert_same(stream.tensor(9), model(IDS).logits)
    assert_same(stream.tensor(15), model.from_pretrained("out/checkpoint-9")(IDS).logits)
