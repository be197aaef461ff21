"""What one call of a layer adds to a parameter's gradient, split by sample.

A weight's gradient for each sample would take the batch size times the weight's memory. So a share
is kept as the two tensors that it is made of, and the norms are computed a few samples at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional, grad

from lightning_tap.write import transfer

_TEMPORARY = 1 << 24  # The most elements in a temporary tensor, unless one sample needs more.
_WEIGHT_GRADIENT: dict[int, Callable[..., Tensor]] = {
    3: grad.conv1d_weight,
    4: grad.conv2d_weight,
    5: grad.conv3d_weight,
}


class Share(Protocol):
    """A parameter's gradient from one call, for each sample of the batch."""

    def per_sample(self, samples: slice) -> Tensor:
        """Return the gradients of some samples, each as a flat row."""

    def total(self) -> Tensor:
        """Return the gradient of the whole batch."""


@dataclass
class SampleRows:
    """The share of a small parameter, such as a bias, with a row for each sample."""

    rows: Tensor

    def per_sample(self, samples: slice) -> Tensor:
        return self.rows[samples].flatten(1)

    def total(self) -> Tensor:
        return self.rows.sum(0)


@dataclass
class OuterProducts:
    """The share of a matrix: for each sample, the sum over its tokens of `left` times `right`.

    Both are [samples, tokens, features]. For an embedding, `left` is [samples, tokens] and holds
    indices, which stand for one-hot vectors of `height` features.
    """

    left: Tensor
    right: Tensor
    height: int

    @property
    def is_lookup(self) -> bool:
        return self.left.ndim == 2

    def per_sample(self, samples: slice) -> Tensor:
        return _matmul(self.left[samples].mT, self.right[samples]).flatten(1)

    def total(self) -> Tensor:
        left, right = self.left.flatten(0, 1), self.right.flatten(0, 1)
        if not self.is_lookup:
            return _matmul(left.T[None], right[None])[0]
        right = widen(right)
        return right.new_zeros(self.height, right.shape[1]).index_add_(0, left, right)

    def dot(self, other: "OuterProducts", samples: slice) -> Tensor:
        """Return each sample's dot product of two shares, without making either gradient."""
        if self.is_lookup and not other.is_lookup:
            return other.dot(self, samples)
        ours, theirs = self.left[samples], other.left[samples]
        if self.is_lookup:
            lefts = ours[:, :, None] == theirs[:, None]
        elif other.is_lookup:
            lefts = ours.gather(2, theirs[:, None].expand(-1, ours.shape[1], -1))
        else:
            lefts = _matmul(ours, theirs.mT)
        return _matmul(self.right[samples], other.right[samples].mT).mul_(lefts).sum((1, 2))


@dataclass
class Convolution:
    """The share of a kernel. A transposed convolution has its input and gradient swapped."""

    input: Tensor
    gradient: Tensor
    shape: torch.Size
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def per_sample(self, samples: slice) -> Tensor:
        # As groups of one convolution, the samples get a kernel each.
        inputs, gradients = self.input[samples], self.gradient[samples]
        count = len(inputs)
        kernels = self._kernels(inputs.flatten(0, 1)[None], gradients.flatten(0, 1)[None], count)
        return kernels.reshape(count, -1)

    def total(self) -> Tensor:
        return self._kernels(self.input, self.gradient, 1)

    def _kernels(self, inputs: Tensor, gradients: Tensor, count: int) -> Tensor:
        shape = (count * self.shape[0], *self.shape[1:])
        geometry = (self.stride, self.padding, self.dilation, count * self.groups)
        return _WEIGHT_GRADIENT[len(shape)](widen(inputs), shape, widen(gradients), *geometry)


def squared_norms(shares: Sequence[Share], batch_size: int, numel: int) -> Tensor:
    """Return for each sample the squared norm of the sum of a parameter's shares."""
    products = [share for share in shares if isinstance(share, OuterProducts)]
    if len(products) == len(shares) and _prefers_dot_products(products, numel):
        tokens = max(share.right.shape[1] for share in products)
        return _in_chunks(lambda part: _by_dot_products(products, part), batch_size, tokens**2)
    return _in_chunks(lambda part: _by_gradients(shares, part), batch_size, numel)


def _prefers_dot_products(shares: Sequence[OuterProducts], numel: int) -> bool:
    """Compare the multiplications that the two methods take. Short sequences favor this one."""
    tokens, height = sum(share.right.shape[1] for share in shares), shares[0].height
    return any(share.is_lookup for share in shares) or tokens * (height + numel / height) < numel


def _by_dot_products(shares: Sequence[OuterProducts], samples: slice) -> Tensor:
    terms = [share.dot(share, samples) for share in shares]
    terms += [2 * one.dot(other, samples) for one, other in combinations(shares, 2)]
    return sum(terms[1:], terms[0]).clamp_min(0)  # Rounding can take a sum near 0 below it.


def _by_gradients(shares: Sequence[Share], samples: slice) -> Tensor:
    gradients = shares[0].per_sample(samples)
    for share in shares[1:]:
        gradients = gradients + share.per_sample(samples)
    return torch.linalg.vector_norm(gradients, dim=1).square_()


def _in_chunks(compute: Callable[[slice], Tensor], batch_size: int, per_sample: int) -> Tensor:
    size = max(1, _TEMPORARY // max(1, per_sample))
    chunks = [compute(slice(start, start + size)) for start in range(0, batch_size, size)]
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def widen(tensor: Tensor) -> Tensor:
    """Return a tensor in at least float32."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply batches of matrices. The result is at least float32, as float16 would overflow."""
    cuda = transfer.runtime_for(left.device) if left.dtype is right.dtype else None
    if cuda and cuda.multiplies_into_float32(left.dtype):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(widen(left), widen(right))


def project(gradient: Tensor) -> Tensor:
    """Sum up a gradient in a few numbers that are linear in it and have about its norm."""
    rows = widen(gradient.to_dense()).reshape(-1)
    rows = functional.pad(rows, (0, -len(rows) % 64)).view(-1, 64)
    # Weights with no pattern: even ones would miss a gradient whose entries add up to zero.
    weights = torch.arange(len(rows), device=rows.device, dtype=rows.dtype).mul_(2.4).cos_()
    return weights @ rows
