"""Putting a recorded step's state back into a model and all that trains it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tap.errors import ConfigError, NotRecordedError, warn
from lightning_tap.format.names import without_wrappers
from lightning_tap.read import structures
from lightning_tap.read.reader import RunReader
from lightning_tap.read.stream import no_such_step, records_of


def restore(
    reader: RunReader,
    step: int,
    model: nn.Module | None,
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
    scaler: Any,
    rank: int,
) -> None:
    """See `Run.restore`."""
    plan = _RestorePlan(step)
    if model is not None:
        plan.add_model(model, structures.state_dict(reader, step))
    for number, each in enumerate(optimizers):
        plan.loads.append((each, structures.optimizer_state(reader, step, number)))
    if schedulers:
        plan.add_schedulers(
            schedulers, structures.state_beside_optimizer(reader, "schedulers", step)
        )
    if scaler is not None and scaler.is_enabled():
        plan.add_scaler(scaler, structures.state_beside_optimizer(reader, "scaler", step))
    streams = [reader[name].select(rank=rank) for name in reader if name.startswith("train/rng/")]
    states = {
        s.name.rpartition("/")[2]: s.tensor(step) for s in streams if len(records_of(s).at(step))
    }
    if not states:
        steps = streams[0].steps if streams else []
        lack = no_such_step(f"the random state (rng) of rank {rank}", step, steps)
        if not plan.loads:
            raise lack
        warn(f"A rerun with dropout will differ, since {lack}")
    plan.apply(states)


@dataclass
class _RestorePlan:
    """Collects what to load, so that nothing is changed unless all of it is there."""

    step: int
    loads: list[tuple[Any, Any]] = field(default_factory=list)

    def add_model(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Plan to load a model, which may be compiled or wrapped where the recorded one was not."""
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        own = model.state_dict()
        names = {key: without_wrappers(key) for key in own}
        if missing := [name for name in names.values() if name not in state]:
            raise NotRecordedError(
                f"the state_dict of step {self.step} lacks {missing[0]!r} ({len(missing)} such in "
                "all): record state_dict with layers: self, and give the model that was recorded"
            )
        if extra := sorted(state.keys() - set(names.values())):
            raise ConfigError(f"the model has no {extra[0]!r}: give the model that was recorded")
        tensors = {
            name: (own[key], state[name])
            for key, name in names.items()
            if isinstance(own[key], Tensor) and not nn.parameter.is_lazy(own[key])
        }
        for name, (ours, recorded) in tensors.items():
            if ours.shape != recorded.shape:
                raise ConfigError(
                    f"{name} has the shape {tuple(ours.shape)}, but was recorded with "
                    f"{tuple(recorded.shape)}: give the model that was recorded"
                )
        if cast := [name for name, (a, b) in tensors.items() if a.dtype != b.dtype]:
            warn(
                f"{cast[0]} was recorded as {state[cast[0]].dtype}, unlike the model's, "
                "so a rerun will differ: leave dtype out of the rule for state_dict"
            )
        self.loads.append((model, {key: state[name] for key, name in names.items()}))

    def add_schedulers(self, schedulers: Sequence[Any], states: Sequence[Any]) -> None:
        """Plan to load the schedulers."""
        if len(schedulers) != len(states):
            raise ConfigError(
                f"step {self.step} has {len(states)} schedulers, not {len(schedulers)}: give them "
                "all, as a list in the order in which they were recorded"
            )
        self.loads += zip(schedulers, states, strict=True)

    def add_scaler(self, scaler: Any, state: Mapping[str, Any]) -> None:
        """Plan to load a loss scaler, which takes numbers where the recording has tensors."""
        plain = {k: v.item() if isinstance(v, Tensor) else v for k, v in state.items()}
        self.loads.append((scaler, plain))

    def apply(self, generators: Mapping[str, Tensor]) -> None:
        """Load everything, and last set torch's generators, which loading might draw from."""
        for target, state in self.loads:
            target.load_state_dict(state)
            if hasattr(target, "zero_grad"):  # a state is recorded where accumulation starts
                target.zero_grad()
        for name, state in generators.items():
            device = torch.device(name)
            if device.type == "cpu":
                torch.set_rng_state(state)
            elif (device.index or 0) < (module := torch.get_device_module(device)).device_count():
                module.set_rng_state(state, device)
            else:
                warn(f"There is no {name} here, so dropout on another device will differ")
