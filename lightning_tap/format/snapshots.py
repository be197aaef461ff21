"""The names of what a run keeps for `rerun` and probes. docs/format.md says what each holds."""

SNAPSHOT = "snapshot"
"""The structure that marks a step whose whole state is recorded, and says how it was trained."""

CONDITIONS = "conditions"
"""The structure with what a step depends on besides its state and batch, such as random states."""

LASTING = ("torch", "python", "numpy", "training", "requires_grad")
"""The conditions that a step without a snapshot leaves out if they are those of the step before."""

GRAD_NORM = "grad_norm"
"""The hidden stream with the norm of the gradients that each update began with."""

FIRST_PROBE = "first_probe"
"""The key in a marker's `extra` for the step of the attempt's first probe."""

RERUN = "rerun"
"""The key in a marker's `extra` by which the result of a rerun names its source."""
