"""Searching the stored losses for the steps that stand out, as a flight recorder would have."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_tap.analysis.departures import DEVIATIONS, MAD_TO_DEVIATION
from lightning_tap.analysis.measures import Source, moments_of
from lightning_tap.analysis.samples import SAMPLE_LOSS, numbers_of
from lightning_tap.read.reader import RunReader
from lightning_tap.read.spikes import LEAST_DEVIATION, SpikeDetector


class Standout(NamedTuple):
    """A step whose loss, or the loss of one of its samples, is above what was to be expected."""

    step: int
    deviations: float
    reason: str

    @property
    def is_spike(self) -> bool:
        """Whether that is more than ordinary noise."""
        return self.deviations > DEVIATIONS


def in_loss(reader: RunReader, stage: str) -> Iterator[Standout]:
    """Judge each rank's loss at each step, except at the first few and while a spike fades."""
    sources = [Source.of(reader, n) for n in reader.streams if n.startswith(f"{stage}/loss/")]
    sources = [source for source in sources if source.reduction != "fingerprint"]
    if not sources:
        return
    records = reader.scan(str(min(sources, key=lambda source: source.reduction).stream))
    records = records.select(call=0)
    moments, ranks = moments_of(records), np.unique(records.table["rank"]).tolist()
    losses = np.where(moments["finite"], moments["mean"], math.inf)
    for rank in ranks:
        own = (records.table["rank"] == rank) & (moments["count"] > 0)
        detector, was_finite = SpikeDetector(DEVIATIONS), True
        subject = f"the loss of rank {rank}" if len(ranks) > 1 else "the loss"
        for step, loss in zip(records.step_column[own].tolist(), losses[own].tolist(), strict=True):
            if math.isfinite(loss):
                begins = detector.update(loss)
                if detector.expected and (begins or not detector.is_spiking):
                    yield _standout(step, subject, loss, *detector.expected)
            elif was_finite:
                yield Standout(step, math.inf, f"{subject} is not finite")
            was_finite = math.isfinite(loss)


def in_sample_losses(reader: RunReader, stage: str) -> Iterator[Standout]:
    """Judge how far each step's worst sample is above the median of its batch.

    Unlike the loss itself, that has no trend, and a large batch does not dilute it.
    """
    if (name := f"{stage}/custom/{SAMPLE_LOSS}") not in reader:
        return
    records, batches = reader.scan(name), defaultdict[int, list[float]](list)
    for index, step in enumerate(records.step_column.tolist()):
        batches[step] += numbers_of(records, index) or []
    finite, was_finite = [], True
    for step, losses in batches.items():
        is_finite = all(map(math.isfinite, losses))
        if is_finite and len(losses) > 1:
            finite.append((step, max(losses), np.median(losses)))
        elif was_finite and not is_finite:
            yield Standout(step, math.inf, "a sample's loss is not finite")
        was_finite = is_finite
    if finite:
        _, worst, medians = np.array(finite).T
        usual = np.median(worst - medians)
        scatter = MAD_TO_DEVIATION * np.median(abs(worst - medians - usual))
        deviation = max(scatter, LEAST_DEVIATION * np.median(abs(worst)), math.ulp(0.0))
        for step, loss, median in finite:
            yield _standout(step, "the worst sample's loss", loss, median + usual, deviation)


def _standout(step: int, subject: str, loss: float, level: float, deviation: float) -> Standout:
    deviations = float(loss - level) / float(deviation)
    amount = f"{deviations:.1f}" if abs(deviations) < 1e4 else f"{deviations:.2g}"
    reason = f"{subject} is {loss:.3g}, which is {amount} deviations above the expected {level:.3g}"
    return Standout(step, deviations, reason)
