"""What a record is judged against: the other records of its step, and the steps before."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from lightning_tap.comparison.difference import Difference
from lightning_tap.comparison.measurement import Key, Measurement, Role

MARGIN = 10
"""How many times the expected error a record may have."""

UNKNOWN_GAIN = 4
"""How much a loss, a sum or an optimizer may amplify an error, until its past shows it."""

NEGLIGIBLE = 100
"""A tensor that is so many times smaller than the others of its kind may be pure rounding."""

SWITCH_ERROR = 1e-2
"""The error of a gradient after a ReLU has switched."""

SHORT_FORMAT = 1e-4
"""The rounding of the formats with 16 bits or fewer is above this."""

_MEMORY = 0.8  # how much of a past error is still expected one record later
_HIDDEN_UNITS = 4  # how many units may switch, for each element that is recorded
_NOISY_WEIGHTS = ("bias", "running_mean")


def drift_over(updates: int) -> float:
    """Return the error that rounding may grow to in so many updates of which nothing is known."""
    return float(SWITCH_ERROR / 100 * updates**1.5)


def may_be_rounding(weights: Measurement) -> bool:
    """Say whether a parameter or buffer is of a kind whose changes can be pure rounding."""
    return any(word in weights.name.rpartition(".")[2] for word in _NOISY_WEIGHTS)


@dataclass
class Past:
    """A stream's recent errors. Each is the largest so far, and fades with every record."""

    updates: int | None = None
    """The number of updates at its latest record."""
    relative: float = 0.0
    absolute: float = 0.0
    typical: float = 0.0
    gain: float = 0.0
    """The error divided by that of the inputs."""

    def add(self, updates: int, error: float, found: Difference, inputs: float) -> None:
        """Take in a record's error."""
        self.updates = updates
        self.relative = max(error, _MEMORY * self.relative)
        self.absolute = max(error * found.size, _MEMORY * self.absolute)
        self.typical = max(found.typical, _MEMORY * self.typical)
        self.gain = max(error / inputs if inputs else 0.0, _MEMORY * self.gain)

    def expected(self, size: float, inputs: float) -> float:
        """Return the error to expect now. It is larger if the inputs' is, or the tensor smaller."""
        return max(self.relative, self.gain * inputs, self.absolute / size if size else 0.0)


class StepErrors:
    """The measurements of one step, and the errors that its judged records have passed on."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        self.measurements = measurements
        self.updates = measurements[0].updates
        self.is_training = measurements[0].stream.stage in ("train", "")
        self.roles = {each.role for each in measurements}

        self.forward = self.backward = 0.0
        """The largest error of an activation so far, and of an activation's gradient."""
        self.gradients: dict[str, float] = {}
        """The error of each parameter's gradient."""
        self.output_size = 1.0
        """The root mean square of the latest activation."""
        self.has_forward = self.has_backward = self.changes_sign = False
        self.next_activations: dict[str, int] = {}
        """By the last word of a layer's name, how far `passes` has searched for another layer."""
        self._units = 0

        sizes = defaultdict(list)
        for each in measurements:
            if each.difference.size:
                sizes[_family(each)].append(each.difference.size)
        self._usual_sizes = {family: median(own) for family, own in sizes.items()}
        self.param_grad_errors = [
            each.difference.error / self.cancellation(each) for each in self._of("param_grad")
        ]

        weights = self._of("weights")
        self._weight_sizes = {each.stream.name: each.difference.size for each in weights}
        reliable = [each for each in weights if each.rounding and not may_be_rounding(each)]
        errors = [each.difference.error for each in reliable]
        self.has_weights = bool(errors)
        self.usual_weights, self.largest_weights = median(errors or [0.0]), max(errors or [0.0])
        self.weights: dict[str, float] = {}
        """By layer, the largest error of the weights in it and its children."""
        for each in reliable:
            words = each.name.split(".")
            for layer in (".".join(words[:count]) for count in range(1, len(words))):
                self.weights[layer] = max(each.difference.error, self.weights.get(layer, 0.0))
        updates = [each.change.size for each in weights if each.change]
        updates += [each.difference.size for each in self._of("update")]
        self.usual_update = median(updates or [0.0])

    def add_activation(self, each: Measurement, error: float) -> None:
        """Pass an activation's error on to the records after it."""
        self.has_forward, self.forward = True, max(self.forward, error)
        self.changes_sign |= each.difference.changes_sign
        self._units += each.sample_size
        if not each.is_reduced:
            self.output_size = each.difference.size

    def add_gradient(self, each: Measurement) -> None:
        """Pass a gradient's error on to the records after it."""
        error = each.difference.error
        if each.role == "param_grad":
            self.gradients[each.name] = error
        else:
            cancellation = self.cancellation(each) if each.is_reduced else 1.0
            self.has_backward, self.backward = True, max(self.backward, error / cancellation)

    def cancellation(self, each: Measurement) -> float:
        """Say how many times smaller a tensor is than the others of its kind, or 1.

        Where terms cancel in a sum, its relative error grows by as much.
        """
        size = each.difference.size
        return max(1.0, self._usual_sizes[_family(each)] / size) if size else 1.0

    def weight_size(self, each: Measurement) -> float:
        """Return the root mean square of a record's parameter, or else a generous guess."""
        guess = 1.0 if each.sample_size <= 4096 else 0.1  # a norm layer's weights are near 1
        return self._weight_sizes.get(each.stream.name, guess)

    def likely_switches(self, samples: int) -> float:
        """Estimate how many ReLUs rounding may have switched in so many samples."""
        return _HIDDEN_UNITS * self._units * samples * self.forward

    def _of(self, role: Role) -> list[Measurement]:
        return [each for each in self.measurements if each.role == role]


