"""The warnings about norms that are missing or may be wrong."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_tap.capture.sample_norms.selection import KIND
from lightning_tap.errors import warn
from lightning_tap.write.sink import Download, RecordSink

LEFT_OUT, INEXACT, UNSURE = "leaves out", "is not exact for", "may be wrong for"
ALL = "all parameters"
_NAMES_SHOWN = 12


class Problem(NamedTuple):
    """What is the matter with some parameters' norms, and why."""

    verb: str
    reason: str


class Problems:
    """Collects problems during a step. Each parameter is named once for each verb."""

    def __init__(self, sink: RecordSink) -> None:
        self._sink = sink
        self._new: dict[Problem, list[str]] = defaultdict(list)
        self._known: set[tuple[str, str]] = set()
        self._checks: deque[tuple[Problem, Sequence[str], Download]] = deque()

    def note(self, problem: Problem, names: Iterable[str]) -> None:
        """Note a problem of some parameters, or of `ALL`."""
        for name in names:
            if (key := (name, problem.reason if name == ALL else problem.verb)) not in self._known:
                self._known.add(key)
                self._new[problem].append(name)

    def note_where(self, problem: Problem, names: Sequence[str], numbers: Tensor) -> None:
        """Note a problem of each name whose number is above 0, once those have reached the host."""
        self._checks.append((problem, names, self._sink.download(numbers)))

    def warn(self) -> None:
        """Warn of the problems that are new."""
        while self._checks and (numbers := self._checks[0][2].result()) is not None:
            problem, names, _ = self._checks.popleft()
            self.note(problem, [name for name, n in zip(names, numbers, strict=True) if n > 0])
        while self._new:
            (verb, reason), names = self._new.popitem()
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            warn(f"{KIND} {verb} {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}")
