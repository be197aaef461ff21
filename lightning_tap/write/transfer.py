"""Moving bytes to and from a GPU: the only file with CUDA streams, events and pinned memory.

Work on a CUDA stream happens some time after it is queued, and two CUDA streams are ordered by
events alone. The life of a slab on a GPU therefore has these hazards:

1. A new buffer may be memory that queued kernels of its allocating CUDA stream still use.
   `DeviceBuffer.write` makes every CUDA stream wait for the allocation.
2. The copy to the host may overtake the copies into the buffer, which can be on several CUDA
   streams. `DeviceBuffer.seal` records an event on each, and the copy is queued only once they have
   all passed. So the side CUDA stream never waits behind a kernel that hangs.
3. The host may read the pinned buffer, or training may refill the device buffer, before the copy
   to the host is over. `DeviceBuffer.download` returns an event, and the downloader waits for it.
4. The next copy may overwrite a pinned buffer that the packer or the workers still read. It is
   reused only when its segments are packed, and every chunk in it is written.

The tensor itself needs no guard: it is copied on the CUDA stream that is current, as any other op
on it would be. One that is kept and used later does: see `capture/kept_tensors.py`.

A batch on its way to the GPU, through `Uploader`, has these:

5. A reader may refill a pinned buffer that the GPU has yet to copy. `upload` first waits for the
   buffer's last copy.
6. New device memory may still be in use by queued kernels of the CUDA stream that allocates it. So
   it is allocated on the side CUDA stream, whose copy comes after them.
7. Training may read a batch that has not arrived. `hand_over` makes its CUDA stream wait.
8. Training may drop a batch that its queued kernels have yet to read, and the allocator would give
   that memory to the next copy. `hand_over` tells the allocator who else uses it.

Each batch has device memory of its own, so one that is kept is never overwritten.
"""

import ctypes
import math
import sys
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_tap._compat import torch_api
from lightning_tap.errors import ConfigError

RowSpecs = Mapping[Any, tuple[torch.dtype, tuple[int, ...]]]
"""For each key of a batch, its dtype and the shape of one row."""

CAPTURING = "a CUDA graph is being captured, and its replays can't be seen"

_RELAXED_CAPTURE = 2
_MOST_VIEWS = 4096  # for each buffer; when shapes vary, few views are reused


class Cuda:
    """The low-level CUDA calls for one GPU. The tests replace them by a simulated device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams: dict[int, Any] = {}

    def enter_thread(self) -> None:
        """Make this GPU the thread's own, so that it opens no context on another."""
        torch.cuda.set_device(self._device)
        # By default, a wait or an allocation here would ruin a CUDA graph that training captures.
        if driver := _driver():
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))

    def current_stream(self) -> Any:
        if self._device.index is None:
            return torch.cuda.current_stream(self._device)
        # This runs for each tensor, and getting the address is much faster than getting the object.
        address = torch_api.current_raw_stream(self._device.index)
        if address not in self._streams:
            self._streams[address] = torch.cuda.current_stream(self._device)
        return self._streams[address]

    def side_stream(self, purpose: str) -> Any:
        """Return this GPU's one CUDA stream for "download" or for "upload".

        torch hands out 32 in turn and caches memory for each, so a new one each time would strand
        memory, and in the end be one that training uses.
        """
        return _side_stream(self._device, purpose)

    def new_event(self) -> Any:
        # A blocking event lets the waiting thread sleep; any other spins on a core.
        return torch.cuda.Event(blocking=True)

    is_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    def multiplies_into_float32(self, dtype: torch.dtype) -> bool:
        """Say whether `bmm` takes `out_dtype` for such inputs. A T4 or V100 refuses bfloat16."""
        if torch.version.hip or dtype not in (torch.float16, torch.bfloat16):
            return False
        return dtype is torch.float16 or torch.cuda.get_device_capability(self._device) >= (8, 0)

    def allocate_pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def release_pinned(self) -> None:
        """Give freed pinned memory back to the system. torch would keep it until the end."""
        if torch_api.has("empty_host_cache"):
            torch_api.empty_host_cache()

    def launch(self, kernel: Callable[..., None], target: Tensor, *inputs: Tensor | None) -> None:
        """Queue a copy into `target` on the current CUDA stream."""
        kernel(target, *inputs)

    def copy_many(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Queue many copies, in few kernels, on the current CUDA stream."""
        torch_api.foreach_copy(targets, sources)

    def copy_to_host(self, target: Tensor, source: Tensor, stream: Any) -> None:
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)

    def settled(self) -> "Cuda":
        """Resolve a device without an index to this thread's current GPU, and return its calls."""
        count = torch.cuda.device_count()
        if (self._device.index or 0) >= count:
            raise ConfigError(f"device='{self._device}', but torch sees {count} GPUs: leave it out")
        if self._device.index is None:
            return Cuda(torch.device("cuda", torch.cuda.current_device()))
        return self

    def allocate_on(self, size: int, stream: Any) -> Tensor:
        # Leaving the CUDA stream would else open a context on the thread's own GPU.
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def copy_to_device(self, target: Tensor, source: Tensor, stream: Any) -> None:
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)

    def keep_for(self, tensor: Tensor, stream: Any) -> None:
        """Once the tensor is freed, hold its memory back until the CUDA stream has caught up."""
        tensor.record_stream(stream)

    def gather(self, source: Tensor, rows: Tensor) -> Tensor:
        """Queue a gather of rows on the current CUDA stream."""
        return source.index_select(0, rows)


