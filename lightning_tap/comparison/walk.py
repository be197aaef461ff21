"""A comparison from start to end: measure all pairs, and then judge them in order."""

import math
import sys
from collections.abc import Collection, Mapping, Sequence

from lightning_tap.comparison.context import MARGIN
from lightning_tap.comparison.database import ErrorTable
from lightning_tap.comparison.judge import Judge
from lightning_tap.comparison.measurement import Judgement, Measurement
from lightning_tap.comparison.pairing import RunPair, Scope, Unpaired
from lightning_tap.comparison.result import Comparison, Divergence, Verdict
from lightning_tap.comparison.wording import explain
from lightning_tap.config.values import STAGES
from lightning_tap.errors import ConfigError, TapError
from lightning_tap.format.names import STRUCTURE
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.read.reader import RunReader


def compare_runs(
    a: RunReader,
    b: RunReader,
    noise: RunReader | None,
    rename: Mapping[str, str] | None,
    streams: str | Collection[str] | None,
    ignore: str | Collection[str] | None,
    steps: range | None,
    progress: bool,
) -> Comparison:
    """See `lightning_tap.compare`."""
    if not isinstance(steps, range | None):
        raise ConfigError(f"steps={steps!r:.40}: give a range, as in range(20, 30)")
    others = [*b.streams, *(f"{stage}/{STRUCTURE}/sample_id" for stage in STAGES)]
    ignored = set(a.match(ignore, also=others) if ignore else ())
    is_narrowed = bool(streams or ignore or steps is not None)
    steps = range(sys.maxsize) if steps is None else steps
    scope = Scope(set(a.match(streams, also=others)), ignored, steps)
    pair = RunPair(a, b, rename, scope)
    noise_pair = RunPair(a, noise, None, scope) if noise is not None else None
    pairs = [pair, noise_pair] if noise_pair else [pair]
    table = ErrorTable()
    with progress_bar("Comparing", sum(each.total_bytes for each in pairs), progress) as advance:
        for each in pairs:
            found, is_noise = each.measure(advance), each is noise_pair
            if is_noise:
                found = (one for one in found if one.difference.error < math.inf)
            if not table.add_measurements(found, is_noise):
                raise _nothing_paired(each, is_narrowed)
    if pair.are_attempts and not pair.crosses_attempts:
        raise TapError(
            f"The two attempts of {a.path} did not both run any step, so nothing can be compared. "
            "Resume from an earlier checkpoint, or compare with an unbroken run"
        )

    ours, theirs = (precision.rounding for precision in pair.precisions)
    # A rerun says nothing about the rounding of a precision that it does not use.
    covers_b = bool(noise_pair and theirs <= max(ours, noise_pair.precisions[1].rounding))
    judge, findings = Judge(max(ours, theirs), covers_b), _Findings()
    for measurements, noise_measurements in table.steps():
        judgements = judge.judge(measurements, noise_measurements)
        table.add_judgements(judgements)
        findings.add_step(judgements, judge.is_past_horizon)
    horizon, gaps = findings.horizon, [] if findings.first else pair.gaps()
    return Comparison(
        paths=(_label(a, pair), _label(b, pair)),
        verdict="incomplete" if gaps else findings.verdict,
        first=findings.first,
        incomparable_from=horizon.step if horizon else None,
        records=findings.records,
        unpaired=pair.unpaired,
        notes=[*_advice(gaps), *findings.notes(), *_notes(pair, findings, noise is not None)],
        _table=table,
        _horizons={horizon.stream.stage: horizon.step} if horizon else {},
    )


