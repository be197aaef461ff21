"""Saying how large each error may be, step by step in the order of execution.

No fixed threshold tells a bug from rounding, since training amplifies rounding. So an error is
expected to be as large as the largest of: the rounding of the dtypes, the errors of what the record
was computed from, and the stream's own recent errors. A record diverges if its error is more than
`MARGIN` times that.

Some harmless effects break this rule, and each is recognized by its pattern:

- Where a true gradient is zero, as for attention's key bias, the computed one is pure rounding, and
  Adam turns it into whole updates. The layer's output then has the same shift in every sample, and
  later layers do not inherit it.
- A ReLU whose input is within rounding of zero can switch. The gradient of that sample then changes
  by far more than rounding, and never by a common factor.
- Adam's first update is the sign of the gradient, which rounding flips in a few elements.
- Terms can cancel, so that a result is much smaller than what it was rounded with.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from lightning_tap.analysis.compare.difference import Difference
from lightning_tap.analysis.compare.measurement import Judgement, Measurement

MARGIN = 10
"""How many times the expected error a record may have."""

HORIZON = 1 / MARGIN
"""Once the usual error of a step is this large, any value at all would be within the margin."""

_MEMORY = 0.8  # how much of a past error is still expected one record later
_UNKNOWN_GAIN = 4  # how much a loss, a sum or an optimizer may amplify, until its past shows
_SWITCH_ERROR = 1e-2  # in a gradient, after a ReLU has switched
_SWITCH_DRIFT = 1e-4  # in the activations, one update after that
_PURE_ROUNDING = 0.3  # a stream with such errors, and no divergence, holds nothing but rounding
_BIAS_SHIFT = 1e-2  # in a layer's output, from a bias that rounding has moved
_BLOW_UP = 10  # training is unstable if most tensors grow so many times in a step
_SHORT_FORMAT = 1e-4  # the rounding of formats with 16 bits or fewer is above this
_HIDDEN_UNITS = 4  # how many units may switch, for each element that is recorded
_ACTIVATIONS = ("input", "output")
_NOISY_WEIGHTS = ("bias", "running_mean")  # their changes can be pure rounding

_Key = tuple[str, int, int]


@dataclass
class _Past:
    """A stream's recent errors: each is the largest so far, and fades by `_MEMORY`."""

    updates: int
    relative: float = 0.0
    absolute: float = 0.0
    typical: float = 0.0
    gain: float = 0.0
    """The error divided by that of the inputs."""

    def add(self, updates: int, error: float, found: Difference, inputs: float) -> None:
        self.updates = updates
        self.relative = max(error, _MEMORY * self.relative)
        self.absolute = max(error * found.size, _MEMORY * self.absolute)
        self.typical = max(found.typical, _MEMORY * self.typical)
        self.gain = max(error / inputs if inputs else 0.0, _MEMORY * self.gain)

    def expected(self, size: float, inputs: float) -> float:
        """Return the error to expect now. It is larger if the inputs' is, or the tensor smaller."""
        return max(self.relative, self.gain * inputs, self.absolute / size if size else 0.0)


class _Step:
    """The measurements of one step, and the errors that have been passed so far."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        self.measurements = measurements
        self.updates = measurements[0].updates
        self.is_training = measurements[0].stream.stage in ("train", "")
        self.roles = {each.role for each in measurements}
        self.forward = 0.0
        self.backward = 0.0
        self.output_size = 1.0
        """The root mean square of the latest activation."""
        self.units = 0
        """The number of activations in a sample."""
        self.has_forward = self.has_backward = self.changes_sign = False
        self.gradients: dict[str, float] = {}
        """The error of each parameter's gradient."""
        self.weights: dict[str, float] = {}
        """By layer, the largest error of the weights in it and its children."""
        self.usual_weights = 0.0

        sizes: dict[tuple[str, str], list[float]] = {}
        for each in measurements:
            if each.difference.size:
                sizes.setdefault(_family(each), []).append(each.difference.size)
        self._usual_sizes = {family: median(own) for family, own in sizes.items()}
        errors = []
        for each in measurements:
            if each.role == "weights" and each.rounding and not _is_noisy(each):
                errors.append(error := each.difference.error)
                words = _plain_name(each).split(".")
                for layer in (".".join(words[:count]) for count in range(1, len(words))):
                    self.weights[layer] = max(error, self.weights.get(layer, 0.0))
        self.usual_weights = median(errors) if errors else 0.0
        self.has_weights = bool(errors)
        updates = [each.change.size for each in measurements if each.change]
        updates += [each.difference.size for each in measurements if each.role == "update"]
        self.usual_update = median(updates) if updates else 0.0

    def cancellation(self, measurement: Measurement) -> float:
        """Say how many times smaller a tensor is than the others of its kind, or 1."""
        size = measurement.difference.size
        return max(1.0, self._usual_sizes[_family(measurement)] / size) if size else 1.0

    def may_switch(self, samples: int) -> float:
        """Estimate how many ReLUs may have switched in so many samples."""
        return _HIDDEN_UNITS * self.units * samples * self.forward


