"""The errors to expect in the forward and the backward pass.

Two harmless effects give far more than the inputs' error, and each is known by its pattern:

- Where a true gradient is zero, as for attention's key bias, the computed one is pure rounding, and
  Adam turns it into whole updates. The layer's output then has the same shift in every sample, and
  the next layer does not inherit it.
- A ReLU whose input is within rounding of zero can switch, and so can a max pooling. The gradient
  of that sample then changes by some percent, and not by a common factor.
"""

import math

from lightning_tap.comparison.context import (
    MARGIN,
    NEGLIGIBLE,
    SWITCH_ERROR,
    UNKNOWN_GAIN,
    History,
    Past,
    StepErrors,
    drift_over,
)
from lightning_tap.comparison.measurement import Judgement, Measurement

_ACTIVATIONS = ("input", "output")
_BIAS_SHIFT = 1e-2  # in a layer's output, from a bias that rounding has moved


def of_integers(each: Measurement, step: StepErrors, history: History) -> float:
    """Counters must be equal. A choice, such as an argmax, can flip if its inputs differ."""
    inputs = max(step.forward, step.backward, history.forward, step.usual_weights)
    if each.role != "forward" or not inputs:
        return 0.0
    step.forward = max(step.forward, math.sqrt(each.difference.error))
    return inputs + 1 / max(1, each.sample_size * each.difference.samples)


def of_activation(each: Measurement, step: StepErrors, history: History, index: int) -> float:
    """Return the error to expect of an activation, a loss or a saved value, and pass its own on."""
    found, past = each.difference, history.past(each)
    inputs = max(history.floor(each), step.forward, _from_weights(each, step, history))
    if each.stream.kind == "custom":  # it may be saved at any point of the step
        inputs = max(inputs, step.backward, min(history.gradient, SWITCH_ERROR))
    is_number = found.samples * each.sample_size == 1 or each.stream.kind == "loss"
    gain = 1.0
    if each.is_reduced:
        gain = UNKNOWN_GAIN * step.cancellation(each)
    elif is_number and not past.relative:
        gain = UNKNOWN_GAIN * max(1.0, step.output_size / max(found.size, 1.0))
    expected = max(inputs * gain, past.expected(found.size, inputs))

    passed_on = found.worst
    may_shift = step.updates and each.stream.kind in _ACTIVATIONS and not history.is_exact
    if may_shift and not is_number and found.unshifted < found.worst / 3:
        is_new = history.is_new(past) and _vanishes(step, index, inputs)
        # In evaluation, BatchNorm's running mean lags behind such a bias, so the shift stays.
        if is_new or (not step.is_training and found.samples > 1):
            expected = max(expected, min(found.worst, _BIAS_SHIFT))
        if step.is_training and found.samples > 1:
            passed_on = found.unshifted
    past.add(each.updates, found.worst, found, inputs)
    if not is_number:
        step.add_activation(each, passed_on / gain)
    # The worst sample is what is judged, so that a large batch does not dilute it.
    return expected * found.error / found.worst if found.worst else expected


def _from_weights(each: Measurement, step: StepErrors, history: History) -> float:
    """Return the error that the weights bring into a layer: as recorded, or else estimated."""
    past = history.past(each)
    recorded = max(step.usual_weights, step.weights.get(each.name, 0.0))
    gap = step.updates - (past.updates or 0)
    if not gap or history.is_exact:
        return recorded
    if not step.is_training:
        return max(recorded, history.forward, 0.0 if step.has_weights else drift_over(gap))
    if step.has_weights:
        return recorded
    drift = history.gradient / 10  # an update moves the weights by some percent
    if step.updates == 1 and history.differs_since == 0:
        # Adam's first update is the gradient's sign, and some of the signs have flipped.
        drift = max(drift, math.sqrt(max(history.gradient, history.floor(each))) / 4)
    if step.has_forward:  # the layers before this one have shown how far the weights are apart
        return drift
    if gap > 1:
        return max(drift, drift_over(gap), past.relative * gap**2)
    if history.may_have_switched and not history.has_param_grads:
        return max(drift, drift_over(1))
    return drift


def _vanishes(step: StepErrors, index: int, inputs: float) -> bool:
    """Say whether the next activation is free of a record's error, or none is recorded."""
    own = step.measurements[index]
    word = own.name.rpartition(".")[2]
    # Going on from the last search keeps the time linear, however often a layer is called.
    for later in range(max(index + 1, step.next_activations.get(word, 0)), len(step.measurements)):
        each, step.next_activations[word] = step.measurements[later], later
        is_same_tensor = each.difference.error == own.difference.error
        # Where only the keys' layers are recorded, the next one has a shift of its own.
        is_twin = not word.isdigit() and each.name.endswith(f".{word}")
        if each.stream.kind in _ACTIVATIONS and not (is_same_tensor or is_twin):
            return each.difference.worst <= MARGIN * inputs
    return True


def of_gradient(each: Measurement, step: StepErrors, history: History) -> Judgement:
    """Judge the gradient of an activation or of a parameter, and pass its error on."""
    found, past = each.difference, history.past(each)
    forward = step.forward
    if not step.has_forward:
        forward = max(history.floor(each), _from_weights(each, step, history))
    inputs = max(history.floor(each), forward, step.backward)
    expected = max(inputs * _gain(each, step, past), past.expected(found.size, inputs))

    judgement = Judgement(each, expected)
    if forward and found.factor is None and found.error > MARGIN * expected:
        allowed = max(SWITCH_ERROR, math.sqrt(forward) / 2)
        if allowed > expected and _fits_a_switch(each, step, history, forward):
            judgement = Judgement(each, allowed, is_like_a_switch=True)
            history.has_switched, inputs = True, found.error
    past.add(each.updates, found.error, found, inputs)
    step.add_gradient(each)
    return judgement


def _gain(each: Measurement, step: StepErrors, past: Past) -> float:
    """Say how many times the error of its inputs a gradient may have."""
    is_a_sum = each.role == "param_grad" or each.is_reduced
    gain = step.cancellation(each) if is_a_sum else 1.0
    if past.relative:
        return gain if each.is_reduced or gain >= NEGLIGIBLE else 1.0
    if not step.has_backward:  # a softmax turns its input's absolute error into a relative one
        gain *= max(1.0, step.output_size)
    if each.difference.factor is None and (each.role == "param_grad" or not step.has_backward):
        gain *= UNKNOWN_GAIN
    return gain


def _fits_a_switch(each: Measurement, step: StepErrors, history: History, forward: float) -> bool:
    found = each.difference
    if each.role == "param_grad":
        # A switch reaches a layer's weight and bias, and those of all the layers before it.
        return sum(error > found.error / 30 for error in step.param_grad_errors) > 1
    if found.samples == 1 or found.typical < found.worst / 5:
        return True
    # Most samples differ, so each must have had a switch. That takes many units.
    if step.has_backward and found.typical > 0.6 * found.worst:  # and many more, to differ alike
        return each.sample_size * forward > 0.1
    if found.samples < 4:
        return True
    is_first = not history.past(each).relative
    return step.likely_switches(1) > 0.2 and (history.has_switched or is_first)
