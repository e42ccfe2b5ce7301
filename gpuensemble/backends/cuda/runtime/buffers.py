"""Buffers on a device, by the name of their dtype."""

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.runtime.device import Gpu


def empty(gpu: Gpu, length: int, dtype: str) -> Array:
    return gpu.xp.empty(length, dtype=getattr(gpu.xp, dtype), device=gpu.device)


def allocate(gpu: Gpu, shape: tuple[int, ...], dtype: str, is_pinned: bool) -> Array:
    """Uninitialised, on the device or in host memory that its kernels can reach."""
    if is_pinned:
        return gpu.pinned(shape, dtype)
    return gpu.xp.empty(shape, dtype=getattr(gpu.xp, dtype), device=gpu.device)


def zeros(gpu: Gpu, length: int, dtype: str) -> Array:
    return gpu.xp.zeros(length, dtype=getattr(gpu.xp, dtype), device=gpu.device)
