"""Rules and run settings, and the wording of what is wrong with them."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lightning_tap.config import values
from lightning_tap.config.reductions import Reduce
from lightning_tap.errors import ConfigError, did_you_mean

ACTIVATION_KINDS = ("input", "output", "input_grad", "output_grad")
PARAMETER_KINDS = ("param_grad", "update", "state_dict", "optimizer")
TRAINING_KINDS = ("param_grad", "sample_grad_norm", "update")
PROBE_KINDS = ("input", "output", "state_dict", "optimizer", "rng", "loss", "custom")

KeyPath = tuple[str | int, ...]
"""The path to a setting, such as ("rules", 0, "every")."""


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    _example: ClassVar[str] = "{layers: head, record: output}"

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> object:
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise ValueError(f"write keys with values, such as {cls._example}")
        plain = {values.plain_word(str(key)): value for key, value in given.items()}
        if len(plain) < len(given):
            raise ValueError("a key is given twice, in two spellings; keep one")
        return {k: v for k, v in plain.items() if v is not None or k not in cls.model_fields}


class Window(_Settings):
    """A flight recorder: how many steps around a trigger are written, and what is a spike."""

    _example = "{before: 8, after: 2}"

    before: values.Count = Field(8, description="How many steps before the trigger to write.")
    after: values.Count = Field(2, description="How many steps after the trigger to write.")
    spike: values.FactorOrOff = Field(
        10.0, description="How many deviations above the loss's trend make a spike, or off."
    )
    max_dumps: values.Positive = Field(10, description="The most triggers that are written.")


class Rule(_Settings):
    """What to record, and when. docs/settings.md explains each key."""

    layers: values.Patterns = ()
    exclude: values.Patterns = ()
    record: values.Kinds = ("output",)
    tensors: values.Names | None = None
    parameters: values.Parameters = "all"
    stages: values.Stages | None = None
    every: values.Positive = 1
    start: values.Count = 0
    stop: values.Count | None = None
    at: values.CountsOrLog | None = None
    first_batches: values.Positive | None = None
    ranks: values.Counts | None = None
    row_axes: values.Count = 1
    batch_axis: values.Whole = 0
    mask: values.Name | None = None
    dtype: values.Cast | None = None
    reduce: Reduce | None = None
    log: bool = False
    window: Window | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        of_layers = ACTIVATION_KINDS + PARAMETER_KINDS + TRAINING_KINDS
        layered = [kind for kind in self.record if kind in of_layers]
        if layered and not self.layers:
            raise ValueError(
                f"recording {layered[0]!r} needs layers: add, say, layers: 'blocks.*', "
                "or layers: self for the whole model"
            )
        if self.at is not None and (self.every, self.start, self.stop) != (1, 0, None):
            raise ValueError("at replaces every, start and stop: give one or the other")
        if self.stop is not None and self.stop <= self.start:
            raise ValueError(f"stop={self.stop} leaves no step: write a stop above {self.start}")
        # param_grad exists wherever backward runs.
        needs_training = set(self.record) <= {"sample_grad_norm", "update"}
        if self.stages and "train" not in self.stages and needs_training:
            raise ValueError(f"{self.record[0]} exists only in training: add 'train' to stages")
        others = [kind for kind in self.record if kind not in PROBE_KINDS]
        if others and self.stages == (values.PROBE,):
            raise ValueError(
                f"a probe has no {others[0]}, since it is only a forward pass: record one of "
                f"{', '.join(PROBE_KINDS)}"
            )
        if self.log and not self.reduce:
            raise ValueError("log takes numbers, not whole tensors: add, say, reduce: moments")
        if self.reduce and "rng" in self.record:
            raise ValueError("a reduced random state restores nothing: give rng a rule of its own")
        return self


class SnapshotRule(Rule):
    """One of the two rules that `snapshot_every` stands for."""


class RunSettings(_Settings):
    """Where and how a run is written."""

    path: values.Location | None = None
    # Left out of every dump and repr, since it may hold credentials.
    storage_options: dict[str, Any] = Field(default={}, exclude=True, repr=False)
    name: values.Name = "tap"
    mode: values.Mode = "create"
    compression: values.Compression = "auto"
    host_memory: values.Size = 1 << 30
    device_memory: values.Size = 256 << 20
    workers: values.Positive | None = None
    commit_seconds: values.Seconds = 30
    stall_seconds: values.Seconds = 120
    on_error: values.OnError = "raise"
    quiet: bool = False


class SaverSettings(RunSettings):
    """The settings of a `DataSaver`."""

    row_axes: values.Count = 1


class TapSettings(RunSettings):
    """The settings of a `Recorder` or an `ActivationTap`."""

    rules: tuple[Rule, ...] = ()
    sample_id: values.Name | None = None
    snapshot_every: values.Positive | None = None
    probe: values.Function | None = None


S = TypeVar("S", bound=RunSettings)


def _no_location(key: KeyPath) -> str:
    return ""


def validate(
    model: type[S], given: Mapping[str, Any], at: Callable[[KeyPath], str] = _no_location
) -> S:
    """Make settings of `given`, or raise a `ConfigError`. `at` says where a key was written."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise ConfigError(_explain(error, model, at)) from None


