"""Devices: their capacity, memory and streams, and the loading of kernels."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import (
    Array,
    Device,
    Namespace,
)

# Queues a kernel, given its blocks, threads per block, dynamic shared bytes and argument record.
Launcher = Callable[[int, int, int, np.ndarray], None]

# The releases whose private transpiler the kernels are known to go through; see pyproject.toml.
OLDEST_CUPY, FIRST_UNKNOWN_CUPY = "14.2.0", "15.0.0.dev0"
# An array up to this size is uploaded in one piece.
SMALL_BYTES = 1 << 20
# A larger one goes in chunks of this size, or of this part of the free memory. CuPy's pool rounds
# pinned memory up to a power of two, so the size is just below one.
CHUNK_BYTES = 16_000_000
CHUNK_FRACTION = 1 / 32


class Capacity(NamedTuple):
    """What grids and buffers are sized from."""

    processors: int
    threads_per_processor: int
    shared_bytes: int  # the most that one block can opt in to
    memory_bytes: int


class Gpu:
    """One CUDA device. Work goes to the calling thread's current stream on it."""

    def __init__(self, index: int) -> None:
        import array_api_compat.cupy
        import cupy

        self._cupy = cupy
        self.index = index
        self.xp: Namespace = array_api_compat.cupy
        self.device: Device = cupy.cuda.Device(index)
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
        """What could be allocated now on this device."""
        with self._cupy.cuda.Device(self.index):
            pool = self._cupy.get_default_memory_pool()
            free = self._cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            limit = pool.get_limit()
            return max(min(free, limit - pool.used_bytes()), 0) if limit else free

    def chunk_bytes(self) -> int:
        """How much of a large array to send at a time."""
        return min(CHUNK_BYTES, int(self.free_bytes() * CHUNK_FRACTION))

    def record(self) -> Callable[[], None]:
        """A function that makes its caller's stream wait for what this one has queued so far."""
        current_stream = self._cupy.cuda.get_current_stream
        event = current_stream().record()
        return lambda: current_stream().wait_event(event)

    def contiguous(self, array: Array) -> Array:
        """The array in C order: itself if it is already."""
        return self._cupy.ascontiguousarray(array)

    def upload(self, host: np.ndarray) -> Array:
        """A copy for the current stream, whose queued work the host does not wait for."""
        from gpuensemble.backends.cuda.runtime import transfers

        with self._cupy.cuda.Device(self.index):
            # CuPy stages the whole array in pinned memory, and keeps that in a pool.
            if host.nbytes <= SMALL_BYTES:
                return self._cupy.array(host)
            return transfers.upload(host, self.chunk_bytes())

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

    def download(self, array: Array) -> np.ndarray:
        """Wait for an array and copy it to the host."""
        return array.get(order="A")

    def load(self, source: str, name: str) -> Launcher:
        """Compile a kernel for this device, which must be the current one."""
        from gpuensemble.backends.cuda.runtime.compiler import cubin_path

        path = cubin_path(source, self._architecture)
        kernel = self._cupy.RawModule(path=str(path)).get_function(name)
        kernel.max_dynamic_shared_size_bytes = self.capacity.shared_bytes - kernel.shared_size_bytes

        def launch(blocks: int, threads: int, shared_bytes: int, record: np.ndarray) -> None:
            kernel((blocks,), (threads,), (record,), shared_mem=shared_bytes)

        return launch


open_gpu = cache(Gpu)


def find_gpu(index: int | None) -> Gpu:
    """The one `Gpu` of a device, or of the current one. CuPy's own errors pass through."""
    import cupy

    if not OLDEST_CUPY <= np.lib.NumpyVersion(cupy.__version__) < FIRST_UNKNOWN_CUPY:
        raise RuntimeError(
            f"CuPy {cupy.__version__} is installed, but only 14.2 and later releases of 14 work"
        )
    count = cupy.cuda.runtime.getDeviceCount()
    if index is None:
        index = cupy.cuda.runtime.getDevice()
    if not 0 <= index < count:
        raise ValueError(f"device 'cuda:{index}' does not exist: {count} GPU(s) found.")
    return open_gpu(index)
