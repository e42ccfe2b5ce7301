"""CuPy's Array API namespace, with an `astype` that keeps subnormal float32 values.

CuPy compiles its own operations with flush-to-zero. That touches only float32, so code that widens
a user's values before it compares or computes gets the CPU's bits.
"""

import array_api_compat.cupy
import numpy as np

from gpuensemble.aliases import Array, Device, DType
from gpuensemble.backends.cuda.pointwise import map_rule
from gpuensemble.backends.cuda.runtime.device import open_gpu
from gpuensemble.backends.rules.ops import to_float, to_single

_RULES = {("float32", "float64"): to_float, ("float64", "float32"): to_single}


def __getattr__(name: str) -> object:
    return getattr(array_api_compat.cupy, name)


def astype(x: Array, dtype: DType, /, *, copy: bool = True, device: Device = None) -> Array:
    name = np.dtype(dtype).name
    if (rule := _RULES.get((x.dtype.name, name))) and isinstance(x, array_api_compat.cupy.ndarray):
        x, copy = map_rule(open_gpu(x.device.id), rule, x, name), False
    return array_api_compat.cupy.astype(x, dtype, copy=copy, device=device)
