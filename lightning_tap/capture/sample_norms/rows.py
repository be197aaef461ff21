"""Deciding whether the rows of a layer's input are the step's samples.

The sum of the shares is the gradient along whichever axis they are split, so no sum can check this.
What there is to go by is the batch's size, and what each layer's input looked like before.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_tap.capture.readable import readable
from lightning_tap.capture.sample_ids import is_list_of_samples
from lightning_tap.capture.sample_norms.problems import ALL, UNSURE, Problem, Problems
from lightning_tap.tensors import nesting
from lightning_tap.tensors.values import UnstorableError

NO_BATCH_AXIS = (
    "the layer's input has no axis with a row for each sample, as with position embeddings that "
    "all samples share, flattened tokens, or pieces of the batch. If the batch is on another "
    "axis, set batch_axis"
)
_TIME_FIRST = (
    "a layer with batch_first=False gets the batch's first axis as its time axis: set batch_axis=1"
)
_IN_PIECES = (
    "the model runs during backward, perhaps on pieces of a batch whose size is unknown: give the "
    "step its batch"
)
_SQUARE = Problem(
    UNSURE,
    "the first two axes of the layer's input both have the batch's size, and the first was taken "
    "for the batch. Set batch_axis to 0 if that is right, or else to 1",
)
_PACKED = Problem(
    UNSURE,
    "position_ids start again within a row, so each norm is that of a row of several packed "
    "samples. For a norm of each sample, pad the batch instead",
)
_OFFSETS = ("cu_seq_lens_q", "cu_seqlens", "ptr")
"""Where flash attention and PyTorch Geometric say that each sample of a flattened batch starts."""


def is_time_first(module: nn.Module) -> bool:
    """Say whether a module declares that the batch is on its input's second axis."""
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not module.batch_first


class Rows:
    """Knows the size of the step's batch, and checks each call of a layer against it."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._fits: Counter[nn.Module] = Counter()
        """How many more of a layer's calls had a row for each sample than had not."""
        self.begin_step(True)

    def begin_step(self, is_batch_first: bool) -> None:
        """Forget the last batch. `is_batch_first` says that no rule names another axis."""
        self.refusal: str | None = None
        """Why no layer's rows can be taken for samples in this step."""
        self._is_batch_first = is_batch_first
        self._size: int | None = None
        self._is_given = self._has_ids = self._is_square = self._has_positions = False

    def note_batch(self, batch: Any, id_count: int | None) -> None:
        """Learn the batch's size, from its ids if there are any."""
        if not is_list_of_samples(batch):  # whose tensors have no batch axis
            self.note_arguments(batch)
        if id_count is not None:
            self._size, self._has_ids = id_count, True
        self._is_given = self._size is not None

    def note_arguments(self, value: Any) -> None:
        """Look at what the model is called with, which gives the size if no batch did."""
        leaves = [(path, x) for path, x in nesting.tensors(value) if x.ndim and not x.is_nested]
        by_key = {path.rpartition(".")[2]: x for path, x in leaves}
        if "position_ids" in by_key and not self._has_positions:
            self._has_positions = True
            self._check_packing(by_key["position_ids"], by_key.get("attention_mask"))
        # With the batch on another axis, the model may transpose it. The first layer then decides.
        if leaves and self._is_batch_first and not self._is_given:
            shape = leaves[0][1].shape
            offsets = [by_key[key] for key in _OFFSETS if key in by_key and by_key[key].ndim == 1]
            self._size = len(offsets[0]) - 1 if offsets else shape[0]
            self._is_square |= shape[1:2] == shape[:1] != (1,)

    def _check_packing(self, positions: Tensor, mask: Tensor | None) -> None:
        if positions.ndim == 2:
            positions = readable(positions)
            restarts = positions[:, 1:] < positions[:, :-1]
            if mask is not None and mask.shape == positions.shape:  # Padding has any position.
                mask = readable(mask)
                restarts &= mask[:, 1:].logical_and(mask[:, :-1])
            self._problems.note_where(_PACKED, [ALL], restarts.any().float()[None])

    def note_call_in_backward(self) -> None:
        """Note that the whole model is called during backward, and by no checkpoint."""
        if not self._is_given:
            self.refusal = _IN_PIECES

    def note_time_first(self, x: Any) -> None:
        """Take the input of a module that `is_time_first`."""
        is_sequence = isinstance(x, Tensor) and x.ndim == 3
        is_guessed = self._is_batch_first and not self._has_ids
        if is_sequence and is_guessed and x.shape[0] == self._size != x.shape[1]:
            self.refusal = _TIME_FIRST

    def batch_axis(
        self,
        module: nn.Module,
        x: Tensor,
        sizes: Sequence[int],
        wanted: int | None,
        names: Iterable[str],
    ) -> int:
        """Return the axis of a layer's input that the samples lie along.

        Args:
            sizes: Those of the input's axes that may be the batch's.
            wanted: The rule's `batch_axis`, if the user has set it.
            names: The parameters to warn of if the axis is in doubt.

        Raises:
            UnstorableError: There is no such axis.
        """
        axis = (wanted or 0) if len(sizes) > 1 else 0
        if not 0 <= axis < len(sizes):
            raise UnstorableError(NO_BATCH_AXIS)
        if self._size is None:
            self._size = sizes[axis]
        is_square = len(sizes) > 1 and sizes[0] == sizes[1] == self._size > 1
        self._is_square |= is_square
        # In a square batch, a vector of indices may as well be positions that all samples share.
        fits = sizes[axis] == self._size and not (self._is_square and x.ndim == 1)
        if not is_square:
            self._fits[module] += 1 if fits else -1
        # A layer whose input seldom fits does so by chance, as an expert's or a time-first one's.
        if not fits or self._fits[module] < 0:
            raise UnstorableError(NO_BATCH_AXIS)
        if is_square and wanted is None and not self._fits[module]:
            self._problems.note(_SQUARE, names)
        return axis
