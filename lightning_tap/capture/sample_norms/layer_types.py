"""The types of layer whose gradients can be split by sample, and how each is split.

Reading `module.weight` can run code, such as a step of spectral norm's power iteration or a weight
dropout, and so change training. Parameters are therefore taken from the module's own table.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_tap._compat.modules import own_parameters
from lightning_tap.capture.sample_norms.shares import (
    Convolution,
    OuterProducts,
    SampleRows,
    Share,
    widen,
)

PARAMETERS = ("weight", "bias")
"""The parameters that these layers have."""


class LayerType(NamedTuple):
    """How to get the shares of a layer's weight and bias, with the samples along axis 0."""

    weight: Callable[[Any, Tensor, Tensor], Share]
    """Takes the module, its input and the gradient of its output."""
    feature_axes: Callable[[Any], int]
    """How many of the input's last axes belong to one token or image."""
    is_channels_first: bool = False
    is_matmul: bool = False
    """Whether autocast lowers the input's precision."""

    def leading_sizes(self, module: nn.Module, x: Tensor) -> torch.Size:
        """Return the sizes of the input's first axes, one of which may be the batch's."""
        count = max(0, x.ndim - self.feature_axes(module))
        return x.shape[: min(count, 1) if self.is_channels_first else count]

    def keep_input(self, module: nn.Module, x: Tensor) -> Tensor:
        """Return the input to keep until backward: a copy, unless autograd forbids changing it."""
        is_saved = x.is_contiguous() and vars(module).get("padding_mode", "zeros") == "zeros"
        if self.weight is _rms_norm:  # It is made of several ops, which may save other tensors.
            is_saved &= x.requires_grad and x.element_size() > 2
        x, device = x.detach(), x.device.type
        if x.is_floating_point() and torch.is_autocast_enabled(device):
            if self.is_matmul and x.dtype is not torch.float64:
                return x.to(torch.get_autocast_dtype(device), copy=not is_saved)
            is_saved &= x.element_size() > 2
        return x if is_saved else x.clone()

    def bias(self, module: Any, gradient: Tensor) -> Share:
        """Return the share of the bias."""
        if self.is_channels_first:
            return _sum_pixels(gradient)
        return _sum_tokens(gradient, own_parameters(module)["bias"].numel())


def _weight_shape(module: nn.Module) -> torch.Size:
    return torch.Size(own_parameters(module)["weight"].shape)


def _tokens(values: Tensor, features: int) -> Tensor:
    return values.reshape(len(values), -1, features)


def _sum_tokens(values: Tensor, features: int) -> Share:
    dtype = torch.promote_types(values.dtype, torch.float32)
    return SampleRows(_tokens(values, features).sum(1, dtype=dtype))


def _sum_pixels(values: Tensor) -> Share:
    dtype = torch.promote_types(values.dtype, torch.float32)
    return SampleRows(values.reshape(*values.shape[:2], -1).sum(2, dtype=dtype))


def _outer_products(left: Tensor, right: Tensor) -> Share:
    height = left.shape[-1]
    return OuterProducts(_tokens(left, height), _tokens(right, right.shape[-1]), height)


def _embedding(module: nn.Embedding, indices: Tensor, gradient: Tensor) -> Share:
    indices, gradient = indices.reshape(len(indices), -1), _tokens(gradient, module.embedding_dim)
    if module.padding_idx is not None:
        gradient = gradient.masked_fill((indices == module.padding_idx)[..., None], 0)
    return OuterProducts(indices.long(), gradient, module.num_embeddings)


def _convolution(module: Any, x: Tensor, gradient: Tensor) -> Share:
    padding = module.padding
    if module.transposed:
        x, gradient = gradient, x
    elif isinstance(padding, str) or module.padding_mode != "zeros":
        mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
        x, padding = functional.pad(x, list(_pad_widths(module)), mode), (0,) * (x.ndim - 2)
    geometry = (module.stride, padding, module.dilation, module.groups)
    return Convolution(x, gradient, _weight_shape(module), *geometry)


def _pad_widths(module: Any) -> Iterator[int]:
    """Yield the padding before and after each axis, from the last, as `functional.pad` takes it."""
    for axis in reversed(range(len(module.kernel_size))):
        if module.padding == "same":
            width = module.dilation[axis] * (module.kernel_size[axis] - 1)
        else:
            width = 0 if module.padding == "valid" else 2 * module.padding[axis]
        yield from (width // 2, width - width // 2)


def _layer_norm(module: nn.LayerNorm, x: Tensor, gradient: Tensor) -> Share:
    normalized = functional.layer_norm(widen(x), module.normalized_shape, eps=module.eps)
    return _sum_tokens(normalized.mul_(gradient), math.prod(module.normalized_shape))


def _rms_norm(module: Any, x: Tensor, gradient: Tensor) -> Share:
    shape, attributes = _weight_shape(module), vars(module)
    epsilon = attributes.get("variance_epsilon", attributes.get("eps"))
    normalized = functional.rms_norm(widen(x), shape, eps=epsilon)
    return _sum_tokens(normalized.mul_(gradient), shape.numel())


def _group_norm(module: nn.GroupNorm, x: Tensor, gradient: Tensor) -> Share:
    normalized = functional.group_norm(widen(x), module.num_groups, eps=module.eps)
    return _sum_pixels(normalized.mul_(gradient))


_LINEAR = LayerType(
    lambda _, x, gradient: _outer_products(gradient, x), lambda _: 1, is_matmul=True
)
_TRANSPOSED_LINEAR = _LINEAR._replace(weight=lambda _, x, gradient: _outer_products(x, gradient))
_CONVOLUTION = LayerType(_convolution, lambda module: len(module.kernel_size) + 1, True, True)
_RMS_NORM = LayerType(_rms_norm, lambda module: len(_weight_shape(module)))
_BY_FORWARD: dict[object, LayerType] = {
    nn.Linear.forward: _LINEAR,
    nn.Embedding.forward: LayerType(_embedding, lambda _: 0),
    nn.LayerNorm.forward: LayerType(_layer_norm, lambda module: len(module.normalized_shape)),
    nn.RMSNorm.forward: _RMS_NORM,
    nn.GroupNorm.forward: LayerType(_group_norm, lambda _: 1, is_channels_first=True),
    **{cls.forward: _CONVOLUTION for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d)},
    **{
        cls.forward: _CONVOLUTION
        for cls in (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    },
}


def layer_type(module: nn.Module) -> LayerType | None:
    """Return a module's type, or None. A subclass with a `forward` of its own may do anything."""
    forward, attributes = type(module).forward, vars(module)
    if attributes.get("scale_grad_by_freq"):  # It divides by counts in the whole batch.
        return None
    if known := _BY_FORWARD.get(forward):
        return known
    owner = getattr(forward, "__qualname__", "").removesuffix(".forward")
    if owner == "Conv1D" and "nf" in attributes:  # This is GPT-2's linear layer.
        return _TRANSPOSED_LINEAR
    # Most language models define an RMSNorm of their own, which differs only in its rounding.
    is_rms_norm = owner.endswith(("RMSNorm", "T5LayerNorm"))
    has_weight = own_parameters(module).get("weight") is not None
    has_epsilon = "eps" in attributes or "variance_epsilon" in attributes
    return _RMS_NORM if is_rms_norm and has_weight and has_epsilon else None
