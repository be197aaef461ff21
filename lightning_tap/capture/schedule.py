"""When a rule is due. A count is of optimizer updates in training, and of passes elsewhere."""

from bisect import bisect_left
from collections.abc import Sequence

from lightning_tap.config.settings import Rule

_LOG = (0, *(2**power for power in range(63)))


def is_due(rule: Rule, count: int, batch_idx: int) -> bool:
    """Say whether a rule records a batch."""
    if rule.first_batches is not None and batch_idx >= rule.first_batches:
        return False
    if rule.at is None:
        return count in due_counts(rule, count + 1)
    listed = _LOG if rule.at == "log" else rule.at
    return bisect_left(listed, count) < bisect_left(listed, count + 1)


def times_due(rule: Rule, first: int, stop: int) -> int:
    """Say at how many of the counts in `range(first, stop)` a rule is due."""
    return len(due_counts(rule, stop)) - len(due_counts(rule, first))


def due_counts(rule: Rule, stop: int) -> Sequence[int]:
    """Return the counts below `stop` at which a rule is due."""
    if rule.at is None:
        return range(rule.start, stop if rule.stop is None else min(stop, rule.stop), rule.every)
    listed = _LOG if rule.at == "log" else rule.at
    return listed[: bisect_left(listed, stop)]


def describe(rule: Rule) -> str:
    """Put a rule's schedule in words."""
    if rule.at == "log":
        words = ["at 0, 1, 2, 4, 8, …"]
    elif rule.at is not None:
        words = ["at " + ", ".join(map(str, rule.at[:5])) + (", …" if len(rule.at) > 5 else "")]
    else:
        words = [f"every {rule.every}" if rule.every > 1 else "always"]
        if rule.start:
            words.append(f"from {rule.start}")
        if rule.stop is not None:
            words.append(f"before {rule.stop}")
    if rule.first_batches is not None:
        words.append(f"first {rule.first_batches} batches")
    return ", ".join(words)
