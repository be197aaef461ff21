"""Two real processes on gloo train on one recording."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_tap import ActivationTap, open_run
from tests.support import models
from tests.support.checks import assert_same, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("strategy", "source"), [("ddp", "zarr"), ("ddp_spawn", "memmap")])
def test_ranks_share_each_epoch_and_resume_it(recording, rows, strategy, source):
    code = """
        import json, pathlib, sys, lightning, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from tensordict import TensorDict
        from lightning_tap import ReplayLoader, open_run
        from tests.support.models import trainer

        class Probe(lightning.LightningModule):
            def __init__(self, name):
                super().__init__()
                self.name, self.seen, self.linear = name, [], torch.nn.Linear(64, 1)

            def training_step(self, batch):
                self.seen.append(batch["id"].tolist())
                return self.linear(batch["x"]).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

            def on_train_end(self):
                pathlib.Path(f"{self.name}{self.global_rank}").write_text(json.dumps(self.seen))

        def fit(name, *callbacks, **resuming):
            run = open_run(sys.argv[1])
            data = {"x": run["x"], "id": run["id"]}
            data = data if sys.argv[3] == "zarr" else TensorDict.load_memmap("memmap")
            # where drops row 0, so that one rank has six batches of 250 and the other a row less.
            loader = ReplayLoader(data, 250, shuffle=True, where="id", memory="256KiB")
            fitter = trainer(*callbacks, strategy=sys.argv[2], devices=2, max_epochs=2)
            fitter.fit(Probe(name), loader, **resuming)

        if __name__ == "__main__":
            fit("whole", ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=4))
            if sys.argv[2] == "ddp":  # the other would start its processes anew
                fit("resumed", ckpt_path="saved/step=4.ckpt")
    """
    rows.memmap("memmap")
    run_python(code, recording, strategy, source)

    def seen(name):
        return [json.loads(Path(f"{name}{rank}").read_text()) for rank in range(2)]

    whole = seen("whole")
    assert [len(batches) for batches in whole] == [12, 12]
    epochs = [[n for own in whole for ids in own[at : at + 6] for n in ids] for at in (0, 6)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(1, 3000))
    assert epochs[0] != epochs[1]
    if strategy == "ddp":
        assert seen("resumed") == [batches[4:] for batches in whole]


class Reader(lightning.LightningModule):
    """Returns transformers' own hidden states after block 3, without the padding."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def predict_step(self, batch):
        states = self.net(**batch, output_hidden_states=True).hidden_states[4]
        return states[batch["attention_mask"] == 1]


AUTOENCODER = """
    import lightning, torch
    from tensordict import TensorDict
    from lightning_tap import ReplayLoader
    from tests.support.models import trainer

    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = torch.nn.Linear(768, 1024), torch.nn.Linear(1024, 768)
            self.losses, self.seen = [], []

        def training_step(self, batch):
            x = torch.nn.functional.layer_norm(batch["x"], [768])
            code = self.encoder(x).relu()
            top = code.topk(16)
            rebuilt = self.decoder(torch.zeros_like(code).scatter(1, top.indices, top.values))
            loss = (rebuilt - x).square().mean()
            self.losses.append(loss.item())
            self.seen.append(batch.select("step", "sample", "position").to_dict())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=3e-3)

        def on_train_end(self):
            torch.save([self.losses, self.seen, self.decoder.weight], f"{self.global_rank}.pt")

    loader = ReplayLoader(TensorDict.load_memmap("tokens"), batch_size=64, shuffle=True)
    trainer(strategy="ddp_fork", devices=2, max_epochs=8).fit(Autoencoder(), loader)
"""


def test_a_sparse_autoencoder_learns_the_residual_stream_of_distilgpt2(path):
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = Reader(transformers.AutoModel.from_pretrained(name))
    except OSError as error:
        pytest.skip(f"{name} can't be had: {error}")
    tokenizer.pad_token, words = tokenizer.eos_token, topics["assignment"].split()
    texts = [" ".join(words[30 * n :][: 5 + n * 7 % 25]) for n in range(40)]
    batches = [
        dict(tokenizer(texts[n : n + 8], padding=True, return_tensors="pt"))
        for n in range(0, 40, 8)
    ]
    masks = [batch["attention_mask"] for batch in batches]
    assert len({mask.shape for mask in masks}) > 1
    assert not any(mask.all() for mask in masks)

    tap = ActivationTap(path, rules=[{"layers": "net.h.3"}, {"record": "batch"}])
    states = models.trainer(tap).predict(model, DataLoader(batches, batch_size=None))
    tokens = open_run(path).to_memmap(
        "tokens",
        {"x": "predict/output/net.h.3"},
        row_axes=2,
        where="predict/batch/attention_mask",
        coordinates=True,
    )
    assert_same(tokens["x"], torch.cat(states))

    run_python(AUTOENCODER)
    losses, seen, weights = zip(*(torch.load(f"{rank}.pt") for rank in range(2)), strict=True)
    assert_same(weights[0], weights[1].detach())
    by_epoch = np.reshape(losses, (2, 8, -1)).mean(axis=(0, 2))
    assert (np.diff(by_epoch) < 0).all()
    assert by_epoch[-1] < by_epoch[0] / 2
    unpadded = [[step, *at] for step, mask in enumerate(masks) for at in mask.nonzero().tolist()]
    places = [
        torch.stack([batch[key] for key in ("step", "sample", "position")], 1)
        for batch in seen[0] + seen[1]
    ]
    assert sorted(torch.cat(places).tolist()) == sorted(unpadded * 8)
