"""Reading a `GradScaler` without waiting for the GPU, as its public methods would."""

from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_tap._compat import needed_for

_FEATURE = "Recording under a GradScaler"


@needed_for(_FEATURE)
def current_scale(scaler: GradScaler) -> Tensor | None:
    """Return the live scale with one axis, or None if the scaler is off or has scaled nothing."""
    return scaler._scale.reshape(1) if scaler.is_enabled() and scaler._scale is not None else None


@needed_for(_FEATURE)
def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Say whether the scaler has taken the scale out of an optimizer's gradients."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


@needed_for(_FEATURE)
def state_dict(scaler: GradScaler) -> dict[str, Any]:
    """As `scaler.state_dict()`, but the two entries that change stay tensors."""
    scale, tracker = scaler._scale, scaler._growth_tracker
    return {
        "scale": scaler._init_scale if scale is None else scale,
        "growth_factor": scaler.get_growth_factor(),
        "backoff_factor": scaler.get_backoff_factor(),
        "growth_interval": scaler.get_growth_interval(),
        "_growth_tracker": scaler._init_growth_tracker if tracker is None else tracker,
    }
