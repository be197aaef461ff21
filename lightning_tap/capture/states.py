"""Recording weights, their gradients and optimizer state."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap.capture.fsdp import shards_in_place
from lightning_tap.capture.hooks import Hook
from lightning_tap.capture.layers import Layers
from lightning_tap.capture.outlet import Outlet
from lightning_tap.capture.plan import Target
from lightning_tap.capture.scaling import beside, left_in_gradients
from lightning_tap.capture.updates import Unclipped, parameters_of
from lightning_tap.errors import warn
from lightning_tap.format.tagged import Reference
from lightning_tap.tensors import shards


@dataclass(frozen=True)
class Optimization:
    """What trains the model."""

    optimizers: Sequence[Optimizer] = ()
    schedulers: Sequence[Any] = ()
    scaler: GradScaler | None = None


class States:
    """Records the kinds that belong to parameters. Each also gets a structure, to rebuild it."""

    def __init__(self, layers: Layers, outlet: Outlet) -> None:
        self._layers = layers
        self._outlet = outlet
        self._repeats: dict[str, int] = {}
        self._torn: set[Target] = set()
        self._lazy = ExitStack()

    def begin_step(self) -> None:
        """Forget the last step."""
        self._repeats = {}

    def end_step(self) -> None:
        """Remove the hooks of lazy layers, and record the structure that waited for them."""
        self._lazy.close()

    def record_state_dict(self, targets: Sequence[Target]) -> None:
        """Record parameters and buffers. A lazy layer's follow once it has made them."""
        structure: dict[str, Reference] = {}
        stored: dict[object, Reference] = {}

        def record(key: str, target: Target, value: Any) -> None:
            identity = _identity(value) or key
            if identity not in stored and self._emit("state_dict", key, target, value):
                stored[identity] = Reference(self._outlet.reference("state_dict", key))
            if identity in stored:
                structure[key] = stored[identity]

        def record_lazy(module: nn.Module, *_: object) -> None:
            for key, target in waiting.pop(module, ()):
                record(key, target, getattr(module, key.rpartition(".")[2]))

        waiting: dict[nn.Module, list[tuple[str, Target]]] = {}
        with shards_in_place(self._layers.root):
            state_dict = self._layers.root.state_dict(keep_vars=True)
        for raw_key, value in state_dict.items():
            key = self._layers.plain_key(raw_key)
            if not (target := _covering(targets, key)):
                continue
            if nn.parameter.is_lazy(value):
                owner = self._layers.by_name[key.rpartition(".")[0]]
                waiting.setdefault(owner, []).append((key, target))
            else:
                record(key, target, value)
        if not waiting:  # at once: under ddp_spawn, a step that raises is never ended
            return self._emit_structure("state_dict", targets, structure)
        self._lazy.callback(self._emit_structure, "state_dict", targets, structure)
        for module in waiting:
            self._lazy.enter_context(module.register_forward_pre_hook(Hook(record_lazy)))

    def selected(self, targets: Sequence[Target]) -> dict[Tensor, tuple[str, Target]]:
        """Return the parameters that the targets select, each under its first name."""
        found: dict[Tensor, tuple[str, Target]] = {}
        for name, parameter in self._parameters() if targets else ():
            if parameter not in found and (target := _covering(targets, name)):
                found[parameter] = name, target
        return found

    def record_gradients(
        self,
        targets: Sequence[Target],
        optimizer: Optimizer,
        scaler: GradScaler | None,
        unclipped: Mapping[Tensor, Unclipped],
    ) -> None:
        """Record the gradients that an optimizer is about to use."""
        own = set(parameters_of(optimizer))
        scale_now = left_in_gradients(scaler, optimizer)
        for parameter, (name, target) in self.selected(targets).items():
            if parameter not in own or parameter.grad is None:
                continue
            gradient, scale = unclipped.get(parameter) or (parameter.grad, scale_now)
            scale = beside(scale, gradient) if scaler and scale is not None else None
            key = name + target.ending
            repeat = self._repeats[key] = self._repeats.get(key, -1) + 1
            self._emit("param_grad", name, target, gradient, repeat, scale)

    def record_optimization(self, targets: Sequence[Target], given: Optimization) -> None:
        """Record optimizer state and, for the whole model, all else that an update depends on."""
        whole = next((target for target in targets if "" in target.selection.included), None)
        selected = self.selected(targets)
        known = {parameter for _, parameter in self._parameters()}
        taken: set[str] = set()
        refused: set[str] = set()

        def record(name: str, target: Target, value: Any) -> Reference | None:
            taken.add(name)
            if self._emit("optimizer", name, target, value):
                return Reference(self._outlet.reference("optimizer", name))
            refused.add(name)
            return None

        optimizers = []
        for number, optimizer in enumerate(given.optimizers):
            try:
                state_dict = optimizer.state_dict()
            except Exception as error:  # a sharded optimizer wants a collective first
                reason = f"{type(optimizer).__name__}.state_dict() raised: {error}"
                return self._outlet.refuse("optimizer", "*", reason)
            parameters = parameters_of(optimizer)
            state: dict[Any, Any] = {}
            for place, entries in state_dict["state"].items():
                parameter = parameters[place] if place in range(len(parameters)) else None
                if parameter is not None and parameter in selected:
                    name, target = selected[parameter]
                elif whole and parameter not in known:  # such as a loss's own weights
                    name, target = f"@{number}.{place}", whole
                else:
                    continue
                if not isinstance(entries, Mapping):
                    state[place] = record(name, target, entries)
                    continue
                shared = any(f"{name}@{key}" in taken for key in entries)
                prefix = f"{name}@{number}." if shared else f"{name}@"
                state[place] = {k: record(f"{prefix}{k}", target, v) for k, v in entries.items()}
            rest = {
                key: record(f"@{key}" + f".{number}" * (number > 0), whole, value)
                for key, value in state_dict.items()
                if whole and key != "state"
            }
            complete = bool(whole) and not refused and len(state) == len(state_dict["state"])
            optimizers.append({"state_dict": {"state": state, **rest}, "complete": complete})

        structure: dict[str, Any] = {"optimizers": optimizers}
        if whole and given.schedulers:
            states = [scheduler.state_dict() for scheduler in given.schedulers]
            structure["schedulers"] = record("@schedulers", whole, states)
        if whole and given.scaler and given.scaler.is_enabled():
            structure["scaler"] = record("@scaler", whole, _scaler_state(given.scaler))
        self._emit_structure("optimizer", targets, structure)

    def _parameters(self) -> list[tuple[str, nn.Parameter]]:
        with shards_in_place(self._layers.root):
            return self._layers.parameters()

    def _emit(
        self,
        kind: str,
        name: str,
        target: Target,
        value: Any,
        repeat: int = 0,
        scale: Tensor | None = None,
    ) -> bool:
        if not self._is_ours(kind, name, target, value):
            return True
        if kind == "param_grad":
            return self._outlet.emit(kind, name + target.ending, target, value, 0, repeat, scale)
        if target.ending and not isinstance(value, Tensor):  # such as the parameter groups
            return True
        return self._outlet.emit_once(kind, name + target.ending, target, value)

    def _is_ours(self, kind: str, name: str, target: Target, value: Any) -> bool:
        """Say whether this rank stores a value: each replica and each shard is stored once."""
        if not shards.is_sharded(value):
            return target.writes_replicas
        ranks = target.rule.ranks
        if ranks and target not in self._torn and not shards.is_whole(value, ranks):
            self._torn.add(target)
            warn(
                f"{self._outlet.reference(kind, name)} is sharded, and ranks={list(ranks)} leaves "
                "out some of its shards, so it can be read only with rank=: take ranks out of "
                f"rule {target.number}"
            )
        return shards.is_first_copy(value, ranks)

    def _emit_structure(self, kind: str, targets: Sequence[Target], structure: object) -> None:
        if any(target.writes_replicas for target in targets):
            self._outlet.emit_structure(kind, targets, structure)


def _covering(targets: Sequence[Target], key: str) -> Target | None:
    covering = [target for target in targets if target.selection.covers(key)]
    return max(covering, key=lambda target: target.writes_replicas, default=None)


def _identity(value: object) -> int | None:
    """Tell tied tensors. Others, and small numbers above all, may share an id by chance."""
    return id(value) if isinstance(value, Tensor) else None


def _scaler_state(scaler: GradScaler) -> dict[str, Any]:
    """As `scaler.state_dict()`, which would wait for the GPU to get the two that change."""
    scale, tracker = scaler._scale, scaler._growth_tracker
    return {
        "scale": scaler._init_scale if scale is None else scale,
        "growth_factor": scaler.get_growth_factor(),
        "backoff_factor": scaler.get_backoff_factor(),
        "growth_interval": scaler.get_growth_interval(),
        "_growth_tracker": scaler._init_growth_tracker if tracker is None else tracker,
    }
