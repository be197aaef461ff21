"""The private tables of modules and optimizers, and the marks that other libraries leave there."""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from lightning_tap._compat import needed_for

FSDP1_MARKS = frozenset({"_fsdp_flattened", "_is_flat_param"})
"""Attributes that FSDP1 gives to parameters."""
ZERO3_MARK = "ds_id"
DEEPSPEED_MARKS = frozenset({"_hp_mapping", ZERO3_MARK})
"""Attributes that DeepSpeed gives to parameters."""


@needed_for("Finding a model's layers")
def children(module: nn.Module) -> Any:
    """Return the table of a module's children. `named_children` leaves out a repeated one."""
    return module._modules


@needed_for("Finding a model's parameters")
def own_parameters(module: nn.Module) -> Any:
    """Return the table of a module's own parameters, which unlike an attribute runs no code."""
    return module._parameters


@needed_for("Finding a model's parameters")
def tables(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the live tables in which modules keep their children and their parameters."""
    return [table for module in modules for table in (module._modules, module._parameters)]


@needed_for("Running a probe")
def buffer_table(module: nn.Module) -> Any:
    """Return the live table in which a module keeps its own buffers."""
    return module._buffers


def is_torchscript(module: nn.Module) -> bool:
    """Say whether a module is TorchScript, also if this torch no longer has that class."""
    script = sys.modules.get("torch.jit._script")
    return isinstance(module, getattr(script, "ScriptModule", ()))


@contextmanager
def shards_in_place(root: nn.Module) -> Iterator[None]:
    """Within the block, FSDP2's modules hold their shards, and `state_dict()` changes nothing.

    After a validation pass, or with resharding off, they hold gathered copies, perhaps in a lower
    precision. `state_dict()` would free those, and the next forward pass would gather them again:
    an extra collective, which would hang if some rank records nothing and so never joins it.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    with ExitStack() as undo:
        if fsdp and fsdp.FSDPModule.__subclasses__():  # `fully_shard` makes one for each class
            _swap_in_shards(undo, [m for m in root.modules() if isinstance(m, fsdp.FSDPModule)])
        yield


@needed_for("Recording parameters under FSDP2")
def _swap_in_shards(undo: ExitStack, modules: Collection[Any]) -> None:
    for module in modules:
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)  # older versions have only one
        if groups is None:
            groups = [state._fsdp_param_group]
        for group in groups:
            if not group or group.is_sharded:
                continue
            before = group._sharded_state
            undo.callback(setattr, group, "_sharded_state", before)
            group._sharded_state = type(before).SHARDED
            for parameter in group.fsdp_params:
                info = parameter._module_info
                undo.callback(parameter._setattr_on_modules, getattr(info.module, info.param_name))
                parameter._setattr_on_modules(parameter.sharded_param)
