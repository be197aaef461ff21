"""The triggers that the flight recorder notices by itself."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_tap.read.spikes import SpikeDetector
from lightning_tap.write.segments import Signature, Step

SPIKE = "loss spike"

Records = Sequence[tuple[Signature, NDArray[np.uint8]]]


class Alarm:
    """Reports a condition when it begins, and not again until it has ended."""

    def __init__(self, spike: float | str) -> None:
        self._spikes = SpikeDetector(spike) if isinstance(spike, float) else None
        self._loss_is_bad = self._gradient_is_bad = self._sees_updates = False

    def reason(self, step: Step, records: Records) -> str | None:
        """Look at the next step and its records in the window, and say why it is a trigger."""
        was_bad, is_spike = self._loss_is_bad or self._gradient_is_bad, False
        self._check_gradients(step, records)
        if losses := [float(loss.numbers[0]) for loss in step.losses]:
            self._loss_is_bad = not all(map(math.isfinite, losses))
            if self._spikes and step.stage == "train" and not self._loss_is_bad:
                is_spike = self._spikes.update(losses[0])  # LBFGS's later ones are trials
        if not was_bad and (self._loss_is_bad or self._gradient_is_bad):
            return "non-finite loss" if self._loss_is_bad else "non-finite gradient"
        return SPIKE if is_spike else None

    def _check_gradients(self, step: Step, records: Records) -> None:
        if step.loss_is_scaled:  # overflows are normal under a scaler, which skips the update
            return
        if step.gradients:
            self._sees_updates = True
            self._gradient_is_bad = not all(math.isfinite(g.numbers[0]) for g in step.gradients)
            return
        gradients = [
            (signature.dtype, content)
            for signature, content in records
            if signature.stream.name.kind.endswith("_grad")
            and not (signature.stream.spec.reduce or signature.stream.spec.cast == "float16")
        ]
        if not all(dtype.all_finite(piece) for dtype, raw in gradients for piece in _split(raw)):
            self._gradient_is_bad = True
        elif gradients and not self._sees_updates:  # else a bad one may still be accumulated
            self._gradient_is_bad = False


def _split(raw: NDArray[np.uint8], size: int = 2 << 20) -> list[NDArray[np.uint8]]:
    """Cut bytes up, since checking them takes as much memory again."""
    return [raw[start : start + size] for start in range(0, len(raw), size)]
