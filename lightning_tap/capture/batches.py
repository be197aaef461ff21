"""The kinds `batch` and `loss`: what a step is given, with its masks, and what it returns."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.readable import readable
from lightning_tap.capture.reduce.apply import dense_shape
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.rules import ResolvedRule
from lightning_tap.config.values import PROBE
from lightning_tap.errors import ConfigError
from lightning_tap.format.masks import MASK_PREFIX, is_attention_mask
from lightning_tap.format.names import STRUCTURE
from lightning_tap.tensors import nesting, values, wrappers


class Batches(Kind):
    """Records the leaves that the rules pick, and the structure that rebuilds the batch."""

    def __init__(self, router: StreamRouter) -> None:
        self._router = router

    def before_forward(self, batch: Any) -> None:
        router, coverage, active = self._router, self._router.coverage, self._router.rules
        if "batch" not in active.by_kind:
            return
        nest = nesting.Nest(batch)
        leaves = [] if batch is None else nest.leaves
        paths = [path for path, _ in leaves]
        counts = Counter(paths)
        recorded: dict[str, bool] = {}
        for rules in active.structures("batch"):
            picked = {i: rule for rule in reversed(rules) for i, _ in rule.picks("batch", paths)}
            references: list[object] = [None] * len(paths)
            for index, rule in sorted(picked.items()):
                path, value = leaves[index]
                name = (path or "0") + rule.suffix
                if counts[path] > 1:
                    reason = "two of the batch's keys give this name"
                    coverage.warn_skipped(router.name("batch", path), reason)
                elif isinstance(value, nesting.Omitted):
                    coverage.warn_skipped(router.name("batch", path), value.reason)
                elif value is not None:
                    if name not in recorded:
                        recorded[name] = router.route("batch", name, rule).record(value)
                    if recorded[name]:
                        references[index] = values.refer_to(value, router.reference("batch", name))
            for path in (path for rule in rules for path in rule.paths("batch")):
                reason = f"the batch holds {[p or '0' for p in paths]}"
                coverage.note_skip_reason(router.name("batch", path), reason)
            if picked:
                router.record_structure("batch", rules, nest.rebuild(references))


class MaskRecorder(Kind):
    """Takes the masks that the layers' rules name out of each batch, and stores them."""

    def __init__(self, rules: Sequence[ResolvedRule], router: StreamRouter) -> None:
        self._rules, self._router = rules, router
        self._checked_stages: set[str] = set()
        self._found_paths: set[str] = set()

    def begin_step(self, step: Step) -> None:
        self._router.masks.use({})

    def on_inputs(self, inputs: Any, has_same_rows: bool) -> None:
        """Record the masks, as the model gets them.

        Raises:
            ConfigError: The first batch that should have a mask lacks it.
        """
        router, masks = self._router, {}
        if router.stage == PROBE:  # it has no batch
            return
        if router.stage not in self._checked_stages:
            self._checked_stages.add(router.stage)
            self._check_first(_leaves(inputs))
        due = (rule.settings for rule in self._rules if rule in router.rules.rules)
        paths = dict.fromkeys(rule.mask for rule in due if rule.mask)
        leaves = _leaves(inputs) if paths else {}
        for path in paths:
            with router.device_errors():
                if (mask := _as_mask(leaves.get(path))) is not None:
                    masks[path] = mask
                    router.route(STRUCTURE, MASK_PREFIX + path, None).record(mask)
        router.masks.use(masks)

    def report(self) -> None:
        self._router.masks.report()

    def _check_first(self, leaves: dict[str, Any]) -> None:
        """Check a stage's first batch, whether or not the rules are due."""
        rules = [rule.settings for rule in self._rules if self._router.stage in rule.stages]
        for path in dict.fromkeys(rule.mask for rule in rules if rule.mask):
            if _as_mask(leaves.get(path)) is not None:
                self._found_paths.add(path)
            elif path not in self._found_paths:  # else ending the job would do more harm
                raise ConfigError(f"mask={path!r}: {_why_no_mask(leaves, path)}")
        hows = (rule.reduce for rule in rules if not rule.mask)
        unmasked = dict.fromkeys(how.text for how in hows if how and not how.function)
        if unmasked and (ignored := next(filter(is_attention_mask, leaves), None)):
            self._router.coverage.remark(
                f"reduce: {', '.join(unmasked)} ignores the batch's {ignored}, so padding counts. "
                f"To leave it out, add mask: {ignored} to the rule"
            )


def _leaves(batch: Any) -> dict[str, Any]:
    return {} if batch is None else {path or "0": leaf for path, leaf in nesting.leaves(batch)}


def _as_mask(value: Any) -> Tensor | None:
    """Return where a value is nonzero, as a tensor of its own, if it is an array of numbers."""
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return torch.from_numpy(value != 0)
    try:
        return wrappers.plain(readable(value)) != 0 if dense_shape(value) else None
    except values.UnstorableError:  # as while a CUDA graph is captured, when nothing is recorded
        return None


def _why_no_mask(leaves: dict[str, Any], path: str) -> str:
    if not leaves:
        return "the step has no batch: write recorder.step(batch)"
    if path not in leaves:
        return f"the batch has no such path: write one of {list(leaves)}"
    return (
        f"that is a {type(leaves[path]).__name__}: give a dense tensor with at least one axis, "
        "which is nonzero where a position is real"
    )


class Losses(Kind):
    """Records a step's losses, each as a call."""

    def __init__(self, router: StreamRouter) -> None:
        self._router, self._calls = router, 0

    def begin_step(self, step: Step) -> None:
        self._calls = 0

    def on_loss(self, loss: Any) -> None:
        self._calls += 1
        for rule, *_ in self._router.rules.variants("loss"):
            self._router.route("loss", "loss" + rule.suffix, rule).record(loss, self._calls - 1)
