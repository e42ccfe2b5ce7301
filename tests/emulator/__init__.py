"""An emulated GPU: the kernels' own C++, built for the host, on arrays that NumPy cannot read."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import pytest

from gpuensemble.backends.cuda import runtime
from tests.emulator.device import SMALL_GPU, EmulatedDriver, EmulatedGpu, open_gpu


@contextmanager
def emulated_cuda(**capacity: int) -> Iterator[EmulatedGpu]:
    """Let the package see one GPU, an emulated one. Keywords replace fields of its `Capacity`."""
    pytest.importorskip("cupy", reason="the emulator needs CuPy's transpiler, though no GPU")
    gpu = open_gpu(SMALL_GPU._replace(**capacity))
    with mock.patch.object(runtime, "driver", EmulatedDriver(gpu)):
        yield gpu
