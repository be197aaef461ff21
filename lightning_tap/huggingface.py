"""`TapCallback`, for the Trainer of transformers. Only this module needs that package."""

from lightning_tap.taps.transformers.tap import TapCallback

__all__ = ["TapCallback"]
