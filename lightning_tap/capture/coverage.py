"""Which streams there should be, and the warnings about those that got no record."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from torch import nn

from lightning_tap.capture import schedule
from lightning_tap.capture.layers import ROOT, Layers
from lightning_tap.capture.rules import ActiveRules, ResolvedRule, RuleSet, is_frozen
from lightning_tap.config.settings import (
    ACTIVATION_KINDS,
    PARAMETER_KINDS,
    PROBE_KINDS,
    TRAINING_KINDS,
)
from lightning_tap.config.values import PROBE
from lightning_tap.errors import warn
from lightning_tap.format.names import StreamName
from lightning_tap.write.sink import StreamSink

_NAMES_SHOWN = 12
_REASONS = {
    "param_grad": (
        "it had no gradient when an optimizer stepped, or after a backward pass outside training. "
        "Either it is unused, or no given optimizer has it, or a hook clears its gradient"
    ),
    "update": "no optimizer of it stepped in a due step",
    "sample_grad_norm": "no backward pass in a due step reached a parameter that it can cover",
    "state_dict": "the layers have no parameters or buffers",
    "optimizer": "no optimizer had state for the layers' parameters",
    "batch": "no batch was given. A step that takes dataloader_iter can give its own to save()",
    "loss": "no step returned a loss, or gave one to recorder.loss()",
    "custom": "save() was not called in a due step",
}
NO_GRADIENT = "the tensor did not require a gradient"
NO_GRAPH = "the layer ran under no_grad, and no backward pass in its step ran it again"
_IDLE = "the layer was never called, or its tensor needed no gradient, as in a frozen layer"
_NEVER_CALLED = (
    "the layer was never called in a due step. Hooks see layer(x), but not layer.forward(x) or a "
    "use of its weights alone"
)


class Coverage:
    """Tracks which rules were due and which streams were opened, and warns of missing ones."""

    def __init__(self, rule_set: RuleSet) -> None:
        self._rule_set = rule_set
        self._steps: dict[tuple[str, int], ActiveRules] = {}
        self._streams: list[tuple[StreamSink, ResolvedRule | None]] = []
        self._skip_reasons: dict[StreamName, str] = {}
        self._warned: set[StreamName] = set()
        self.remark: Callable[[str], None] = lambda _: None
        """Tells the user something that is worth knowing, but is no fault."""

    def note_step(self, stage: str, active: ActiveRules) -> None:
        """Note the rules that are due in a step."""
        self._steps[stage, id(active)] = active

    def note_stream(self, stream: StreamSink, rule: ResolvedRule | None) -> None:
        """Note that a stream gets its first record."""
        self._streams.append((stream, rule))

    def note_skip_reason(self, name: StreamName, reason: str) -> None:
        """Note why a stream got no record now, for the warning if it never gets one."""
        self._skip_reasons[name] = reason

    def warn_skipped(self, name: StreamName, reason: str) -> None:
        """Warn, once for a stream, that a record of it is left out."""
        self.warn_once(name, f"is not recorded: {reason}")

    def warn_once(self, name: StreamName, message: str) -> None:
        """Warn about a stream, unless that has been done."""
        if name not in self._warned:
            self._warned.add(name)
            warn(f"{name} {message}")

    def projected_bytes(self, first_update: int, updates: int, total_updates: int) -> int:
        """Estimate what training will record in all, from what it has recorded so far."""
        size = 0
        for stream, rule in self._streams:
            if stream.name.stage != "train" or not rule:
                continue
            if not rule.settings.window and rule.settings.first_batches is None:
                so_far = schedule.times_due(rule.settings, first_update, updates)
                in_all = schedule.times_due(
                    rule.settings, first_update, max(total_updates, updates)
                )
                size += stream.recorded_bytes * in_all // max(1, so_far)
        return size

    def warn_of_missing(self, stages: Sequence[str], resumed: bool) -> None:
        """Warn of the streams that have no record. `stages` should have had steps."""
        self._warn_of_replaced_layers()
        known = [*(stream.name for stream, _ in self._streams), *self._warned]
        recorded = {covered for name in known for covered in _covered_by(name)}
        by_reason: dict[str, dict[str, None]] = defaultdict(dict)
        idle: dict[str, None] = {}
        for name, reason, is_named in self._expected(stages, resumed):
            if name not in recorded:
                is_idle = reason in (_NEVER_CALLED, NO_GRADIENT, NO_GRAPH) and not is_named
                (idle if is_idle else by_reason[reason])[str(name)] = None
        if idle:
            more = f", nor of {len(idle) - 1} more that a pattern selected" * (len(idle) > 1)
            warn(f"No record of {next(iter(idle))}{more}: {_IDLE}")
        for reason, names in by_reason.items():
            warn(f"No record of {listed(names)}: {reason}")

    def _expected(
        self, stages: Sequence[str], resumed: bool
    ) -> Iterator[tuple[StreamName, str, bool]]:
        """Yield each selected stream, and the likeliest reason for it to have no record.

        The last item says whether a rule names its layer outright, and not by a pattern.
        """
        ran = {stage for stage, _ in self._steps}
        was_due = {(s, rule) for (s, _), active in self._steps.items() for rule in active.rules}
        for rule in self._rule_set.rules:
            if not rule.on_this_rank:
                continue
            for stage in rule.stages:
                if (stage, rule) in was_due:
                    general = None
                elif resumed:  # an earlier attempt may have had its turn
                    continue
                elif stage in ran:
                    general = f"the schedule ({schedule.describe(rule.settings)}) was never due"
                elif stage in stages and (rule.settings.stages or not ran):
                    general = f"no {stage} step ran"
                else:
                    continue
                for kind in rule.settings.record:
                    is_default = stage != "train" and "train" in ran and not rule.settings.stages
                    if is_default and kind in TRAINING_KINDS:
                        continue
                    if stage == PROBE and kind not in PROBE_KINDS:
                        continue
                    reason = general or self._likeliest_reason(rule, kind)
                    for name in self._names(rule, kind):
                        is_named = name.partition("@")[0] in rule.selection.patterns
                        stream = StreamName(stage, kind, name)
                        yield stream, self._noted_reason(stream, rule.suffix) or reason, is_named
        for skipped in self._skip_reasons:
            if skipped.kind == "custom_grad":
                yield skipped, self._noted_reason(skipped, ""), True

    def _noted_reason(self, name: StreamName, suffix: str) -> str:
        """Return why a stream got no record, if that was noted for it or for its reduction."""
        reduced = replace(name, name=name.name + suffix)
        reason = self._skip_reasons.get(reduced) or self._skip_reasons.get(name)
        return reason + self._attention_hint(name) if reason else ""

    def _likeliest_reason(self, rule: ResolvedRule, kind: str) -> str:
        if kind in PARAMETER_KINDS and (parameters := self._parameters(rule)):
            is_wanted = kind in ("param_grad", "update") or rule.settings.parameters == "trainable"
            if is_wanted and all(map(is_frozen, parameters)):
                return "all parameters of the layers are frozen"
        return _REASONS.get(kind, _NEVER_CALLED)

    def _parameters(self, rule: ResolvedRule) -> dict[object, str]:
        """Return the parameters in a rule's layers, each with its first name."""
        first_names: dict[object, str] = {}
        for name, parameter in self._rule_set.layers.parameters():
            if rule.selection.covers(name):
                first_names.setdefault(parameter, name)
        return first_names

    def _attention_hint(self, stream: StreamName) -> str:
        """Say how to get attention weights, if that is what a stream without records was for."""
        layer, _, path = stream.name.partition("@")
        module = self._rule_set.layers.by_name.get("" if layer == ROOT else layer)
        is_second = path == "1" and "Attention" in type(module).__name__
        if not (stream.kind.startswith("output") and (is_second or "attentions" in path)):
            return ""
        if isinstance(module, nn.MultiheadAttention):
            return ". It returns attention weights only if it is called with need_weights=True"
        return (
            ". SDPA and flash attention return no attention weights: load the model with "
            "attn_implementation='eager'"
            + ("" if is_second else ", and pass output_attentions=True")
        )

    def _names(self, rule: ResolvedRule, kind: str) -> Sequence[str]:
        if kind in ACTIVATION_KINDS:
            suffixes = [f"@{path}" for path in rule.paths(kind)] or [""]
            return [layer + suffix for layer in rule.hooked for suffix in suffixes]
        if kind == "batch":
            return rule.paths(kind) or ["*"]
        if kind in ("loss", "custom", "rng", "sample_grad_norm"):
            return ["loss" if kind == "loss" else "*"]
        if not rule.writes_replicas:
            return []
        if kind not in ("param_grad", "update"):
            return ["*"]
        named = self._parameters(rule)
        return [name for p, name in named.items() if not is_frozen(p)] or [*named.values()] or ["*"]

    def _warn_of_replaced_layers(self) -> None:
        rule_set, now = self._rule_set, Layers(self._rule_set.layers.root).by_name
        hooked = dict.fromkeys(name for r in rule_set.rules if r.on_this_rank for name in r.hooked)
        gone = [
            name for name in hooked if name != ROOT and now.get(name) is not rule_set.module(name)
        ]
        if gone:
            more = f" (and {len(gone) - 1} more)" if len(gone) > 1 else ""
            warn(
                f"The layer {gone[0]!r}{more} was replaced while recording, and its streams are of "
                "the old one alone: change the model before recording starts, as in configure_model"
            )


def listed(names: Collection[str]) -> str:
    """List the first names for a message, and count the others."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(list(names)[:_NAMES_SHOWN]) + more


def _covered_by(stream: StreamName) -> list[StreamName]:
    """List the expected names that a stream satisfies: its kind, its layer, and parent paths."""
    name = stream.name
    start = 0 if stream.kind == "batch" else name.find("@")
    cuts = [i for i, letter in enumerate(name) if letter in ".@" and 0 <= start <= i]
    heads = ["*", name, *(name[:cut] for cut in cuts)]
    return [StreamName(stream.stage, stream.kind, head) for head in heads]
