"""Everything that the backend asks of CuPy at run time, beyond the Array API.

The rest of the backend reaches the hardware only through `driver` and the `Gpu` that it opens.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_cupy_array

from gpuensemble.backends.protocol import Array

# Queues a kernel, given its blocks, threads per block, dynamic shared bytes and argument record.
Launcher = Callable[[int, int, int, np.ndarray], None]


class Capacity(NamedTuple):
    """What grids, tiles and buffers are sized from."""

    processors: int
    threads_per_processor: int
    shared_bytes: int  # the most that one block can opt in to
    memory_bytes: int


class Layout(NamedTuple):
    """Where an array's elements are."""

    address: int
    dtype: np.dtype[Any]
    strides: tuple[int, ...]  # in bytes
    contiguous: bool  # in C order


class Gpu:
    """One CUDA device. Work goes to the calling thread's current stream on it."""

    def __init__(self, index: int) -> None:
        import array_api_compat.cupy
        import cupy

        self._cupy = cupy
        self.index = index
        self.xp: Any = array_api_compat.cupy
        self.device: Any = cupy.cuda.Device(index)
        self._architecture = int(self.device.compute_capability)
        if self._architecture not in cupy.cuda.nvrtc.getSupportedArchs():
            raise RuntimeError(f"the installed NVRTC does not know sm_{self._architecture}")
        attributes = self.device.attributes
        self.capacity = Capacity(
            processors=attributes["MultiProcessorCount"],
            threads_per_processor=attributes["MaxThreadsPerMultiProcessor"],
            shared_bytes=attributes["MaxSharedMemoryPerBlockOptin"],
            memory_bytes=cupy.cuda.runtime.getDeviceProperties(index)["totalGlobalMem"],
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the thread's current device, and leave with the queued work done."""
        with self._cupy.cuda.Device(self.index):
            yield
            self._cupy.cuda.get_current_stream().synchronize()

    def wait(self) -> None:
        """Wait for the work of every stream."""
        self.device.synchronize()

    def free_bytes(self) -> int:
        """What could be allocated now on this device, which must be the current one."""
        pool = self._cupy.get_default_memory_pool()
        free = self._cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        if limit := pool.get_limit():
            return min(free, limit - pool.used_bytes())
        return free

    def layout(self, array: Array) -> Layout:
        return Layout(array.data.ptr, array.dtype, array.strides, array.flags.c_contiguous)

    def contiguous(self, array: Array) -> Array:
        """The array in C order: itself if it is already."""
        return self._cupy.ascontiguousarray(array)

    def upload(self, host: np.ndarray) -> Array:
        """A copy on the device, complete on return, so that any stream may read it."""
        # `asarray` would first copy all of it to pinned memory, and keep that in a pool.
        with self.active():
            array = self._cupy.empty(host.shape, host.dtype, "F" if np.isfortran(host) else "C")
            array.set(host)
        return array

    def pinned(self, shape: tuple[int, ...], dtype: str) -> Array:
        """An uninitialised array in host memory, which kernels read and write over the bus."""
        cuda = self._cupy.cuda
        size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
        # Not from CuPy's pool, which would round the size up to a power of two and keep it.
        try:
            owner = cuda.PinnedMemory(size, cuda.runtime.hostAllocMapped)
        except cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(
                f"{size:,} bytes of bins fit neither the GPU nor pinned host memory ({error}). "
                "With device='cpu' they would go to a temporary file."
            ) from error
        # In a 64-bit process, host and device know such memory by the same address.
        memory = cuda.UnownedMemory(owner.ptr, size, owner, self.index)
        return self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))

    def queue_upload(self, host: np.ndarray) -> Array:
        """A copy of a small array on the device, without waiting for the queued work."""
        return self._cupy.asarray(host)

    def download(self, array: Array) -> np.ndarray:
        """Wait for an array and copy it to the host."""
        return array.get(order="A")

    def load(self, source: str, name: str) -> Launcher:
        """Compile a kernel for this device, which must be the current one."""
        from gpuensemble.backends.cuda.jit.compiler import cubin_path

        path = cubin_path(source, self._architecture)
        kernel = self._cupy.RawModule(path=str(path)).get_function(name)
        kernel.max_dynamic_shared_size_bytes = self.capacity.shared_bytes - kernel.shared_size_bytes

        def launch(blocks: int, threads: int, shared_bytes: int, record: np.ndarray) -> None:
            kernel((blocks,), (threads,), (record,), shared_mem=shared_bytes)

        return launch


class Driver:
    """Finds and opens devices."""

    def index_of(self, x: Any) -> int | None:
        """The device that holds `x`, or None if it is not a CuPy array."""
        return x.device.id if is_cupy_array(x) else None

    def count(self) -> int:
        """The number of devices. A missing CuPy or driver raises its own error."""
        import cupy

        return cupy.cuda.runtime.getDeviceCount()

    def current(self) -> int:
        """The calling thread's current device."""
        import cupy

        return cupy.cuda.runtime.getDevice()

    def open(self, index: int) -> Gpu:
        """The one `Gpu` of a device."""
        return _open(index)


_open = cache(Gpu)
driver = Driver()
