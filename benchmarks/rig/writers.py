"""Writers that store the same tensors for some steps. Each returns a way to read a stream back."""

import importlib.util
import mmap
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import zarr

from lightning_tap import DataSaver, open_run
from rig.ways import BLOSC, tensorstore_array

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


def with_zarrs(tensors, steps, folder):
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        arrays = {
            name: zarr.create_array(
                folder / name,
                shape=shape_of(tensor, steps),
                chunks=chunks_of(tensor),
                dtype=as_numpy(tensor).dtype,
                compressors=zarr.codecs.BloscCodec(**BLOSC),
            )
            for name, tensor in tensors.items()
        }
        for step in range(steps):
            for name, tensor in tensors.items():
                arrays[name][step * len(tensor) : (step + 1) * len(tensor)] = as_numpy(tensor)
    return reader_of(tensors, folder)


def with_acquire_zarr(tensors, steps, folder):
    import acquire_zarr as aqz

    def settings_of(name, tensor):
        kinds = aqz.DimensionType.TIME, aqz.DimensionType.SPACE, aqz.DimensionType.SPACE
        sizes, chunks = (0, *tensor.shape[1:]), chunks_of(tensor)
        per_shard = 64, sizes[1] // chunks[1], 1
        dimensions = [
            aqz.Dimension(name=n, kind=k, array_size_px=s, chunk_size_px=c, shard_size_chunks=p)
            for n, k, s, c, p in zip("tyx", kinds, sizes, chunks, per_shard, strict=True)
        ]
        codec = aqz.CompressionSettings(
            compressor=aqz.Compressor.BLOSC1,
            codec=aqz.CompressionCodec.BLOSC_LZ4,
            level=5,
            shuffle=2,
        )
        dtype = as_numpy(tensor).dtype
        return aqz.ArraySettings(
            output_key=name, dimensions=dimensions, data_type=dtype, compression=codec
        )

    arrays = [settings_of(*item) for item in tensors.items()]
    stream = aqz.ZarrStream(aqz.StreamSettings(store_path=str(folder / "run"), arrays=arrays))
    for _ in range(steps):
        for name, tensor in tensors.items():
            stream.append(as_numpy(tensor), name)
    stream.close()
    return reader_of(tensors, folder / "run")


def reader_of(tensors, folder):
    def read(name, step):
        tensor, array = tensors[name], zarr.open_array(folder / name, mode="r")
        rows = np.ascontiguousarray(array[step * len(tensor) : (step + 1) * len(tensor)])
        return torch.from_numpy(rows).view(tensor.dtype)

    return read


def rivals():
    """Return the other Zarr writers that are installed."""
    optional = {"zarrs": with_zarrs, "acquire-zarr": with_acquire_zarr}
    found = {n: w for n, w in optional.items() if importlib.util.find_spec(n.replace("-", "_"))}
    return {"TensorStore": with_tensorstore, **found}
