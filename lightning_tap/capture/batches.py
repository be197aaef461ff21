"""Recording a step's batch, and the random state that the step starts from."""

from collections import Counter
from typing import Any

import torch

from lightning_tap.capture.coverage import Coverage
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.rules import ActiveRules
from lightning_tap.tensors import nesting, values


def record_batch(router: StreamRouter, coverage: Coverage, active: ActiveRules, batch: Any) -> None:
    """Record the leaves that the rules pick, and the structure that rebuilds the batch."""
    if "batch" not in active.by_kind:
        return
    nest = nesting.Nest(batch)
    leaves = [] if batch is None else nest.leaves
    paths = [path for path, _ in leaves]
    counts = Counter(paths)
    recorded: dict[str, bool] = {}
    for rules in active.structures("batch"):
        picked = {i: rule for rule in reversed(rules) for i, _ in rule.picks("batch", paths)}
        references: list[object] = [None] * len(paths)
        for index, rule in sorted(picked.items()):
            path, value = leaves[index]
            name = (path or "0") + rule.suffix
            if counts[path] > 1:
                reason = "two of the batch's keys give this name"
                coverage.warn_skipped(router.name("batch", path), reason)
            elif isinstance(value, nesting.Omitted):
                coverage.warn_skipped(router.name("batch", path), value.reason)
            elif value is not None:
                if name not in recorded:
                    recorded[name] = router.route("batch", name, rule).record(value)
                if recorded[name]:
                    references[index] = values.refer_to(value, router.reference("batch", name))
        for path in (path for rule in rules for path in rule.paths("batch")):
            reason = f"the batch holds {[p or '0' for p in paths]}"
            coverage.note_skip_reason(router.name("batch", path), reason)
        if picked:
            router.record_structure("batch", rules, nest.rebuild(references))


def record_generators(router: StreamRouter, active: ActiveRules, layers: Layers) -> None:
    """Record the generators of the CPU and the model's devices. Their states are on the host."""
    for rule, *_ in active.variants("rng"):
        router.route("rng", "cpu", rule).record(torch.get_rng_state())
        for device in dict.fromkeys([parameter.device for _, parameter in layers.parameters()]):
            if device.type not in ("cpu", "meta"):
                state = torch.get_device_module(device).get_rng_state(device)
                router.route("rng", str(device), rule).record(state)