@cache
def _side_stream(device: torch.device, purpose: str) -> Any:
    return torch.cuda.Stream(device)


@cache
def _driver() -> ctypes.CDLL | None:
    """Return NVIDIA's driver, for a call that torch lacks. Under ROCm there is none."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def runtime_for(device: torch.device) -> Cuda | None:
    """Return the calls for a device, or None if its tensors go to the host by a plain copy."""
    return Cuda(device) if device.type == "cuda" else None


def on_gpu_of_rank(bound: torch.device | None, local_rank: int) -> AbstractContextManager[object]:
    """Select a rank's GPU: that of its process group, else the current one, else by local rank."""
    own = torch.cuda.current_device() or local_rank % torch.cuda.device_count()
    return torch.cuda.device(bound or own)


def refuse_capture(cuda: Cuda) -> None:
    """Raise while the user captures a CUDA graph, which would take in any op of ours."""
    if cuda.is_capturing():
        raise RuntimeError(CAPTURING)


def is_alive(cuda: Cuda) -> bool:
    """Say, without waiting, whether a GPU takes calls. After a fatal error, every call raises."""
    try:
        event_on(cuda, cuda.side_stream("download"))
    except RuntimeError:
        return False
    return True


def never_free(buffers: object) -> None:
    """Keep a dead GPU's buffers. Freeing one records an event, whose error aborts the process."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffers))


class DeviceBuffer:
    """The memory of a slab on a GPU."""

    def __init__(self, cuda: Cuda, size: int) -> None:
        self._cuda, self._side = cuda, cuda.side_stream("download")
        # torch caches memory by CUDA stream. On training's, this could take a piece of a far larger
        # segment, which the next step needs whole. Memory from inference mode would be read-only.
        with torch.inference_mode(False):
            self.memory = cuda.allocate_on(size, self._side)
        self.views: dict[Hashable, Tensor] = {}
        """Each step starts a slab afresh, so the same views serve again and again."""
        self._allocated = event_on(cuda, self._side)
        self._writers: list[Any] = []

    def view(
        self, key: Hashable, offset: int, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        """Return some of the memory as a tensor, which `views` keeps under the key."""
        if (view := self.views.get(key)) is None:
            if len(self.views) >= _MOST_VIEWS:
                self.views.clear()
            with torch.inference_mode(False):  # or it could not be written outside that mode
                raw = self.memory[offset : offset + math.prod(shape) * dtype.itemsize]
                self.views[key] = view = raw.view(dtype).view(shape)
        return view

    def write(self, kernel: Callable[..., None], target: Tensor, *inputs: Tensor | None) -> None:
        """Queue a copy into `target`, which is a view of `memory`."""
        # Asked every time: a backward hook runs on the CUDA stream of its forward op.
        if (stream := self._cuda.current_stream()) not in self._writers:
            self._add_writer(stream)
        self._cuda.launch(kernel, target, *inputs)

    def write_many(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Queue copies into several views of `memory`."""
        if (stream := self._cuda.current_stream()) not in self._writers:
            self._add_writer(stream)
        self._cuda.copy_many(targets, sources)

    def _add_writer(self, stream: Any) -> None:
        stream.wait_event(self._allocated)  # hazard 1
        self._cuda.keep_for(self.memory, stream)  # a failure frees it with copies still queued
        self._writers.append(stream)

    def seal(self) -> list[Any]:
        """Return events that have all passed once everything written so far is in the buffer."""
        return [event_on(self._cuda, stream) for stream in self._writers]  # hazard 2

    def download(self, pinned: Tensor) -> Any:
        """Queue the copy of the first bytes to pinned memory, and return the event for its end."""
        self._writers = []
        self._cuda.copy_to_host(pinned, self.memory[: len(pinned)], self._side)
        return event_on(self._cuda, self._side)  # hazard 3


