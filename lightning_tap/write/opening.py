"""Opening a run for writing: whether that is allowed, what is deleted, and the attempt's number."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from importlib import metadata

from lightning_tap.config.settings import RunSettings
from lightning_tap.errors import ConfigError, DamageError, TapError, warn
from lightning_tap.format.attempts import Root, lock_run, read_markers, read_root
from lightning_tap.format.markers import Marker, marker_path, read_marker
from lightning_tap.format.names import OWN, StreamName
from lightning_tap.store import TEMPORARY, Store
from lightning_tap.write.deletion import delete_parts, delete_run_files, write_making_room
from lightning_tap.write.lineage import Lineage, ResumeInfo, current_job
from lightning_tap.write.ranks import HostInfo, Ranks, share_of_cores
from lightning_tap.write.recovery import recover

_VISIBILITY_SECONDS = 5.0  # a network file system may show a new file late


@dataclass(frozen=True)
class AttemptInfo:
    """What rank 0 has decided about the attempt, for all ranks."""

    run_id: str
    attempt: int
    next_steps: Mapping[str, int] = field(default_factory=dict)
    streams: tuple[StreamName, ...] = ()
    warning: str = ""
    cores: float = 1
    """This rank's share of its host's cores, which each works out for itself."""


def open_attempt(
    store: Store, settings: RunSettings, ranks: Ranks, resume: ResumeInfo
) -> AttemptInfo:
    """Start a new attempt. Every rank must call this, and holds a lock afterwards."""
    outcome: AttemptInfo | TapError | None = None
    ranks.barrier()  # a slower rank may still be draining the attempt before this one
    try:
        if ranks.rank == 0:
            try:
                outcome = _open(store, settings, ranks.world_size, resume)
            except Exception as error:  # the other ranks are waiting for the outcome
                store.unlock()
                outcome = error if isinstance(error, TapError) else _unusable(store, error)
        outcome = ranks.broadcast(outcome)
        if isinstance(outcome, TapError):
            raise outcome
        assert outcome
        # All ranks raise, or those that see the run would wait for the others for ever.
        host = HostInfo.here()
        answers = ranks.gather((ranks.rank, host, _join(store, outcome, ranks.rank)))
        if failures := [answer for answer in answers if answer[2]]:
            rank, where, reason = failures[0]
            others = f", nor do {len(failures) - 1} more ranks" if len(failures) > 1 else ""
            raise ConfigError(
                f"rank {rank} on {where.host} doesn't see the run that rank 0 made{others}: "
                f"{reason}. Choose a path on storage that all ranks share"
            )
        if outcome.warning and ranks.rank == 0:
            warn(f"{store.path} {outcome.warning}")
        return replace(outcome, cores=share_of_cores(host, [answer[1] for answer in answers]))
    except BaseException:
        store.unlock()
        raise


def _join(store: Store, opening: AttemptInfo, rank: int) -> str | None:
    """Find a rank's new marker and take its lock, or say why that fails."""
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while rank:
        try:
            read_marker(store, opening.run_id, opening.attempt, rank)
            return None if lock_run(store, rank) else "there, another job is writing to it"
        except DamageError:
            if time.monotonic() > deadline:
                return f"there, {store.path} is missing or holds something else"
            time.sleep(0.1)
        except (TapError, OSError) as error:
            return str(error)
    return None


def _unusable(store: Store, error: Exception) -> TapError:
    if isinstance(error, NotADirectoryError | FileExistsError):
        return ConfigError(f"{store.path} is a file, or lies in one: choose a path for a folder")
    return TapError(f"Can't write {store.path}: {type(error).__name__}: {error}")


def _open(store: Store, settings: RunSettings, world_size: int, resume: ResumeInfo) -> AttemptInfo:
    _run_to_continue(store, settings, resume)  # refuse before anything is written
    store.make_folder("")
    store.make_folder(OWN)
    if not lock_run(store):
        raise ConfigError(
            f"{store.path} is being written by another job or saver: wait for its end, or "
            "choose another path"
        )
    root = _run_to_continue(store, settings, resume) or _start_afresh(store, resume.new_id)

    markers = read_markers(store, root)
    if markers:
        store.map(partial(recover, store), markers[-1])
    lineage = Lineage(root, markers, current_job(), settings.mode)
    attempt, warning = lineage.place(resume, world_size)
    number = attempt.attempt

    def mark(rank: int) -> None:
        store.make_folder(marker_path(number, rank))
        Marker(root.run_id, number, rank).write(store)

    store.map(mark, range(world_size))
    attempt = replace(
        attempt,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        settings=settings.model_dump(mode="json", exclude={"path"}),
        versions=_versions(),
    )
    Root(root.run_id, (*root.attempts, attempt)).write(store)
    next_steps = {**lineage.next_steps(), **attempt.supersedes}
    parts = ((marker, path) for ranks in markers for marker in ranks for path in marker.parts)
    streams = tuple({stream for marker, path in parts for stream in marker.streams_in(path)})
    return AttemptInfo(root.run_id, number, next_steps, streams, warning)


def _run_to_continue(store: Store, settings: RunSettings, resume: ResumeInfo) -> Root | None:
    """Return the run to add to, or None to start afresh; raise if neither is allowed."""
    replacing = settings.mode == "overwrite" and resume.resume_steps is None
    children = store.children()  # first, or a run made just now would look like foreign files
    try:
        root = read_root(store)
    except DamageError:
        if replacing:
            return None
        raise
    if root is None:
        foreign_files = [n for n in children if n != OWN and not n.endswith(TEMPORARY)]
        if foreign_files:
            raise ConfigError(
                f"{store.path} is not a lightning-tap run, and is not empty (it holds "
                f"{foreign_files[0]!r}): choose a new path, such as {store.path + '/run.zarr'!r}"
            )
        return None
    if not root.attempts:  # its writer died while opening it
        return None
    if root.run_id in (resume.run_id, resume.new_id):
        return root
    job = current_job()
    if resume.is_tap and job.is_restarted and root.attempts[-1].job != job:
        lineage = Lineage(root, read_markers(store, root), job, settings.mode)
        if settings.mode != "create" or any(map(lineage.is_earlier_try, root.attempts)):
            return root
    if settings.mode == "create":
        raise ConfigError(
            f"{store.path} holds a run already: choose another path, or write mode='append' to "
            "add to it, or mode='overwrite' to delete it"
        )
    return None if replacing else root


def _start_afresh(store: Store, run_id: str) -> Root:
    # The empty root comes first, so that a kill at any point leaves a run that opens.
    root = Root(run_id)
    write_making_room(partial(root.write, store), partial(delete_parts, store))
    delete_run_files(store)
    return root


def _versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for package in ("lightning-tap", "torch", "lightning", "numcodecs", "numpy"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
