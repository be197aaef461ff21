"""FSDP1 and DeepSpeed: activations are recorded, and what can't be right is refused."""

import importlib.util
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_tap import ActivationTap, ConfigError, open_run
from tests.support import models
from tests.support.checks import assert_same, run_python


def assert_holds(path, streams):
    run = open_run(path)
    assert set(run.streams) == set(streams)
    for rank in range(2):
        seen = torch.load(f"{path}{rank}.pt")
        for name in streams:
            assert run[name].steps == list(range(len(seen[name]))) != []
            for step, value in enumerate(seen[name]):
                assert_same(run[name].tensor(step, rank=rank), value, name)


@pytest.mark.slow
def test_fsdp1_under_a_trainer_and_in_a_loop_with_its_own_scaler():
    code = """
        import pytest, torch
        from lightning.pytorch.strategies import FSDPStrategy
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy
        from lightning_tap import ActivationTap, ConfigError, Recorder
        from tests.support import models, ranks

        def wrap(model, **options):
            options["auto_wrap_policy"] = ModuleWrapPolicy([torch.nn.Linear])
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

        class OnTheCpu(FSDPStrategy):
            def _setup_model(self, model):
                return wrap(model, use_orig_params=True)

        class Model(models.Model):
            def state_dict(self, *args, **kwargs):  # its own account would gather
                return {}

        def fit(path, record):
            model, tap = Model(), ActivationTap(path, layers="head", record=record)
            models.trainer(tap, strategy=OnTheCpu(), devices=2).fit(model, models.loader())
            return dict(model.seen)

        def work(rank):
            torch.save(fit("fit", ["output", "output_grad"]), f"fit{rank}.pt")
            net, scaler = wrap(models.network()), ShardedGradScaler("cpu")
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            for kind in ("state_dict", "param_grad", "optimizer"):
                refusal = f"'{kind}' can't be recorded under FSDP1, since it flattens"
                with pytest.raises(ConfigError, match=refusal):
                    fit("refused", kind)
                with pytest.raises(ConfigError, match=refusal):
                    Recorder(net, "refused", layers="head", record=kind, optimizers=optimizer)
            with Recorder(net, "loop", layers="head", record="output_grad") as recorder:
                with recorder.step():
                    output = net(torch.randn(3, 4) + rank)
                    scaler.scale(output.square().sum()).backward()
            torch.save({"train/output_grad/head": [2 * output.detach()]}, f"loop{rank}.pt")

        ranks.fork_ranks(work, 2)
    """
    run_python(code)
    assert_holds("fit", ["train/output/head", "train/output_grad/head"])
    assert_holds("loop", ["train/output_grad/head"])
    assert not Path("refused").exists()


class DeepSpeedStrategy(SingleDeviceStrategy):
    """Only the name: Lightning's runs on nothing but CUDA."""


@pytest.mark.parametrize(
    ("kind", "precision", "reason"),
    [
        ("param_grad", "32", "its optimizer keeps them flattened"),
        ("optimizer", "bf16-true", "its optimizer keeps them flattened"),
        ("output_grad", "16-true", "it hides its loss scale"),
    ],
)
def test_lightnings_deepspeed_strategy_is_told_by_its_name(path, kind, precision, reason):
    tap = ActivationTap(path, layers="head", record=["output", kind])
    trainer = models.trainer(tap, strategy=DeepSpeedStrategy(), precision=precision)
    with pytest.raises(ConfigError, match=f"'{kind}' can't .* under DeepSpeed, since {reason}"):
        trainer.fit(models.Model(), models.loader())
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_a_deepspeed_engine_at_each_stage():
    code = """
        import os
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed, pytest, torch
        from lightning_tap import ConfigError, Recorder, open_run
        from tests.support import checks, ranks, sharded

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled first
        deepspeed.get_accelerator().is_fp16_supported = lambda: True

        def engine_at(stage, **config):
            net = sharded.network()
            config |= {"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": stage}}
            optimizer = torch.optim.AdamW(net.parameters())
            return deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]

        def work(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            for stage in range(4):
                engine, outputs = engine_at(stage), []
                record = ["output", "output_grad"]
                with Recorder(engine, f"stage{stage}", layers="head", record=record) as recorder:
                    for step in range(2):
                        with recorder.step():
                            output = engine(torch.randn(3, 4) + rank)
                            outputs.append(output.detach().clone())
                            engine.backward(output.square().sum())
                            engine.step()
                seen = {"train/output/head": outputs}
                seen["train/output_grad/head"] = [2 * output for output in outputs]
                torch.save(seen, f"stage{stage}{rank}.pt")

                half = engine_at(stage, fp16={"enabled": True})
                kinds = ["param_grad", "optimizer", "output_grad"] + ["state_dict"] * (stage == 3)
                for kind in kinds:
                    for model in (half, half.module)[: 1 + bool(stage)]:
                        with pytest.raises(ConfigError, match=f"'{kind}' can't .* under DeepSpeed"):
                            Recorder(model, "refused", layers="head", record=kind)
                if stage < 3:
                    recorder = Recorder(engine, f"state{stage}", layers="self", record="state_dict")
                    with recorder, recorder.step():
                        pass
                    torch.distributed.barrier()
                    state = open_run(f"state{stage}").state_dict(0)
                    checks.assert_same_tree(state, engine.module.state_dict())
                    stored = open_run(f"state{stage}")["train/state_dict/head.bias"]
                    assert stored.index["rank"].tolist() == [0]

        ranks.fork_ranks(work, 2)
    """
    run_python(code)
    for stage in range(4):
        assert_holds(f"stage{stage}", ["train/output/head", "train/output_grad/head"])
