"""Writers that store the same tensors for some steps. Each returns a way to read a stream back."""

import mmap
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import zarr

from lightning_tap import DataSaver, open_run
from rig.ways import tensorstore_array

CHUNK_BYTES = 1 << 20
THREADS = 2 * os.cpu_count()


def as_numpy(tensor):
    """The others get bfloat16 as 16-bit integers, so that they need not widen it."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def chunks_of(tensor):
    """Cut (batch, time, width) evenly into chunks of half a MiB to a MiB."""
    batch, time, width = tensor.shape
    tokens = 1 << (CHUNK_BYTES // (width * tensor.itemsize)).bit_length() - 1
    return min(batch, max(1, tokens // time)), min(time, tokens), width


def shape_of(tensor, steps):
    return steps * len(tensor), *tensor.shape[1:]


def with_tap(compression, tensors, steps, folder):
    with DataSaver(folder, compression=compression, quiet=True) as saver:
        for _ in range(steps):
            saver.save(tensors)
    return lambda name, step: open_run(folder)[name].tensor(step)


def with_direct_writes(tensors, steps, folder):
    """The disk's limit: the same number of bytes, with no copy, codec or checksum."""
    buffer = mmap.mmap(-1, CHUNK_BYTES)
    buffer[:] = next(iter(tensors.values())).view(torch.uint8).numpy().tobytes()[:CHUNK_BYTES]

    def write(name):
        file = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        for _ in range(steps * tensors[name].nbytes // CHUNK_BYTES):
            os.write(file, buffer)
        if rest := steps * tensors[name].nbytes % CHUNK_BYTES:
            os.write(file, memoryview(buffer)[:rest])
        os.close(file)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(write, tensors))


def with_tensorstore(tensors, steps, folder):
    arrays, writes = {}, deque()
    for name, tensor in tensors.items():
        form = shape_of(tensor, steps), chunks_of(tensor), as_numpy(tensor).dtype
        arrays[name] = tensorstore_array(folder / name, *form, checksum=True)
    for step in range(steps):
        for name, tensor in tensors.items():
            rows = slice(step * len(tensor), (step + 1) * len(tensor))
            writes.append(arrays[name][rows].write(as_numpy(tensor)))
            writes[-1].copy.result()  # after which training could change the tensor
            if len(writes) > len(arrays):
                writes.popleft().result()
    for write in writes:
        write.result()
    return reader_of(tensors, folder)


def reader_of(tensors, folder):
    def read(name, step):
        tensor, array = tensors[name], zarr.open_array(folder / name, mode="r")
        rows = np.ascontiguousarray(array[step * len(tensor) : (step + 1) * len(tensor)])
        return torch.from_numpy(rows).view(tensor.dtype)

    return read
