"""Flat buffers on a device, by the name of their dtype."""

from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.protocol import Array


def empty(gpu: Gpu, length: int, dtype: str) -> Array:
    return gpu.xp.empty(length, dtype=getattr(gpu.xp, dtype), device=gpu.device)


def zeros(gpu: Gpu, length: int, dtype: str) -> Array:
    return gpu.xp.zeros(length, dtype=getattr(gpu.xp, dtype), device=gpu.device)
