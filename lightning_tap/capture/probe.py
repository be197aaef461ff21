"""Running the user's probe so that training can't tell."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tap._compat.modules import buffer_table
from lightning_tap.capture import generators
from lightning_tap.errors import warn


def can_run(model: nn.Module) -> bool:
    """Say whether a probe would leave the model as it is, and warn if not."""
    if is_lazy := any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        warn("A probe is skipped, since it would make the weights of the model's lazy layers")
    return not is_lazy


def run(
    probe: Callable[[Any], Any], model: nn.Module, precision: AbstractContextManager[object]
) -> Any:
    """Run a probe. Return its loss, if it gives one number or a mapping with a "loss"."""
    with _sealed_off(model), precision:
        result = probe(model)
    loss = result.get("loss") if isinstance(result, Mapping) else result
    return loss if isinstance(loss, float) or getattr(loss, "ndim", None) == 0 else None


@contextmanager
def _sealed_off(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode without gradients, and afterwards undo all that the block did.

    A forward pass can change a model even in eval mode: a quantization observer updates its
    buffers, and a layer may count its calls or grow a cache.
    """
    with ExitStack() as undo:
        for module in model.modules():
            for table in (vars(module), buffer_table(module)):
                undo.callback(_refill, table, dict(table))
            # Not `eval()`, which some LoRA layers override to merge their weights, with rounding.
            module.training = False
        for buffer in model.buffers():
            undo.callback(_put_back, buffer, buffer.detach().clone())
        undo.enter_context(generators.forked(model))
        undo.enter_context(torch.no_grad())
        # Autocast would hand training the weights that it has cast here, without their gradients.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # After a second batch shape, torch.compile would switch to other kernels for training too.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _refill(table: dict[str, object], before: dict[str, object]) -> None:
    table.update(before)
    for key in table.keys() - before.keys():
        del table[key]


def _put_back(buffer: Tensor, before: Tensor) -> None:
    if buffer.shape == before.shape and buffer.is_contiguous():
        buffer.data.copy_(before)
    else:  # an observer resizes its buffers, and one that is expanded can't be written to
        buffer.data = before
