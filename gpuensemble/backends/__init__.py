"""The backends, and the choice among them. Their kernels are imported on first use."""

import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, cast

import numpy as np
from array_api_compat import array_namespace
from array_api_compat import device as device_of

from gpuensemble.backends import cuda
from gpuensemble.backends.portable.backend import PortableBackend
from gpuensemble.backends.protocol.backend import Backend, Work
from gpuensemble.backends.protocol.matrices import Matrix, PendingMatrix, Sparse, arrived
from gpuensemble.backends.protocol.predict import Predictor

if TYPE_CHECKING:
    from gpuensemble.backends.cpu.predict.few_rows import FewRows
    from gpuensemble.backends.cpu.predict.predictor import CpuPredictor

# What a fit may hold of a value on a GPU: a float64, a copy for holding out, its sort and its bins.
GPU_BYTES_PER_CELL = 24
# And of a row: its target, weight and scores, its place in a tree, and the sort of one column.
GPU_BYTES_PER_ROW = 160
# Under device="cuda", fewer host rows than this are not worth the trip to the GPU.
GPU_PREDICTION_ROWS = 1024
# What a prediction counts as, for `Backend.for_work`.
PREDICTION: tuple[Work, int] = "predict", 100


@cache
def _cpu_backend() -> Callable[[int | None], Backend]:
    from gpuensemble.backends.cpu.backend import CpuBackend

    return cast(Callable[..., Backend], CpuBackend)  # its predictors take no other backend


def backend_of(x: Matrix, n_jobs: int | None = None) -> Backend:
    """The backend on which an array already lives."""
    if isinstance(x, np.ndarray):
        return _cpu_backend()(n_jobs)
    if isinstance(x, Sparse):
        return backend_of(x.data, n_jobs)
    if cuda.owns(x):
        return cuda.backend_of(x)
    return PortableBackend(array_namespace(x), device_of(x))


def few_rows(predictor_for: Callable[[Backend], Predictor]) -> "FewRows":
    """The `FewRows` of the trees for which that function gives a backend's `Predictor`."""
    from gpuensemble.backends.cpu.predict.few_rows import FewRows

    backend = _cpu_backend()(1)
    return FewRows(backend, cast("CpuPredictor", predictor_for(backend)))


def check_device(device: str) -> None:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {device!r}.")


def choose_backend(device: str, X: Matrix, n_jobs: int | None) -> Backend:
    """The backend on which to fit X. Under "auto" that is where X lives."""
    check_device(device)
    if isinstance(X, Sparse):
        X = X.data
    if device == "cpu":
        return backend_of(np.empty(0), n_jobs)
    if device == "auto" or (device == "cuda" and cuda.owns(X)):
        return backend_of(X, n_jobs)
    return cuda.backend_on(_gpu_index(device))


def prediction_backend(
    device: str,
    X: Matrix,
    n_jobs: int | None,
    least_rows: int = GPU_PREDICTION_ROWS,
    work: tuple[Work, int] = PREDICTION,
) -> Backend:
    """The backend where X lives. Many host rows go through the GPU that `device` names, if any."""
    home = backend_of(X, n_jobs)
    if X.shape[0] < least_rows or home.name != "cpu" or device in ("auto", "cpu"):
        return home.for_work(work[0], X, work[1])
    check_device(device)
    return cuda.offloading_backend(home, _gpu_index(device))


def _gpu_index(device: str) -> int | None:
    return None if device == "cuda" else int(device.removeprefix("cuda:"))


def outgrows_gpu(device: str, shape: tuple[int, int]) -> bool:
    """Whether host data of that shape is for a GPU that cannot hold all of it at once."""
    if device in ("auto", "cpu"):
        return False
    needed = shape[0] * (shape[1] * GPU_BYTES_PER_CELL + GPU_BYTES_PER_ROW)
    return needed > choose_backend(device, np.empty(0), None).free_bytes()


def is_device_dtype(dtype: np.dtype) -> bool:
    """Whether every backend's arrays can hold numbers of that host dtype."""
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fd")


def move(x: Matrix, backend: Backend) -> Matrix:
    """x on a backend's device: itself if it is there already."""
    if isinstance(x, np.ndarray):
        return backend.from_host(x)
    if isinstance(x, Sparse):
        data, indices, indptr = (move(part, backend) for part in x[:3])
        return Sparse(data, indices, indptr, x.shape, x.unstored)
    if isinstance(x, PendingMatrix):
        return arrived(x)
    home = backend_of(x)
    if home.name == backend.name:
        return x
    if home.xp is backend.xp:
        return backend.xp.asarray(x, device=backend.device, copy=True)
    return backend.from_host(home.to_host(x))
