"""Rules applied to a model: which of them name each layer, and which are due in a step."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product

import torch
from torch import nn

from lightning_tap._compat.modules import DEEPSPEED_MARKS, FSDP1_MARKS, ZERO3_MARK
from lightning_tap.capture import schedule
from lightning_tap.capture.layers import ROOT, Layers, LayerSelection
from lightning_tap.config.settings import (
    ACTIVATION_KINDS,
    PARAMETER_KINDS,
    Rule,
    SnapshotRule,
    Window,
)
from lightning_tap.config.values import PROBE
from lightning_tap.errors import ConfigError

_FIRST, _ALL = ("first",), ("all",)
_STRUCTURED = ("state_dict", "optimizer", "batch", "sample_grad_norm")


@dataclass(frozen=True, eq=False)
class ResolvedRule:
    """A rule with the layers that it selects and the stages in which it holds."""

    number: int
    settings: Rule
    selection: LayerSelection
    hooked: tuple[str, ...]
    """The layers whose activations it records, by the name that their streams have."""
    stages: tuple[str, ...]
    on_this_rank: bool
    writes_replicas: bool
    """Whether this is the one rank that stores the values that are replicated on all ranks."""

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The layers that it records from, for a person to read."""
        return tuple(name or ROOT for name in self.hooked or self.selection.names)

    @property
    def is_for_snapshots(self) -> bool:
        """Whether `snapshot_every` has made it."""
        return isinstance(self.settings, SnapshotRule)

    @cached_property
    def suffix(self) -> str:
        """What a reduction adds to the name of each stream."""
        how = self.settings.reduce
        return f"@{how.label or how.name}" if how else ""

    def picks(self, kind: str, paths: Sequence[str]) -> Iterator[tuple[int, str]]:
        """Yield the index of each leaf that the rule wants, and the suffix of its stream's name."""
        wanted = self.tensors(kind)
        for index, path in enumerate(paths):
            path = path or "0"
            if wanted == _FIRST:
                yield index, ""
                return
            if wanted == _ALL or any(_within(path, prefix) for prefix in wanted):
                yield index, f"@{path}"

    def covers(self, key: str, value: object) -> bool:
        """Say whether the rule selects a parameter or a buffer."""
        if self.settings.parameters == "trainable" and is_frozen(value):
            return False
        return self.selection.covers(key)

    def describe(self) -> str:
        """Put in words when the rule records, and what happens to its tensors."""
        settings, words = self.settings, [schedule.describe(self.settings)]
        if settings.ranks:
            label = "rank" if len(settings.ranks) == 1 else "ranks"
            words.append(f"on {label} {', '.join(map(str, settings.ranks))}")
        if settings.parameters == "trainable":
            words.append("trainable parameters only")
        if settings.reduce:
            words.append(f"reduced by {settings.reduce.text}")
        if settings.mask and self.hooked:
            words.append(f"without the padding of {settings.mask}")
        if settings.log:
            words.append("logged")
        if settings.dtype:
            words.append(f"as {settings.dtype}")
        if window := settings.window:
            words.append(f"from {window.before} steps before a trigger to {window.after} after it")
        return ", ".join(words) + (" (for rerun)" if self.is_for_snapshots else "")

    def tensors(self, kind: str) -> tuple[str, ...]:
        """Return the rule's `tensors`, with the default filled in."""
        given = self.settings.tensors or (_ALL if kind == "batch" else _FIRST)
        keyword = (given[0].lower(),)
        return keyword if len(given) == 1 and keyword in (_FIRST, _ALL) else given

    def paths(self, kind: str) -> tuple[str, ...]:
        """Return the paths that the rule names, if any."""
        return () if self.tensors(kind) in (_FIRST, _ALL) else self.tensors(kind)


@dataclass(frozen=True)
class ActiveRules:
    """The rules that are due in a step."""

    rules: tuple[ResolvedRule, ...]
    by_kind: Mapping[str, Sequence[ResolvedRule]]
    by_layer: Mapping[str, Mapping[str, Sequence[ResolvedRule]]]

    def variants(self, kind: str) -> list[list[ResolvedRule]]:
        """Group a kind's rules by their reduction: each group has streams of its own."""
        groups: dict[str, list[ResolvedRule]] = defaultdict(list)
        for rule in self.by_kind.get(kind, ()):
            groups[rule.suffix].append(rule)
        return list(groups.values())

    def structures(self, kind: str) -> list[list[ResolvedRule]]:
        """As `variants`, but what goes straight to disk comes by itself first.

        Its structure must not refer to the records of a window, which may never be written.
        """
        groups = []
        for rules in self.variants(kind):
            direct = [rule for rule in rules if not rule.settings.window]
            groups += [direct, rules] if 0 < len(direct) < len(rules) else [rules]
        return groups


