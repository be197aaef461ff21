"""Putting a recorded step's state back into a model, its optimizers, schedulers and scaler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tap._compat.containers import state_metadata, with_metadata
from lightning_tap.errors import ConfigError, NotRecordedError, warn
from lightning_tap.format.names import without_wrappers
from lightning_tap.format.tagged import placeholder_in
from lightning_tap.read import structures
from lightning_tap.read.reader import RunReader
from lightning_tap.read.stream import no_such_step, records_of
from lightning_tap.tensors import wrappers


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
    plan = _RestorePlan(reader, step)
    if model is not None:
        plan.add_model(model, structures.state_dict(reader, step))
    for number, each in enumerate(optimizers):
        plan.add_optimizer(each, structures.optimizer_state(reader, step, number))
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
        not_recorded = no_such_step(f"the random state (rng) of rank {rank}", step, steps)
        if not plan.loads:
            raise not_recorded
        warn(f"A rerun with dropout will differ, since {not_recorded}")
    plan.apply(states)


@dataclass
class _RestorePlan:
    """Collects what to load, so that nothing is changed unless all of it is there."""

    reader: RunReader
    step: int
    loads: list[tuple[Any, Any]] = field(default_factory=list)

    def add_model(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Plan to load a model, which may be compiled or wrapped where the recorded one was not."""
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        own = model.state_dict()
        names = {key: without_wrappers(key) for key in own}
        # A state of the trainable parameters leaves the frozen ones as they are.
        frozen = {
            k for k, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad
        }
        kept = {key: own[key] for key, name in names.items() if key in frozen and name not in state}
        names = {key: name for key, name in names.items() if key not in kept}
        if missing := [name for name in names.values() if name not in state]:
            raise NotRecordedError(
                f"the state_dict of step {self.step} lacks {missing[0]!r} ({len(missing)} such in "
                "all): record state_dict with layers: self, and give the model that was recorded. "
                "If only trainable parameters were recorded, freeze the others first"
            )
        if extra := sorted(state.keys() - set(names.values())):
            raise ConfigError(f"the model has no {extra[0]!r}: give the model that was recorded")
        metadata = state_metadata(state) or {}
        state = {
            **state,
            **{
                name: self._wrapped(own[key], name)
                for key, name in names.items()
                if wrappers.is_wrapper(own[key]) and hasattr(own[key], "__tensor_unflatten__")
            },
        }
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
        # Where the run has no versions, those of the model are the best guess.
        versions = {
            prefix: metadata.get(without_wrappers(prefix), entry)
            for prefix, entry in (state_metadata(own) or {}).items()
        }
        entries = kept | {key: state[name] for key, name in names.items()}
        self.loads.append((model, with_metadata(entries, versions)))

    def _wrapped(self, like: Tensor, name: str) -> Tensor:
        """Rebuild a tensor subclass, such as a quantized weight. The model supplies the class."""
        stream = f"train/state_dict/{name}"
        stream = self.reader.tied_streams("train").get(stream, stream)
        inner = {}
        for path, ours in wrappers.inner_tensors(like):
            part = f"{stream}@{path}"
            recorded = self.reader[part].tensor(self.step) if part in self.reader else None
            if recorded is None or (recorded.shape, recorded.dtype) != (ours.shape, ours.dtype):
                raise ConfigError(
                    f"{name} is a {type(like).__name__}, but the run has no {path!r} that fits "
                    "it: give a model that is quantized as the recorded one was"
                )
            inner[path] = recorded
        return wrappers.with_inner_tensors(like, inner)

    def add_optimizer(self, optimizer: Any, state: Mapping[str, Any]) -> None:
        """Plan to load an optimizer, unless part of its state could not be stored."""
        if type_name := placeholder_in(state):
            raise NotRecordedError(
                f"the optimizer's state at step {self.step} held a {type_name}, which can't be "
                "rebuilt: put that into run.optimizer_state_dict(step), and load it yourself"
            )
        self.loads.append((optimizer, state))

    def add_schedulers(self, schedulers: Sequence[Any], states: Sequence[Any]) -> None:
        """Plan to load the schedulers."""
        if len(schedulers) != len(states):
            raise ConfigError(
                f"step {self.step} has {len(states)} schedulers, not {len(schedulers)}: give them "
                "all, as a list in the order in which they were recorded"
            )
        for scheduler, state in zip(schedulers, states, strict=True):
            if lost := [key for key, value in state.items() if placeholder_in(value)]:
                warn(f"The scheduler keeps its own {lost[0]!r}, which could not be stored")
                state = {**state, **{key: scheduler.state_dict()[key] for key in lost}}
            self.loads.append((scheduler, state))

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
