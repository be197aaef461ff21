"""What a run shows at one moment. It comes from the root and the markers alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_tap.errors import ConfigError, DamageError, TapError
from lightning_tap.format import nodes
from lightning_tap.format.attempts import Root, read_markers, read_root, shown_steps, whole_steps
from lightning_tap.format.markers import Marker
from lightning_tap.format.snapshots import RERUN
from lightning_tap.read.part import StoredPart
from lightning_tap.read.table import StoredTable
from lightning_tap.store import TEMPORARY, Store

REMOVED = "removed"
"""The key in the first marker's `extra` for what `View.removed` holds."""

UNFINISHED_COPY = f"copy{TEMPORARY}"
"""The file that marks the target of a copy until that is complete."""


@dataclass(frozen=True)
class View:
    """The parts of each stream, by its name."""

    root: Root
    markers: list[list[Marker]]
    parts: dict[str, list[StoredPart]]
    hidden_parts: list[StoredPart]
    """Those that have no step to show: superseded, or begun in a step that never ended."""
    partial_steps: dict[str, list[int]]
    incomplete_steps: dict[str, range]
    """Those that only some of the last attempt's ranks have committed."""
    triggers: list[dict[str, Any]]
    removed: Mapping[str, int]
    """For each stream that was removed or not copied, the number of attempts at that time."""

    @property
    def rerun_of(self) -> dict[str, Any] | None:
        """What the result of a rerun says about its source, or None for any other run."""
        origin = self.markers[0][0].extra.get(RERUN) if self.markers else None
        return dict(origin) if isinstance(origin, Mapping) else None

    def all_parts(self) -> list[StoredPart]:
        """List the parts that were committed, the hidden ones too."""
        return [part for parts in self.parts.values() for part in parts] + self.hidden_parts


def take_view(store: Store, attempt: int | None, strict: bool, incomplete: bool = False) -> View:
    """Look at a run as it is now, or as it was at the end of an attempt."""
    root = _root(store)
    if attempt is not None:
        if attempt not in range(len(root.attempts)):
            raise ConfigError(
                f"attempt={attempt!r}: {store.path} has {len(root.attempts)} attempts, "
                f"so write one from 0 to {len(root.attempts) - 1}"
            )
        root = Root(root.run_id, root.attempts[: attempt + 1])
    markers = read_markers(store, root)
    noted = markers[0][0].extra.get(REMOVED, {}) if markers else {}
    # Of the attempts that are seen, or a copy of those would hide what is appended to it.
    removed = {name: min(count, len(markers)) for name, count in noted.items()}
    parts: dict[str, list[StoredPart]] = defaultdict(list)
    hidden: list[StoredPart] = []
    partial: dict[str, set[int]] = defaultdict(set)
    triggers: list[dict[str, Any]] = []
    for ranks, whole in zip(markers, shown_steps(root.attempts, markers), strict=True):
        for marker in ranks:
            # Only of the last attempt: a later one has used these steps' numbers again.
            shown = marker.steps if incomplete and ranks is markers[-1] else whole
            for part in _parts_of(store, marker, shown, removed, strict):
                is_shown = part.entry.first_step <= part.last_step
                (parts[str(part.stream)] if is_shown else hidden).append(part)
            for stage, steps in marker.partial.items():
                partial[stage].update(step for step in steps if step <= shown.get(stage, -1))
            triggers += [
                {**trigger, "rank": marker.rank, "attempt": marker.attempt}
                for trigger in marker.triggers
                if trigger["step"] <= shown.get(trigger["stage"], -1)
            ]
    by_stage = {stage: sorted(steps) for stage, steps in partial.items() if steps}
    lagging = _incomplete(markers[-1]) if markers else {}
    return View(root, markers, dict(parts), hidden, by_stage, lagging, triggers, removed)


def _parts_of(
    store: Store, marker: Marker, shown: Mapping[str, int], removed: Mapping[str, int], strict: bool
) -> Iterator[StoredPart]:
    """Yield a marker's parts, and one for each name of its tables, unless they were removed."""
    for path, entry in marker.parts.items():
        try:
            streams, contents = marker.streams_in(path), marker.table(path)
        except (ValueError, KeyError, TypeError) as error:
            raise DamageError(f"A marker of {store.path} is damaged: {error}") from None
        kept = {n: s for n, s in enumerate(streams) if marker.attempt >= removed.get(str(s), 0)}
        last_step = shown.get(streams[0].stage, -1)
        if contents:
            yield from StoredTable(store, path, entry, contents, strict).columns(kept, last_step)
        elif kept:
            yield StoredPart(store, streams[0], path, entry, last_step, strict)


def _incomplete(ranks: list[Marker]) -> dict[str, range]:
    found = {}
    for stage, whole in whole_steps(ranks).items():
        last = max(marker.steps.get(stage, -1) for marker in ranks)
        if last > whole:
            # An attempt needn't begin at step 0, and a rank without a commit lists no steps.
            firsts = [
                entry.first_step
                for marker in ranks
                for path, entry in marker.parts.items()
                if marker.stream_of(path).stage == stage
            ]
            if steps := range(max(whole + 1, min(firsts, default=last + 1)), last + 1):
                found[stage] = steps
    return found


def _root(store: Store) -> Root:
    try:
        root = read_root(store)
        inside = [] if root else store.children()
    except DamageError:
        if UNFINISHED_COPY not in (inside := store.children()) or nodes.METADATA in inside:
            raise
        root = None
    except NotADirectoryError:
        raise TapError(f"{store.path} is a file, but a lightning-tap run is a folder") from None
    if root:
        return root
    if UNFINISHED_COPY in inside:
        raise TapError(
            f"{store.path} is a copy that was interrupted, or is still being made: wait for it, "
            "or copy the run to this path again"
        )
    if not inside:
        raise TapError(f"There is no run at {store.path}: it is empty or doesn't exist")
    runs = [name for name in inside if name.endswith(".zarr")]
    hint = f"did you mean {store.path}/{runs[0]}?" if runs else "give the path that was recorded to"
    raise TapError(f"{store.path} is not a lightning-tap run: {hint}")