NO_RULES = ActiveRules((), {}, {})


class RuleSet:
    """Checks the rules against a model, before anything is opened."""

    def __init__(
        self,
        model: nn.Module,
        settings: Sequence[Rule],
        default_stages: tuple[str, ...],
        rank: int,
        world_size: int,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"the model is a {type(model).__name__}: give a torch.nn.Module")
        self.layers, self.world_size = Layers(model), world_size
        rules = [
            self._resolve(number, one, default_stages, rank, world_size)
            for number, each in enumerate(settings, 1)
            for one in _by_reduction(each)
        ]
        self.rules = [piece for rule in rules for piece in self._with_labels(rule, rules)]
        """One of the user's may be several here, which have its number."""
        for one, other in combinations(self.rules, 2):
            self._check_agreement(one, other)
        self.kinds = {kind for rule in self.rules for kind in rule.settings.record}
        self._active: dict[tuple[ResolvedRule, ...], ActiveRules] = {}

    def active(
        self, stage: str, count: int | None, batch_idx: int, is_first: bool = False
    ) -> ActiveRules:
        """Return what a step records. Without a count, every rule is due.

        The first step of an attempt gets a snapshot, since it need not follow from the one before.
        """
        rules = tuple(
            rule
            for rule in self.rules
            if rule.on_this_rank
            and stage in rule.stages
            and (
                count is None
                or schedule.is_due(rule.settings, count, batch_idx)
                or (is_first and rule.is_for_snapshots)
            )
        )
        if rules not in self._active:
            self._active[rules] = index_rules(rules)
        return self._active[rules]

    def is_probed(self, count: int) -> bool:
        """Say whether any rank records the probe before an update. Then all ranks must run it."""
        return any(PROBE in r.stages and schedule.is_due(r.settings, count, 0) for r in self.rules)

    def holds_in(self, stages: Collection[str]) -> bool:
        """Say whether any of the stages has something to record. Without rules, `save` may."""
        return not self.rules or any(set(r.stages) & set(with_probe(stages)) for r in self.rules)

    def windows(self) -> list[Window]:
        """List the flight recorder's windows on this rank."""
        given = (rule.settings.window for rule in self.rules if rule.on_this_rank)
        return list(dict.fromkeys(filter(None, given)))

    def module(self, name: str) -> nn.Module:
        """Return a layer by the name that its streams have."""
        return self.layers.by_name["" if name == ROOT else name]

    def stream_count(self, stages: Sequence[str], begun: Collection[str]) -> int:
        """Estimate how many streams this rank will write, apart from those in tables.

        A rule that names no stage counts for those that have begun: the others may never come.
        """
        parameters = self.layers.parameters()
        buffers = [(self.layers.plain_key(k), v) for k, v in self.layers.root.named_buffers()]
        count = 0
        for rule in self.rules:
            in_stage = 0
            for kind in rule.settings.record:
                if kind in ACTIVATION_KINDS:
                    paths = 3 if rule.tensors(kind) == _ALL else len(rule.tensors(kind))
                    in_stage += len(rule.hooked) * paths
                elif kind in PARAMETER_KINDS:
                    named = [*parameters, *buffers] if kind == "state_dict" else parameters
                    covered = (rule.covers(key, value) for key, value in named)
                    in_stage += 1 + sum(covered) * (2 if kind == "optimizer" else 1)
                elif kind == "sample_grad_norm":
                    in_stage += 1 + len(rule.selection.names)
                else:
                    in_stage += 4
            own = set(rule.stages).intersection(stages if rule.settings.stages else begun)
            is_in_tables = rule.settings.reduce and rule.settings.reduce.is_summary
            if rule.on_this_rank and not is_in_tables:
                count += in_stage * len(own)
        return count

    def refuse_hidden_kinds(self, model: nn.Module, strategy: object = None) -> None:
        """Refuse the kinds whose correct value can't be read under FSDP1 or DeepSpeed.

        Those are detected by the classes of the strategy and the model, or by marked parameters.
        """
        classes = {cls.__name__ for cls in (*type(strategy).__mro__, *type(model).__mro__)}
        parameters = list(model.parameters())
        marks = {mark for parameter in parameters for mark in vars(parameter)}
        is_fsdp1 = "FSDPStrategy" in classes or marks & FSDP1_MARKS
        reasons: dict[str, str] = {}
        if classes & {"DeepSpeedStrategy", "DeepSpeedEngine"} or marks & DEEPSPEED_MARKS:
            flattened = "its optimizer keeps them flattened"
            reasons |= dict.fromkeys(("param_grad", "update", "optimizer"), flattened)
            reasons["sample_grad_norm"] = "it runs the backward pass in a way of its own"
            if any(parameter.dtype is torch.float16 for parameter in parameters):
                reasons |= dict.fromkeys(("input_grad", "output_grad"), "it hides its loss scale")
        if is_fsdp1 or ZERO3_MARK in marks:
            reasons |= dict.fromkeys(
                (*PARAMETER_KINDS, "sample_grad_norm"), "it flattens parameters into shards"
            )
        for kind in (kind for rule in self.rules for kind in rule.settings.record):
            if kind in reasons:
                raise ConfigError(
                    f"{kind!r} can't be recorded under {'FSDP1' if is_fsdp1 else 'DeepSpeed'}, "
                    f"since {reasons[kind]}: take it out of record, or train with FSDP2"
                )

    def _resolve(
        self,
        number: int,
        settings: Rule,
        default_stages: tuple[str, ...],
        rank: int,
        world_size: int,
    ) -> ResolvedRule:
        selection = LayerSelection.of(self.layers, settings.layers, settings.exclude)
        hooked: list[str] = []
        if set(settings.record) & set(ACTIVATION_KINDS):
            hooked = selection.callable_layers(self.layers)
        if ROOT in hooked:
            raise ConfigError(
                f"a layer is named {ROOT!r}, as the whole model is: rename it, or select its parts"
            )
        ranks = [r for r in settings.ranks or range(world_size) if r < world_size]
        if not ranks:
            raise ConfigError(
                f"ranks={list(settings.ranks or ())} names none of this job's {world_size}: "
                f"write ranks from 0 to {world_size - 1}"
            )
        names = tuple(name or ROOT for name in hooked)
        stages = settings.stages or default_stages
        return ResolvedRule(
            number, settings, selection, names, stages, rank in ranks, rank == min(ranks)
        )

    def _with_labels(self, rule: ResolvedRule, rules: list[ResolvedRule]) -> list[ResolvedRule]:
        """Split a rule so that `@mean` becomes `@mean_1` just where it meets another `mean`."""
        how = rule.settings.reduce
        alike = [other for other in rules if other.suffix == rule.suffix]
        rivals = [other for other in alike if other.settings.reduce != how]
        if not (how and rivals):
            return [rule]
        label = how.full_name
        if how.function:  # such as two lambdas, which only their order tells apart
            functions = [each.settings.reduce and each.settings.reduce.function for each in alike]
            label += f"_f{list(dict.fromkeys(map(id, functions))).index(id(how.function)) + 1}"
        pieces: dict[tuple[str, bool, tuple[str, ...]], list[str]] = defaultdict(list)
        for kind, stage in product(dict.fromkeys(rule.settings.record), rule.stages):
            met = [
                other
                for other in rivals
                if stage in other.stages
                and kind in other.settings.record
                and self._shared_name(rule, other, kind)
            ]
            if kind not in ACTIVATION_KINDS:
                pieces[kind, bool(met), ()].append(stage)
                continue
            shared = {name for other in met for name in other.hooked}
            for collides in (True, False):
                if hooked := tuple(n for n in rule.hooked if (n in shared) == collides):
                    pieces[kind, collides, hooked].append(stage)
        labelled = replace(how, label=label)
        if len(outcomes := {collides for _, collides, _ in pieces}) == 1:
            return [_changed(rule, reduce=labelled if True in outcomes else how)]
        return [
            replace(
                _changed(rule, record=(kind,), reduce=labelled if collides else how),
                hooked=hooked,
                stages=tuple(stages),
            )
            for (kind, collides, hooked), stages in pieces.items()
        ]

    def _check_agreement(self, one: ResolvedRule, other: ResolvedRule) -> None:
        ours, theirs = one.settings.window, other.settings.window
        both = f"rules {one.number} and {other.number}"
        advice = "give them the same value, or exclude the layer from one"
        if other.is_for_snapshots:
            both = f"rule {one.number} and snapshot_every"
            advice = "a rerun needs it unchanged, so take that kind out of the rule"
        if ours and theirs and (ours.spike, ours.max_dumps) != (theirs.spike, theirs.max_dumps):
            raise ConfigError(f"{both} share the triggers: give them the same spike and max_dumps")
        stages = [stage for stage in one.stages if stage in other.stages]
        if not stages or one.suffix != other.suffix:
            return
        for kind in [kind for kind in one.settings.record if kind in other.settings.record]:
            keys = ["reduce", "dtype", "window"] if ours and theirs else ["reduce", "dtype"]
            if kind not in (*PARAMETER_KINDS, "loss", "rng"):
                keys += ["row_axes", "batch_axis"]
            if kind in ACTIVATION_KINDS:
                keys.append("mask")
            for key in keys:
                values = getattr(one.settings, key), getattr(other.settings, key)
                if values[0] == values[1]:
                    continue
                # A state and a batch are rebuilt from all their streams, so they share a window.
                is_whole = key == "window" and kind in _STRUCTURED
                if name := "*" if is_whole else self._shared_name(one, other, kind):
                    raise ConfigError(
                        f"{both} both record {stages[0]}/{kind}/{name}{one.suffix}, with "
                        f"{key}={values[0]!r} and {key}={values[1]!r}: {advice}"
                    )

    def _shared_name(self, one: ResolvedRule, other: ResolvedRule, kind: str) -> str | None:
        if kind in PARAMETER_KINDS:
            named = self.layers.parameters()
            return next((k for k, v in named if one.covers(k, v) and other.covers(k, v)), None)
        if kind == "sample_grad_norm":
            return next((name for name in one.layer_names if name in other.layer_names), None)
        ours, theirs = one.paths(kind), other.paths(kind)
        if (
            ours
            and theirs
            and not any(_within(a, b) or _within(b, a) for a in ours for b in theirs)
        ):
            return None
        if kind not in ACTIVATION_KINDS:
            return "*"
        if (one.tensors(kind) == _FIRST) != (other.tensors(kind) == _FIRST):
            return None
        return next((name for name in one.hooked if name in other.hooked), None)


