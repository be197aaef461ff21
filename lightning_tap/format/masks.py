"""How the masks of the rule key `mask` are stored, and which tensors they apply to."""

from collections.abc import Sequence

MASKS = "masks"
"""The key in a marker's `extra` of a mapping from each mask to the streams that it applies to."""

MASK_PREFIX = "mask@"
"""With the mask's path in the batch, this names the structure that holds it, as booleans."""


def fits(mask_shape: Sequence[int], shape: Sequence[int]) -> bool:
    """Say whether a mask applies to a tensor, whose batch axis must come first."""
    return len(mask_shape) > 0 and tuple(shape[: len(mask_shape)]) == tuple(mask_shape)


def is_attention_mask(path: str) -> bool:
    """Say whether a path in a batch is that of the padding's mask, as transformers names it."""
    return path.rpartition(".")[2] == "attention_mask"
