"""What the parts of one page share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from bokeh.document import Document

from lightning_tap.analysis.measures import Source
from lightning_tap.viewer.charts import StepAxis
from lightning_tap.viewer.following import RunState
from lightning_tap.viewer.jobs import Job


@dataclass
class Context:
    """The run, what the user has chosen of it, and the functions that choose something else."""

    document: Document
    closed: threading.Event
    run: RunState
    choose_step: Callable[[int], None]
    choose_layer: Callable[[Source, int | None], None]
    stage: str = "train"
    step: int | None = None
    layer: Source | None = None
    axis: StepAxis = field(default_factory=StepAxis)
    jobs: list[Job] = field(default_factory=list)

    def new_job(self) -> Job:
        """Make the job for a part of the page."""
        self.jobs.append(Job(self.document, self.closed))
        return self.jobs[-1]