def with_probe(stages: Collection[str]) -> tuple[str, ...]:
    """Add the probe's stage to those of a loop that trains."""
    return (*stages, PROBE) if "train" in stages else tuple(stages)


def _by_reduction(settings: Rule) -> list[Rule]:
    several = settings.reduce.several if settings.reduce else ()
    return [settings.model_copy(update={"reduce": how}) for how in several] or [settings]


def _changed(rule: ResolvedRule, **keys: object) -> ResolvedRule:
    return replace(rule, settings=rule.settings.model_copy(update=keys))


def index_rules(rules: Sequence[ResolvedRule]) -> ActiveRules:
    """Index rules by kind, and by layer and kind.

    If several rules name a stream, the first one records it. So those with a window come last,
    and those that log come before the others.
    """
    by_kind: dict[str, list[ResolvedRule]] = defaultdict(list)
    by_layer: dict[str, dict[str, list[ResolvedRule]]] = defaultdict(dict)
    for rule in sorted(rules, key=lambda rule: (bool(rule.settings.window), not rule.settings.log)):
        for kind in dict.fromkeys(rule.settings.record):
            by_kind[kind].append(rule)
            if kind in ACTIVATION_KINDS:
                for name in rule.hooked:
                    by_layer[name].setdefault(kind, []).append(rule)
    return ActiveRules(tuple(rules), dict(by_kind), dict(by_layer))


def is_frozen(value: object) -> bool:
    """Say whether a value is a parameter that is not trained. A buffer doesn't count."""
    return isinstance(value, nn.Parameter) and not value.requires_grad


def _within(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(prefix + ".")