class Upload(NamedTuple):
    """A batch on a GPU, which may be read once the event has passed."""

    tensors: dict[Any, Tensor]
    arrived: Any


class Uploader:
    """Copies batches to a GPU through pinned buffers, on a side CUDA stream.

    At most `buffers` threads may be in `upload` at once. A batch has at most `rows` rows.
    """

    def __init__(self, cuda: Cuda, row_specs: RowSpecs, rows: int, buffers: int) -> None:
        self.cuda = cuda.settled()
        self._side = self.cuda.side_stream("upload")
        self._row_specs = row_specs
        self._rows = rows
        self._widths = {key: d.itemsize * math.prod(shape) for key, (d, shape) in row_specs.items()}
        self._free: deque[tuple[dict[Any, Tensor], Any]] = deque([({}, None)] * buffers)

    def upload(self, rows: int, fill: Callable[[dict[Any, Tensor]], None]) -> Upload:
        """Have `fill` write a batch into pinned memory, and queue its copy. For reader threads."""
        cuda, side = self.cuda, self._side
        cuda.enter_thread()
        pinned, copied = self._free.popleft()
        try:
            if copied is None:
                pinned = {k: cuda.allocate_pinned(self._rows * w) for k, w in self._widths.items()}
            else:
                copied.synchronize()  # hazard 5
            host = {key: pinned[key][: rows * width] for key, width in self._widths.items()}
            fill(self._typed(host, rows))
            device = {key: cuda.allocate_on(len(host[key]), side) for key in host}  # hazard 6
            for key in host:
                cuda.copy_to_device(device[key], host[key], side)
            copied = event_on(cuda, side)
        finally:
            self._free.append((pinned, copied))
        return Upload(self._typed(device, rows), copied)

    def hand_over(self, upload: Upload) -> dict[Any, Tensor]:
        """Return a batch that is safe to use on the current CUDA stream. The host doesn't wait."""
        stream = self.cuda.current_stream()
        stream.wait_event(upload.arrived)  # hazard 7
        for tensor in upload.tensors.values():
            self.cuda.keep_for(tensor, stream)  # hazard 8
        return upload.tensors

    def _typed(self, memory: dict[Any, Tensor], rows: int) -> dict[Any, Tensor]:
        return {
            k: memory[k].view(d).view(rows, *shape) for k, (d, shape) in self._row_specs.items()
        }


def event_on(cuda: Cuda, stream: Any) -> Any:
    """Return a new event that is already recorded. Waiting for an unrecorded one does nothing."""
    event = cuda.new_event()
    event.record(stream)
    return event
