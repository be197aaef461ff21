"""Checking a rerun against its source: the model before it starts, and each step's numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning_tap.errors import ConfigError

LOSS, GRADIENT_NORM = "loss", "gradient norm"

# Where rounding is allowed, a loss may differ by this many roundings for each step since the
# snapshot, because each update passes the error on. A gradient's norm is more sensitive.
_ROUNDINGS = {LOSS: 16, GRADIENT_NORM: 64}
_LEAST_ROUNDING = 2.0**-16
"""Sums in another order can lose much more than one rounding of float32."""
_MOST = {LOSS: 0.1, GRADIENT_NORM: 0.5}

CAUSES = (
    "Likely causes: the model's code or frozen weights are not those that were recorded; a "
    "callback or other code that affects training is missing; the step draws from a random "
    "generator of its own, or keeps state outside of state_dict; or a kernel is not deterministic. "
    "If the difference is harmless, allow it with tolerance="
)


def check_classes(recorded: Mapping[str, str], given: Mapping[str, str]) -> None:
    """Refuse a model whose layers are not the recorded ones. No tolerance would catch them all."""
    for name in {**recorded, **given}:
        ours, theirs = given.get(name), recorded.get(name)
        if ours != theirs:
            here = f"is a {ours}" if ours else "is missing"
            there = f"was a {theirs}" if theirs else "was not there"
            raise ConfigError(
                f"the layer {name!r} {here}, but {there} in the recorded model: give the model "
                "that was recorded"
            )


def why_not_exact(recorded: Mapping[str, Any] | None, here: Mapping[str, Any]) -> str | None:
    """Say why a rerun may round differently, or return None if it must match bit for bit."""
    if recorded is None:
        return "the run does not say what it was trained on"
    for key, value in here.items():
        if recorded.get(key) != value:
            return f"{key} was {recorded.get(key)}, and is {value} here"
    if not here["deterministic"]:
        return "the kernels are not deterministic: see torch.use_deterministic_algorithms"
    if here["ranks"] > 2:  # DDP lays its buckets out anew after the first step
        return "a sum over more than two ranks may be taken in another order"
    return None


class Difference(NamedTuple):
    """A number of the rerun that is not the stored one."""

    size: float
    """Relative to the stored number, or to its usual size if that is larger."""
    what: str
    text: str


class Comparer:
    """Compares the numbers of each step. A loss may pass through zero, so it keeps their scale."""

    def __init__(self) -> None:
        self._usual = {LOSS: 0.0, GRADIENT_NORM: 0.0}

    def differences(
        self, what: str, ours: Sequence[float], stored: Sequence[float]
    ) -> list[Difference]:
        """Compare a step's losses or gradient norms, in order. NaN equals NaN."""
        if len(ours) != len(stored):
            counted = "losses" if what == LOSS else "optimizer updates"
            text = f"its number of {counted} is {len(ours)}, but was {len(stored)}"
            return [Difference(math.inf, what, text)]
        found = []
        for one, other in zip(ours, stored, strict=True):
            if math.isfinite(other):
                self._usual[what] += (abs(other) - self._usual[what]) / 10
            if one != other and not (math.isnan(one) and math.isnan(other)):
                text = f"its {what} is {one!r}, but was {other!r}"
                found.append(Difference(self._size(what, one, other), what, text))
        return found

    def _size(self, what: str, one: float, other: float) -> float:
        if not (math.isfinite(one) and math.isfinite(other)):
            return math.inf if math.isfinite(one) or math.isfinite(other) else 0.0
        return abs(one - other) / max(abs(one), abs(other), self._usual[what])


def allowed_by_rounding(what: str, rounding: float, steps_since_snapshot: int) -> float:
    """Return the largest relative difference that rounding explains."""
    each_step = _ROUNDINGS[what] * max(rounding, _LEAST_ROUNDING)
    return min(_MOST[what], each_step * (1 + steps_since_snapshot))
