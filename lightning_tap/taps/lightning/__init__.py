"""`ActivationTap`, and all that knows of Lightning."""

from lightning_tap.taps.lightning.tap import ActivationTap

__all__ = ["ActivationTap"]
