"""A tiny GPT-2 under a Trainer that keeps its own account of training, as the oracle."""

import copy
from collections import defaultdict

import torch
import transformers


def tiny_gpt2(**options):
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 16, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def texts(count):
    ids = torch.randint(16, (count, 5), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in ids]


class Accounting(transformers.Trainer):
    """`seen[stream]` lists what each step should have recorded, found with no hook."""

    fails_at = None

    def __init__(self, *callbacks, model=None, data=None, **options):
        quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
        defaults = {"num_train_epochs": 1, "save_strategy": "no", "learning_rate": 0.01}
        args = transformers.TrainingArguments(
            "out", use_cpu=True, **quiet | sizes | defaults | options
        )
        datasets = {"train_dataset": data or texts(10), "eval_dataset": texts(4)}
        super().__init__(model or tiny_gpt2(), args, callbacks=list(callbacks), **datasets)
        self.seen = defaultdict(list)

    def note(self, stream, value):
        self.seen[stream].append(copy.deepcopy(value))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        stage = "train" if model.training else "val"
        self.note(f"{stage}/batch", dict(inputs))
        if stage == "train":
            if len(self.seen["train/batch"]) - 1 == self.fails_at:
                raise RuntimeError("the job died")
            self.note("state_dict", dict(self.model.state_dict()))
            self.note("optimizer", self.optimizer.state_dict())
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self.note(f"{stage}/loss", loss.detach())
        self.note(f"{stage}/logits", outputs.logits.detach())
        if stage == "train":
            outputs.logits.retain_grad()
            self._logits = outputs.logits
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.note("logits_grad", self._logits.grad)
        self.note("param_grad", {name: p.grad for name, p in self.model.named_parameters()})
        return loss


def recorded_norms(run):
    """Return the norm of all recorded parameter gradients together, for each update."""
    streams = [run[name] for name in run.streams if name.startswith("train/param_grad/")]
    return [
        torch.cat([stream.tensor(step).flatten() for stream in streams]).double().norm().item()
        for step in streams[0].steps
    ]


def logged_norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
