"""Stand-ins for the two classes of `gpuensemble.backends.cuda.runtime`."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import array_api_strict
import numpy as np

from gpuensemble.backends.cuda.runtime import Capacity, Launcher, Layout
from gpuensemble.backends.protocol import Array
from tests.emulator.build import HostKernel

DEVICE = array_api_strict.Device("device2")
# Small enough for a few thousand rows to need several blocks, strides and batches.
SMALL_GPU = Capacity(
    processors=3, threads_per_processor=512, shared_bytes=64 * 1024, memory_bytes=1 << 28
)
POISON = 0xA5


def _poisoned(shape: int | tuple[int, ...], *, dtype: object, device: object) -> Array:
    """As on a GPU, fresh memory is not zero."""
    array = array_api_strict.empty(shape, dtype=dtype, device=device)
    array._array.reshape(-1).view(np.uint8).fill(POISON)
    return array


class EmulatedGpu:
    """Its arrays are array-api-strict's, on a device that refuses conversion to NumPy."""

    index = 0
    device = DEVICE

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.launches: Counter[str] = Counter()
        self.n_waits = 0
        # Of the arrays from `empty`, `zeros` and uploads; not of the results of array operations.
        self.used_bytes = self.peak_bytes = 0
        self.pinned_shapes: list[tuple[int, ...]] = []
        self.xp = SimpleNamespace(**vars(array_api_strict))
        self.xp.empty = lambda *args, **kwargs: self._counted(_poisoned(*args, **kwargs))
        self.xp.zeros = lambda *args, **kwargs: self._counted(
            array_api_strict.zeros(*args, **kwargs)
        )
        self._thread = threading.local()

    def _counted(self, array: Array) -> Array:
        self._use(array._array.nbytes)
        weakref.finalize(array._array, self._use, -array._array.nbytes)
        return array

    def _use(self, n_bytes: int) -> None:
        self.used_bytes += n_bytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def asarray(self, host: np.ndarray) -> Array:
        """A device copy of a NumPy array."""
        return array_api_strict.asarray(host, device=DEVICE, copy=True)

    def to_numpy(self, array: Array) -> np.ndarray:
        """A NumPy copy of a device array."""
        assert array.device == DEVICE
        return array._array.copy(order="A")

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = getattr(self._thread, "active", False)
        self._thread.active = True
        try:
            yield
            self.wait()
        finally:
            self._thread.active = outer

    def wait(self) -> None:
        self.n_waits += 1

    def free_bytes(self) -> int:
        return self.capacity.memory_bytes

    def layout(self, array: Array) -> Layout:
        assert array.device == DEVICE
        memory = array._array
        return Layout(memory.ctypes.data, memory.dtype, memory.strides, memory.flags.c_contiguous)

    def contiguous(self, array: Array) -> Array:
        return array if self.layout(array).contiguous else self.asarray(array._array.copy())

    def upload(self, host: np.ndarray) -> Array:
        self.wait()
        return self._counted(self.asarray(host.copy(order="A")))

    def pinned(self, shape: tuple[int, ...], dtype: str) -> Array:
        self.pinned_shapes.append(shape)
        return _poisoned(shape, dtype=getattr(array_api_strict, dtype), device=DEVICE)

    def queue_upload(self, host: np.ndarray) -> Array:
        return self._counted(self.asarray(host))

    def download(self, array: Array) -> np.ndarray:
        self.wait()
        return self.to_numpy(array)

    def load(self, source: str, name: str) -> Launcher:
        kernel = _build(source, name)

        def launch(blocks: int, threads: int, shared_bytes: int, record: np.ndarray) -> None:
            # With several GPUs, such a launch would go to the wrong one.
            assert getattr(self._thread, "active", False), f"{name} launched outside active()"
            assert shared_bytes <= self.capacity.shared_bytes
            self.launches[name] += 1
            kernel.run(blocks, threads, shared_bytes, record)

        return launch


class EmulatedDriver:
    def __init__(self, gpu: EmulatedGpu) -> None:
        self._gpu = gpu

    def index_of(self, x: object) -> int | None:
        return 0 if getattr(x, "device", None) == DEVICE else None

    def count(self) -> int:
        return 1

    def current(self) -> int:
        return 0

    def open(self, index: int) -> EmulatedGpu:
        return self._gpu


_build = cache(HostKernel)
open_gpu = cache(EmulatedGpu)
