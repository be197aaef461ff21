"""How far a recording has come: what a checkpoint keeps, so that a resume goes on from there."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Progress:
    """Primitives only, since checkpoints are loaded with `weights_only=True`."""

    run_id: str | None = None
    path: str | None = None
    attempt: int | None = None
    steps: dict[str, int] = field(default_factory=dict)
    """The next step of each stage. A step that an exception interrupted is still the next."""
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
