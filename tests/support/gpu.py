"""A simulated GPU, in place of the lowest calls in `transfer.Cuda`.

Its CUDA streams are queues. Nothing in them runs when it is queued: at each call a few ops run,
from queues picked at random, held back by events alone. So whatever order a real GPU could choose,
some seed chooses. A GPU can also hang, run out of memory, and die.
"""

import random
import threading
import time
import weakref
from collections import Counter, deque
from contextlib import contextmanager

import numpy as np
import torch

from lightning_tap.write import transfer

GARBAGE = 0xAB


class Stream:
    def __init__(self, world):
        self.world = world
        self.queue = deque()
        self.clock = Counter()  # for each CUDA stream, how many of its kernels this one follows
        with world.lock:
            world.streams.append(self)

    def enqueue(self, op, after=None):
        self.world.note_call()
        with self.world.lock:
            self.queue.append((op, after))
            for _ in range(self.world.random.choice(self.world.paces)):
                self.world.run_one()

    def wait_event(self, event):
        if event.recorded:  # as in CUDA, waiting for an unrecorded event does nothing
            self.clock |= event.clock
            self.enqueue(lambda: None, after=event)


class Event:
    def __init__(self, world):
        self.world = world
        self.recorded = self.passed = False

    def record(self, stream):
        self.recorded, self.clock = True, stream.clock.copy()
        stream.enqueue(lambda: setattr(self, "passed", True))

    def query(self):
        self.world.note_call()
        self.world.synchronizing_threads.add(threading.current_thread())
        with self.world.lock:
            for _ in range(self.world.random.choice([0, 1, 4, 1000])):
                if self.passed or not self.world.run_one():
                    break
            return self.passed or not self.recorded

    def synchronize(self):
        self.world.synchronizing_threads.add(threading.current_thread())
        time.sleep(0.0005)  # the other threads go on queueing meanwhile
        with self.world.lock:
            while self.recorded and not self.passed:
                assert self.world.run_one(), "the CUDA streams wait for each other"


class Block:
    """Device memory of the caching allocator, which belongs to the CUDA stream that asked for it.

    It is handed out again as soon as its last tensor is gone, whatever is still queued, unless
    `record_stream` named a CUDA stream that has yet to catch up.
    """

    def __init__(self, size, stream):
        self.memory = np.full(size, GARBAGE, np.uint8)
        self.stream = stream
        self.users, self.events = [], []

    def lend(self):
        view = self.memory.view()
        self.lent = weakref.ref(view)  # it lives as long as any tensor on it
        return torch.from_numpy(view)

    def is_free(self):
        if self.lent() is not None:
            return False
        while self.users:
            self.events.append(Event(self.stream.world))
            self.events[-1].record(self.users.pop())
        return all(event.passed for event in self.events)


class World:
    """All simulated GPUs. With `for_cpu`, ordinary CPU tensors count as on one of them."""

    def __init__(self, monkeypatch, seed, for_cpu=True):
        self.random = random.Random(seed)
        self.paces = self.random.choice([(0,), (0, 0, 0, 1), (0, 1, 2)])
        self.lock = threading.RLock()
        self.streams = []
        self.gpus = {}
        self.synchronizing_threads = set()
        self.calling_threads = set()
        self.is_dead = False
        self.free_bytes = float("inf")
        self.allocations = {"device": [], "pinned": []}
        simulated = ("cuda", "cpu") if for_cpu else ("cuda",)
        monkeypatch.setattr(
            transfer, "runtime_for", lambda d: self.gpu(d) if d.type in simulated else None
        )

    def gpu(self, device="cpu"):
        device = torch.device(device)
        if device not in self.gpus:
            self.gpus[device] = Gpu(self)
        return self.gpus[device]

    def note_call(self):
        self.calling_threads.add(threading.current_thread().name)
        if self.is_dead:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    def run_one(self):
        ready = [s for s in self.streams if s.queue and (not s.queue[0][1] or s.queue[0][1].passed)]
        if ready:
            op, _ = self.random.choice(ready).queue.popleft()
            with torch.inference_mode():
                op()
        return bool(ready)


