"""`sample_grad_norm`, against one backward pass for each sample."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from lightning_tap import ConfigError, Recorder, TapWarning, open_run
from lightning_tap.capture.sample_norms import shares
from tests.support.in_backward import Dynamics, Reversible, cached_loss, couple

BATCH = 3


def losses_of(model, x):
    """Return a loss for each sample."""
    output = model(x).float()
    weights = torch.linspace(-1, 2, output[0].numel()).view_as(output[0])
    return (output * weights).sin().flatten(1).mean(1)


def expected_norms(model, x, losses=losses_of):
    """By a parameter's identity, each sample's squared norm."""
    squares = {id(p): [] for p in model.parameters() if p.requires_grad}
    for sample in range(len(x)):
        model.zero_grad()
        (losses(model, x)[sample] / len(x)).backward()
        for p in model.parameters():
            if p.requires_grad:
                squares[id(p)].append(0 if p.grad is None else p.grad.to_dense().square().sum())
    model.zero_grad()

    def of(layer, without=()):
        own = model if layer == "self" else model.get_submodule(layer)
        kept = [p for n, p in own.named_parameters() if p.requires_grad and n not in without]
        return torch.tensor([squares[id(p)] for p in kept], dtype=torch.float64).sum(0).sqrt()

    return of


def record(path, model, x, losses=losses_of, steps=2, layers=("self", "**"), **rule):
    with Recorder(model, path, layers=layers, record="sample_grad_norm", **rule) as recorder:
        for _ in range(steps):
            with recorder.step():
                model.zero_grad()
                losses(model, x).mean().backward()
    return open_run(path)


def assert_norms(run, expected, step=1, rtol=1e-4):
    assert run.streams
    for name in run.streams:
        got = run[name].tensor(step).double()
        torch.testing.assert_close(got, expected(name.split("/")[-1]), rtol=rtol, atol=1e-8)


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def tied():
    net = nn.Sequential(nn.Embedding(7, 6, padding_idx=2), nn.Tanh(), nn.Linear(6, 7))
    net[2].weight = net[0].weight
    return net


def residual_in_place(net, x):
    x = net.a(x)
    x = x.transpose(1, 2)
    x += net.b(x)  # The layer has saved a copy, since its input is not contiguous.
    return x


def tokens(*shape):
    return lambda: torch.randn(BATCH, *shape)


def ids(*shape):
    return lambda: torch.randint(7, (BATCH, *shape))


def conv(cls, *args, **options):
    return lambda: nn.Sequential(cls(*args, **options))


CASES = {
    "linear": (lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), tokens(4)),
    "few tokens": (lambda: nn.Sequential(nn.Linear(16, 20, bias=False)), tokens(2, 2, 16)),
    "many tokens": (lambda: nn.Sequential(nn.Linear(4, 5)), tokens(30, 4)),
    "conv1d": (conv(nn.Conv1d, 4, 6, 3, stride=2, groups=2, padding=1), tokens(4, 10)),
    "conv2d": (conv(nn.Conv2d, 2, 3, (2, 3), padding="same", dilation=(3, 1)), tokens(2, 5, 6)),
    "circular": (
        conv(nn.Conv2d, 2, 3, 3, padding=(1, 2), padding_mode="circular"),
        tokens(2, 5, 6),
    ),
    "conv3d": (conv(nn.Conv3d, 2, 2, 2, padding="valid"), tokens(2, 3, 4, 3)),
    "transposed": (conv(nn.ConvTranspose2d, 4, 6, 3, 2, 1, 1, groups=2), tokens(4, 3, 4)),
    "embedding": (lambda: nn.Sequential(nn.Embedding(7, 4, padding_idx=1)), ids(9)),
    "sparse": (lambda: nn.Sequential(nn.Embedding(7, 4, sparse=True)), ids()),
    "tied": (tied, ids(5)),
    "norms": (
        lambda: nn.Sequential(nn.LayerNorm((4, 5)), nn.RMSNorm(5), nn.GroupNorm(2, 4)),
        tokens(4, 5),
    ),
    "called twice": (
        lambda: Net(
            lambda net, x: net.b(net.a(net.b(net.a(x)).tanh()[:, :1])),
            a=nn.Linear(12, 12),
            b=nn.LayerNorm(12),
        ),
        tokens(2, 12),
    ),
    "in place": (
        lambda: nn.Sequential(nn.Linear(4, 5), nn.ReLU(True), nn.LayerNorm(5), nn.ReLU(True)),
        tokens(6, 4),
    ),
    "input changed in place": (
        lambda: Net(residual_in_place, a=nn.Conv1d(4, 4, 1), b=nn.Linear(4, 4)),
        tokens(4, 5),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("make", "batch"), CASES.values(), ids=CASES)
def test_it_equals_a_backward_pass_for_each_sample(path, make, batch, monkeypatch):
    monkeypatch.setattr(shares, "_TEMPORARY", 60)
    model, x = make(), batch()
    expected = expected_norms(model, x)
    losses_of(model, x).mean().backward()
    gradients = [p.grad.to_dense().clone() for p in model.parameters()]
    run = record(path, model, x)
    with_parameters = [n or "self" for n, m in model.named_modules() if list(m.parameters())]
    assert sorted(run.streams) == sorted(f"train/sample_grad_norm/{n}" for n in with_parameters)
    assert_norms(run, expected)
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        assert torch.equal(parameter.grad.to_dense(), gradient)
    # The layers overlap, and yet each parameter counts once.
    total = run.samples(1).sort_values("position")["grad_norm"]
    assert total.tolist() == pytest.approx(expected("self").tolist(), rel=1e-4)


def blocks(reentrant):
    def block(net, x):
        return net.out(net.shared(net.norm(net.shared(x))).relu_())

    def forward(net, x):
        x = net.first(x)
        for _ in range(2):
            x = checkpoint(block, net, x, use_reentrant=reentrant)
        return net.shared(x)

    layers = {name: nn.Linear(4, 4) for name in ("first", "shared", "out")}
    return Net(forward, norm=nn.LayerNorm(4), **layers)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(path, reentrant):
    model, x = blocks(reentrant), torch.randn(BATCH, 5, 4)
    expected = expected_norms(model, x)
    run = record(path, model, x)
    assert len(run.streams) == 5
    assert_norms(run, expected)


def test_what_a_checkpoint_drops_is_not_kept(path):
    model, inputs = blocks(False), []
    model.out.register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
        with recorder.step():
            loss = model(torch.randn(BATCH, 5, 4)).sum()
            gc.collect()
            assert [each() for each in inputs] == [None, None]
            loss.backward()
            assert [each() for each in inputs] == [None] * 4


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_loss_scaling_and_autocast(path, dtype):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))
    x, scaler = torch.randn(BATCH, 5, 4), torch.amp.GradScaler("cpu", init_scale=4096.0)
    expected = expected_norms(model, x)
    with Recorder(model, path, layers="*", record="sample_grad_norm") as recorder:
        with recorder.step(), torch.autocast("cpu", dtype) if dtype else nullcontext():
            scaler.scale(losses_of(model, x).mean()).backward()
    assert_norms(open_run(path), expected, step=0, rtol=0.03 if dtype else 1e-4)


def test_only_the_passes_that_reach_the_parameters_are_recorded(path):
    model, x = nn.Linear(4, 2), torch.randn(BATCH, 4, requires_grad=True)
    expected = expected_norms(model, x)("self").float()
    with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
        with recorder.step():
            loss = losses_of(model, x).mean()
            torch.autograd.grad(loss, x, retain_graph=True)
            loss.backward(retain_graph=True)
            (2 * loss).backward()
    stream = open_run(path)["train/sample_grad_norm/self"]
    assert stream.index["repeat"].tolist() == [0, 1]
    torch.testing.assert_close(stream.tensor(0, repeat=1), 2 * expected)


def test_frozen_parameters_and_another_batch_axis(path):
    model = Net(
        lambda net, x: net.c(net.b(net.a(x.transpose(0, 1))).mean(0)),
        **{name: nn.Linear(4, 4) for name in "abc"},
    )
    model.b.weight.requires_grad_(False)
    x = torch.randn(BATCH, 5, 4)
    expected = expected_norms(model, x)
    assert_norms(record(path, model, x, batch_axis=1), expected)


def positions(shape):
    return lambda: Net(
        lambda net, x: net.a(x) + net.b(torch.arange(BATCH).view(shape)),
        a=nn.Linear(4, 4),
        b=nn.Embedding(BATCH, 4),
    )


LEFT_OUT = {
    "shared positions": (positions((1, -1)), "b.weight: .*no axis with a row for each sample"),
    "as many positions as samples": (positions((-1,)), "b.weight: .*no axis with a row"),
    "another type": (
        lambda: Net(lambda net, x: net.b(net.a(x)), a=nn.Linear(4, 4), b=nn.PReLU()),
        "b.weight: only the weight and bias of linear layers",
    ),
    "never called": (
        lambda: Net(
            lambda net, x: net.a(x) @ net.b.weight, a=nn.Linear(4, 4), b=nn.Linear(4, 4, False)
        ),
        "b.weight: no call of the layer",
    ),
}


@pytest.mark.parametrize(("make", "message"), LEFT_OUT.values(), ids=LEFT_OUT)
def test_a_parameter_that_is_left_out_is_named_once(path, make, message):
    model, x = make(), torch.randn(BATCH, BATCH, 4)
    expected = expected_norms(model, x)
    with pytest.warns(TapWarning, match=f"sample_grad_norm leaves out {message}") as caught:
        run = record(path, model, x, batch_axis=0)
    assert len(caught) == 1
    assert_norms(run, lambda layer: expected(layer, without=["b.weight"]))


def test_norms_that_are_not_exact_are_named(path):
    model = Net(lambda net, x: net.b(net.a(x)) @ net.a.weight, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    with pytest.warns(TapWarning, match="not exact for a.weight: .*also used outside"):
        record(path, model, torch.randn(BATCH, 4))
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 4))
    with pytest.warns(TapWarning, match="not exact for 0.weight, 0.bias: a BatchNorm"):
        record(path, model, torch.randn(BATCH, 4), mode="overwrite")
    assert_norms(
        record(path, model.eval(), x := torch.randn(BATCH, 4), mode="overwrite"),
        expected_norms(model, x),
    )


def penalty_in_the_second_pass(net, x, step):
    net[0](x).square().mean().backward()
    (net[1](x).square().mean() + net[1].weight.square().sum()).backward()


def meta_learning(net, x, step):
    slow = dict(net.named_parameters())
    inner = torch.autograd.grad((net(x) - 2).square().mean(), slow.values(), create_graph=True)
    fast = {name: slow[name] - 0.1 * each for name, each in zip(slow, inner, strict=True)}
    functional_call(net, fast, -x).square().mean().backward()


def lazy_gradient_penalty(net, x, step):
    loss = net(x := x.requires_grad_()).square().mean()
    if step == 3:
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()


def second_network_in_some_steps(net, x, step):
    y = net[1](x) @ net[1].weight if step == 3 else net[0](x)
    y.square().mean().backward()


@pytest.mark.parametrize(
    "train",
    [
        penalty_in_the_second_pass,
        meta_learning,
        lazy_gradient_penalty,
        second_network_in_some_steps,
    ],
)
def test_each_pass_of_a_step_is_checked_for_each_parameter(path, train):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.warns(TapWarning, match="not exact for .*1.weight.*don't add up"):
        with Recorder(net, path, layers="*", record="sample_grad_norm") as recorder:
            for step, x in enumerate(torch.randn(5, BATCH, 4)):
                with recorder.step(x):
                    train(net, x, step)


def with_weight_dropout(layer):
    return parametrize.register_parametrization(layer, "weight", nn.Dropout(0.5))


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.eps = (
            nn.Parameter(torch.ones(5)),
            nn.Parameter(torch.ones(5)),
            1,
        )

    def forward(self, x):
        return nn.functional.rms_norm(x, [5], self.weight, self.eps) + self.bias


@pytest.mark.parametrize("change", [parametrizations.spectral_norm, with_weight_dropout])
def test_a_parametrization_is_never_run_for_the_tap(path, change):
    def trained(recorded):
        torch.manual_seed(0)
        layers = nn.Conv1d(4, 6, 2), nn.Linear(5, 5), nn.LayerNorm(5), OwnRMSNorm()
        model, x = nn.Sequential(*map(change, layers)), torch.randn(BATCH, 4, 6)
        if recorded:
            with pytest.warns(TapWarning, match="leaves out .*original"):
                assert record(path, model, x).streams
        else:
            for _ in range(2):
                model.zero_grad()
                losses_of(model, x).mean().backward()
        return model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_parameters_that_come_during_the_recording_are_named(path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(BATCH, 4)
    with pytest.warns(TapWarning, match="leaves out 0.weight_orig, 1.weight: it came after"):
        with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
            prune.identity(model[0], "weight")
            model[1] = nn.Linear(4, 2, bias=False)
            with recorder.step(x):
                model(x).sum().backward()


def test_a_backward_pass_that_raised_leaves_nothing_in_the_next(path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(BATCH, 4)
    expected = expected_norms(model, x)
    with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
        with recorder.step(x):
            (hidden := model[0](x)).register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model[1](hidden).sum().backward()
            losses_of(model, x).mean().backward()
    assert_norms(open_run(path), expected, step=0)


def test_a_reversible_network(path):
    def coupled(run):
        return lambda net, x: torch.cat(run(net.a, x[:, :2], x[:, 2:], 3), 1)

    model, x = Net(coupled(couple), a=nn.Linear(2, 2)), torch.randn(BATCH, 4, requires_grad=True)
    expected = expected_norms(model, x)
    model.run = coupled(Reversible.apply)
    assert_norms(record(path, model, x), expected)


def test_an_adjoint_solver_is_left_out(path):
    torchdiffeq = pytest.importorskip("torchdiffeq")
    times = torch.tensor([0.0, 0.5])
    model = Net(
        lambda net, x: net.a(torchdiffeq.odeint_adjoint(net.b, x, times, method="rk4")[-1]),
        a=nn.Linear(2, 2),
        b=Dynamics(),
    )
    x = torch.randn(BATCH, 2)
    expected = expected_norms(model, x)
    with pytest.warns(TapWarning, match="leaves out b.layer.*as an adjoint solver does"):
        run = record(path, model, x)
    assert_norms(run, lambda _: expected("a"))


@pytest.mark.parametrize("has_batch", [False, True])
def test_the_pieces_of_a_cached_batch_are_not_added_up(path, has_batch):
    model, x = nn.Sequential(nn.Linear(4, 2)), torch.randn(6, 4)
    with pytest.warns(TapWarning) as caught:
        with Recorder(model, path, layers="0", record="sample_grad_norm") as recorder:
            with recorder.step(x if has_batch else None):
                cached_loss(model, x.split(3)).backward()
    assert "pieces of" in str(caught[0].message)
    assert not open_run(path).streams


def time_first():
    return Net(
        lambda net, x: net.b(net.a(x).transpose(0, 1)).transpose(0, 1),
        a=nn.Linear(4, 4),
        b=nn.Linear(4, 4),
    )


def test_a_square_input_is_a_warning_until_its_axis_is_set(path):
    model, x = time_first(), torch.randn(BATCH, BATCH, 4)
    with pytest.warns(TapWarning, match="may be wrong for a.weight, a.bias, b.weight.*batch_axis"):
        record(path, model, x)
    rules = [
        {"layers": layer, "record": "sample_grad_norm", "batch_axis": axis}
        for axis, layer in enumerate("ab")
    ]
    expected = expected_norms(model, x)
    with Recorder(model, path, rules=rules, mode="overwrite") as recorder, recorder.step(x):
        losses_of(model, x).mean().backward()
    assert_norms(open_run(path), expected, step=0)


def test_earlier_steps_say_what_a_square_input_is(path):
    model, batches = time_first(), [torch.randn(BATCH, length, 4) for length in (5, BATCH)]
    expected = expected_norms(model, batches[1])
    with pytest.warns(TapWarning, match="leaves out b.bias, b.weight") as caught:
        with Recorder(model, path, layers="self", record="sample_grad_norm") as recorder:
            for x in batches:
                with recorder.step(x):
                    losses_of(model, x).mean().backward()
    assert len(caught) == 1
    assert_norms(open_run(path), lambda _: expected("a"))


def test_time_steps_are_not_taken_for_samples(path):
    model = Net(lambda net, x: net.a(net.b(x)[0]), a=nn.Linear(4, 4), b=nn.GRU(4, 4))
    with pytest.warns(TapWarning) as caught:
        assert not record(path, model, torch.randn(5, BATCH, 4), layers="a").streams
    assert "set batch_axis=1" in str(caught[0].message)


def test_the_nodes_of_graphs_are_not_taken_for_samples(path):
    data = pytest.importorskip("torch_geometric.data")
    batch = data.Batch.from_data_list([data.Data(torch.randn(n, 4)) for n in (2, 3, 4)])
    model = Net(
        lambda net, graphs: net.a(
            torch.zeros(BATCH, 4).index_add(0, graphs.batch, net.b(graphs.x))
        ),
        a=nn.Linear(4, 4),
        b=nn.Linear(4, 4),
    )
    expected = expected_norms(model, torch.empty(BATCH), lambda net, _: losses_of(net, batch))
    with pytest.warns(TapWarning, match="leaves out b.bias, b.weight"):
        run = record(path, model, batch)
    assert_norms(run, lambda _: expected("a"))


def test_packed_rows_are_a_warning_and_padded_rows_are_not(path):
    transformers = pytest.importorskip("transformers")
    samples = [{"input_ids": [1] * length} for length in (2, 3, 4)]
    model = nn.Embedding(2, 4)

    def train(batch):
        rule = {"layers": "self", "record": "sample_grad_norm", "mode": "overwrite"}
        with Recorder(model, path, **rule) as recorder, recorder.step(batch):
            model(batch["input_ids"]).sum().backward()

    with pytest.warns(TapWarning, match="a row of several packed samples"):
        train(transformers.DataCollatorWithFlattening()(samples))
    with pytest.warns(TapWarning) as caught:
        train(transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples))
    assert any("leaves out weight" in str(each.message) for each in caught)
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 0]])
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    train({"input_ids": mask, "attention_mask": mask, "position_ids": positions})


def test_a_compiled_model_trains_on_with_a_warning(path):
    model = nn.Sequential(nn.Linear(4, 4))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with pytest.warns(TapWarning) as caught:
        assert not record(path, compiled, torch.randn(BATCH, 4)).streams
    assert "leaves out 0.bias, 0.weight" in str(caught[0].message)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_language_models(path, name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        vocab_size=20, intermediate_size=24, bos_token_id=0, eos_token_id=0, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    x = torch.randint(20, (BATCH, 6))

    def losses(model, x):
        logits = model(x, position_ids=torch.arange(6).expand(BATCH, -1)).logits
        return nn.functional.cross_entropy(logits[:, :-1].mT, x[:, 1:], reduction="none").mean(1)

    expected = expected_norms(model, x, losses)
    assert_norms(record(path, model, x, losses), expected, rtol=1e-3)
    record(path, model.bfloat16(), x, losses, mode="overwrite")  # Its rounding is no warning.


def test_the_hooks_leave_nothing_behind(path):
    model = nn.Sequential(nn.Linear(4, 4))
    with Recorder(model, path, layers="0", record="sample_grad_norm") as recorder:
        twin = copy.deepcopy(model)
        with recorder.step():
            (model(torch.ones(2, 4)).sum() + twin(torch.ones(5, 4)).sum()).backward()
    assert open_run(path)["train/sample_grad_norm/0"].shape == (2,)
    layer = model[0]
    assert not (layer._forward_hooks or layer._forward_pre_hooks or layer.weight._backward_hooks)
    with pytest.raises(ConfigError, match="'sample_grad_norm' needs layers"):
        Recorder(model, path, record="sample_grad_norm")
