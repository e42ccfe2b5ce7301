"""Buffers for kernels."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from gpuensemble.backends.cpu.runtime.records import address_of

CACHE_LINE = 64


def empty(shape: tuple[int, ...], dtype: DTypeLike, allocate: Callable = np.empty) -> np.ndarray:
    """An uninitialised array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = allocate(size + CACHE_LINE, dtype=np.uint8)
    skip = -address_of(buffer) % CACHE_LINE
    return buffer[skip : skip + size].view(dtype).reshape(shape)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return empty(shape, dtype, np.zeros)