class History:
    """What the steps so far have shown. Its size does not depend on their number."""

    def __init__(self, rounding: float) -> None:
        self.rounding = rounding
        self.differs_since: int | None = None
        """The number of updates at the first difference of any size."""
        self.is_exact = False
        """Whether the runs have stayed bit-identical through an update, so nothing is amplified."""
        self.forward = self.gradient = 0.0
        """The recent errors of activations and of gradients, which the updates pass on."""
        self.gradients: dict[str, float] = {}
        """The same for each parameter's gradient."""
        self.has_param_grads = False
        self.may_have_switched = True
        """Whether a ReLU may have switched in the latest step, as far as its records show."""
        self.has_switched = False
        self.jumps: Counter[Role] = Counter()
        """By role, how many parameters' errors in this step are far above their past."""
        self._pasts: dict[Key, Past] = defaultdict(Past)
        self._first_updates: int | None = None
        self._noise = 0.0

    def past(self, each: Measurement) -> Past:
        """Return the past of a record's stream."""
        return self._pasts[each.key]

    def is_new(self, past: Past) -> bool:
        """Say whether a stream has no record yet from after rounding began to move the weights."""
        if past.updates is None or self.differs_since is None:
            return True
        return past.updates <= self.differs_since + 1

    def floor(self, each: Measurement) -> float:
        """Return the error that the dtypes explain, or less if a harmless rerun shows less."""
        floor = max(self.rounding, each.rounding)
        if self._noise and floor > SHORT_FORMAT:
            return min(floor, max(self._noise, floor / 32))
        return floor

    def begin_step(self, step: StepErrors, noise: Sequence[Measurement]) -> None:
        """Look at a step as a whole, before its records are judged."""
        if self._first_updates is None:
            self._first_updates = step.updates
        errors = [each.difference.error for each in noise if each.role == "forward"]
        self._noise = max([_MEMORY * self._noise, *errors])
        level = max(self.rounding, self.forward, self.gradient)
        self.jumps = Counter(
            each.role
            for each in step.measurements
            if each.role in ("weights", "update", "optimizer")
            and (each.change or each.difference).error
            > MARGIN * max(level, self.past(each).relative)
        )

    def end_step(self, step: StepErrors) -> None:
        """Take in a step whose records have been judged."""
        judged = [each for each in step.measurements if each.role != "rng"]
        if self.differs_since is None and any(each.difference.error for each in judged):
            self.differs_since = step.updates
        if judged:
            self.is_exact = self.differs_since is None and step.updates != self._first_updates
        if not step.is_training:
            return
        self.forward = max(step.forward, _MEMORY * self.forward)
        self.gradient = max(step.backward, *step.param_grad_errors, _MEMORY * self.gradient)
        for name, error in step.gradients.items():
            self.gradients[name] = max(error, _MEMORY * self.gradients.get(name, 0.0))
        if step.has_forward or step.gradients:
            self.has_param_grads = bool(step.gradients)
        if step.has_forward:
            samples = max(each.difference.samples for each in judged)
            self.may_have_switched = step.changes_sign or step.likely_switches(samples) > 0.1


def _family(each: Measurement) -> tuple[str, str]:
    return each.stream.kind, each.stream.name.partition("@")[2]