class Judge:
    """Judges the steps of two runs, which must come in the order of execution.

    Args:
        rounding: The error to expect from the lowest precision that either run computed in.
        noise_sets_floor: Whether a harmless rerun may show that 16-bit rounding is less than that.
    """

    def __init__(self, rounding: float, noise_sets_floor: bool = False) -> None:
        self._rounding, self._noise_sets_floor = rounding, noise_sets_floor
        self._past: dict[_Key, _Past] = {}
        self._differs_since: int | None = None
        """The number of updates at the first difference of any size."""
        self._is_reproducible = False
        """Whether the runs were still bit-identical after an update."""
        self._first_updates: int | None = None
        self._forward = self._gradient = 0.0
        """The recent errors of activations and gradients, which the updates pass on."""
        self._gradients: dict[str, float] = {}
        self._has_param_grads = False
        self._may_have_switched = True
        """Whether a ReLU may have switched in the latest step, as far as its records show."""
        self._has_switched = False
        self._noise = 0.0
        """The largest recent error of an activation in the harmless rerun."""
        self._sizes: dict[_Key, float] = {}
        self.is_past_horizon = False
        """Whether rounding has grown so much by the latest step that later ones can't be judged."""

    def judge(
        self, measurements: Sequence[Measurement], noise: Sequence[Measurement]
    ) -> list[Judgement]:
        """Judge one step. `noise` has the same step's measurements of a harmless rerun."""
        step = _Step(measurements)
        if self._first_updates is None:
            self._first_updates = step.updates
        reruns = {_key(each): each for each in noise if each.difference.error < math.inf}
        errors = [each.difference.error for each in reruns.values() if each.role == "forward"]
        self._noise = max([_MEMORY * self._noise, *errors])
        judgements = []
        for place, each in enumerate(measurements):
            judgement = self._judge(each, step, place)
            if other := reruns.get(_key(each)):
                expected = max(judgement.expected, _noise_level(each, other))
                judgement = judgement._replace(expected=expected)
            judgements.append(judgement)
        self._end_step(step)
        self.is_past_horizon = self._is_past_horizon(step, judgements)
        return judgements

    def _judge(self, each: Measurement, step: _Step, place: int) -> Judgement:
        if each.role in ("data", "rng") or each.difference.error == math.inf:
            return Judgement(each, each.rounding)
        if not each.rounding:
            return Judgement(each, self._of_integers(each, step))
        if each.role == "forward":
            return Judgement(each, self._of_activation(each, step, place))
        if each.role in ("backward", "param_grad"):
            return self._of_gradient(each, step)
        if each.role == "optimizer":
            return Judgement(each, self._of_optimizer_state(each, step))
        if each.role == "update":
            return Judgement(each, self._of_update(each, each.difference, step))
        return Judgement(each, self._of_weights(each, step))

    def _of_integers(self, each: Measurement, step: _Step) -> float:
        """Counters must be equal. A choice, such as an argmax, can flip if its inputs differ."""
        inputs = max(step.forward, step.backward, self._forward, step.usual_weights)
        if each.role != "forward" or not inputs:
            return 0.0
        step.forward = max(step.forward, math.sqrt(each.difference.error))
        return inputs + 1 / max(1, each.sample_size * each.difference.samples)

    def _of_activation(self, each: Measurement, step: _Step, place: int) -> float:
        found, past = each.difference, self._past_of(each)
        inputs = max(self._floor(each), step.forward, self._drift(each, step, past))
        if each.stream.kind == "custom":  # it may be saved at any point of the step
            inputs = max(inputs, step.backward, min(self._gradient, _SWITCH_ERROR))
        is_number = found.samples * each.sample_size == 1 or each.stream.kind == "loss"
        gain = 1.0
        if each.is_reduced:
            gain = _UNKNOWN_GAIN * step.cancellation(each)
        elif is_number and not (past and past.relative):
            gain = _UNKNOWN_GAIN * max(1.0, step.output_size / max(found.size, 1.0))
        expected = max(inputs * gain, past.expected(found.size, inputs) if past else 0.0)

        passed_on = found.worst
        may_shift = step.updates and each.stream.kind in _ACTIVATIONS and not self._is_exact
        if may_shift and not is_number and found.unshifted < found.worst / 3:
            is_new = self._is_new(past) and self._vanishes(step, place, inputs)
            if is_new or (not step.is_training and found.samples > 1):
                expected = max(expected, min(found.worst, _BIAS_SHIFT))
            if step.is_training and found.samples > 1:
                passed_on = found.unshifted
        self._remember(each, found.worst, found, inputs)
        if not is_number:
            step.forward = max(step.forward, passed_on / gain)
            step.output_size = found.size if not each.is_reduced else step.output_size
            step.units += each.sample_size
            step.changes_sign |= found.changes_sign
            step.has_forward = True
        # The worst sample is what is judged, so that a large batch does not dilute it.
        return expected * found.error / found.worst if found.worst else expected

    def _drift(self, each: Measurement, step: _Step, past: _Past | None) -> float:
        """Return the error that the weights bring into a layer."""
        own = step.weights.get(_plain_name(each))
        drift = max(step.usual_weights, own or 0.0)
        gap = step.updates - (past.updates if past else 0)
        if not gap or self._is_exact:
            return drift
        if not step.is_training:  # the running statistics of BatchNorm come into play
            return max(drift, self._forward, 0.0 if step.has_weights else _drift_over(gap))
        if step.has_weights:
            return drift
        # The weights are not recorded, so their error is estimated from the gradients'.
        drift = self._gradient / 10  # an update moves the weights by some percent
        if step.updates == 1 and self._differs_since == 0:
            # Adam's first update is the gradient's sign, and some of the signs have flipped.
            drift = max(drift, math.sqrt(max(self._gradient, self._floor(each))) / 4)
        if step.has_forward:
            return drift
        if gap > 1:
            return max(drift, _drift_over(gap), past.relative * gap**2 if past else 0.0)
        if self._may_have_switched and not self._has_param_grads:
            return max(drift, _SWITCH_DRIFT)
        return drift

    def _vanishes(self, step: _Step, place: int, inputs: float) -> bool:
        """Say whether the next activation is free of a record's error, or none is recorded."""
        own = step.measurements[place]
        word = _plain_name(own).rpartition(".")[2]
        for each in step.measurements[place + 1 :]:
            is_same_tensor = each.difference.error == own.difference.error
            # Where only the keys' layers are recorded, the next one has a shift of its own.
            is_twin = not word.isdigit() and _plain_name(each).endswith(f".{word}")
            if each.stream.kind in _ACTIVATIONS and not (is_same_tensor or is_twin):
                return each.difference.worst <= MARGIN * inputs
        return True

    def _of_gradient(self, each: Measurement, step: _Step) -> Judgement:
        found, past = each.difference, self._past_of(each)
        forward = step.forward if step.has_forward else self._unseen_forward(each, step, past)
        inputs = max(self._floor(each), forward, step.backward)
        gain = 1.0
        if each.role == "param_grad" or each.is_reduced:
            gain = step.cancellation(each)
        if not (past and past.relative):
            if not step.has_backward:  # a softmax turns its input's absolute error into a relative
                gain *= max(1.0, step.output_size)
            if found.factor is None and (each.role == "param_grad" or not step.has_backward):
                gain *= _UNKNOWN_GAIN
        elif not each.is_reduced and past.relative < _PURE_ROUNDING:
            gain = 1.0
        expected = max(inputs * gain, past.expected(found.size, inputs) if past else 0.0)

        judgement = Judgement(each, expected)
        if forward and found.factor is None and self._fits_a_switch(each, step, past):
            allowed = max(_SWITCH_ERROR, math.sqrt(forward) / 2)
            if found.error > MARGIN * expected and allowed > expected:
                judgement = Judgement(each, allowed, is_like_a_switch=True)
                self._has_switched, inputs = True, found.error
        self._remember(each, found.error, found, inputs)
        if each.role == "backward":
            cancellation = step.cancellation(each) if each.is_reduced else 1.0
            step.backward = max(step.backward, found.error / cancellation)
            step.has_backward = True
        else:
            step.gradients[_plain_name(each)] = found.error
        return judgement

    def _unseen_forward(self, each: Measurement, step: _Step, past: _Past | None) -> float:
        """Estimate the error of a forward pass of which nothing is recorded."""
        return max(self._floor(each), self._drift(each, step, past))

    def _fits_a_switch(self, each: Measurement, step: _Step, past: _Past | None) -> bool:
        found = each.difference
        if each.role == "param_grad":
            # A switch reaches a layer's weight and bias, and those of all the layers before it.
            others = (other for other in step.measurements if other.role == "param_grad")
            alike = [
                other
                for other in others
                if other.difference.error / step.cancellation(other) > found.error / 30
            ]
            return len(alike) > 1
        if found.samples < 4 or found.typical < found.worst / 5:
            return True
        # In a large network, a ReLU switches in every sample.
        return step.may_switch(1) > 0.2 and (self._has_switched or not (past and past.relative))

    def _of_optimizer_state(self, each: Measurement, step: _Step) -> float:
        found, past = each.difference, self._past_of(each)
        if not step.updates or found.detail or each.stream.name.endswith("@step"):
            return each.rounding
        gap = step.updates - (past.updates if past else 0)
        inputs = self._gradient_error(each, step, gap, found)
        gain = 1.0 if past and past.relative else _UNKNOWN_GAIN * step.cancellation(each)
        expected = max(inputs * gain, past.expected(found.size, inputs) if past else 0.0)
        self._remember(each, found.error, found, inputs)
        return expected

    def _of_weights(self, each: Measurement, step: _Step) -> float:
        """Judge weights by their change since the last record, or else as a whole."""
        found, change = each.difference, each.change
        if change is None:
            self._remember(each, 0.0, Difference(), 0.0)
            if not step.updates:
                return each.rounding
            drift = max(self._floor(each), _drift_over(step.updates))
            return max(drift * step.cancellation(each), HORIZON * 2 * _is_noisy(each))
        expected = self._of_update(each, change, step)
        if not change.error:
            return max(found.error, each.rounding)
        # Storing the new weights rounds them, however small the change is.
        if change.error * change.size <= each.rounding * found.size and change.size:
            return max(found.error, each.rounding)
        return min(found.error * expected / change.error, max(found.error, each.rounding))

    def _of_update(self, each: Measurement, found: Difference, step: _Step) -> float:
        past = self._past_of(each)
        gap = step.updates - past.updates if past else 1
        inputs = self._gradient_error(each, step, gap, found)
        is_new = not (past and past.relative) or self._is_new(past)
        # Adam's update is nearly the gradient's sign, which flips in a share `inputs` of elements.
        expected = max(math.sqrt(inputs), past.expected(found.size, 0.0) if past else 0.0)
        # Most elements are far from such a flip, so the median has a much smaller error.
        typical = max(inputs * (_UNKNOWN_GAIN if is_new else 1), past.typical if past else 0.0)
        if each.change and found.size:
            typical = max(typical, each.rounding / 8 * each.difference.size / found.size)
        if (past.updates if past and each.change else step.updates) == 0:
            expected = max(expected, 0.5 / math.sqrt(each.sample_size))  # a few whole flips
        usual = step.usual_update / found.size if found.size else 0.0
        may_be_noise = is_new or usual > 100 or (past and past.relative > _PURE_ROUNDING)
        if may_be_noise and _is_noisy(each) and found.factor is None:
            # The update may be pure rounding, but is then no larger than the others.
            expected = max(expected, 1.0, usual / 3)
            typical = math.inf
        if (
            each.role == "update" and each.rounding > _SHORT_FORMAT
        ):  # 16-bit weights lose small updates
            expected = typical = max(expected, 1.0)
        self._remember(each, found.error, found, 0.0)
        return min(expected, typical * found.error / found.typical) if found.typical else expected

    def _gradient_error(self, each: Measurement, step: _Step, gap: int, found: Difference) -> float:
        """Return the error of the gradients behind an update, as recorded or as estimated."""
        name = _plain_name(each)
        own = max(step.gradients.get(name, 0.0), self._gradients.get(name, 0.0))
        forward = max(
            step.forward, self._forward, step.usual_weights if found.factor is None else 0
        )
        error = max(self._floor(each), own, forward, step.backward, self._gradient)
        if self._is_exact and "update" not in step.roles:
            return error
        if found.factor is not None:
            return error * max(1, gap)
        if "running_" in name:  # it follows the activations, and so the weights before it
            error = max(error, _UNKNOWN_GAIN * max(step.weights.values(), default=0.0))
        if gap > 1:
            error = max(error * gap, _drift_over(gap))
        # With no record of the gradient, a switch shows only in that several parameters jump.
        is_recorded = name in step.gradients or name in self._gradients
        if not is_recorded and self._several_jump(each, step, error):
            error = max(error, _SWITCH_ERROR / 3, math.sqrt(error) / 2)
        return error

    def _several_jump(self, each: Measurement, step: _Step, level: float) -> bool:
        jumps = 0
        for other in step.measurements:
            if other.role == each.role and other.stream != each.stream:
                found, past = other.change or other.difference, self._past_of(other)
                jumps += found.error > MARGIN * max(level, past.relative if past else 0.0)
        return jumps > 0

    @property
    def _is_exact(self) -> bool:
        """Whether the runs have been bit-identical through an update: nothing can be amplified."""
        return self._is_reproducible and self._differs_since is None

    def _floor(self, each: Measurement) -> float:
        floor = max(self._rounding, each.rounding)
        if self._noise_sets_floor and self._noise and floor > _SHORT_FORMAT:
            return min(floor, max(self._noise, floor / 32))
        return floor

    def _is_new(self, past: _Past | None) -> bool:
        """Say whether a stream has no record yet from after rounding began to move the weights."""
        return not past or self._differs_since is None or past.updates <= self._differs_since + 1

    def _past_of(self, each: Measurement) -> _Past | None:
        return self._past.get(_key(each))

    def _remember(self, each: Measurement, error: float, found: Difference, inputs: float) -> None:
        past = self._past.setdefault(_key(each), _Past(each.updates))
        past.add(each.updates, error, found, inputs)

    def _is_past_horizon(self, step: _Step, judgements: Sequence[Judgement]) -> bool:
        errors, growths = [], defaultdict(list)
        for each, _, _ in judgements:
            if each.role in ("data", "rng", "optimizer") or not each.rounding:
                continue
            size, before = (each.change or each.difference).size, self._sizes.get(_key(each))
            self._sizes[_key(each)] = size
            if before:
                growths[each.role].append(size / before)
            if each.role == "forward" or "forward" not in step.roles:
                errors.append(each.difference.error / step.cancellation(each) ** each.is_reduced)
        usual = median(errors) if errors else 0.0
        blows_up = any(median(own) > _BLOW_UP for own in growths.values())
        return usual >= HORIZON or (blows_up and usual > 4 * self._rounding)

    def _end_step(self, step: _Step) -> None:
        judged = [each for each in step.measurements if each.role != "rng"]
        if self._differs_since is None:
            if any(each.difference.error for each in judged):
                self._differs_since = step.updates
            elif judged and step.updates != self._first_updates:
                self._is_reproducible = True
        if not step.is_training:
            return
        gradients = [
            each.difference.error / step.cancellation(each)
            for each in judged
            if each.role == "param_grad"
        ]
        self._forward = max(step.forward, _MEMORY * self._forward)
        self._gradient = max(step.backward, *gradients, _MEMORY * self._gradient)
        for name, error in step.gradients.items():
            self._gradients[name] = max(error, _MEMORY * self._gradients.get(name, 0.0))
        if step.has_forward:
            samples = max(each.difference.samples for each in judged)
            self._may_have_switched = step.changes_sign or step.may_switch(samples) > 0.1
        self._has_param_grads = bool(gradients) or (self._has_param_grads and not step.has_forward)


def _key(measurement: Measurement) -> _Key:
    """Return what tells a record from the others of its step."""
    return str(measurement.stream), measurement.call, measurement.repeat


def _noise_level(each: Measurement, noise: Measurement) -> float:
    if each.change and noise.change and each.change.error:
        return each.difference.error * noise.change.error / each.change.error
    return noise.difference.error


def _drift_over(updates: int) -> float:
    """Return the error that rounding may grow to in so many updates that nothing shows."""
    return float(_SWITCH_DRIFT * updates**1.5)


def _plain_name(measurement: Measurement) -> str:
    return measurement.stream.name.partition("@")[0]


def _family(measurement: Measurement) -> tuple[str, str]:
    return measurement.stream.kind, measurement.stream.name.partition("@")[2]


def _is_noisy(measurement: Measurement) -> bool:
    return any(word in _plain_name(measurement).rpartition(".")[2] for word in _NOISY_WEIGHTS)
