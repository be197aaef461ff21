"""A tap on a real Trainer records what the model itself saw, and changes nothing."""

import random
import warnings

import numpy as np
import pytest
import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn

from lightning_tap import ActivationTap, ConfigError, Recorder, TapWarning, open_run
from lightning_tap.write import writer
from tests.support import models
from tests.support.checks import assert_same, assert_same_tree, files_of


def fit(*callbacks, model=None, **options):
    model = model or models.Model()
    models.trainer(*callbacks, **options).fit(model, models.loader(), models.loader(9, seed=2))
    return model


def test_every_kind_equals_the_models_own_account(path):
    model = fit(ActivationTap(path, rules=models.EVERYTHING), max_epochs=2, gradient_clip_val=0.01)
    run = open_run(path)
    models.assert_run_matches(run, model.seen)
    assert not [name for name in run.streams if not name.startswith("train/")]
    index = run["train/output/head"].index
    expected = [(step // 6, step % 6, step, 0) for step in range(12)]
    assert index[["epoch", "batch_idx", "global_step", "dataloader_idx"]].tolist() == expected
    in_order = ["output/stem", "output/head", "loss/loss", "output_grad/head", "output_grad/stem"]
    orders = [run[f"train/{name}"].index["order"][3] for name in in_order]
    assert orders == sorted(set(orders))


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "bf16-true", "64"])
def test_losses_weights_and_random_state_are_as_without_the_tap(path, precision):
    def outcome(*callbacks):
        random.seed(0)
        np.random.seed(0)
        model = fit(*callbacks, max_epochs=2, precision=precision)
        states = torch.get_rng_state(), random.random(), np.random.rand()
        return model.seen["train/loss/loss"], model.state_dict(), states

    assert_same_tree(outcome(ActivationTap(path, rules=models.EVERYTHING)), outcome())


def test_a_steps_state_and_batch_give_its_loss_and_the_next_weights(path):
    def without_dropout():
        model = models.Model()
        for block in model.blocks:
            block.drop.p = 0.0
        return model

    fit(ActivationTap(path, rules=models.EVERYTHING), model=without_dropout(), max_epochs=2)
    run = open_run(path)
    for step in range(11):
        model = without_dropout()
        optimizer = torch.optim.AdamW(model.parameters(), lr=123)
        model.load_state_dict(run.state_dict(step))
        optimizer.load_state_dict(run.optimizer_state_dict(step))
        x, y = run.batch(step)
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        assert_same(run["train/loss/loss"].tensor(step), loss)
        assert_same_tree(run.state_dict(step + 1), model.state_dict())
    (scheduler,) = run["train/optimizer/@schedulers"].read(4)
    assert (scheduler["milestones"], scheduler["last_epoch"]) == ({3: 1, 8: 1}, 4)
    assert run["train/optimizer/@param_groups"].read(4)[0]["lr"] == 0.005


# Two epochs of six batches, accumulated by four: the updates are steps 0-3, 4-5, 6-9 and 10-11.
WINDOWS = [[0, 1, 2, 3], [4, 5], [6, 7, 8, 9], [10, 11]]


@pytest.mark.parametrize(
    ("schedule", "updates"),
    [
        ({}, [0, 1, 2, 3]),
        ({"every": 2}, [0, 2]),
        ({"start": 1, "every": 2}, [1, 3]),
        ({"start": 1, "stop": 3}, [1, 2]),
        ({"at": [3, 0, 99]}, [0, 3]),
        ({"at": "log"}, [0, 1, 2]),
    ],
)
def test_schedules_count_updates_and_record_whole_windows(path, schedule, updates):
    tap = ActivationTap(path, rules=[{**rule, **schedule} for rule in models.EVERYTHING])
    seen = fit(tap, max_epochs=2, accumulate_grad_batches=4).seen
    run, windows = open_run(path), [WINDOWS[update] for update in updates]
    assert run["train/output/head"].steps == [step for window in windows for step in window]
    assert run["train/state_dict/head.bias"].steps == [window[0] for window in windows]
    assert run["train/param_grad/head.bias"].steps == [window[-1] for window in windows]
    for update, window in zip(updates, windows, strict=True):
        assert_same_tree(run.state_dict(window[0]), seen["train/state_dict"][window[0]])
        bias = run["train/param_grad/head.bias"].tensor(window[-1])
        assert_same(bias, seen["train/param_grad"][update]["head.bias"])
        shares = [run["train/output_grad/head"].tensor(step).sum(0) for step in window]
        torch.testing.assert_close(sum(shares), bias)


