"""How far a recording has come: what a checkpoint keeps, so that a resume goes on from there."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_tap.format.attempts import SUPERSEDED_STAGES
from lightning_tap.write.opening import ResumeInfo


@dataclass
class Progress:
    """Primitives only, since checkpoints are loaded with `weights_only=True`."""

    run_id: str | None = None
    path: str | None = None
    attempt: int | None = None
    steps: dict[str, int] = field(default_factory=dict)
    """The next step of each stage. A step that an exception ended is the next one still."""
    counts: dict[str, int] = field(default_factory=dict)
    """What schedules count: finished updates in train, and finished passes in other stages."""

    def as_dict(self) -> dict[str, Any]:
        """Return a copy for a checkpoint."""
        return asdict(self)

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "Progress":
        """Undo `as_dict`."""
        steps, counts = dict(state["steps"]), dict(state["counts"])
        return cls(state["run_id"], state["path"], state["attempt"], steps, counts)

    def origin(self, resuming: bool, new_id: str) -> ResumeInfo:
        """Say which run is ours and, for a resumed fit, from which steps it starts over."""
        steps = {stage: self.steps.get(stage, 0) for stage in SUPERSEDED_STAGES}
        return ResumeInfo(self.run_id, self.attempt, steps if resuming else None, new_id)
