"""The root of a run, its attempts, and which of their steps are shown."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import islice
from typing import Any

from lightning_tap.config.values import PROBE
from lightning_tap.errors import ConfigError, DamageError, TapError
from lightning_tap.format import nodes
from lightning_tap.format.markers import Marker, read_marker
from lightning_tap.format.names import OWN
from lightning_tap.format.parts import checksum
from lightning_tap.format.snapshots import FIRST_PROBE
from lightning_tap.store import Store

FORMAT = 1
SUPERSEDED_STAGES = ("train", "val")

_KEY = "lightning_tap"


@dataclass(frozen=True)
class Job:
    """The ids that SLURM and torchelastic gave a job, and how often each had restarted it."""

    slurm_id: str = ""
    slurm_restarts: int = 0
    elastic_id: str = ""
    elastic_restarts: int = 0

    @property
    def is_restarted(self) -> bool:
        """Whether this is not the job's first try."""
        return bool(self.slurm_restarts or self.elastic_restarts)


@dataclass(frozen=True)
class Attempt:
    """One opening of a run for writing.

    A resumed fit names the attempt that its checkpoint came from as `parent`, and in `supersedes`
    its own first step in each stage. Any other attempt's parent is the one before it.
    """

    attempt: int
    world_size: int
    parent: int | None = None
    supersedes: Mapping[str, int] = field(default_factory=dict)
    started: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    job: Job = Job()
    origin: int = 0
    """The attempt in which its writer, or the writer of its checkpoint, first came to the run."""

    def to_json(self) -> dict[str, Any]:
        """Return the attempt as the root lists it."""
        return asdict(self)

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> "Attempt":
        """Read an entry of the root's list. A key that is added later must be optional here."""
        job = given.get("job", {})
        return cls(
            attempt=given["attempt"],
            world_size=given["world_size"],
            parent=given["parent"],
            supersedes=given["supersedes"],
            started=given["started"],
            settings=given["settings"],
            versions=given["versions"],
            job=Job(**{each.name: job[each.name] for each in fields(Job) if each.name in job}),
            origin=given.get("origin", 0),
        )


@dataclass(frozen=True)
class Root:
    """The attributes of a run's root group."""

    run_id: str
    attempts: tuple[Attempt, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the root's one attribute."""
        return {
            "format": FORMAT,
            "run_id": self.run_id,
            "attempts": [attempt.to_json() for attempt in self.attempts],
            "checksum": self._checksum(),
        }

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> "Root":
        """Undo `to_json`. Raises ValueError if the checksum fails."""
        root = cls(given["run_id"], tuple(map(Attempt.from_json, given["attempts"])))
        if (given["format"], given["checksum"]) != (FORMAT, root._checksum()):
            raise ValueError("the root fails its checksum")
        return root

    def write(self, store: Store) -> None:
        """Replace the run's root by this one, durably. The markers that it implies must exist."""
        store.sync_folder(OWN)
        store.sync_folder("")
        store.put(nodes.METADATA, nodes.group({_KEY: self.to_json()}))
        store.sync_folder("")

    def _checksum(self) -> int:
        lineage = [(a.attempt, a.world_size, a.parent, a.supersedes) for a in self.attempts]
        return checksum([self.run_id, lineage])


def lock_run(store: Store, rank: int = 0) -> bool:
    """Keep other jobs from changing a run until `store.unlock()`. Return False if one has it."""
    if store.is_linked(OWN):
        raise ConfigError(
            f"{store.path}/{OWN} is a link, so a change here would also change the run that it "
            "leads to: use that run's own path, or make a copy with lightning-tap copy"
        )
    key = f"{OWN}/{nodes.METADATA}"
    if not store.lock(key, rank):
        return False
    if rank == 0 and store.get(key) != nodes.group():
        store.put(key, nodes.group())
    return True


def read_root(store: Store) -> Root | None:
    """Read the root, or return None if the store holds no run."""
    # A writer makes markers only after the root, so with one of them a root must be there.
    marked = any(name.startswith("attempt") for name in _own_children(store))
    raw = store.get(nodes.METADATA)
    try:
        content = json.loads(raw or b"")["attributes"][_KEY]
        if content["format"] > FORMAT:
            raise TapError(
                f"{store.path} is in format {content['format']}, which is newer than format "
                f"{FORMAT} that this version knows: upgrade lightning-tap"
            )
        return Root.from_json(content)
    except (ValueError, KeyError, TypeError):
        pass
    if marked:
        raise DamageError(
            f"{store.path}/{nodes.METADATA} is {'missing' if raw is None else 'damaged'}, so the "
            "steps of all streams are unknown. Restore the file, or read the arrays with plain zarr"
        )
    return None


def _own_children(store: Store) -> list[str]:
    try:
        return store.children(OWN)
    except NotADirectoryError:
        return []


def read_markers(store: Store, root: Root) -> list[list[Marker]]:
    """Read the markers of each attempt, by rank."""
    keys = [(a.attempt, rank) for a in root.attempts for rank in range(a.world_size)]
    markers = iter(store.map(lambda key: read_marker(store, root.run_id, *key), keys))
    return [list(islice(markers, attempt.world_size)) for attempt in root.attempts]


def whole_steps(markers: Sequence[Marker]) -> dict[str, int]:
    """Return the last step of each stage that one attempt has on all of its ranks.

    A rank that closed has nothing more to come, so it holds no other rank back.
    """
    reached = [marker.steps for marker in markers]
    unfinished = [marker.steps for marker in markers if marker.state != "closed"]
    pick, ranks = (min, unfinished) if unfinished else (max, reached)
    stages = {stage for steps in reached for stage in steps}
    return {stage: pick(steps.get(stage, -1) for steps in ranks) for stage in stages}


def shown_steps(
    attempts: Sequence[Attempt], markers: Sequence[Sequence[Marker]]
) -> list[dict[str, int]]:
    """Return, for each attempt, the last step that is shown of each stage."""
    shown = [whole_steps(ranks) for ranks in markers[: len(attempts)]]
    for stage in (*SUPERSEDED_STAGES, PROBE):
        ceiling, ancestor = sys.maxsize, len(attempts) - 1
        for number in reversed(range(len(attempts))):
            steps, attempt = shown[number], attempts[number]
            if stage in steps:
                steps[stage] = min(steps[stage], ceiling) if number == ancestor else -1
            if number == ancestor:
                ceiling = min(ceiling, _first_replaced(stage, attempt, markers[number]) - 1)
                ancestor = -1 if attempt.parent is None else attempt.parent
    return shown


def _first_replaced(stage: str, attempt: Attempt, markers: Sequence[Marker]) -> int:
    """Return the step from which an attempt hides those of its ancestors."""
    if stage != PROBE:
        return attempt.supersedes.get(stage, sys.maxsize)
    # A probe has the number of a training step, and the last one that of the next attempt's first.
    firsts = [attempt.supersedes.get("train", sys.maxsize)]
    if whole_steps(markers).get(PROBE, -1) >= 0:
        firsts += [marker.extra.get(FIRST_PROBE, sys.maxsize) for marker in markers]
    return min(firsts)