def test_the_loss_is_undivided_bit_for_bit(path):
    model = fit(ActivationTap(path, record="loss"), accumulate_grad_batches=3, max_epochs=3)
    losses = torch.stack(model.seen["train/loss/loss"])
    assert not torch.equal(losses / 3 * 3, losses)
    assert np.array_equal(open_run(path)["train/loss/loss"][:], losses)


def test_rules_for_one_stream_give_one_record_on_the_union_of_their_schedules(path):
    rules = [{"layers": "head", "every": 2}, {"layers": "type:Linear", "every": 3}]
    fit(ActivationTap(path, rules=rules))
    assert open_run(path)["train/output/head"].index["step"].tolist() == [0, 2, 3, 4]


def test_validation_counts_passes_over_several_loaders_and_skips_the_sanity_check(path):
    model = models.Model()
    tap = ActivationTap(path, layers="head", stages="val", every=2, first_batches=2)
    loaders = [models.loader(12, seed=2), models.loader(4, seed=3)]
    models.trainer(tap, max_epochs=2, val_check_interval=3).fit(model, models.loader(), loaders)
    stream = open_run(path)["val/output/head"]
    columns = stream.index[["step", "epoch", "dataloader_idx", "batch_idx", "global_step"]]
    first = [(0, 0, 0, 0, 3), (1, 0, 0, 1, 3), (3, 0, 1, 0, 3)]
    assert columns.tolist() == [*first, (8, 1, 0, 0, 9), (9, 1, 0, 1, 9), (11, 1, 1, 0, 9)]
    for step in stream.steps:
        assert_same(stream.tensor(step), model.seen["val/output/head"][step])


def test_first_batches_warns_of_a_loader_that_shuffles(path):
    tap = ActivationTap(path, layers="head", first_batches=1)
    with pytest.warns(TapWarning, match="train loader shuffles"):
        models.trainer(tap).fit(models.Model(), models.loader(shuffle=True))


@pytest.mark.parametrize("mode", ["create", "overwrite"])
def test_one_tap_serves_all_four_loops_before_and_after_fit(path, mode):
    model, data = models.Model(), models.loader(8)
    tap = ActivationTap(path, layers="head", record=["output", "state_dict"], mode=mode)
    trainer = models.trainer(tap)
    for fits in (True, False):
        trainer.validate(model, data, verbose=False)
        trainer.test(model, data, verbose=False)
        trainer.predict(model, data)
        if fits:
            trainer.fit(model, data)
    run = open_run(path)
    for stage, count in {"train": 2, "val": 4, "test": 4, "predict": 4}.items():
        assert run[f"{stage}/output/head"].steps == list(range(count))
        assert np.array_equal(
            run[f"{stage}/output/head"][:], torch.cat(model.seen[f"{stage}/output/head"])
        )
    assert run["test/state_dict/head.bias"].steps == [0, 2]
    assert_same_tree(
        run.state_dict(2, "test"), {f"head.{k}": v for k, v in model.head.state_dict().items()}
    )


def test_a_loop_that_no_rule_names_opens_nothing(path):
    tap = ActivationTap(path, layers="head", stages="train")
    models.trainer(tap).test(models.Model(), models.loader(), verbose=False)
    assert not path.exists()


