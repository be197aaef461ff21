"""A stand-in for a device such as MPS or XPU, on which only `.cpu()` can be trusted."""

import sys

import torch
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves

_FACTS = {"__get__", "__hash__", "__len__", "numel", "size", "stride", "dim", "element_size"}
_FACTS |= {"is_floating_point", "is_complex", "is_contiguous", "storage_offset"}
_HARMLESS = {
    *_FACTS,
    "__set__",
    "detach",
    "movedim",
    "register_hook",
    "register_post_accumulate_grad_hook",
}
_FORWARDERS = ("torch._tensor", "torch.overrides", "torch.functional", "torch.nn.functional")


class OtherDevice(TorchFunctionMode):
    """To the package, each tensor claims to be on MPS unless it comes from `.cpu()` or its own ops.

    Attributes:
        ops: The package's ops that read or wrote a tensor on that device, each with its place.
        copies: How many tensors the package has moved to the host.
    """

    def __init__(self):
        super().__init__()
        self.ops, self.copies, self._host = set(), 0, {}

    def backward(self, loss):
        """As `loss.backward()`, which would turn this mode off inside the hooks."""
        run = torch.autograd._engine_run_backward
        ones = (torch.ones_like(loss),)
        run((loss,), ones, False, False, (), allow_unreachable=True, accumulate_grad=True)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1)
        while caller.f_globals["__name__"] in _FORWARDERS:
            caller = caller.f_back
        if not caller.f_globals["__name__"].startswith("lightning_tap"):
            return function(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_on_device = not all(map(self._is_on_host, tensors))
        name = resolve_name(function) or function.__name__
        if is_on_device and name in ("torch.Tensor.device.__get__", "torch.Tensor.is_cpu.__get__"):
            return torch.device("mps") if "device" in name else False
        result = function(*args, **kwargs or {})
        if is_on_device and name == "torch.Tensor.cpu":
            result, is_on_device, self.copies = result.clone(), False, self.copies + 1
        if not is_on_device:
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor):
                    self._host[id(each.untyped_storage())] = each.untyped_storage()
        elif function.__name__ not in _HARMLESS:
            self.ops.add(f"{name} in {caller.f_code.co_qualname}")
        return result

    def _is_on_host(self, tensor):
        storage = tensor.untyped_storage()
        return id(storage) in self._host or not storage.resizable()  # as NumPy's memory is not
