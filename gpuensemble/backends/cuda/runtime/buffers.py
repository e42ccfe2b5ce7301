"""Buffers on a device, by the name of their dtype."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.signature import StructArray


def empty(gpu: Gpu, length: int, dtype: str) -> Array:
    return gpu.xp.empty(length, dtype=getattr(gpu.xp, dtype), device=gpu.device)


def allocate(gpu: Gpu, shape: tuple[int, ...], dtype: str, is_pinned: bool) -> Array:
    """Uninitialised, on the device or in host memory that its kernels can reach."""
    if is_pinned:
        return gpu.pinned(shape, dtype)
    return gpu.xp.empty(shape, dtype=getattr(gpu.xp, dtype), device=gpu.device)


def zeros(gpu: Gpu, length: int, dtype: str) -> Array:
    return gpu.xp.zeros(length, dtype=getattr(gpu.xp, dtype), device=gpu.device)


def empty_structs(gpu: Gpu, length: int, dtype: np.dtype) -> StructArray:
    return StructArray(empty(gpu, length * dtype.itemsize // 8, "int64"), dtype)
