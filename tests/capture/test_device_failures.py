"""A device that fails in one of capture's own ops stops the recording, between whole steps."""

import contextlib

import pytest
import torch
from torch import nn

from lightning_tap import Recorder, TapError, TapWarning, open_run
from tests.support.checks import assert_same_tree

ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory"),
    torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
]

# The op that fails, which this training does not use itself, and the rule that needs it.
CASES = {
    "a reduction": ("clone", {"layers": "1", "reduce": torch.sign}),
    "a gradient's reduction": ("float", {"layers": "1", "record": "output_grad", "reduce": "std"}),
    "the clone before clipping": ("clone", {"layers": "0", "record": "param_grad"}),
    "the flight recorder's check": ("mean", {"layers": "1", "window": {"before": 1}}),
}


@pytest.mark.parametrize("on_error", ["raise", "warn"])
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize("case", CASES)
def test_a_failing_op_is_a_failure_and_never_a_step_with_holes(
    monkeypatch, path, case, error, on_error
):
    (op, rule), calls = CASES[case], []

    def fail(*given, **options):
        calls.append(op)
        raise error

    def train(make_recorder):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with make_recorder(model, optimizer) as recorder:
            for step in range(5):
                if recorder and step == 3:
                    monkeypatch.setattr(torch.Tensor, op, fail)
                with recorder.step() if recorder else contextlib.nullcontext():
                    optimizer.zero_grad()
                    loss = model(torch.ones(2, 4)).sum()
                    if recorder:
                        recorder.loss(loss)
                    loss.backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
        return model.state_dict()

    def recorder(model, optimizer):
        rules = [{"layers": "0"}, rule]
        return Recorder(model, path, rules=rules, optimizers=optimizer, on_error=on_error)

    expected = train(lambda *_: contextlib.nullcontext())
    message = f"{type(error).__name__}.*Recording has stopped"
    if on_error == "raise":
        with pytest.raises(TapError, match=message):
            train(recorder)
    else:
        with pytest.warns(TapWarning, match=message) as told:
            assert_same_tree(train(recorder), expected)
        assert len(told) == 1
    assert len(calls) == 1, "the device was used after it had failed"
    monkeypatch.undo()
    run = open_run(path)
    assert run["train/output/0"].steps == [0, 1, 2]
    assert max(max(run[name].steps) for name in run.streams) == 2