def tap_settings(
    given: Mapping[str, Any], at: Callable[[KeyPath], str] = _no_location
) -> TapSettings:
    """As `validate`, with rule keys at the top taken as one more rule."""
    top = {key: value for key, value in given.items() if value is not None or not _is_key(key)}
    shorthand = {key: top.pop(key) for key in list(top) if _is_rule_key(key)}
    rules = top.pop("rules", [])
    rules = list(rules) if isinstance(rules, list | tuple) else [rules]
    parameters = {k: v for k, v in shorthand.items() if values.plain_word(k) == "parameters"}
    if len(shorthand) == len(parameters) and "snapshot_every" in map(values.plain_word, top):
        shorthand = {}  # it is there for the snapshots alone
    if rules and shorthand and not {"layers", "record"} & shorthand.keys():
        key = next(iter(shorthand))
        raise ConfigError(f"{at((key,))}{key} stands beside rules: move it into one of the rules")
    # Unknown keys come first: a misspelt "layer" would otherwise read as missing layers.
    settings = validate(TapSettings, {**top, "rules": rules}, at)
    try:
        rules = [*settings.rules, *([Rule.model_validate(shorthand)] if shorthand else [])]
        if settings.snapshot_every:
            rules += _snapshot_rules(settings.snapshot_every, parameters, rules)
    except ValidationError as error:
        raise ConfigError(_explain(error, Rule, at)) from None
    is_probed = any(values.PROBE in (rule.stages or ()) for rule in rules)
    if is_probed and not settings.probe:
        raise ConfigError(
            "a rule names the stage probe, but the tap has no probe: add "
            "probe=lambda model: model(fixed_batch)"
        )
    if settings.probe and not is_probed:
        raise ConfigError(f"{at(('probe',))}no rule records the probe: add stages: probe to one")
    return settings.model_copy(update={"rules": tuple(rules)})


def _snapshot_rules(every: int, parameters: Mapping[str, Any], others: list[Rule]) -> list[Rule]:
    states = {"layers": "self", "record": ("state_dict", "optimizer", "rng"), "every": every}
    # A rerun reads batches in their own shape, so the user's rule may choose their rows.
    row_axes = next((r.row_axes for r in others if "batch" in r.record and not r.reduce), 1)
    steps = {"record": ("batch", "loss"), "row_axes": row_axes}
    return [
        SnapshotRule.model_validate({**keys, "stages": "train"})
        for keys in ({**states, **parameters}, steps)
    ]


def _is_rule_key(key: str) -> bool:
    return values.plain_word(key) in Rule.model_fields


def _is_key(key: str) -> bool:
    return _is_rule_key(key) or values.plain_word(key) in TapSettings.model_fields


def _explain(error: ValidationError, model: type[BaseModel], at: Callable[[KeyPath], str]) -> str:
    # The first problem alone: pydantic goes on to report the list that a bad item left empty.
    problem = error.errors()[0]
    key = problem["loc"]
    in_rule = key[:1] == ("rules",)
    where = at(key) + (f"rule {int(key[1]) + 1}: " if in_rule else "")
    own = key[2:] if in_rule else key
    if len(own) > 1 and own[0] == "window":
        where, own, model, in_rule = f"{where}window: ", own[1:], Window, False
    if problem["type"] == "extra_forbidden":
        known = list((Rule if in_rule else model).model_fields)
        if model is TapSettings and not in_rule:
            known += Rule.model_fields
        if in_rule and own[0] in RunSettings.model_fields:
            return f"{where}{own[0]} holds for the whole run: move it out of the rule"
        return (
            f"{where}unknown key {own[0]!r}: {did_you_mean(str(own[0]), known)}"
            f"The keys are: {', '.join(known)}"
        )
    hint = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "too_short":
        hint = "give at least one value, or leave the key out"
    if not own:
        return where + hint
    shown = "" if own[0] == "storage_options" else f"={problem['input']!r}"
    return f"{where}{own[0]}{shown}: {hint}"
