"""The kinds `batch` and `loss`: what a step is given, and what it returns."""

from collections import Counter
from typing import Any

from lightning_tap.capture.coverage import Coverage
from lightning_tap.capture.kind import Kind, Step
from lightning_tap.capture.router import StreamRouter
from lightning_tap.capture.rules import NO_RULES
from lightning_tap.tensors import nesting, values


class Batches(Kind):
    """Records the leaves that the rules pick, and the structure that rebuilds the batch."""

    def __init__(self, router: StreamRouter, coverage: Coverage) -> None:
        self._router, self._coverage, self._rules = router, coverage, NO_RULES

    def begin_step(self, step: Step) -> None:
        self._rules = step.rules

    def before_forward(self, batch: Any) -> None:
        router, coverage, active = self._router, self._coverage, self._rules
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


class Losses(Kind):
    """Records a step's losses, each as a call."""

    def __init__(self, router: StreamRouter) -> None:
        self._router, self._rules, self._calls = router, NO_RULES, 0

    def begin_step(self, step: Step) -> None:
        self._rules, self._calls = step.rules, 0

    def on_loss(self, loss: Any) -> None:
        self._calls += 1
        for rule, *_ in self._rules.variants("loss"):
            self._router.route("loss", "loss" + rule.suffix, rule).record(loss, self._calls - 1)
