"""The errors to expect in weights, their updates and the optimizer's state.

Adam divides each element of a gradient by its own size. So where an element is within rounding of
zero, its update can differ by the whole learning rate, while the other elements agree closely. An
update is therefore held to two limits: a loose one for its norm, and a tight one for the median of
its elements. Another learning rate or weight decay moves the median.
"""

import math

from lightning_tap.comparison.context import (
    NEGLIGIBLE,
    SHORT_FORMAT,
    SWITCH_ERROR,
    UNKNOWN_GAIN,
    History,
    StepErrors,
    drift_over,
    may_be_rounding,
)
from lightning_tap.comparison.difference import Difference
from lightning_tap.comparison.measurement import Measurement

_PURE_ROUNDING = 0.3  # a stream with such errors, and no divergence, holds nothing but rounding
_FEW_ELEMENTS = 8


def of_optimizer_state(each: Measurement, step: StepErrors, history: History) -> float:
    """Return the error to expect of a momentum or the like. Settings and counters must agree."""
    found, past = each.difference, history.past(each)
    if not step.updates or found.detail or each.stream.name.endswith("@step"):
        return each.rounding
    inputs = _from_gradients(each, step, history, gap=step.updates - (past.updates or 0))
    gain = UNKNOWN_GAIN * step.cancellation(each)
    if past.relative and gain < NEGLIGIBLE:
        gain = 1.0
    expected = max(inputs * gain, past.expected(found.size, inputs))
    past.add(each.updates, found.error, found, inputs)
    return expected


def of_weights(each: Measurement, step: StepErrors, history: History) -> float:
    """Return the error to expect of weights, judging by their change since their last record."""
    found, change = each.difference, each.change
    if change is None:
        history.past(each).add(each.updates, 0.0, Difference(), 0.0)
        if not step.updates:
            return each.rounding
        drift = max(history.floor(each), drift_over(step.updates)) * step.cancellation(each)
        return max(drift, _PURE_ROUNDING) if may_be_rounding(each) else drift
    expected, as_found = of_update(each, step, history), max(found.error, each.rounding)
    # Storing the new weights rounds them, however small the change is.
    is_rounding = 0 < change.error * change.size <= each.rounding * found.size
    if is_rounding or not change.error:
        return as_found
    return min(found.error * expected / change.error, as_found)


def of_update(each: Measurement, step: StepErrors, history: History) -> float:
    """Return the error to expect of an update, or of the change between two records of weights."""
    found, past = each.change or each.difference, history.past(each)
    gap = 1 if past.updates is None else step.updates - past.updates
    inputs = _from_gradients(each, step, history, gap)
    is_new = not past.relative or history.is_new(past)
    # The sign flips in a share `inputs` of the elements.
    loose = max(math.sqrt(inputs), past.expected(found.size, 0.0))
    tight = max(inputs * (UNKNOWN_GAIN if is_new else 1), past.typical)
    if found.size:  # an update is the difference of two weights, each of which was rounded
        stored = each.rounding / 8 * step.weight_size(each) / found.size
        loose, tight = max(loose, stored), max(tight, stored)
    if (past.updates if each.change else step.updates) == 0:
        loose = max(loose, 0.5 / math.sqrt(each.sample_size))  # a few flips in the first update
    smallness = step.usual_update / found.size if found.size else 0.0
    if each.sample_size < _FEW_ELEMENTS:  # the momentum of one element can pass through zero
        loose = tight = max(loose, tight * smallness)
    is_unproven = is_new or smallness > NEGLIGIBLE or past.relative > _PURE_ROUNDING
    if is_unproven and may_be_rounding(each) and found.factor is None:
        # The update may be pure rounding, but is then no larger than the others.
        loose, tight = max(loose, 1.0, smallness / 3), math.inf
    if each.role == "update" and each.rounding > SHORT_FORMAT:
        loose = tight = max(loose, 1.0)  # 16-bit weights lose small updates altogether
    past.add(each.updates, found.error, found, 0.0)
    return min(loose, tight * found.error / found.typical) if found.typical else loose


def _from_gradients(each: Measurement, step: StepErrors, history: History, gap: int) -> float:
    """Return the error of the gradients behind `gap` updates: as recorded, or else estimated."""
    own = [known[each.name] for known in (step.gradients, history.gradients) if each.name in known]
    passes = step.forward, step.backward, history.forward, history.gradient
    error = max(history.floor(each), *own, *passes)
    if (each.change or each.difference).factor is not None:  # rounding does not rescale an update
        return error * max(1, gap)
    error = max(error, step.usual_weights)
    if history.is_exact and "update" not in step.roles:
        return error
    if "running_" in each.name:  # it follows the activations, and so the weights before it
        error = max(error, UNKNOWN_GAIN * step.largest_weights)
    if gap > 1:
        error = max(error * gap, drift_over(gap))
    # With no record of the gradient, a ReLU's switch shows only in that several parameters jump.
    if not own and history.jumps[each.role] > 1:
        error = max(error, SWITCH_ERROR / 3, math.sqrt(error) / 2)
    return error
