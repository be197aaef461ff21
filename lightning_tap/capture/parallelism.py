"""How a model is spread over the ranks, found out without any collective.

Two things depend on it. A parameter is stored once only if something keeps it equal on all ranks.
And the ranks' activations are batches to concatenate only if no ranks work on the same samples.
"""

import gc
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lightning_tap._compat.modules import own_parameters, shards_in_place
from lightning_tap.capture.layers import ROOT, Layers
from lightning_tap.capture.rules import RuleSet
from lightning_tap.config.settings import PARAMETER_KINDS
from lightning_tap.format.names import STRUCTURE, StreamName
from lightning_tap.format.parts import Group
from lightning_tap.tensors import dtensor
from lightning_tap.write.sink import StreamSpec

_OUTSIDE_THE_MODEL = re.compile(r"@\d")
"""How the optimizer's state begins for a parameter that the model doesn't have."""


@dataclass(frozen=True)
class Parallelism:
    """What is known about the ranks. The defaults are those of a single process."""

    world_size: int = 1
    has_one_model: bool = True
    """Whether the ranks train one model together, so that its structure is the same on each."""
    own_tensors: frozenset[str] = frozenset()
    """The parameters and buffers of that model which nothing keeps equal."""
    batch_group: Group | None = None
    """The ranks that may work on the same samples as this one."""
    split_layers: dict[tuple[str, str], int] = field(default_factory=dict)
    """For the "input" or the "output" of a layer, the whole width of which a rank has a slice."""

    def is_replicated(self, name: str = "") -> bool:
        """Say whether all ranks are known to have the same value of a state's stream."""
        is_own = name.partition("@")[0] in self.own_tensors or _OUTSIDE_THE_MODEL.match(name)
        return self.world_size == 1 or (self.has_one_model and not is_own)

    def adapt(
        self, spec: StreamSpec, stream: StreamName, value: object, batch_axis: int
    ) -> StreamSpec:
        """Say in a stream's spec how this rank's records relate to those of the others."""
        kind, (name, _, _) = stream.kind, stream.name.partition("@")
        if dtensor.is_sharded(value):  # it says so itself
            return spec
        if kind in PARAMETER_KINDS or (kind == STRUCTURE and name in PARAMETER_KINDS):
            if self.is_replicated("" if kind == STRUCTURE else stream.name):
                return spec
            if spec.fields:  # statistics keep a row for each rank, as those of shards do
                return replace(spec, layout="batch")
            return replace(spec, group=Group(0, self.world_size))
        if spec.fields or not (group := self.batch_group):
            return spec
        if isinstance(value, Tensor) and value.ndim > 1 and not spec.reduce:
            # A layer may gather its slices itself, and then it returns the whole width.
            width = self.split_layers.get((kind.removesuffix("_grad"), name), 0)
            if value.shape[-1] < width and batch_axis not in (-1, value.ndim - 1):
                group = replace(group, axis=-1)
        return replace(spec, group=group)

    @classmethod
    def of(cls, rule_set: RuleSet) -> "Parallelism":
        """Look at a model between two steps, once it has all its wrappers."""
        layers, world_size = rule_set.layers, rule_set.world_size
        if world_size == 1 or not (dist.is_available() and dist.is_initialized()):
            return cls()
        root = layers.root
        with shards_in_place(root):
            tensors = {
                layers.plain_key(key): tensor
                for named in (root.named_parameters, root.named_buffers)
                for key, tensor in named(remove_duplicate=False)
            }
            ranks, split_layers = _tensor_parallelism(layers)
        synced = set(map(id, _kept_equal(world_size)))
        own = {
            name
            for name, tensor in tensors.items()
            if id(tensor) not in synced and not dtensor.spans_all_ranks(tensor)
        }
        # Megatron marks the weights that it has split. Which ranks share a batch is then unknown.
        is_cut_by_hand = any(getattr(t, "tensor_model_parallel", False) for t in tensors.values())
        if is_cut_by_hand or _has_pipeline():
            return cls(world_size, False, batch_group=Group(0, world_size))
        if len(ranks) == world_size:  # the layers that are not split are run by every rank alike
            own.clear()
        group = Group(min(ranks), len(ranks)) if ranks else None
        return cls(world_size, len(own) < len(tensors), frozenset(own), group, split_layers)


def _instances(cls: type | None) -> list[Any]:
    """Find the live objects of a class. Users pass a module, which doesn't know its wrapper."""
    classes = [cls] if cls else []
    for each in classes:  # the loop appends to it
        classes += each.__subclasses__()
    referrers = gc.get_referrers(*classes) if cls else []
    return [each for each in referrers if cls and issubclass(type(each), cls)]


def _class_if_imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _has_pipeline() -> bool:
    # A stage that torch has traced from a whole model has only this base class in common.
    stage = _class_if_imported("torch.distributed.pipelining", "PipelineStage")
    engine = _class_if_imported("deepspeed", "PipelineEngine")
    return bool(_instances(stage and stage.__base__) or _instances(engine))


def _kept_equal(world_size: int) -> Iterator[Tensor]:
    """Yield the tensors that DDP or DeepSpeed keeps equal on all ranks."""
    for ddp in _instances(nn.parallel.DistributedDataParallel):
        # It has no module if its constructor has raised.
        if hasattr(ddp, "module") and ddp.process_group.size() == world_size:
            buffers = ddp.module.named_buffers() if ddp.broadcast_buffers else ()
            named = (*ddp.module.named_parameters(), *buffers)
            yield from (tensor for name, tensor in named if name not in ddp.parameters_to_ignore)
    for engine in _instances(_class_if_imported("deepspeed", "DeepSpeedEngine")):
        if getattr(engine, "dp_world_size", None) == world_size:
            yield from (each for each in engine.parameters() if getattr(each, "allreduce", True))


def _tensor_parallelism(layers: Layers) -> tuple[list[int], dict[tuple[str, str], int]]:
    """Return the ranks over which weights are split, and the linear layers that have slices."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    modules = layers.by_name
    roots = [m for m in layers.root.modules() if fsdp and isinstance(m, fsdp.FSDPModule)]
    under_fsdp = {inner for root in roots for inner in root.modules()}
    ranks: list[int] = []
    split_layers = {}
    for name, module in modules.items():
        weight: Any = own_parameters(module).get("weight")
        if not dtensor.is_dtensor(weight):
            continue
        axes = [axis for axis, each in enumerate(weight.placements) if not each.is_replicate()]
        # FSDP2 takes the first axis of the mesh, and gathers along it before the layer runs.
        if weight.ndim != 2 or not (axes := axes[module in under_fsdp :]):
            continue
        own_ranks = dist.get_process_group_ranks(weight.device_mesh.get_group(axes[-1]))
        ranks = max(ranks, own_ranks, key=len)
        if isinstance(module, nn.Linear):
            for axis, kind in enumerate(("output", "input")):
                if dtensor.is_cut_in_order(weight, axes[-1], axis):
                    split_layers[kind, name or ROOT] = weight.shape[axis]
    return ranks if len(ranks) > 1 else [], split_layers
