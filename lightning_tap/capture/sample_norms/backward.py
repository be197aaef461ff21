"""Collecting the shares of one backward pass, and turning them into norms."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lightning_tap.capture.sample_norms.shares import Share, project, squared_norms
from lightning_tap.tensors.values import UnstorableError

_TOLERANCE, _HALF_TOLERANCE = 5e-3, 5e-2  # The first allows for TF32.


class BackwardPass:
    """By a parameter's name, each sample's squared norm. Gradients still carry `scale`."""

    def __init__(self, is_checked: Callable[[str], bool]) -> None:
        self.scale: Tensor | None = None
        self.batch_size: int | None = None
        self.reached: dict[str, int] = {}
        """The parameters that got a gradient, each with its number of elements."""
        self.shares: dict[str, list[Share]] = defaultdict(list)
        self.squares: dict[str, Tensor] = {}
        self.check = SumCheck(is_checked)

    def reduce(self, name: str) -> None:
        """Compute a parameter's norms from all its shares, and let go of those."""
        shares = self.shares.pop(name)
        if name in self.squares:
            raise UnstorableError("the layer ran more often during backward than before it")
        self.squares[name] = squared_norms(shares, self.batch_size or 0, self.reached[name])
        if self.check.wants(name):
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

    def __init__(self, wants: Callable[[str], bool]) -> None:
        self.wants = wants
        """Says whether a parameter is checked in this pass."""
        # These are added up only at the end, since they may come from several CUDA streams.
        self._terms: dict[str, list[Tensor]] = defaultdict(list)
        self._allowed: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, gradient: Tensor) -> None:
        """Take autograd's gradient, or the negative of a share of it."""
        if self.wants(name):
            self._terms[name].append(projected := project(gradient))
            self._allowed[name].append(_tolerance(gradient) * projected.norm())

    def allow_rounding(self, name: str, gradient: Tensor, x: Tensor | None) -> None:
        """Allow for rounding in proportion to a call's terms, whose sum may be far smaller."""
        if not self.wants(name):
            return
        size = torch.linalg.vector_norm(gradient, dtype=_wide(gradient))
        if x is not None:  # A weight's terms are products of the two.
            size = size * torch.linalg.vector_norm(x, dtype=_wide(x)) / len(x.flatten(0, -2)) ** 0.5
        self._allowed[name].append(_tolerance(gradient) * size)

    def excesses(self, names: list[str]) -> Tensor:
        """Return for each parameter a number that is above 0 if its shares don't add up."""
        excesses = [_sum(self._terms[name]).norm() - _sum(self._allowed[name]) for name in names]
        return torch.stack([excess.sign().float().to(excesses[0].device) for excess in excesses])


def _sum(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _tolerance(tensor: Tensor) -> float:
    return _HALF_TOLERANCE if tensor.element_size() < 4 else _TOLERANCE


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
