"""Running steps on a copy of a model, with every rule due."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_tap.capture import generators, probe
from lightning_tap.capture.dry_run.shapes import ShapeRecorder
from lightning_tap.capture.optimizers import Loop, Optimization
from lightning_tap.capture.progress import Progress
from lightning_tap.capture.rules import RuleSet
from lightning_tap.capture.session import Session
from lightning_tap.config.settings import Rule, TapSettings
from lightning_tap.config.values import LOOP_STAGES, PROBE, STAGES
from lightning_tap.errors import ConfigError, warn
from lightning_tap.format.index import Position
from lightning_tap.tensors import nesting

STEPS = 2
"""The number of training steps to run. An optimizer has no state before the second."""

EVERY_LAYER = Rule(layers=("self", "**"))
"""Stands in where there are no rules, to find the shapes of the outputs."""

_ALWAYS = dict.fromkeys(("stop", "at", "first_batches", "ranks", "window"))


class DryRunSession:
    """A session for each rule, so that rules which name the same stream all get to show it."""

    def __init__(self, model: nn.Module, settings: TapSettings) -> None:
        rules, self._probe = settings.rules, settings.probe
        world_size = 1 + max((rank for rule in rules for rank in rule.ranks or ()), default=0)
        self.rule_set = RuleSet(model, rules, ("train",), 0, world_size)
        self.sessions: list[Session] = []
        self.sinks: list[ShapeRecorder] = []
        self.given, self._steps = Optimization(), 0
        loop = Loop(LOOP_STAGES, lambda: self.given)
        for rule in self.rule_set.rules or RuleSet(model, [EVERY_LAYER], ("train",), 0, 1).rules:
            always = rule.settings.model_copy(update={**_ALWAYS, "every": 1, "start": 0})
            rule_set = RuleSet(model, [always], ("train",), 0, 1)
            rule_set.rules = [replace(rule_set.rules[0], hooked=rule.hooked, stages=rule.stages)]
            self.sinks.append(ShapeRecorder())
            self.sessions.append(Session(rule_set, self.sinks[-1], Progress(), loop, TapSettings()))

    def attach(self) -> None:
        """Hook the model."""
        for session in self.sessions:
            session.coverage.remark = warn  # A plan shows the warnings as its notes.
            session.attach()

    def begin_step(self, stage: str, batch: Any) -> None:
        """Begin a step. The probe runs before the second, when lazy layers have been made."""
        self._steps += stage == "train"
        if self._probe and (stage, self._steps) == ("train", STEPS):
            self.begin_step(PROBE, None)
            self.end_step(probe.run(self._probe, self.rule_set.layers.root, nullcontext()))
        for session in self.sessions:
            session.begin_step(stage, Position(), 0)
            session.before_forward(batch)

    def save(self, name: str, value: Any, grad: bool) -> None:
        """Take a value of the user's. With no rule for `custom`, the last rule shows it."""
        sessions = [
            self.sessions[i]
            for i, r in enumerate(self.rule_set.rules)
            if "custom" in r.settings.record
        ]
        for session in sessions or self.sessions[-1:]:
            if session.in_step:
                session.save(name, value, grad)

    def end_step(self, loss: Any) -> None:
        """End the step."""
        for session in self.sessions:
            if loss is not None:
                session.record_loss(loss)
            session.end_step()

    def close(self, failed: bool) -> None:
        """Undo the hooks. Unless the steps have failed, warn of what got no record."""
        for session in self.sessions:
            session.close(failed)
            if not failed:
                session.coverage.warn_of_missing(STAGES, resumed=False)


def stages_of(rules: Sequence[Rule]) -> list[str]:
    """List the stages that a dry run has to run."""
    named = {stage for rule in rules or [EVERY_LAYER] for stage in rule.stages or ["train"]}
    named |= {"train"} if PROBE in named else set()
    return [stage for stage in LOOP_STAGES if stage in named]


@contextmanager
def on_a_copy(model: nn.Module, batch: Any, keep: object) -> Iterator[tuple[nn.Module, Any]]:
    """Yield copies of a model and a batch, under a forked random state. `keep` is not copied."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model is a {type(model).__name__}: give a torch.nn.Module")
    try:
        with _Detaching():
            copies = copy.deepcopy((model, batch), {id(keep): keep})
    except Exception as error:
        raise ConfigError(
            f"a plan runs on a copy, and copying raised {type(error).__name__}: {error}. "
            "Plan with the model as it is before a Trainer wraps or shards it"
        ) from error
    with generators.forked(model), torch.compiler.set_stance("force_eager"):
        yield copies


class _Detaching(TorchFunctionMode):
    """Lets deepcopy take a tensor that is part of a graph, as a cached activation is."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def run_forward(
    dry_run: DryRunSession, model: nn.Module, batch: Any, stages: Sequence[str]
) -> None:
    """Do a dry run with the model's `forward`. The sum of its outputs stands in for a loss."""
    parameters = list(model.parameters())
    optimizers = [torch.optim.AdamW(parameters, lr=0)] if parameters else []
    dry_run.given = Optimization(optimizers)
    for stage in stages:
        model.train(stage == "train")
        for _ in range(STEPS if stage == "train" else 1):
            dry_run.begin_step(stage, batch)
            with torch.set_grad_enabled(stage == "train"):
                outputs = [tensor for _, tensor in nesting.tensors(_call(model, batch))]
                sums = (x.sum().real.float() for x in outputs if x.requires_grad)
                loss = sum(sums, torch.zeros(()))
            if loss.requires_grad:
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
            dry_run.end_step(loss)


def _call(model: nn.Module, batch: Any) -> Any:
    """Give `forward` as much of a batch as it takes: labels often come along."""
    parameters = inspect.signature(model.forward).parameters.values()
    if isinstance(batch, Mapping):
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        names = {p.name for p in parameters}
        named = {key: batch[key] for key in batch.keys() if takes_any or key in names}  # noqa: SIM118
        return model(**named) if named else model(batch)
    if isinstance(batch, list | tuple):
        positional = [p for p in parameters if p.default is p.empty and p.kind < p.KEYWORD_ONLY]
        return model(*batch[: max(1, len(positional))])
    return model(batch)
