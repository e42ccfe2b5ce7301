"""The CUDA backend. Importing this package needs no CuPy, and does not start CUDA."""

from typing import cast

from array_api_compat import is_cupy_array

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.runtime import device
from gpuensemble.backends.protocol.backend import Backend

# What the histogram kernel needs for one block. Every GPU of compute capability 7.0 or more has it.
MIN_SHARED_BYTES = 64 * 1024
# With less free memory, chunks of rows would be too small to be worth sending.
MIN_OFFLOADING_BYTES = 2 << 20

_ADVICE = (
    "It needs an NVIDIA GPU of compute capability 7.0 or more, its driver, and CuPy: "
    'in a clone of gpuensemble, pip install ".[cuda13]", or ".[cuda12]" for a CUDA 12 driver.'
)


def owns(x: object) -> bool:
    """Whether x is an array on a CUDA device."""
    return is_cupy_array(x)


def usable() -> bool:
    """Whether `backend_on(None)` would succeed."""
    try:
        _open(None)
    except RuntimeError:
        return False
    return True


def backend_on(index: int | None) -> Backend:
    """The backend on a device; None stands for the current one."""
    gpu = _open(index)
    from gpuensemble.backends.cuda.backend import CudaBackend

    return CudaBackend(gpu)


def backend_of(x: Array) -> Backend:
    """The backend on an array's own device, once the array is complete."""
    # A CuPy array does not know which stream is writing it.
    _open(x.device.id).wait()
    return backend_on(x.device.id)


def offloading_backend(cpu: Backend, index: int | None) -> Backend:
    """A backend for host arrays that predicts on a GPU; `cpu` itself if that is not usable."""
    try:
        gpu = _open(index)
        if gpu.free_bytes() < MIN_OFFLOADING_BYTES:
            return cpu
    except (RuntimeError, ValueError):
        return cpu
    from gpuensemble.backends.cuda.backend import CudaBackend
    from gpuensemble.backends.cuda.offloading import OffloadingBackend

    return cast(Backend, OffloadingBackend(cpu, CudaBackend(gpu)))


def _open(index: int | None) -> device.Gpu:
    try:
        gpu = device.find_gpu(index)
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"The CUDA backend cannot start ({error}). {_ADVICE}") from error
    if gpu.capacity.shared_bytes < MIN_SHARED_BYTES:
        raise RuntimeError(f"GPU {gpu.index} is too old for the CUDA backend. {_ADVICE}")
    return gpu
