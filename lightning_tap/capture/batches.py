"""Recording a step's batch, and the random state that the step starts from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_tap.capture.outlet import Outlet
from lightning_tap.capture.plan import Target
from lightning_tap.format.tagged import Reference
from lightning_tap.tensors import nesting


def record_batch(outlet: Outlet, targets: Sequence[Target], batch: Any) -> None:
    """Record the leaves that the targets pick, and the structure that rebuilds the batch."""
    leaves = [] if batch is None else list(nesting.leaves(batch))
    paths = [path for path, _ in leaves]
    picked = {place: t for t in reversed(targets) for place, _ in t.picks("batch", paths)}
    references: dict[str, Reference | None] = dict.fromkeys(paths)
    for place, target in sorted(picked.items()):
        path, value = leaves[place]
        name = (path or "0") + target.ending
        if paths.count(path) > 1:
            outlet.refuse("batch", path, "two of the batch's keys give this name")
        elif value is not None and outlet.emit_once("batch", name, target, value):
            references[path] = Reference(outlet.reference("batch", name))
    for path in (path for target in targets for path in target.paths("batch")):
        outlet.excuse("batch", path, f"the batch holds {[p or '0' for p in paths]}")
    if picked:
        outlet.emit_structure("batch", targets, nesting.replace_leaves(batch, references))


def record_generators(outlet: Outlet, target: Target, model: nn.Module) -> None:
    """Record the generators of the CPU and the model's devices. Their states are on the host."""
    outlet.emit("rng", "cpu", target, torch.get_rng_state())
    for device in dict.fromkeys(parameter.device for parameter in model.parameters()):
        if device.type not in ("cpu", "meta"):
            state = torch.get_device_module(device).get_rng_state(device)
            outlet.emit("rng", str(device), target, state)
