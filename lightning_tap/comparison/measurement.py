"""What is known of one pair of records, and what is concluded from it."""

from typing import Any, Literal, NamedTuple

from lightning_tap.comparison.difference import Difference
from lightning_tap.format.names import STRUCTURE, StreamName

Role = Literal["data", "rng", "weights", "optimizer", "forward", "backward", "param_grad", "update"]
Key = tuple[str, int, int]

ROLES: dict[str, Role] = {
    "batch": "data",
    STRUCTURE: "data",  # the only one that is compared holds the samples' ids
    "rng": "rng",
    "state_dict": "weights",
    "optimizer": "optimizer",
    "input_grad": "backward",
    "output_grad": "backward",
    "custom_grad": "backward",
    "sample_grad_norm": "backward",
    "param_grad": "param_grad",
    "update": "update",
}
"""The part that each kind of stream plays in a step. All other kinds belong to the forward pass."""


class Measurement(NamedTuple):
    """One record of run A against its counterpart in run B."""

    stream: StreamName
    step: int
    call: int
    repeat: int
    attempt: int
    updates: int
    """How many optimizer updates came before the step."""
    order: int
    difference: Difference
    rounding: float = 0.0
    """The error that the two records' own dtypes explain; 0 for integers."""
    sample_size: int = 1
    """The number of elements in a sample, before any fingerprint was taken."""
    is_reduced: bool = False
    """Whether a reduction other than a fingerprint made it, in which terms may cancel."""
    change: Difference | None = None
    """For weights, the difference of their changes since the stream's previous record."""
    padding_error: float = 0.0
    """The error at the padding of a recorded `attention_mask`, which `difference` leaves out."""

    @classmethod
    def of(cls, stream: StreamName, row: Any, difference: Difference, **more: Any) -> "Measurement":
        """Make a measurement for a row of A's index."""
        step, call, repeat, attempt, updates, order = (
            int(row[key]) for key in ("step", "call", "repeat", "attempt", "global_step", "order")
        )
        updates = step if updates < 0 else updates
        return cls(stream, step, call, repeat, attempt, updates, order, difference, **more)

    @property
    def key(self) -> Key:
        """What tells the record from the others of its step."""
        return str(self.stream), self.call, self.repeat

    @property
    def name(self) -> str:
        """The name of its layer or parameter."""
        return self.stream.name.partition("@")[0] or self.stream.name

    @property
    def role(self) -> Role:
        """The part that the record plays in its step."""
        return ROLES.get(self.stream.kind, "forward")


class Judgement(NamedTuple):
    """A measurement, with the error that rounding explains."""

    measurement: Measurement
    expected: float
    is_like_a_switch: bool = False
    """Whether the error is only expected because a ReLU or the like may have switched."""
