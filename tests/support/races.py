"""Finds races between the simulated GPU's CUDA streams, among all of torch's ops.

The ops really run at once, on the CPU. But each counts as a kernel on the current CUDA stream, and
two kernels are ordered only by their CUDA stream or by events. So a race is found whenever a GPU
could lose it, and not only when it does.
"""

import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_tap._compat import torch_api


class Memory:
    """A tensor's storage: the CUDA stream that owns it, and each one's latest use of it."""

    def __init__(self, owner):
        self.owner = owner
        self.writes, self.uses = {}, {}


class RaceFinder(TorchDispatchMode):
    """`races` describes each race among the ops that run within `with finder:`."""

    def __init__(self, monkeypatch, gpu):
        super().__init__()
        self.gpu, self.races = gpu, []
        self.memories, self.freed = {}, []
        # The tap hides its ops from dispatch modes, but this one stands for the device.
        monkeypatch.setattr(torch_api, "dispatch_mode_count", lambda: 0)
        monkeypatch.setattr(torch_api, "disable_dispatch_modes", nullcontext)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.is_view or torch.is_inference_mode_enabled():  # as the simulated queues' ops are
            return result
        stream = self.gpu.current_stream()
        stream.clock[stream] += 1
        changed = [
            value
            for value, argument in zip(args, op._schema.arguments, strict=False)
            if argument.alias_info and argument.alias_info.is_write
        ]
        # The allocator gives freed memory to the next kernel of the CUDA stream that owns it.
        for memory in [memory for memory in self.freed if memory.owner is stream]:
            self.freed.remove(memory)
            self.require(stream, memory.uses, f"{op} may reuse memory that is still used by")
        for memory in self.memories_of((args, kwargs), stream):
            self.require(stream, memory.writes, f"{op} may read before")
            memory.uses[stream] = stream.clock[stream], op
        for memory in self.memories_of((changed, result), stream):
            self.require(stream, memory.uses, f"{op} may write before")
            memory.writes[stream] = memory.uses[stream] = stream.clock[stream], op
        return result

    def require(self, stream, earlier, words):
        late = [op for other, (time, op) in earlier.items() if stream.clock[other] < time]
        self.races += [f"{words} {op}" for op in late]

    def memories_of(self, values, stream):
        for tensor in tree_leaves(values):
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                storage = tensor.untyped_storage()
                if id(storage) not in self.memories:
                    self.memories[id(storage)] = Memory(stream)
                    weakref.finalize(storage, self.free, id(storage))
                yield self.memories[id(storage)]

    def free(self, key):
        self.freed.append(self.memories.pop(key))

    def wait(self, stream, other):
        """As `stream.wait_stream(other)`."""
        event = self.gpu.new_event()
        event.record(other)
        stream.wait_event(event)

    @contextmanager
    def on_side_stream(self, side):
        """Run a block on another CUDA stream, after what is queued on the default one."""
        self.wait(side, self.gpu.default)
        with self.gpu.on(side):
            yield

    def accumulate_on(self, side, model):
        """Run the hooks of a model's parameters on a side CUDA stream, as under Lightning's DDP.

        As autograd does, that one waits for each gradient, and the pass waits for it at its end.
        Hooks run in the order of their registration, so call this before the tap comes.
        """

        gradients = []  # Autograd keeps their memory for the side CUDA stream.

        def enter(gradient):
            gradients.append(gradient)
            self.wait(side, self.gpu.default)
            self.gpu.local.stream = side

        def leave(_):
            self.gpu.local.stream = self.gpu.default

        for parameter in model.parameters():
            parameter.register_hook(enter)
            parameter.register_post_accumulate_grad_hook(leave)

        def backward(loss):
            def join(_):
                torch_api.after_backward(lambda: self.wait(self.gpu.default, side))

            loss.register_hook(join)
            loss.backward()
            gradients.clear()

        return backward
