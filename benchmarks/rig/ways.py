"""The ways of recording, each as a careful user would write it."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache

import tensorstore
import torch
from tensordict import MemoryMappedTensor, TensorDict

from lightning_tap import Recorder, open_run
from rig.jobs import KINDS

BLOSC = {"cname": "lz4", "clevel": 5, "shuffle": "bitshuffle"}  # as the tap's `fast`
STEPS_IN_FLIGHT = 8


class NoRecording:
    """A way is made, sees each step, and is closed. If it stores, `read` gives a tensor back."""

    read = None
    syncs = False

    def __init__(self, job, model, folder):
        self.job, self.folder = job, folder

    @contextmanager
    def step(self):
        yield

    def note(self, loss):
        pass

    def storage_wait_seconds(self):
        return 0.0

    def close(self):
        pass


class Hooks(NoRecording):
    """Calls `take` with each output and each gradient, and `end_step` after a step that is due."""

    def __init__(self, job, model, folder):
        super().__init__(job, model, folder)
        self.count = self.number = 0  # of all steps, and of those that were due
        for layer in job.layers:
            model.get_submodule(layer).register_forward_hook(self._hook(layer))

    def _hook(self, layer):
        names = [f"{kind}/{layer}" for kind in KINDS]

        def hook(module, inputs, output):
            if not self.count % self.job.every:
                self.take(names[0], output.detach())
                output.register_hook(lambda gradient: self.take(names[1], gradient))

        return hook

    @contextmanager
    def step(self):
        yield
        if not self.count % self.job.every:
            self.end_step()
            self.number += 1
        self.count += 1

    def end_step(self):
        pass


class CopyOnly(Hooks):
    def __init__(self, *given):
        super().__init__(*given)
        self.buffers = {}

    def take(self, name, tensor):
        if name not in self.buffers:
            self.buffers[name] = torch.empty_like(tensor)
        self.buffers[name].copy_(tensor)


class BlockingSave(Hooks):
    def __init__(self, *given):
        super().__init__(*given)
        self.tensors = {}
        self.load = lru_cache(1)(lambda number: torch.load(self.folder / f"{number}.pt", mmap=True))

    def take(self, name, tensor):
        self.tensors[name] = tensor.clone()  # or a later in-place op could change it

    def end_step(self):
        tensors, self.tensors = self.tensors, {}
        self.save(tensors, self.folder / f"{self.number}.pt")

    save = staticmethod(torch.save)

    def read(self, name, number):
        return self.load(number)[name]


class ThreadedSave(BlockingSave):
    def __init__(self, *given):
        super().__init__(*given)
        self.thread, self.saving = ThreadPoolExecutor(1), deque()

    def save(self, tensors, file):
        self.saving.append(self.thread.submit(torch.save, tensors, file))
        if len(self.saving) > STEPS_IN_FLIGHT:
            self.saving.popleft().result()

    def close(self):
        self.thread.shutdown()


class BlockingCpu(ThreadedSave):
    def take(self, name, tensor):
        self.tensors[name] = tensor.to("cpu", copy=True)


class Memmap(Hooks):
    """Copies straight into files of the final size, which it has to know at the start."""

    def __init__(self, *given):
        super().__init__(*given)
        self.data = TensorDict(batch_size=[len(self.job.due)]).memmap_(self.folder)
        self.arrays: dict[str, MemoryMappedTensor] = {}

    def take(self, name, tensor):
        if name not in self.arrays:
            shape = (len(self.job.due), *tensor.shape)
            mapped = self.data.make_memmap(tuple(name.split("/")), shape, dtype=tensor.dtype)
            self.arrays[name] = mapped.as_subclass(torch.Tensor)
        self.arrays[name][self.number].copy_(tensor)

    def close(self):
        self.data, self.arrays = None, {}

    def read(self, name, number):
        if self.data is None:
            self.data = TensorDict.load_memmap(self.folder)
        return self.data[tuple(name.split("/"))][number]


def as_numpy(tensor):
    """NumPy has no bfloat16, so that goes as its bits."""
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).cpu().numpy()


def tensorstore_array(folder, shape, chunk_shape, dtype, checksum=False):
    """Make a Zarr array through TensorStore, which by default would sync each file to the disk."""
    codecs = [{"name": "bytes"}, {"name": "blosc", "configuration": BLOSC}]
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(folder)},
        "context": {"file_io_sync": False},
        "metadata": {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "codecs": codecs + [{"name": "crc32c"}] * checksum,
        },
    }
    return tensorstore.open(spec, create=True, shape=shape, dtype=dtype).result()


class TensorStore(Hooks):
    def __init__(self, *given):
        super().__init__(*given)
        self.arrays, self.writes = {}, deque()

    def take(self, name, tensor):
        values = as_numpy(tensor)
        if name not in self.arrays:
            shapes = (len(self.job.due), *values.shape), (1, *values.shape)
            self.arrays[name] = tensorstore_array(self.folder / name, *shapes, values.dtype)
        self.writes.append(self.arrays[name][self.number].write(values))
        self.writes[-1].copy.result()  # after which the tensor may change

    def end_step(self):
        while len(self.writes) > STEPS_IN_FLIGHT * len(self.arrays):
            self.writes.popleft().result()

    def close(self):
        for write in self.writes:
            write.result()

    def read(self, name, number):
        return torch.from_numpy(self.arrays[name][number].read().result()).view(self.job.dtype)


class Tap(NoRecording):
    settings = ()
    syncs = True

    def __init__(self, job, model, folder):
        super().__init__(job, model, folder)
        rule = {"layers": job.layers, "record": KINDS, "every": job.every, **dict(self.settings)}
        self.recorder = Recorder(model, folder / "run.zarr", quiet=True, **rule)
        self.step, self.note = self.recorder.step, self.recorder.loss
        self.run, self.streams = None, {}

    def close(self):
        self.recorder.close()

    def storage_wait_seconds(self):
        return self.recorder.stats.storage_wait_seconds

    def has_every_step(self):
        run = open_run(self.folder / "run.zarr")
        return {tuple(run[name].steps) for name in run} == {tuple(self.job.due)}

    def read(self, name, number):
        self.run = self.run or open_run(self.folder / "run.zarr")
        if self.job.device != "cpu":
            return self.run[f"train/{name}"].tensor(self.job.due[number])
        if name not in self.streams:  # whole, since many small records share a chunk
            stream = self.run[f"train/{name}"]
            assert stream.steps == list(self.job.due)
            self.streams[name] = (
                torch.from_numpy(stream[:]).to(self.job.dtype).split(self.job.batch)
            )
        return self.streams[name][number]


NO_RECORDING, FLOOR, TAP = "no recording", "one copy, nothing stored", "lightning-tap"
BLOCKING, THREADED = "blocking torch.save", "torch.save on a thread"
WAYS = {
    NO_RECORDING: NoRecording,
    FLOOR: CopyOnly,
    TAP: Tap,
    THREADED: ThreadedSave,
    BLOCKING: BlockingSave,
    "TensorDict memmap": Memmap,
    "TensorStore": TensorStore,
}
