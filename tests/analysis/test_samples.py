"""`sample_id`, `stream.sample` and `run.samples`. Two ranks are in test_explain.py."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_tap import ConfigError, NotRecordedError, Recorder, TapError, TapWarning, open_run

IDS = {"integers": [7 * n for n in range(7)], "text": [f"doc/é{n}" for n in range(7)]}


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_a_sample_is_followed_across_shuffled_epochs(path, ids):
    x, model, batches = torch.randn(7, 2, 3), nn.Identity(), []
    data = [
        {"x": row, "meta": {"id": own}, "note": str(own)} for row, own in zip(x, ids, strict=True)
    ]
    rules = [
        {"layers": "self", "row_axes": 2},
        {"layers": "self", "reduce": "sum:1", "every": 2},
        {"layers": "self", "reduce": "moments"},
        {"record": "batch"},
    ]
    with Recorder(model, path, rules=rules, sample_id="meta.id") as recorder:
        for epoch in range(3):
            for batch in DataLoader(data, 3, shuffle=True):
                with recorder.step(batch, epoch=epoch):
                    model(batch["x"] + epoch)
                batches.append(np.asarray(batch["meta"]["id"]).tolist())
    run = open_run(path)
    for row, own in zip(x, ids, strict=True):
        steps = [step for step, batch in enumerate(batches) if own in batch]
        found = run["train/output/self"].sample(own)
        assert list(found) == steps
        for epoch, step in enumerate(steps):
            np.testing.assert_array_equal(found[step], row + epoch)
        assert run["train/batch/note"].sample(own) == dict.fromkeys(steps, str(own))
    sums = run["train/output/self@sum"].sample(batches[2][0])
    np.testing.assert_allclose(sums[2], x[ids.index(batches[2][0])].sum(0))
    for step, batch in enumerate(batches):
        table = run.samples(step)
        assert table[["id", "position"]].values.tolist() == [[i, n] for n, i in enumerate(batch)]
        assert table["grad_norm"].isna().all() and not table["repeated"].any()
    with pytest.raises(TapError, match="no row for each of the . samples"):
        run["train/output/self@moments"].sample(ids[0])
    with pytest.raises(NotRecordedError, match="the sample 99 is in no step .* such as"):
        run["train/output/self"].sample(np.int64(99))
    with pytest.raises(NotRecordedError, match=r"not recorded at step 20: the nearest are \[8\]"):
        run.samples(20)


def record(path, batches, calls=1, **settings):
    model = nn.Identity()
    with Recorder(model, path, layers="self", mode="overwrite", **settings) as recorder:
        for batch in batches:
            with recorder.step(batch, epoch=0):
                for _ in range(calls):
                    model(torch.arange(3.0))
    return open_run(path)


def test_a_repeated_sample_shows_as_such(path):
    run = record(path, [np.array(["a", "b", "c"]), ["d", "a", "d"]], sample_id=0, start=1)
    assert run.samples(1)["repeated"].tolist() == [False, True, True]
    assert run["train/output/self"].sample("d")[1].tolist() == [0, 2]


def test_several_calls_need_a_choice(path):
    stream = record(path, [[5, 2**70, 6]], calls=2, sample_id=0)["train/output/self"]
    with pytest.raises(TapError, match=r"several calls .* stream.select\(call=0\)"):
        stream.sample(2**70)
    assert stream.select(call=1).sample(2**70) == {0: 1}


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (None, r"write recorder.step\(batch\)"),
        ({"x": 1, "index": [1]}, r"no such path: write one of \['x', 'index'\]"),
        ({"idx": torch.ones(3)}, "torch.float32: give ids as integers or text"),
        ({"idx": torch.ones(3, 2).long()}, "give each sample one id"),
    ],
)
def test_wrong_ids_are_an_error_at_first_and_later_a_warning(path, batch, message):
    with pytest.raises(ConfigError, match=f"sample_id='idx': .*{message}"):
        record(path, [batch], sample_id="idx")
    with pytest.warns(TapWarning, match=message):
        run = record(path, [{"idx": [1, 2, 3]}, batch], sample_id="idx")
    assert run["train/output/self"].steps == [0, 1]


def test_a_run_without_ids_says_what_to_add(path):
    run = record(path, [None])
    with pytest.raises(NotRecordedError, match="sample_id.*record: sample_grad_norm"):
        run.samples(0)
    with pytest.raises(NotRecordedError, match="add the run setting sample_id"):
        run["train/output/self"].sample(0)


def test_a_saved_value_with_a_number_for_each_sample_is_a_column(path):
    saved = {"sample_loss": torch.rand(3), "length": [4, 9, 2], "rank": torch.ones(3, 1).long()}
    others = {"matrix": torch.ones(3, 2), "longer": torch.ones(4), "rate": 0.1, "text": [*"abc"]}
    for ids in ({"sample_id": 0}, {}):
        with Recorder(nn.Identity(), path, mode="overwrite", **ids) as recorder:
            with recorder.step(torch.arange(3)):
                for name, value in (saved | others).items():
                    recorder.save(name, value)
        table = open_run(path).samples(0)
        assert table.iloc[:, 7:].to_dict("list") == {
            "length": [4, 9, 2],
            "custom/rank": [1, 1, 1],
            "sample_loss": saved["sample_loss"].tolist(),
        }
