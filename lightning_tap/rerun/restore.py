"""Putting a recorded step's state back into a model, its optimizers, schedulers and scaler."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_tap._compat.containers import state_metadata, with_metadata
from lightning_tap.capture.optimizers import parameters_of
from lightning_tap.errors import ConfigError, NotRecordedError, warn
from lightning_tap.format.names import without_wrappers
from lightning_tap.format.tagged import placeholder_in
from lightning_tap.read import structures
from lightning_tap.read.reader import RunReader
from lightning_tap.read.stream import Stream, no_such_step, records_of
from lightning_tap.tensors import dtensor, wrappers


def restore(load: "StateLoad", rank: int) -> None:
    """Load a state for `Run.restore`, and warn of what would keep a step from repeating exactly."""
    if not load.generators:
        streams = _random_states(load.reader, rank)
        steps = streams[0].steps if streams else []
        not_recorded = no_such_step(f"the random state (rng) of rank {rank}", load.step, steps)
        if not load.loads:
            raise not_recorded
        warn(f"A rerun with dropout will differ, since {not_recorded}")
    if load.cast:
        warn(load.cast)
    load.apply()


def state_of_step(
    reader: RunReader,
    step: int,
    model: nn.Module | None,
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
    scaler: Any,
    rank: int,
) -> "StateLoad":
    """Read a step's state for these objects, and check that it fits them. They don't change yet."""
    load, whose = StateLoad(reader, step), structures.rank_if_it_has_state(reader, rank)
    if model is not None:
        load.add_model(model, structures.state_dict(reader, step, rank=whose))
    for number, each in enumerate(optimizers):
        load.add_optimizer(each, structures.optimizer_state(reader, step, number, whose))
    if schedulers:
        load.add_schedulers(
            schedulers, structures.state_beside_optimizer(reader, "schedulers", step, whose)
        )
    if scaler is not None and scaler.is_enabled():
        load.add_scaler(scaler, structures.state_beside_optimizer(reader, "scaler", step, whose))
    for stream in _random_states(reader, rank):
        if len(records_of(stream).at(step)):
            load.generators[stream.name.rpartition("/")[2]] = stream.tensor(step)
    return load


def _random_states(reader: RunReader, rank: int) -> list[Stream]:
    return [reader[name].select(rank=rank) for name in reader if name.startswith("train/rng/")]


@dataclass
class StateLoad:
    """Collects what to load, so that nothing is changed unless all of it is there."""

    reader: RunReader
    step: int
    loads: list[tuple[Any, Any]] = field(default_factory=list)
    generators: dict[str, Tensor] = field(default_factory=dict)
    cast: str | None = None
    """Says which weight was stored in another dtype than the model has, if any was."""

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
            if isinstance(own[key], Tensor) and not is_lazy(own[key])
        }
        for name, (ours, recorded) in tensors.items():
            if ours.shape != recorded.shape:
                raise ConfigError(
                    f"{name} has the shape {tuple(ours.shape)}, but was recorded with "
                    f"{tuple(recorded.shape)}: give the model that was recorded"
                )
        if cast := [name for name, (a, b) in tensors.items() if a.dtype != b.dtype]:
            self.cast = (
                f"{cast[0]} was recorded as {state[cast[0]].dtype}, unlike the model's, "
                "so a rerun will differ: leave dtype out of the rule for state_dict"
            )
        # Where the run has no versions, those of the model are the best guess.
        versions = {
            prefix: metadata.get(without_wrappers(prefix), entry)
            for prefix, entry in (state_metadata(own) or {}).items()
        }
        entries = kept | {key: _placed_as(own[key], state[name]) for key, name in names.items()}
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
        parameters = parameters_of(optimizer)
        ours = [len(group["params"]) for group in optimizer.param_groups]
        recorded = [len(group["params"]) for group in state.get("param_groups", ())]
        if recorded and ours != recorded:
            raise ConfigError(
                f"the optimizer's groups have {ours} parameters, but had {recorded} at step "
                f"{self.step}: give the optimizer that was recorded"
            )
        if any(map(dtensor.is_dtensor, parameters)):
            by_parameter = {
                slot: {key: _placed_as(parameters[slot], value) for key, value in values.items()}
                for slot, values in state["state"].items()
            }
            state = {**state, "state": by_parameter}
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

    def leave_lazy_layers(self) -> None:
        """Let lazy layers make their own weights, and so draw the random numbers that they drew."""
        for target, state in self.loads:
            if isinstance(target, nn.Module):
                state.update({k: v for k, v in target.state_dict().items() if is_lazy(v)})

    def backup(self) -> "StateLoad":
        """Return the load that would undo this one, and any training that follows it."""
        loads = []
        for target, state in self.loads:
            own = target.state_dict()
            if isinstance(target, nn.Module):
                copies = {key: _copy_unless_kept(value, state[key]) for key, value in own.items()}
                own = with_metadata(copies, state_metadata(own) or {})
            elif not hasattr(target, "param_groups"):  # loading gives an optimizer new tensors
                own = {key: copy.copy(value) for key, value in own.items()}
            loads.append((target, own))
        return StateLoad(self.reader, self.step, loads)

    def apply(self) -> None:
        """Load everything, and last set torch's generators, which loading might draw from."""
        for target, state in self.loads:
            target.load_state_dict(state)
            if hasattr(target, "zero_grad"):  # a state is recorded where accumulation starts
                target.zero_grad()
        for name, state in self.generators.items():
            device = torch.device(name)
            if device.type == "cpu":
                torch.set_rng_state(state)
            elif (device.index or 0) < (module := torch.get_device_module(device)).device_count():
                module.set_rng_state(state, device)
            else:
                warn(f"There is no {name} here, so dropout on another device will differ")


def _placed_as(like: Any, value: Any) -> Any:
    """Cut this rank's shard out of a whole tensor, if `like` is a DTensor of its shape."""
    if not (dtensor.is_dtensor(like) and isinstance(value, Tensor) and value.shape == like.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


def _copy_unless_kept(own: Any, loaded: Any) -> Any:
    """Copy an entry of a state_dict, to the host if possible. Frozen weights need no copy."""
    if not isinstance(own, Tensor):
        return copy.deepcopy(own)
    if is_lazy(own):  # it has no values to lose
        return loaded
    if type(own) is not Tensor:
        return own.clone()
    is_kept = isinstance(loaded, Tensor) and own.data_ptr() == loaded.data_ptr()
    return own if is_kept else own.to("cpu", copy=True)
