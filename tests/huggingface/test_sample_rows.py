"""Sample ids and per-sample norms, where a Trainer changes the batch on its way to the model."""

import pytest
import torch
import transformers

from lightning_tap import ConfigError, TapWarning, open_run
from lightning_tap.huggingface import TapCallback
from tests.support.huggingface import Accounting, texts, tiny_gpt2

DATA = [{**sample, "idx": idx} for idx, sample in enumerate(texts(4))]
EMBEDDING = "train/input/transformer.wte"


def tap_with_ids(path):
    return TapCallback(path, layers="transformer.wte", record="input", sample_id="idx")


def test_the_error_says_that_the_trainer_drops_the_ids(path):
    with pytest.raises(ConfigError, match="set remove_unused_columns=False"):
        Accounting(tap_with_ids(path), data=DATA).train()


class HidesTheIds(Accounting):
    def training_step(self, model, inputs, num_items_in_batch=None):
        del inputs["idx"]
        return super().training_step(model, inputs, num_items_in_batch)


class Truncates(Accounting):
    def _prepare_inputs(self, inputs):
        return {key: inputs[key][:, :3] for key in ("input_ids", "labels")}


class PreparesNothing(Accounting):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model(**inputs).loss).backward()
        return loss.detach()


@pytest.mark.parametrize("trainer", [Accounting, HidesTheIds, Truncates, PreparesNothing])
def test_each_id_names_its_row(path, trainer):
    trainer(tap_with_ids(path), data=DATA, remove_unused_columns=False).train()
    for sample in DATA:
        (row,) = open_run(path)[EMBEDDING].sample(sample["idx"]).values()
        assert row.tolist() == sample["input_ids"][: len(row)].tolist()


@pytest.mark.parametrize("keys", [("input_ids", "labels"), ("input_ids", "labels", "idx")])
def test_rows_that_are_reordered_after_the_collator_get_no_ids(path, keys):
    class Reorders(Accounting):
        def _prepare_inputs(self, inputs):
            return inputs | {key: inputs[key].flip(0) for key in keys}

    with pytest.warns(TapWarning, match="no sample ids.*after the collator"):
        Reorders(tap_with_ids(path), data=DATA, remove_unused_columns=False).train()
    assert open_run(path)[EMBEDDING].steps == [0, 1]
    with pytest.raises(KeyError, match="no sample ids"):
        open_run(path)[EMBEDDING].sample(0)


@pytest.mark.slow
def test_grpo_has_a_norm_for_each_completion_and_no_wrong_id(path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(16)}, "1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="0", pad_token="0"
    )
    data = datasets.Dataset.from_list([{"prompt": f"{2 + i} 9", "idx": i} for i in range(2)])
    args = trl.GRPOConfig(
        "out",
        **{"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1},
        **{"num_generations": 2, "max_completion_length": 3, "disable_tqdm": True},
    )

    def reward(completions, **_):
        return torch.rand(len(completions)).tolist()

    tap = TapCallback(path, layers="**.h.0.mlp", record="sample_grad_norm", sample_id="idx")
    trainer = trl.GRPOTrainer(tiny_gpt2(), reward, args, data, None, tokenizer, callbacks=[tap])
    with pytest.warns(TapWarning, match="no sample ids.*after the collator"):
        trainer.train()
    samples = open_run(path).samples(1)
    assert samples["id"].isna().tolist() == [True, True]
    assert (samples["grad_norm"] > 0).all()
