"""Other libraries' arrays as NumPy's or CuPy's, which have the tuned kernels, and answers back.

No library is imported here before one of its arrays has been seen.
"""

import sys

import numpy as np
from array_api_compat import is_jax_array, is_torch_array

from gpuensemble.aliases import (
    Array,
    ArrayLike,
    TableLike,
)
from gpuensemble.backends import cuda


def is_cupy_sparse(x: object) -> bool:
    module = sys.modules.get("cupyx.scipy.sparse")
    return module is not None and module.issparse(x)


def is_tensor(x: object) -> bool:
    return is_torch_array(x) or ("jax" in sys.modules and is_jax_array(x))


def adopt(x: Array, name: str) -> Array:
    """A tensor's memory as an array of NumPy's or CuPy's, if they have its dtype and device."""
    return _adopt_torch(x, name) if is_torch_array(x) else _adopt_jax(x, name)


def _adopt_torch(x: Array, name: str) -> Array:
    import torch

    if x.layout != torch.strided:
        raise TypeError(f"{name} is a sparse tensor. Pass a SciPy or CuPy sparse matrix.")
    x = x.detach().resolve_conj().resolve_neg()
    if x.is_floating_point() and x.element_size() < 4:
        x = x.float()
    return _from_cuda(x, x.device.index) if x.is_cuda else np.from_dlpack(x.cpu())


def _adopt_jax(x: Array, name: str) -> Array:
    import jax

    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} is being traced by JAX. Call the estimator outside jit and grad.")
    if jax.numpy.issubdtype(x.dtype, np.floating) and x.dtype.itemsize < 4:
        x = x.astype(np.float32)
    device, *others = x.devices()
    if others or device.platform not in ("cpu", "gpu"):
        return np.asarray(x)
    return (
        np.from_dlpack(x) if device.platform == "cpu" else _from_cuda(x, x.__dlpack_device__()[1])
    )


def _from_cuda(x: Array, index: int) -> Array:
    backend = cuda.backend_on(int(index))
    # DLPack orders the producer's work before the current stream of the current device.
    with backend.active():
        return backend.xp.from_dlpack(x)


def like(answer: ArrayLike, X: TableLike) -> ArrayLike:
    """An array, or a list of them, in the library and on the device of X if that is a tensor."""
    if type(X) is np.ndarray or not is_tensor(X):
        return answer
    if isinstance(answer, list):
        return [like(part, X) for part in answer]
    if isinstance(answer, float) or answer.dtype.kind not in "biuf":
        return answer
    return _as_torch(answer, X) if is_torch_array(X) else _as_jax(answer, X)


def _as_torch(answer: Array, X: Array) -> Array:
    import torch

    # Apple's GPUs have no float64.
    is_narrow = X.device.type == "mps" and answer.dtype == np.float64
    return torch.from_dlpack(answer).to(X.device, torch.float32 if is_narrow else None)


def _as_jax(answer: Array, X: Array) -> Array:
    import jax

    dtype = jax.dtypes.canonicalize_dtype(answer.dtype)
    narrow = answer.astype(dtype, order="C", copy=False)
    if dtype.kind in "iu" and (narrow != answer).any():
        raise ValueError("The labels need 64 bits. Set jax_enable_x64, or pass a NumPy array.")
    device = min(X.devices(), key=lambda device: device.id)
    return jax.device_put(
        narrow if isinstance(narrow, np.ndarray) else jax.dlpack.from_dlpack(narrow), device
    )
