"""What recording leaves on a model and in torch, and what copies of the model get of it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

from lightning_tap import ActivationTap, Recorder, open_run
from tests.support import models
from tests.support.checks import assert_same
from tests.support.signals import UNPATCHED, patched_functions

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

HOOKED = ["input", "output", "output_grad", "sample_grad_norm"]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"lightning_tap" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": saved_and_loaded,
    "script": torch.jit.script,
    "script of a copy": lambda model: torch.jit.script(copy.deepcopy(model)),
    "trace": lambda model: torch.jit.trace(model, torch.ones(2, 4), check_trace=False),
    "fx": torch.fx.symbolic_trace,
}


def double(module, inputs: tuple[torch.Tensor], output: torch.Tensor):
    return 2 * output


def hook_tables(model):
    return [
        (list(table.items()), vars(table).copy())
        for module in model.modules()
        for name, table in vars(module).items()
        if name.startswith("_forward_")
    ]


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_made_in_a_step_has_the_users_hooks_and_none_of_ours(path, way):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), torch.randn(2, 4)
    handle = model[0].register_forward_hook(double)
    before, expected = hook_tables(model), model(x)
    with Recorder(model, path, layers="*", record=HOOKED) as recorder, recorder.step(x):
        twin = COPIES[way](model)
        if way != "fx":  # its graph calls the model's own layers
            assert_same(twin(x), expected)
        model(x).sum().backward()
    assert_same(twin(x), expected)
    assert hook_tables(model) == before
    if way in ("deepcopy", "pickle", "torch.save"):
        assert hook_tables(twin) == before
    handle.remove()
    stream = open_run(path)["train/output/0"]
    assert stream.index["call"].tolist() == [0]
    assert_same(stream.tensor(0), 2 * model[0](x))


def test_two_recorders_stay_hidden_until_the_last_has_closed(path):
    model = nn.Linear(2, 2)
    with Recorder(model, path, layers="self") as recorder, recorder.step():
        with Recorder(model, "other.zarr", layers="self") as other, other.step():
            model(torch.ones(1, 2))
        assert not copy.deepcopy(model)._forward_hooks


def test_a_model_that_holds_its_recorder_can_be_copied_and_traced(path):
    class Saving(nn.Linear):
        def forward(self, x):
            self.recorder.save("x", x)
            return super().forward(x)

    model = Saving(2, 2)
    with Recorder(model, path) as model.recorder, model.recorder.step():
        copy.deepcopy(model)(torch.zeros(1, 2))
        torch.jit.trace(model, torch.zeros(1, 2), check_trace=False)
        model(torch.ones(1, 2))
    assert open_run(path)["train/custom/x"][:].tolist() == [[1, 1]]


def test_a_copy_of_the_strategy_runs_its_own_step(path):
    class Copying(models.Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.copied = vars(copy.copy(self.trainer.strategy))

    models.trainer(ActivationTap(path, layers="head")).fit(model := Copying(), models.loader(4))
    assert not {"training_step", "__getstate__"} & model.copied.keys()


def test_a_fit_that_records_only_outputs_leaves_torch_alone_after_its_first_step(path):
    class Checking(models.Model):
        def on_after_backward(self):
            optimizer = self.trainer.optimizers[0]
            hooks = optimizer._optimizer_step_pre_hooks, _global_optimizer_pre_hooks
            seen.append((patched_functions(), any(hooks), torch.autocast.__enter__ is enter))

    seen, enter = [], torch.autocast.__enter__
    models.trainer(ActivationTap(path, layers="head")).fit(Checking(), models.loader(12))
    assert seen == [(UNPATCHED, False, step > 0) for step in range(3)]


def test_a_recorder_of_outputs_leaves_backward_alone_until_a_gradient_is_saved(path):
    model, backward = nn.Linear(2, 2), torch.autograd._engine_run_backward
    with Recorder(model, path, layers="self") as recorder, recorder.step():
        output = model(torch.ones(1, 2))
        assert torch.autograd._engine_run_backward is backward
        recorder.save("output", output, grad=True)
        (3 * output).sum().backward()
    assert open_run(path)["train/custom_grad/output"][:].tolist() == [[3, 3]]


def test_a_plan_keeps_the_compiled_graphs():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
    compiled(torch.ones(1))
    ActivationTap(layers="head", quiet=True).plan(models.network(), torch.ones(2, 4))
    compiled(torch.ones(1))
    assert len(graphs) == 1
