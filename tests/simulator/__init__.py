"""A simulated GPU under the real CuPy. docs/cuda.md says what it checks and counts.

from tests import simulator

simulator.start()  # before CuPy is imported
with simulator.device(memory_bytes=1 << 20), simulator.measure() as cost:
    model.fit(X, y)
print(cost.launches, cost.waits, cost.by_kernel("traffic"))
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tests.simulator import hooks, library
from tests.simulator.counters import Cost, Event, measure
from tests.simulator.hooks import machine_code

__all__ = ["Cost", "Device", "Event", "check", "device", "machine_code", "measure", "start"]


class Device(NamedTuple):
    """By default so small that a few thousand rows need several blocks, strides and batches."""

    count: int = 1
    architecture: int = 90
    processors: int = 3
    threads_per_processor: int = 512
    shared_bytes: int = 64 * 1024
    memory_bytes: int = 1 << 28


_device: Device | None = None


def is_running() -> bool:
    return _device is not None


def start(**properties: int) -> None:
    """From now on, CuPy sees a simulated `Device` and no other.

    The environment can set properties too: SIMULATED_GPU="architecture=120 processors=8".
    """
    if is_running():
        return
    settings = (pair.split("=") for pair in os.environ.get("SIMULATED_GPU", "").split())
    chosen = Device(**{name: int(value) for name, value in settings} | properties)
    _set_device(chosen)
    hooks.install()
    import cupy

    # CuPy sizes its tables once, by the number of devices, so inside it hears of the most.
    cupy.cuda.runtime.getDeviceCount = lambda: _device.count
    cupy.cuda.set_allocator(_allocate)


@contextmanager
def device(*, pooled: bool = False, **properties: int) -> Iterator[None]:
    """Change the `Device` for a while. Arrays from before take none of its memory.

    With `pooled`, CuPy uses its memory pool, as it does for users.
    """
    import cupy

    assert "architecture" not in properties, "CuPy asks for it once, so give it to start()"
    before, allocator, pool = _device, cupy.cuda.get_allocator(), cupy.get_default_memory_pool()
    _set_device(before._replace(**properties))
    _forget_device()
    cupy.cuda.set_allocator(pool.malloc if pooled else _allocate)
    try:
        yield
    finally:
        cupy.cuda.set_allocator(allocator)
        pool.free_all_blocks()
        _set_device(before)
        _forget_device()


def check() -> None:
    """Finish all queued work, and raise the faults that were found since the last call."""
    if faults := library.load().simulator_take_faults():
        raise AssertionError(f"The simulator found faults:\n{faults.decode()}")


def _allocate(size: int):
    """A pool would hide an overrun within one of its blocks, and a read of what an array left."""
    from cupy.cuda import memory, runtime

    try:
        return memory.MemoryPointer(memory.Memory(size), 0)
    except runtime.CUDARuntimeError:
        used = library.load().simulator_used_bytes()
        raise memory.OutOfMemoryError(size, used) from None  # as the pool does


def _set_device(chosen: Device) -> None:
    global _device
    _device = chosen
    library.load().simulator_set_device((ctypes.c_int64 * len(chosen))(*chosen))


def _forget_device() -> None:
    import cupy

    from gpuensemble.backends.cuda.runtime.device import open_gpu

    cupy.clear_memo()
    open_gpu.cache_clear()
