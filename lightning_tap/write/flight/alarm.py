"""The triggers that the flight recorder notices by itself."""

import math
import statistics
from collections import deque

import numpy as np

from lightning_tap.write.flight.tapes import Held, HeldStep

SPIKE = "loss spike"

_HISTORY, _LEAST_HISTORY = 100, 8
_MAD_TO_DEVIATION = 1.4826
_LEAST_DEVIATION = 0.05  # of the median, or the least wobble of a flat loss would be a spike


class Alarm:
    """Sounds when a condition begins, and not again until it has ended."""

    def __init__(self, spike: float | str) -> None:
        self._spike = spike if isinstance(spike, float) else math.inf
        self._history: deque[float] = deque(maxlen=_HISTORY)
        self._loss_is_bad = self._gradient_is_bad = self._is_spiking = self._sees_updates = False

    def reason(self, step: HeldStep) -> str | None:
        """Look at the next step, and say why it is a trigger, if it is one."""
        was_bad, was_spiking = self._loss_is_bad or self._gradient_is_bad, self._is_spiking
        self._check_gradients(step)
        if losses := [_number(loss) for loss in step.losses]:
            self._loss_is_bad = not all(map(math.isfinite, losses))
            if step.stage == "train" and not self._loss_is_bad:
                self._is_spiking = losses[0] > self._threshold()  # LBFGS's later ones are trials
                self._history.append(losses[0])
        if not was_bad and (self._loss_is_bad or self._gradient_is_bad):
            return "non-finite loss" if self._loss_is_bad else "non-finite gradient"
        return SPIKE if self._is_spiking and not was_spiking else None

    def _threshold(self) -> float:
        if len(self._history) < _LEAST_HISTORY or self._spike == math.inf:
            return math.inf
        median = statistics.median(self._history)
        deviation = _MAD_TO_DEVIATION * statistics.median(abs(x - median) for x in self._history)
        return median + self._spike * max(deviation, _LEAST_DEVIATION * abs(median))

    def _check_gradients(self, step: HeldStep) -> None:
        if step.loss_is_scaled:  # the scaler skips such an update, and that is its way of working
            return
        if step.gradients:
            self._sees_updates = True
            self._gradient_is_bad = not all(math.isfinite(_number(g)) for g in step.gradients)
            return
        held = [
            record.content
            for tape in step.tapes.values()
            for record in tape.records
            if record.stream.name.kind.endswith("_grad")
            and not (record.stream.spec.reduce or record.stream.spec.cast == "float16")
        ]
        if not all(h.dtype.all_finite(piece) for h in held for piece in h.pieces()):
            self._gradient_is_bad = True
        elif held and not self._sees_updates:  # else a bad one may still be accumulated
            self._gradient_is_bad = False


def _number(held: Held) -> float:
    return float(next(held.pieces()).view(np.float32)[0])
