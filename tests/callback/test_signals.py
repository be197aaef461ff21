"""Ctrl-C while a tap or a Recorder opens or closes, and a checkpoint while a step is ending."""

import itertools
import signal
from contextlib import ExitStack, suppress

import lightning
import pytest
import torch
from torch import nn

from lightning_tap import ActivationTap, Recorder, TapError, open_run
from tests.support import models
from tests.support.signals import assert_nothing_is_left, signal_at_call

SETTINGS = {"layers": "self", "record": ["input", "output_grad", "param_grad"], "quiet": True}


class Tiny(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x * self.weight

    def training_step(self, batch):
        return self(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_an_optimizer_that_refuses_hooks_leaves_nothing_behind(path):
    class Refusing(torch.optim.SGD):
        def register_step_post_hook(self, hook):
            raise RuntimeError("no hooks")

    model = Tiny()
    optimizer = Refusing(model.parameters())
    with pytest.raises(RuntimeError, match="no hooks"):
        Recorder(model, path, optimizers=optimizer, **SETTINGS)
    assert_nothing_is_left(path, model, [optimizer], "")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["opening", "closing"])
def test_ctrl_c_at_any_call_of_a_recorder_leaves_nothing_behind(path, sweep, moment):
    model = Tiny()
    optimizer = model.configure_optimizers()
    for call in sweep(itertools.count(), one_in=8, always=[30]):
        with suppress(KeyboardInterrupt), ExitStack() as tracing:
            if moment == "opening":
                sent = tracing.enter_context(signal_at_call(call))
            with Recorder(
                model, path, optimizers=optimizer, mode="overwrite", **SETTINGS
            ) as recorder:
                tracing.close()
                with recorder.step():
                    model.training_step(torch.ones(1)).backward()
                    optimizer.step()
                if moment == "closing":
                    sent = tracing.enter_context(signal_at_call(call))
        if moment == "closing":
            assert open_run(path)["train/input/self"].steps == [0], sent
        assert_nothing_is_left(path, model, [optimizer], sent)
        if not sent:
            break
    assert call > 30


def fit(tap, model=None, resume=None):
    trainer, model = models.trainer(tap), model or Tiny()
    batches = torch.utils.data.DataLoader(torch.arange(3.0))
    trainer.fit(model, batches, ckpt_path=resume)


def sweeping(tap, hook, call, signal_number, when=lambda *_: True):
    """Have one of a tap's hooks get a signal. The list that is returned says if it did."""
    original, all_sent = getattr(tap, hook), []

    def swept(*given):
        if not when(*given):
            return original(*given)
        callers = {"callers": ("lightning_tap",)} if signal_number != signal.SIGINT else {}
        with signal_at_call(call, signal_number, **callers) as sent:
            try:
                return original(*given)
            finally:
                all_sent.extend(sent)

    setattr(tap, hook, swept)
    return all_sent


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_start", "on_train_end"])
def test_ctrl_c_at_any_call_of_a_tap_leaves_nothing_behind(path, sweep, hook):
    for call in sweep(itertools.count(), one_in=10, always=[30]):
        model, tap = Tiny(), ActivationTap(path, mode="overwrite", **SETTINGS)
        sent = sweeping(tap, hook, call, signal.SIGINT)
        with suppress(SystemExit):
            fit(tap, model)
        signal.signal(
            signal.SIGINT, signal.default_int_handler
        )  # Lightning ignores it from then on
        if hook == "on_train_end":
            assert open_run(path)["train/input/self"].steps == [0, 1, 2], sent
        assert "training_step" not in vars(model.trainer.strategy), sent
        assert_nothing_is_left(path, model, model.trainer.optimizers, sent)
        if not sent:
            break
    assert call > 30


@pytest.fixture
def on_sigusr1():
    earlier = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*resuming from a checkpoint that ended before")
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_a_checkpoint_from_a_signal_handler_resumes_without_a_hole(path, on_sigusr1, sweep, hook):
    states = []
    for call in sweep(itertools.count(), one_in=6, always=range(11)):
        model, tap = Tiny(), ActivationTap(path, mode="overwrite", **SETTINGS)
        on_sigusr1(lambda: model.trainer.save_checkpoint("requeued.ckpt"))  # noqa: B023
        sent = sweeping(tap, hook, call, signal.SIGUSR1, lambda *given: given[-1] == 1)
        fit(tap, model)
        if not sent:
            break
        assert open_run(path)["train/input/self"][:].tolist() == [0, 1, 2], sent
        checkpoint = torch.load("requeued.ckpt")
        (state,) = checkpoint["callbacks"].values()
        done = 1 if hook == "on_train_batch_start" else 2
        assert (state["steps"]["train"], state["counts"]["train"]) == (done, done), sent
        if not states:
            fit(ActivationTap(path, **SETTINGS), resume="requeued.ckpt")
            assert open_run(path)["train/input/self"].steps == [0, 1, 2]
        states.append(state)
    assert len(states) > 10


@pytest.mark.slow
def test_a_recorders_state_from_a_signal_handler_is_right_or_refused(path, on_sigusr1):
    model, states = Tiny(), {}

    def take_state():
        with suppress(TapError):  # inside a step
            states[step] = recorder.state_dict()

    on_sigusr1(take_state)
    with Recorder(model, path, layers="self", quiet=True) as recorder:
        for step in itertools.count():
            with ExitStack() as tracing, recorder.step():
                model(torch.tensor([step]))
                sent = tracing.enter_context(
                    signal_at_call(step, signal.SIGUSR1, ("lightning_tap",))
                )
            if not sent:
                break
    assert len(states) > 3
    for number, state in states.items():
        assert (state["steps"]["train"], state["counts"]["train"]) == (number + 1, number + 1)
    assert open_run(path)["train/output/self"][:].tolist() == list(range(step + 1))
