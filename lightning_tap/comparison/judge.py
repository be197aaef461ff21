"""Saying how large each error may be, step by step in the order of execution.

No fixed threshold tells a bug from rounding, since training amplifies rounding. So an error is
expected to be as large as the largest of: the rounding of the dtypes, the errors of what the record
was computed from, and the stream's own recent errors. A record diverges if its error is more than
`MARGIN` times that. `passes` and `parameters` have the rules for each kind of record.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from lightning_tap.comparison import parameters, passes
from lightning_tap.comparison.context import MARGIN, History, StepErrors
from lightning_tap.comparison.measurement import Judgement, Key, Measurement

_HORIZON = 1 / MARGIN  # once errors are this large, any value at all is within the margin
_BLOW_UP = 10  # training is unstable if most tensors grow so many times in a step
_MAX_GAIN = 100  # so that a gross error shows, however much the activations grow
_PASSES = ("forward", "backward", "param_grad")


class Judge:
    """Judges the steps of two runs, which must come in the order of execution.

    Args:
        rounding: The error to expect from the lowest precision that either run computed in.
        noise_sets_floor: Whether a harmless rerun may show that 16-bit rounding is less than that.
    """

    def __init__(self, rounding: float, noise_sets_floor: bool = False) -> None:
        self._history = History(rounding)
        self._noise_sets_floor = noise_sets_floor
        self._sizes: dict[Key, float] = {}
        self.is_past_horizon = False
        """Whether rounding has grown so much by the latest step that later ones can't be judged."""

    def judge(
        self, measurements: Sequence[Measurement], noise: Sequence[Measurement]
    ) -> list[Judgement]:
        """Judge one step. `noise` has the same step's measurements of a harmless rerun."""
        step = StepErrors(measurements)
        reruns = {each.key: each for each in noise}
        self._history.begin_step(step, list(reruns.values()) if self._noise_sets_floor else [])
        judgements, gain = [], self._gain_from_growth(step)
        for index, each in enumerate(measurements):
            judgement = self._judge(each, step, index)
            if each.role in _PASSES and each.rounding:
                judgement = judgement._replace(expected=gain * judgement.expected)
            if rerun := reruns.get(each.key):
                expected = max(judgement.expected, _noise_level(each, rerun))
                judgement = judgement._replace(expected=expected)
            judgements.append(judgement)
        self._history.end_step(step)
        self.is_past_horizon = self._is_past_horizon(step)
        return judgements

    def _judge(self, each: Measurement, step: StepErrors, index: int) -> Judgement:
        history = self._history
        if each.role in ("data", "rng") or each.difference.error == math.inf:
            expected = each.rounding
        elif not each.rounding:
            expected = passes.of_integers(each, step, history)
        elif each.role == "forward":
            expected = passes.of_activation(each, step, history, index)
        elif each.role in ("backward", "param_grad"):
            return passes.of_gradient(each, step, history)
        elif each.role == "optimizer":
            expected = parameters.of_optimizer_state(each, step, history)
        elif each.role == "update":
            expected = parameters.of_update(each, step, history)
        else:
            expected = parameters.of_weights(each, step, history)
        return Judgement(each, expected)

    def _gain_from_growth(self, step: StepErrors) -> float:
        """Say how much the step amplifies the errors that training has built up, or 1.

        As a training becomes unstable, its activations grow, and their errors grow with them.
        Only growth in both runs counts, since growth in one alone is a divergence. A's size times
        one minus the error is a lower bound on the size in both.
        """
        if self._history.forward <= 2 * self._history.rounding:
            return 1.0
        growths = [
            each.difference.size * max(0.0, 1 - each.difference.error) / before
            for each in step.measurements
            if each.role == "forward" and each.rounding and (before := self._sizes.get(each.key))
        ]
        return min(max(1.0, median(growths or [1.0])), _MAX_GAIN)

    def _is_past_horizon(self, step: StepErrors) -> bool:
        errors, growths = [], defaultdict(list)
        for each in step.measurements:
            if each.role in ("data", "rng", "optimizer") or not each.rounding:
                continue
            size, before = (each.change or each.difference).size, self._sizes.get(each.key)
            self._sizes[each.key] = size
            if before:
                growths[each.role].append(size / before)
            if each.role == "forward" or "forward" not in step.roles:
                cancellation = step.cancellation(each) if each.is_reduced else 1.0
                errors.append(each.difference.error / cancellation)
        usual = median(errors) if errors else 0.0
        blows_up = any(median(own) > _BLOW_UP for own in growths.values())
        return usual >= _HORIZON or (blows_up and usual > 4 * self._history.rounding)


def _noise_level(each: Measurement, noise: Measurement) -> float:
    """Return the error that a record would have if it differed as much as the rerun's does."""
    if each.change and noise.change and each.change.error:
        return each.difference.error * noise.change.error / each.change.error
    return noise.difference.error
