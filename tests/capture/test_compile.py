"""Recording from inside torch.compile."""

import pytest
import torch
import torch._inductor.scheduler
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_tap import ActivationTap, Recorder, open_run
from tests.support import models, twins
from tests.support.checks import assert_same, assert_same_tree

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Block(nn.Sequential):
    def forward(self, x):  # `compile()` finds nothing to do in torch's own
        return super().forward(x)


def whole(backend):
    return lambda model: torch.compile(model, backend=backend, fullgraph=True)


# Each case runs compiled once before the recorder comes.
@pytest.mark.parametrize("case", twins.CASES)
def test_the_whole_model_on_aot_eager(path, case):
    twins.record_and_compare(path, twins.CASES[case](), whole("aot_eager"))


def test_the_whole_model_on_the_eager_backend(path):
    twins.record_and_compare(path, twins.shared(), whole("eager"))


@pytest.mark.parametrize(
    "case", ["linear and in-place relu", "residual add in place", "checkpoint"]
)
def test_the_whole_model_on_inductor(path, case):
    twins.record_and_compare(path, twins.CASES[case](), whole("inductor"), twins.assert_close)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_parts_whose_tensors_are_used_outside_too(path, backend):
    def parts(model):
        for residual in model[1:3]:
            residual.inner.compile(backend=backend, fullgraph=True)
        return model

    block = Block(twins.linear(), twins.Relu(), twins.linear())
    model = nn.Sequential(twins.linear(), twins.Residual(block), twins.Residual(block))
    twins.record_and_compare(path, model, parts, twins.assert_close)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_inside_a_checkpoint(path, reentrant):
    block = Block(twins.linear(), nn.Tanh())
    model = nn.Sequential(
        *(twins.Checkpoint(nn.Sequential(block, block), reentrant) for _ in range(2))
    )

    def compiled(model):
        block.compile(backend="aot_eager", fullgraph=True)
        return model

    twins.record_and_compare(path, model, compiled)


def test_calls_that_do_not_depend_on_each_other_keep_their_order_on_inductor(path):
    class Siamese(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = twins.linear()

        def forward(self, x):
            first, second, third = self.tower(x.repeat(9, 1, 1)), self.tower(x), self.tower(-x)
            return third.sin() * second + first.sum()

    twins.record_and_compare(path, Siamese(), whole("inductor"), twins.assert_close)


def test_calls_keep_their_numbers_when_inductor_reorders_them_for_cuda_graphs(monkeypatch, path):
    class Siamese(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = twins.linear()

        def forward(self, a, b, c):
            recorder.save("given", a.flip(0))
            recorder.save("given", b)
            return self.tower(a.flip(0)) + 2 * self.tower(b) + 3 * self.tower(c)

    # mode="reduce-overhead" runs this pass only if there is a GPU.
    scheduler = torch._inductor.scheduler.Scheduler
    last_use, moved = scheduler.compute_last_usage, []

    def reorder_first(self):
        before = self.nodes
        monkeypatch.setattr(self, "should_partition", lambda n, **_: is_our_op(n), raising=False)
        self.nodes = self.reorder_for_partition_with_simple_dependency(self.nodes)
        moved.append(self.nodes != before)
        last_use(self)

    def is_our_op(node):
        return "lightning_tap" in str(getattr(node.node, "op_overload", ""))

    monkeypatch.setattr(scheduler, "compute_last_usage", reorder_first)
    model, given = Siamese(), [torch.randn(2, 6) for _ in range(3)]
    rules = [{"layers": "tower", "record": ["input", "output", "output_grad"]}]
    with Recorder(model, path, rules=rules) as recorder, recorder.step():
        for _ in range(2):
            torch.compile(model, fullgraph=True, options={"fx_graph_cache": False})(
                *given
            ).sum().backward()
    assert any(moved)
    run = open_run(path)
    for call, x in enumerate([given[0].flip(0), *given[1:]] * 2):
        gradient = torch.full((2, 6), call % 3 + 1.0)
        for kind, value in {"input": x, "output": model.tower(x), "output_grad": gradient}.items():
            twins.assert_close(run[f"train/{kind}/tower"].tensor(0, call=call), value, kind)
    for call, x in enumerate([given[0].flip(0), given[1]] * 2):
        twins.assert_close(run["train/custom/given"].tensor(0, call=call), x, "saved")


def test_inductor_keeps_the_layout_that_it_chose_for_a_recorded_tensor(path):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3))
    x, layouts = torch.randn(2, 4, 8, 8), []

    def note_layout(tensor):
        layouts.append(tensor.is_contiguous(memory_format=torch.channels_last))
        return tensor

    options = {"force_layout_optimization": True, "fx_graph_cache": False}
    with Recorder(model, path, layers="0", reduce=note_layout) as recorder, recorder.step():
        with torch.no_grad():
            torch.compile(model, fullgraph=True, options=options)(x)
    assert layouts == [True]
    recorded = open_run(path)["train/output/0@note_layout"].tensor(0)
    twins.assert_close(recorded, model[0](x), "output")