class Gpu:
    def __init__(self, world):
        self.world = world
        self.default = Stream(world)
        self.local = threading.local()
        self.blocks = []
        self.side_streams = {}

    @contextmanager
    def on(self, stream):
        """As `torch.cuda.stream`."""
        before, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = before

    def enter_thread(self):
        pass

    def current_stream(self):
        return getattr(self.local, "stream", self.default)

    def new_stream(self):
        return Stream(self.world)

    def side_stream(self, purpose):
        with self.world.lock:
            return self.side_streams.get(purpose) or self.side_streams.setdefault(
                purpose, self.new_stream()
            )

    def hang(self):
        """Block the current CUDA stream, as a collective does. Return what would end that."""
        peer = Event(self.world)
        self.current_stream().enqueue(lambda: None, after=peer)
        return lambda: setattr(peer, "passed", True)

    def new_event(self):
        return Event(self.world)

    def is_capturing(self):
        return False

    def multiplies_into_float32(self, dtype):
        return False

    def allocate_pinned(self, size):
        self.world.note_call()
        self.world.allocations["pinned"].append(size)
        return torch.full((size,), GARBAGE, dtype=torch.uint8)

    def release_pinned(self):
        pass

    def launch(self, kernel, target, *inputs):
        assert not target.is_inference() or torch.is_inference_mode_enabled()
        # Later changes to an input would be queued behind this kernel, so it sees today's values.
        frozen = [x if x is None else x.as_subclass(torch.Tensor).clone() for x in inputs]
        self.current_stream().enqueue(lambda: kernel(target, *frozen))

    def copy_many(self, targets, sources):
        frozen = [source.clone() for source in sources]
        self.current_stream().enqueue(lambda: torch._foreach_copy_(targets, frozen))

    def copy_to_host(self, target, source, stream):
        stream.enqueue(lambda: target.copy_(source))

    def settled(self):
        return self

    def allocate_on(self, size, stream):
        with self.world.lock:
            for block in self.blocks:
                if block.stream is stream and len(block.memory) == size and block.is_free():
                    return block.lend()
            if size > self.world.free_bytes:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            self.world.free_bytes -= size
            self.world.allocations["device"].append(size)
            self.blocks.append(block := Block(size, stream))
            # The allocator hands out memory that its last owner's kernels may still write to.
            stream.enqueue(lambda: block.memory.fill(GARBAGE))
            return self.blocks[-1].lend()

    def copy_to_device(self, target, source, stream):
        address = self.address_of(target)
        stream.enqueue(lambda: address.copy_(source))

    def keep_for(self, tensor, stream):
        with self.world.lock:
            if block := self.block_of(tensor):
                block.users.append(stream)

    def gather(self, source, rows):
        out = torch.empty((len(rows), *source.shape[1:]), dtype=source.dtype)
        address = self.address_of(rows)
        self.current_stream().enqueue(lambda: torch.index_select(source, 0, address, out=out))
        return out

    def block_of(self, tensor):
        return next((b for b in self.blocks if b.memory.ctypes.data == tensor.data_ptr()), None)

    def address_of(self, tensor):
        """Return a tensor's memory as a queued kernel has it: without keeping it allocated."""
        if not (block := self.block_of(tensor)):
            return tensor
        return torch.from_numpy(block.memory).view(tensor.dtype).view(tensor.shape)

    def read_later(self, tensor):
        """Queue a kernel that copies a tensor, as training would, and return the copy."""
        copy, address = torch.empty_like(tensor), self.address_of(tensor)
        self.current_stream().enqueue(lambda: copy.copy_(address))
        return copy

    def synchronize(self):
        with self.world.lock:
            while self.world.run_one():
                pass


def pretend_on(device, tensor):
    """Return a CPU tensor that says that it is on another device."""
    claims = {"device": torch.device(device), "is_cpu": False}
    return tensor.as_subclass(type("Elsewhere", (torch.Tensor,), claims))
