"""Collecting the shares of one backward pass, and turning them into norms."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_tap.capture.sample_norms.shares import Share, project, squared_norms

_TOLERANCE, _HALF_TOLERANCE = 5e-3, 5e-2  # The first allows for TF32.


class BackwardPass:
    """By a parameter's name, each sample's squared norm. Gradients still carry `scale`."""

    def __init__(self, is_checked: bool) -> None:
        self.scale: Tensor | None = None
        self.batch_size: int | None = None
        self.reached: dict[str, int] = {}
        """The parameters that got a gradient, each with its number of elements."""
        self.shares: dict[str, list[Share]] = defaultdict(list)
        self.squares: dict[str, Tensor] = {}
        self.check = SumCheck() if is_checked else None

    def reduce(self, name: str) -> None:
        """Compute a parameter's norms from all its shares, and let go of those."""
        shares = self.shares.pop(name)
        self.squares[name] = squared_norms(shares, self.batch_size or 0, self.reached[name])
        if self.check:
            for share in shares:
                self.check.add(name, share.total().neg())

    def norms(self, names: Iterable[str]) -> Tensor | None:
        """Return each sample's norm over some parameters, or None if none of them has norms."""
        squares = [self.squares[name] for name in names if name in self.squares]
        if not squares:
            return None
        device = squares[0].device
        norms = torch.stack([each.to(device) for each in squares]).sum(0).sqrt_().float()
        return norms if self.scale is None else norms / self.scale.to(device)


class SumCheck:
    """Tests that the samples' shares add up to the gradient that autograd computed.

    They don't if a parameter is also used outside its layer, or if a layer does something other
    than its type suggests.
    """

    def __init__(self) -> None:
        self._differences: dict[str, Tensor] = {}
        self._allowed: dict[str, Tensor] = {}

    def add(self, name: str, gradient: Tensor) -> None:
        """Take autograd's gradient, or the negative of a share of it."""
        projected = project(gradient)
        self._differences[name] = self._differences.get(name, 0) + projected
        self._allow(name, _tolerance(gradient) * projected.norm())

    def allow_rounding(self, name: str, gradient: Tensor, x: Tensor | None) -> None:
        """Allow for rounding in proportion to a call's terms, whose sum may be far smaller."""
        size = torch.linalg.vector_norm(gradient, dtype=_wide(gradient))
        if x is not None:  # A weight's terms are products of the two.
            size = size * torch.linalg.vector_norm(x, dtype=_wide(x)) / len(x.flatten(0, -2)) ** 0.5
        self._allow(name, _tolerance(gradient) * size)

    def _allow(self, name: str, error: Tensor) -> None:
        self._allowed[name] = self._allowed.get(name, 0) + error

    def excesses(self, names: list[str]) -> Tensor:
        """Return for each parameter a number that is above 0 if its shares don't add up."""
        excesses = [self._differences[name].norm() - self._allowed[name] for name in names]
        return torch.stack([excess.sign().float().to(excesses[0].device) for excess in excesses])


def _tolerance(tensor: Tensor) -> float:
    return _HALF_TOLERANCE if tensor.element_size() < 4 else _TOLERANCE


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
