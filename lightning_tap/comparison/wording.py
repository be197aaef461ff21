"""What a divergence means, in sentences."""

import math
from collections.abc import Sequence
from typing import Literal

from lightning_tap.comparison.measurement import Measurement

Cause = Literal["data", "weights", "forward", "backward", "optimizer"]


def explain(
    found: Measurement, before: Sequence[Measurement], previous_kinds: set[str]
) -> tuple[Cause, str]:
    """Name the cause of the first divergence, and say what it means.

    Args:
        found: The record that diverges.
        before: The records that came before it in its step, all of which agree.
        previous_kinds: The kinds that were compared in the previous training step.
    """
    cause, sentence = _meaning(found, before, previous_kinds)
    if not found.difference.is_mismatch:
        return cause, " ".join([sentence, *_pattern(found)])
    glob = f"*/{found.stream.name}" if found.stream.stage else found.stream.name
    advice = f"If that is intended, leave it out with ignore={glob!r}."
    return cause, " ".join([*_pattern(found), advice])


def _meaning(
    found: Measurement, before: Sequence[Measurement], previous_kinds: set[str]
) -> tuple[Cause, str]:
    name, kind = found.name, found.stream.kind
    kinds = {each.stream.kind for each in before}
    if found.role == "data":
        sentence = "The runs got other data."
        if kind == "batch" and not found.difference.outliers:
            sentence += " If only the order of the samples differs, record sample_id."
        return "data", sentence
    if found.role == "optimizer":
        return "optimizer", "The optimizer's state or settings differ before this step's update."
    if found.role == "update":
        checked = ", although its gradient agrees" if "param_grad" in kinds else ""
        return "optimizer", f"The optimizer updated {name} differently{checked}."
    if found.role == "weights":
        return _of_weights(found, previous_kinds)
    if found.role == "param_grad":
        if any(each.role == "backward" for each in before):
            return "backward", (
                f"The gradient of {name} differs, although those of the activations agree. Look at "
                "its layer's backward pass, and at how gradients are accumulated and reduced."
            )
        return "backward", f"The gradient of {name} differs: look at the backward pass."
    if found.role == "backward":
        return "backward", _of_backward(found, before)
    return "forward", _of_forward(found, before, kinds)


def _of_weights(found: Measurement, previous_kinds: set[str]) -> tuple[Cause, str]:
    name, change = found.name, found.change
    if change is None:
        return "weights", f"The runs have other weights: {name} differs at its first record."
    if "update" in previous_kinds:
        return "weights", (
            f"The runs have other weights: something other than the optimizer changed {name}."
        )
    if change.factor is not None:
        return "optimizer", f"The optimizer moved {name} differently since its last record."
    return "weights", (
        f"The runs have other weights: {name} changed differently since its last record, through "
        "the optimizer or through code that sets it. Record `update` to tell which."
    )


def _of_backward(found: Measurement, before: Sequence[Measurement]) -> str:
    name, gradients = found.name, [each for each in before if each.role == "backward"]
    if found.stream.kind == "input_grad":
        return f"The backward pass of {name} gives another gradient for its input."
    if not gradients:
        return (
            f"The first gradient that is recorded differs: look at the backward pass from the loss "
            f"to {name}."
        )
    last = gradients[-1].name
    return (
        f"The gradient that reaches {name} differs, and that of {last} still agrees. Look at the "
        f"backward pass of {last}, and of whatever lies between the two."
    )


def _of_forward(found: Measurement, before: Sequence[Measurement], kinds: set[str]) -> str:
    name, kind = found.name, found.stream.kind
    activations = [each for each in before if each.role == "forward"]
    since = f"after {activations[-1].stream}, which agrees" if activations else "before it"
    inputs = {(each.name, each.call) for each in activations if each.stream.kind == "input"}
    if kind == "output" and (name, found.call) in inputs:
        sentence = f"The forward pass of {name} differs, although its recorded input agrees."
    elif kind == "output" and activations:
        sentence = (
            f"The output of {name} differs. The cause is in its forward pass, or may lie before "
            f"that layer and {since}. Record `input` to tell which."
        )
    elif kind == "output":
        sentence = f"The forward pass of {name}, or of what comes before that layer, differs."
    elif kind == "loss":
        sentence = f"The loss differs: look at the loss function, and at what runs {since}."
    else:
        subject = f"The input of {name}" if kind == "input" else name
        sentence = f"{subject} differs: look at what runs {since}."
    unchecked = []
    if "state_dict" not in kinds and kind in ("input", "output"):
        unchecked.append("the weights")
    if "batch" not in kinds and (not activations or kind == "loss") and kind:
        unchecked.append("the data")
    if unchecked:
        sentence += f" The cause may also be {' or '.join(unchecked)}, which were not compared."
    if any(each.role == "rng" and each.difference.error for each in before):
        sentence += " The random states differ, so dropout gives other masks."
    return sentence


def _pattern(found: Measurement) -> list[str]:
    pattern = found.change or found.difference
    sentences = []
    if pattern.detail:
        sentences.append(f"{pattern.detail[0].upper()}{pattern.detail[1:]}.")
    elif found.difference.error == math.inf:
        sentences.append("Only one of the runs has a NaN or an infinity there.")
    if pattern.outliers:
        which = ", ".join(map(str, pattern.outliers))
        plural = "s" if len(pattern.outliers) > 1 else ""
        sentences.append(f"It is in sample{plural} {which} of {pattern.samples}, counted from 0.")
    if pattern.factor is not None:
        times = f"{pattern.factor:.{max(3, 2 - math.floor(math.log10(abs(pattern.factor - 1))))}g}"
        if found.change or found.role == "update":
            sentences.append(f"B's update is {times} times A's, as with another learning rate.")
        else:
            sentences.append(f"B's values are {times} times A's.")
    return sentences
