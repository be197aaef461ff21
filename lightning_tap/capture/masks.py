"""The rule key `mask`: the masks of the step under way, and the tensors that they fit.

Only shapes decide whether a mask fits, so a reader comes to the same result for a whole tensor.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_tap.capture.coverage import Coverage, listed
from lightning_tap.capture.kept_tensors import KeptTensors
from lightning_tap.capture.reduce.apply import dense_shape
from lightning_tap.config.settings import Rule
from lightning_tap.config.values import PROBE
from lightning_tap.errors import warn
from lightning_tap.format.masks import MASK_PREFIX, MASKS, fits
from lightning_tap.format.names import STRUCTURE, StreamName
from lightning_tap.write.sink import RecordSink


class Masks:
    """Gives each route its mask, and tells the run's readers and the user where masks apply."""

    def __init__(self, sink: RecordSink, coverage: Coverage) -> None:
        self.kept = KeptTensors()
        """The masks may be used only inside its `in_use`."""
        self._sink, self._coverage = sink, coverage
        self._of_step: dict[str, dict[torch.device, Tensor]] = {}
        """By path, the mask on each device that has needed it."""
        self._outcomes: set[tuple[StreamName, bool]] = set()
        """Each stream, with whether its mask has fitted. It is here twice if that has changed."""
        self._noted: dict[str, list[str]] = {}
        self._unfitted: list[str] = []
        self._by_chance: list[str] = []
        self._has_probed = False

    def use(self, masks: Mapping[str, Tensor]) -> None:
        """Take a step's masks, by their paths in the batch."""
        self._of_step = {path: {mask.device: mask} for path, mask in masks.items()}
        for mask in masks.values():
            self.kept.note(mask)

    def of(self, name: StreamName, rule: Rule, value: Any) -> Tensor | None:
        """Return the rule's mask on the value's device, or None if it doesn't fit the value."""
        assert rule.mask is not None
        if name.stage == PROBE:
            if not self._has_probed:
                self._coverage.remark("a probe has no batch, so its tensors are taken without mask")
            self._has_probed = True
            return None
        if not (copies := self._of_step.get(rule.mask)):
            message = "is missing in a step, whose tensors are taken whole, with their padding"
            self._coverage.warn_once(StreamName(name.stage, "batch", rule.mask), message)
            return None
        mask, shape = next(iter(copies.values())), list(dense_shape(value))
        if -len(shape) <= rule.batch_axis < len(shape):
            shape.insert(0, shape.pop(rule.batch_axis))
        does_fit = fits(mask.shape, shape)
        if (name, does_fit) not in self._outcomes:
            self._outcomes.add((name, does_fit))
            if (name, not does_fit) in self._outcomes:
                self._by_chance.append(str(name))
            elif not does_fit:
                self._unfitted.append(str(name))
            if does_fit:
                self._note(name, rule.mask, _keeps_padding(rule, mask.ndim, len(shape)))
        if not does_fit:
            return None
        # The tensors of any other device are reduced on the host.
        device = value.device if value.is_cuda or value.is_meta else torch.device("cpu")
        if device not in copies:
            copies[device] = mask.to(device, non_blocking=value.is_cuda)
            self.kept.note(copies[device])
        return copies[device]

    def report(self) -> None:
        """Name the streams that a mask has failed to fit, each of them once."""
        unfitted, by_chance, self._unfitted, self._by_chance = (
            self._unfitted,
            self._by_chance,
            [],
            [],
        )
        if unfitted := [name for name in unfitted if name not in by_chance]:
            self._coverage.remark(
                f"mask doesn't have the shape of the leading axes of {listed(unfitted)}, so these "
                "are taken whole"
            )
        if by_chance:
            warn(
                f"mask fits only some records of {listed(by_chance)}, and the others are taken "
                "whole. If it fits by chance, as an encoder's mask may fit a decoder, give those "
                "layers a rule with a mask of their own, or with none"
            )

    def _note(self, name: StreamName, path: str, keeps_padding: bool) -> None:
        mask = str(StreamName(name.stage, STRUCTURE, MASK_PREFIX + path))
        streams = [*self._noted.get(mask, ()), *([str(name)] if keeps_padding else ())]
        if streams != self._noted.get(mask):
            # A new mapping, since the committing thread may be reading the old one.
            self._noted = {**self._noted, mask: streams}
            self._sink.note(MASKS, self._noted)


def _keeps_padding(rule: Rule, mask_axes: int, ndim: int) -> bool:
    """Say whether a record still has the mask's axes, so that a reader has to apply it too."""
    if not (how := rule.reduce):
        return True
    batch_axis = rule.batch_axis % ndim
    leading = sorted(range(ndim), key=lambda axis: axis != batch_axis)[:mask_axes]
    return bool(how.axes) and not any(axis % ndim in leading for axis in how.axes or ())