class _Findings:
    """Follows the judged steps, and keeps what the user is told."""

    def __init__(self) -> None:
        self.first: Divergence | None = None
        self.horizon: Measurement | None = None
        """The first record of the step from which on the runs can't be compared."""
        self.records = 0
        self._differs = False
        self._switch: Measurement | None = None
        self._rng: Measurement | None = None
        self._blank: Measurement | None = None
        self._padding: Measurement | None = None
        self.diverging: Measurement | None = None
        self._previous_kinds: set[str] = set()

    @property
    def verdict(self) -> Verdict:
        if self.first:
            return "diverged"
        return "rounding" if self._differs else "identical"

    def add_step(self, judgements: Sequence[Judgement], is_past_horizon: bool) -> None:
        measurements = [judgement.measurement for judgement in judgements]
        for index, (each, expected, is_like_a_switch) in enumerate(judgements):
            error = each.difference.error
            if each.role == "rng":  # it matters only if it changes a value
                self._rng = self._rng or (each if error else None)
                continue
            self.records += 1
            self._differs |= error > 0 or each.padding_error > 0
            if each.difference.is_blank:
                self._blank = self._blank or each
            # Training does not amplify anything into the data.
            if self.first or (self.horizon and each.role != "data"):
                continue
            if error > MARGIN * expected:
                cause, meaning = explain(each, measurements[:index], self._previous_kinds)
                where = each.step, str(each.stream), each.call
                self.first = Divergence(*where, error, expected, cause, meaning)
                self.diverging = each
                continue
            if is_like_a_switch:
                self._switch = self._switch or each
            if each.padding_error > MARGIN * expected:
                self._padding = self._padding or each
        if is_past_horizon and not (self.first or self.horizon):
            self.horizon = measurements[0]
        if measurements[0].stream.stage == "train":
            self._previous_kinds = {each.stream.kind for each in measurements}

    def notes(self) -> list[str]:
        notes = []
        if found := self._switch:
            notes.append(
                f"At step {found.step}, {found.stream} has an error of "
                f"{found.difference.error:.1e} that fits a ReLU switched by rounding. If the model "
                "has no ReLU, max pooling or the like, look at that backward pass."
            )
        if found := self._padding:
            notes.append(
                f"At step {found.step}, {found.stream} differs only at the padding, where "
                "attention_mask is 0. Such differences don't count as a divergence."
            )
        if found := self._rng:
            notes.append(f"The random states differ, first at step {found.step}.")
        if found := self._blank:
            notes.append(
                f"At step {found.step}, {found.stream} has only NaNs or infinities in both runs. "
                "Such records can't show a difference."
            )
        return notes


def _advice(gaps: list[Unpaired]) -> list[str]:
    """Say how an incomplete comparison can be made complete."""
    notes, lone = [], [each for each in gaps if each.reason == "stream"]
    if {each.run for each in lone} == {"A", "B"}:
        notes.append("If layers were renamed, pair them with rename={'name in A': 'name in B'}.")
    if any(each.reason == "steps" for each in gaps):
        notes.append("To compare only the steps that both runs have, give steps.")
    if any(each.reason != "steps" for each in gaps):
        notes.append("To leave out streams on purpose, give streams or ignore.")
    return notes


def _notes(pair: RunPair, findings: _Findings, has_noise: bool) -> list[str]:
    notes = [
        f"B has another number of ranks, and each {family} is {factor:.4g} times A's. That factor "
        "was taken out."
        for (family, _), factor in pair.scale.factors.items()
        if factor != 1
    ]
    if pair.order.is_shuffled:
        notes.append("The samples are in another order, and were paired by sample_id.")
    first = findings.diverging
    if first and first.role in ("forward", "backward") and not pair.a.has_masks:
        is_reduced = pair.a.parts(str(first.stream))[0].info.reduce
        if is_reduced and first.stream.stage in pair.attention_masks[0]:
            notes.append(
                "This reduction includes the padding, where attention kernels may differ. To leave "
                "it out, record with mask='attention_mask'."
            )
    is_infinite = first and first.difference.error == math.inf and not first.difference.is_mismatch
    if is_infinite and (pair.a.loss_is_scaled or pair.b.loss_is_scaled):
        notes.append(
            "A loss scaler was in use. It skips the update of a step whose gradients overflow, so "
            "start it with a lower init_scale to compare such runs."
        )
    lowest = max(pair.precisions, key=lambda precision: precision.rounding)
    if lowest.rounding > 1e-5 and findings.verdict != "identical":
        notes.append(f"The tolerances are those of {lowest.lowest}, so a small bug can hide.")
    elif findings.first and not has_noise and findings.first.error < 0.05:
        unknown = [run for run, p in zip("AB", pair.precisions, strict=True) if not p.is_recorded]
        if unknown and findings.first.cause != "data":
            notes.append(
                f"It is not recorded whether {' and '.join(unknown)} used autocast or TF32. If so, "
                "give a harmless rerun as noise."
            )
    return notes


def _label(reader: RunReader, pair: RunPair) -> str:
    return (
        f"{reader.path} (attempt {len(reader.attempts) - 1})" if pair.are_attempts else reader.path
    )


def _nothing_paired(pair: RunPair, is_narrowed: bool) -> TapError:
    reasons = {each.reason: each for each in reversed(pair.unpaired)}
    if found := reasons.get("shape") or reasons.get("layout"):
        why = f"{found.stream} has {found.detail}. Use the same batches, ranks and rules"
    elif found := reasons.get("steps"):
        why = (
            f"they have no step in common, as only {found.run} has {found.stream} at steps "
            f"{found.first_step} to {found.last_step}. Record the same steps"
        )
    elif is_narrowed:
        why = "streams, ignore and steps leave no record that both have. Choose more"
    else:
        examples = [run.streams[0] if run.streams else "none" for run in (pair.a, pair.b)]
        why = (
            f"they have no stream in common (the first are {examples[0]} and {examples[1]}). "
            "Record both with the same rules, or map the layers' names with rename"
        )
    return TapError(f"Nothing in {pair.a.path} could be paired with {pair.b.path}: {why}")
