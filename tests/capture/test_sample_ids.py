"""Where `sample_id` finds the ids in a batch."""

import pytest
import torch
from torch import nn

from lightning_tap import ConfigError, Recorder, open_run

X = torch.arange(6.0).view(3, 2)
BATCHES = {
    "numbers": ("idx", [{"x": X[i], "idx": 7 + i} for i in range(3)], [7, 8, 9]),
    "tensors": ("idx", [{"x": X[i], "idx": torch.tensor([7 + i])} for i in range(3)], [7, 8, 9]),
    "text alone": ("meta.id", [{"text": "hi", "meta": {"id": id}} for id in "abc"], list("abc")),
    "targets": ("1.id", (X, tuple({"id": torch.tensor(7 + i)} for i in range(3))), [7, 8, 9]),
    "a key with a dot": ("a.b", {"a": {"c": X}, "a.b": [7, 8, 9]}, [7, 8, 9]),
    "a bare tensor": ("0", torch.tensor([7, 8, 9]), [7, 8, 9]),
    "a bare list": ("0", ["a", "b", "c"], list("abc")),
}


@pytest.mark.parametrize(("where", "batch", "ids"), BATCHES.values(), ids=BATCHES)
def test_each_sample_may_hold_its_own_id(path, where, batch, ids):
    model, kinds = nn.Linear(2, 1, bias=False), ["input", "sample_grad_norm"]
    with Recorder(model, path, layers="self", record=kinds, sample_id=where) as recorder:
        with recorder.step(batch):
            model(X).sum().backward()
    run = open_run(path)
    samples = run.samples(0).sort_values("position")
    assert samples["id"].tolist() == ids
    assert samples["grad_norm"].tolist() == pytest.approx(X.norm(dim=1).tolist())
    assert run["train/input/self"].sample(ids[1])[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([{"id": 1}, {"text": "a"}], "no such path"),
        ([{"text": "a", "key": 1}], r"write one of \['text', 'key'\]"),
        ([{"id": torch.ones(2, dtype=torch.int64)}], "give each sample one id"),
    ],
)
def test_a_list_of_samples_without_ids_is_an_error(path, batch, message):
    with pytest.raises(ConfigError, match=message):
        with Recorder(nn.Identity(), path, record="batch", sample_id="id") as recorder:
            with recorder.step(batch):
                pass
