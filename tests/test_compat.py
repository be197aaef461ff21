"""Canaries: each private part of torch and Lightning still does what the package relies on."""

import re
import sys
import types

import lightning
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_tap import TapError
from lightning_tap._compat import (
    autograd,
    containers,
    grad_scaler,
    lightning_api,
    modules,
    optimizers,
    patching,
    torch_api,
)
from lightning_tap._compat.undo import UndoStack
from tests.support import models

NEED_CUDA = {"current_raw_stream", "empty_host_cache"}


@pytest.fixture
def undo():
    stack = UndoStack()
    yield stack
    stack.close()


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.cuda] * (n in NEED_CUDA)) for n in torch_api.LOCATIONS],
)
def test_torch_has_each_function(name):
    assert torch_api.has(name)
    assert vars(torch_api)[name] is getattr(torch_api, name)


def test_a_function_that_torch_dropped_is_an_error_only_when_called(monkeypatch):
    monkeypatch.setitem(torch_api.LOCATIONS, "gone", ("torch._C:_gone", "Recording ghosts"))
    gone = torch_api.gone
    assert not torch_api.has("gone")
    del torch_api.gone
    version = re.escape(torch.__version__.partition("+")[0])
    with pytest.raises(TapError, match=f"Recording ghosts needs .* {version}.*torch._C._gone"):
        gone()


def test_an_attribute_that_was_dropped_is_a_clear_error():
    with pytest.raises(TapError, match="a Trainer needs a private part of lightning.*fit_loop"):
        lightning_api.batches_done(object())


def test_dispatch_modes_are_counted_and_disabled():
    with FlopCounterMode(display=False):
        assert torch_api.dispatch_mode_count() == 1
        with torch_api.disable_dispatch_modes():
            assert torch_api.dispatch_mode_count() == 0


def test_facts_about_tensors():
    base = torch.zeros(4)
    view, wrapped = base[1:], []
    torch.vmap(lambda row: wrapped.append(torch_api.is_functorch_wrapped(row)) or row)(base)
    assert (wrapped, torch_api.is_functorch_wrapped(base)) == ([True], False)
    assert torch_api.view_base(view) is base
    torch_api.foreach_copy([view], [torch.tensor([1, -5, 2])])
    assert (torch_api.version(base), base.tolist()) == (1, [0, 1, -5, 2])
    assert torch_api.foreach_norm([base], torch.inf) == (5,)
    sparse = torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=True)
    assert torch_api.sparse_indices(sparse).tolist() == [[1, 1]]
    assert torch_api.sparse_values(sparse).tolist() == [2, 3]


def test_nodes_are_numbered_and_a_hook_knows_its_pass():
    x, number, seen = torch.ones(2, requires_grad=True), torch_api.next_node_number(), []
    y = x * 2

    def hook(gradient):
        torch_api.after_backward(lambda: seen.append("end"))
        seen.append((autograd.in_backward(), autograd.current_node_number(), gradient.tolist()))

    hooks, key = autograd.hook_tensor(y, y.grad_fn, hook)
    assert key == -1, "the quick way to hook a tensor is gone"
    y.register_hook(lambda _: seen.append("later hook"))
    y.sum().backward(retain_graph=True)
    del hooks[key]
    y.sum().backward()
    assert seen == [(True, number, [1, 1]), "later hook", "end", "later hook"]
    assert (autograd.in_backward(), autograd.current_node_number()) == (False, -1)


def test_the_names_of_nodes():
    base = torch.ones(4, requires_grad=True) * 1
    view = base[:2].mul_(2)
    assert base.grad_fn.name() == autograd.WRITE_THROUGH_VIEW
    assert view.grad_fn.name() == autograd.REMADE_VIEW
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    assert compiled(torch.ones(1, requires_grad=True)).grad_fn.name() == autograd.COMPILED_GRAPH


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_two_kinds_of_checkpoint_are_told_apart(reentrant):
    seen = []

    class Square(torch.autograd.Function):  # its node is of the same class as a checkpoint's
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return 2 * context.saved_tensors[0] * gradient

    def block(x):
        if autograd.in_backward():
            seen.append(autograd.recomputation())
        return Square.apply(x)

    checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    kinds = autograd.Recomputation
    assert seen == [kinds.BUILDS_GRAPH if reentrant else kinds.REFILLS_GRAPH]


def test_both_runs_of_a_checkpoint_know_their_region():
    seen, x = [], torch.ones(1, requires_grad=True)

    def block(x):
        seen.append(autograd.checkpoint_region())
        return x.sin()

    y = checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)
    y.register_hook(lambda _: seen.append(torch_api.keeps_graph()))
    y.backward(retain_graph=True)
    (first, _), (second, _) = seen[:2]
    assert seen == [(first, False), (second, False), True, (second, True), (first, True)]
    assert first != second and autograd.checkpoint_region() == (None, False)


