"""The CUDA backend. Importing this package needs no CuPy, and does not start CUDA."""

from gpuensemble.backends.cuda import runtime
from gpuensemble.backends.protocol import Array, Backend

# What the histogram kernel needs for one block. Every GPU of compute capability 7.0 or more has it.
MIN_SHARED_BYTES = 64 * 1024

_ADVICE = (
    "It needs an NVIDIA GPU of compute capability 7.0 or more, its driver, and CuPy: "
    'in a clone of gpuensemble, pip install ".[cuda13]", or ".[cuda12]" for a CUDA 12 driver.'
)


def owns(x: object) -> bool:
    """Whether x is an array on a CUDA device."""
    return runtime.driver.index_of(x) is not None


def usable() -> bool:
    """Whether `backend(None)` would succeed."""
    try:
        _open(None)
    except RuntimeError:
        return False
    return True


def backend(index: int | None) -> Backend:
    """The backend on a device; None stands for the current one."""
    gpu = _open(index)
    from gpuensemble.backends.cuda.primitives import CudaBackend

    return CudaBackend(gpu)


def backend_of(x: Array) -> Backend:
    """The backend on an array's own device, once the array is complete."""
    index = runtime.driver.index_of(x)
    # A CuPy array does not know which stream is writing it.
    _open(index).wait()
    return backend(index)


def _open(index: int | None) -> runtime.Gpu:
    try:
        count = runtime.driver.count()
        if index is None:
            index = runtime.driver.current()
        if not 0 <= index < count:
            raise ValueError(f"device 'cuda:{index}' does not exist: {count} GPU(s) found.")
        gpu = runtime.driver.open(index)
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"The CUDA backend cannot start ({error}). {_ADVICE}") from error
    if gpu.capacity.shared_bytes < MIN_SHARED_BYTES:
        raise RuntimeError(f"GPU {index} is too old for the CUDA backend. {_ADVICE}")
    return gpu
