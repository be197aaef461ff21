"""The triggers that the flight recorder notices by itself."""

import math

from lightning_tap.read.spikes import SpikeDetector
from lightning_tap.write.flight.buffers import BufferedStep
from lightning_tap.write.sink import Download

SPIKE = "loss spike"


class Alarm:
    """Reports a condition when it begins, and not again until it has ended."""

    def __init__(self, spike: float | str) -> None:
        self._spikes = SpikeDetector(spike) if isinstance(spike, float) else None
        self._loss_is_bad = self._gradient_is_bad = self._sees_updates = False

    def reason(self, step: BufferedStep) -> str | None:
        """Look at the next step, and say why it is a trigger, if it is one."""
        was_bad, is_spike = self._loss_is_bad or self._gradient_is_bad, False
        self._check_gradients(step)
        if losses := [_number(loss) for loss in step.losses]:
            self._loss_is_bad = not all(map(math.isfinite, losses))
            if self._spikes and step.stage == "train" and not self._loss_is_bad:
                is_spike = self._spikes.update(losses[0])  # LBFGS's later ones are trials
        if not was_bad and (self._loss_is_bad or self._gradient_is_bad):
            return "non-finite loss" if self._loss_is_bad else "non-finite gradient"
        return SPIKE if is_spike else None

    def _check_gradients(self, step: BufferedStep) -> None:
        if step.loss_is_scaled:  # overflows are normal under a scaler, which skips the update
            return
        if step.gradients:
            self._sees_updates = True
            self._gradient_is_bad = not all(math.isfinite(_number(g)) for g in step.gradients)
            return
        buffered = [
            record.content
            for buffer in step.buffers.values()
            for record in buffer.records
            if record.stream.name.kind.endswith("_grad")
            and not (record.stream.spec.reduce or record.stream.spec.cast == "float16")
        ]
        if not all(
            each.dtype.all_finite(piece.bytes) for each in buffered for piece in each.slices
        ):
            self._gradient_is_bad = True
        elif buffered and not self._sees_updates:  # else a bad one may still be accumulated
            self._gradient_is_bad = False


def _number(download: Download) -> float:
    numbers = download.result()
    assert numbers is not None  # a step is examined only once it has arrived
    return float(numbers[0])