def test_a_patch_is_installed_once_however_many_use_it():
    original, roots, users = torch.autograd._engine_run_backward, [], [UndoStack(), UndoStack()]

    def around(run, tensors, *args, **kwargs):
        roots.extend(tensors)
        return run(tensors, *args, **kwargs)

    for user in users:
        patching.patch_backward(user, around)
    x = torch.ones(1, requires_grad=True)
    for user in users:
        (x * 2).backward()
        user.close()
    (x * 2).backward()
    assert roots == [2, 2]
    assert torch.autograd._engine_run_backward is original


def test_a_patch_under_a_strangers_only_passes_calls_on(undo):
    owner = types.SimpleNamespace(double=lambda x: 2 * x)
    patching.patch_method(undo, owner, "double", lambda double, x: double(x) + 1)
    ours = owner.double
    owner.double = lambda x: -ours(x)
    assert owner.double(5) == -11
    undo.close()
    assert owner.double(5) == -10


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_is_seen_before_it_changes_a_gradient(undo, clip):
    parameter, seen = nn.Parameter(torch.ones(1)), []
    parameter.grad = torch.tensor([8.0])

    def around(group, lists, *args, **kwargs):
        seen.append(lists[0][0].item())
        return group(lists, *args, **kwargs)

    patching.patch_clipping(undo, around)
    clip([parameter], 0.5)
    assert set(seen) == {8} and parameter.grad <= 0.5


def test_the_tables_of_modules_and_of_pytree():
    layer = nn.Linear(1, 1, bias=False)
    model = nn.Sequential(layer, layer)
    assert dict(modules.children(model)) == {"0": layer, "1": layer}
    assert modules.tables([layer]) == [{}, {"weight": layer.weight, "bias": None}]
    assert containers.pytree_children({"a": 1}) == [1]
    assert containers.pytree_children(layer) is None


def test_the_names_by_which_sharding_is_known():
    from torch.distributed.fsdp import _common_utils
    from torch.distributed.tensor import placement_types

    assert _common_utils.FSDP_FLATTENED in modules.FSDP1_MARKS
    assert hasattr(placement_types, containers.STRIDED_SHARD)
    assert callable(torch.distributed.DeviceMesh._get_root_mesh)


def test_the_state_of_a_grad_scaler():
    scaler, parameter = torch.amp.GradScaler("cpu", init_scale=4), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([parameter])
    assert grad_scaler.current_scale(scaler) is None
    assert grad_scaler.state_dict(scaler) == scaler.state_dict()
    scaler.scale(parameter * 1).backward()
    assert grad_scaler.current_scale(scaler).tolist() == [4]
    assert not grad_scaler.has_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert grad_scaler.has_unscaled(scaler, optimizer)
    assert grad_scaler.state_dict(scaler) == scaler.state_dict()


def test_an_optimizer_that_skips_init_takes_no_hooks():
    optimizer = torch.optim.SGD([torch.ones(1)])
    assert optimizers.takes_hooks(optimizer)
    assert not optimizers.takes_hooks(object.__new__(torch.optim.SGD))


def test_a_step_hook_finds_the_frame_of_its_step():
    optimizer, seen = torch.optim.SGD([torch.ones(1)]), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(sys._getframe(1)))
    optimizer.register_step_post_hook(lambda *_: seen.append(optimizers.is_running(seen[0])))
    optimizer.step()
    assert (seen[1], optimizers.is_running(seen[0])) == (True, False)


@pytest.mark.filterwarnings("ignore:.*configure_optimizers.* returned `None`")
def test_a_trainers_callback_hooks_are_seen_and_its_stand_in_is_no_optimizer(undo):
    hooks, model, trainer = [], models.Model(), models.trainer(max_steps=1)
    model.configure_optimizers, model.training_step = lambda: None, lambda batch: None
    model.on_before_optimizer_step = lambda optimizer: None

    def around(run, owner, hook, *args, **kwargs):
        hooks.append((owner, hook))
        run(owner, hook, *args, **kwargs)

    lightning_api.patch_callback_hooks(undo, around)
    trainer.fit(model, models.loader(4))
    assert {(trainer, "on_train_batch_start"), (trainer, "on_before_optimizer_step")} < set(hooks)
    assert (len(trainer.optimizers), lightning_api.real_optimizers(trainer)) == (1, ())


def test_the_state_of_a_trainers_loops():
    seen = []

    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            reads = lightning_api.batches_done, lightning_api.steps_in_pass
            seen.append((*(read(trainer) for read in reads), lightning_api.logging_step(trainer)))

    trainer = models.trainer(Watch(), log_every_n_steps=1, accumulate_grad_batches=2)
    trainer.fit(models.Model(), models.loader(16))
    assert seen == [(1, 0, None), (2, 1, 0), (3, 2, None), (4, 3, 1)]