class Saving(models.Model):
    def __init__(self, tap):
        super().__init__()
        self.tap = tap

    def step(self, stage, batch):
        self.tap.save("twice", batch[0])
        self.tap.save("twice", -batch[0])
        return super().step(stage, batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.tap.save("after", {"batch_idx": batch_idx})


@pytest.mark.parametrize(
    ("rule", "steps"), [({}, range(6)), ({"record": "custom", "every": 4}, [0, 4])]
)
def test_save_records_from_anywhere_in_a_step(path, rule, steps):
    tap = ActivationTap(path, **rule)
    model, run = fit(tap, model=Saving(tap)), open_run(path)
    assert run["train/custom/twice"].steps == run["train/custom/after.batch_idx"].steps == [*steps]
    assert ("val/custom/twice" in run.streams) == (not rule)
    assert_same(run["train/custom/twice"].tensor(4, call=1), -model.seen["train/batch"][4][0])
    assert run["train/custom/after.batch_idx"].read(4) == 4


def test_the_default_path_is_in_the_log_directory(tmp_path):
    taps = [ActivationTap(layers="head"), ActivationTap(layers="stem", name="probe")]
    model = fit(*taps, logger=True, default_root_dir=tmp_path)
    folder = tmp_path / "lightning_logs" / "version_0"
    assert [tap.path for tap in taps] == [str(folder / "tap.zarr"), str(folder / "probe.zarr")]
    for tap, layer in zip(taps, ["head", "stem"], strict=True):
        expected = torch.cat(model.seen[f"train/output/{layer}"])
        assert np.array_equal(open_run(tap.path)[f"train/output/{layer}"][:], expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": "block.*.mlp", "mode": "overwrite"}, "matches no layer.*'blocks.1.mlp'"),
        ({"layers": "head"}, "holds a run already.*mode='append'"),
    ],
)
def test_a_mistake_is_an_error_before_any_step_and_deletes_nothing(path, settings, message):
    fit(ActivationTap(path, layers="head"))
    before, model = files_of(path), models.Model()
    model.register_forward_pre_hook(lambda *_: pytest.fail("a step ran"))
    with pytest.raises(ConfigError, match=message):
        fit(ActivationTap(path, **settings), model=model)
    assert files_of(path) == before


def test_the_summaries_say_what_where_and_how_much(path, capsys):
    tap = ActivationTap(path, layers="type:Linear", every=2)
    fit(tap)
    start, rule, end, waits = capsys.readouterr().err.splitlines()
    assert start.endswith(f"recording to {path}")
    assert rule == "  output of 6 layers (stem.0 … head): train, every 2"
    assert tap.stats.bytes_recorded == 3 * 4 * (8 + 2 * (16 + 8) + 2) * 4
    assert "recorded 2.8 kB" in end
    assert "compression" in end
    assert waits.startswith("  training waited 0.0 s")
    fit(ActivationTap(path, layers="head", mode="append", quiet=True))
    assert not capsys.readouterr().err


def test_a_tap_without_rules_says_that_it_records_no_layer(path, capsys):
    fit(ActivationTap(path))
    assert "only what you save()" in capsys.readouterr().err


def test_the_summaries_keep_off_the_line_of_a_progress_bar(path, capsys):
    with Progress(console=Console(stderr=True, force_terminal=True), auto_refresh=False) as bar:
        bar.add_task("Training")
        fit(ActivationTap(path, layers="head"))
    erase_the_line = "\x1b[2K"
    assert capsys.readouterr().err.count(f"{erase_the_line}lightning-tap: ") == 2


@pytest.mark.parametrize("cause", ["storage", "device"])
def test_only_a_long_wait_for_storage_comes_with_advice(monkeypatch, path, capsys, cause):
    stats = writer.Stats(wait_seconds=60, **{f"{cause}_wait_seconds": 60})
    monkeypatch.setattr(writer.Writer, "stats", stats)
    fit(ActivationTap(path, layers="head"))
    printed = capsys.readouterr().err
    assert ("60.0 s for storage" if cause == "storage" else "60.0 s for a busy GPU") in printed
    assert ("could not keep up. Record less" in printed) == (cause == "storage")


def test_a_second_run_in_one_process_has_its_own_warnings():
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("default", TapWarning)  # as outside pytest
        for name in ("first.zarr", "second.zarr"):
            with Recorder(models.network(), name, layers="head") as recorder, recorder.step():
                pass
    assert [str(each.message)[:30] for each in told] == ["No record of train/output/head"] * 2