def test_a_schedule_and_twelve_equal_blocks_cause_no_recompilation(path):
    counter = CompileCounterWithBackend("aot_eager")
    plain = nn.Sequential(*(nn.Sequential(twins.linear(), nn.Tanh()) for _ in range(12)))
    model = nn.Sequential(
        *(torch.compile(block, backend=counter, fullgraph=True) for block in plain)
    )
    x = torch.randn(2, 6, requires_grad=True)
    expected = twins.oracle(plain, ["11.0"], x)
    with Recorder(model, path, layers="*.0", record=["output", "output_grad"], every=2) as recorder:
        for _ in range(5):
            with recorder.step():
                model(x * 1).square().sum().backward()
    assert counter.frame_count == 1
    run = open_run(path)
    assert len(run.streams) == 24
    for name in ("train/output/11.0", "train/output_grad/11.0"):
        assert run[name].steps == [0, 2, 4]
        assert_same(run[name].tensor(4), expected[name][0])


class Compilable(models.Model):
    tap = None

    def training_step(self, batch, batch_idx):
        hidden = self.blocks(self.stem(batch[0]))
        if self.tap:
            self.tap.save("hidden", hidden)
        return nn.functional.mse_loss(self.head(hidden), batch[1])

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)

    def on_after_backward(self):
        pass


def test_a_compiled_lightning_module_records_what_the_eager_one_does():
    def fit(name, wrap):
        model = Compilable()
        if name:
            rules = [*models.EVERYTHING, {"layers": "head", "stages": "val"}]
            model.tap = ActivationTap(name, rules=rules)
        trainer = models.trainer(*[model.tap] * bool(name))
        trainer.fit(wrap(model), models.loader(), models.loader(4))
        return model.state_dict()

    compiled = whole("aot_eager")
    assert_same_tree(fit("compiled.zarr", compiled), fit(None, compiled))
    fit("eager.zarr", lambda model: model)
    run, eager = open_run("compiled.zarr"), open_run("eager.zarr")
    assert run.streams == eager.streams
    assert {"train/custom/hidden", "val/output/head"} < set(run.streams)
    for name in eager.streams:
        assert run[name].steps == eager[name].steps
        for step in run[name].steps:
            assert_same_tree(run[name].tensor(step), eager[name].tensor(step), name)


def test_graph_breaks_leave_the_recorder_itself_uncompiled(path):
    class Broken(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.sin()

    counter = CompileCounterWithBackend("aot_eager")
    model = nn.Sequential(twins.linear(), twins.Relu(), Broken(), twins.linear(), twins.Relu())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    x = torch.randn(2, 3, 6, requires_grad=True)
    expected = twins.oracle(model, list("01234"), x)

    @torch.compile(backend=counter)
    def train():
        optimizer.zero_grad()
        model(x * 1).square().sum().backward()
        unclipped = model[0].bias.grad.clone()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        return unclipped

    kinds = [*twins.KINDS, "param_grad"]
    with Recorder(model, path, layers="*", record=kinds, optimizers=optimizer) as recorder:
        for _ in range(3):
            with recorder.step():
                expected["train/param_grad/0.bias"] = [train()]
    run = open_run(path)
    for name, (tensor,) in expected.items():
        assert_same(run[name].tensor(2), tensor, name)
    started_on = [reference() for reference in torch._dynamo.convert_frame.input_codes.seen]
    assert counter.frame_count > 1
    assert not [code for code in started_on if code and "lightning_tap/" in code.co_filename]


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_while_recording_holds_nothing_of_ours(path, strict):
    model, x = nn.Sequential(twins.linear()), torch.ones(1, 6)
    with Recorder(model, path, layers="0") as recorder, recorder.step():
        output = model(x)
        program = torch.export.export(model, (x,), strict=strict)
    assert "lightning_tap" not in str(program)
    assert_same(open_run(path)["train/output/0"].tensor(0), output)


def test_a_transformers_model_on_text_of_changing_length(path):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes, use_cache=False)).eval()
    compiled, outputs = whole("aot_eager")(model), []
    with Recorder(compiled, path, layers="self", record=["input", "output"]) as recorder:
        for length in (3, 5, 7):
            with recorder.step():
                outputs.append(compiled(input_ids=torch.arange(length)[None]).last_hidden_state)
    run = open_run(path)
    assert_same_tree([run["train/output/self"].tensor(step) for step in range(3)], outputs)
    assert run["train/input/self"].read(1).tolist() == [[0, 1, 2, 3, 4]]
