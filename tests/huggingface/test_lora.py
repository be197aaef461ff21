"""A LoRA fine-tune of distilgpt2: the recorded gradients give the norm that training reports."""

from pydoc_data.topics import topics

import accelerate
import peft
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_tap import Recorder, open_run
from lightning_tap.huggingface import TapCallback
from tests.support.checks import assert_same, assert_same_tree
from tests.support.huggingface import logged_norms, recorded_norms, texts, tiny_gpt2

NAME = "distilbert/distilgpt2"
SETTINGS = {
    "layers": "self",
    "record": ["param_grad", "state_dict", "rng"],
    "parameters": "trainable",
}


@pytest.fixture
def lora():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        ids = transformers.AutoTokenizer.from_pretrained(NAME)(topics["assignment"][:900]).input_ids
    except OSError as error:
        pytest.skip(f"{NAME} can't be had: {error}")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
    rows = torch.tensor(ids[:48]).view(6, 8)
    return peft.get_peft_model(model, config), [{"input_ids": x, "labels": x} for x in rows]


@pytest.mark.slow
def test_under_the_trainer(path, lora):
    model, data = lora
    args = transformers.TrainingArguments(
        "out",
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_grad_norm=0.01,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    start = {key: value.clone() for key, value in model.state_dict().items() if "lora" in key}
    trainer = transformers.Trainer(model, args, train_dataset=data)
    trainer.add_callback(TapCallback(path, **SETTINGS))
    trainer.train()
    run = open_run(path)
    assert len(logged_norms(trainer)) == 3 and min(logged_norms(trainer)) > args.max_grad_norm
    assert recorded_norms(run) == pytest.approx(logged_norms(trainer), rel=1e-5)
    assert run.state_dict(0).keys() == start.keys()
    run.restore(0, model)
    assert_same_tree({key: model.state_dict()[key] for key in start}, start)


def accelerate_loop(path, accelerator, model, data, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data))
    norms = []
    with Recorder(model, path, optimizers=optimizer, **settings) as recorder:
        for batch in loader:
            with recorder.step(batch), accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.01).item())
                optimizer.step()
                optimizer.zero_grad()
    return norms


@pytest.mark.slow
def test_in_an_accelerate_loop(path, lora):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    norms = accelerate_loop(path, accelerator, *lora, **SETTINGS)
    assert len(norms) == 3 and min(norms) > 0.01
    assert recorded_norms(open_run(path)) == pytest.approx(norms, rel=1e-5)


def test_accelerates_loss_scale_is_taken_out(path):
    accelerator, model = accelerate.Accelerator(cpu=True), tiny_gpt2()
    # What mixed_precision="fp16" sets up, which Accelerate offers only on a GPU.
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=64), True
    accelerator.state._mixed_precision = "fp16"
    accelerator.autocast_handler = accelerate.utils.AutocastKwargs(enabled=False)
    kinds = ["param_grad", "update", "state_dict"]
    norms = accelerate_loop(path, accelerator, model, texts(3), layers="self", record=kinds)
    run, bias = open_run(path), "transformer.ln_f.bias"
    assert accelerator.scaler._scale == 64
    assert recorded_norms(run) == pytest.approx(norms, rel=1e-5)
    assert_same(
        run[f"train/update/{bias}"].tensor(2), model.state_dict()[bias] - run.state_dict(2)[bias]
    )
