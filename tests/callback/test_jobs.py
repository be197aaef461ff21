"""Restarted jobs, jobs that share a run, and copied experiments: each keeps its own steps."""

import shutil
from contextlib import suppress
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_tap import ActivationTap, ConfigError, DataSaver, Recorder, TapWarning, open_run
from lightning_tap.huggingface import TapCallback
from tests.format.reader import Reader
from tests.support import models
from tests.support.checks import files_of
from tests.support.huggingface import Accounting

pytestmark = pytest.mark.filterwarnings("ignore:.*(Checkpoint directory|dirpath has|ckpt_path)")

SCHEDULERS = {
    "slurm": ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    "torchelastic": ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    "no id": ("UNUSED", "SLURM_RESTART_COUNT"),
}


class PreemptedError(Exception):
    pass


class Model(lightning.LightningModule):
    def __init__(self, dies_at=None):
        super().__init__()
        self.layer, self.dies_at = nn.Linear(1, 1), dies_at

    def training_step(self, batch, index):
        if index == self.dies_at:
            raise PreemptedError
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def tap(path="run.zarr", mode="create"):
    return ActivationTap(path, layers="layer", record="input", mode=mode, quiet=True)


def batches(value, count=3):
    return torch.utils.data.DataLoader(torch.full((count, 1), float(value)))


def fit(value, *callbacks, dies_at=None, resume=None, **options):
    """Train for three steps an epoch, on inputs that all have this value."""
    with suppress(PreemptedError):
        models.trainer(*callbacks, **options).fit(Model(dies_at), batches(value), ckpt_path=resume)


def shown(path="run.zarr"):
    """Return the value of each train step, as both readers see it."""
    stream, second = open_run(path)["train/input/layer"], Reader(path)
    values = stream[:].ravel().tolist()
    assert stream.steps == list(range(len(values)))
    assert [second.read(stream.name, (step, 0, 0)).item() for step in stream.steps] == values
    return values


@pytest.fixture(params=SCHEDULERS)
def as_job(request, monkeypatch):
    def enter(name, restarts=0):
        for key, value in zip(SCHEDULERS[request.param], (name, restarts), strict=True):
            monkeypatch.setenv(key, str(value))

    enter.has_ids = request.param != "no id"
    return enter


def test_a_restarted_job_supersedes_its_own_tries_and_no_other_jobs(as_job):
    as_job("first")
    fit(1, tap())
    for restarts, dies_at in enumerate([2, 1, None]):
        as_job("second", restarts)
        fit(2 + restarts, tap(mode="append"), dies_at=dies_at)
    assert shown() == [1, 1, 1, 4, 4, 4]
    fit(5, tap(mode="append"))  # the script's next fit repeats nothing
    assert shown() == [1, 1, 1, 4, 4, 4, 5, 5, 5]


def test_a_job_restarted_before_it_opened_the_run_hides_nothing(as_job):
    as_job("first")
    fit(1, tap(), dies_at=2 if as_job.has_ids else None)
    as_job("second", restarts=1)
    with pytest.raises(ConfigError, match="holds a run already"):
        fit(2, tap())
    fit(2, tap(mode="append"))
    values = open_run("run.zarr")["train/input/layer"][:].ravel().tolist()
    assert values == [1] * (2 if as_job.has_ids else 3) + [2, 2, 2]


@pytest.mark.parametrize("mode", ["create", "overwrite"])
def test_a_restart_before_the_first_checkpoint_begins_again_at_step_0(as_job, mode):
    for restarts, dies_at in enumerate([2, None]):
        as_job("only", restarts)
        own = tap(mode=mode)
        models.trainer(own).validate(Model(), batches(0), verbose=False)
        fit(1 + restarts, own, dies_at=dies_at)
    assert shown() == [2, 2, 2]
    assert open_run("run.zarr", attempt=1)["train/input/layer"][:].ravel().tolist() == [1, 1]
    with pytest.raises(ConfigError, match="holds a run already"):
        fit(3, tap())


@pytest.mark.parametrize(("mode", "expected"), [("create", [2]), ("append", [1, 2])])
def test_a_restarted_recorder_starts_over_unless_it_appends(monkeypatch, mode, expected):
    model = nn.ModuleDict({"layer": nn.Identity()})
    for restarts in range(2):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        recorder = Recorder(model, "run.zarr", layers="layer", record="input", mode=mode)
        with suppress(PreemptedError), recorder:
            with recorder.step():
                model["layer"](torch.full((1, 1), 1.0 + restarts))
            raise PreemptedError
    assert shown() == expected
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    with pytest.raises(ConfigError, match="holds a run already"):
        DataSaver("run.zarr")  # whose steps nothing can supersede


def test_a_restarted_transformers_job_starts_over(monkeypatch):
    first = Accounting(TapCallback(record="loss"))
    first.fails_at = 2
    with pytest.raises(RuntimeError, match="the job died"):
        first.train()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    second = Accounting(callback := TapCallback(record="loss"))
    second.train()
    losses = open_run(callback.path)["train/loss/loss"]
    assert losses.steps == list(range(5))
    assert losses[:].tolist() == [loss.item() for loss in second.seen["train/loss"]]


@pytest.mark.parametrize("knows_the_run", [True, False])
def test_a_resume_keeps_the_steps_that_another_job_has_appended(knows_the_run):
    checkpoints = ModelCheckpoint("checkpoints", "last")
    fit(1, checkpoints, tap()) if knows_the_run else (fit(0, checkpoints), fit(1, tap()))
    fit(2, tap(mode="append"))
    with pytest.warns(TapWarning, match="another job recorded.* numbered from 6, not from 3"):
        fit(3, tap(mode="append"), resume="checkpoints/last.ckpt", max_epochs=2)
    assert shown() == [1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("logs_to", ["copy", "original", "elsewhere"])
def test_a_resume_in_a_copied_folder_leaves_the_original_run_alone(logs_to):
    def fit_in(folder, value, **options):
        own, logger = tap(None), CSVLogger(folder)
        fit(value, own, logger=logger, enable_checkpointing=True, **options)
        return Path(own.path)

    original = fit_in("original", 1)
    shutil.copytree("original", "copy")
    before, (checkpoint,) = files_of(original), Path("copy").rglob("*.ckpt")
    path = fit_in(logs_to, 2, resume=checkpoint, max_epochs=2)
    assert path == Path("copy/lightning_logs/version_0/tap.zarr").absolute()
    assert (shown(path), files_of(original)) == ([1, 1, 1, 2, 2, 2], before)


def test_a_transformers_resume_in_a_copied_folder_does_so_too():
    first = TapCallback(record="loss")
    Accounting(first, save_strategy="steps", save_steps=3).train()
    shutil.copytree("out", "copy")
    before, second = files_of(first.path), TapCallback(record="loss")
    Accounting(second).train("copy/checkpoint-3")
    assert Path(second.path).parent == Path("copy").absolute()
    assert open_run(second.path)["train/loss/loss"].index["attempt"].tolist() == [0, 0, 0, 1, 1]
    assert files_of(first.path) == before
