"""Where a new attempt's steps begin, and which older steps it supersedes.

A fit supersedes only steps that it runs again: those after its checkpoint or, if a scheduler has
restarted the job before it had one, those of the job's earlier tries. Another job's steps stay.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lightning_tap.format.attempts import SUPERSEDED_STAGES, Attempt, Job, Root, shown_steps
from lightning_tap.format.markers import Marker


def new_run_id() -> str:
    """Make an id without touching any random state that training uses."""
    return os.urandom(16).hex()


@dataclass(frozen=True)
class ResumeInfo:
    """Where a writer comes from: the run and attempt of its checkpoint, or of its last use.

    `resume_steps` is set for a resumed fit, and holds its first step in train and val. A run that
    is made now gets `new_id`, by which a tap knows it again even if a child process made it.
    """

    run_id: str | None = None
    attempt: int | None = None
    resume_steps: Mapping[str, int] | None = None
    new_id: str = field(default_factory=new_run_id)
    is_tap: bool = False
    """A tap goes on in its run when the job is restarted. A `DataSaver` follows its `mode`."""
    is_new_fit: bool = False
    """Whether training begins from the start, and so repeats that of a restarted job."""


def current_job() -> Job:
    """Ask SLURM and torchelastic which job this is, and how often they have restarted it."""
    env = os.environ
    # Users give many jobs the same run id, so the launcher's process tells those apart.
    run_id = env.get("TORCHELASTIC_RUN_ID")
    return Job(
        slurm_id=env.get("SLURM_JOB_ID", ""),
        slurm_restarts=int(env.get("SLURM_RESTART_COUNT") or 0),
        elastic_id=f"{run_id}/{os.getppid()}" if run_id else "",
        elastic_restarts=int(env.get("TORCHELASTIC_RESTART_COUNT") or 0),
    )


@dataclass(frozen=True)
class Lineage:
    """The attempts of a run, as seen by a job that wants to add one."""

    root: Root
    markers: Sequence[Sequence[Marker]]
    job: Job
    mode: str

    def is_earlier_try(self, attempt: Attempt) -> bool:
        """Say whether this job made an attempt before a restart, and is now going to repeat it."""
        now, then = self.job, attempt.job
        if now.slurm_id != then.slurm_id:
            return False
        if now.slurm_restarts != then.slurm_restarts:
            has_id, is_earlier = bool(now.slurm_id), then.slurm_restarts < now.slurm_restarts
        else:
            has_id = bool(now.elastic_id)
            is_earlier = (
                then.elastic_id == now.elastic_id and then.elastic_restarts < now.elastic_restarts
            )
        # A finished attempt may be another job's if there is no id. And a script that appends
        # many fits may well skip those that it has finished.
        has_finished = all(marker.state == "closed" for marker in self.markers[attempt.attempt])
        return is_earlier and (not has_finished or (has_id and self.mode != "append"))

    def next_steps(self, attempts: int | None = None) -> dict[str, int]:
        """Return the step that follows those shown in each stage, by all attempts or the first."""
        found: dict[str, int] = {}
        for shown in shown_steps(self.root.attempts[:attempts], self.markers):
            found |= {stage: max(last + 1, found.get(stage, 0)) for stage, last in shown.items()}
        return found

    def place(self, resume: ResumeInfo, world_size: int) -> tuple[Attempt, str]:
        """Return the new attempt with its parent and first steps, and a warning if one is due."""
        attempts, number = self.root.attempts, len(self.root.attempts)
        last = number - 1 if number else None
        is_our_run = bool(attempts) and self.root.run_id in (resume.run_id, resume.new_id)
        parent = resume.attempt if is_our_run and resume.attempt in range(number) else last
        origin = attempts[parent].origin if is_our_run and parent is not None else number
        appended = Attempt(number, world_size, last, job=self.job, origin=origin)
        if resume.resume_steps is None:
            return (self._restarted(appended) if resume.is_new_fit else appended), ""

        resumed = replace(appended, parent=parent, supersedes=dict(resume.resume_steps))
        before, after = map(self._last_train_steps, (attempts, (*attempts, resumed)))
        first = resumed.supersedes.get("train", 0)
        for attempt, old, new in zip(attempts, before, after, strict=False):
            if new < old and attempt.origin != origin and not self._may_replace(attempt):
                return appended, (
                    f"has train steps that another job recorded in attempt {attempt.attempt}. They "
                    f"are kept, so this fit's steps are numbered from {max(before) + 1}, not from "
                    f"{first}. To avoid that, give each job a path of its own"
                )
        if is_our_run and max(after) + 1 < first:
            return resumed, (
                f"lacks the train steps {max(after) + 1} to {first - 1}: the checkpoint is past "
                "them, but not every rank had committed them. To record them, resume from an "
                "earlier checkpoint"
            )
        return resumed, ""

    def _restarted(self, new: Attempt) -> Attempt:
        """Have the fit of a restarted job begin where its earlier tries began."""
        first = None
        for attempt in reversed(self.root.attempts if self.job.is_restarted else ()):
            if any("train" in marker.steps for marker in self.markers[attempt.attempt]):
                if attempt.job == self.job or not self._may_replace(attempt):
                    break
                first = attempt
        if first is None:
            return new
        steps = first.supersedes or self.next_steps(first.attempt)
        supersedes = {stage: steps.get(stage, 0) for stage in SUPERSEDED_STAGES}
        return replace(new, supersedes=supersedes, origin=first.origin)

    def _may_replace(self, attempt: Attempt) -> bool:
        """With `overwrite`, the user has given up the steps that the run had before it."""
        return self.is_earlier_try(attempt) or (self.mode == "overwrite" and attempt.origin == 0)

    def _last_train_steps(self, attempts: Sequence[Attempt]) -> list[int]:
        return [shown.get("train", -1) for shown in shown_steps(attempts, [*self.markers, []])]
